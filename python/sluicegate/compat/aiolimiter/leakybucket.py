"""A bucket that tasks wait on."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import time
import warnings
from contextlib import AbstractAsyncContextManager
from typing import Any

from sluicegate._native import Store
from sluicegate.compat._native import Allowance, ClockedStore

# Users' warning filters match these words.
LIMITER_REUSED_ACROSS_LOOPS_WARNING = "This AsyncLimiter instance is being re-used across loops."

_OWN_ATTRIBUTES = {"_clocked_store", "_allowance", "_max_rate", "_time_period"}
_OWN_ATTRIBUTES |= {"_loop", "_queues", "_last_waited_on"}


class AsyncLimiter(AbstractAsyncContextManager[None]):
    """Lets `max_rate` through at once, and then `max_rate` in each `time_period` of seconds."""

    def __init__(self, max_rate: float, time_period: float = 60) -> None:
        self._start(max_rate, time_period)

    def __getstate__(self) -> tuple[float, float, float, dict[str, Any]]:
        """As in aiolimiter, a copy starts as full as this one is, and then counts by itself."""
        level = self._max_rate - self._allowance.peek(0, _now())[1]
        others = {name: it for name, it in vars(self).items() if name not in _OWN_ATTRIBUTES}
        return self._max_rate, self._time_period, level, others

    def __setstate__(self, state: tuple[float, float, float, dict[str, Any]]) -> None:
        max_rate, time_period, level, others = state
        vars(self).update(others)
        self._start(max_rate, time_period)
        self._allowance.take(min(level, max_rate), _now())

    def _start(self, max_rate: float, time_period: float) -> None:
        self._clocked_store = ClockedStore(Store(), (time, "monotonic"))
        self._set(max_rate, time_period)
        # Asking for the running loop costs more than a decision, so the last one is kept.
        self._loop: Any = _NoLoopYet(self)
        self._queues: dict[asyncio.AbstractEventLoop, _Queue] = {}
        self._last_waited_on: asyncio.AbstractEventLoop | None = None

    def _set(self, max_rate: float, time_period: float) -> None:
        if not (max_rate > 0 and time_period > 0):
            raise ValueError(
                f"max_rate and time_period must be above 0, not {max_rate} and {time_period}"
            )
        self._allowance = Allowance.bucket(self._clocked_store, max_rate, max_rate / time_period)
        self._max_rate, self._time_period = max_rate, time_period

    @property
    def max_rate(self) -> float:
        return self._max_rate

    @max_rate.setter
    def max_rate(self, max_rate: float) -> None:
        self._set(max_rate, self._time_period)
        self._wake_all()

    @property
    def time_period(self) -> float:
        return self._time_period

    @time_period.setter
    def time_period(self, time_period: float) -> None:
        self._set(self._max_rate, time_period)
        self._wake_all()

    def _wake_all(self) -> None:
        for loop, queue in list(self._queues.items()):
            if not loop.is_closed():
                loop.call_soon_threadsafe(queue.wake_next)

    def has_capacity(self, amount: float = 1) -> bool:
        """Whether `amount` could be acquired without waiting."""
        return self._allowance.peek(amount, _now())[0] == 0

    async def acquire(self, amount: float = 1) -> None:
        """Waits until `amount` fits, and takes it. Smaller amounts go first."""
        if not self._allowance.take(amount, self._loop.time()):
            await self._wait(amount)

    async def _wait(self, amount: float) -> None:
        loop = self._loop = asyncio.get_running_loop()
        if self._last_waited_on not in (None, loop):
            warnings.warn(LIMITER_REUSED_ACROSS_LOOPS_WARNING, RuntimeWarning, stacklevel=3)
            self._queues = {old: it for old, it in self._queues.items() if not old.is_closed()}
        self._last_waited_on = loop
        queue = self._queues.get(loop) or self._queues.setdefault(loop, _Queue(self, loop))
        arrival = next(queue.arrivals)
        try:
            # A waiter is not charged until it runs, so one that is cancelled has cost nothing.
            while not self._allowance.take(amount, loop.time()):
                if not 0 <= amount <= self._max_rate:
                    raise ValueError(f"amount must be from 0 to {self._max_rate}, not {amount}")
                await queue.join(amount, arrival)
        finally:
            queue.wake_next()

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *exc_info: object) -> None:
        return None

    def __repr__(self) -> str:
        level = self._max_rate - self._allowance.peek()[1]
        waiters = sum(len(queue.waiters) for queue in self._queues.values())
        return (
            f"<AsyncLimiter(max_rate={self._max_rate!r}, time_period={self._time_period!r}) "
            f"at {id(self):#x} [level: {level:f}, waiters: {waiters}]>"
        )


def _now() -> float:
    loop = asyncio._get_running_loop()
    return loop.time() if loop else time.monotonic()


class _NoLoopYet:
    def __init__(self, limiter: AsyncLimiter) -> None:
        self._limiter = limiter

    def time(self) -> float:
        loop = self._limiter._loop = asyncio.get_running_loop()
        return loop.time()


class _Queue:
    """One loop's waiters, with one timer for the first of them."""

    def __init__(self, limiter: AsyncLimiter, loop: asyncio.AbstractEventLoop) -> None:
        self.arrivals = itertools.count()
        self.waiters: list[tuple[float, int, asyncio.Future[None]]] = []
        self._limiter, self._loop = limiter, loop
        self._timer: asyncio.TimerHandle | None = None

    def join(self, amount: float, arrival: int) -> asyncio.Future[None]:
        future = self._loop.create_future()
        heapq.heappush(self.waiters, (amount, arrival, future))
        self.wake_next()
        return future

    def wake_next(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        while self.waiters and self.waiters[0][2].done():
            heapq.heappop(self.waiters)
        if not self.waiters or self._loop.is_closed():
            return
        amount, now = self.waiters[0][0], self._loop.time()
        wait, _ = self._limiter._allowance.peek(amount, now)
        if wait == 0 or amount > self._limiter.max_rate:
            heapq.heappop(self.waiters)[2].set_result(None)
        else:
            self._timer = self._loop.call_at(now + wait, self.wake_next)
