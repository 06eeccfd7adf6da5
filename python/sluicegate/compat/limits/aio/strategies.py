"""Async strategies. On our own stores, each calls the sync strategy of the same name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Any, ClassVar

import sluicegate.compat.limits.strategies as sync
from sluicegate._native import check_cost

from .._procedures import run_async
from ..limits import RateLimitItem
from ..storage._stores import call_storage
from ..util import WindowStats
from .storage import Storage
from .storage.memory import BuiltIn


class RateLimiter(ABC):
    def __init__(self, storage: Storage) -> None:
        if not isinstance(storage, Storage):
            raise TypeError(f"this strategy needs an async Storage, not {type(storage)}")
        self.storage = storage

    @abstractmethod
    async def hit(self, item: RateLimitItem, *identifiers: object, cost: int = 1) -> bool: ...

    @abstractmethod
    async def test(self, item: RateLimitItem, *identifiers: object, cost: int = 1) -> bool: ...

    @abstractmethod
    async def get_window_stats(self, item: RateLimitItem, *identifiers: object) -> WindowStats: ...

    async def clear(self, item: RateLimitItem, *identifiers: object) -> None:
        await self.storage.clear(item.key_for(*identifiers))


class _BuiltInStrategy(RateLimiter):
    _sync_class: ClassVar[type[sync._Native]]
    _twin: sync._Native | None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "storage":
            self._sync_class._procedures.check_support(value)
            self._twin = self._sync_class(value._twin) if isinstance(value, BuiltIn) else None
        super().__setattr__(name, value)

    async def hit(self, item: RateLimitItem, *identifiers: object, cost: int = 1) -> bool:
        if twin := self.storage._is_as_built and self._twin:
            return await call_storage(twin.storage, twin.hit, item, *identifiers, cost=cost)
        return bool(await self._call_storage_methods("hit", item, identifiers, cost))

    async def test(self, item: RateLimitItem, *identifiers: object, cost: int = 1) -> bool:
        if twin := self.storage._is_as_built and self._twin:
            return await call_storage(twin.storage, twin.test, item, *identifiers, cost=cost)
        return bool(await self._call_storage_methods("test", item, identifiers, cost))

    async def get_window_stats(self, item: RateLimitItem, *identifiers: object) -> WindowStats:
        if twin := self.storage._is_as_built and self._twin:
            return await call_storage(twin.storage, twin.get_window_stats, item, *identifiers)
        return WindowStats(*await self._call_storage_methods("window", item, identifiers, 0))

    async def clear(self, item: RateLimitItem, *identifiers: object) -> None:
        await self._call_storage_methods("clear", item, identifiers, 0)

    def _call_storage_methods(
        self, what: str, item: RateLimitItem, identifiers: tuple[object, ...], cost: int
    ) -> Awaitable[Any]:
        check_cost(cost)
        procedures = self._sync_class._procedures
        return run_async(procedures.start(what, self.storage, item, identifiers, cost))


class FixedWindowRateLimiter(_BuiltInStrategy):
    _sync_class = sync.FixedWindowRateLimiter


class MovingWindowRateLimiter(_BuiltInStrategy):
    _sync_class = sync.MovingWindowRateLimiter


class SlidingWindowCounterRateLimiter(_BuiltInStrategy):
    _sync_class = sync.SlidingWindowCounterRateLimiter


STRATEGIES: dict[str, type[RateLimiter]] = {
    strategy._sync_class._procedures.name: strategy
    for strategy in _BuiltInStrategy.__subclasses__()
}
