"""What users' code sees of a rule in a request."""

from __future__ import annotations

from functools import cached_property

from sluicegate.compat._native import CheckResult

from .._web.engine import Engine
from ..limits import WindowStats
from ..limits.strategies import RateLimiter


class RequestLimit:
    """One rule, as it applied to one request."""

    def __init__(self, extension: Engine, result: CheckResult) -> None:
        self.extension = extension
        self.limit = result.limit
        self.request_args = result.request_args
        self.key = result.limit.key_for(*result.request_args)
        self.breached = result.breached
        self.shared = result.check.shared

    @property
    def limiter(self) -> RateLimiter:
        return self.extension.limiter

    @cached_property
    def window(self) -> WindowStats:
        return self.limiter.get_window_stats(self.limit, *self.request_args)

    @property
    def reset_at(self) -> int:
        """In Unix seconds."""
        return int(self.window[0] + 1)

    @property
    def remaining(self) -> int:
        return self.window[1]
