"""What an async storage must do. Each method means what it does in a sync one."""

from abc import ABC, abstractmethod

from ...storage.base import AnyStorage


class Storage(AnyStorage):
    _is_as_built = False
    """Strategies may skip our storages' methods until one of them is overridden or patched."""

    @abstractmethod
    async def incr(self, key: str, expiry: int, amount: int = 1) -> int: ...

    @abstractmethod
    async def get(self, key: str) -> int: ...

    @abstractmethod
    async def get_expiry(self, key: str) -> float: ...

    @abstractmethod
    async def check(self) -> bool: ...

    @abstractmethod
    async def reset(self) -> int | None: ...

    @abstractmethod
    async def clear(self, key: str) -> None: ...


class MovingWindowSupport(ABC):
    @abstractmethod
    async def acquire_entry(self, key: str, limit: int, expiry: int, amount: int = 1) -> bool: ...

    @abstractmethod
    async def get_moving_window(self, key: str, limit: int, expiry: int) -> tuple[float, int]: ...


class SlidingWindowCounterSupport(ABC):
    @abstractmethod
    async def acquire_sliding_window_entry(
        self, key: str, limit: int, expiry: int, amount: int = 1
    ) -> bool: ...

    @abstractmethod
    async def get_sliding_window(self, key: str, expiry: int) -> tuple[int, float, int, float]: ...

    @abstractmethod
    async def clear_sliding_window(self, key: str, expiry: int) -> None: ...
