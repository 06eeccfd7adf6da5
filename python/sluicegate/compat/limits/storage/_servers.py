"""The storages that lie on a server. `_stores.open_uri` decides what each scheme opens."""

import sys
from types import ModuleType

from .memory import BuiltIn


class RedisStorage(BuiltIn):
    STORAGE_SCHEME = _schemes = (
        "redis",
        "rediss",
        "redis+unix",
        "valkey",
        "valkeys",
        "valkey+unix",
    )


class RedisClusterStorage(BuiltIn):
    STORAGE_SCHEME = _schemes = ("redis+cluster", "valkey+cluster")


class RedisSentinelStorage(BuiltIn):
    STORAGE_SCHEME = _schemes = ("redis+sentinel", "valkey+sentinel")


class MemcachedStorage(BuiltIn):
    STORAGE_SCHEME = _schemes = ("memcached",)


class MongoDBStorage(BuiltIn):
    STORAGE_SCHEME = _schemes = ("mongodb", "mongodb+srv")


MongoDBStorageBase = MongoDBStorage


def alias_submodules(module: ModuleType) -> None:
    """The original has a submodule for each server, and users import from them."""
    for name in ("redis", "redis_cluster", "redis_sentinel", "memcached", "mongodb"):
        sys.modules[f"{module.__package__}.{name}"] = module
        setattr(sys.modules[str(module.__package__)], name, module)
