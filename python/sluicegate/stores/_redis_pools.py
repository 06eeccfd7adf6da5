"""Pickling a redis-py connection pool, as the settings that make another like it."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any


class PoolRecipe:
    """Unpickles as a new pool for the same server."""

    def __init__(self, pool: Any, **changes: object) -> None:
        self._pool, self._changes = pool, changes

    def __reduce__(self) -> tuple[Any, ...]:
        pool = self._pool
        settings = _given(pool.connection_kwargs | self._changes)
        settings["connection_class"] = pool.connection_class
        if (manager := getattr(pool, "sentinel_manager", None)) is None:
            return _make, (type(pool), (), settings)
        settings |= {"is_master": pool.is_master, "check_connection": pool.check_connection}
        return _make, (type(pool), (pool.service_name, _SentinelRecipe(manager)), settings)


class _SentinelRecipe:
    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __reduce__(self) -> tuple[Any, ...]:
        manager = self._manager
        each = (client.connection_pool.connection_kwargs for client in manager.sentinels)
        addresses = [(settings["host"], settings["port"]) for settings in each]
        arguments = addresses, manager.min_other_sentinels, _given(manager.sentinel_kwargs)
        forced = getattr(manager, "_force_master_ip", None)
        return _make, (type(manager), arguments, {"force_master_ip": forced} if forced else {})


def _make(cls: type, arguments: tuple[object, ...], keywords: dict[str, object]) -> object:
    return cls(*arguments, **keywords)


def _given(settings: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in settings.items() if not _is_the_librarys(value)}


def _is_the_librarys(value: object) -> bool:
    """A pool's settings also hold parts of the pool, and bare objects that stand for defaults."""
    if type(value) is object:
        return True
    if type(value).__module__.partition(".")[0] not in ("redis", "valkey"):
        return False
    try:
        pickle.dumps(value)
    except (TypeError, AttributeError, pickle.PicklingError):
        return True
    return False
