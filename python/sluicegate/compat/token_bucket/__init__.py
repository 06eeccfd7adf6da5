"""A drop-in replacement for the `token-bucket` package."""

from .limiter import Limiter
from .storage import MemoryStorage
from .storage_base import StorageBase
from .version import __version__

__all__ = ["Limiter", "MemoryStorage", "StorageBase", "__version__"]
