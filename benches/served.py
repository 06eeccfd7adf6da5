"""The apps that servers.py loads. LIMITER is "none", "ours" or a peer's storage URI."""

import os

import flask
import flask_limiter.util
import slowapi.errors
import slowapi.util
from fastapi import FastAPI, Request, Response

import sluicegate.fastapi
import sluicegate.flask

LIMITER = os.environ["LIMITER"]
wsgi, asgi = flask.Flask(__name__), FastAPI()

if LIMITER == "ours":
    limiters = [sluicegate.flask.Gate(wsgi), sluicegate.fastapi.Gate(asgi)]
elif LIMITER != "none":
    options = {"storage_uri": LIMITER, "headers_enabled": True}
    asgi.state.limiter = slowapi.Limiter(slowapi.util.get_remote_address, **options)
    asgi.add_exception_handler(
        slowapi.errors.RateLimitExceeded, slowapi._rate_limit_exceeded_handler
    )
    limiters = [
        flask_limiter.Limiter(flask_limiter.util.get_remote_address, app=wsgi, **options),
        asgi.state.limiter,
    ]

for name, rate in [("wide", "1000000/minute"), ("narrow", "100/minute")]:

    def view() -> str:
        return "ok"

    async def endpoint(request: Request, response: Response) -> str:
        return "ok"

    # The peers tell views apart by name.
    view.__name__ = view.__qualname__ = endpoint.__name__ = name
    if LIMITER != "none":
        view, endpoint = limiters[0].limit(rate)(view), limiters[1].limit(rate)(endpoint)
    wsgi.get(f"/{name}")(view)
    asgi.get(f"/{name}")(endpoint)
