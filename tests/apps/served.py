"""Apps for real servers. "/worker" says which process answered."""

import os
import time

import fastapi
import flask

import sluicegate.fastapi
import sluicegate.flask

RATE, GATE = os.environ.get("RATE", "100/minute"), os.environ.get("GATE")

limiter = sluicegate.Limiter(RATE)
STATUSES = {
    "/limiter": lambda: 200 if limiter.allow() else 429,
    "/named": lambda: 200 if sluicegate.Limiter(RATE, name="named").allow() else 429,
}

wsgi = flask.Flask(__name__)
wsgi.get("/", endpoint="limited")(sluicegate.flask.Gate(wsgi, name=GATE).limit(RATE)(lambda: "ok"))
wsgi.get("/worker")(lambda: str(os.getpid()))

asgi = fastapi.FastAPI()
asgi.get("/")(sluicegate.fastapi.Gate(asgi, name=GATE).limit(RATE)(lambda: "ok"))

for path, status in STATUSES.items():
    wsgi.get(path, endpoint=path)(lambda status=status: ("", status()))
    asgi.add_route(path, lambda _, status=status: fastapi.Response(status_code=status()))


@asgi.get("/worker")
async def worker():
    time.sleep(0.02)  # Holds this worker up, so that the others get connections too.
    return os.getpid()
