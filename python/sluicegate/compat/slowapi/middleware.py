"""Middleware that applies the default and application limits of `app.state.limiter`."""

from __future__ import annotations

from functools import cached_property
from typing import Any, cast

from starlette.datastructures import State
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluicegate._gate.limit import is_async
from sluicegate.compat._native import SendWithHeaders, add_headers, endpoint_for

from .._web.engine import Engine, HeaderSource
from ..limits.storage._stores import call_storage
from ._endpoints import RouteIndex
from .errors import RateLimitExceeded
from .extension import Limiter, _rate_limit_exceeded_handler


class _FindsEndpoints:
    @cached_property
    def _route_index(self) -> RouteIndex:
        """It is made at first use, because a user's subclass may not call our `__init__`."""
        return RouteIndex()


class SlowAPIASGIMiddleware(_FindsEndpoints):
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        state = scope["app"].state
        # `state.limiter` is several times slower, as it reaches `__getattr__` by an exception.
        limiter: Limiter = (type(state) is State and state._state.get("limiter")) or state.limiter
        if not (limiter.enabled and limiter._auto_check):
            return await self.app(scope, receive, send)
        request, storage = Request(scope, receive), limiter._storage
        try:
            if (endpoint := endpoint_for(self._route_index, scope)) is None:
                source = None
            elif storage._may_block:
                source = await call_storage(
                    storage, limiter._check_request_limit, request, endpoint
                )
            else:
                source = limiter._check_request_limit(request, endpoint)
        except Exception as error:
            return await (await _handle(limiter, request, error))(scope, receive, send)
        if source is not None and limiter._headers_enabled:
            send_later = _send_later if storage._may_block else None
            send = SendWithHeaders(limiter, scope, send, source, send_later)
        return await self.app(scope, receive, send)


class SlowAPIMiddleware(_FindsEndpoints, BaseHTTPMiddleware):
    """It works as `SlowAPIASGIMiddleware`, which is faster, unless `dispatch` is replaced."""

    def __init__(self, app: ASGIApp, dispatch: Any = None) -> None:
        super().__init__(app, dispatch)
        is_plain = dispatch is None and type(self).dispatch is SlowAPIMiddleware.dispatch
        self._serve = SlowAPIASGIMiddleware(app) if is_plain else super().__call__

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        limiter: Limiter = request.app.state.limiter
        if not (limiter.enabled and limiter._auto_check):
            return await call_next(request)
        source, check = None, limiter._check_request_limit
        try:
            if (endpoint := endpoint_for(self._route_index, request.scope)) is not None:
                source = await call_storage(limiter._storage, check, request, endpoint)
        except Exception as error:
            return await _handle(limiter, request, error)
        counted = request.scope.get(limiter._state_key)
        response = await call_next(request)
        if request.scope.get(limiter._state_key) is counted:
            await call_storage(limiter._storage, add_headers, limiter, response.raw_headers, source)
        return response


async def _send_later(limiter: Engine, source: HeaderSource, send: Send, message: Message) -> None:
    await call_storage(limiter._storage, add_headers, limiter, message["headers"], source)
    await send(message)


async def _handle(limiter: Limiter, request: Request, error: Exception) -> Response:
    """Calls the app's handler, which would not see an error that its middleware raised."""
    default = _rate_limit_exceeded_handler if isinstance(error, RateLimitExceeded) else None
    handler = request.app.exception_handlers.get(type(error), default)
    if handler is None:
        raise error
    if is_async(handler):
        return cast(Response, await handler(request, error))
    return cast(Response, await call_storage(limiter._storage, handler, request, error))
