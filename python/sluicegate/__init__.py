"""Rate limiting for Python, with a Rust core."""

from sluicegate._host import program as _program
from sluicegate._native import (
    Adaptive,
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
    "Adaptive",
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

_program.install()
