"""Async calls to remote stores: how they travel, and what a cancelled one leaves behind."""

import asyncio
import gc
import os
import threading
import time
import uuid
import weakref

import pytest
import trio
from support.loops import each_loop, until, until_no_call_is_under_way
from support.own_store import Dictionary

from sluicegate import Limiter, StoreError
from sluicegate._drive import pipelines

RATE = "100/hour; 5 concurrent"


def limiter_on(store, rate="100/hour", **options):
    return Limiter(rate, store=store, name=uuid.uuid4().hex, **{"on_error": "raise"} | options)


async def allowed_without_a_thread(limiter, monkeypatch):
    keys = [f"user:{nth}" for nth in range(30)]
    limiter.consume_many(keys, 0)  # This connects to every server.
    monkeypatch.setattr(pipelines, "_start_thread", None)
    return sum([await limiter.aio.allow(key) for key in keys * 3])


@each_loop
@pytest.mark.parametrize("url", ["redis_url", "cluster_url"])
def test_redis_is_called_from_the_loop_itself(run, url, request, monkeypatch):
    limiter = limiter_on(request.getfixturevalue(url), "2/hour")
    assert run(allowed_without_a_thread(limiter, monkeypatch)) == 60


@each_loop
def test_a_reply_that_comes_in_pieces_is_put_together(run, proxy):
    limiter = limiter_on(f"{proxy.url}?timeout=10", "5/hour; 9/day")
    proxy.on_reply = "trickle"

    async def main():
        return await asyncio.gather(*(limiter.aio.decide(1, nth % 2) for nth in range(12)))

    assert sorted(it.remaining for it in run(main()) if it) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


@each_loop
def test_a_batch_that_overfills_the_socket_is_still_applied_once(run, fleet):
    server = fleet.start()
    limiter = limiter_on(f"{server.url}?timeout=30", "1M/hour; 2M/day; 3M/week")

    async def main():
        server.admin.client_pause(200)
        return sum(await asyncio.gather(*(limiter.aio.allow() for _ in range(30_000))))

    assert run(main()) == 30_000 and limiter.peek().remaining == 970_000


@each_loop
def test_a_silent_server_times_out_and_a_stalled_loop_does_not(run, proxy):
    limiter = limiter_on(f"{proxy.url}?timeout=0.3")

    async def main():
        call = asyncio.ensure_future(limiter.aio.allow())
        await asyncio.sleep(0)
        time.sleep(0.5)
        assert await call
        proxy.on_reply = "swallow"
        with pytest.raises(StoreError, match="in time"):
            await limiter.aio.allow()

    run(main())


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it counts descriptors in /proc")
def test_short_loops_leave_nothing_behind(redis_url):
    limiter, loops = limiter_on(redis_url), []

    async def main():
        loops.append(weakref.ref(asyncio.get_running_loop()))
        return await limiter.aio.allow()

    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    assert all(asyncio.run(main()) for _ in range(50))
    gc.collect()
    assert not any(loop() for loop in loops) and len(os.listdir("/proc/self/fd")) <= before


@pytest.fixture(params=["redis", "database"])
def slow(request):
    """A limiter's store, and a context in which it applies calls but holds back its answers."""
    if request.param == "redis":
        proxy = request.getfixturevalue("proxy")
        return f"{proxy.url}?timeout=10", proxy.holding_replies
    own = Dictionary()
    own.timeout = 10
    return own, own.holding_replies


CALLS = {
    "consume": lambda limiter: limiter.aio.consume(7),
    "decide": lambda limiter: limiter.aio.decide(7),
    "acquire": lambda limiter: limiter.aio.acquire(7),
    "reserve": lambda limiter: limiter.aio.reserve(7),
    "reserve, waiting": lambda limiter: limiter.aio.reserve(7, timeout=None),
}


@each_loop
@pytest.mark.parametrize("call", CALLS)
def test_a_call_that_is_cancelled_in_flight_is_undone_as_the_loop_ends(run, call, slow):
    store, holding_replies = slow
    limiter = limiter_on(store, RATE if "reserve" in call else "100/hour")

    async def main():
        with holding_replies() as held:
            task = asyncio.ensure_future(CALLS[call](limiter))
            await until(held.is_set)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task  # The store has not answered yet.

    run(main())
    assert limiter.peek(100)
    assert limiter.peek().remaining == (5 if "reserve" in call else 100)


def test_a_cancelled_call_is_undone_on_trio(slow):
    store, holding_replies = slow
    limiter = limiter_on(store, RATE)

    async def main():
        with holding_replies() as held:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(limiter.aio.reserve, 7)
                await trio.to_thread.run_sync(held.wait)
                nursery.cancel_scope.cancel()

    trio.run(main)
    assert limiter.peek(100).remaining == 5


@pytest.mark.parametrize(
    "run", [lambda main: asyncio.run(main()), trio.run], ids=["asyncio", "trio"]
)
def test_a_settlement_counts_whether_or_not_it_is_awaited(run, store):
    limiter = limiter_on(store, RATE)

    async def main():
        async with limiter.aio.reserve(50) as reservation:
            reservation.settle(10)
        assert (await limiter.aio.peek(90)).remaining == 5
        kept = await limiter.aio.reserve(50)
        await kept.release()
        kept.settle(20)

    run(main)
    assert limiter.peek(70) and not limiter.peek(71)


def test_each_database_call_is_answered_when_its_own_write_is_done():
    own, stuck, entered = Dictionary(), threading.Event(), threading.Event()
    limiter = limiter_on(own)

    def hold_the_first(method):
        if method == "replace" and not entered.is_set():
            entered.set()
            stuck.wait()

    async def main():
        own.before = hold_the_first
        first = asyncio.ensure_future(limiter.aio.allow("first"))
        await until(entered.is_set)
        assert all(await asyncio.gather(*map(limiter.aio.allow, range(30))))
        assert not first.done()
        stuck.set()
        assert await first

    asyncio.run(main())


def test_time_in_a_databases_queue_counts_towards_its_timeout(caplog):
    own = Dictionary()
    own.max_connections, own.timeout = 2, 0.1
    limiter = limiter_on(own, on_error="deny")
    own.before = lambda method: time.sleep(0.02)

    starts = []

    async def call(key):
        starts.append(time.monotonic())
        return await limiter.aio.allow(key)

    async def main():
        return await asyncio.gather(*map(call, range(500)))

    before = time.process_time()
    admitted = sum(asyncio.run(main()))
    # Two connections serve until the last call's time-out, in which computing does not count.
    seconds = starts[-1] - starts[0] + own.timeout + time.process_time() - before
    assert 2 <= admitted <= min(2 * seconds / 0.02 + 4, 100)
    assert "calls queue for longer than its time-out" in caplog.text
    assert limiter.allow("later")  # The store itself has not been given up.


def test_settlements_and_releases_outlast_a_long_queue():
    own = Dictionary()
    own.max_connections, own.timeout = 2, 0.05
    limiter = limiter_on(own, RATE)

    async def leave(reservation):
        async with reservation:
            await reservation.settle(40)

    async def main():
        reservations = [await limiter.aio.reserve(key=key) for key in range(60)]
        own.before = lambda method: time.sleep(0.01)
        await asyncio.gather(*map(leave, reservations))

    asyncio.run(main())
    own.before = lambda method: None
    assert all(limiter.peek(60, key).remaining == 5 for key in range(60))
    assert not any(limiter.peek(61, key) for key in range(60))


def test_an_app_that_computes_does_not_use_up_the_databases_timeout():
    own = Dictionary()
    own.max_connections, own.timeout = 1, 0.5
    limiter = limiter_on(own)

    async def main():
        with own.holding_replies() as held:
            calls = asyncio.gather(*map(limiter.aio.allow, range(20)))
            await until(held.is_set)
            end = time.process_time() + 0.6
            while time.process_time() < end:
                pass
        return await calls

    assert all(asyncio.run(main()))


def test_a_reservation_can_be_settled_from_a_worker_thread(store):
    limiter = limiter_on(store)

    async def main():
        async with limiter.aio.reserve(10) as reservation:
            await asyncio.to_thread(reservation.settle, 70)

    asyncio.run(main())
    assert limiter.peek().remaining == 30


def test_a_loop_goes_on_after_a_signal_handler_has_raised_in_a_send(redis_url, monkeypatch):
    limiter = limiter_on(redis_url)

    def interrupt(*_):
        monkeypatch.undo()
        raise TimeoutError

    async def main():
        monkeypatch.setattr(pipelines._LoopPipeline, "_advance", interrupt)
        with pytest.raises(TimeoutError):
            await limiter.aio.consume(7)
        assert await limiter.aio.consume(3)
        await until_no_call_is_under_way()

    asyncio.run(main())
    assert limiter.peek().remaining == 97


def test_a_drivers_own_bug_reaches_the_async_caller():
    own = Dictionary()
    limiter = limiter_on(own)
    own.before = lambda method: 1 / 0
    with pytest.raises(ZeroDivisionError):
        asyncio.run(limiter.aio.allow())
