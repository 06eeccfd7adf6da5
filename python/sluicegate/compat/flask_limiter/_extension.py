"""The extension."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, overload
from weakref import WeakKeyDictionary

import flask
from flask import Blueprint, Flask, Response
from werkzeug.http import http_date

from sluicegate._gate.limit import is_async
from sluicegate.compat._native import (
    CheckResult,
    RequestState,
    after_flask_request,
    before_flask_request,
    enforce_flask_stack,
    plain,
    run_meta_checks,
)

from .._web.declared import Check, Declared, Stack, check_plain
from .._web.engine import Engine
from ..limits.storage import Storage
from ._limits import ApplicationLimit, Limit, MetaLimit, Rate, RouteLimit, declare_all
from ._plans import FULLY, Group, Plan, unless_static
from ._request_limit import RequestLimit
from .commands import cli
from .constants import ConfigVars, ExemptionScope, HeaderNames
from .errors import RateLimitExceeded
from .util import _current_request, get_remote_address

Target = TypeVar("Target")
OnBreach = Callable[[RequestLimit], Response | None]


class Limiter(Engine):
    """Rate limits for Flask. An argument that is left out is read from the app's config."""

    _breach_level = logging.INFO
    _is_asgi = False
    _format_date = staticmethod(http_date)

    def __init__(
        self,
        key_func: Callable[[], str],
        *,
        app: Flask | None = None,
        default_limits: Sequence[Rate | Limit] | None = None,
        default_limits_per_method: bool | None = None,
        default_limits_exempt_when: Callable[[], bool] | None = None,
        default_limits_deduct_when: Callable[[Response], bool] | None = None,
        default_limits_cost: int | Callable[[], int] | None = None,
        application_limits: Sequence[Rate | ApplicationLimit] | None = None,
        application_limits_per_method: bool | None = None,
        application_limits_exempt_when: Callable[[], bool] | None = None,
        application_limits_deduct_when: Callable[[Response], bool] | None = None,
        application_limits_cost: int | Callable[[], int] | None = None,
        headers_enabled: bool | None = None,
        header_name_mapping: Mapping[HeaderNames, str] | None = None,
        strategy: str | None = None,
        storage_uri: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        swallow_errors: bool | None = None,
        fail_on_first_breach: bool | None = None,
        on_breach: OnBreach | None = None,
        meta_limits: Sequence[Rate | MetaLimit] | None = None,
        on_meta_breach: OnBreach | None = None,
        in_memory_fallback: Sequence[Rate] | None = None,
        in_memory_fallback_enabled: bool | None = None,
        retry_after: str | None = None,
        key_prefix: str = "",
        request_identifier: Callable[[], str] | None = None,
        enabled: bool = True,
    ) -> None:
        super().__init__(enabled)
        given = {name.upper(): value for name, value in locals().items()}
        given["HEADER_RETRY_AFTER_VALUE"] = retry_after
        for header, name in (header_name_mapping or {}).items():
            given[f"HEADER_{HeaderNames(header).name}"] = name
        self._given = {name: value for name, value in given.items() if hasattr(ConfigVars, name)}
        self._key_func: Any = key_func
        self.app = app
        self.initialized = False
        self.logger = logging.getLogger("flask-limiter")
        self._groups: WeakKeyDictionary[Blueprint, Group] = WeakKeyDictionary()
        self._state_key = f"_sluicegate_limiter_{id(self)}"
        self._declared: dict[object, Declared] = {}
        self._request_identifier: Callable[[], str] | None = None
        self._has_warned = self._has_meta = self._has_deductions = False
        if app is not None:
            self.init_app(app)

    def _setting(self, app: Flask, name: str, default: Any = None) -> Any:
        """`name` is an attribute of `ConfigVars`. An argument wins over the app's config."""
        given = self._given.get(name)
        if given is None or given in ("", [], ()):
            return app.config.get(getattr(ConfigVars, name), default)
        return given

    def init_app(self, app: Flask) -> None:
        self.enabled = app.config.setdefault(ConfigVars.ENABLED, self.enabled)
        if not self.enabled:
            return
        setting = functools.partial(self._setting, app)
        self._key_func = key = setting("KEY_FUNC")
        check_plain("key_func", key)

        def declared(kind: type[Limit], name: str) -> list[Declared]:
            options = ("per_method", "exempt_when", "deduct_when", "cost")
            given = {option: setting(f"{name}_{option.upper()}") for option in options}
            return declare_all(kind, setting(name), self._default_key(), **given)

        self._default_limits = declared(Limit, "DEFAULT_LIMITS")
        self._application_limits = declared(ApplicationLimit, "APPLICATION_LIMITS")
        self._meta_limits = declare_all(MetaLimit, setting("META_LIMITS"), key)
        self._has_meta |= bool(self._meta_limits)
        for limit in (*self._default_limits, *self._application_limits):
            self._note_features(limit)
        self._key_prefix = setting("KEY_PREFIX", "")
        self._request_identifier = setting("REQUEST_IDENTIFIER")
        self._swallow_errors = setting("SWALLOW_ERRORS", False)
        self._fail_on_first_breach = setting("FAIL_ON_FIRST_BREACH", True)
        self._on_breach, self._on_meta_breach = setting("ON_BREACH"), setting("ON_META_BREACH")
        self._set_headers(
            setting("HEADERS_ENABLED", False),
            [setting(f"HEADER_{header.name}", header.value) for header in HeaderNames],
            setting("HEADER_RETRY_AFTER_VALUE"),
        )
        options = {**(self._given["STORAGE_OPTIONS"] or {})}
        options = {**(app.config.get(ConfigVars.STORAGE_OPTIONS) or {}), **options}
        self._set_fallback(
            setting("IN_MEMORY_FALLBACK_ENABLED", False),
            declare_all(Limit, setting("IN_MEMORY_FALLBACK"), key),
        )
        self._open(app.name, setting("STORAGE_URI"), options, setting("STRATEGY") or "fixed-window")
        self._decorations.version += 1
        self.initialized = True
        limiters = app.extensions.setdefault("limiter", set())
        if self not in limiters:
            limiters.add(self)
            self._hook_into(app)
            app.cli.add_command(cli)

    def _note_features(self, limit: Declared) -> None:
        """Records which features are in use, so that requests can skip the others."""
        self._has_meta |= bool(limit.options.meta_limits)
        self._has_deductions |= limit.options.deduct_when is not None

    def _default_key(self) -> Callable[[], str]:
        return self._key_func or (lambda: self._key_func())

    def limit(
        self,
        limit_value: Rate,
        *,
        key_func: Callable[[], str] | None = None,
        per_method: bool = False,
        methods: Sequence[str] | None = None,
        error_message: str | Callable[[], str] | None = None,
        exempt_when: Callable[[], bool] | None = None,
        override_defaults: bool = True,
        deduct_when: Callable[[Response], bool] | None = None,
        on_breach: OnBreach | None = None,
        cost: int | Callable[[], int] = 1,
        scope: str | Callable[[str], str] | None = None,
        meta_limits: Iterable[Rate | MetaLimit] | None = None,
    ) -> RouteLimit:
        """A limit for a function, a blueprint or a `with` block. Each endpoint has a budget."""
        return RouteLimit(
            limit_value,
            key_func,
            scope,
            cost,
            methods=methods,
            per_method=per_method,
            error_message=error_message,
            meta_limits=meta_limits,
            exempt_when=exempt_when,
            deduct_when=deduct_when,
            on_breach=on_breach,
            override_defaults=override_defaults,
            limiter=self,
        )

    def shared_limit(
        self, limit_value: Rate, scope: str | Callable[[str], str], **options: Any
    ) -> RouteLimit:
        """`limit`, with one budget for all that have the same `scope`."""
        return dataclasses.replace(self.limit(limit_value, scope=scope, **options), shared=True)

    @overload
    def exempt(self, *, flags: ExemptionScope = FULLY) -> Callable[[Target], Target]: ...
    @overload
    def exempt(self, obj: Target, *, flags: ExemptionScope = FULLY) -> Target: ...
    def exempt(self, obj: Any = None, *, flags: ExemptionScope = FULLY) -> Any:
        """Lifts the kinds of limit in `flags` from a view or a blueprint."""
        if obj is None:
            return functools.partial(self.exempt, flags=flags)
        if isinstance(obj, Blueprint):
            self._group(obj).exemption = flags
        else:
            self._decorations.exempt(obj, flags)
        return obj

    def request_filter(self, fn: Callable[[], bool]) -> Callable[[], bool]:
        """Adds a function whose true result lifts every limit from the request."""
        check_plain("a request filter", fn)
        self._request_filters.append(fn)
        return fn

    @property
    def storage(self) -> Storage:
        return self._storage

    def reset(self) -> None:
        if self.initialized:
            super().reset()

    @property
    def current_limit(self) -> RequestLimit | None:
        """The limit that this request's headers describe."""
        state: RequestState | None = _current_request().__dict__.get(self._state_key)
        return RequestLimit(self, self._reported(state.latest)) if state and state.latest else None

    @property
    def current_limits(self) -> list[RequestLimit]:
        """The last group of limits that was checked in this request, shortest first."""
        state = _current_request().__dict__.get(self._state_key)
        return [RequestLimit(self, result) for result in state.latest or ()] if state else []

    def identify_request(self) -> str:
        """Returns the name that this request's keys use for its endpoint."""
        identify = self._request_identifier
        return (identify() if identify else _current_request().endpoint) or ""

    def _group(self, blueprint: Blueprint) -> Group:
        self._decorations.version += 1
        return self._groups.setdefault(blueprint, Group())

    def _apply(self, limit: RouteLimit, target: Any) -> Any:
        if not isinstance(target, Blueprint):
            return self._decorations.add(target, limit._declared, flask.has_request_context())
        if limit._declared not in (limits := self._group(target).limits):
            limits.append(limit._declared)
        return target

    def _wrap(self, view: Callable[..., Any], stack: Stack) -> Callable[..., Any]:
        def awaited(*args: Any, **kwargs: Any) -> Any:
            return flask.current_app.ensure_sync(view)(*args, **kwargs)

        call = awaited if is_async(view) else view

        @functools.wraps(view)
        def limited(*args: Any, **kwargs: Any) -> Any:
            if self.enabled:
                enforce_flask_stack(self, stack, _current_request())
            return call(*args, **kwargs)

        return limited

    def _hook_into(self, app: Flask) -> None:
        plans = app.extensions[self._state_key] = dict[Any, Plan]()
        decorations = self._decorations

        @app.before_request
        def check_limits() -> None:
            before_flask_request(self, plans, decorations.version, _current_request())

        # As the app's first hook, ours would run last. A wrapper runs there too, and is faster.
        inner = None if app.after_request_funcs.get(None) else app.process_response

        def finish_limits(*args: Any) -> Response:
            response: Response = inner(*args) if inner else args[0]
            after_flask_request(self, _current_request(), response)
            return response

        if inner:
            vars(app)["process_response"] = finish_limits
        else:
            app.after_request(finish_limits)

    def _plan(self, request: flask.Request) -> Plan:
        rule, app = request.url_rule, flask.current_app
        plan = Plan(self, app, rule.endpoint if rule else None, request.method)
        app.extensions.get(self._state_key, {})[rule and (rule.endpoint, request.method)] = plan
        return plan

    def _warn_unattached(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("sluicegate").error(
                "limits are NOT enforced: this Limiter has no app; call limiter.init_app(app)"
            )

    def _custom_endpoint(self) -> str:
        return unless_static(self.identify_request())

    def _swallow_check_error(self, error: Exception) -> bool:
        return not isinstance(error, RateLimitExceeded) and super()._swallow_check_error(error)

    @staticmethod
    def _reported(results: Sequence[CheckResult]) -> CheckResult:
        """Picks the result that the headers describe. `results` go from the shortest rule up.

        It is the longest rule that refused. If none did, it is the route's own shortest rule, or
        the shortest shared rule if the route has none.
        """
        breached = [result for result in results if result.breached]
        return breached[-1] if breached else min(results, key=lambda result: result.check.shared)

    def _check_meta(
        self, state: RequestState, request: flask.Request, endpoint: str, checks: Iterable[Check]
    ) -> None:
        """Raises if the client has used up a meta limit."""
        if not state.plan.checks_meta_limits:
            return
        meta = state.plan.meta_checks(checks)
        tested = run_meta_checks(self, meta, request, endpoint, spend=False)
        if tested and (last := tested[-1]).breached:
            state.latest = [last]
            raise RateLimitExceeded(last.check, self._response(self._on_meta_breach, [last]))

    def _refuse(
        self, plan: Plan, request: flask.Request, endpoint: str, results: list[CheckResult]
    ) -> NoReturn:
        breached = [result for result in results if result.breached]
        response = self._response(self._on_breach, breached)
        try:
            meta = plan.meta_checks(result.check for result in breached)
            run_meta_checks(self, meta, request, endpoint, spend=True)
        except Exception as error:
            if not self._swallow(error, "count a refusal"):
                raise
        raise RateLimitExceeded(breached[0].check, response)

    def _response(self, general: OnBreach | None, breached: list[CheckResult]) -> Response | None:
        """Calls the breach callbacks, and returns the last response that one of them gave."""
        response = None
        for limit in breached:
            for callback in filter(None, dict.fromkeys([general, limit.check.on_breach])):
                try:
                    result = plain(callback(RequestLimit(self, limit)))
                except Exception as error:
                    if not self._swallow_errors:
                        raise
                    self.logger.exception("on_breach callback failed with error %s", error)
                else:
                    response = result if isinstance(result, Response) else response
        return response

    def _deduct(self, state: RequestState, response: Response) -> None:
        for result in state.counted or ():
            try:
                if (when := result.check.deduct_when) and plain(when(response)):
                    self._charge(result)
            except Exception as error:
                if not self._swallow(error, "deduct from a rate limit"):
                    raise

    def _address(self, request: flask.Request) -> str:
        return get_remote_address()
