"""How Starlette and FastAPI hold endpoints and call them."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Annotated, Any, get_args, get_origin

from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Match, Route, Router, compile_path, request_response
from starlette.types import Scope

from sluicegate.compat._native import is_built_in_route, search_routes

ADDED_RESPONSE = "sluicegate_response"
"""If an endpoint has no response parameter, we add this one so that FastAPI passes it."""


class RouteIndex:
    """An app's routes by the first segment of their paths, so that a request tries only a few.

    The native `endpoint_for` reads it, and calls `build` whenever the app's routes have changed.
    """

    def __init__(self) -> None:
        self.build([])

    def build(self, routes: Sequence[Any]) -> None:
        routes, for_any_path = [*routes], list[Any]()
        by_segment: dict[str, list[Any]] = {}
        for route in routes:
            if (segment := _first_segment(route)) is not None:
                by_segment.setdefault(segment, [*for_any_path]).append(route)
            else:
                for candidates in (for_any_path, *by_segment.values()):
                    candidates.append(route)
        # `routes` is set last, so that another thread never takes an old index for a new one.
        self.by_segment, self.for_any_path, self.routes = by_segment, for_any_path, routes

    def ask(self, route: Any, scope: Scope, path: str | None) -> tuple[bool, Any]:
        """Whether a route, an included router or a mount takes the request, and its endpoint."""
        if hasattr(route, "effective_route_contexts"):  # A router, in FastAPI 0.137 and later.
            found = search_routes(self, route.effective_route_contexts(), scope, path)
            return found is not None, found
        match, inner = route.matches(scope)
        if match is not Match.FULL:
            return False, None
        route = getattr(route, "starlette_route", None) or route
        if not hasattr(route, "routes"):
            return True, inner.get("endpoint")
        if hasattr(getattr(route.app, "state", None), "limiter"):  # It limits its own routes.
            return True, None
        return True, search_routes(self, route.routes, {**scope, **inner}, None)


def _first_segment(route: Any) -> str | None:
    """The text between the first two slashes of every path that the route matches, if fixed."""
    path, regex = getattr(route, "path", None), getattr(route, "path_regex", None)
    if not (is_built_in_route(route) and isinstance(route, Route) and path):
        return None
    segment = path[1:].partition("/")[0]
    # Some apps replace a route's pattern, for example to ignore case.
    return segment if "{" not in segment and regex == compile_path(path)[0] else None


def endpoints_before(routes: Sequence[Any], endpoint: object) -> Iterator[object]:
    endpoints = (getattr(route, "endpoint", None) for route in _flattened(routes))
    return takewhile(lambda earlier: earlier is not endpoint, endpoints)


def _flattened(routes: Sequence[Any]) -> Iterator[Any]:
    for route in routes:
        inner = getattr(getattr(route, "original_router", route), "routes", None)
        yield from [route] if inner is None else _flattened(inner)


def signature_of(view: Callable[..., Any]) -> inspect.Signature:
    """Resolves the annotations, since an older FastAPI would look in the wrapper's module."""

    def resolved(annotation: Any) -> Any:
        with contextlib.suppress(Exception):  # It may name what only a type checker sees.
            return eval(annotation, names) if isinstance(annotation, str) else annotation
        return annotation

    signature, names = inspect.signature(view), getattr(inspect.unwrap(view), "__globals__", {})
    parameters = [
        it.replace(annotation=resolved(it.annotation)) for it in signature.parameters.values()
    ]
    return inspect.Signature(parameters, return_annotation=resolved(signature.return_annotation))


def response_parameter(signature: inspect.Signature) -> str | None:
    """The parameter in which FastAPI passes the response. It fills only one."""
    for name, parameter in signature.parameters.items():
        kind = parameter.annotation
        if get_origin(kind) is Annotated:
            kind = get_args(kind)[0]
        if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Response):
            return name
    return "response" if "response" in signature.parameters else None


def with_response(signature: inspect.Signature) -> inspect.Signature:
    added = inspect.Parameter(
        ADDED_RESPONSE, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Response
    )
    parameters = sorted([*signature.parameters.values(), added], key=lambda it: it.kind)
    return signature.replace(parameters=parameters)


def routes_near_caller() -> Iterator[Any]:
    """Yields the routes of the apps and routers that the calling code names.

    This is the only way to find the route under a limit's decorator, because that limit's wrapper
    is never called and the limiter is never given the app.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    outside = (f for f in frames if not f.f_globals.get("__name__", "").startswith("sluicegate."))
    routers: dict[int, Any] = {}
    for frame in islice(outside, 3):
        names = (*frame.f_code.co_names, *frame.f_locals)
        values = [frame.f_locals.get(name, frame.f_globals.get(name)) for name in names]
        for owner in list(values):
            with contextlib.suppress(AttributeError, TypeError):
                attributes = object.__getattribute__(owner, "__dict__")
                values += [attributes[name] for name in frame.f_code.co_names if name in attributes]
        routers |= {id(it): it for it in values if issubclass(type(it), (Starlette, Router))}
    for router in routers.values():
        yield from (route for route in _flattened(router.routes) if isinstance(route, Route))


def replace_endpoint(route: Any, wrapper: Callable[..., Any]) -> None:
    route.endpoint = wrapper
    if dependant := getattr(route, "dependant", None):
        dependant.call = wrapper
        if ADDED_RESPONSE in inspect.signature(wrapper).parameters:
            dependant.response_param_name = ADDED_RESPONSE
        return
    holder = route
    while hasattr(holder.app, "app"):  # Through the route's own middleware.
        holder = holder.app
    holder.app = request_response(wrapper)
