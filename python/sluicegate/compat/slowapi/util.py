"""Key functions."""

from starlette.requests import HTTPConnection


def get_remote_address(request: HTTPConnection) -> str:
    """The peer's address, or 127.0.0.1 if it has none."""
    client = request.client
    return (client and client.host) or "127.0.0.1"


def get_ipaddr(request: HTTPConnection) -> str:
    """The `X_FORWARDED_FOR` header, with underscores as in the original, or else the peer."""
    return request.headers.get("X_FORWARDED_FOR") or get_remote_address(request)
