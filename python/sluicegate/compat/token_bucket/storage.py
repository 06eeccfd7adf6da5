"""Buckets in this process's memory."""

import time

from sluicegate._native import Store
from sluicegate.compat._native import Allowance, ClockedStore

from .storage_base import StorageBase


class MemoryStorage(StorageBase):
    """Exact across threads. Buckets that have filled up again are freed."""

    def __init__(self) -> None:
        self._clocked_store = ClockedStore(Store(), (time, "monotonic"), key_index=True)

    def get_token_count(self, key: str | bytes) -> float:
        bucket = self._clocked_store.bucket_of(key)
        return 0 if bucket is None else bucket.peek(key=key)[1]

    def replenish(self, key: str | bytes, rate: float, capacity: int) -> None:
        Allowance.bucket(self._clocked_store, capacity, rate).take(0, key=key)

    def consume(self, key: str | bytes, num_tokens: float) -> bool:
        bucket = self._clocked_store.bucket_of(key)
        if bucket is None:
            raise KeyError("this key has no bucket yet; call replenish first")
        return bucket.take(num_tokens, key=key)
