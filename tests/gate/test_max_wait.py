"""Delaying a request in place of refusing it."""

import asyncio
import math
import time

import fastapi
import httpx
import pytest
from support.web import admitted, send, view

from sluicegate import Limiter
from sluicegate.fastapi import Gate
from sluicegate.keys import everyone


@pytest.mark.parametrize("rate", ["1/2s", "1/2s burst 1"])
def test_a_request_is_delayed_up_to_max_wait(rate, limited, clock):
    app = limited(rate, limit={"max_wait": 2})
    responses = [(send(app), clock()) for _ in range(3)]
    assert [(response.status_code, time) for response, time in responses] == [
        (200, 0),
        (200, 2),
        (200, 4),
    ]
    assert "retry-after" not in responses[-1][0].headers


def test_a_turn_that_is_further_off_is_refused_at_once(limited, clock):
    app = limited("1/3s", limit={"max_wait": 2})
    send(app)
    assert (send(app).headers["retry-after"], clock()) == ("3", 0)
    clock.advance(1)
    assert (send(app).status_code, clock()) == (200, 3)


def test_only_a_limit_with_max_wait_makes_a_request_wait(web, app, gate, clock):
    web.route(app, "/")(gate.limit("1/second", max_wait=60)(gate.limit("3/10s")(view())))
    assert (admitted(app), clock()) == (3, 2)


@pytest.mark.parametrize("max_wait", [-1, None, math.inf, "1"])
def test_a_bad_max_wait_raises_when_it_is_declared(max_wait, gate):
    with pytest.raises((TypeError, ValueError), match="max_wait must be"):
        gate.limit("1/second", max_wait=max_wait)


def test_a_limiter_is_not_a_rate(gate):
    with pytest.raises(TypeError, match="not Limiter"):
        gate.limit(Limiter("1/second"))


def served(store, *limits):
    app, seen = fastapi.FastAPI(), []
    gate = Gate(app, store=store)

    async def endpoint(nth: int = 0):
        seen.append(nth)
        await asyncio.sleep(0.01)

    for rate, options in limits:
        endpoint = gate.limit(rate, **options)(endpoint)
    app.get("/")(endpoint)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test"), seen


@pytest.mark.parametrize("rate", ["1/20ms", "50/second burst 1", "1 concurrent"])
def test_requests_wait_in_order(rate, store):
    client, seen = served(store, (rate, {"max_wait": 30}))

    async def main():
        return await asyncio.gather(*(client.get(f"/?nth={nth}") for nth in range(8)))

    assert {response.status_code for response in asyncio.run(main())} == {200}
    assert seen == list(range(8))


def test_a_crowd_is_refused_as_soon_as_its_turns_are_too_far_off(store):
    client, _ = served(store, ("1/hour", {"max_wait": 2.5 * 3600}))

    async def main():
        await client.get("/")
        requests = [asyncio.create_task(client.get("/")) for _ in range(5)]
        refusals = await asyncio.gather(*requests[2:])
        assert not any(request.done() for request in requests[:2])
        return round(int(refusals[0].headers["retry-after"]), -3)

    assert asyncio.run(main()) == 11_000


def test_a_slot_that_stays_taken_is_refused_after_max_wait(web, app):
    def outer():
        start = time.monotonic()
        return {"status": send(app, "/inner").status_code, "took": time.monotonic() - start}

    limit = web.Gate(app).limit("1 concurrent", name="slot", max_wait=0.1)
    web.route(app, "/outer")(limit(outer))
    web.route(app, "/inner")(limit(view()))
    inner = send(app, "/outer").json()
    assert inner["status"] == 429 and inner["took"] >= 0.1


def test_a_request_that_is_cancelled_while_it_waits_costs_nothing(store):
    late = {"max_wait": 1.5 * 3600, "key": everyone}
    client, seen = served(store, ("1/hour burst 1", late))

    async def main():
        await client.get("/")
        for _ in range(3):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(client.get("/"), 0.15)

    asyncio.run(main())
    assert seen == [0]
