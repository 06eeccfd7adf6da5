"""A drop-in replacement for the `Flask-Limiter` package."""

from . import util
from ._extension import Limiter
from ._limits import ApplicationLimit, Limit, MetaLimit, RouteLimit
from ._request_limit import RequestLimit
from .constants import ExemptionScope, HeaderNames
from .errors import RateLimitExceeded

HEADERS = HeaderNames

__all__ = [
    "HEADERS",
    "ApplicationLimit",
    "ExemptionScope",
    "HeaderNames",
    "Limit",
    "Limiter",
    "MetaLimit",
    "RateLimitExceeded",
    "RequestLimit",
    "RouteLimit",
    "util",
]
__version__ = "4.1.1"
