"""Microseconds for each interface on each store: what a gate or a transport adds, or a whole call.

Keys are 40 characters long, and 250 of them take turns, so that no path sees only its best case.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator
from itertools import count
from typing import Any

import flask
import httpx
from databases import KINDS, NAMES, starting
from decisions import each, keys
from fastapi import FastAPI
from harness import Work, print_header, print_row, race, redis_url
from web import asgi_requests, wsgi_requests

import sluicegate.asgi
import sluicegate.fastapi
import sluicegate.flask
import sluicegate.wsgi
from sluicegate import Limiter
from sluicegate._native import shared_path_prefixes
from sluicegate.httpx import Transport

RATE = "1000000/minute"
SAMPLE = keys(250, 500, length=40)
COLUMNS = ["allow", "refused", "aio.allow", "acquire", "aio.acquire", "reserve, settle"]
ADDED = ["Flask", "FastAPI", "WSGI", "ASGI", "httpx"]

names = map(str, count())


def awaiting(call: Callable[[str], Awaitable[object]]) -> Work:
    loop = asyncio.new_event_loop()

    async def calls() -> int:
        for key in SAMPLE:
            await call(key)
        return len(SAMPLE)

    return lambda: loop.run_until_complete(calls())


def classes(store: str) -> list[Work]:
    def limiter(rate: str = RATE) -> Limiter:
        return Limiter(rate, store=store, name=next(names), on_error="raise")

    spent, waiting, reserving = limiter("1/hour"), limiter(), limiter()
    spent.consume_many(SAMPLE)
    return [
        each(limiter().allow, SAMPLE),
        each(spent.allow, SAMPLE),
        awaiting(limiter().aio.allow),
        each(lambda key: waiting.acquire(1, key), SAMPLE),
        awaiting(lambda key: waiting.aio.acquire(1, key)),
        each(lambda key: reserving.reserve(5, key).settle(2), SAMPLE),
    ]


def plain_wsgi(environ: Any, start_response: Any) -> list[bytes]:
    start_response("200 OK", [])
    return [b"ok"]


async def plain_asgi(scope: Any, receive: Any, send: Any) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body"})


def around(store: str | None) -> list[Work]:
    """With no store, nothing is limited."""
    apps: list[Any] = [flask.Flask(__name__), FastAPI(), plain_wsgi, plain_asgi]
    transport: Any = httpx.MockTransport(lambda request: httpx.Response(200))

    async def endpoint() -> str:
        return "ok"

    apps[0].get("/")(lambda: "ok")
    apps[1].get("/")(endpoint)
    if store:
        modules = [sluicegate.flask, sluicegate.fastapi, sluicegate.wsgi, sluicegate.asgi]
        options = {"default": RATE, "store": store, "on_error": "raise"}
        gates = [
            it.Gate(app, name=next(names), **options) for it, app in zip(modules, apps, strict=True)
        ]
        apps[2:] = gates[2:]
        transport = Transport(Limiter(RATE, store=store, name=next(names)), transport)
    request = httpx.Request("GET", "https://api.example.com")
    drivers = zip([wsgi_requests, asgi_requests] * 2, apps, strict=True)
    calling = each(lambda _: transport.handle_request(request), SAMPLE)
    return [*(drive(app, bool(store)) for drive, app in drivers), calling]


def stores() -> Iterator[tuple[str, str]]:
    yield "Memory", "memory://"
    name = f"bench-{os.getpid()}"
    yield "Shared memory", f"shared://{name}"
    os.unlink(shared_path_prefixes()[0] + name)
    with redis_url() as url:
        yield "Redis", url
    for kind in KINDS:
        with starting() as start:
            yield NAMES[kind], start(kind, durable=True).url()


def main() -> None:
    print_header(["Store", *(f"`{column}`" for column in COLUMNS), *ADDED])
    with contextlib.closing(stores()) as each_store:
        for label, store in each_store:
            works = dict(zip(COLUMNS + ADDED, classes(store) + around(store), strict=True))
            bare = {f"bare {name}": work for name, work in zip(ADDED, around(None), strict=True)}
            took = race(works | bare, rounds=30 if "emory" in label else 3)
            micros = [(took[name] - took.get(f"bare {name}", 0)) / 1000 for name in works]
            print_row(
                [label, *(f"{it:,.{2 if it < 1 else 1 if it < 20 else 0}f}" for it in micros)]
            )
