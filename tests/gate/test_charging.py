"""The charge loop that every gate shares, where its stages wait, raise or overlap."""

import asyncio
import contextlib
import logging
import sys
import threading

import fastapi
import httpx
import pytest
from support.loops import until_no_call_is_under_way
from support.own_store import Dictionary
from support.web import admitted, send, view

import sluicegate.wsgi
from sluicegate import Limiter
from sluicegate.fastapi import Gate
from sluicegate.keys import everyone


def test_a_log_filter_that_calls_the_store_does_not_get_a_requests_answer(caplog):
    own, app = Dictionary(), fastapi.FastAPI()
    app.get("/")(Gate(app, store=own).limit("1/hour")(view()))
    alerts = Limiter("100/minute", store=own, name="alerts")
    caplog.set_level(logging.INFO, "sluicegate")
    caplog.handler.addFilter(log_filter := lambda record: alerts.allow())
    try:
        assert admitted(app) == 1
    finally:
        caplog.handler.removeFilter(log_filter)
    assert alerts.peek().remaining < 100


def test_the_refund_after_a_function_raises_stays_off_the_loop():
    own, app, callers = Dictionary(), fastapi.FastAPI(), set()
    gate = Gate(app, store=own)
    gate.limit("5/hour", key=everyone, name="all")(app)

    @gate.limit("5/hour", key=lambda request: 1 / 0)
    async def helper():
        pass

    @app.get("/")
    async def endpoint():
        await helper()

    own.before = lambda method: callers.add(threading.current_thread())
    with pytest.raises(ZeroDivisionError):
        send(app)
    assert callers and threading.current_thread() not in callers
    assert gate.usage("all").remaining == 5


def test_helpers_that_run_together_in_one_request_are_each_charged(store):
    app = fastapi.FastAPI()
    gate = Gate(app, store=store)

    async def helper():
        pass

    helpers = [gate.limit("5/hour", key=everyone, name=name)(helper) for name in "abc"]

    @app.get("/")
    async def endpoint():
        await asyncio.gather(*(limited() for limited in helpers))

    assert admitted(app, tries=2) == 2
    assert [gate.usage(name).remaining for name in "abc"] == [3, 3, 3]


@pytest.mark.parametrize(
    "options",
    [{"key": lambda request: 1 / 0}, {"key": everyone}, {"key": everyone, "max_wait": 7200}],
    ids=["raises", "refuses", "is cancelled"],
)
def test_a_helpers_failure_that_the_endpoint_catches_keeps_the_endpoints_charge(store, options):
    app = fastapi.FastAPI()
    gate = Gate(app, store=store)

    @gate.limit("1/hour", **options)
    async def helper():
        pass

    @app.get("/")
    @gate.limit("3/hour")
    async def endpoint():
        for _ in range(2):
            with contextlib.suppress(Exception):
                await asyncio.wait_for(helper(), 0.05)

    assert admitted(app, tries=5) == 3


def test_a_helper_that_is_admitted_after_its_request_has_ended_holds_no_slot(store):
    app, stragglers = fastapi.FastAPI(), []
    gate = Gate(app, store=store)

    async def late(request):
        await has_ended.wait()
        return "everybody"

    @gate.limit("1 concurrent", key=late, name="slot")
    async def helper():
        pass

    @app.get("/")
    async def endpoint():
        stragglers.append(asyncio.ensure_future(helper()))
        await asyncio.sleep(0)

    async def main():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            await client.get("/")
        has_ended.set()
        await asyncio.gather(*stragglers)
        await until_no_call_is_under_way()

    has_ended = asyncio.Event()
    asyncio.run(main())
    assert gate.usage("slot", "everybody").remaining == 1


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it needs TaskGroup")
def test_refusals_in_a_task_group_are_one_429(store):
    app = fastapi.FastAPI()
    gate = Gate(app, store=store)

    async def helper():
        pass

    helpers = [gate.limit("1/hour", name=name)(helper) for name in "ab"]

    @app.get("/")
    @gate.limit("5/hour", key=everyone, name="endpoint")
    async def endpoint():
        async with asyncio.TaskGroup() as group:
            for limited in helpers:
                group.create_task(limited())

    assert [send(app).status_code for _ in range(3)] == [200, 429, 429]
    assert gate.usage("endpoint").remaining == 4


def test_a_plain_function_may_return_an_awaitable(web, app, gate):
    async def key():
        await asyncio.sleep(0)
        return "everybody"

    web.route(app, "/")(gate.limit("3/hour", key=lambda request: key())(view()))
    assert admitted(app, tries=2) + admitted(app, address="192.0.2.9") == 3


def test_headers_that_are_reused_still_have_each_responses_own_figures(web, app, gate):
    for limit in (3, 3 + 1024):
        web.route(app, f"/{limit}")(gate.limit(f"{limit}/minute")(view()))
    web.route(app, "/hourly")(gate.limit("12/90s")(view()))
    web.route(app, "/alike")(gate.limit("21/90s")(view()))
    seen = [send(app, path).headers for path in ["/3", "/1027", "/3", "/hourly", "/alike"]]
    assert [it["RateLimit-Remaining"] for it in seen] == ["2", "1026", "1", "11", "20"]
    assert [it["RateLimit-Policy"] for it in seen[3:]] == ["12;w=90", "21;w=90"]


@pytest.mark.parametrize(
    ("path", "matched"),
    [
        ("/", {"/*", "/"}),
        ("/a", {"/*", "/a", "/a/*", "/{x}"}),
        ("/a/b.json", {"/*", "/a/*", "/a/{x}.json", "/{x}/b.json", "/{x}/{y}/*"}),
        ("/a/.json", {"/*", "/a/*", "/{x}/{y}/*"}),
        ("/ab//c/d/", {"/*", "/{x}/{y}/*"}),
    ],
)
def test_a_path_meets_every_pattern_that_matches_it(path, matched):
    patterns = ["/*", "/", "/a", "/a/*", "/{x}", "/a/{x}.json", "/{x}/b.json", "/{x}/{y}/*"]
    gate = sluicegate.wsgi.Gate(
        lambda environ, start: start("200 OK", []) and [], store="memory://"
    )
    for pattern in patterns:
        gate.limit("1/hour", key=everyone, name=pattern)(pattern)
    gate({"REQUEST_METHOD": "GET", "PATH_INFO": path}, lambda *_: True)
    assert {pattern for pattern in patterns if not gate.usage(pattern)} == matched
