from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import timedelta
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from types import GenericAlias, ModuleType
from typing import (
    Any,
    ClassVar,
    Generic,
    Literal,
    TypeAlias,
    TypedDict,
    TypeVar,
    final,
    type_check_only,
)
from uuid import UUID

from typing_extensions import Never, Self, Unpack, disjoint_base

from sluicegate._aio import AsyncLimiter

__all__ = [
    "Adaptive",
    "Batch",
    "Budget",
    "Decision",
    "FixedWindow",
    "HttpOptions",
    "KeySource",
    "LeakyBucket",
    "Limiter",
    "ManualClock",
    "Monitor",
    "PendingCall",
    "Rate",
    "RateLimitExceeded",
    "RedisTokenBucket",
    "Registry",
    "RequestAdmission",
    "Reservation",
    "SlidingWindowCounter",
    "SlidingWindowLog",
    "Socket",
    "Stage",
    "Store",
    "StoreError",
    "Task",
    "TokenBucket",
    "__version__",
    "after_fork",
    "check_cost",
    "check_on_error",
    "database_of",
    "exec_id",
    "fingerprint",
    "forget_recent_stores",
    "parse_hosts",
    "parse_url",
    "read_max_wait",
    "remove_if_unused",
    "set_hooks",
    "set_test_clock",
    "share_limiters",
    "shared_path_prefixes",
    "start_upkeep",
]
__version__: str

_Key: TypeAlias = str | bytes | int | UUID | IPv4Address | IPv6Address | tuple[_Key, ...]
_Timeout: TypeAlias = float | timedelta | None
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_OnError: TypeAlias = Literal["local", "allow", "deny", "raise"]
_Network: TypeAlias = str | IPv4Network | IPv6Network | IPv4Address | IPv6Address
_Proxies: TypeAlias = int | _Network | Iterable[_Network]

@type_check_only
class _Settings(TypedDict, total=False):
    clock: Callable[[], float] | None
    release_gil: bool
    max_memory: int | None
    on_error: _OnError
    prefetch: int | None

@type_check_only
class _Options(_Settings, total=False):
    store: object
    """A URL, or a redis-py client."""
    name: str | None

class StoreError(OSError):
    """A store cannot be opened, or has failed under `on_error="raise"`."""

@final
class ManualClock:
    """A clock that moves only when it is told to."""

    def __new__(cls, start: float = 0.0) -> Self: ...
    def advance(self, seconds: float | timedelta) -> None:
        """Moves the clock on, or back if `seconds` is negative."""
    def __call__(self, *args: Never, **kwargs: Never) -> float: ...
    def __getnewargs__(self) -> tuple[float]: ...

@final
class Decision:
    """Whether a request fits, and what is left. True when allowed."""

    @property
    def allowed(self) -> bool: ...
    @property
    def limit(self) -> int:
        """The most tokens that `rule` admits at once."""
    @property
    def remaining(self) -> int:
        """The tokens left under `rule`."""
    @property
    def retry_after(self) -> float:
        """Seconds until the same request would pass: 0.0 if it did, and inf if it never can."""
    @property
    def reset_after(self) -> float:
        """Seconds until `rule` has its whole limit back."""
    @property
    def degraded(self) -> bool:
        """Whether the store was failing, so that `on_error` decided."""
    @property
    def rule(self) -> str:
        """The rule that refused for longest, or else the one with least left."""
    def __bool__(self) -> bool: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

class RateLimitExceeded(Exception):
    """A reservation did not fit."""

    decision: Decision

@final
class Reservation:
    """Tokens that were taken before their true cost is known, and the slots that go with them."""

    @property
    def decision(self) -> Decision:
        """How things stood just after the tokens were taken."""
    def settle(self, actual: float) -> None:
        """Books the true cost: a debt if it is more than was reserved, and else a refund."""
    def release(self) -> None:
        """Frees the concurrency slots, as leaving a `with` block does."""
    def _start_settling(self, actual: float) -> Task[None] | None: ...
    def _start_releasing(self) -> Task[None] | None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@disjoint_base
class Limiter:
    """Limits each key to a rate, such as "100/minute" or "10/second; 10k/month"."""

    def __new__(
        cls, rate: str, *, algorithm: str | None = None, **options: Unpack[_Options]
    ) -> Self: ...
    def consume(
        self, tokens: float = 1, key: _Key | None = None, *, tokens_to_consume: float = 1
    ) -> bool:
        """Spends the tokens if they fit, and says whether they did."""
    def allow(self, key: _Key | None = None) -> bool:
        """Spends one token for this key if it fits, and says whether it did."""
    def is_allowed(self, key: _Key | None = None) -> bool:
        """The same as `allow`."""
    def consume_many(self, keys: Iterable[_Key | None], tokens: float = 1) -> list[bool]:
        """`consume` for each key in turn. If any key is invalid, nothing is spent."""
    def decide(self, tokens: float = 1, key: _Key | None = None) -> Decision:
        """`consume`, with the details."""
    def peek(self, tokens: float = 1, key: _Key | None = None) -> Decision:
        """Says whether the tokens would fit, and what is there now. Spends nothing."""
    def acquire(self, tokens: float = 1, key: _Key | None = None, timeout: _Timeout = None) -> bool:
        """Waits its turn, and spends the tokens. False at once if the turn lies past `timeout`."""
    def reserve(
        self, tokens: float = 1, key: _Key | None = None, timeout: _Timeout = 0
    ) -> Reservation:
        """Takes the tokens and any slot, waiting up to `timeout`, or raises `RateLimitExceeded`."""
    @staticmethod
    def _tokens_of(tokens: float = 1, *, tokens_to_consume: float = 1) -> int: ...
    def _start_taking(self, tokens: float, key: _Key | None) -> Task[bool] | bool: ...
    def _start_deciding(self, tokens: float, key: _Key | None) -> Task[Decision] | Decision: ...
    def _start_peeking(self, tokens: float, key: _Key | None) -> Task[Decision] | Decision: ...
    def _start_acquiring(
        self, tokens: float, key: _Key | None, timeout: _Timeout
    ) -> Task[bool] | bool: ...
    def _start_reserving(
        self, tokens: float, key: _Key | None, timeout: _Timeout
    ) -> Task[Reservation] | Reservation: ...
    def _start_entering(self) -> Any: ...
    def _start_resetting(self, key: _Key | None) -> Task[None] | None: ...
    def _start_overriding(self, key: _Key | None, rate: str | None) -> Task[None] | None: ...
    def _made_from(self) -> tuple[tuple[Any, ...], dict[str, Any] | None]: ...
    def _whereabouts(self) -> tuple[tuple[int, int], str | None]: ...
    def __reduce__(self) -> tuple[Any, ...]: ...
    def __enter__(self) -> None:
        """Waits for one token, and holds any concurrency slot until the block ends."""
    def __exit__(self, *_exception: object) -> None: ...
    def __aenter__(self) -> Awaitable[None]: ...
    def __aexit__(self, *_exception: object) -> Awaitable[None]: ...
    def __call__(self, function: _Function, /, *args: Never, **kwargs: Never) -> _Function:
        """Makes each call of a function wait for one token."""
    def reset(self, key: _Key | None = None) -> None:
        """Forgets this key's usage."""
    def override(self, key: _Key | None, rate: str | None) -> None:
        """Gives one key its own rate in every process, keeping its usage. `None` ends that."""
    @property
    def aio(self) -> AsyncLimiter:
        """The same methods as coroutines."""

class TokenBucket(Limiter):
    """Holds `capacity` tokens, starts full, and gets `refill_rate` back each second."""

    def __new__(
        cls,
        capacity: int | None = None,
        refill_rate: float | None = None,
        *,
        bucket_size: int | None = None,
        fill_rate: float | None = None,
        **options: Unpack[_Options],
    ) -> Self: ...

class RedisTokenBucket(Limiter):
    """A token bucket kept in Redis under `bucket_key`, through a redis-py client or a URL."""

    def __new__(
        cls,
        redis_client: object,
        bucket_key: str,
        capacity: int,
        fill_rate: float,
        **options: Unpack[_Settings],
    ) -> Self: ...

class LeakyBucket(Limiter):
    """Holds `capacity` requests, starts empty, and lets `leak_rate` out each second."""

    def __new__(cls, capacity: int, leak_rate: float, **options: Unpack[_Options]) -> Self: ...

class FixedWindow(Limiter):
    """Admits `max_requests` in each window. Windows are aligned to the Unix epoch."""

    def __new__(
        cls, window_size: float | timedelta, max_requests: int, **options: Unpack[_Options]
    ) -> Self: ...

class SlidingWindowCounter(Limiter):
    """A sliding window in about 60 counters, or an estimate from two if `weighted`."""

    def __new__(
        cls,
        window_size: float | timedelta,
        max_requests: int,
        *,
        weighted: bool = False,
        **options: Unpack[_Options],
    ) -> Self: ...

class SlidingWindowLog(Limiter):
    """Admits at most `max_requests` in any span of `window_size`."""

    def __new__(
        cls, window_size: float | timedelta, max_requests: int, **options: Unpack[_Options]
    ) -> Self: ...

@final
class Adaptive:
    """Scales a gate's rates between `floor` and the rates as written.

    It aims for nine in ten responses to start within `latency`, and for at most the share `errors`
    to have a status of 500 or more.
    """

    def __new__(
        cls, latency: float | timedelta, *, errors: float = 0.05, floor: float = 0.1
    ) -> Self: ...

@final
class KeySource:
    """A key that a gate can read by itself, as early as it likes."""

    @staticmethod
    def client_address() -> KeySource: ...
    @staticmethod
    def everyone() -> KeySource: ...
    @staticmethod
    def header(name: str) -> KeySource: ...
    def __call__(self, request: Any) -> _Key: ...

# The rest serves the gates and the drivers, and is not public.

@final
class Store:
    def __new__(cls, **options: Unpack[_Options]) -> Self: ...
    @property
    def has_a_file(self) -> bool: ...
    def has_other_users(self) -> bool: ...
    @property
    def is_remote(self) -> bool: ...

@final
class Task(Generic[_Result]):
    def __class_getitem__(cls, key: object) -> GenericAlias: ...
    def poll(self, *awaited: object) -> float | PendingCall | Awaitable[object] | None: ...
    def set_waker(
        self, wake: Callable[[], object], event_loop: int, goes_first: bool = False
    ) -> None: ...
    def cancel(self) -> None: ...
    @property
    def result(self) -> _Result: ...

@final
class PendingCall:
    @property
    def store_id(self) -> int: ...
    @property
    def group(self) -> int | None: ...
    @property
    def max_batches(self) -> int: ...
    @property
    def is_native(self) -> bool: ...
    @property
    def is_in_flight(self) -> bool: ...

@final
class Socket:
    def fileno(self) -> int: ...

@final
class Batch:
    def __new__(cls, calls: list[PendingCall], queued_for: float | None) -> Self: ...
    def advance(self) -> tuple[Socket, float] | bool | None: ...
    def finish(self) -> None: ...

@final
class Rate:
    def __new__(cls, rate: str, algorithm: str | None = None) -> Self: ...
    @property
    def has_slots(self) -> bool: ...
    @property
    def outlasts_deploys(self) -> bool: ...
    def __eq__(self, other: object, /) -> bool: ...

@final
class HttpOptions:
    def __new__(cls, trusted_proxies: _Proxies | None, headers: Iterable[str]) -> Self: ...
    @property
    def field_names(self) -> list[str]: ...

@final
class Registry:
    def __new__(cls, store: Store | None = None) -> Self: ...
    def read(self, prefix: str) -> list[tuple[str, int]]: ...
    def post(self, text: str) -> None: ...

@final
class Monitor:
    LATENCY_BOUNDS: ClassVar[list[int]]
    def __new__(
        cls, store: Store, registry: Registry, prefix: str, adaptive: Adaptive | None = None
    ) -> Self: ...
    def read(self) -> list[tuple[str, int]]: ...
    def stats(self) -> tuple[int, int, int] | None: ...

@final
class Budget:
    def __new__(
        cls,
        monitor: Monitor,
        options: HttpOptions,
        identity: _Key,
        *,
        label: str,
        name: str | None = None,
        count_if: Callable[[int], object] | None = None,
        max_wait: int = 0,
        shadow: bool = False,
        adapts: bool = True,
        on_error: _OnError | None = None,
    ) -> Self: ...
    def usage(self, key: object, rate: Rate, is_guess: bool) -> Decision | None: ...
    def reset(self, key: object) -> None: ...
    def override(self, key: object, rate: Rate | None) -> None: ...
    @property
    def is_remote(self) -> bool: ...

@final
class Stage:
    def __new__(
        cls, members: list[tuple[Any, Budget]], gate: object, *, is_catchable: bool = False
    ) -> Self: ...
    @property
    def gate(self) -> Any: ...
    @property
    def is_dynamic(self) -> bool: ...

@disjoint_base
class RequestAdmission:
    def __new__(cls, is_asgi: bool, respond: Callable[..., Any] | None) -> Self: ...
    def admit(self, stages: list[Stage], raw: Mapping[str, Any], argument: object) -> Any:
        """A `bool` or a `Task[bool]`."""
    def note_cost(self, budget: Budget, actual: float) -> None: ...
    def expect_status(self, status: int | None) -> None: ...
    def finish(self) -> None: ...
    def flush(self, is_leaving: bool) -> Task[None] | None: ...
    def start_in(self, status: int, headers: dict[str, tuple[str, str]]) -> bool: ...
    status: int | None
    is_open: bool
    @property
    def refused_by(self) -> Any: ...
    @property
    def headers(self) -> list[tuple[str, str]] | None: ...
    @property
    def decision(self) -> Decision: ...
    @property
    def retry_after(self) -> int | None: ...
    @property
    def detail(self) -> str: ...
    @property
    def problem(self) -> bytes: ...
    def start_response(self, status: str, headers: Any, exc_info: Any = None) -> Any: ...
    def send(self, message: Mapping[str, Any]) -> Awaitable[None]: ...

def check_cost(cost: object) -> None: ...
def check_on_error(on_error: object) -> None: ...
def forget_recent_stores() -> None: ...
def read_max_wait(value: object) -> int: ...
def start_upkeep(upkeep: Callable[[], None]) -> None: ...
def shared_path_prefixes() -> list[str]: ...
def remove_if_unused(path: str, even_if_ours: bool) -> bool: ...
def after_fork() -> None: ...
def exec_id() -> int: ...
def fingerprint(text: str) -> str: ...
def set_hooks(module: ModuleType) -> None: ...
def share_limiters(name: str, default_bytes: int) -> None: ...
def set_test_clock(clock: ManualClock | None) -> None: ...
def parse_url(text: str) -> tuple[str, str, str, str, str, list[tuple[str, str]]]: ...
def database_of(scheme: str) -> str | None: ...
def parse_hosts(authority: str, default_port: int) -> list[tuple[str, int]]: ...
