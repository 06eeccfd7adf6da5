"""`reserve`, `settle` and concurrency, on every store."""

import asyncio
import math
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from support.database_servers import KINDS
from support.programs import HOLD_SLOTS
from support.servers import wait_for

from sluicegate import FixedWindow, Limiter, RateLimitExceeded, TokenBucket
from sluicegate.stores.conformance import each_algorithm


@pytest.fixture
def options(store, clock):
    return {"store": store, "name": "limit", "clock": clock}


@each_algorithm
def test_the_true_cost_is_booked_once(algorithm, options):
    limiter = Limiter("1000/minute", algorithm=algorithm, **options)
    with limiter.reserve(100) as reservation:
        assert reservation.decision.remaining == 900
        reservation.settle(30)
        reservation.settle(30)
        with pytest.raises(RuntimeError, match="already settled, at 30"):
            reservation.settle(0)
    with limiter.reserve(100):
        pass
    assert limiter.peek().remaining == 870


@each_algorithm
def test_the_next_request_waits_for_a_debt(algorithm, options, clock):
    limiter = Limiter("1000/minute", algorithm=algorithm, **options)
    limiter.reserve(100).settle(1500)
    with pytest.raises(RateLimitExceeded) as refusal:
        limiter.reserve(1)
    wait = pickle.loads(pickle.dumps(refusal.value)).decision.retry_after
    assert wait > 30
    clock.advance(wait - 0.000001)
    assert not limiter.allow()
    clock.advance(0.000001)
    assert limiter.allow()


def test_a_refund_gives_the_next_window_nothing(options, clock):
    limiter = FixedWindow(60, 10, **options)
    clock.advance(59)
    reservation = limiter.reserve(10)
    clock.advance(2)
    limiter.consume(10)
    reservation.settle(0)
    assert not limiter.allow()


def test_a_refund_of_tokens_that_have_refilled_gives_nothing(options, clock):
    bucket = TokenBucket(10, 1, **options)
    reservation = bucket.reserve(10)
    clock.advance(10)
    assert bucket.consume(10)
    reservation.settle(0)
    assert not bucket.consume()


@each_algorithm
def test_every_store_settles_as_private_memory_does(algorithm, options, clock):
    rate = "300/minute; 9 concurrent"
    limiters = [
        Limiter(rate, algorithm=algorithm, **where) for where in (options, {"clock": clock})
    ]
    chance, held = random.Random(5), []
    for _ in range(400):
        clock.advance(chance.choice([0, 0.5, 4]))
        tokens = chance.randrange(20)
        if limiters[1].peek(tokens):
            held.append([limiter.reserve(tokens) for limiter in limiters])
        if len(held) > chance.randrange(12):
            actual = chance.randrange(25)
            for reservation in held.pop(chance.randrange(len(held))):
                with reservation:
                    reservation.settle(actual)
        assert limiters[0].peek(50) == limiters[1].peek(50)


def test_a_slot_is_held_until_it_is_left(options, clock):
    limiter = Limiter("1000/day; 2 concurrent", **options)
    with limiter.reserve(100, "a"), limiter.reserve(100, "a") as second:
        clock.advance(3600)
        second.settle(1)
        with limiter.reserve(key="b"), pytest.raises(RateLimitExceeded, match="2 concurrent"):
            limiter.reserve(100, "a")
        second.release()
        with pytest.raises(ZeroDivisionError), limiter.reserve(100, "a"):
            raise ZeroDivisionError
        assert limiter.peek(1, "a").remaining == 1
    assert limiter.peek(1, "a").remaining == 2
    assert limiter.peek(799, "a") and not limiter.peek(800, "a")


def test_refunds_leave_every_store_merging_the_same_entries(options, clock):
    limiters = [
        Limiter("900/minute", algorithm="sliding-counter", **it)
        for it in (options, {"clock": clock})
    ]
    chance, held = random.Random(3), []
    for _ in range(600):
        clock.advance(chance.choice([0, 0.1, 0.3] * 70 + [61]))
        tokens = chance.choice([1, 1, 1, 3])
        held.append([limiter.reserve(tokens) for limiter in limiters])
        if len(held) > 3:
            actual = chance.choice([0, 1])
            for reservation in held.pop(chance.randrange(3)):
                reservation.settle(actual)
        assert limiters[0].peek(880) == limiters[1].peek(880)


def test_on_its_own_a_concurrency_rule_counts_tokens(options):
    limiter = Limiter("5 concurrent", **options)
    with limiter.reserve(3):
        assert [limiter.peek(n).retry_after for n in (2, 3, 6)] == [0, 1, math.inf]


def test_only_a_reservation_can_hold_a_slot():
    limiter = Limiter("9/s; 2 concurrent")
    for spend in [
        limiter.consume,
        limiter.allow,
        limiter.decide,
        lambda: limiter.consume_many([1]),
    ]:
        with pytest.raises(ValueError, match="reserve"):
            spend()


def test_threads_never_hold_more_than_the_limit(store):
    limiter, inside, most = Limiter("3 concurrent", store=store, name="limit"), [], []

    def work(_):
        try:
            with limiter.reserve():
                inside.append(None)
                time.sleep(0.001)
                most.append(len(inside))
                inside.pop()
        except RateLimitExceeded:
            pass

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(400)))
    assert 1 < max(most) <= 3 and limiter.peek().remaining == 3


def test_aio_reserves_and_a_cancelled_call_keeps_no_slot(options):
    limiter = Limiter("100/minute; 2 concurrent", **options)

    async def use():
        async with limiter.aio.reserve(50) as reservation:
            await reservation.settle(10)
            async with await limiter.aio.reserve(0):
                assert not await limiter.aio.peek()
        if options["store"].startswith(("redis", "valkey")):
            task = asyncio.create_task(limiter.aio.reserve(0))
            await asyncio.sleep(0)
            task.cancel()

    asyncio.run(use())
    assert limiter.peek(90).remaining == 2 and not limiter.peek(91)


def test_a_flood_does_not_evict_a_held_slot(shared_url):
    options = {"store": shared_url, "max_memory": 65536}
    flood, slots = (
        Limiter("1/hour", name="flood", **options),
        Limiter("100 concurrent", name="slots", **options),
    )
    flood.consume_many(range(5000))
    with slots.reserve():
        flood.consume_many(range(5000, 20_000))
        assert slots.peek().remaining == 99


def test_a_killed_process_loses_its_slots_and_a_live_one_does_not(shared_url, redis_url, lasting):
    """Leases run on real time, so this one waits for them."""
    client = redis.Redis("127.0.0.1", lasting("redis").port)
    stores = [shared_url, redis_url, client, "memory://"]
    limiters = [Limiter("3 concurrent", store=store, name="x") for store in stores]
    held = [limiter.reserve() for limiter in limiters]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_SLOTS, *stores[:2]], **pipes) as holder:
        holder.stdout.readline()
        holder.kill()
    # A reservation that is dropped and never left comes back the same way.
    for limiter in limiters[2:]:
        limiter.reserve()
    assert [limiter.peek().remaining for limiter in limiters] == [1] * 4
    wait_for(lambda: all(limiter.peek().remaining >= 2 for limiter in limiters))
    assert [limiter.peek().remaining for limiter in limiters] == [2] * 4
    for reservation in held:
        reservation.release()
    assert [limiter.peek().remaining for limiter in limiters] == [3] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_frees_its_own_slots_and_not_its_parents(store):
    code = """
import os, sys, sluicegate
limiter = sluicegate.Limiter("3 concurrent", store=sys.argv[1], name="x", on_error="raise")
with limiter.reserve():
    if os.fork() == 0:
        with limiter.reserve():
            sys.exit()
    os.wait()
    print(limiter.peek().remaining)
print(limiter.peek().remaining)
"""
    assert subprocess.check_output([sys.executable, "-c", code, store], text=True) == "2\n3\n"


@pytest.mark.skipif(os.name != "posix", reason="uses signals")
def test_a_holder_that_was_paused_past_its_lease_takes_its_slot_back(
    shared_url, redis_url, lasting_database
):
    stores = [shared_url, redis_url, *(lasting_database(it).empty_url() for it in KINDS)]
    limiters = [Limiter("3 concurrent", store=store, name="x") for store in stores]

    def free():
        return {limiter.peek().remaining for limiter in limiters}

    code = HOLD_SLOTS + "for reservation in held: reservation.release()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, *stores], **pipes) as holder:
        holder.stdout.readline()
        holder.send_signal(signal.SIGSTOP)
        try:
            wait_for(lambda: free() == {3})
        finally:
            holder.send_signal(signal.SIGCONT)
        wait_for(lambda: free() == {2})
    assert free() == {3}


def test_slots_that_come_and_go_during_renewals_are_never_taken_back(redis_url):
    """It lasts for two renewals, each of which races with the releases."""
    limiter = Limiter("100 concurrent", store=redis_url, name="x")
    end = time.monotonic() + 5.5

    def churn(_):
        while time.monotonic() < end:
            limiter.reserve().release()

    with limiter.reserve(), ThreadPoolExecutor(8) as pool:
        list(pool.map(churn, range(8)))
        assert limiter.peek().remaining == 99
