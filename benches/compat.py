"""Each drop-in module beside its original, through the same calls."""

import asyncio
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from types import ModuleType
from typing import Any

import flask
from fastapi import FastAPI, Request, Response
from harness import Row, Work, race
from web import RATE, asgi_requests, wsgi_requests

PLENTY = 10**9
CALLS = 10_000
KEYS = [f"user:{n % 1000}" for n in range(CALLS)]
STRATEGIES = ["fixed-window", "moving-window", "sliding-window-counter"]

Load = Callable[[str], ModuleType]
"""Imports a module of the original's, or ours of the same name."""

LOADERS: dict[str, Load] = {
    "ours": lambda name: importlib.import_module(f"sluicegate.compat.{name}"),
    "peer": importlib.import_module,
}


def limits_hit(strategy: str, load: Load) -> Work:
    storage = load("limits.storage").MemoryStorage()
    limiter = load("limits.strategies").STRATEGIES[strategy](storage)
    item = load("limits").parse("1000/minute")

    def work() -> int:
        for key in KEYS:
            limiter.hit(item, key)
        return CALLS

    return work


def token_bucket_consume(load: Load) -> Work:
    package = load("token_bucket")
    limiter = package.Limiter(1000, PLENTY, package.MemoryStorage())

    def work() -> int:
        for key in KEYS:
            limiter.consume(key)
        return CALLS

    return work


def ratelimit_call(load: Load) -> Work:
    limited = load("ratelimit").limits(calls=PLENTY, period=60)(lambda: None)

    def work() -> int:
        for _ in repeat(None, CALLS):
            limited()
        return CALLS

    return work


def aiolimiter_acquire(load: Load) -> Work:
    async def acquires() -> int:
        limiter = load("aiolimiter").AsyncLimiter(PLENTY)
        for _ in repeat(None, CALLS):
            await limiter.acquire()
        return CALLS

    return lambda: asyncio.run(acquires())


def flask_requests(decorated: bool, load: Load | None) -> Work:
    app = flask.Flask(__name__)

    def view() -> str:
        return "ok"

    if load:
        key = load("flask_limiter.util").get_remote_address
        # Ours has no storage configured, so workers would share it. The original warns at that.
        uri = "memory://" if load is LOADERS["peer"] else None
        limiter = load("flask_limiter").Limiter(
            key, app=app, default_limits=[RATE], storage_uri=uri, headers_enabled=True
        )
        view = limiter.limit(RATE)(view) if decorated else view
    app.get("/")(view)
    return wsgi_requests(app, load is not None)


def fastapi_requests(middleware: str | None, load: Load | None) -> Work:
    app = FastAPI()

    async def view(request: Request, response: Response) -> dict[str, bool]:
        return {"ok": True}

    if load:
        key = load("slowapi.util").get_remote_address
        app.state.limiter = load("slowapi").Limiter(key, [RATE], headers_enabled=True)
        if middleware:
            app.add_middleware(getattr(load("slowapi.middleware"), middleware))
        else:
            view = app.state.limiter.limit(RATE)(view)
    app.get("/")(view)
    return asgi_requests(app, load is not None)


def rows() -> Iterator[Row]:
    requests: list[tuple[str, str, Any, int]] = [
        ("Flask-Limiter", "a decorator", partial(flask_requests, True), 12),
        ("Flask-Limiter", "a default limit", partial(flask_requests, False), 12),
        ("slowapi", "a decorator", partial(fastapi_requests, None), 7),
        ("slowapi", "`SlowAPIMiddleware`", partial(fastapi_requests, "SlowAPIMiddleware"), 7),
        (
            "slowapi",
            "`SlowAPIASGIMiddleware`",
            partial(fastapi_requests, "SlowAPIASGIMiddleware"),
            7,
        ),
    ]
    for peer, way, make, target in requests:
        took = race({name: make(load) for name, load in {"bare": None, **LOADERS}.items()}, 30)
        ours, theirs = ((took[name] - took["bare"]) / 1000 for name in LOADERS)
        yield Row(f"{peer}, added to a request by {way}", ours, "µs", peer, theirs, target)
    calls: list[tuple[str, str, Callable[[Load], Work], int]] = [
        ("token-bucket", "`consume`", token_bucket_consume, 2),
        ("ratelimit", "a decorated call", ratelimit_call, 2),
        ("aiolimiter", "uncontended `acquire`", aiolimiter_acquire, 2),
        # Last, since the original's timer threads go on running.
        *(("limits", f"`hit`, {name}", partial(limits_hit, name), 10) for name in STRATEGIES),
    ]
    for peer, work, make, target in calls:
        took = race({name: make(load) for name, load in LOADERS.items()})
        yield Row(f"{peer}, {work}", took["ours"], "ns", peer, took["peer"], target)
