from __future__ import annotations

import asyncio
import contextlib
from typing import Annotated

import fastapi
import pytest
from fastapi import APIRouter, Depends, FastAPI, Form, HTTPException, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, PlainTextResponse, StreamingResponse
from fastapi.testclient import TestClient
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.endpoints import HTTPEndpoint
from starlette.routing import Mount, Route
from starlette.testclient import WebSocketDenialResponse
from support import web as frameworks
from support.web import admitted, send, view

from sluicegate.fastapi import Gate
from sluicegate.keys import header


@pytest.fixture
def web():
    return frameworks.FastAPI()


class Item(BaseModel):
    name: str


def page(size: int = 10) -> int:
    return size


def signed_in(user: Annotated[str | None, fastapi.Header()] = None) -> None:
    if user is None:
        raise HTTPException(401)


def test_signatures_and_openapi_are_unchanged(app, gate):
    async def create(item: Item, size: Annotated[int, Depends(page)]) -> dict[str, int]:
        """Makes an item."""
        return {item.name: size}

    plain = FastAPI()
    plain.post("/")(create)
    app.post("/")(gate.limit("1/minute")(create))
    assert app.openapi() == plain.openapi()
    assert send(app, "/?size=3", "POST", json={"name": "a"}).json() == {"a": 3}


def test_failed_log_ins_and_invalid_bodies_count(app, gate):
    @app.post("/", dependencies=[Depends(signed_in)])
    @gate.limit("2/minute")
    async def create(item: Item): ...

    statuses = [
        send(app, method="POST", headers=headers).status_code for headers in [{}, {"user": "a"}, {}]
    ]
    assert statuses == [401, 422, 429]


def test_every_kind_of_response_has_headers(app, gate):
    gate.limit("9/minute")(app)
    reused = PlainTextResponse("again")
    app.get("/model")(lambda: Item(name="a"))
    app.get("/reused")(lambda: reused)
    app.get("/file")(lambda: FileResponse(__file__))
    app.get("/raises", dependencies=[Depends(signed_in)])(view())
    responses = [
        send(app, path) for path in ["/model", "/reused", "/reused", "/file", "/raises", "/missing"]
    ]
    responses.append(send(app, "/model", "DELETE"))
    assert [response.status_code for response in responses] == [200] * 4 + [401, 404, 405]
    assert [response.headers["ratelimit-remaining"] for response in responses] == list("8765432")


def test_a_stream_is_not_buffered(app, gate):
    sent = []

    async def parts():
        yield "first"
        assert sent[-1]["body"] == b"first"
        yield "second"

    app.get("/")(gate.limit("1/minute")(lambda: StreamingResponse(parts())))

    async def record(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": []}
    asyncio.run(app(scope, lambda: asyncio.sleep(60), record))
    assert b"".join(message.get("body", b"") for message in sent) == b"firstsecond"
    assert (b"ratelimit-limit", b"1") in sent[0]["headers"]


def test_a_generator_endpoint_is_treated_as_before(app, gate):
    async def numbers():
        yield 1

    def outcome(app):
        with contextlib.suppress(ValueError):  # Older releases cannot serve one at all.
            return send(app).text

    plain = FastAPI()
    plain.get("/")(numbers)
    app.get("/")(gate.limit("1/minute")(numbers))
    assert outcome(app) == outcome(plain)
    assert send(app).status_code == 429


def test_a_refusal_has_the_apps_cors_headers(limited):
    app = limited("0/minute")
    app.add_middleware(CORSMiddleware, allow_origins=["*"])
    response = send(app, headers={"Origin": "https://example.com"})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (429, "*")


def test_a_key_from_the_form_leaves_it_for_the_endpoint(app, gate):
    async def name(request):
        return (await request.form())["name"]

    @app.post("/")
    @gate.limit("2/minute", key=name)
    def log_in(name: Annotated[str, Form()]):
        return name

    assert send(app, method="POST", data={"name": "a"}, files={"file": b"x"}).json() == "a"
    assert [admitted(app, method="POST", data={"name": name}) for name in "ab"] == [1, 2]


def test_a_second_header_line_buys_no_new_budget(limited):
    app = limited("1/minute", key=header("user"), trusted_proxies=1)
    assert [admitted(app, headers=[("user", "a"), ("user", junk)]) for junk in "xy"] == [1, 0]
    forged = [
        [("x-forwarded-for", f"192.0.2.{n}"), ("x-forwarded-for", "198.51.100.7")] for n in (1, 2)
    ]
    assert [admitted(app, headers=headers) for headers in forged] == [1, 0]


def test_routes_added_during_and_after_start_up():
    @contextlib.asynccontextmanager
    async def lifespan(app):
        app.get("/during")(view())
        yield

    app, router = FastAPI(lifespan=lifespan), APIRouter()
    gate = Gate(app, default="2/minute")
    with TestClient(app):
        assert admitted(app, "/during") == 2
        gate.limit("3/minute")(app.get("/after")(view()))
        router.get("/x")(view())
        app.include_router(router, prefix="/included")
        assert [admitted(app, path) for path in ["/after", "/included/x", "/during"]] == [3, 2, 0]
    with pytest.raises(RuntimeError, match="already started"):
        started = FastAPI()
        send(started)
        Gate(started)


def test_a_router_with_a_gate_that_is_never_attached_stops_start_up(app):
    app.include_router(Gate().limit("1/minute")(APIRouter()))
    with pytest.raises(RuntimeError, match="init_app"), TestClient(app):
        pass


def test_apps_that_share_a_router_do_not_share_its_gate(app):
    router, ungated = APIRouter(), FastAPI()
    router.get("/")(view())
    Gate(app, default="2/minute")
    app.include_router(router)
    ungated.include_router(router)
    assert [admitted(app), admitted(ungated)] == [2, 8]


def test_mounted_apps(app):
    gate = Gate(app, default="3/minute")
    gate.limit("20/minute")(app)
    mounted, gated = FastAPI(), FastAPI()
    inner_gate = Gate(gated)
    mounted.get("/default")(view())
    mounted.get("/own")(gate.limit("4/minute")(view()))
    mounted.get("/exempt")(gate.exempt(view()))
    gated.get("/own")(inner_gate.limit("2/minute")(view()))
    app.mount("/mounted", CORSMiddleware(mounted))
    app.mount("/gated", gated)
    app.mount("/raw", PlainTextResponse("ok"))
    paths = [
        "/mounted/default",
        "/mounted/own",
        "/mounted/exempt",
        "/gated/own",
        "/raw/x",
        "/mounted/missing",
    ]
    assert [admitted(app, path, 9) for path in paths] == [3, 4, 9, 2, 3, 8]


def test_plain_starlette():
    gate = Gate(default="1/minute")

    async def answer(*_):
        return PlainTextResponse("ok")

    @gate.limit("3/minute")
    class Whole(HTTPEndpoint):
        get = post = answer

    class ByMethod(HTTPEndpoint):
        get = answer
        post = gate.limit("4/minute")(answer)

    mount = gate.limit("2/minute")(
        Mount("/mount", routes=[Route("/x", gate.limit("9/minute")(answer))])
    )
    app = Starlette(routes=[Route("/whole", Whole), Route("/method", ByMethod), mount])
    gate.init_app(app)
    calls = [
        ("/whole", "GET"),
        ("/whole", "POST"),
        ("/method", "GET"),
        ("/method", "POST"),
        ("/mount/x", "GET"),
    ]
    assert [admitted(app, path, method=method) for path, method in calls] == [3, 0, 1, 4, 2]


def test_a_websocket_handshake_is_refused_cleanly(app, gate):
    router = gate.limit("1/minute")(APIRouter())

    @router.websocket("/socket")
    async def greet(socket: WebSocket):
        await socket.accept()
        await socket.send_text("hello")

    app.include_router(router, prefix="/v1")
    client = TestClient(app)
    with client.websocket_connect("/v1/socket") as socket:
        assert socket.receive_text() == "hello"
    with pytest.raises(WebSocketDenialResponse) as refusal, client.websocket_connect("/v1/socket"):
        pass
    assert (refusal.value.status_code, refusal.value.headers["retry-after"]) == (429, "60")


def test_a_limit_on_a_dependency_holds(app, gate):
    app.get("/", dependencies=[Depends(gate.limit("2/minute")(page))])(view())
    assert admitted(app) == 2


@pytest.mark.skipif(not hasattr(FastAPI, "frontend"), reason="needs a newer FastAPI")
def test_the_apps_limit_covers_its_frontend(app, gate, tmp_path):
    (tmp_path / "index.html").write_text("hello")
    app.frontend("/", directory=tmp_path)
    gate.limit("2/minute")(app)
    assert send(app).text == "hello"
    assert admitted(app) == 1
