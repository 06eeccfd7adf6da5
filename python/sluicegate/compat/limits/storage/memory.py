"""Our stores, behind the methods of a `Storage`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from sluicegate._gate.storage import Space
from sluicegate._native import StoreError
from sluicegate.compat._native import Counters

from ..limits import item_rules
from ._stores import OpenedStore, open_in, open_uri
from .base import (
    OPERATIONS,
    MovingWindowSupport,
    SlidingWindowCounterSupport,
    Storage,
    TimestampedSlidingWindow,
)

# Keeping a fixed window's count needs no limit, and reading it needs no span.
_ANY_AMOUNT = 10**15
_ANY_RULES = item_rules(_ANY_AMOUNT, 1)


class BuiltIn(Storage, MovingWindowSupport, SlidingWindowCounterSupport, TimestampedSlidingWindow):
    """Strategies skip these methods and count natively, unless one is overridden or patched."""

    _schemes: ClassVar[Sequence[str]] = ()
    _counters: Counters

    def __init__(self, uri: str | None = None, wrap_exceptions: bool = False, **options: Any):
        super().__init__(uri, wrap_exceptions)
        # If a user's subclass has a scheme of its own, it opens the store of its base class.
        scheme, _, rest = (uri or "").strip().partition("://")
        scheme = scheme.lower() if scheme.lower() in self._schemes else self._schemes[0]
        self._opening = f"{scheme}://{rest}", options
        self._use(open_uri(*self._opening))

    def _use(self, opened: OpenedStore, snapshot: Any = None) -> None:
        self._counters = Counters(opened.clocked_store, snapshot)
        self._may_block = opened.may_block
        can_fail = self.wrap_exceptions and "memory" not in self._schemes
        if can_fail or overrides_operations(self, BuiltIn):
            self._counters.disable_direct_calls()

    def __setattr__(self, name: str, value: object) -> None:
        if name in OPERATIONS:
            self._counters.disable_direct_calls()
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_counters": self._counters.snapshot()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._use(open_uri(*self._opening), state["_counters"])

    @property
    def base_exceptions(self) -> type[Exception]:
        return StoreError

    def incr(self, key: str, expiry: int, amount: int = 1) -> int:
        return self._counters.add(item_rules(_ANY_AMOUNT, expiry), key, amount, False)

    def decr(self, key: str, amount: int = 1) -> int:
        return self._counters.add(_ANY_RULES, key, amount, True)

    def get(self, key: str) -> int:
        return int(self._counters.read("fixed-window", _ANY_RULES, key)[1])

    def get_expiry(self, key: str) -> float:
        return float(self._counters.read("fixed-window", _ANY_RULES, key)[0])

    def check(self) -> bool:
        try:
            self._counters.read("fixed-window", _ANY_RULES, "")
        except StoreError:
            return False
        return True

    def reset(self) -> int | None:
        return self._counters.reset()

    def clear(self, key: str) -> None:
        self._counters.clear(key)

    def acquire_entry(self, key: str, limit: int, expiry: int, amount: int = 1) -> bool:
        return self._counters.hit("moving-window", item_rules(limit, expiry), key, amount)

    def get_moving_window(self, key: str, limit: int, expiry: int) -> tuple[float, int]:
        return self._counters.read("moving-window", item_rules(_ANY_AMOUNT, expiry), key)

    def acquire_sliding_window_entry(
        self, key: str, limit: int, expiry: int, amount: int = 1
    ) -> bool:
        return self._counters.hit("sliding-window-counter", item_rules(limit, expiry), key, amount)

    def get_sliding_window(self, key: str, expiry: int) -> tuple[int, float, int, float]:
        return self._counters.read("sliding-window-counter", item_rules(_ANY_AMOUNT, expiry), key)

    def clear_sliding_window(self, key: str, expiry: int) -> None:
        self._counters.clear(key)


def overrides_operations(storage: object, base: type) -> bool:
    return any(
        name in vars(storage) or getattr(type(storage), name) is not getattr(base, name)
        for name in OPERATIONS
    )


class MemoryStorage(BuiltIn):
    """This object's own memory. It takes `max_memory`, in bytes."""

    STORAGE_SCHEME = _schemes = ("memory",)


class SharedStorage(BuiltIn):
    """`shared://name`: memory that one user's processes on one machine share."""

    STORAGE_SCHEME = _schemes = ("shared",)


class AppStorage(MemoryStorage):
    """Memory that the workers of one running app share."""

    def __init__(self, space: Space) -> None:
        self._use(open_in(space))

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("the storage of a running app cannot be pickled or copied")
