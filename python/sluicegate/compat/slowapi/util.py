"""Key functions."""

from starlette.requests import HTTPConnection, Request


def get_remote_address(request: HTTPConnection) -> str:
    """The peer's address, or 127.0.0.1 if it has none."""
    # Making the `Address` takes longer than a decision.
    client = request.scope.get("client") if type(request) is Request else None
    if client is None:
        return (request.client and request.client.host) or "127.0.0.1"
    return client[0] or "127.0.0.1"


def get_ipaddr(request: HTTPConnection) -> str:
    """The `X_FORWARDED_FOR` header, with underscores as in the original, or else the peer."""
    return request.headers.get("X_FORWARDED_FOR") or get_remote_address(request)
