"""How often the server is asked, and from where."""

import asyncio
import random
import subprocess
import sys

import pytest
import redis
import uvloop
from support.servers import free_port
from support.web import FastAPI, Flask, admitted, send, view

from sluicegate import Limiter, ManualClock
from sluicegate.keys import everyone


@pytest.fixture
def counted(proxy):
    def make(rate, **options):
        limiter = Limiter(rate, store=f"{proxy.url}?timeout=10", name="x", **options)
        proxy.trips = 0
        return limiter

    return make


def test_layers_and_batches_take_one_round_trip(counted, proxy):
    limiter = counted("5/second; 9/minute burst 9; 99/month")
    assert limiter.decide().remaining == 4
    assert sum(limiter.consume_many([*range(10)] * 6)) == 50
    assert proxy.trips == 2


def test_a_gates_limits_take_one_round_trip(proxy):
    app = Flask().app()
    gate = Flask.Gate(app, store=proxy.url)
    gate.limit("20/minute", key=everyone)(app)
    app.get("/")(gate.limit("2/minute")(view()))
    proxy.trips = 0
    assert send(app).headers["ratelimit-remaining"] == "1" and proxy.trips == 1
    assert admitted(app, "/missing", 30) == 19


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_concurrent_calls_share_round_trips(counted, proxy, run):
    aio = counted("150/hour").aio

    async def together():
        return await asyncio.gather(*(aio.allow() for _ in range(200)))

    assert sum(run(together())) == 150 and proxy.trips < 10


def test_a_call_that_is_cancelled_before_it_leaves_costs_nothing(counted):
    limiter = counted("5/hour")

    async def cancel_one():
        tasks = [asyncio.create_task(limiter.aio.allow()) for _ in range(2)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        return await tasks[1]

    assert asyncio.run(cancel_one()) and limiter.peek().remaining == 4


def test_a_refusal_is_remembered_for_a_second_at_most(counted, proxy, clock):
    limiter = counted("5/minute", clock=clock)
    limiter.consume(5)
    assert not any(limiter.consume(cost) for cost in [1, 1, 2, 5] * 100) and proxy.trips == 2
    clock.advance(0.9)
    assert limiter.decide().retry_after == 59.1 and proxy.trips == 2
    clock.advance(0.1)
    assert not limiter.allow() and proxy.trips == 3


def test_no_remembered_refusal_is_in_the_way(counted, clock):
    limiter = counted("5/500ms", clock=clock)
    assert [limiter.consume(cost) for cost in (3, 3, 2, 1)] == [True, False, True, False]
    assert counted("6/500ms", clock=clock).allow() and not limiter.allow()
    clock.advance(0.5)
    assert limiter.consume(5) and not limiter.allow()
    limiter.reset()
    assert limiter.allow()


@pytest.mark.parametrize("limit", [7, 1000, 1050])
def test_prefetch_alone_gets_exactly_the_limit_in_few_trips(counted, proxy, clock, limit):
    limiter = counted(f"{limit}/hour", prefetch=100, clock=clock)
    assert [limiter.decide().remaining for _ in range(limit)] == [*reversed(range(limit))]
    assert not any(limiter.allow() for _ in range(200))
    assert proxy.trips <= limit // 100 + limit % 100 + 2


def test_prefetch_holds_back_less_than_one_batch(counted, clock):
    prefetching = counted("1000/hour", prefetch=100, clock=clock)
    other = counted("1000/hour", clock=clock)

    async def together():
        return await asyncio.gather(*(prefetching.aio.allow() for _ in range(150)))

    assert all(asyncio.run(together()))
    held = 1000 - 150 - sum(other.allow() for _ in range(1000))
    assert 0 < held < 100
    # Those few can be spent in a later window, and nothing else can.
    clock.advance(3600)
    assert sum(prefetching.allow() for _ in range(2000)) == 1000 + held


FORK_AND_EXIT = """
import asyncio, os, sys, threading, sluicegate
limiter = sluicegate.Limiter("100/hour", store=sys.argv[1], name="x", prefetch=10, on_error="raise")
def spend():
    return sum(limiter.allow() + asyncio.run(limiter.aio.allow()) for _ in range(100))
def hammer():
    while True:
        limiter.peek()
first = limiter.allow() + asyncio.run(limiter.aio.allow())
threading.Thread(target=hammer, daemon=True).start()
for _ in range(3):
    if os.fork() == 0:
        sys.exit(spend())
print(first + spend() + sum(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(3)))
"""


def test_both_forms_work_after_a_fork_and_exit_cleanly(redis_url):
    command = [sys.executable, "-Wignore", "-c", FORK_AND_EXIT, redis_url]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("100\n", "")


@pytest.mark.parametrize(
    ("rate", "algorithm"),
    [
        *[
            ("40/minute", algorithm)
            for algorithm in ["sliding-log", "weighted-counter", "fixed-window"]
        ],
        ("40/minute burst 9", None),
        (f"{10**15 - 1}/3000 days burst {10**15}", None),
    ],
)
def test_late_refunds_agree_with_private_memory(redis_url, rate, algorithm):
    def history(store):
        clock, chance, seen = ManualClock(1_700_000_000), random.Random(3), []

        def meanwhile(request):
            for _ in range(chance.randrange(3)):
                clock.advance(chance.choice([0, 0.01, 1.3, 9]))
                visit(chance.choice(["/refused", "/missing", "/missing"]))

        def visit(path):
            seen.append(dict(send(app, path).headers))

        app = Flask().app()
        gate = Flask.Gate(app, store=store, clock=clock, on_error="raise")
        scale = 10**13 if "days" in rate else 1
        gate.limit(rate, algorithm=algorithm, cost=3 * scale)(app)
        app.get("/refused")(gate.limit("0/minute", key=meanwhile)(view()))
        for _ in range(120):
            clock.advance(1.5)
            visit("/refused")
        return seen

    assert history(redis_url) == history(None)


def test_calls_that_go_together_share_runs_of_the_script_and_keep_their_order(fleet):
    server = fleet.start()
    limiter = Limiter("2/hour", store=server.url, name="x", on_error="raise")
    Limiter("2/hour", store=f"{server.url}?timeout=9", name="x").override(7, "1/hour")
    server.admin.config_resetstat()
    assert limiter.consume_many([*range(10, 50)] * 3) == [True] * 80 + [False] * 40
    assert server.admin.info("commandstats")["cmdstat_evalsha"]["calls"] == 4
    assert limiter.consume_many([6, 7, 8] * 2) == [True] * 4 + [False, True]


def test_one_calls_error_does_not_spoil_those_that_went_with_it(fleet):
    server = fleet.start()
    limiter = Limiter("5/hour", store=server.url, name="x", on_error="deny")
    limiter.allow("spoilt")
    server.admin.set(*server.admin.keys(), "no hash")
    assert limiter.consume_many(["before", "spoilt", "after"]) == [True, False, True]


def test_a_call_on_a_long_log_touches_only_a_few_short_fields(fleet, clock):
    server = fleet.start()
    limiter = Limiter("1000/minute", store=server.url, name="x", clock=clock, on_error="raise")
    for nth in range(3000):
        if nth == 2000:
            server.admin.config_resetstat()
        clock.advance(0.0606)
        assert limiter.allow()
    stats = server.admin.info("commandstats")
    assert stats["cmdstat_hget"]["calls"] < 2200 and stats["cmdstat_hset"]["calls"] == 1000
    (key,) = server.admin.keys()
    assert max(map(len, redis.Redis("127.0.0.1", server.port).hvals(key))) < 300


@pytest.mark.parametrize("framework", [Flask, FastAPI])
def test_a_tier_a_quota_a_slot_and_a_global_limit_take_few_round_trips(proxy, framework):
    app = framework().app()
    gate = framework.Gate(app, store=proxy.url)
    gate.limit("20/minute", key=everyone)(app)
    app.get("/")(gate.limit(lambda request: request.headers["tier"])(view()))
    late = framework is Flask
    for tier, trips in [("5/minute; 9/month", 1 + late), ("5/minute; 2 concurrent", 2 + late)]:
        proxy.trips = 0
        assert send(app, headers={"tier": tier}).status_code == 200
        assert proxy.trips == trips


def test_a_forked_child_finds_the_cluster_past_a_dead_seed(lasting):
    url = f"redis+cluster://127.0.0.1:{free_port()},127.0.0.1:{lasting('cluster')[0].port}"
    code = f"""
import os, sluicegate
limiter = sluicegate.Limiter("9/second", store={url!r}, name="forked", on_error="raise")
if os.fork() == 0:
    print(limiter.allow())
else:
    os.wait()
"""
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
        == "True\n"
    )
