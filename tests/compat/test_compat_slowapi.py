from __future__ import annotations

import importlib
import random
import re
import threading
from typing import Annotated

import freezegun
import pytest
import starlette
from fastapi import APIRouter, Depends, FastAPI, Request, Response, WebSocket
from fastapi.responses import PlainTextResponse, StreamingResponse
from fastapi.testclient import TestClient
from starlette.applications import Starlette
from starlette.routing import Mount, Route
from starlette.websockets import WebSocketDisconnect

from sluicegate.compat.limits.storage import MemoryStorage
from sluicegate.compat.slowapi import Limiter, _rate_limit_exceeded_handler
from sluicegate.compat.slowapi.errors import RateLimitExceeded
from sluicegate.compat.slowapi.middleware import SlowAPIASGIMiddleware, SlowAPIMiddleware
from sluicegate.compat.slowapi.util import get_remote_address

FIELDS = ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"]


class OwnDispatch(SlowAPIMiddleware):
    async def dispatch(self, request, call_next):
        return await super().dispatch(request, call_next)


every_middleware = pytest.mark.parametrize(
    "middleware", [SlowAPIMiddleware, SlowAPIASGIMiddleware, OwnDispatch]
)


def user(request):
    return request.query_params["user"]


def random_app(package, rng):
    errors, middleware = (
        importlib.import_module(f"{package.__name__}.{it}") for it in ("errors", "middleware")
    )
    amounts = {unit: iter(rng.sample(range(2, 16), 14)) for unit in ("3 seconds", "minute", "hour")}

    def rate():
        units = rng.sample(list(amounts), rng.choice([1, 1, 2]))
        return ";".join(f"{next(amounts[unit])}/{unit}" for unit in units)

    def some(**options):
        return {name: value for name, value in options.items() if rng.random() < 0.3}

    options = some(key_style="endpoint", key_prefix="app", retry_after="http-date")
    limiter = package.Limiter(user, [rate()], headers_enabled=True, **options)
    app = FastAPI()
    app.state.limiter = limiter
    app.add_exception_handler(errors.RateLimitExceeded, package._rate_limit_exceeded_handler)
    kind = rng.choice([None, "SlowAPIMiddleware", "SlowAPIASGIMiddleware"])
    if kind:
        app.add_middleware(getattr(middleware, kind))
    for name in "pqrs":

        def plain(request: Request):
            return PlainTextResponse("ok")

        async def awaiting(request: Request, response: Response):
            return {"ok": True}

        view = rng.choice([plain, awaiting])
        view.__name__ = name
        for nth in range(rng.choice([0, 1, 2])):
            options = some(
                key_func=lambda request: "everyone",
                error_message="slow down",
                exempt_when=lambda request: user(request) == "b",
                cost=rng.choice([3, lambda request: 2]),
                override_defaults=False,
            )
            if rng.random() < 0.2:
                view = limiter.shared_limit(rate(), "pool", **options)(view)
            else:
                text = rate()
                # If all rates are callables, the original charges the defaults as well.
                given = rng.choice([text, lambda key, text=text: text]) if nth else text
                view = limiter.limit(given, **some(per_method=True, methods=["POST"]), **options)(
                    view
                )
        if rng.random() < 0.3 and view in (plain, awaiting):
            view = limiter.exempt(view)
        app.api_route(f"/{name}/{{item}}", methods=["GET", "POST"])(view)
    return app


@pytest.mark.parametrize("seed", range(12))
def test_seeded_apps_answer_as_with_the_original(seed, both, fake_time):
    apps = [random_app(package, random.Random(seed)) for package in both("slowapi")]
    rng, statuses = random.Random(seed), set()
    with TestClient(apps[0]) as their_client, TestClient(apps[1]) as our_client:
        for _ in range(150):
            fake_time.advance(rng.choice([0] * 20 + [1, 3, 30]))
            url = f"/{rng.choice('pqrs')}/{rng.choice('1112')}?user={rng.choice('aaab')}"
            method = rng.choice(["GET", "POST"])
            theirs, ours = (client.request(method, url) for client in (their_client, our_client))
            assert (ours.status_code, ours.text) == (theirs.status_code, theirs.text), url
            # The original repeats its fields for each decorator, and garbles Retry-After then.
            is_single = len(theirs.headers.get_list(FIELDS[0])) == 1
            for name in FIELDS + ["retry-after"] * is_single:
                assert ours.headers.get_list(name) == theirs.headers.get_list(name)[:1], url
            statuses.add(ours.status_code)
    assert statuses == {200, 429}


def make(middleware=None, app=None, **options):
    app = app or FastAPI()
    app.state.limiter = Limiter(options.pop("key_func", get_remote_address), **options)
    app.add_exception_handler(RateLimitExceeded, _rate_limit_exceeded_handler)
    if middleware:
        app.add_middleware(middleware)
    return app, app.state.limiter


def statuses(app, path="/", times=3):
    with TestClient(app) as client:
        return [client.get(path).status_code for _ in range(times)]


def endpoint():
    def view(request: Request):
        return PlainTextResponse("ok")

    return view


def test_every_setting_of_the_original_is_known(both):
    theirs, ours = (
        {name: value for name, value in vars(module.C).items() if name.isupper()}
        for module in both("slowapi.extension")
    )
    assert ours == theirs


def test_settings_come_from_the_environment_and_a_file(monkeypatch, tmp_path, fake_time):
    file = tmp_path / "settings"
    file.write_text("RATELIMIT_DEFAULT=2/minute\nRATELIMIT_HEADER_LIMIT=Most\n")
    monkeypatch.setenv("RATELIMIT_HEADERS_ENABLED", "true")
    app, _ = make(SlowAPIMiddleware, config_filename=str(file))
    app.get("/")(endpoint())
    assert statuses(app) == [200, 200, 429]
    assert TestClient(app).get("/").headers["most"] == "2"
    monkeypatch.setenv("RATELIMIT_ENABLED", "false")
    assert not make()[1].enabled


def test_a_limit_above_the_route_holds():
    app, limiter = make(headers_enabled=True)
    router = APIRouter(prefix="/router")

    @limiter.limit("2/hour")
    @limiter.limit("9/day")
    @app.get("/")
    async def on_the_app(request: Request):
        return {}

    @limiter.limit("2/hour")
    @router.get("/")
    def on_a_router(request: Request):
        return {}

    app.include_router(router)
    app.add_route("/plain", view := endpoint())
    limiter.limit("2/hour")(view)
    for path in ("/", "/router/", "/plain"):
        assert TestClient(app).get(path).headers[FIELDS[0]] == "2"
        assert statuses(app, path) == [200, 429, 429]


@every_middleware
def test_defaults_reach_included_routers_and_mounts(middleware):
    app, limiter = make(middleware, default_limits=["2/hour"])
    outer, inner = APIRouter(prefix="/outer"), APIRouter(prefix="/inner")
    inner.get("/")(endpoint())
    inner.get("/free")(limiter.exempt(endpoint()))
    outer.include_router(inner)
    app.include_router(outer)
    app.routes.append(Mount("/mount", routes=[Route("/", endpoint())]))
    assert statuses(app, "/outer/inner/") == statuses(app, "/mount/") == [200, 200, 429]
    assert statuses(app, "/outer/inner/free") == [200] * 3
    assert statuses(app, "/missing") == [404] * 3


@every_middleware
def test_the_middleware_finds_the_route_that_starlette_serves(middleware):
    app, limiter = make(middleware, Starlette(), default_limits=["0/hour"])
    app.add_route("/early/fixed", endpoint())
    app.add_route("/{any}/fixed", limiter.exempt(endpoint()))
    app.add_route("/late/fixed", endpoint())
    app.add_route("/late/{item}", endpoint())
    app.add_route("/v{number:int}", endpoint())
    app.add_route("/line", endpoint())
    app.add_route("/case", endpoint())
    app.routes[-1].path_regex = re.compile("^/case$", re.IGNORECASE)
    expected = {"/early/fixed": 429, "/late/fixed": 200, "/other/fixed": 200, "/late/1": 429}
    expected |= {"/v2": 429, "/CASE": 429, "/new": 404}
    assert {path: statuses(app, path, 1)[0] for path in expected} == expected
    # Starlette releases differ on whether this path reaches "/line", but it is never free.
    assert statuses(app, "/line%0A", 1) in ([429], [404])
    app.add_route("/new", endpoint())
    app.routes[0] = Route("/early/fixed", limiter.exempt(endpoint()))
    assert statuses(app, "/new", 1) + statuses(app, "/early/fixed", 1) == [429, 200]


@every_middleware
def test_an_application_limit_covers_decorated_routes_once(middleware):
    app, limiter = make(middleware, application_limits=["3/minute"], headers_enabled=True)
    app.get("/")(limiter.limit("9/hour")(endpoint()))
    app.get("/other")(endpoint())
    assert TestClient(app).get("/").headers.get_list(FIELDS[1]) == ["2"]
    assert statuses(app, "/other", 1) + statuses(app) == [200, 200, 429, 429]


@every_middleware
def test_a_stream_is_whole_and_an_async_handler_is_used(middleware):
    app, _ = make(middleware, Starlette(), default_limits=["1/hour"], headers_enabled=True)

    async def handler(request, error):
        return PlainTextResponse(error.detail, 503)

    app.add_exception_handler(RateLimitExceeded, handler)
    app.add_route("/", lambda request: StreamingResponse(iter("abc")))
    first, second = (TestClient(app).get("/") for _ in range(2))
    assert (first.text, first.headers[FIELDS[1]]) == ("abc", "0")
    assert (second.status_code, second.text) == (503, "1 per 1 hour")


@pytest.mark.parametrize("middleware", [SlowAPIMiddleware, SlowAPIASGIMiddleware])
def test_a_response_that_is_sent_again_gets_one_set_of_headers(middleware):
    app, _ = make(middleware, Starlette(), default_limits=["9/hour"], headers_enabled=True)
    response = PlainTextResponse("ok")
    app.add_route("/", lambda request: response)
    seen = [TestClient(app).get("/").headers.get_list(FIELDS[1]) for _ in range(2)]
    assert seen == [["8"], ["7"]]


def answer():
    return 42


def test_a_dict_gets_headers_whatever_the_parameters():
    app, limiter = make(headers_enabled=True)

    @app.get("/none")
    @limiter.limit("5/hour")
    async def none(request: Request, value: Annotated[int, Depends(answer)], q: str = "x"):
        return {"value": value}

    @app.get("/renamed")
    @limiter.limit("5/hour")
    def renamed(request: Request, out: Response):
        out.status_code = 201
        return {"value": 42}

    for path, status in [("/none", 200), ("/renamed", 201)]:
        response = TestClient(app).get(path)
        assert (response.status_code, response.json()) == (status, {"value": 42})
        assert response.headers[FIELDS[1]] == "4"
    assert [it["name"] for it in app.openapi()["paths"]["/none"]["get"]["parameters"]] == ["q"]


def test_wrong_parameters_raise():
    app, limiter = make(headers_enabled=True)
    with pytest.raises(TypeError, match='No "request" or "websocket" argument'):
        limiter.limit("1/day")(lambda: None)
    with pytest.raises(ValueError, match="fortnight"):
        limiter.limit("2/fortnight")

    @app.get("/request")
    @limiter.limit("1/day")
    def wrong_request(request: str = ""): ...

    @app.get("/response")
    @limiter.limit("1/day")
    def wrong_response(request: Request, response: str = ""): ...

    for name in ("request", "response"):
        with pytest.raises(TypeError, match=f"parameter `{name}` must be an instance"):
            statuses(app, f"/{name}")


def test_an_empty_key_a_callable_scope_and_a_second_limiter_all_limit():
    app, limiter = make(key_func=lambda req: None)
    app.get("/")(limiter.limit("2/hour")(endpoint()))
    app.get("/scope")(limiter.shared_limit("2/hour", lambda request: "pool")(endpoint()))
    app.get("/two")(Limiter(user).limit("9/hour")(limiter.limit("2/hour")(endpoint())))
    for path in ("/", "/scope", "/two?user=a"):
        assert statuses(app, path) == [200, 200, 429]


@pytest.mark.skipif(
    [*map(int, starlette.__version__.split(".")[:2])] < [0, 41],
    reason="this Starlette does not send a handler's response to a handshake",
)
def test_a_websocket_handshake_is_limited():
    app, limiter = make()

    @app.websocket("/")
    @limiter.limit("1/hour")
    async def socket(websocket: WebSocket):
        await websocket.accept()
        await websocket.close()

    with TestClient(app).websocket_connect("/"):
        pass
    with pytest.raises(WebSocketDisconnect), TestClient(app).websocket_connect("/"):
        pass


def test_users_code_can_read_and_clear_the_current_limit():
    app, limiter = make()

    @app.get("/")
    @limiter.limit("1/hour")
    def view(request: Request):
        item, identifiers = request.state.view_rate_limit
        assert limiter._storage.get("LIMITER/testclient///1/1/hour") == 1
        limiter.limiter.clear(item, *identifiers)

    assert statuses(app) == [200] * 3


class Remote(MemoryStorage):
    STORAGE_SCHEME = ("remote",)
    is_down = False

    def __init__(self, uri):
        super().__init__(uri)
        self._may_block, self.threads = True, set()

    def incr(self, key, expiry, amount=1):
        self.threads.add(threading.current_thread())
        if self.is_down:
            raise OSError("down")
        return super().incr(key, expiry, amount)


@every_middleware
def test_a_storage_that_may_block_is_kept_off_the_loop_and_its_errors_swallowed(middleware):
    options = {"headers_enabled": True, "swallow_errors": True, "default_limits": ["1/hour"]}
    app, limiter = make(middleware, storage_uri="remote://", **options)
    loop_threads = set()

    async def view(request: Request):
        loop_threads.add(threading.current_thread())

    app.get("/own")(limiter.limit("1/hour")(view))
    app.get("/")(view)
    for path in ("/", "/own"):
        limiter._storage.is_down = False
        assert TestClient(app).get(path).headers[FIELDS[1]] == "0"
        assert statuses(app, path, 1) == [429]
        limiter._storage.is_down = True
        assert statuses(app, path) == [200] * 3
    assert limiter._storage.threads and not limiter._storage.threads & loop_threads


@pytest.mark.parametrize("path", ["/sync", "/async", "/default"])
def test_freezegun_is_followed_on_worker_threads(path):
    options = {"headers_enabled": True, "default_limits": ["1/minute"]}
    app, limiter = make(SlowAPIASGIMiddleware, storage_uri="memory://", **options)
    limiter._storage._may_block = True

    async def view(request: Request):
        return {}

    app.get("/sync")(limiter.limit("1/minute")(endpoint()))
    app.get("/async")(limiter.limit("1/minute")(view))
    app.get("/default")(endpoint())
    statuses(app, "/missing", 1)  # Imports that happen on first use need the real `datetime`.
    with freezegun.freeze_time("2020-01-01") as clock:
        assert TestClient(app).get(path).headers["retry-after"] == "61"
        assert statuses(app, path, 1) == [429]
        clock.tick(61)
        assert statuses(app, path, 2) == [200, 429]


@pytest.mark.parametrize("cost", [7.5, lambda request: 7.5])
def test_a_fractional_cost_is_rounded_up(cost):
    app, limiter = make(SlowAPIMiddleware, headers_enabled=True)

    @app.get("/")
    @limiter.limit("50/minute", cost=cost)
    async def view(request: Request):
        return {}

    assert TestClient(app).get("/").headers[FIELDS[1]] == "42"
    assert statuses(app, "/", 6) == [200] * 5 + [429]
