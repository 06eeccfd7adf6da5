"""Waiting for a turn: the cost when there is no wait, the CPU of a crowd, and the pace kept."""

import asyncio
import gc
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

import aiolimiter
import pyrate_limiter
import throttled
import throttled.asyncio
from harness import Row, Work, race

from sluicegate import Limiter, TokenBucket

Acquire = Callable[[], Awaitable[object]]
PEERS = ["aiolimiter", "pyrate-limiter", "throttled-py"]


def acquirer(name: str, per_second: int, burst: int) -> Acquire:
    """Each package's nearest to a token bucket."""
    if name == "aiolimiter":
        return aiolimiter.AsyncLimiter(burst, burst / per_second).acquire
    if name == "pyrate-limiter":
        # Its windows are whole milliseconds.
        amount = max(burst, per_second // 1000)
        rate = pyrate_limiter.Rate(amount, amount * 1000 // per_second)
        return pyrate_limiter.Limiter(rate, buffer_ms=0).try_acquire_async
    if name == "throttled-py":
        quota = throttled.per_sec(per_second, burst=burst)
        store = throttled.asyncio.MemoryStore()
        return throttled.asyncio.Throttled(
            "k", timeout=60, using="gcra", quota=quota, store=store
        ).limit
    return TokenBucket(burst, per_second).aio.acquire


def uncontended() -> Iterator[Row]:
    def calls(name: str) -> Work:
        async def loop() -> int:
            acquire = acquirer(name, 10**6, 10**6)
            for _ in range(5000):
                await acquire()
            return 5000

        return lambda: asyncio.run(loop())

    took = race({name: calls(name) for name in ["ours", *PEERS]})
    for peer in PEERS:
        row = Row("`await aio.acquire()`, no wait", took["ours"], "ns", peer, took[peer])
        yield (
            replace(row, target=2, headline="await acquire(), with no wait")
            if peer == PEERS[0]
            else row
        )


def crowd_cpu(name: str, tasks: int) -> float:
    """Microseconds of CPU for each of a crowd of tasks, let out at 10,000 a second."""

    async def crowd() -> float:
        acquire = acquirer(name, 10_000, 100)
        gc.collect()
        start = time.process_time()
        await asyncio.gather(*(acquire() for _ in range(tasks)))
        return (time.process_time() - start) * 1e6 / tasks

    return min(asyncio.run(crowd()) for _ in range(1 if name in PEERS[1:] else 3))


def crowds() -> Iterator[Row]:
    for tasks in (1000, 10_000, 30_000):
        work, ours = f"CPU for each of {tasks:,} waiting tasks", crowd_cpu("ours", tasks)
        for peer in PEERS if tasks == 10_000 else PEERS[:1]:
            yield Row(work, ours, "µs", peer, crowd_cpu(peer, tasks), (peer == PEERS[0]) or None)


async def share_of_rate(acquire: Acquire, per_second: int, burst: int) -> float:
    """The percentage of the rate that one caller gets for a second, once the burst is spent."""
    start = time.perf_counter()
    for _ in range(burst):
        await acquire()
    calls = 0
    while calls < per_second and time.perf_counter() < start + 1.5:
        await acquire()
        calls += 1
    return 100 * calls / (time.perf_counter() - start) / per_second


def pace(make: Callable[[], Acquire], per_second: int, burst: int) -> float:
    return max(asyncio.run(share_of_rate(make(), per_second, burst)) for _ in range(3))


def blocking(rate: str) -> Acquire:
    limiter = Limiter(rate)

    async def acquire() -> None:
        limiter.acquire()

    return acquire


def pacing() -> Iterator[Row]:
    for per_second, burst in [(50, 1), (1000, 1), (20_000, 1), (20_000, 100)]:
        rate = f"{per_second}/second burst {burst}"
        makers = {"a thread": lambda rate=rate: blocking(rate)}
        for name in ["a task", *PEERS]:
            makers[name] = lambda given=(name, per_second, burst): acquirer(*given)
        shares = {name: pace(make, per_second, burst) for name, make in makers.items()}
        peers = ", ".join(f"{peer}: {shares[peer]:.0f}%" for peer in PEERS)
        yield Share(f"Of `{rate}`, on a thread", shares["a thread"], "%", target=99)
        yield Share("... on an event loop", shares["a task"], "%", peers, target=99)


class Share(Row):
    """A percentage that should reach its target, and never pass 100."""

    def cells(self) -> list[str]:
        verdict = "" if self.target and self.target <= self.ours <= 100 else " (missed)"
        return [self.work, f"{self.ours:.1f}%", self.peer, "", f"{self.target}%{verdict}"]


def rows() -> Iterator[Row]:
    yield from uncontended()
    yield from crowds()
    yield from pacing()
