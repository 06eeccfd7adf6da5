"""A token bucket for each key."""

from sluicegate.compat._native import Allowance, Consumer

from .storage import MemoryStorage
from .storage_base import StorageBase


class Limiter(Consumer):
    """Each key's bucket holds `capacity` tokens, starts full, and gains `rate` a second."""

    def __init__(self, rate: float, capacity: int, storage: StorageBase) -> None:
        if not isinstance(rate, (int, float)):
            raise TypeError(f"rate must be an int or float, not {type(rate).__name__}")
        if not rate > 0:
            raise ValueError(f"rate must be > 0, not {rate}")
        if not isinstance(capacity, int):
            raise TypeError(f"capacity must be an int, not {type(capacity).__name__}")
        if capacity < 1:
            raise ValueError(f"capacity must be >= 1, not {capacity}")
        if not isinstance(storage, StorageBase):
            raise TypeError(f"storage must be a StorageBase, not {type(storage).__name__}")
        self._rate, self._capacity, self._storage = rate, capacity, storage
        if type(storage) is MemoryStorage:
            self._bind(Allowance.bucket(storage._clocked_store, capacity, rate))

    def _call_storage_methods(self, key: str | bytes, tokens: float) -> bool:
        self._storage.replenish(key, self._rate, self._capacity)
        return self._storage.consume(key, int(tokens) if tokens.is_integer() else tokens)
