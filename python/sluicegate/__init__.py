"""Rate limiting for Python, with a Rust core."""

from sluicegate import _hooks, _native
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

_native.set_hooks(_hooks)
_program.install()
