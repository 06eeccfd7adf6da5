"""Rate limits for Django and Django REST framework."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from itertools import accumulate
from typing import Any, cast

from asgiref.sync import async_to_sync, iscoroutinefunction, markcoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_started
from django.http import HttpResponse
from django.urls import URLResolver
from django.views import View

from sluicegate._errands import without_waiting
from sluicegate._gate import marks
from sluicegate._gate.limit import PREFLIGHT, Limit, is_preflight, result_of
from sluicegate._gate.plan import NO_PLAN, Plan, Planner, Route, Stage
from sluicegate._gate.views import ViewGate
from sluicegate._gate.visit import AsyncVisit
from sluicegate._gate.wsgi import ClosingBody

__all__ = ["Gate"]


class _Visit(AsyncVisit):
    __slots__ = ("is_async", "request")
    request: Any
    is_async: bool
    """Whether the code that has the request just now is on an event loop."""


_Respond = Callable[..., Coroutine[Any, Any, Any]]

_current: ContextVar[_Visit | None] = ContextVar("sluicegate", default=None)


class _Project:
    """Stands for the whole Django project."""


class Gate(ViewGate[_Project]):
    """Limits for Django views. Those on anything wider need `middleware` in the settings."""

    _callables_run_late = True
    _dispatch_method = "dispatch"
    _current_visit = _current.get

    def __init__(self, app: None = None, **options: Any) -> None:
        self.project = _Project()
        """Put a limit on this for one budget over every request."""
        self._planner = Planner()
        self._has_middleware = False
        super().__init__(app or self.project, **options)
        if self._default is not None:
            self._watch_group(self.project, limited=True)

        def middleware(get_response: Any) -> _Middleware:
            self._has_middleware = True
            return _Middleware(self, get_response)

        vars(middleware).update(sync_capable=True, async_capable=True)
        self.middleware = middleware
        """Give it a name in a module, and list that name in `MIDDLEWARE`."""

    def _hook_into(self, app: _Project) -> None:
        if app is not self.project:
            raise TypeError("a Django Gate is attached through its `middleware`")

    def _app_name(self, app: _Project) -> str:
        return "django"

    def _is_group(self, target: object) -> bool:
        return isinstance(target, (_Project, URLResolver))

    def _watch_group(self, group: object, limited: bool) -> None:
        if limited and not self._has_middleware:
            request_started.connect(self._check_middleware)

    def _check_middleware(self, **_: object) -> None:
        if self._has_middleware:
            request_started.disconnect(self._check_middleware)
        elif self._enabled:
            raise ImproperlyConfigured(
                "a Gate's default, and its limits on the project or on URLs, need its "
                "`middleware` in the MIDDLEWARE setting"
            )

    def _is_serving(self) -> bool:
        return False

    def _current_method(self) -> str:
        return _method(cast(_Visit, _current.get()).request)

    def _wrapper(self, limit: Limit, where: tuple[str, int], view: Callable[..., Any]) -> object:
        # With no URL resolved, as under `RequestFactory`, this stands for the route's view.
        view_and_limit = partial(view)
        marks.writable_marks_on(view_and_limit).enforces = limit
        call = partial(_call, partial(self._respond, limit, where, view_and_limit))
        drive, view_class = without_waiting, View

        async def limited_async(*args: Any, **kwargs: Any) -> Any:
            return await call(args, kwargs, True)

        def limited(*args: Any, **kwargs: Any) -> Any:
            # The `dispatch` of an async class is sync, and returns a coroutine.
            if args and isinstance(args[0], view_class) and args[0].view_is_async:
                return call(args, kwargs, True)
            return drive(call(args, kwargs, False))

        return limited_async if iscoroutinefunction(view) else limited

    async def _respond(
        self,
        limit: Limit,
        where: tuple[str, int],
        view: Any,
        visit: _Visit,
        request: Any,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """What a limit's wrapper does. In a sync view it never suspends."""
        stages = []
        if (plan := visit.plan) is NO_PLAN:
            plan = visit.plan = self._plan(request, view, where[0])
            stages = plan.early + plan.late
        if limit in plan.covered:
            pass
        elif limit.is_dynamic and where[0].endswith(".dispatch") and isinstance(args[0], View):
            self._limit_handler(args[0], limit, where, request)
        else:
            plan.accounts.setdefault(self, marks.marks_on(self.project).accounts[0])
            stages += filter(None, [self._pending(visit, limit, where)])
        if stages and (refusal := await _admit(visit, stages, request)):
            return refusal
        is_async, response = visit.is_async, view(*args, **kwargs)
        return await response if is_async else response

    def _limit_handler(
        self, instance: Any, limit: Limit, where: tuple[str, int], request: Any
    ) -> None:
        """Moves a class's late limit to just before its handler, past its authentication."""
        name = request.method.lower()
        if name in instance.http_method_names and (handler := getattr(instance, name, None)):
            setattr(instance, name, self._wrapper(limit, (where[0] + "()", where[1]), handler))

    def _plan(self, request: Any, view: object = None, name: str = "") -> Plan:
        match, method = request.resolver_match, _method(request)
        key = (match.func, match.route) if match else view
        if plan := self._planner.plans.get((key, method)):
            return plan
        route = Route([("", self.project)], path=name, view=view, reaches_view=bool(view))
        if match:
            resolvers = (match.tried or [[]])[-1][:-1]
            labels = accumulate(f"{resolver.pattern} " for resolver in resolvers)
            route.groups = [*route.groups, *zip(labels, resolvers, strict=True)]
            route.path, route.view, route.reaches_view = match.route, match.func, True
            about = getattr(match.func, "__dict__", {})
            route.view_class = about.get("view_class") or about.get("cls")
            route.handlers = about.get("actions") or {}
        return self._planner.plan(key, method, route)


class _Middleware:
    def __init__(self, gate: Gate, get_response: Any) -> None:
        self._gate = gate
        self._get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        self.process_view: Any = self._before_view
        if self._is_async:
            markcoroutinefunction(self)
        else:
            self.process_view = lambda request, *_: without_waiting(self._before_view(request))

    def __call__(self, request: Any) -> Any:
        serving = _serve(self._respond, request, self._is_async)
        return serving if self._is_async else without_waiting(serving)

    async def _respond(self, visit: _Visit, request: Any) -> Any:
        response = self._get_response(request)
        response = await response if self._is_async else response
        # No view was found, or other middleware answered first.
        return (visit.plan is NO_PLAN and await self._before_view(request)) or response

    async def _before_view(self, request: Any, *_: object) -> Any:
        visit = request.META["sluicegate"]
        plan = visit.plan = self._gate._plan(request)
        return await _admit(visit, plan.early + plan.late, request)


def _call(respond: _Respond, args: Any, kwargs: Any, is_async: bool) -> Coroutine[Any, Any, Any]:
    """Calls a limited view, under the request's ticket if it has one."""
    for request in args[:2]:
        if hasattr(request, "META"):
            break
    else:
        raise TypeError("a function with a limit must be a view, and be given its request")
    if visit := request.META.get("sluicegate"):
        visit.is_async = is_async
        return respond(visit, request, args, kwargs)
    return _serve(respond, request, is_async, args, kwargs)


async def _serve(respond: _Respond, request: Any, is_async: bool, *args: Any) -> Any:
    """Opens the request's ticket, adds its headers to the response, and sees to closing it."""
    visit = request.META["sluicegate"] = _Visit(False, None)
    visit.plan, visit.request, visit.is_async = NO_PLAN, request, is_async
    token, is_streaming = _current.set(visit), False
    try:
        response = await respond(visit, request, *args)
        visit.status, is_streaming = response.status_code, response.streaming
        # Ours need none of the checks of `headers[name] = value`, which are slow.
        headers = response.headers._store
        for field in visit.fields():
            headers[field[0].lower()] = field
    finally:
        _current.reset(token)
        request.META.pop("sluicegate", None)
        if visit.is_open and not is_streaming:
            await visit.close_async() if is_async else visit.close()
    if is_streaming and visit.is_open:
        body, length = response.streaming_content, response.get("Content-Length")
        closing = (
            _closing_async(visit, body) if response.is_async else ClosingBody(visit, body, length)
        )
        response.streaming_content = closing
    return response


async def _closing_async(visit: _Visit, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    try:
        async for chunk in body:
            yield chunk
    finally:
        await visit.close_async()


async def _admit(visit: _Visit, stages: list[Stage], request: Any) -> Any:
    """Returns the refusal, if there is one."""
    for stage in stages:
        gate, terms = stage.gate, stage.fixed
        if stage.is_async and not visit.is_async:
            terms = async_to_sync(stage.terms)(visit, request)
        elif not terms:
            terms = await stage.terms(visit, request)
        if visit.is_async:
            admitted = await visit.admit(request.META, terms)
        else:
            admitted = visit.admitted(visit.charge(request.META, terms))
        if not admitted:
            own = gate._on_limit and await result_of(gate._on_limit, request, visit.decision)
            return own or HttpResponse(visit.problem, "application/problem+json", 429)
    return None


def _method(request: Any) -> str:
    is_free = request.method == "OPTIONS" and is_preflight(request.headers.get)
    return PREFLIGHT if is_free else str(request.method)
