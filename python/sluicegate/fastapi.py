"""Rate limits for FastAPI and Starlette."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Awaitable, Iterator
from functools import partial
from typing import Any, ClassVar, cast

import anyio.from_thread
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection, Request
from starlette.routing import Host, Mount, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluicegate._fastapi.depends import is_depends
from sluicegate._fastapi.openapi import document_limits
from sluicegate._fastapi.routes import RouteMap, trace
from sluicegate._gate.asgi import AsgiAdmission, AsgiGate, method_of
from sluicegate._gate.limit import MESSAGE, Provided, is_async
from sluicegate._gate.plan import NO_PLAN, Plan, Planner
from sluicegate._gate.views import RaisingGate, is_called_from
from sluicegate._native import Stage

__all__ = ["Gate"]


class _Admission(AsgiAdmission):
    """Each app has a subclass, so that a request need not set `site` and `plans`."""

    __slots__ = ("root_path",)
    site: ClassVar[_Site]
    root_path: str

    def find_plan(self, route_id: int, scope: Scope) -> Plan:
        return self.site.find_plan(route_id, scope, self.root_path)


class Gate(AsgiGate[Starlette], RaisingGate[Starlette]):
    """Limits for a FastAPI or Starlette app's endpoints and routers, and for the app as a whole."""

    _dispatch_method = "dispatch"

    def _hook_into(self, app: Starlette) -> None:
        if not isinstance(app, Starlette):
            raise TypeError(f"this Gate needs a FastAPI or Starlette app, not {type(app).__name__}")
        if app.middleware_stack is not None:
            raise RuntimeError("a Gate cannot be attached to an app that has already started")
        site = _Site(app)
        # Innermost, so that a refusal passes out through CORS and the rest.
        app.user_middleware.append(Middleware(_entrance, site=site))
        site.document(app)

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

    def _as_callable(self, option: Any) -> Any:
        return Provided(option) if is_depends(option) else option

    def _current_method(self) -> str:
        return method_of(cast(_Admission, self._current_admission()).scope)

    def _is_serving(self) -> bool:
        # A sync endpoint runs on one of AnyIO's threads, with no frame of the framework's.
        in_worker_thread = threading.current_thread().name == "AnyIO worker thread"
        return in_worker_thread or is_called_from("fastapi.routing", "starlette.routing")

    async def _enforce(self, admission: _Admission, stage: Stage) -> None:
        admission.receive = _body_is_gone
        await admission.enforce([stage], self._request(admission.scope, _body_is_gone))

    def _enforce_sync(self, admission: _Admission, stage: Stage) -> None:
        anyio.from_thread.run(self._enforce, admission, stage)

    def _request(self, scope: Scope, receive: Receive) -> HTTPConnection:
        return Request(scope, receive) if scope["type"] == "http" else HTTPConnection(scope)

    async def _own_response(self, admission: Any) -> ASGIApp | None:
        """From `on_limit`, or else from the app's 429 handler."""
        if response := await super()._own_response(admission):
            return response
        request = self._request(admission.scope, admission.receive)
        for app in (admission.scope["app"], admission.site.app):
            if handler := app.exception_handlers.get(429):
                headers = (
                    {"Retry-After": str(admission.retry_after)} if admission.retry_after else {}
                )
                handle: Any = handler if is_async(handler) else partial(run_in_threadpool, handler)
                return cast(
                    ASGIApp, await handle(request, HTTPException(429, admission.detail, headers))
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
        self.routes = RouteMap(self.app)
        self.plans.clear()
        for app in (self.app, *self.routes.mounted_apps):
            self.document(app)

    def is_mounted_in(self, outer: object) -> bool:
        """Whether `outer` is the admission of an app that has this one's routes in its plans."""
        return isinstance(outer, _Admission) and self.app in outer.site.routes.mounted_apps

    def find_plan(self, route_id: int, scope: Scope, root_path: str) -> Plan:
        if self._marks_changed:
            self.map_routes()
        placements = self.routes.placements.get(route_id)
        if placements is None:
            return NO_PLAN
        placement, method = RouteMap.choose(placements, scope, root_path), method_of(scope)
        # Where the route and the method alone settle the plan, the guard finds it by itself.
        key = route_id if len(placements) == 1 and method != "OPTIONS" else placement
        if scope["type"] == "websocket":
            messages = self.plans.get((key, MESSAGE)) or self.plan(key, MESSAGE, placement.route)
            scope["sluicegate"].message_plan = messages
        route = placement.route_for(scope.get("method", "GET"))
        return self.plans.get((key, method)) or self.plan(key, method, route)

    def document(self, app: Starlette) -> None:
        """Puts the limits in the OpenAPI document of this app, or of one that is mounted in it."""

        def plans() -> Iterator[tuple[str, str, Plan]]:
            self.map_routes()
            for placement in itertools.chain(*self.routes.placements.values()):
                route, operation = placement.route, placement.operation
                apps = [group for _, group in route.groups if isinstance(group, Starlette)]
                for method in route.methods if operation and apps[-1] is app else ():
                    yield operation.path_format, method, self.plan(placement, method, route)

        document_limits(app, plans)


def _entrance(app: ASGIApp, site: _Site) -> ASGIApp:
    """Middleware that opens each request's admission, and adds its headers to the response."""
    site.map_routes()
    own = {"__slots__": (), "site": site, "plans": site.plans}
    admission_class = type("Admission", (_Admission,), own)

    def enter(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if "sluicegate" in scope and site.is_mounted_in(scope["sluicegate"]):
            return app(scope, receive, send)
        for router, routes in site.routes.snapshot:
            if router.routes != routes:
                site.map_routes()
                break
        admission = scope["sluicegate"] = admission_class(True, send)
        admission.root_path = scope.get("root_path", "")
        return app(scope, receive, admission.send)

    return enter


async def _body_is_gone() -> Message:
    raise RuntimeError("only a limit on the endpoint itself, or on its router, can read the body")
