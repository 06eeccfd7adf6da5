"""What a storage must do. Setting `STORAGE_SCHEME` on a subclass makes its URIs known."""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from ..errors import StorageError
from ..util import LazyDependency

SCHEMES: dict[str, type[AnyStorage]] = {}

OPERATIONS = frozenset(
    {"incr", "decr", "get", "get_expiry", "check", "reset", "clear"}
    | {"acquire_entry", "get_moving_window"}
    | {"acquire_sliding_window_entry", "get_sliding_window", "clear_sliding_window"}
)


class AnyStorage(LazyDependency, ABC):
    """What sync and async storages have in common."""

    STORAGE_SCHEME: ClassVar[Sequence[str] | None] = None
    wrap_exceptions = False
    _may_block = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        SCHEMES.update(dict.fromkeys(vars(cls).get("STORAGE_SCHEME") or (), cls))
        for name in OPERATIONS:
            method = inspect.getattr_static(cls, name, None)
            if inspect.isfunction(method) and not hasattr(method, "_wraps_errors"):
                setattr(cls, name, _wrapping_errors(method))

    def __init__(self, uri: str | None = None, wrap_exceptions: bool = False, **options: Any):
        self.wrap_exceptions = wrap_exceptions

    @property
    @abstractmethod
    def base_exceptions(self) -> type[Exception] | tuple[type[Exception], ...]:
        """The errors that `wrap_exceptions=True` turns into `StorageError`."""


def _wrapping_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    def plain(self: AnyStorage, *args: Any, **kwargs: Any) -> Any:
        if not self.wrap_exceptions:
            return method(self, *args, **kwargs)
        with _as_storage_errors(self):
            return method(self, *args, **kwargs)

    async def awaiting(self: AnyStorage, *args: Any, **kwargs: Any) -> Any:
        with _as_storage_errors(self):
            return await method(self, *args, **kwargs)

    wrapper: Any = awaiting if inspect.iscoroutinefunction(method) else plain
    wrapper._wraps_errors = True
    return functools.update_wrapper(wrapper, method)


@contextmanager
def _as_storage_errors(storage: AnyStorage) -> Iterator[None]:
    try:
        yield
    except storage.base_exceptions as error:
        if storage.wrap_exceptions and not isinstance(error, StorageError):
            raise StorageError(error) from error
        raise


class Storage(AnyStorage):
    """Enough for the fixed window."""

    @abstractmethod
    def incr(self, key: str, expiry: int, amount: int = 1) -> int:
        """Adds to a count and returns it. A new count lasts for `expiry` seconds."""

    @abstractmethod
    def get(self, key: str) -> int: ...

    @abstractmethod
    def get_expiry(self, key: str) -> float:
        """When the count ends, in Unix seconds."""

    @abstractmethod
    def check(self) -> bool:
        """Whether the storage works."""

    @abstractmethod
    def reset(self) -> int | None:
        """Forgets every key. Returns how many there were, if that is known."""

    @abstractmethod
    def clear(self, key: str) -> None: ...


class MovingWindowSupport(ABC):
    @abstractmethod
    def acquire_entry(self, key: str, limit: int, expiry: int, amount: int = 1) -> bool: ...

    @abstractmethod
    def get_moving_window(self, key: str, limit: int, expiry: int) -> tuple[float, int]:
        """The time of the oldest entry that counts, and the number that count."""


class SlidingWindowCounterSupport(ABC):
    @abstractmethod
    def acquire_sliding_window_entry(
        self, key: str, limit: int, expiry: int, amount: int = 1
    ) -> bool: ...

    @abstractmethod
    def get_sliding_window(self, key: str, expiry: int) -> tuple[int, float, int, float]:
        """The previous window's count and seconds left to count, then the current one's."""

    @abstractmethod
    def clear_sliding_window(self, key: str, expiry: int) -> None: ...


class TimestampedSlidingWindow:
    """For storages whose sliding windows count from the Unix epoch."""

    @classmethod
    def sliding_window_keys(cls, key: str, expiry: int, at: float) -> tuple[str, str]:
        """The previous and the current window's keys."""
        window = int(at // expiry)
        return f"{key}/{window - 1}", f"{key}/{window}"
