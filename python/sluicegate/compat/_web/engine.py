"""Counting a request against its checks, and the header fields that tell its client."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from email.utils import parsedate_to_datetime
from math import ceil
from typing import Any

from sluicegate._native import check_cost

from ..limits import RateLimitItem, WindowStats
from ..limits.errors import ConfigurationError
from ..limits.storage import MemoryStorage, Storage, storage_from_string
from ..limits.storage.memory import AppStorage
from ..limits.strategies import STRATEGIES, RateLimiter
from .declared import Check, Declared, Decorations, checks_of, plain

MAX_BACKEND_CHECKS = 5
"""The wait before a failed storage is tried again doubles this many times, and starts over."""

_FIELD_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class RequestLimit:
    """One rule, as it applied to one request."""

    __slots__ = ("_window", "breached", "check", "cost", "extension", "limit", "request_args")

    def __init__(
        self, extension: Engine, check: Check, request_args: list[Any], cost: int, breached: bool
    ) -> None:
        self.extension = extension
        self.check = check
        self.limit = check.limit
        self.request_args = request_args
        self.cost = cost
        self.breached = breached
        self._window: WindowStats | None = None

    @property
    def key(self) -> str:
        return self.limit.key_for(*self.request_args)

    @property
    def shared(self) -> bool:
        return self.check.shared

    @property
    def limiter(self) -> RateLimiter:
        return self.extension.limiter

    @property
    def window(self) -> WindowStats:
        self._window = self._window or self.limiter.get_window_stats(self.limit, *self.request_args)
        return self._window

    @property
    def reset_at(self) -> int:
        """In Unix seconds."""
        return int(self.window[0] + 1)

    @property
    def remaining(self) -> int:
        return self.window[1]


class Engine:
    """The base of both packages' `Limiter`."""

    logger: logging.Logger
    _breach_level: int
    _storage: Storage
    _limiter: RateLimiter
    _key_prefix = ""
    _swallow_errors = False
    _headers_enabled = False
    _format_date: Callable[[float], str]

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._decorations = Decorations()
        self._request_filters: list[Callable[[], object]] = []
        self._in_memory_fallback: list[Declared] = []
        self._fallback_limiter: RateLimiter | None = None
        self._storage_dead = False
        self._retries, self._retry_at = 0, 0.0

    def _open(
        self, app_name: str, uri: str | None, options: Mapping[str, Any], strategy: str
    ) -> None:
        if strategy not in STRATEGIES:
            raise ConfigurationError(
                f"invalid rate limiting strategy {strategy!r}; use one of {', '.join(STRATEGIES)}"
            )
        storage = storage_from_string(uri, **options) if uri else AppStorage(app_name, **options)
        self._limiter = STRATEGIES[strategy](storage)
        self._storage, self._storage_dead = storage, False

    def _set_fallback(self, enabled: bool, limits: list[Declared]) -> None:
        self._in_memory_fallback = limits
        self._in_memory_fallback_enabled = enabled or bool(limits)
        if self._in_memory_fallback_enabled:
            self._fallback_limiter = type(self._limiter)(MemoryStorage())

    def _set_headers(self, enabled: bool, names: Sequence[str], retry_after: str | None) -> None:
        """`names` are for the limit, what remains, the reset and the retry, in that order."""
        if retry_after not in (None, "", "delta-seconds", "http-date"):
            raise ConfigurationError(
                f'retry_after must be "delta-seconds" or "http-date", not {retry_after!r}'
            )
        for name in names:
            if not _FIELD_NAME.fullmatch(name):
                raise ConfigurationError(f"{name!r} cannot be the name of a header")
        self._headers_enabled, self._header_names, self._retry_after = enabled, names, retry_after

    def _address(self, request: Any) -> str:
        raise NotImplementedError

    @property
    def limiter(self) -> RateLimiter:
        """The strategy in use, which is the fallback's while the storage is down."""
        return (self._storage_dead and self._fallback_limiter) or self._limiter

    def reset(self) -> None:
        """Forgets all usage, if the storage can."""
        try:
            self._storage.reset()
        except NotImplementedError:
            self.logger.warning("this storage cannot be reset")
        if self._fallback_limiter:
            self._fallback_limiter.storage.reset()

    def _count(
        self,
        checks: Sequence[Check],
        request: Any,
        method: str,
        endpoint: str,
        earlier: Sequence[RequestLimit],
        stop_at_breach: bool = True,
        spend: bool = True,
        is_meta: bool = False,
    ) -> list[RequestLimit]:
        """Charges each check in turn, but for those that this request has paid `earlier`."""
        strategy = self._limiter
        if self._storage_dead and not self._has_recovered():
            strategy = self.limiter
            if not is_meta and checks and self._in_memory_fallback:
                checks = checks_of(self._in_memory_fallback, request)
        counted = []
        for check in checks:
            if check.methods is not None and not check.covers(method):
                continue
            if check.exempt_when is not None and plain(check.exempt_when(request)):
                continue
            key = check.key_func(request)
            args = self._identifiers(check, key, request, method, endpoint)
            cost = check.cost
            if callable(cost):
                check_cost(cost := cost(request))
            if earlier and _is_paid(earlier, check, args, cost):
                continue
            decide = strategy.hit if spend and check.deduct_when is None else strategy.test
            try:
                fits = decide(check.limit, *args, cost=cost)
            except Exception:
                if strategy is not self._limiter or not self._fail_over():
                    raise
                options = stop_at_breach, spend, is_meta
                return self._count(checks, request, method, endpoint, earlier, *options)
            counted.append(RequestLimit(self, check, args, cost, not fits))
            if not fits:
                if not is_meta:
                    self._log_breach(check.limit, key, args[-1])
                if stop_at_breach:
                    break
        return counted

    def _charge(self, limit: RequestLimit) -> None:
        """Spends what was only tested before the view ran."""
        try:
            self.limiter.hit(limit.limit, *limit.request_args, cost=limit.cost)
        except Exception:
            if self._storage_dead or not self._fail_over():
                raise
            self._charge(limit)

    def _identifiers(
        self, check: Check, key: Any, request: Any, method: str, endpoint: str
    ) -> list[Any]:
        scope = check.scope
        if scope is not None and callable(scope):
            scope = plain(scope(request, endpoint))
        if scope is None or scope == "":
            scope = endpoint
        elif not check.shared:
            scope = f"{endpoint}:{scope}"
        if check.per_method:
            scope = f"{scope}:{method}"
        if (type(key) is str and key) or plain(key) not in (None, "", b""):
            return [self._key_prefix, key, scope] if self._key_prefix else [key, scope]
        # With no key, the address stands in. The empty part keeps it apart from any real key.
        return [self._key_prefix, "", self._address(request), scope]

    def _log_breach(self, item: RateLimitItem, key: object, scope: object) -> None:
        if self.logger.isEnabledFor(self._breach_level):
            key, scope = (repr(str(text))[1:-1] for text in (key, scope))
            message = "ratelimit %s (%s) exceeded at endpoint: %s"
            self.logger.log(self._breach_level, message, item, key, scope)

    def _fail_over(self) -> bool:
        """Turns to the fallback after the storage has raised, if there is one."""
        if self._fallback_limiter is not None and not self._storage_dead:
            self.logger.warning("the rate limit storage failed; using memory", exc_info=True)
            self._storage_dead, self._retries, self._retry_at = True, 0, time.time() + 1
        return self._storage_dead

    def _has_recovered(self) -> bool:
        if self._retry_at - 2**MAX_BACKEND_CHECKS <= time.time() < self._retry_at:
            return False
        self._retries = (self._retries + 1) % (MAX_BACKEND_CHECKS + 1)
        self._retry_at = time.time() + 2**self._retries
        try:
            self._storage_dead = not self._storage.check()
        except Exception:
            return False
        if not self._storage_dead:
            self.logger.info("the rate limit storage has recovered")
        return not self._storage_dead

    def _swallow(self, doing: str) -> bool:
        """Whether the request may go on after the error that is being handled."""
        if self._swallow_errors:
            self.logger.exception("failed to %s; swallowing the error", doing)
        return self._swallow_errors

    def _header_values(
        self, item: RateLimitItem, args: Sequence[Any], refused: bool, own_retry: str | None
    ) -> tuple[int, int, float, str] | None:
        """The limit, what remains, the reset and the retry. The app's own retry wins if later."""
        try:
            reset, remaining = self.limiter.get_window_stats(item, *args)
        except Exception:
            if self._fail_over() or self._swallow("write the rate limit headers"):
                return None
            raise
        now, reset_at = time.time(), self._reset_at(reset)
        wait = int(reset_at - now) or 1
        if refused:
            wait = max(1, wait, ceil(reset - now - 1e-6))
        retry_at = reset_at
        if own_retry is not None and (own_wait := _seconds_to(own_retry, now)) > wait:
            wait, retry_at = own_wait, now + own_wait
        retry = self._format_date(retry_at) if self._retry_after == "http-date" else str(wait)
        return item.amount, remaining, reset_at, retry

    def _reset_at(self, reset: float) -> float:
        raise NotImplementedError


def _is_paid(earlier: Sequence[RequestLimit], check: Check, args: list[Any], cost: int) -> bool:
    terms = check.limit, cost, check.deduct_when, False
    return any(
        paid.request_args == args
        and (paid.limit, paid.cost, paid.check.deduct_when, paid.breached) == terms
        for paid in earlier
    )


def _seconds_to(retry_after: str, now: float) -> int:
    try:
        if retry_after.strip().isdecimal():
            return int(retry_after)
        return ceil(parsedate_to_datetime(retry_after).timestamp() - now)
    except ValueError:
        return 0
