"""A drop-in replacement for the `slowapi` package."""

from .extension import Limiter, _rate_limit_exceeded_handler

__all__ = ["Limiter", "_rate_limit_exceeded_handler"]
