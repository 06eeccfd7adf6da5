from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, final

from typing_extensions import Self, disjoint_base

from sluicegate._native import Store, _Key
from sluicegate.compat._web.declared import Check
from sluicegate.compat.limits.limits import RateLimitItem
from sluicegate.compat.limits.strategies import RateLimiter

__all__ = [
    "Allowance",
    "CheckResult",
    "ClockedStore",
    "Consumer",
    "Counters",
    "HeaderWriter",
    "ItemRules",
    "Strategy",
    "key_path",
    "run_check",
    "sliding_window",
]

_WindowKind: TypeAlias = Literal["fixed-window", "moving-window", "sliding-window-counter"]
_Snapshot: TypeAlias = tuple[int, int, int, list[tuple[int, int, int, int, int, int]]]

@final
class ClockedStore:
    def __new__(
        cls,
        store: Store,
        clock: tuple[object, str],
        *,
        name: _Key | None = None,
        shared: bool = False,
        key_index: bool = False,
    ) -> Self: ...
    def bucket_of(self, key: _Key) -> Allowance | None: ...

@final
class Allowance:
    @staticmethod
    def bucket(clocked: ClockedStore, capacity: float, per_second: float) -> Allowance: ...
    @staticmethod
    def window(clocked: ClockedStore, calls: int, seconds: float) -> Allowance: ...
    def take(
        self, amount: float = 1.0, now: float | None = None, key: _Key | None = None
    ) -> bool: ...
    def peek(
        self, amount: float = 1.0, now: float | None = None, key: _Key | None = None
    ) -> tuple[float, float]: ...

@disjoint_base
class Consumer:
    def __new__(cls, *_args: Any, **_kwargs: Any) -> Self: ...
    def _bind(self, allowance: Allowance) -> None: ...
    def consume(self, key: _Key, num_tokens: float = 1) -> bool: ...

@final
class ItemRules:
    def __new__(cls, amount: int, expiry: float, head: str = ..., tail: str = ...) -> Self: ...

@final
class Counters:
    def __new__(cls, clocked: ClockedStore, snapshot: _Snapshot | None = None) -> Self: ...
    def hit(self, window_kind: _WindowKind, rules: ItemRules, key: str, amount: int) -> bool: ...
    def read(self, window_kind: _WindowKind, rules: ItemRules, key: str) -> tuple[Any, ...]: ...
    def add(self, rules: ItemRules, key: str, amount: int, subtract: bool) -> int: ...
    def clear(self, key: str) -> None: ...
    def reset(self) -> int | None: ...
    def snapshot(self) -> _Snapshot: ...
    def disable_direct_calls(self) -> None: ...

@disjoint_base
class Strategy:
    def __new__(cls, *_args: Any, **_kwargs: Any) -> Self: ...
    def _bind(self, counters: Counters | None, window_kind: _WindowKind) -> None: ...
    def hit(self, item: RateLimitItem, *identifiers: object, cost: int = 1) -> bool: ...
    def test(self, item: RateLimitItem, *identifiers: object, cost: int = 1) -> bool: ...
    def _window(
        self, item: RateLimitItem, identifiers: tuple[object, ...]
    ) -> tuple[float, int]: ...

@final
class HeaderWriter:
    def __new__(
        cls,
        names: Sequence[str],
        asgi: bool,
        read_retry: Callable[[str, float], int],
        write_date: Callable[[float], str] | None,
    ) -> Self: ...
    def add_for(self, headers: list[Any], source: object, now: float) -> bool: ...
    def add(
        self, headers: list[Any], amount: int, window: tuple[float, int], now: float, refused: bool
    ) -> None: ...

@final
class CheckResult:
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

def run_check(
    strategy: RateLimiter, check: Check, request_args: list[Any], cost: int, spend: bool
) -> CheckResult: ...
def sliding_window(span: float, figures: Sequence[float]) -> tuple[int, float]: ...
def key_path(identifiers: tuple[object, ...]) -> str: ...
