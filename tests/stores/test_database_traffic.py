"""Real servers at work."""

import contextlib
import json
import re
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.database_servers import KINDS, on, on_each, over_a_network
from support.programs import HOLD_SLOTS
from support.redis_servers import Proxy
from support.servers import wait_for
from support.web import FastAPI, Flask, admitted, view

from sluicegate import Limiter
from sluicegate._native import forget_recent_stores
from sluicegate.keys import everyone
from sluicegate.stores import _adapt


@over_a_network
def test_a_decision_is_one_round_trip_or_two_after_anothers(database):
    space = f"t{uuid.uuid4().hex}"
    other = Limiter("100/hour", store=database.url(space), name="x")
    with contextlib.closing(Proxy(database.port)) as proxy:
        limiter = Limiter("100/hour", store=database.url(space, port=proxy.port), name="x")

        def trips(before=lambda: None):
            """The usual number: the first call prepares, and a driver has chores of its own."""
            counts = []
            for _ in range(9):
                before()
                start = proxy.trips
                assert limiter.decide()
                counts.append(proxy.trips - start)
            return sorted(counts)[4]

        assert [trips(), trips(other.allow), trips(other.reset)] == [1, 2, 2]


HAMMER = """
import json, sluicegate, sys
print(flush=True)
sys.stdin.readline()
limiter = sluicegate.Limiter("4000/day", store=sys.argv[1], name="x", on_error="raise")
limiter.peek()
print(flush=True)
sys.stdin.readline()
print(sum(iter(limiter.allow, False)))
"""


@on_each
def test_eight_processes_make_the_table_and_share_a_hot_key(database):
    command = [sys.executable, "-c", HAMMER, database.empty_url()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(8)]
        for _ in range(2):
            assert [worker.stdout.readline() for worker in workers] == [b"\n"] * 8
            for worker in workers:
                worker.stdin.write(b"\n")
        counts = [json.loads(worker.stdout.read()) for worker in workers]
    assert sum(counts) == 4000 and min(counts) > 0


@on("postgresql", "mysql")
def test_the_strictest_isolation_level_is_no_failure(kind, start_database):
    flags = (
        "-c default_transaction_isolation=" if kind == "postgresql" else "--transaction-isolation="
    )
    url = start_database(kind, flags=f"{flags}serializable").url()

    def spend(nth):
        limiter = Limiter("10/hour", store=url + " " * nth, name="x", on_error="raise")
        return sum(limiter.allow(key) for key in range(30) for _ in range(4))

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(spend, range(6))) == 300


@on("postgresql", "mysql", "sqlite", "mongodb")
def test_expired_rows_go_and_live_ones_stay(database):
    space = f"t{uuid.uuid4().hex}"
    brief = Limiter("1/10ms", store=database.url(space), name="brief")
    lasting = Limiter("1/hour", store=database.url(space), name="lasting")
    brief.override("vip", "7/second")
    assert lasting.allow() and all(brief.consume_many(range(200)))

    def rows_after_another_process_has_called():
        forget_recent_stores()
        Limiter("1/hour", store=database.url(space) + " ", name="lasting").peek()
        return database.count_values(space)

    assert rows_after_another_process_has_called() > 2
    wait_for(lambda: rows_after_another_process_has_called() == 2)
    assert not lasting.allow() and brief.peek(1, "vip").limit == 7


@on("memcached")
def test_memcached_is_given_expiries_that_it_understands(database):
    def seconds_left(seconds):
        url = database.url(prefix := uuid.uuid4().hex)
        with contextlib.closing(_adapt(url)[1][0].connect()) as connection:
            assert connection.replace("key", None, b"\r\nEND\r\n", seconds)[1][0] == b"\r\nEND\r\n"
        return int(re.search(r" t(-?\d+)", database.ask(f"mg {prefix}:key t"))[1])

    for seconds in [1, 30 * 86400 - 1, 30 * 86400, 366 * 86400]:
        assert seconds <= seconds_left(seconds) < seconds + 4000
    assert seconds_left(None) == seconds_left(40 * 365 * 86400) == -1


def test_keys_spread_over_memcached_servers_and_one_that_dies_takes_only_its_own(start_database):
    servers = [start_database("memcached") for _ in range(3)]
    hosts = [f"127.0.0.1:{server.port}" for server in servers]
    one, other = (
        Limiter("1/hour", store=f"memcached://{','.join(order)}?timeout=10", name="x")
        for order in (hosts, hosts[::-1])
    )
    assert all(one.consume_many(range(300))) and not any(other.consume_many(range(300)))
    servers[0].kill()
    decisions = [one.decide(1, key) for key in range(300)]
    assert not any(decisions) and 50 < sum(it.degraded for it in decisions) < 150


@on_each
@pytest.mark.parametrize("framework", [Flask, FastAPI])
def test_a_refusal_by_one_limit_leaves_the_other_uncharged(database, framework):
    app = framework().app()
    gate = framework.Gate(app, store=database.empty_url(), on_error="raise")
    gate.limit("20/month", key=everyone, name="all")(app)
    app.get("/")(gate.limit("2/minute; 1 concurrent")(view()))
    assert [admitted(app, "/", 10), admitted(app, "/not-found", 30)] == [2, 18]


def test_a_killed_process_loses_its_slots_and_a_live_one_does_not(lasting_database):
    """Leases run on real time, so this one waits for them."""
    urls = [lasting_database(kind).empty_url() for kind in KINDS]
    limiters = [Limiter("3 concurrent", store=url, name="x", on_error="raise") for url in urls]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        for limiter in limiters:
            stack.enter_context(limiter.reserve())
        holder = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", HOLD_SLOTS, *urls], **pipes)
        )
        holder.stdout.readline()
        holder.kill()
        assert {limiter.peek().remaining for limiter in limiters} == {1}
        wait_for(lambda: all(limiter.peek().remaining >= 2 for limiter in limiters))
        assert {limiter.peek().remaining for limiter in limiters} == {2}
