"""Middleware that applies the default and application limits of `app.state.limiter`."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any, cast

from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluicegate._gate.limit import is_async

from .._web.engine import HeaderSource
from ..limits.storage._stores import call_storage
from ._endpoints import endpoint_for
from .errors import RateLimitExceeded
from .extension import Limiter, _rate_limit_exceeded_handler


class SlowAPIASGIMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        limiter: Limiter = scope["app"].state.limiter
        request, storage = Request(scope, receive), limiter._storage
        try:
            if storage._may_block:
                source = await call_storage(storage, _check, limiter, request)
            else:
                source = _check(limiter, request)
        except Exception as error:
            return await (await _handle(limiter, request, error))(scope, receive, send)
        if source is None or not limiter._headers_enabled:
            return await self.app(scope, receive, send)
        counted = scope.get(limiter._state_key)

        def send_with_headers(message: Message) -> Awaitable[None]:
            if (
                message["type"] == "http.response.start"
                and scope.get(limiter._state_key) is counted
            ):
                # The app may send the same message again, to another client.
                message = {**message, "headers": [*(message.get("headers") or ())]}
                if storage._may_block:
                    return send_later(message)
                limiter._add_headers(message["headers"], source)
            return send(message)

        async def send_later(message: Message) -> None:
            await call_storage(storage, limiter._add_headers, message["headers"], source)
            await send(message)

        return await self.app(scope, receive, send_with_headers)


class SlowAPIMiddleware(BaseHTTPMiddleware):
    """It works as `SlowAPIASGIMiddleware`, which is faster, unless `dispatch` is replaced."""

    def __init__(self, app: ASGIApp, dispatch: Any = None) -> None:
        super().__init__(app, dispatch)
        is_plain = dispatch is None and type(self).dispatch is SlowAPIMiddleware.dispatch
        self._serve = SlowAPIASGIMiddleware(app) if is_plain else super().__call__

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        limiter: Limiter = request.app.state.limiter
        try:
            source = await call_storage(limiter._storage, _check, limiter, request)
        except Exception as error:
            return await _handle(limiter, request, error)
        counted = request.scope.get(limiter._state_key)
        response = await call_next(request)
        if request.scope.get(limiter._state_key) is counted:
            await call_storage(limiter._storage, limiter._add_headers, response.raw_headers, source)
        return response


def _check(limiter: Limiter, request: Request) -> HeaderSource | None:
    if not (limiter.enabled and limiter._auto_check):
        return None
    scope = request.scope
    endpoint = endpoint_for(routes := scope["app"].routes, scope)
    if endpoint is None and scope["method"] == "HEAD":  # FastAPI may serve it from a GET route.
        endpoint = endpoint_for(routes, {**scope, "method": "GET"})
    return None if endpoint is None else limiter._check_request_limit(request, endpoint)


async def _handle(limiter: Limiter, request: Request, error: Exception) -> Response:
    """Calls the app's handler, which would not see an error that its middleware raised."""
    default = _rate_limit_exceeded_handler if isinstance(error, RateLimitExceeded) else None
    handler = request.app.exception_handlers.get(type(error), default)
    if handler is None:
        raise error
    if is_async(handler):
        return cast(Response, await handler(request, error))
    return cast(Response, await call_storage(limiter._storage, handler, request, error))
