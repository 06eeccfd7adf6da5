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
from starlette.websockets import WebSocketDisconnect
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


def test_signatures_and_parameters_are_unchanged(app, gate):
    async def create(item: Item, size: Annotated[int, Depends(page)]) -> dict[str, int]:
        """Makes an item."""
        return {item.name: size}

    plain = FastAPI()
    plain.post("/")(create)
    app.post("/")(gate.limit("1/minute")(create))
    limited, unlimited = (found.openapi()["paths"]["/"]["post"] for found in (app, plain))
    assert limited | {"responses": None} == unlimited | {"responses": None}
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


def test_openapi_has_each_routes_rate_headers_and_429(app, gate):
    router = gate.limit("9/minute", name="group")(APIRouter())
    router.get("/items/{id:path}")(gate.limit("2/second")(view()))
    app.include_router(router, prefix="/v1")
    app.get("/free")(view())
    for paths in [app.openapi()["paths"], send(app, "/openapi.json").json()["paths"]]:
        responses = paths["/v1/items/{id}"]["get"]["responses"]
        assert responses["429"]["description"].endswith(
            "Requests\n\nLimits: 9/minute (group), 2/second"
        )
        assert "429" not in paths["/free"]["get"]["responses"]
    *_, refusal = (send(app, "/v1/items/1") for _ in range(3))
    sent = {name for name in refusal.headers if not name.startswith("content-")}
    assert {name.lower() for name in responses["429"]["headers"]} == sent
    assert {name.lower() for name in responses["200"]["headers"]} == sent - {"retry-after"}
    schema = responses["429"]["content"]["application/problem+json"]["schema"]
    assert schema["properties"].keys() == refusal.json().keys()


def test_a_mounted_apps_openapi_has_its_limits(app, gate):
    mounted = FastAPI()
    mounted.get("/x")(gate.limit("2/second")(view()))
    app.mount("/v1", mounted)
    assert "429" in send(app, "/v1/openapi.json").json()["paths"]["/x"]["get"]["responses"]


lookups = []


def customer(key: Annotated[str, fastapi.Header()]) -> str:
    lookups.append(key)
    if key == "stranger":
        raise HTTPException(401)
    return key


def tier(name: Annotated[str, Depends(customer)]) -> str | None:
    return {"free": "2/minute", "pro": "4/minute"}.get(name)


@pytest.mark.parametrize("where", ["under", "above", "router", "default"])
def test_a_tier_from_depends_shares_the_requests_cache(app, clock, where):
    gate = Gate(
        app,
        clock=clock,
        key=Depends(customer),
        default=Depends(tier) if where == "default" else None,
    )
    gate.limit("17/minute", key=header("none"))(app)
    limit, router = gate.limit(Depends(tier)), APIRouter()

    async def endpoint(name: Annotated[str, Depends(customer)]):
        return name

    router.get("/")(limit(endpoint) if where == "under" else endpoint)
    if where in ("above", "router"):
        limit(endpoint if where == "above" else router)
    app.include_router(router, prefix="/v1")
    lookups.clear()
    counts = [admitted(app, "/v1/", headers={"key": key}) for key in ["free", "pro", "unlimited"]]
    assert counts == [2, 4, 8] and len(lookups) == 24
    # The early limit was refunded for each late refusal, and counts those that were turned away.
    assert admitted(app, "/v1/", headers={"key": "stranger"}) == 17 - 14


def test_depends_follows_overrides_and_documents_its_parameters(app, gate):
    app.get("/")(gate.limit(Depends(tier), key=Depends(customer))(view()))
    assert [found["name"] for found in app.openapi()["paths"]["/"]["get"]["parameters"]] == ["key"]
    app.dependency_overrides[customer] = lambda: "pro"
    assert admitted(app) == 4


def test_depends_on_a_plain_route_is_an_error(app, gate):
    app.add_route("/", gate.limit(Depends(tier))(lambda request: PlainTextResponse("ok")))
    with pytest.raises(TypeError, match="cannot use Depends"):
        send(app)


def test_messages_on_an_open_socket_and_its_slot(app, gate):
    @app.websocket("/")
    @gate.limit("1 concurrent")
    @gate.limit_messages("3/minute")
    async def echo(socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(text)

    client = TestClient(app)
    with client.websocket_connect("/") as socket:
        for text in "abc":
            socket.send_text(text)
            assert socket.receive_text() == text
        with pytest.raises(WebSocketDenialResponse), client.websocket_connect("/"):
            pass
        socket.send_text("one too many")
        with pytest.raises(WebSocketDisconnect) as closed:
            socket.receive_text()
    assert closed.value.code == 1008
    with client.websocket_connect("/"):
        pass


def test_a_slot_is_freed_when_the_client_goes_away_or_the_task_is_cancelled(store):
    app = FastAPI()
    gate, streaming = Gate(app, store=store), []

    async def endless():
        streaming.append(True)
        while True:
            yield "part"
            await asyncio.sleep(0.001)

    app.get("/")(gate.limit("1 concurrent", name="slot")(lambda: StreamingResponse(endless())))
    app.get("/probe")(gate.limit("1 concurrent", name="slot")(view()))

    async def abandon(cancel):
        scope = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": []}
        inbox = asyncio.Queue()
        streaming.clear()
        task = asyncio.create_task(app(scope, inbox.get, lambda message: asyncio.sleep(0)))
        while not streaming:
            await asyncio.sleep(0.001)
        assert await asyncio.to_thread(admitted, app, "/probe", address=None) == 0
        task.cancel() if cancel else inbox.put_nowait({"type": "http.disconnect"})
        await asyncio.wait([task])
        assert await asyncio.to_thread(admitted, app, "/probe", address=None) == 8

    asyncio.run(abandon(cancel=False))
    asyncio.run(abandon(cancel=True))
