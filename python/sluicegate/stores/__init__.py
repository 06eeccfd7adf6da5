"""Stores that are given as objects, and what a store of your own has to do."""

from sluicegate.stores._database import Connection, Database, Row
from sluicegate.stores._redis_client import RedisClient
from sluicegate.stores._url import Url

__all__ = ["Connection", "Database", "RedisClient", "Row"]


def _adapt(store: object) -> tuple[str, RedisClient | list[Database]]:
    """What tells this store from the others that are open, and what the core calls."""
    store = _as_store(store)
    if isinstance(store, (str, Url)):
        url = Url(store) if isinstance(store, str) else store
        return url.identity(), url.databases()
    if isinstance(store, Database):
        return str(id(store)), [store]
    return store._identity, store


def _as_store(store: object) -> str | Url | Database | RedisClient:
    """Wraps a redis-py client, which the core cannot call and pickle cannot copy."""
    return store if isinstance(store, (str, Url, Database, RedisClient)) else RedisClient(store)
