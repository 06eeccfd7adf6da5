"""Apps for real servers. "/worker" says which process answered."""

import os

import fastapi
import flask

from sluicegate.compat import flask_limiter, slowapi

URI = os.environ.get("URI")

wsgi = flask.Flask(__name__)
flask_limits = flask_limiter.Limiter(lambda: "all", app=wsgi, storage_uri=URI)
wsgi.get("/", endpoint="limited")(flask_limits.limit("50/hour")(lambda: "ok"))
wsgi.get("/reset", endpoint="reset")(lambda: flask_limits.reset() or "ok")
wsgi.get("/worker")(lambda: str(os.getpid()))

asgi = fastapi.FastAPI()
fastapi_limits = slowapi.Limiter(lambda: "all", storage_uri=URI)
asgi.get("/reset")(lambda: fastapi_limits.reset())
asgi.get("/worker")(lambda: os.getpid())


@asgi.get("/")
@fastapi_limits.limit("50/hour")
async def limited(request: fastapi.Request):
    return "ok"
