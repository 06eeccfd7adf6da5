"""A limiter's settings and storage, and what it does when the storage fails."""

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
from sluicegate.compat._native import CheckResult, HeaderWriter, plain

from ..limits import RateLimitItem
from ..limits.errors import ConfigurationError
from ..limits.storage import SCHEMES, MemoryStorage, Storage, storage_from_string
from ..limits.storage._stores import space_for_app
from ..limits.storage.memory import AppStorage, BuiltIn
from ..limits.strategies import STRATEGIES, RateLimiter
from .declared import Check, Declared, Decorations, Stack, checks_of

MAX_BACKEND_CHECKS = 5
"""The wait before a failed storage is tried again doubles this many times, and starts over."""

_FIELD_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class RuleAndKey(NamedTuple):
    """A rule and a key whose window has not been read."""

    limit: RateLimitItem
    request_args: Sequence[Any]


HeaderSource = CheckResult | RuleAndKey


class Engine:
    """The base of both packages' `Limiter`.

    The code in `src/python/compat/` does each request's work. It reads the settings here by name,
    and calls the private methods for outages, refusals and storages that are not ours.
    """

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

    def _during_outage(
        self, checks: list[Check], request: Any, is_meta: bool
    ) -> tuple[RateLimiter, list[Check]]:
        """Returns the strategy and the checks to use while the storage is thought to be down."""
        if not self._has_recovered() and not is_meta and checks and self._in_memory_fallback:
            checks = checks_of(self._in_memory_fallback, request)
        return self.limiter, checks

    def _charge(self, limit: CheckResult) -> None:
        """Spends what was only tested before the view ran."""
        try:
            self.limiter.hit(limit.limit, *limit.request_args, cost=limit.cost)
        except Exception as error:
            if self._storage_dead or not self._fail_over(error):
                raise
            self._charge(limit)

    def _log_breach(self, item: RateLimitItem, key: object, scope: object) -> None:
        if self.logger.isEnabledFor(self._breach_level):
            key, scope = (repr(str(text))[1:-1] for text in (key, scope))
            message = "ratelimit %s (%s) exceeded at endpoint: %s"
            self.logger.log(self._breach_level, message, item, key, scope)

    def _fail_over(self, error: Exception) -> bool:
        """Switches to the fallback after the storage has raised. Returns whether there is one."""
        if self._fallback_limiter is not None and not self._storage_dead:
            self.logger.warning("the rate limit storage failed; using memory", exc_info=error)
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

    def _swallow_check_error(self, error: Exception) -> bool:
        return self._swallow(error, "check the rate limits")

    def _swallow(self, error: Exception, doing: str) -> bool:
        """Whether the request may go on after the error."""
        if self._swallow_errors:
            self.logger.exception("failed to %s; swallowing the error", doing, exc_info=error)
        return self._swallow_errors

    def _read_figures(self, source: HeaderSource) -> tuple[int, tuple[float, int]] | None:
        """Asks the storage for a rule's amount and window. `None` means to send no headers."""
        try:
            window = self.limiter.get_window_stats(source.limit, *source.request_args)
        except Exception as error:
            if self._fail_over(error) or self._swallow(error, "write the rate limit headers"):
                return None
            raise
        return source.limit.amount, (window[0], window[1])


def _seconds_to(retry_after: str, now: float) -> int:
    try:
        if retry_after.strip().isdecimal():
            return min(int(retry_after), 2**32)
        return ceil(parsedate_to_datetime(retry_after).timestamp() - now)
    except ValueError:
        return 0
