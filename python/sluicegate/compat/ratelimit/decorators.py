"""Limiting calls to a function, and waiting out the limit."""

import asyncio
import functools
import inspect
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from sluicegate._native import Store
from sluicegate.compat._native import Allowance, ClockedStore

from .exception import RateLimitException

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_CALLS = 10**15


class RateLimitDecorator:
    """Allows `calls` in each `period` of seconds, to all the functions that it decorates.

    The first window opens now, and each later one at its first call. A call over the limit raises
    `RateLimitException`, or returns `None` if `raise_on_limit` is false.
    """

    def __init__(
        self,
        calls: float = 15,
        period: float = 900,
        clock: Callable[[], float] | None = None,
        raise_on_limit: bool = True,
    ) -> None:
        if calls != calls:
            raise ValueError("calls must be a number, not nan")
        self.raise_on_limit = raise_on_limit
        self._clock = clock
        self._clocked_store = ClockedStore(
            Store(), (time, "monotonic") if clock is None else (clock, "__call__")
        )
        self._set(int(max(1, min(calls, sys.maxsize))), period)

    def _set(self, calls: int, period: float) -> None:
        if not period > 0:
            raise ValueError(f"period must be above 0 seconds, not {period}")
        self._allowance = Allowance.window(self._clocked_store, min(calls, _MOST_CALLS), period)
        self._calls, self._period = calls, period

    @property
    def clamped_calls(self) -> int:
        return self._calls

    @clamped_calls.setter
    def clamped_calls(self, calls: int) -> None:
        self._set(calls, self._period)

    @property
    def period(self) -> float:
        return self._period

    @period.setter
    def period(self, period: float) -> None:
        self._set(self._calls, period)

    @property
    def clock(self) -> Callable[[], float]:
        return self._clock or time.monotonic

    @property
    def num_calls(self) -> int:
        """The calls admitted in the window of the latest one."""
        return min(self._calls, _MOST_CALLS) - int(self._allowance.peek()[1])

    def __call__(self, func: Function) -> Function:
        def limited(*args: Any, **kwargs: Any) -> Any:
            if not self._allowance.take():
                return self._refuse()
            # Passing on no keywords saves a copy of the empty dict.
            return func(*args, **kwargs) if kwargs else func(*args)

        async def limited_async(*args: Any, **kwargs: Any) -> Any:
            return await func(*args, **kwargs) if self._allowance.take() else self._refuse()

        return _wrap(func, limited, limited_async)

    def _refuse(self) -> Any:
        if self.raise_on_limit:
            raise RateLimitException("too many calls", self._allowance.peek()[0])


def sleep_and_retry(func: Function) -> Function:
    """Waits out each `RateLimitException`. A coroutine function waits without blocking its loop."""

    def retrying(*args: Any, **kwargs: Any) -> Any:
        while True:
            try:
                return func(*args, **kwargs)
            except RateLimitException as refusal:
                time.sleep(refusal.period_remaining)

    async def retrying_async(*args: Any, **kwargs: Any) -> Any:
        while True:
            try:
                return await func(*args, **kwargs)
            except RateLimitException as refusal:
                await asyncio.sleep(refusal.period_remaining)

    return _wrap(func, retrying, retrying_async)


def _wrap(func: Function, plain: Callable[..., Any], awaiting: Callable[..., Any]) -> Function:
    wrapper = awaiting if inspect.iscoroutinefunction(func) else plain
    return cast(Function, functools.wraps(func)(wrapper))
