"""The CPU that a limiter adds to a request, with headers on. Apps are called with no server."""

import asyncio
import itertools
from collections.abc import Iterator
from typing import Any

import flask
import flask_limiter
import slowapi
import slowapi.util
from fastapi import FastAPI, Request, Response
from harness import Row, Work, race
from werkzeug.test import EnvironBuilder

import sluicegate.fastapi
import sluicegate.flask

RATE = "1000000/minute"
REQUESTS = 500
ADDRESSES = [f"203.0.113.{n}" for n in range(250)]


def flask_app(limiter: str, rate: str = RATE) -> flask.Flask:
    app = flask.Flask(__name__)

    def view() -> str:
        return "ok"

    if limiter == "ours":
        view = sluicegate.flask.Gate(app).limit(rate)(view)
    elif limiter == "peer":
        key = flask_limiter.util.get_remote_address
        peer = flask_limiter.Limiter(key, app=app, storage_uri="memory://", headers_enabled=True)
        view = peer.limit(RATE)(view)
    app.get("/")(view)
    return app


def fastapi_app(limiter: str, rate: str = RATE) -> FastAPI:
    app = FastAPI()

    # slowapi needs both parameters, so every contender has them.
    async def view(request: Request, response: Response) -> dict[str, bool]:
        return {"ok": True}

    if limiter == "ours":
        view = sluicegate.fastapi.Gate(app).limit(rate)(view)
    elif limiter == "peer":
        app.state.limiter = slowapi.Limiter(slowapi.util.get_remote_address, headers_enabled=True)
        view = app.state.limiter.limit(RATE)(view)
    app.get("/")(view)
    return app


def wsgi_requests(app: Any, limited: bool, status: int | None = 200, path: str = "/") -> Work:
    environ = EnvironBuilder(path, headers={"User-Agent": "bench", "Accept": "*/*"}).get_environ()

    def start_response(line: str, headers: list[tuple[str, str]]) -> None:
        assert status in (int(line[:3]), None) and (len(headers) > 2) == limited

    def work() -> int:
        for address in itertools.islice(itertools.cycle(ADDRESSES), REQUESTS):
            b"".join(app({**environ, "REMOTE_ADDR": address}, start_response))
        return REQUESTS

    return work


def asgi_requests(app: Any, limited: bool, status: int | None = 200, path: str = "/") -> Work:
    headers = [(b"host", b"localhost"), (b"user-agent", b"bench"), (b"accept", b"*/*")]
    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": headers}
    loop = asyncio.new_event_loop()

    async def receive() -> dict[str, Any]:
        return {"type": "http.request"}

    async def send(message: Any) -> None:
        if "status" in message:
            assert status in (message["status"], None) and (len(message["headers"]) > 2) == limited

    async def requests() -> int:
        for address in itertools.islice(itertools.cycle(ADDRESSES), REQUESTS):
            await app({**scope, "client": (address, 1)}, receive, send)
        return REQUESTS

    return lambda: loop.run_until_complete(requests())


def added(apps: dict[str, Work]) -> dict[str, float]:
    """The microseconds that each takes beyond "bare", and that one's own."""
    took = race(apps, rounds=60)
    return {name: (took[name] - took["bare"] * (name != "bare")) / 1000 for name in took}


def rows() -> Iterator[Row]:
    for framework, peer, target, make, drive in [
        ("Flask", "Flask-Limiter", 40, flask_app, wsgi_requests),
        ("FastAPI", "slowapi", 15, fastapi_app, asgi_requests),
    ]:
        took = added({name: drive(make(name), name != "bare") for name in ("bare", "ours", "peer")})
        work = f"Added to a {took['bare']:.0f} µs {framework} request"
        yield Row(
            work, took["ours"], "µs", peer, took["peer"], target, f"Added to a {framework} request"
        )
