"""Our stores as async storages. Each calls the sync storage of the same name."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, ClassVar

import sluicegate.compat.limits.storage as sync

from ...storage._stores import call_storage
from ...storage.base import OPERATIONS, TimestampedSlidingWindow
from ...storage.memory import BuiltIn as SyncBuiltIn
from ...storage.memory import overrides_operations
from .base import MovingWindowSupport, SlidingWindowCounterSupport, Storage


def _awaitable(name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
    async def operation(self: BuiltIn, *args: Any, **kwargs: Any) -> Any:
        return await call_storage(self._twin, getattr(self._twin, name), *args, **kwargs)

    operation.__name__ = operation.__qualname__ = name
    return operation


class BuiltIn(Storage, MovingWindowSupport, SlidingWindowCounterSupport, TimestampedSlidingWindow):
    """`_twin` is the sync storage. Pickles hold it and `_is_as_built` under those names."""

    _sync_class: ClassVar[type[SyncBuiltIn]]

    def __init_subclass__(cls, sync_class: type[SyncBuiltIn] | None = None, **kwargs: Any) -> None:
        if sync_class is not None:
            cls._sync_class = sync_class
            cls.STORAGE_SCHEME = [f"async+{scheme}" for scheme in sync_class._schemes]
        super().__init_subclass__(**kwargs)

    def __init__(self, uri: str | None = None, wrap_exceptions: bool = False, **options: Any):
        super().__init__(uri, wrap_exceptions)
        uri = (uri or "").strip().removeprefix("async+")
        self._twin = self._sync_class(uri, wrap_exceptions, **options)
        self._is_as_built = not overrides_operations(self, BuiltIn)

    def __setattr__(self, name: str, value: object) -> None:
        if name in OPERATIONS:
            self._is_as_built = False
        super().__setattr__(name, value)

    @property
    def base_exceptions(self) -> type[Exception]:
        return self._twin.base_exceptions

    incr = _awaitable("incr")
    decr = _awaitable("decr")
    get = _awaitable("get")
    get_expiry = _awaitable("get_expiry")
    check = _awaitable("check")
    reset = _awaitable("reset")
    clear = _awaitable("clear")
    acquire_entry = _awaitable("acquire_entry")
    get_moving_window = _awaitable("get_moving_window")
    acquire_sliding_window_entry = _awaitable("acquire_sliding_window_entry")
    get_sliding_window = _awaitable("get_sliding_window")
    clear_sliding_window = _awaitable("clear_sliding_window")


class MemoryStorage(BuiltIn, sync_class=sync.MemoryStorage): ...


class SharedStorage(BuiltIn, sync_class=sync.SharedStorage): ...


class RedisStorage(BuiltIn, sync_class=sync.RedisStorage): ...


class RedisClusterStorage(BuiltIn, sync_class=sync.RedisClusterStorage): ...


class RedisSentinelStorage(BuiltIn, sync_class=sync.RedisSentinelStorage): ...


class MemcachedStorage(BuiltIn, sync_class=sync.MemcachedStorage): ...


class MongoDBStorage(BuiltIn, sync_class=sync.MongoDBStorage): ...
