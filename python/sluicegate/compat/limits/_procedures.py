"""Each strategy in terms of a storage's methods, for sync and async storages alike.

A procedure yields what a method returned, and is sent back its value. `read` gives the figures
that native code gives for our own stores, and `stats` works from either.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, ClassVar

from .limits import RateLimitItem
from .util import WindowStats

if TYPE_CHECKING:
    from sluicegate.compat._native import _Method

Steps = Generator[Any, Any, Any]

# Twice as fast as the named tuple's own constructor.
_new_tuple = tuple.__new__


class Procedures(ABC):
    name: ClassVar[_Method]
    needs: ClassVar[tuple[str, ...]] = ()

    def check_support(self, storage: object) -> None:
        if missing := [method for method in self.needs if not hasattr(storage, method)]:
            raise NotImplementedError(
                f"the {self.name} strategy needs {' and '.join(missing)}, "
                f"which {type(storage).__name__} lacks"
            )

    def start(
        self, what: str, storage: Any, item: RateLimitItem, names: tuple[object, ...], cost: int
    ) -> Steps:
        steps: Steps = getattr(self, what)(storage, item, item.key_for(*names), cost)
        return steps

    @abstractmethod
    def hit(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps: ...

    @abstractmethod
    def read(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps: ...

    def test(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        figures = yield from self.read(storage, item, key, cost)
        return cost <= self.stats(item, figures).remaining

    def clear(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        yield storage.clear(key)

    @abstractmethod
    def stats(self, item: RateLimitItem, figures: tuple[Any, ...]) -> WindowStats: ...


class Fixed(Procedures):
    name = "fixed-window"

    def hit(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        return (yield storage.incr(key, item.get_expiry(), amount=cost)) <= item.amount

    def test(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        return (yield storage.get(key)) + cost <= item.amount

    def read(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        count = yield storage.get(key)
        return (yield storage.get_expiry(key)), count

    def stats(self, item: RateLimitItem, figures: tuple[Any, ...]) -> WindowStats:
        end, count = figures
        left = item.amount - count
        return _new_tuple(WindowStats, (end, left if left > 0 else 0))


class Moving(Procedures):
    name = "moving-window"
    needs = ("acquire_entry", "get_moving_window")

    def hit(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        return (yield storage.acquire_entry(key, item.amount, item.get_expiry(), amount=cost))

    def read(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        return (yield storage.get_moving_window(key, item.amount, item.get_expiry()))

    def stats(self, item: RateLimitItem, figures: tuple[Any, ...]) -> WindowStats:
        oldest, count = figures
        return _new_tuple(WindowStats, (oldest + item.get_expiry(), item.amount - count))


class Sliding(Procedures):
    name = "sliding-window-counter"
    needs = ("acquire_sliding_window_entry", "get_sliding_window")

    def hit(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        return (
            yield storage.acquire_sliding_window_entry(key, item.amount, item.get_expiry(), cost)
        )

    def read(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        return (yield storage.get_sliding_window(key, item.get_expiry()))

    def clear(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        yield storage.clear_sliding_window(key, item.get_expiry())

    def stats(self, item: RateLimitItem, figures: tuple[Any, ...]) -> WindowStats:
        """It resets when the previous window gives up its next hit, or the current one ends."""
        previous, previous_ttl, current, current_ttl = figures
        span = round(item.get_expiry() * 1e6)
        faded, to_next = divmod(previous * round(previous_ttl * 1e6), span)
        waits = [to_next / previous] if previous else []
        if current:
            waits.append(round(current_ttl * 1e6) % span)
        reset = round(time.time() * 1e6 + min(waits, default=0)) / 1e6
        return _new_tuple(WindowStats, (reset, max(0, item.amount - current - faded)))


def run(steps: Steps) -> Any:
    value = None
    try:
        while True:
            value = steps.send(value)
    except StopIteration as done:
        return done.value


async def run_async(steps: Steps) -> Any:
    value = None
    try:
        while True:
            value = await steps.send(value)
    except StopIteration as done:
        return done.value
