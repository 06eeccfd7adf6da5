"""Apps for real servers. "/worker" says which process answered."""

import os
import time

import fastapi
import flask

import sluicegate.fastapi
import sluicegate.flask

RATE = os.environ.get("RATE", "100/minute")

wsgi = flask.Flask(__name__)
wsgi.get("/", endpoint="limited")(sluicegate.flask.Gate(wsgi).limit(RATE)(lambda: "ok"))
wsgi.get("/worker")(lambda: str(os.getpid()))

asgi = fastapi.FastAPI()
asgi.get("/")(sluicegate.fastapi.Gate(asgi).limit(RATE)(lambda: "ok"))


@asgi.get("/worker")
async def worker():
    time.sleep(0.02)  # Holds this worker up, so that the others get connections too.
    return os.getpid()
