"""Waiting for a turn: `acquire`, `with`, the decorator and `reserve(timeout=)`."""

import asyncio
import contextlib
import gc
import inspect
import math
import os
import random
import signal
import subprocess
import sys
import threading
import time
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import trio
from support.loops import until_no_call_is_under_way
from support.servers import free_port, wait_for

from sluicegate import LeakyBucket, Limiter, RateLimitExceeded, StoreError, TokenBucket

WINDOWS = ["sliding-log", "sliding-counter", "fixed-window"]
UNQUEUED = [*WINDOWS, "weighted-counter", "token-bucket"]


@pytest.fixture
def options(store, clock):
    return {"store": store, "name": "limit", "clock": clock}


@pytest.fixture
def real_time(store):
    return {"store": store, "name": uuid.uuid4().hex}


async def started(*coroutines):
    """Tasks that have each got as far as they can."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    await until_no_call_is_under_way()
    return tasks


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.mark.parametrize(
    ("algorithm", "times"),
    [(window, [0, 0, 10, 10, 20]) for window in WINDOWS]
    + [("token-bucket", [0, 0, 5, 10, 15]), ("leaky-bucket", [0, 5, 10, 15, 20])]
    + [("weighted-counter", [0, 0, 15, 20, 30])],
)
def test_each_caller_waits_exactly_for_its_turn(algorithm, times, options, clock):
    limiter = Limiter("2/10s", algorithm=algorithm, **options)
    assert [limiter.acquire() and clock() for _ in times] == times


def test_every_rule_is_waited_for(options, clock):
    limiter = Limiter("1/second burst 1; 3/minute", **options)
    assert [limiter.acquire(key="a") and clock() for _ in range(5)] == [0, 1, 2, 60, 61]


@pytest.mark.parametrize("algorithm", [*UNQUEUED, "leaky-bucket"])
def test_a_turn_past_the_timeout_is_refused_at_once_and_costs_nothing(algorithm, options, clock):
    limiter = Limiter("4/minute", algorithm=algorithm, **options)
    limiter.consume(3)
    before = limiter.peek()
    assert not limiter.acquire(3, timeout=timedelta(seconds=29))
    with pytest.raises(RateLimitExceeded) as refusal:
        limiter.reserve(3, timeout=29)
    assert not refusal.value.decision
    assert (clock(), limiter.peek()) == (0, before)
    assert limiter.reserve(3, timeout=100).decision
    assert 30 <= clock() <= 100


@pytest.mark.parametrize("algorithm", UNQUEUED)
def test_small_requests_do_not_overtake_a_large_one(algorithm, options):
    limiter = Limiter("10/second", algorithm=algorithm, **options)
    limiter.consume(5)
    order = []

    async def take(nth, tokens):
        await limiter.aio.acquire(tokens)
        order.append(nth)

    async def main():
        await asyncio.gather(*map(take, range(12), [10, 1, 1, 7, *[1] * 8]))

    asyncio.run(main())
    assert order == list(range(12))


@pytest.mark.parametrize("algorithm", ["sliding-log", "token-bucket"])
def test_a_timeout_counts_those_who_are_ahead(algorithm, real_time):
    limiter = Limiter("2/hour", algorithm=algorithm, **real_time)
    limiter.consume(2)
    turn = {"sliding-log": 7200, "token-bucket": 5400}[algorithm]

    async def main():
        ahead = await started(limiter.aio.acquire(), limiter.aio.acquire())
        assert not await limiter.aio.acquire(timeout=turn - 30)
        assert not limiter.acquire(timeout=0)
        with pytest.raises(ValueError, match="can never fit"):
            await limiter.aio.acquire(3)
        patient = await started(limiter.aio.acquire(timeout=turn + 30))
        assert not patient[0].done()
        assert await limiter.aio.acquire(key="another")
        await cancel(*ahead, *patient)

    asyncio.run(main())


@pytest.mark.parametrize("rate", ["5/second", "5/second burst 5", "0/second", "5/month; 9/day"])
def test_a_cost_that_can_never_fit_raises(rate):
    with pytest.raises(ValueError, match="a cost of 6 can never fit"):
        Limiter(rate).acquire(6)
    with pytest.raises(RateLimitExceeded) as refusal:
        Limiter(rate).reserve(6, timeout=None)
    assert refusal.value.decision.retry_after == math.inf


@pytest.mark.parametrize("timeout", [-1, math.nan, "5", True])
def test_a_bad_timeout_spends_nothing(timeout):
    limiter = Limiter("1/minute")
    for call in (limiter.acquire, limiter.reserve):
        with pytest.raises((TypeError, ValueError), match="timeout must be"):
            call(timeout=timeout)
    assert limiter.acquire(timeout=math.inf)


@pytest.mark.parametrize("bucket", [TokenBucket, LeakyBucket])
def test_cancelled_waiters_give_their_tokens_back_once(bucket, real_time):
    limiter = bucket(5, 1 / 3600, **real_time)
    limiter.consume(3)

    async def main():
        await cancel(*await started(*(limiter.aio.acquire(3) for _ in range(3))))

    asyncio.run(main())
    assert limiter.peek().reset_after == pytest.approx(3 * 3600, abs=20)


def test_a_waiter_that_is_cancelled_in_mid_call_leaves_no_trace(redis_url):
    limiter = TokenBucket(5, 1 / 3600, store=redis_url, name="limit")

    async def main():
        for rounds in range(12):
            await limiter.aio.reset()
            await limiter.aio.consume(3)
            task = asyncio.create_task(limiter.aio.acquire(3))
            for _ in range(rounds):
                await asyncio.sleep(0)
            await cancel(task)
            await until_no_call_is_under_way()
            assert await limiter.aio.acquire(2, timeout=0)

    asyncio.run(main())


def test_those_behind_a_cancelled_waiter_go_on(real_time):
    limiter = Limiter("10/hour", **real_time)
    limiter.consume(5)

    async def main():
        large, small = await started(limiter.aio.acquire(10), limiter.aio.acquire(1))
        assert not small.done()
        await cancel(large)
        assert await small

    asyncio.run(main())


def test_a_refund_or_a_reset_wakes_the_first_waiter(real_time):
    limiter = Limiter("10/hour", **real_time)

    async def main():
        reservation = await limiter.aio.reserve(10)
        first, second = await started(limiter.aio.acquire(6), limiter.aio.acquire(6))
        await reservation.settle(4)
        assert await first and not second.done()
        await limiter.aio.reset()
        assert await second

    asyncio.run(main())


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_ctrl_c_ends_a_wait_and_gives_the_tokens_back(shared_url):
    code = f"""
import signal, sluicegate
signal.signal(signal.SIGALRM, signal.default_int_handler)
bucket = sluicegate.TokenBucket(5, 1 / 3600, store={shared_url!r}, name="limit")
bucket.consume(3)
import sluicegate._drive.blocking
signal.setitimer(signal.ITIMER_REAL, 0.2)
bucket.acquire(5)
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "KeyboardInterrupt" in ended.stderr
    assert TokenBucket(5, 1 / 3600, store=shared_url, name="limit").peek().remaining == 2


def test_a_leaky_bucket_is_an_even_queue_of_bounded_length(options, clock):
    bucket = LeakyBucket(3, 2, **options)

    async def main():
        return await asyncio.gather(*(bucket.aio.acquire() for _ in range(9)))

    admitted = asyncio.run(main())
    assert admitted[:4] == [True] * 4 and admitted[-1] is False
    assert clock() == (sum(admitted) - 1) / 2


def test_a_leaky_bucket_refuses_when_its_capacity_are_waiting(real_time):
    bucket = LeakyBucket(3, 1 / 3600, **real_time)

    async def main():
        tasks = await started(*(bucket.aio.acquire() for _ in range(7)))
        results = [task.result() if task.done() else "waits" for task in tasks]
        assert results == [True, "waits", "waits", "waits", False, False, False]
        with pytest.raises(RateLimitExceeded), bucket:
            pass
        with pytest.raises(RateLimitExceeded):
            await bucket.__aenter__()
        await cancel(*tasks)

    asyncio.run(main())


def test_a_leaky_queue_closes_up_behind_a_cancellation(clock):
    bucket = LeakyBucket(5, 1, clock=clock)

    async def leave():
        await bucket.aio.acquire()
        return clock()

    async def main():
        tasks = [asyncio.create_task(leave()) for _ in range(5)]
        await asyncio.sleep(0)
        tasks.pop(3).cancel()
        tasks.pop(1).cancel()
        return await asyncio.gather(*tasks, leave())

    assert asyncio.run(main()) == [0, 1, 2, 3]


def test_a_leaky_bucket_lets_no_burst_out_after_its_loop_stalls():
    bucket = LeakyBucket(9, 100)

    async def main():
        tasks = [asyncio.create_task(bucket.aio.acquire()) for _ in range(7)]
        await asyncio.sleep(0)
        time.sleep(0.1)
        start = time.monotonic()
        await asyncio.gather(*tasks)
        return time.monotonic() - start

    assert asyncio.run(main()) > 0.045


def test_with_and_the_decorator_wait_for_one_token(clock):
    limiter = Limiter("1/second", clock=clock)

    @limiter
    def plain(value):
        return value, clock()

    @limiter
    async def coroutine():
        return clock()

    @limiter
    def generator():
        yield clock()

    @limiter
    async def stream():
        yield clock()

    async def main():
        async with limiter:
            return [clock(), await coroutine(), *[time async for time in stream()]]

    with limiter:
        assert plain(value=7) == (7, 1)
    assert [*generator(), *asyncio.run(main())] == [2, 3, 4, 5]
    assert plain.__name__ == "plain" and inspect.iscoroutinefunction(coroutine)
    with pytest.raises(TypeError, match="decorates a function"):
        limiter("key")


def test_with_holds_a_slot_and_waiters_get_it_in_turn(real_time):
    limiter = Limiter("2 concurrent", **real_time)
    inside, crowds = [], []

    def visit():
        with limiter:
            inside.append(None)
            crowds.append(len(inside))
            time.sleep(0.01)
            inside.pop()

    async def visit_async():
        async with limiter:
            inside.append(None)
            crowds.append(len(inside))
            await asyncio.sleep(0.01)
            inside.pop()

    async def main():
        await asyncio.gather(
            *(work() for work in [visit_async, lambda: asyncio.to_thread(visit)] * 5)
        )

    asyncio.run(main())
    assert (len(crowds), max(crowds), limiter.peek().remaining) == (10, 2, 2)
    with limiter, limiter, pytest.raises(RateLimitExceeded):
        limiter.reserve(timeout=0.03)
    with pytest.raises(ValueError, match="concurrency rule"):
        limiter.acquire()


def test_threads_and_loops_share_one_line():
    limiter, order = Limiter("3/hour"), []
    limiter.consume(3)

    def in_line():
        with pytest.raises(RateLimitExceeded) as refusal:
            limiter.reserve(3, timeout=1)
        return round(refusal.value.decision.retry_after / 3600) - 1

    ways = [
        lambda: limiter.acquire(3),
        lambda: asyncio.run(limiter.aio.acquire(3)),
        lambda: trio.run(limiter.aio.acquire, 3),
        lambda: limiter.acquire(3),
    ]
    for nth, way in enumerate(ways):
        threading.Thread(target=lambda way=way, nth=nth: way() and order.append(nth)).start()
        wait_for(lambda nth=nth: in_line() == nth + 1)
    for nth in range(4):
        limiter.reset()
        wait_for(lambda nth=nth: len(order) == nth + 1)
    assert order == [0, 1, 2, 3]


def test_a_loop_that_has_stopped_holds_nobody_up():
    limiter, loop = Limiter("1/50ms"), asyncio.new_event_loop()
    limiter.consume()
    left_behind = [loop.create_task(limiter.aio.acquire()) for _ in range(3)]
    loop.run_until_complete(asyncio.sleep(0))
    assert asyncio.run(limiter.aio.acquire()) and limiter.acquire()
    assert loop.run_until_complete(asyncio.gather(*left_behind)) == [True] * 3
    loop.close()


def test_trio_waits_and_cancels(real_time):
    bucket = TokenBucket(2, 1 / 3600, **real_time)

    async def main():
        assert await bucket.aio.acquire()
        with trio.move_on_after(0.1) as scope:
            await bucket.aio.acquire(2)
        assert scope.cancelled_caught and await bucket.aio.acquire(timeout=0)

    trio.run(main)


def test_a_wait_that_can_be_computed_is_not_polled(proxy):
    limiter = Limiter("1/300ms", store=proxy.url, name="limit")
    limiter.consume()
    before = proxy.trips
    assert limiter.acquire()
    assert proxy.trips - before <= 3


@pytest.mark.parametrize("rate", ["200/second burst 1", "10/50ms"])
def test_processes_that_wait_together_never_pass_the_rate(rate, shared_url):
    code = f"""
import time, sluicegate
limiter = sluicegate.Limiter({rate!r}, store={shared_url!r}, name="limit")
print(time.monotonic(), [limiter.acquire() for _ in range(30)] and time.monotonic())
"""
    workers = [subprocess.Popen([sys.executable, "-c", code], stdout=-1) for _ in range(3)]
    times = [float(word) for worker in workers for word in worker.communicate()[0].split()]
    assert len(times) == 6 and max(times) - min(times) >= 80 / 200


def test_greenlets_wait_without_blocking_each_other():
    code = """
from gevent import joinall, monkey, spawn
monkey.patch_all()
import sluicegate
limiter, order = sluicegate.Limiter("1/50ms"), []
waiters = [spawn(lambda n=n: limiter.acquire() and order.append(n)) for n in range(3)]
joinall([*waiters, spawn(order.append, "free")])
print(order)
"""
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"[0, 'free', 1, 2]"


@pytest.mark.parametrize(
    ("rate", "algorithm"),
    [
        ("20/10ms", "sliding-log"),
        ("2000/second burst 5", "token-bucket"),
        ("2000/second burst 20", "leaky-bucket"),
        ("20/10ms; 3000/second burst 30", "leaky-bucket"),
        ("20/10ms; 3 concurrent", "fixed-window"),
    ],
)
@pytest.mark.parametrize("kind", ["shared_url", "redis_url"])
def test_a_crowd_that_cancels_and_times_out_leaves_the_line_clear(rate, algorithm, kind, request):
    limiter = Limiter(rate, algorithm=algorithm, store=request.getfixturevalue(kind), name="limit")
    granted = []

    async def visit(chance):
        with contextlib.suppress(RateLimitExceeded):
            timeout = chance.choice([None, None, 0.001, 0.02])
            async with limiter.aio.reserve(chance.randint(1, 4), timeout=timeout):
                granted.append(None)

    async def crowd(chance):
        for _ in range(5):
            tasks = [asyncio.create_task(visit(chance)) for _ in range(20)]
            for task in chance.sample(tasks, 8):
                await asyncio.sleep(chance.choice([0, 0.001]))
                task.cancel()
            await asyncio.wait(tasks)

    def thread():
        for _ in range(30):
            with contextlib.suppress(RateLimitExceeded), limiter:
                granted.append(None)

    with ThreadPoolExecutor() as pool:
        work = [pool.submit(asyncio.run, crowd(random.Random(seed))) for seed in range(2)]
        for done in [*work, pool.submit(thread), pool.submit(thread)]:
            done.result()
    assert len(granted) > 20
    wait_for(lambda: limiter.peek().reset_after == 0, seconds=5)
    with limiter.reserve(3, timeout=0.000001):
        pass


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_queue_behind_its_parents_waiters():
    limiter = Limiter("3/hour", store="memory://")
    limiter.consume(2)
    threading.Thread(target=limiter.acquire, args=[3]).start()
    wait_for(lambda: not limiter.acquire(0, timeout=0))
    if not (child := os.fork()):
        os._exit(not limiter.acquire(timeout=0))
    limiter.reset()
    assert os.waitpid(child, 0)[1] == 0


def test_waiting_goes_on_while_the_store_is_down(clock):
    options = {"store": f"redis://127.0.0.1:{free_port()}", "name": "limit", "clock": clock}
    bucket = TokenBucket(1, 1, **options)
    assert [bucket.acquire() and clock() for _ in range(3)] == [0, 1, 2]
    assert not TokenBucket(1, 1, on_error="deny", **options).acquire(timeout=5)
    with pytest.raises(StoreError):
        asyncio.run(TokenBucket(1, 1, on_error="raise", **options).aio.acquire())


def test_the_tasks_of_a_closed_loop_are_let_go():
    bucket, loop = TokenBucket(1, 20), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    bucket.consume()
    tasks = [weakref.ref(loop.create_task(bucket.aio.acquire())) for _ in range(3)]
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    assert bucket.acquire()
    gc.collect()
    assert [task() for task in tasks] == [None] * 3


def test_a_timeout_that_passes_in_real_time_ends_a_wait_on_a_manual_clock(clock):
    limiter = Limiter("2/1ms", algorithm="weighted-counter", clock=clock)
    limiter.consume(2)

    async def main():
        first = asyncio.create_task(limiter.aio.acquire(2))
        await asyncio.sleep(0)
        assert not limiter.acquire(timeout=0.01)  # It holds up the loop, and so the first.
        assert await first

    asyncio.run(main())
