"""The same strategies and storages, with coroutines for methods."""

from . import storage, strategies

__all__ = ["storage", "strategies"]
