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

from sluicegate import _errands
from sluicegate._gate.base import BaseGate
from sluicegate._gate.limit import PREFLIGHT, Term, is_async, is_preflight, result_of
from sluicegate._gate.plan import NO_PLAN, Plan, Planner, Stage, Visit
from sluicegate._gate.process import is_called_from
from sluicegate._starlette_routes import RouteMap, trace

__all__ = ["Gate"]


class _Visit(Visit):
    __slots__ = ("receive", "root_path", "scope", "site")
    site: _Site
    root_path: str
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

    def _hook_into(self, app: Starlette) -> None:
        if not isinstance(app, Starlette):
            raise TypeError(f"this Gate needs a FastAPI or Starlette app, not {type(app).__name__}")
        if app.middleware_stack is not None:
            raise RuntimeError("a Gate cannot be attached to an app that has already started")
        # Innermost, so that a refusal passes out through CORS and the rest.
        app.user_middleware.append(Middleware(_entrance, site=_Site(app)))

    def _app_name(self, app: Starlette) -> str:
        return str(getattr(app, "title", ""))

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
        terms = stage.fixed or await self._terms(visit, stage)
        return await self._hold(await _errands.call(visit.charge, visit.scope, terms))

    async def _terms(self, visit: _Visit, stage: Stage) -> list[Term]:
        """Asks the app's callables, and leaves the body readable for the endpoint."""
        receive, seen = visit.receive, deque[Message]()

        async def record() -> Message:
            seen.append(await receive())
            return seen[-1]

        async def replay() -> Message:
            return seen.popleft() if seen else await receive()

        request = _request(visit.scope, record)
        try:
            return await stage.terms(visit, request)
        finally:
            if seen:
                visit.receive = replay
                await cast(Request, request).close()

    async def _hold(self, delay: float | None) -> bool:
        if delay and self._storage.really_waits:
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
        for app in (visit.scope["app"], visit.site.app):
            if handler := app.exception_handlers.get(429):
                headers = {"Retry-After": str(visit.retry_after)} if visit.retry_after else {}
                handle: Any = handler if is_async(handler) else partial(run_in_threadpool, handler)
                return cast(
                    ASGIApp, await handle(request, HTTPException(429, visit.detail, headers))
                )
        return None


class _Site(Planner):
    """An app that requests enter, with all that is mounted in it."""

    def __init__(self, app: Starlette) -> None:
        super().__init__()
        self.app = app
        self.routes: RouteMap
        self._marks_changed = False

    def forget(self) -> None:
        super().forget()
        self._marks_changed = True

    def map_routes(self) -> None:
        self._marks_changed = False
        self.routes = RouteMap(self.app, _guard)
        self.plans.clear()

    def find_plan(self, route_id: int, scope: Scope, root_path: str) -> Plan:
        if self._marks_changed:
            self.map_routes()
        placements = self.routes.placements.get(route_id)
        if placements is None:
            return NO_PLAN
        placement, method = RouteMap.choose(placements, scope, root_path), _method(scope)
        # Where the route and the method alone settle the plan, the guard finds it by itself.
        key = route_id if len(placements) == 1 and method != "OPTIONS" else placement
        route = placement.route_for(scope.get("method", "GET"))
        return self.plans.get((key, method)) or self.plan(key, method, route)


def _entrance(app: ASGIApp, site: _Site) -> ASGIApp:
    """Middleware that opens each request's ticket, and adds its headers to the response."""
    site.map_routes()

    def enter(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if "sluicegate" in scope and site.app in scope["sluicegate"].site.routes.mounted_apps:
            return app(scope, receive, send)
        for router, routes in site.routes.snapshot:
            if router.routes != routes:
                site.map_routes()
                break
        visit = scope["sluicegate"] = _Visit(True, send)
        visit.site = site
        visit.root_path = scope.get("root_path", "")
        return app(scope, receive, visit.send)

    return enter


def _guard(route_id: int, handle: ASGIApp) -> ASGIApp:
    """Runs a route's limits before its handler. Apps can share routes, so this knows no app."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        visit: _Visit | None = scope.get("sluicegate")
        if visit is None:
            return await handle(scope, receive, send)
        plan = visit.site.plans.get((route_id, scope.get("method")))
        plan = visit.plan = plan or visit.site.find_plan(route_id, scope, visit.root_path)
        visit.scope, visit.receive = scope, receive
        token = _current.set(visit)
        try:
            for stage in plan.early:
                if stage.is_instant:
                    delay = visit.charge(scope, stage.fixed)
                    admitted = delay == 0 or await stage.gate._hold(delay)
                else:
                    admitted = await stage.gate._admit(visit, stage)
                if not admitted:
                    raise _Refused(stage.gate)
            return await handle(scope, visit.receive, send)
        except _Refused as refused:
            return await refused.gate._refuse(visit, send)
        finally:
            _current.reset(token)
            visit.plan = NO_PLAN  # A task that outlives the request is no part of it.
            scope.pop("sluicegate", None)  # A cycle would wait for the collector.

    return guarded


async def _body_is_gone() -> Message:
    raise RuntimeError("only a limit on the endpoint itself, or on its router, can read the body")


def _method(scope: Scope) -> str:
    method: str = scope.get("method", "GET")
    return PREFLIGHT if method == "OPTIONS" and is_preflight(Headers(scope=scope).get) else method


def _request(scope: Scope, receive: Receive) -> HTTPConnection:
    return Request(scope, receive) if scope["type"] == "http" else HTTPConnection(scope)
