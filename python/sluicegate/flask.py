"""Rate limits for Flask."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from itertools import takewhile
from typing import Any, cast

import flask
from flask import Blueprint, Flask, Request
from werkzeug.exceptions import TooManyRequests

from sluicegate._drive.awaiting import drive_async
from sluicegate._drive.blocking import drive
from sluicegate._gate import marks
from sluicegate._gate.admission import Admission
from sluicegate._gate.limit import PREFLIGHT, awaited, is_preflight
from sluicegate._gate.plan import NO_PLAN, Planner, Route
from sluicegate._gate.views import RaisingGate, is_called_from
from sluicegate._gate.wsgi import closing
from sluicegate._native import Stage

__all__ = ["Gate"]

_current_request: Callable[[], Request] = cast(Any, flask.request)._get_current_object


class Gate(RaisingGate[Flask]):
    """Limits for a Flask app's views and blueprints, and for the app as a whole."""

    _callables_run_late = True
    _dispatch_method = "dispatch_request"

    def _hook_into(self, app: Flask) -> None:
        if not isinstance(app, Flask):
            raise TypeError(f"this Gate needs a Flask app, not {type(app).__name__}")
        _wrap_methods(app)

    def _app_name(self, app: Flask) -> str:
        return app.name

    def _is_group(self, target: object) -> bool:
        return isinstance(target, (Flask, Blueprint))

    def _watch_group(self, group: Flask | Blueprint, limited: bool) -> None:
        if limited and isinstance(group, Flask):
            self.init_app(group)
        elif limited and isinstance(group, Blueprint) and not self._was_attached:
            # Not `record`, which refuses a blueprint that is already registered.
            group.deferred_functions.append(self._check_on_each_request)

    def _check_on_each_request(self, state: Any) -> None:
        if not self._was_attached:
            name = f"{state.name_prefix}.{state.name}".lstrip(".")
            state.app.before_request_funcs.setdefault(name, []).append(self._check_attached)

    def _current_admission(self) -> Admission | None:
        try:
            return _current_request().environ.get("sluicegate")
        except RuntimeError:
            return None

    def _current_method(self) -> str:
        return _method(_current_request())

    def _is_serving(self) -> bool:
        # A `test_request_context` has a request too, but no dispatch that a gate could join.
        return flask.has_request_context() and is_called_from("flask.app")

    async def _enforce(self, admission: Admission, stage: Stage) -> None:
        request = _current_request()
        if not await drive_async(admission.admit([stage], request.environ, request)):
            _abort(admission)

    def _enforce_sync(self, admission: Admission, stage: Stage) -> None:
        _enforce_all(admission, [stage], _current_request())

    def _refusal(self, admission: Admission) -> Any:
        app, request = flask.current_app, _current_request()
        if self._on_limit is not None:
            response = app.ensure_sync(self._on_limit)(request, admission.decision)
            if response is not None:
                return response
        handlers = app.error_handler_spec
        if any(handlers.get(name, {}).get(429) for name in (None, *request.blueprints)):
            return app.handle_http_exception(
                TooManyRequests(admission.detail, None, admission.retry_after)
            )
        refusal = _Refusal if app.response_class is flask.Response else app.response_class
        return refusal(admission.problem, 429, content_type="application/problem+json")


class _Refusal(flask.Response):
    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        """Werkzeug's general way takes a quarter of a request, and a flood is all refusals."""
        is_plain = self.status_code == 429 and self.is_sequence and not self._on_close
        if not is_plain or environ["REQUEST_METHOD"] == "HEAD":
            return super().__call__(environ, start_response)
        start_response(self.status, self.headers.to_wsgi_list())
        return [*self.iter_encoded()]


def _enforce_all(admission: Admission, stages: list[Stage], request: Request) -> None:
    started = admission.admit(stages, request.environ, request)
    if started is not True and not drive(started, _resolve):
        _abort(admission)


def _resolve(awaitable: Awaitable[object]) -> object:
    return flask.current_app.ensure_sync(awaited)(awaitable)


def _abort(admission: Admission) -> None:
    """The refusal is raised, so that no decorator on the way out takes it for the view's result."""
    response = flask.make_response(admission.refused_by._refusal(admission))
    admission.expect_status(response.status_code)
    flask.abort(response)


def _wrap_methods(app: Flask) -> None:
    """Wraps the app's methods, since its own hooks cost more than a whole decision."""
    wsgi_app = app.wsgi_app
    preprocess_request: Callable[..., Any] = app.preprocess_request
    dispatch_is_wrapped = False
    planner = Planner()
    known_plan = planner.plans.get

    def with_headers(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        admission = environ["sluicegate"] = Admission(False, start_response)
        admission.plan = NO_PLAN
        try:
            body = wsgi_app(environ, admission.start_response)
        except BaseException:
            admission.close()
            raise
        return closing(admission, body) if admission.is_open else body

    def before_hooks(*args: Any) -> Any:
        request = _current_request()
        environ, method = request.environ, request.method
        if method == "OPTIONS":
            method = _method(request)
        plan = known_plan((id(request.url_rule), method))
        if plan is None:
            plan = planner.plan(id(request.url_rule), method, _route(app, request))
        admission = environ.get("sluicegate") or environ.setdefault(
            "sluicegate", Admission(False, None)
        )
        admission.plan = plan
        if plan.late and not dispatch_is_wrapped:
            wrap_dispatch()
        if plan.early:
            started = admission.admit(plan.early, environ, None)
            if started is not True and not drive(started):
                return admission.refused_by._refusal(admission)
        return preprocess_request(*args)

    def wrap_dispatch() -> None:
        """Only apps with a late limit outside any wrapper pay for this."""
        nonlocal dispatch_is_wrapped
        dispatch_request: Callable[..., Any] = app.dispatch_request

        def before_view(*args: Any) -> Any:
            request = _current_request()
            if admission := request.environ.get("sluicegate"):
                _enforce_all(admission, admission.plan.late, request)
            return dispatch_request(*args)

        vars(app)["dispatch_request"] = before_view
        dispatch_is_wrapped = True

    vars(app).update(wsgi_app=with_headers, preprocess_request=before_hooks)


def _method(request: Request) -> str:
    is_free = request.method == "OPTIONS" and is_preflight(request.headers.get)
    return PREFLIGHT if is_free else request.method


def _route(app: Flask, request: Request) -> Route:
    groups: list[tuple[str, object]] = [("", app)]
    for name in reversed(request.blueprints):
        if blueprint := app.blueprints.get(name):
            first_name = next(name for name, other in app.blueprints.items() if other is blueprint)
            groups.append((first_name, blueprint))
    rule = request.url_rule
    if rule is None:
        return Route(groups)
    view = app.view_functions.get(rule.endpoint)
    earlier = takewhile(lambda endpoint: endpoint != rule.endpoint, app.view_functions)
    return Route(
        groups,
        path=(rule.host or rule.subdomain or "") + rule.rule,
        methods=rule.methods or (),
        view=view,
        view_class=next(
            filter(None, (getattr(layer, "view_class", None) for layer in marks.layers(view))), None
        ),
        earlier_views=(app.view_functions[endpoint] for endpoint in earlier),
        reaches_view=request.method != "OPTIONS"
        or not getattr(rule, "provide_automatic_options", False),
    )
