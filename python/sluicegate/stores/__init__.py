"""Stores that are given as objects, and what a store of your own has to do."""

from sluicegate.stores._database import Connection, Database, Row
from sluicegate.stores._redis_client import RedisClient
from sluicegate.stores._url import Url

__all__ = ["Connection", "Database", "RedisClient", "Row"]


def _adapt(store: object) -> tuple[str, RedisClient | list[Database]]:
    """What tells this store from the others that are open, and what the core calls."""
    if isinstance(store, (str, Url)):
        url = Url(store) if isinstance(store, str) else store
        return url.identity(), url.databases()
    if isinstance(store, Database):
        return str(id(store)), [store]
    client = store if isinstance(store, RedisClient) else RedisClient(store)
    return client._identity, client


def _as_store(store: object) -> object:
    """The same store, in a form that can be pickled."""
    return store if isinstance(store, (str, Url, Database, RedisClient)) else RedisClient(store)
