"""The pause that a server asks for, which every caller on the store keeps."""

import asyncio
import subprocess
import sys
import time

import httpx
import pytest
from support.servers import free_port

from sluicegate import Limiter, RateLimitExceeded
from sluicegate.httpx import AsyncTransport, Transport


@pytest.mark.parametrize("kind", ["requests", "httpx-asyncio", "httpx2-trio"])
def test_a_pause_reaches_another_client_on_the_store(caller_of, upstream, clock, store, kind):
    one, other = (
        caller_of(kind, Limiter("100/second", store=store, name="api", clock=clock))
        for _ in range(2)
    )
    upstream.will_answer(429, "Retry-After: 2")
    assert one(upstream.url, "POST").status_code == 429
    other(upstream.url)
    assert upstream.times == [0, 2]


def test_a_pause_reaches_another_process(caller_of, upstream, shared_url):
    code = f"""
import httpx, sluicegate.httpx
limiter = sluicegate.Limiter("100/second", store="{shared_url}", name="api")
httpx.Client(transport=sluicegate.httpx.Transport(limiter)).get("{upstream.url}")
"""
    upstream.will_answer(429, "Retry-After: 1000")
    subprocess.run([sys.executable, "-c", code], check=True)
    call = caller_of("requests", Limiter("100/second", store=shared_url, name="api"))
    with pytest.raises(RateLimitExceeded, match="pause") as raised:
        call(upstream.url)
    assert 900 < raised.value.decision.retry_after <= 1000 and len(upstream.arrivals) == 1


@pytest.mark.parametrize("prefetch", [None, 10_000_000])
def test_pauses_at_the_same_time_do_not_add_up(clock, store, prefetch):
    waits, arrived = [2, 2, 1, 5, 2, 2, 3, 2, 5, 2], asyncio.Event()

    async def answer(request):
        if not waits:
            return httpx.Response(200)
        wait = waits.pop()
        await arrived.wait() if waits else arrived.set()
        return httpx.Response(429, headers={"Retry-After": str(wait)})

    async def main():
        limiter = Limiter("99/second", store=store, name="api", clock=clock, prefetch=prefetch)
        transport = AsyncTransport(limiter, httpx.MockTransport(answer))
        async with httpx.AsyncClient(transport=transport) as client:
            await asyncio.gather(*(client.post("http://api.test") for _ in range(10)))
            await asyncio.gather(*(client.post("http://api.test") for _ in range(10)))

    asyncio.run(main())
    assert clock() == 5


def test_those_who_were_waiting_pause_too_and_then_keep_the_pace(clock):
    times = []

    def answer(request):
        times.append(clock())
        return httpx.Response(429 if len(times) == 2 else 200, headers={"Retry-After": "20"})

    async def main():
        transport = AsyncTransport(Limiter("1/second", clock=clock), httpx.MockTransport(answer))
        async with httpx.AsyncClient(transport=transport) as client:
            await asyncio.gather(*(client.post("http://api.test") for _ in range(5)))

    asyncio.run(main())
    assert times == pytest.approx([0, 1.025, 21.025, 22.05, 23.075])


def test_a_pause_on_the_real_clock_is_slept(caller, upstream):
    upstream.clock, call = time.monotonic, caller(Limiter("100/second"))
    upstream.will_answer(429, "Retry-After: 0.1")
    call(upstream.url, "POST")
    call(upstream.url)
    assert upstream.times[1] - upstream.times[0] >= 0.1


@pytest.mark.parametrize(
    ("status", "fields", "pause"),
    [
        (200, ["RateLimit-Remaining: 0", "RateLimit-Reset: 4"], 4),
        (200, ["RateLimit-Remaining: 1", "RateLimit-Reset: 4"], 0),
        (200, ['RateLimit: "a";r=0;t=4', 'RateLimit: "b";r=0;t=6, "c";r=1;t=9'], 6),
        (200, ["X-RateLimit-Remaining: 0", "X-RateLimit-Reset: 1800000004"], 4),
        (200, ["X-RateLimit-Remaining: 0", "X-RateLimit-Reset: 1800000004500"], 4.5),
        # It is our own rate, but our one call cannot have used it up.
        (200, ["RateLimit-Limit: 1000", "RateLimit-Remaining: 0", "RateLimit-Reset: 1"], 1),
        (429, ["Retry-After: 2", "RateLimit-Remaining: 0", "RateLimit-Reset: 60"], 2),
        (403, ["Retry-After: 3"], 3),
        (202, ["Retry-After: 3"], 0),
    ],
)
def test_the_fields_that_pause_a_host(caller_of, upstream, clock, status, fields, pause):
    clock.advance(1_800_000_000)
    call = caller_of("httpx")
    upstream.will_answer(status, *fields)
    call(upstream.url, "POST")
    call(upstream.url)
    assert upstream.times[1] - upstream.times[0] == pause


def test_a_long_pause_costs_no_tokens_and_ends_within_an_hour(caller, upstream, clock):
    limiter = Limiter("10/week; 1 concurrent", clock=clock)
    call = caller(limiter)
    upstream.will_answer(429, "Retry-After: 80000")
    assert call(upstream.url).status_code == 429
    for _ in range(20):
        with pytest.raises(RateLimitExceeded, match="pause"):
            call(upstream.url)
    clock.advance(3600)
    assert call(upstream.url).status_code == 200
    assert upstream.times == [0, 3600]


def test_a_pause_is_for_one_host(clock):
    refuse = httpx.MockTransport(lambda _: httpx.Response(429, headers={"Retry-After": "9"}))
    with httpx.Client(transport=Transport(Limiter("9/second", clock=clock), refuse)) as client:
        client.post("http://one.test")
        client.post("http://other.test")
    assert clock() == 0


@pytest.mark.parametrize("on_error", ["local", "allow"])
def test_retry_after_holds_while_the_store_is_down(caller_of, upstream, clock, on_error):
    down = f"redis://127.0.0.1:{free_port()}"
    limiter = Limiter("9/second", store=down, name="api", clock=clock, on_error=on_error)
    upstream.will_answer(429, "Retry-After: 5")
    assert caller_of("httpx-asyncio", limiter)(upstream.url).status_code == 200
    assert upstream.times == [0, 5]
