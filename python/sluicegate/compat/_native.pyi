from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, final

from typing_extensions import Self, disjoint_base

from sluicegate._native import Store, _Key
from sluicegate.compat._web.declared import Check
from sluicegate.compat.limits.limits import RateLimitItem
from sluicegate.compat.limits.strategies import RateLimiter

__all__ = [
    "Consumer",
    "Counters",
    "Fields",
    "Ledger",
    "Meter",
    "Quota",
    "Strategy",
    "Tally",
    "key_path",
    "sliding_window",
    "tally",
]

_Method: TypeAlias = Literal["fixed-window", "moving-window", "sliding-window-counter"]
_Snapshot: TypeAlias = tuple[int, int, int, list[tuple[int, int, int, int, int, int]]]

@final
class Ledger:
    def __new__(
        cls,
        store: Store,
        clock: tuple[object, str],
        *,
        name: _Key | None = None,
        shared: bool = False,
        roster: bool = False,
    ) -> Self: ...
    def bucket_of(self, key: _Key) -> Meter | None: ...

@final
class Meter:
    @staticmethod
    def bucket(ledger: Ledger, capacity: float, per_second: float) -> Meter: ...
    @staticmethod
    def window(ledger: Ledger, calls: int, seconds: float) -> Meter: ...
    def take(
        self, amount: float = 1.0, now: float | None = None, key: _Key | None = None
    ) -> bool: ...
    def peek(
        self, amount: float = 1.0, now: float | None = None, key: _Key | None = None
    ) -> tuple[float, float]: ...

@disjoint_base
class Consumer:
    def __new__(cls, *_args: Any, **_kwargs: Any) -> Self: ...
    def _bind(self, meter: Meter) -> None: ...
    def consume(self, key: _Key, num_tokens: float = 1) -> bool: ...

@final
class Quota:
    def __new__(cls, amount: int, expiry: float, head: str = ..., tail: str = ...) -> Self: ...

@final
class Counters:
    def __new__(cls, ledger: Ledger, snapshot: _Snapshot | None = None) -> Self: ...
    def hit(self, method: _Method, quota: Quota, key: str, amount: int) -> bool: ...
    def read(self, method: _Method, quota: Quota, key: str) -> tuple[Any, ...]: ...
    def add(self, quota: Quota, key: str, amount: int, subtract: bool) -> int: ...
    def clear(self, key: str) -> None: ...
    def reset(self) -> int | None: ...
    def snapshot(self) -> _Snapshot: ...
    def step_aside(self) -> None: ...

@disjoint_base
class Strategy:
    def __new__(cls, *_args: Any, **_kwargs: Any) -> Self: ...
    def _bind(self, counters: Counters | None, method: _Method) -> None: ...
    def hit(self, item: RateLimitItem, *identifiers: object, cost: int = 1) -> bool: ...
    def test(self, item: RateLimitItem, *identifiers: object, cost: int = 1) -> bool: ...
    def _window(
        self, item: RateLimitItem, identifiers: tuple[object, ...]
    ) -> tuple[float, int]: ...

@final
class Fields:
    def __new__(
        cls,
        names: Sequence[str],
        asgi: bool,
        read_retry: Callable[[str, float], int],
        write_date: Callable[[float], str] | None,
    ) -> Self: ...
    def add_for(self, headers: list[Any], about: object, now: float) -> bool: ...
    def add(
        self, headers: list[Any], amount: int, window: tuple[float, int], now: float, refused: bool
    ) -> None: ...

@final
class Tally:
    @property
    def check(self) -> Check: ...
    @property
    def limit(self) -> RateLimitItem: ...
    @property
    def request_args(self) -> list[Any]: ...
    @property
    def cost(self) -> int: ...
    @property
    def breached(self) -> bool: ...

def tally(
    strategy: RateLimiter, check: Check, request_args: list[Any], cost: int, spend: bool
) -> Tally: ...
def sliding_window(span: float, figures: Sequence[float]) -> tuple[int, float]: ...
def key_path(identifiers: tuple[object, ...]) -> str: ...
