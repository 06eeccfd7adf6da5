"""A drop-in replacement for the `ratelimit` package."""

from .decorators import RateLimitDecorator, sleep_and_retry
from .exception import RateLimitException

limits = rate_limited = RateLimitDecorator

__all__ = ["RateLimitDecorator", "RateLimitException", "limits", "rate_limited", "sleep_and_retry"]
__version__ = "2.2.1"
