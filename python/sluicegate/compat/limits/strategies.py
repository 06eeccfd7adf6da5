"""Strategies, over our stores or over a storage of the user's own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from sluicegate.compat._native import Strategy

from ._procedures import Fixed, Moving, Procedures, Sliding, run
from .limits import RateLimitItem
from .storage import Storage
from .storage.memory import BuiltIn
from .util import WindowStats


class RateLimiter(ABC):
    def __init__(self, storage: Storage) -> None:
        if not isinstance(storage, Storage):
            raise TypeError(f"this strategy needs a sync Storage, not {type(storage)}")
        self.storage = storage

    @abstractmethod
    def hit(self, item: RateLimitItem, *identifiers: object, cost: int = 1) -> bool:
        """Counts a hit, and says whether it is within the limit."""

    @abstractmethod
    def test(self, item: RateLimitItem, *identifiers: object, cost: int = 1) -> bool:
        """Says whether a hit would be within the limit, and counts nothing."""

    @abstractmethod
    def get_window_stats(self, item: RateLimitItem, *identifiers: object) -> WindowStats:
        """Returns the reset time, and the amount that remains."""

    def clear(self, item: RateLimitItem, *identifiers: object) -> None:
        self.storage.clear(item.key_for(*identifiers))


class _Native(Strategy, RateLimiter):
    _procedures: ClassVar[Procedures]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "storage":
            self._procedures.check_support(value)
            counters = value._counters if isinstance(value, BuiltIn) else None
            self._bind(counters, self._procedures.name)
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # State that is given as slots is restored through `__setattr__`.
        return Strategy.__new__, (type(self),), (None, vars(self))

    def get_window_stats(self, item: RateLimitItem, *identifiers: object) -> WindowStats:
        return WindowStats(*self._window(item, identifiers))

    def clear(self, item: RateLimitItem, *identifiers: object) -> None:
        self._call_storage_methods("clear", item, identifiers, 0)

    def _call_storage_methods(
        self, what: str, item: RateLimitItem, identifiers: tuple[object, ...], cost: int
    ) -> Any:
        return run(self._procedures.start(what, self.storage, item, identifiers, cost))


class FixedWindowRateLimiter(_Native):
    """A window opens at its first hit. Refused hits count in it too."""

    _procedures = Fixed()


class MovingWindowRateLimiter(_Native):
    """No span of one period holds more than the amount."""

    _procedures = Moving()


class SlidingWindowCounterRateLimiter(_Native):
    """Windows count from the Unix epoch, and the previous one fades out over the current one."""

    _procedures = Sliding()


STRATEGIES: dict[str, type[RateLimiter]] = {
    strategy._procedures.name: strategy for strategy in _Native.__subclasses__()
}
