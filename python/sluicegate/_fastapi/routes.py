"""Finding and hooking the routes of a Starlette or FastAPI app.

Neither has a hook between choosing a route and reading the request, so each route's `handle` is
shadowed. All that we know of their routing is in this file.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from re import Pattern
from typing import Any

from starlette.applications import Starlette
from starlette.routing import Host, Mount, Router, WebSocketRoute, compile_path
from starlette.types import Scope

from sluicegate._fastapi.depends import provide
from sluicegate._gate.asgi import guard, path_of
from sluicegate._gate.plan import Route


class Placement:
    """One of the paths at which a route is served."""

    def __init__(self, route: Route, template: str, operation: Any) -> None:
        self.route = route
        self.operation = operation
        """FastAPI's account of it, with its `dependant`, if it is one of FastAPI's own."""
        self._template = template

    @cached_property
    def pattern(self) -> Pattern[str]:
        return compile_path(self._template)[0]

    def route_for(self, method: str) -> Route:
        allowed = set(self.route.methods)
        is_405 = allowed and method not in allowed and (method != "HEAD" or "GET" not in allowed)
        return replace(self.route, reaches_view=False) if is_405 else self.route


class RouteMap:
    """Where each route of an app lies, as the app stood when this was made."""

    def __init__(self, app: Starlette) -> None:
        self.placements: dict[int, list[Placement]] = {}
        self.mounted_apps: list[Starlette] = []
        self._routers: list[Router] = []
        self._views: list[object] = []
        self._labels: dict[int, str] = {id(app): ""}
        self._hooked: list[object] = []  # Kept alive, so that no `id` is used again.
        self._visit_router(app.router, "", "", [app])
        self.snapshot = [(router, list(router.routes)) for router in self._routers]
        """The map is stale once any router's routes differ from these."""

    @staticmethod
    def choose(placements: list[Placement], scope: Scope, root_path: str) -> Placement:
        if len(placements) == 1:
            return placements[0]
        path = path_of(scope, root_path)
        return next((found for found in placements if found.pattern.match(path)), placements[0])

    def _visit_router(self, router: Router, host: str, prefix: str, groups: list[Any]) -> None:
        self._routers.append(router)
        groups = [*groups, router]
        for route in router.routes:
            if hasattr(route, "effective_route_contexts"):
                # FastAPI 0.137 and later serve some included routes through copies.
                contexts = route.effective_route_contexts()
                for within, context in zip(self._included(route), contexts, strict=True):
                    copy = context.starlette_route
                    path = context.path if copy is None else getattr(copy, "path", "")
                    served = copy or context.original_route
                    self._visit_route(served, host, prefix + path, groups + within, copy or context)
            elif hasattr(route, "path") or not type(route).__module__.startswith("fastapi."):
                within = _copied_from(route, router)
                self._visit_route(route, host, prefix + getattr(route, "path", ""), groups + within)
            else:
                raise RuntimeError(f"sluicegate cannot see inside this FastAPI's {type(route)}")
        self._visit_fallbacks(router, host, prefix, groups)
        self._add(router, "default", prefix + "/{rest:path}", groups, Route([], host + prefix))

    def _included(self, included: Any) -> Iterator[list[Any]]:
        """For each route of an included router, the routers that it is in."""
        router = included.original_router
        self._routers.append(router)
        for route in router.routes:
            inner = self._included(route) if hasattr(route, "original_router") else [[]]
            yield from ([router, *within] for within in inner)

    def _visit_fallbacks(self, router: Any, host: str, prefix: str, groups: list[Any]) -> None:
        """The routes of `app.frontend()`, which FastAPI keeps apart."""
        for route in getattr(router, "_low_priority_routes", ()):
            self._visit_route(route, host, prefix + "/{frontend:path}", groups)
        for route in router.routes:
            if inner := getattr(route, "original_router", None):
                self._visit_fallbacks(
                    inner, host, prefix + route.include_context.prefix, [*groups, inner]
                )

    def _visit_route(
        self, route: Any, host: str, path: str, groups: list[Any], operation: Any = None
    ) -> None:
        operation = operation or route
        operation = operation if getattr(operation, "dependant", None) else None
        view = getattr(route, "endpoint", None)
        if isinstance(route, (Mount, Host)):
            groups, host = [*groups, route], getattr(route, "host", host)
            view = inner = route.app
            while hasattr(inner, "app") and not isinstance(inner, (Starlette, Router)):
                inner = inner.app  # Through middleware.
            if isinstance(inner, Starlette):
                self.mounted_apps.append(inner)
                return self._visit_router(inner.router, host, path, [*groups, inner])
            if isinstance(inner, Router):
                return self._visit_router(inner, host, path, groups)
            path += "/{mounted:path}"
        is_socket = isinstance(route, WebSocketRoute)
        found = Route(
            [],
            path=f"ws:{host}{path}" if is_socket else host + path,
            methods=getattr(route, "methods", None) or (),
            view=view,
            view_class=view if isinstance(view, type) else None,
            earlier_views=_Earlier(self._views),
            provide=operation and partial(provide, operation),
            reaches_view=True,
        )
        self._views.append(view)
        return self._add(route, "handle", path, groups, found, operation)

    def _add(
        self,
        owner: Any,
        handler: str,
        template: str,
        groups: list[Any],
        route: Route,
        operation: Any = None,
    ) -> None:
        # A router has no name, so it goes by its depth and its first route.
        route.groups = [
            (self._labels.setdefault(id(group), f"{depth} {route.place}"), group)
            for depth, group in enumerate(groups)
        ]
        self.placements.setdefault(id(owner), []).append(Placement(route, template, operation))
        self._hooked.append(owner)
        inner = getattr(owner, handler)
        hooked = getattr(inner, "hooked", None)
        if hooked is not owner:
            if hooked is not None:  # This is a copy of a route that had been hooked.
                inner = getattr(type(owner), handler).__get__(owner)
            hook: Any = guard(inner, id(owner))
            hook.hooked = owner
            setattr(owner, handler, hook)


class _Earlier:
    """The views that a list holds now, without a copy for each route."""

    def __init__(self, views: list[object]) -> None:
        self._views, self._count = views, len(views)

    def __iter__(self) -> Iterator[object]:
        return islice(self._views, self._count)


# Before 0.137, FastAPI includes a router by copying its routes, and forgets where they came from.
# A route's name is passed on untouched, so it can carry the routers that have marks.

_traced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _TracedName(str):
    routers: tuple[Router, ...] = ()


class _TracedRoutes(list[Any]):
    def __init__(self, router: Router) -> None:
        self.router = router
        self.untraced = list(router.routes)
        """Routes that may have been copied already."""
        for route in self.untraced:
            self.append(route)

    def append(self, route: Any) -> None:
        if route.name is not None:
            name = _TracedName(route.name)
            name.routers = (self.router, *getattr(route.name, "routers", ()))
            route.name = name
        super().append(route)


def trace(router: Any) -> None:
    """Makes a router's routes known as its own, wherever they are copied to."""
    copies_routes = hasattr(router, "include_router") and not hasattr(router, "handle")
    if copies_routes and id(router) not in _traced:
        router.routes = _TracedRoutes(router)
        _traced[id(router)] = router


def _copied_from(route: Any, holder: Router) -> list[Any]:
    def traced(route: Any) -> tuple[Router, ...]:
        return getattr(getattr(route, "name", None), "routers", ())

    def looks_copied(router: Any) -> bool:
        """For a router that was marked only after it had been included."""
        return any(
            getattr(route, "endpoint", None) is getattr(original, "endpoint", route)
            and getattr(route, "methods", None) == getattr(original, "methods", None)
            and route.path.endswith(original.path)
            for original in getattr(router.routes, "untraced", ())
        ) and not any(router is known for other in holder.routes for known in traced(other))

    found = [*filter(looks_copied, list(_traced.values())), *traced(route)]
    return [router for router in found if router is not holder]
