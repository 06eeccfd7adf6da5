"""Key functions for particular hosts."""

import flask


def get_remote_address_cloudflare() -> str:
    """The `CF-Connecting-IP` header, or 127.0.0.1. Safe only if clients cannot avoid Cloudflare."""
    return flask.request.headers.get("CF-Connecting-IP") or "127.0.0.1"
