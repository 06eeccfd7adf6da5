"""A drop-in replacement for the `aiolimiter` package."""

from .leakybucket import AsyncLimiter

__all__ = ["AsyncLimiter"]
__version__ = "1.3.0"
