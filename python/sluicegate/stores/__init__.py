"""Stores that are given as objects, not as URLs."""

from sluicegate.stores._redis_client import RedisClient

__all__ = ["RedisClient"]


def _adapt(store: object) -> RedisClient:
    return store if isinstance(store, RedisClient) else RedisClient(store)
