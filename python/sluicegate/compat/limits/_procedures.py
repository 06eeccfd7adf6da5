"""Each strategy in terms of a storage's methods, for sync and async storages alike.

A procedure yields what a method returned, and is sent back its value.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, ClassVar

from sluicegate.compat._native import sliding_window

from .limits import RateLimitItem

if TYPE_CHECKING:
    from sluicegate.compat._native import _WindowKind

Steps = Generator[Any, Any, Any]


class Procedures(ABC):
    name: ClassVar[_WindowKind]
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
    def window(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps: ...

    def test(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        _, remaining = yield from self.window(storage, item, key, cost)
        return cost <= remaining

    def clear(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        yield storage.clear(key)


class Fixed(Procedures):
    name = "fixed-window"

    def hit(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        return (yield storage.incr(key, item.get_expiry(), amount=cost)) <= item.amount

    def test(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        return (yield storage.get(key)) + cost <= item.amount

    def window(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        count = yield storage.get(key)
        return (yield storage.get_expiry(key)), max(0, item.amount - count)


class Moving(Procedures):
    name = "moving-window"
    needs = ("acquire_entry", "get_moving_window")

    def hit(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        return (yield storage.acquire_entry(key, item.amount, item.get_expiry(), amount=cost))

    def window(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        oldest, count = yield storage.get_moving_window(key, item.amount, item.get_expiry())
        return oldest + item.get_expiry(), item.amount - count


class Sliding(Procedures):
    name = "sliding-window-counter"
    needs = ("acquire_sliding_window_entry", "get_sliding_window")

    def hit(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        return (
            yield storage.acquire_sliding_window_entry(key, item.amount, item.get_expiry(), cost)
        )

    def window(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        figures = yield storage.get_sliding_window(key, item.get_expiry())
        count, wait = sliding_window(item.get_expiry(), figures)
        return round(time.time() + wait, 6), max(0, item.amount - count)

    def clear(self, storage: Any, item: RateLimitItem, key: str, cost: int) -> Steps:
        yield storage.clear_sliding_window(key, item.get_expiry())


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
