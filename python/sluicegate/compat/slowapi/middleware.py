"""Middleware that applies the default and application limits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from starlette.datastructures import MutableHeaders
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluicegate._gate.limit import is_async

from ..limits.storage._stores import call_storage
from ._endpoints import endpoint_for
from .errors import RateLimitExceeded
from .extension import Limiter, _rate_limit_exceeded_handler


class SlowAPIASGIMiddleware:
    """Uses the limiter in `app.state.limiter`."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        limiter: Limiter = scope["app"].state.limiter
        if refusal := await _refusal(limiter, Request(scope, receive)):
            return await refusal(scope, receive, send)
        if not (limiter._headers_enabled and scope.get(limiter._slot)):
            return await self.app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The app may send the same message again, to another client.
                message = {**message, "headers": list(message.get("headers") or ())}
                await _add_headers(limiter, scope, message["headers"])
            await send(message)

        return await self.app(scope, receive, send_with_headers)


class SlowAPIMiddleware(BaseHTTPMiddleware):
    """The same. It pays for being a `BaseHTTPMiddleware` only where `dispatch` is replaced."""

    def __init__(self, app: ASGIApp, dispatch: Any = None) -> None:
        super().__init__(app, dispatch)
        is_plain = dispatch is None and type(self).dispatch is SlowAPIMiddleware.dispatch
        self._serve = SlowAPIASGIMiddleware(app) if is_plain else super().__call__

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        limiter: Limiter = request.app.state.limiter
        if refusal := await _refusal(limiter, request):
            return refusal
        response = await call_next(request)
        await _add_headers(limiter, request.scope, response.raw_headers)
        return response


async def _refusal(limiter: Limiter, request: Request) -> Response | None:
    if not (limiter.enabled and limiter._auto_check):
        return None
    app = request.scope["app"]
    endpoint = endpoint_for(app.routes, request.scope)
    if endpoint is None:
        return None
    try:
        await call_storage(limiter._storage, limiter._check_request_limit, request, endpoint)
    except Exception as error:
        # The app's handlers lie inside its middleware, and would not see this.
        default = _rate_limit_exceeded_handler if isinstance(error, RateLimitExceeded) else None
        handler: Callable[..., Any] | None = app.exception_handlers.get(type(error), default)
        if handler is None:
            raise
        if is_async(handler):
            return cast(Response, await handler(request, error))
        return cast(Response, await call_storage(limiter._storage, handler, request, error))
    return None


async def _add_headers(limiter: Limiter, scope: Scope, raw: list[tuple[bytes, bytes]]) -> None:
    """Unless the endpoint's wrapper or the handler of a refusal has added them."""
    if limiter._header_names[0] not in MutableHeaders(raw=raw):
        current = scope.get("state", {}).get("view_rate_limit")
        await call_storage(limiter._storage, limiter._add_headers, raw, current)
