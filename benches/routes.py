"""What a gate costs on a route with no limit, in a refusal, and among many path patterns."""

from collections.abc import Iterator
from typing import Any

import flask
from fastapi import FastAPI
from harness import Row, race
from plans import django_app
from web import RATE, added, asgi_requests, fastapi_app, flask_app, wsgi_requests

import sluicegate.asgi
import sluicegate.fastapi
import sluicegate.flask
import sluicegate.wsgi

NONE_LEFT = "1/hour"


def with_routes(app: Any, gate_class: Any, count: int) -> Any:
    """The first route has no limit, and all the others have one."""

    def sync_view() -> str:
        return "ok"

    async def async_view() -> dict[str, bool]:
        return {"ok": True}

    view = async_view if isinstance(app, FastAPI) else sync_view
    limit = gate_class(app).limit(RATE) if gate_class else lambda view: view
    limited = limit(lambda: "ok")
    app.get("/")(view)
    for nth in range(1, count):
        app.get(f"/{nth}")(limited)
    return app


def unlimited_routes() -> Iterator[Row]:
    for framework, make, gate_class, drive in [
        ("Flask", lambda: flask.Flask(__name__), sluicegate.flask.Gate, wsgi_requests),
        ("FastAPI", FastAPI, sluicegate.fastapi.Gate, asgi_requests),
    ]:
        for count in (20, 2000):
            gates = {"bare": None, "ours": gate_class}
            took = added({it: drive(with_routes(make(), gates[it], count), False) for it in gates})
            work = f"Added to a {framework} route with no limit, among {count:,}"
            yield Row(work, 100 * took["ours"] / took["bare"], "%", target=3)


def refusals() -> Iterator[Row]:
    for framework, make, drive in [
        ("Flask", flask_app, wsgi_requests),
        ("FastAPI", fastapi_app, asgi_requests),
        ("Django", django_app, wsgi_requests),
    ]:
        refusing = make("ours", NONE_LEFT)
        drive(refusing, True, None)()
        took = race({"bare": drive(make("bare"), False), "ours": drive(refusing, True, 429)}, 60)
        work = f"A refusal on {framework}"
        yield Row(work, took["ours"] / 1000, "µs", "an empty endpoint", took["bare"] / 1000, 1)


def wsgi_app(environ: Any, start_response: Any) -> list[bytes]:
    start_response("200 OK", [])
    return []


async def asgi_app(scope: Any, receive: Any, send: Any) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body"})


def patterns() -> Iterator[Row]:
    for protocol, gate_class, app, drive in [
        ("WSGI", sluicegate.wsgi.Gate, wsgi_app, wsgi_requests),
        ("ASGI", sluicegate.asgi.Gate, asgi_app, asgi_requests),
    ]:
        contenders = {}
        for count in (200, 2000):
            gate = gate_class(app, name=str(count))
            for nth in range(count // 2):
                gate.limit(RATE)(f"/api/{nth}/users/{{id}}")
                gate.limit(RATE)(f"/files/{nth}/*")
            contenders[str(count)] = drive(gate, True, path="/api/77/users/alice")
        took = race(contenders, 30)
        work = f"The {protocol} gate with 2,000 patterns"
        yield Row(work, took["2000"] / 1000, "µs", "with 200", took["200"] / 1000, 0.67)


def rows() -> Iterator[Row]:
    yield from unlimited_routes()
    yield from refusals()
    yield from patterns()
