from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar, final

from starlette.types import Message, Scope, Send
from typing_extensions import Self, disjoint_base

from sluicegate._native import Store, _Key
from sluicegate.compat._web.declared import Check, Declared, Stack
from sluicegate.compat._web.engine import Engine, HeaderSource
from sluicegate.compat.flask_limiter._plans import Plan
from sluicegate.compat.limits.limits import RateLimitItem
from sluicegate.compat.slowapi._endpoints import RouteIndex

__all__ = [
    "Allowance",
    "CheckOptions",
    "CheckResult",
    "ClockedStore",
    "Consumer",
    "Counters",
    "HeaderWriter",
    "ItemRules",
    "RequestState",
    "SendWithHeaders",
    "Strategy",
    "add_headers",
    "after_flask_request",
    "before_flask_request",
    "endpoint_for",
    "enforce_flask_stack",
    "enforce_slowapi_limits",
    "identifiers_for",
    "is_built_in_route",
    "key_path",
    "plain",
    "run_meta_checks",
    "search_routes",
    "sliding_window",
    "whole_cost",
]

_Result = TypeVar("_Result")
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

@final
class CheckOptions:
    def __new__(cls, check: Check) -> Self: ...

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

@final
class RequestState:
    @property
    def plan(self) -> Plan: ...
    @property
    def counted(self) -> list[CheckResult] | None: ...
    latest: list[CheckResult] | None

@final
class SendWithHeaders:
    def __new__(
        cls,
        limiter: Engine,
        scope: Scope,
        send: Send,
        source: HeaderSource,
        send_later: Callable[[Engine, HeaderSource, Send, Message], Awaitable[None]] | None,
    ) -> Self: ...
    def __call__(self, message: Message) -> Awaitable[None]: ...

def before_flask_request(
    limiter: Engine, plans: dict[Any, Plan], version: int, request: object
) -> None: ...
def enforce_flask_stack(limiter: Engine, stack: Stack, request: object) -> None: ...
def after_flask_request(limiter: Engine, request: object, response: object) -> None: ...
def enforce_slowapi_limits(
    limiter: Engine,
    request: object,
    label: str,
    checks: list[Check] | None,
    limits: Sequence[Declared] | None,
) -> HeaderSource | None: ...
def endpoint_for(index: RouteIndex, scope: Scope) -> Any: ...
def search_routes(
    index: RouteIndex, routes: Iterable[Any], scope: Scope, path: str | None
) -> Any: ...
def is_built_in_route(route: object) -> bool: ...
def run_meta_checks(
    engine: Engine, checks: list[Check], request: object, endpoint: str, spend: bool
) -> list[CheckResult]: ...
def add_headers(engine: Engine, headers: list[Any], source: HeaderSource | None) -> None: ...
def identifiers_for(
    engine: Engine, check: Check, key: object, method: str, endpoint: str
) -> list[Any]: ...
def plain(result: _Result) -> _Result: ...
def whole_cost(cost: float) -> int: ...
def sliding_window(span: float, figures: Sequence[float]) -> tuple[int, float]: ...
def key_path(identifiers: tuple[object, ...]) -> str: ...
