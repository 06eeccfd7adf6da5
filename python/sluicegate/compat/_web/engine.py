"""Counting a request against its checks, and writing the header fields."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from email.utils import parsedate_to_datetime
from functools import cached_property
from math import ceil
from typing import Any, NamedTuple

from sluicegate._gate.storage import Space
from sluicegate.compat._native import CheckResult, HeaderWriter, run_check

from ..limits import RateLimitItem
from ..limits.errors import ConfigurationError
from ..limits.storage import SCHEMES, MemoryStorage, Storage, storage_from_string
from ..limits.storage._stores import space_for_app
from ..limits.storage.memory import AppStorage, BuiltIn
from ..limits.strategies import STRATEGIES, RateLimiter
from .declared import Check, Declared, Decorations, Stack, checks_of, plain, whole_cost

MAX_BACKEND_CHECKS = 5
"""The wait before a failed storage is tried again doubles this many times, and starts over."""

_FIELD_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class RuleAndKey(NamedTuple):
    """A rule and a key whose window has not been read."""

    limit: RateLimitItem
    request_args: Sequence[Any]
    breached: bool = False


HeaderSource = CheckResult | RuleAndKey


class Engine:
    """The base of both packages' `Limiter`."""

    logger: logging.Logger
    _breach_level: int
    _is_asgi: bool
    _app_space: Space
    _strategy_class: type[RateLimiter]
    _key_prefix = ""
    _swallow_errors = False
    _headers_enabled = False
    _format_date: Callable[[float], str]

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._decorations = Decorations(self._wrap)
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
        handles_failure = self._swallow_errors or self._in_memory_fallback_enabled
        if (
            uri
            and not handles_failure
            and issubclass(SCHEMES.get(uri.strip().partition(":")[0].lower(), object), BuiltIn)
        ):
            # The original would answer 500 during an outage. We limit on this machine instead.
            options = {"on_error": "local", **options}
        strategy_class = STRATEGIES[strategy]
        if uri:
            storage = storage_from_string(uri, **options)
            self._limiter, self._storage = strategy_class(storage), storage
        else:
            self._app_space = space_for_app(app_name, options)
            vars(self).pop("_limiter", None)
            vars(self).pop("_storage", None)
        self._strategy_class, self._storage_dead = strategy_class, False
        if self._in_memory_fallback_enabled:
            self._fallback_limiter = strategy_class(MemoryStorage())

    @cached_property
    def _storage(self) -> Storage:
        """The default storage opens at its first use, so an app that is never served opens none."""
        return AppStorage(self._app_space)

    @cached_property
    def _limiter(self) -> RateLimiter:
        return self._strategy_class(self._storage)

    def _set_fallback(self, enabled: bool, limits: list[Declared]) -> None:
        self._in_memory_fallback = limits
        self._in_memory_fallback_enabled = enabled or bool(limits)

    def _set_headers(self, enabled: bool, names: Sequence[str], retry_after: str | None) -> None:
        """`names` are for the limit, what remains, the reset and the retry, in that order."""
        if retry_after not in (None, "", "delta-seconds", "http-date"):
            raise ConfigurationError(
                f'retry_after must be "delta-seconds" or "http-date", not {retry_after!r}'
            )
        for name in names:
            if not _FIELD_NAME.fullmatch(name):
                raise ConfigurationError(f"{name!r} cannot be the name of a header")
        self._headers_enabled, self._header_names = enabled, names
        write_date = self._format_date if retry_after == "http-date" else None
        self._header_writer = HeaderWriter(names, self._is_asgi, _seconds_to, write_date)

    def _address(self, request: Any) -> str:
        raise NotImplementedError

    def _wrap(self, view: Callable[..., Any], stack: Stack) -> Callable[..., Any]:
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

    def _is_filtered_out(self) -> bool:
        return any(plain(is_exempt()) for is_exempt in self._request_filters)

    def _count(
        self,
        checks: Sequence[Check],
        request: Any,
        method: str,
        endpoint: str,
        earlier: Sequence[CheckResult],
        stop_at_breach: bool = True,
        spend: bool = True,
        is_meta: bool = False,
    ) -> list[CheckResult]:
        """Charges each check in turn, unless this request was charged for it `earlier`."""
        strategy = self._limiter
        if self._storage_dead and not self._has_recovered():
            strategy = self.limiter
            if not is_meta and checks and self._in_memory_fallback:
                checks = checks_of(self._in_memory_fallback, request)
        counted, prefix = [], self._key_prefix
        for check in checks:
            if check.methods is not None and not check.covers(method):
                continue
            if check.exempt_when is not None and plain(check.exempt_when(request)):
                continue
            key, cost = check.key_func(request), check.cost
            if type(key) is str and key and not (check.scope or check.per_method or prefix):
                args = [key, endpoint]
            else:
                args = self._identifiers(check, key, request, method, endpoint)
            if type(cost) is not int:
                cost = whole_cost(cost(request) if callable(cost) else cost)
            if earlier and _is_charged(earlier, check, args, cost):
                continue
            try:
                result = run_check(strategy, check, args, cost, spend and check.deduct_when is None)
            except Exception:
                if strategy is not self._limiter or not self._fail_over():
                    raise
                options = stop_at_breach, spend, is_meta
                return self._count(checks, request, method, endpoint, earlier, *options)
            counted.append(result)
            if result.breached:
                if not is_meta:
                    self._log_breach(check.limit, key, args[-1])
                if stop_at_breach:
                    break
        return counted

    def _charge(self, limit: CheckResult) -> None:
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
        # With no key, the address is used. The empty part keeps it apart from any real key.
        return [self._key_prefix, "", self._address(request), scope]

    def _log_breach(self, item: RateLimitItem, key: object, scope: object) -> None:
        if self.logger.isEnabledFor(self._breach_level):
            key, scope = (repr(str(text))[1:-1] for text in (key, scope))
            message = "ratelimit %s (%s) exceeded at endpoint: %s"
            self.logger.log(self._breach_level, message, item, key, scope)

    def _fail_over(self) -> bool:
        """Switches to the fallback after the storage has raised. Returns whether there is one."""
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

    def _add_headers(self, headers: list[Any], source: HeaderSource | None) -> None:
        if not self._headers_enabled or source is None:
            return
        if self._header_writer.add_for(headers, source, time.time()):
            return
        try:
            window = self.limiter.get_window_stats(source.limit, *source.request_args)
        except Exception:
            if self._fail_over() or self._swallow("write the rate limit headers"):
                return
            raise
        self._header_writer.add(
            headers, source.limit.amount, (window[0], window[1]), time.time(), source.breached
        )


def _is_charged(earlier: Sequence[CheckResult], check: Check, args: list[Any], cost: int) -> bool:
    terms = check.limit, cost, check.deduct_when, False
    return any(
        charged.request_args == args
        and (charged.limit, charged.cost, charged.check.deduct_when, charged.breached) == terms
        for charged in earlier
    )


def _seconds_to(retry_after: str, now: float) -> int:
    try:
        if retry_after.strip().isdecimal():
            return min(int(retry_after), 2**32)
        return ceil(parsedate_to_datetime(retry_after).timestamp() - now)
    except ValueError:
        return 0
