"""Storages, and finding one by its URI."""

from __future__ import annotations

from typing import Any

from ..errors import ConfigurationError
from . import _servers
from ._servers import (
    MemcachedStorage,
    MongoDBStorage,
    MongoDBStorageBase,
    RedisClusterStorage,
    RedisSentinelStorage,
    RedisStorage,
)
from .base import SCHEMES, MovingWindowSupport, SlidingWindowCounterSupport, Storage
from .memory import MemoryStorage, SharedStorage

__all__ = [
    "SCHEMES",
    "MemcachedStorage",
    "MemoryStorage",
    "MongoDBStorage",
    "MongoDBStorageBase",
    "MovingWindowSupport",
    "RedisClusterStorage",
    "RedisSentinelStorage",
    "RedisStorage",
    "SharedStorage",
    "SlidingWindowCounterSupport",
    "Storage",
    "storage_from_string",
]

_servers.alias_submodules(_servers)


def storage_from_string(storage_string: str, **options: Any) -> Any:
    """A storage for a URI such as `"memory://"`. With `async+` before it, an async one."""
    # Only the scheme is shown, since the rest may hold a password.
    scheme, colon, _ = storage_string.strip().partition(":")
    storage = SCHEMES.get(scheme.lower()) if colon else None
    if storage is None:
        known = ", ".join(sorted(name for name in SCHEMES if not name.startswith("async+")))
        raise ConfigurationError(f"unknown storage scheme {scheme[:40]!r}; use one of {known}")
    return storage(storage_string, **options)
