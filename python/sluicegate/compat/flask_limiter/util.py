"""Key functions."""

from collections.abc import Callable
from typing import Any, cast

import flask

# Going through the `flask.request` proxy is several times slower.
_current_request: Callable[[], flask.Request] = cast(Any, flask.request)._get_current_object


def get_remote_address() -> str:
    """The peer's address, or 127.0.0.1 if it has none."""
    return _address_of(_current_request())


def _address_of(request: flask.Request) -> str:
    return request.remote_addr or "127.0.0.1"
