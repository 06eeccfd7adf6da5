"""Rate limits for Django and Django REST framework."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar, Token
from functools import partial
from http.cookies import SimpleCookie
from itertools import accumulate
from typing import Any, cast

from asgiref.sync import async_to_sync, iscoroutinefunction, markcoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_started
from django.http import HttpResponse
from django.http.response import ResponseHeaders
from django.urls import URLResolver
from django.views import View

from sluicegate._drive.awaiting import drive_async
from sluicegate._drive.blocking import drive
from sluicegate._gate import marks
from sluicegate._gate.admission import Admission
from sluicegate._gate.limit import PREFLIGHT, Limit, awaited, is_preflight, result_of
from sluicegate._gate.plan import NO_PLAN, Plan, Planner, Route
from sluicegate._gate.views import ViewGate
from sluicegate._gate.wsgi import ClosingBody
from sluicegate._native import Stage

__all__ = ["Gate"]


class _Admission(Admission):
    __slots__ = ("request",)
    request: Any


_PROBLEM_JSON = "application/problem+json"
_BLANK_REFUSAL = HttpResponse(b"", _PROBLEM_JSON, 429)
_StagesFor = Callable[[_Admission, Any, object], list[Stage]]

_current: ContextVar[_Admission | None] = ContextVar("sluicegate", default=None)


class _Project:
    """Stands for the whole Django project."""


class Gate(ViewGate[_Project]):
    """Limits for Django views. Those on anything wider need `middleware` in the settings."""

    _callables_run_late = True
    _dispatch_method = "dispatch"
    _current_admission = _current.get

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
        return _method(cast(_Admission, _current.get()).request)

    def _wrapper(self, limit: Limit, where: tuple[str, int], view: Callable[..., Any]) -> object:
        # With no URL resolved, as under `RequestFactory`, this stands for the route's view.
        view_and_limit = partial(view)
        marks.writable_marks_on(view_and_limit).enforces = limit
        stages_for = partial(self._stages, limit, where, view_and_limit)
        view_class, serve, serve_async = View, _serve, _serve_async

        async def limited_async(*args: Any, **kwargs: Any) -> Any:
            return await serve_async(stages_for, view, args, kwargs)

        def limited(*args: Any, **kwargs: Any) -> Any:
            # The `dispatch` of an async class is sync, and returns a coroutine.
            if args and isinstance(args[0], view_class) and args[0].view_is_async:
                return serve_async(stages_for, view, args, kwargs)
            return serve(stages_for, view, args, kwargs)

        return limited_async if iscoroutinefunction(view) else limited

    def _stages(
        self,
        limit: Limit,
        where: tuple[str, int],
        view: object,
        admission: _Admission,
        request: Any,
        instance: object,
    ) -> list[Stage]:
        """What a limit's wrapper has to charge. `instance` is the view's first argument."""
        stages = []
        if (plan := admission.plan) is NO_PLAN:
            plan = admission.plan = self._plan(request, view, where[0])
            stages = plan.stages
        if limit in plan.covered:
            return stages
        if limit.is_dynamic and where[0].endswith(".dispatch") and isinstance(instance, View):
            self._limit_handler(instance, limit, where, request)
            return stages
        plan.accounts.setdefault(self, marks.marks_on(self.project).accounts[0])
        return [*stages, *filter(None, [self._pending(admission, limit, where)])]

    def _limit_handler(
        self, instance: Any, limit: Limit, where: tuple[str, int], request: Any
    ) -> None:
        """Moves a class's late limit to just before its handler, past its authentication."""
        name = request.method.lower()
        if name in instance.http_method_names and (handler := getattr(instance, name, None)):
            setattr(instance, name, self._wrapper(limit, (where[0] + "()", where[1]), handler))

    def _plan(self, request: Any, view: object = None, name: str = "") -> Plan:
        match, method = request.resolver_match, request.method
        if method == "OPTIONS":
            method = _method(request)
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
        self.process_view = self._before_view_async if self._is_async else self._before_view
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: Any) -> Any:
        if self._is_async:
            return _serve_async(None, self._respond_async, (request,), {})
        return _serve(None, self._respond, (request,), {})

    def _respond(self, request: Any) -> Any:
        admission, response = request.META["sluicegate"], self._get_response(request)
        # With no plan, no view was found or other middleware answered first.
        return (admission.plan is NO_PLAN and self._before_view(request)) or response

    async def _respond_async(self, request: Any) -> Any:
        admission, response = request.META["sluicegate"], await self._get_response(request)
        return (admission.plan is NO_PLAN and await self._before_view_async(request)) or response

    def _before_view(self, request: Any, *_: object) -> Any:
        admission = request.META["sluicegate"]
        plan = admission.plan = self._gate._plan(request)
        return _admit(admission, plan.stages, request) if plan.stages else None

    async def _before_view_async(self, request: Any, *_: object) -> Any:
        admission = request.META["sluicegate"]
        plan = admission.plan = self._gate._plan(request)
        return await _admit_async(admission, plan.stages, request)


def _serve(stages_for: _StagesFor | None, view: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Calls the view under the request's admission, unless the stages refuse the request."""
    (request, admission, token), response = _enter(args), None
    try:
        if stages_for and (stages := stages_for(admission, request, args[0])):
            response = _admit(admission, stages, request)
        response = response or view(*args, **kwargs)
    finally:
        if token and _leave(admission, token, response):
            admission.close()
    return response


async def _serve_async(
    stages_for: _StagesFor | None, view: Any, args: tuple[Any, ...], kwargs: Any
) -> Any:
    (request, admission, token), response = _enter(args), None
    try:
        if stages_for and (stages := stages_for(admission, request, args[0])):
            response = await _admit_async(admission, stages, request)
        response = response or await view(*args, **kwargs)
    finally:
        if token and _leave(admission, token, response):
            await admission.close_async()
    return response


def _enter(args: tuple[Any, ...]) -> tuple[Any, _Admission, Token[_Admission | None] | None]:
    """The request among a view's arguments, and its admission. With a token, that is a new one."""
    for request in args[:2]:
        if (meta := getattr(request, "META", None)) is not None:
            if "sluicegate" in meta:
                return request, meta["sluicegate"], None
            admission = meta["sluicegate"] = _Admission(False, None)
            admission.plan, admission.request = NO_PLAN, request
            return request, admission, _current.set(admission)
    raise TypeError("a function with a limit must be a view, and be given its request")


def _leave(admission: _Admission, token: Token[_Admission | None], response: Any) -> bool:
    """Adds the fields to the response, if there is one. Returns whether to close the admission."""
    _current.reset(token)
    admission.plan = NO_PLAN
    admission.request.META.pop("sluicegate", None)
    if (headers := getattr(response, "headers", None)) is None:
        return admission.is_open
    if type(headers) is ResponseHeaders:
        headers.__class__ = _Headers
    # Ours need none of the checks of `headers[name] = value`, which are slow.
    if not admission.start_in(response.status_code, headers._store):
        return False
    if response.streaming:
        body, length = response.streaming_content, response.get("Content-Length")
        response.streaming_content = (
            _closing_async(admission, body)
            if response.is_async
            else ClosingBody(admission, body, length)
        )
    return not response.streaming


class _Headers(ResponseHeaders):
    """Django's own `items` makes three calls for each header, and costs more than a decision."""

    def items(self) -> Any:
        return self._store.values()

    def __reduce__(self) -> tuple[Any, ...]:
        return ResponseHeaders, (dict(self),)  # A cached response must not depend on us.


async def _closing_async(admission: _Admission, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    try:
        async for chunk in body:
            yield chunk
    finally:
        await admission.close_async()


def _admit(admission: _Admission, stages: list[Stage], request: Any) -> Any:
    """Returns the refusal, if there is one."""
    started = admission.admit(stages, request.META, request)
    if started is True or drive(started, _resolve):
        return None
    on_limit = admission.refused_by._on_limit
    own = on_limit and on_limit(request, admission.decision)
    return _refusal(admission, _resolve(own) if hasattr(own, "__await__") else own)


async def _admit_async(admission: _Admission, stages: list[Stage], request: Any) -> Any:
    if await drive_async(admission.admit(stages, request.META, request)):
        return None
    on_limit = admission.refused_by._on_limit
    own = on_limit and await result_of(on_limit, request, admission.decision)
    return _refusal(admission, own)


def _resolve(awaitable: Awaitable[object]) -> object:
    return async_to_sync(awaited)(awaitable)


def _refusal(admission: _Admission, own: Any) -> Any:
    """The app's own, or else a copy of a blank refusal, which is quicker than making one."""
    if own:
        admission.expect_status(own.status_code)
        return own
    response, headers = object.__new__(HttpResponse), object.__new__(_Headers)
    headers._store = {"content-type": ("Content-Type", _PROBLEM_JSON)}
    response.__dict__ = {
        **vars(_BLANK_REFUSAL),
        "headers": headers,
        "cookies": SimpleCookie(),
        "_container": [admission.problem],
        "_resource_closers": [],
        # Django would log a warning for each request of a flood. We log one now and then.
        "_has_been_logged": True,
    }
    return response


def _method(request: Any) -> str:
    is_free = request.method == "OPTIONS" and is_preflight(request.headers.get)
    return PREFLIGHT if is_free else str(request.method)
