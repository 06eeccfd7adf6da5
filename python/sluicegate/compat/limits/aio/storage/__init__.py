"""Async storages. Their URIs start with `async+`."""

from ...storage._servers import alias_submodules
from . import memory
from .base import MovingWindowSupport, SlidingWindowCounterSupport, Storage
from .memory import (
    MemcachedStorage,
    MemoryStorage,
    MongoDBStorage,
    RedisClusterStorage,
    RedisSentinelStorage,
    RedisStorage,
    SharedStorage,
)

__all__ = [
    "MemcachedStorage",
    "MemoryStorage",
    "MongoDBStorage",
    "MovingWindowSupport",
    "RedisClusterStorage",
    "RedisSentinelStorage",
    "RedisStorage",
    "SharedStorage",
    "SlidingWindowCounterSupport",
    "Storage",
]

alias_submodules(memory)
