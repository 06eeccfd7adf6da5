"""Rate limiting for Python, with a Rust core."""

from sluicegate._native import (
    Decision,
    FixedWindow,
    LeakyBucket,
    Limiter,
    ManualClock,
    RateLimitExceeded,
    RedisTokenBucket,
    Reservation,
    SlidingWindowCounter,
    SlidingWindowLog,
    StoreError,
    TokenBucket,
    __version__,
)

__all__ = [
    "Decision",
    "FixedWindow",
    "LeakyBucket",
    "Limiter",
    "ManualClock",
    "RateLimitExceeded",
    "RedisTokenBucket",
    "Reservation",
    "SlidingWindowCounter",
    "SlidingWindowLog",
    "StoreError",
    "TokenBucket",
    "__version__",
]
