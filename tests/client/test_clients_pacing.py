"""Budgets, slots, and keeping under a gate that enforces the same rate."""

import random
import signal
import subprocess
import sys
import threading

import anyio
import httpx
import pytest
from support.servers import free_port, wait_for

from sluicegate import Limiter, ManualClock, RateLimitExceeded
from sluicegate.httpx import AsyncTransport, Transport
from sluicegate.wsgi import Gate

OK = httpx.MockTransport(lambda request: httpx.Response(200))


def test_calls_and_redirects_are_paced(caller, upstream):
    call = caller("2/minute")
    upstream.will_answer(302, "Location: /next", times=3)
    call(upstream.url)
    call(upstream.url)
    assert upstream.times == [0, 0, 60.2, 60.2, 120.4]


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://user:p%40ss@API.Test:443/a?b=c@d", "api.test"),
        ("http://api.test.:80", "api.test"),
        ("http://api.test:443", "api.test:443"),
        ("https://api.test.:8443", "api.test:8443"),
        ("http://[2001:DB8::80]", "[2001:db8::80]"),
        ("http://bücher.test", "xn--bcher-kva.test"),
    ],
)
def test_a_budget_is_the_limiters_own_for_that_host(url, key):
    limiter = Limiter("5/hour")
    with httpx.Client(transport=Transport(limiter, OK)) as client:
        client.get(url)
    assert limiter.peek(key=key).remaining == 4


def test_a_host_can_be_given_its_own_rate(clock):
    limiter = Limiter("1/hour", clock=clock)
    limiter.override("api.test", "3/second")
    with httpx.Client(transport=Transport(limiter, OK)) as client:
        for _ in range(4):
            client.get("http://api.test")
    assert clock() == 1


def behind_a_gate(rate, clock, delay, **options):
    """A transport to a limited app, a `delay()` away in each direction, and its statuses."""

    def app(environ, start_response):
        start_response("200 OK", [])
        return []

    gate = Gate(app, clock=clock, **options)
    gate.limit(rate)("/")
    inner, statuses = httpx.WSGITransport(gate), []

    def travel(request):
        clock.advance(delay())
        response = inner.handle_request(request)
        clock.advance(delay())
        statuses.append(response.status_code)
        return response

    return httpx.MockTransport(travel), statuses


@pytest.mark.parametrize("headers", [("ietf-6", "x"), ("x",), ("ietf-11",), ("ietf-12",), ()])
@pytest.mark.parametrize("rate", ["20/second", "20/second burst 5", "100/5s; 40/second"])
def test_a_gate_at_our_own_rate_refuses_nothing_and_is_kept_busy(rate, headers):
    clock, dice = ManualClock(1_800_000_000.3), random.Random(1)
    delays = iter([0.15])  # The first request has to connect.

    def delay():
        return next(delays, 0.08 if dice.random() < 0.01 else dice.uniform(0.001, 0.008))

    network, statuses = behind_a_gate(rate, clock, delay, headers=headers)
    with httpx.Client(transport=Transport(Limiter(rate, clock=clock), network)) as client:
        start = clock()
        for _ in range(401):
            client.get("http://api.test/")
    assert set(statuses) == {200}
    assert 400 / (clock() - start) >= 0.95 * 20


def test_a_bucket_with_nothing_to_keep_in_hand_is_slowed(caller_of, upstream):
    call = caller_of("httpx", "10/second burst 1")
    for _ in range(3):
        call(upstream.url)
    assert upstream.times == [0, 0.1025, 0.205]


def test_four_processes_get_everything_through_a_real_gate(serve, shared_url, tmp_path):
    (tmp_path / "api.py").write_text("""
from sluicegate.wsgi import Gate
gate = Gate(lambda environ, start: start("200 OK", []) and [], store="memory://")
gate.limit("20/second")("/")
""")
    server = serve("gunicorn api:gate -b 127.0.0.1:{port} --access-logfile -", cwd=tmp_path)
    code = f"""
import httpx, sluicegate.httpx
limiter = sluicegate.Limiter("20/second", store="{shared_url}", name="api")
client = httpx.Client(transport=sluicegate.httpx.Transport(limiter))
for _ in range(15):
    client.get("http://127.0.0.1:{server.port}").raise_for_status()
"""
    workers = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(4)]
    assert [worker.wait() for worker in workers] == [0] * 4
    wait_for(lambda: server.log.read_text().count('" 200 ') == 60)


def test_a_gate_at_a_lower_rate_is_followed_by_its_fields(clock):
    network, statuses = behind_a_gate("5/10s", clock, lambda: 0)
    with httpx.Client(transport=Transport(Limiter("5/second", clock=clock), network)) as client:
        for _ in range(16):
            client.get("http://api.test/")
    assert set(statuses) == {200} and clock() == 30


def test_a_slow_call_counts_once_from_its_response(clock, store):
    def slowly(request):
        clock.advance(3)
        return httpx.Response(200)

    limiter = Limiter("5/minute; 9 concurrent", store=store, name="api", clock=clock)
    with httpx.Client(transport=Transport(limiter, httpx.MockTransport(slowly))) as client:
        client.get("http://api.test")
        usage = limiter.peek(key="api.test")
        assert (usage.remaining, usage.reset_after) == (4, 60)
        client.get("http://api.test")  # By now that is this host's usual pace.
        usage = limiter.peek(key="api.test")
        assert (usage.remaining, usage.reset_after) == (3, 57)


@pytest.mark.parametrize("ending", ["read", "close"])
def test_a_slot_is_held_until_the_response_ends(caller, upstream, ending):
    limiter = Limiter("1 concurrent")
    call = caller(limiter)
    response = call(upstream.url, stream=True)
    assert not limiter.peek(key=upstream.host)
    getattr(call, ending)(response)
    assert limiter.peek(key=upstream.host)


def test_every_other_ending_frees_the_slot(caller, upstream, clock):
    limiter = Limiter("1 concurrent", clock=clock)
    call = caller(limiter, deadline=5)
    upstream.will_answer(429)
    upstream.will_answer(302, "Location: /next")
    assert call(upstream.url).content == b"body"
    call(upstream.url, "HEAD")
    assert limiter.peek(key=upstream.host)
    nobody = f"127.0.0.1:{free_port()}"
    with pytest.raises(Exception, match=r"(?i)connect"):
        call(f"http://{nobody}")
    assert limiter.peek(key=nobody)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancelled_calls_free_their_slots_and_places(store, backend):
    async def main():
        limiter = Limiter("9/hour; 1 concurrent", store=store, name="api")
        arrived = anyio.Event()

        async def answer(request):
            if not arrived.is_set():
                arrived.set()
                await anyio.sleep_forever()
            return httpx.Response(200)

        transport = AsyncTransport(limiter, httpx.MockTransport(answer), deadline=5)
        async with httpx.AsyncClient(transport=transport) as client:
            async with anyio.create_task_group() as calls:
                for _ in range(3):
                    calls.start_soon(client.get, "http://api.test")
                await arrived.wait()
                calls.cancel_scope.cancel()
            assert (await client.get("http://api.test")).status_code == 200

    anyio.run(main, backend=backend)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs Unix signals")
def test_ctrl_c_ends_a_pause(caller_of, upstream):
    limiter = Limiter("1 concurrent")
    upstream.will_answer(429, "Retry-After: 200")
    call = caller_of("requests", limiter)
    call(upstream.url, "POST")
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        call(upstream.url)
    assert limiter.peek(key=upstream.host) and len(upstream.arrivals) == 1


def test_a_rate_of_nothing_raises(caller, upstream):
    with pytest.raises(RateLimitExceeded):
        caller("0/second", deadline=None)(upstream.url)
    assert upstream.arrivals == []
