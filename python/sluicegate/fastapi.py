"""Rate limits for FastAPI and Starlette."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Awaitable
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

import anyio
import anyio.from_thread
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Host, Mount, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluicegate._gate.base import BaseGate, is_called_from
from sluicegate._gate.limit import PREFLIGHT, is_async, is_preflight, result_of
from sluicegate._gate.plan import Plan, Site, Stage, Visit
from sluicegate._starlette_routes import RouteMap, trace

__all__ = ["Gate"]


class _Visit(Visit):
    __slots__ = ("entered", "receive", "scope")
    entered: tuple[tuple[_GatedApp, str], ...]
    """Each app with a gate that the request has entered, and its root path."""
    scope: Scope
    receive: Receive


_current: ContextVar[_Visit | None] = ContextVar("sluicegate", default=None)


class _Refused(Exception):
    """Carries a refusal out of the endpoint, past anything that might take it for a result."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate


class Gate(BaseGate[Starlette]):
    """Limits for a FastAPI or Starlette app's endpoints and routers, and for the app as a whole."""

    _callables_run_late = False
    _dispatch_method = "dispatch"

    def _sites_of(self, app: Starlette) -> list[Site]:
        if not isinstance(app, Starlette):
            raise TypeError(f"this Gate needs a FastAPI or Starlette app, not {type(app).__name__}")
        if "_sluicegate" not in vars(app):
            if app.middleware_stack is not None:
                raise RuntimeError("a Gate cannot be attached to an app that has already started")
            gated = vars(app)["_sluicegate"] = _GatedApp(app)
            # Innermost, so that a refusal passes out through CORS and the rest.
            app.user_middleware.append(Middleware(RateLimitMiddleware, gated=gated))
        return cast(_GatedApp, vars(app)["_sluicegate"]).sites

    def _is_group(self, target: object) -> bool:
        return isinstance(target, (Starlette, Router, Mount, Host))

    def _watch_group(self, group: object, limited: bool) -> None:
        if limited and isinstance(group, Starlette):
            self.init_app(group)
        elif isinstance(group, Router):
            trace(group)
            if limited and not self._was_attached:
                lifespan = group.lifespan_context

                def checked_lifespan(app: Any) -> Any:
                    self._check_attached()
                    return lifespan(app)

                group.lifespan_context = checked_lifespan

    _current_visit = _current.get

    def _current_method(self) -> str:
        return _method(cast(_Visit, _current.get()).scope)

    def _is_serving(self) -> bool:
        # A sync endpoint runs on one of AnyIO's threads, with no frame of the framework's.
        in_worker_thread = threading.current_thread().name == "AnyIO worker thread"
        return in_worker_thread or is_called_from("fastapi.routing", "starlette.routing")

    async def _enforce(self, visit: _Visit, stage: Stage) -> None:
        visit.receive = _body_is_gone
        if not await self._admit(visit, stage):
            raise _Refused(self)

    def _enforce_sync(self, visit: _Visit, stage: Stage) -> None:
        anyio.from_thread.run(self._enforce, visit, stage)

    async def _admit(self, visit: _Visit, stage: Stage) -> bool:
        """Asks the app's callables, and leaves the body readable for the endpoint."""
        receive, seen = visit.receive, deque[Message]()

        async def record() -> Message:
            seen.append(await receive())
            return seen[-1]

        async def replay() -> Message:
            return seen.popleft() if seen else await receive()

        request = _request(visit.scope, record)
        try:
            terms = await stage.terms(request)
        except BaseException:
            visit.refund()
            raise
        finally:
            if seen:
                visit.receive = replay
                await cast(Request, request).close()
        return await self._hold(visit.charge(visit.scope, terms))

    async def _hold(self, delay: float | None) -> bool:
        if delay and self._really_waits:
            await anyio.sleep(delay)
        return delay is not None

    async def _refuse(self, visit: _Visit, send: Send) -> None:
        scope = visit.scope
        if scope["type"] == "websocket" and "websocket.http.response" not in (
            scope.get("extensions") or ()
        ):
            return await send(
                {"type": "websocket.close", "code": 1008, "reason": "Too Many Requests"}
            )
        response = await self._own_response(visit)
        if response is None:
            response = Response(visit.problem, 429, media_type="application/problem+json")
        return await response(scope, visit.receive, send)

    async def _own_response(self, visit: _Visit) -> ASGIApp | None:
        """The app's word on a refusal, from `on_limit` or else from its 429 handler."""
        request = _request(visit.scope, visit.receive)
        if self._on_limit is not None:
            response = await result_of(self._on_limit, request, visit.decision)
            if response is not None and not callable(response):
                raise TypeError(
                    f"on_limit must return a Response or None, not {type(response).__name__}"
                )
            if response is not None:
                return cast(ASGIApp, response)
        for app in (visit.scope["app"], *(gated.app for gated, _ in reversed(visit.entered))):
            if handler := app.exception_handlers.get(429):
                headers = {"Retry-After": str(visit.retry_after)} if visit.retry_after else {}
                handle = handler if is_async(handler) else partial(run_in_threadpool, handler)
                return cast(
                    ASGIApp, await handle(request, HTTPException(429, visit.detail, headers))
                )
        return None


class _GatedApp:
    """An app's gates, and the map of its routes."""

    def __init__(self, app: Starlette) -> None:
        self.app = app
        self.sites: list[Site] = []
        self.routes: RouteMap

    def map_routes(self) -> None:
        self.routes = RouteMap(self.app, _guard)
        for site in self.sites:
            site.plans.clear()


class RateLimitMiddleware:
    """Opens each request's ticket, and adds its headers to whatever response comes back."""

    def __init__(self, app: ASGIApp, gated: _GatedApp) -> None:
        self.app = app
        self.gated = gated
        gated.map_routes()

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        gated = self.gated
        if gated.routes.is_stale():
            gated.map_routes()
        entry = gated, scope.get("root_path", "")
        visit = scope.get("sluicegate")
        # Coming to the same app again, it is a new request with a copy of an old one's scope.
        if visit is not None and not any(gated is seen for seen, _ in visit.entered):
            visit.entered += (entry,)
            return self.app(scope, receive, send)
        visit = scope["sluicegate"] = _Visit(True)
        visit.entered, visit.plans = (entry,), ()
        return self.app(scope, receive, partial(visit.send, send))


def _guard(route_id: int, handle: ASGIApp) -> ASGIApp:
    """Runs a route's limits before its handler. Apps can share routes, so this knows no app."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        visit: _Visit | None = scope.get("sluicegate")
        if visit is None:
            return await handle(scope, receive, send)
        visit.scope, visit.receive = scope, receive
        method = scope.get("method", "GET")
        if method == "OPTIONS":
            method = _method(scope)
        token = _current.set(visit)
        try:
            plans: tuple[Plan, ...] = ()
            for gated, root_path in visit.entered:
                placements = gated.routes.placements.get(route_id)
                if placements is None:
                    continue
                found = (
                    placements[0]
                    if len(placements) == 1
                    else RouteMap.choose(placements, scope, root_path)
                )
                for site in gated.sites:
                    if plans and any(plan.site.gate is site.gate for plan in plans):
                        continue  # One gate on both an app and the app that it is mounted in.
                    plan = site.plans.get((id(found), method))
                    if plan is None:
                        plan = site.plan(
                            id(found), method, found.route_for(scope.get("method", "GET"))
                        )
                    visit.plans = plans = (*plans, plan)
                    stage, gate = plan.early, cast(Gate, site.gate)
                    if stage is None:
                        continue
                    if stage.fixed is None:
                        admitted = await gate._admit(visit, stage)
                    else:
                        delay = visit.charge(scope, stage.fixed)
                        admitted = delay == 0 or await gate._hold(delay)
                    if not admitted:
                        return await gate._refuse(visit, send)
            return await handle(scope, visit.receive, send)
        except _Refused as refused:
            return await refused.gate._refuse(visit, send)
        finally:
            _current.reset(token)
            visit.plans = ()  # A task that outlives the request is no part of it.
            scope.pop("sluicegate", None)  # A cycle would wait for the collector.

    return guarded


async def _body_is_gone() -> Message:
    raise RuntimeError("only a limit on the endpoint itself, or on its router, can read the body")


def _method(scope: Scope) -> str:
    method: str = scope.get("method", "GET")
    return PREFLIGHT if method == "OPTIONS" and is_preflight(Headers(scope=scope).get) else method


def _request(scope: Scope, receive: Receive) -> HTTPConnection:
    return Request(scope, receive) if scope["type"] == "http" else HTTPConnection(scope)
