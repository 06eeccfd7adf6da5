"""The extension."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload
from weakref import WeakKeyDictionary

import flask
from flask import Blueprint, Flask, Response
from werkzeug.http import http_date

from sluicegate._gate.limit import is_async

from .._web.declared import Check, Declared, Stack, check_plain, plain
from .._web.engine import Engine, RequestLimit
from ..limits.storage import Storage
from ._limits import ApplicationLimit, Limit, MetaLimit, Rate, RouteLimit, declare_all
from ._plans import FULLY, Group, Plan
from .commands import cli
from .constants import ConfigVars, ExemptionScope, HeaderNames
from .errors import RateLimitExceeded
from .util import _current_request, get_remote_address

Target = TypeVar("Target")
OnBreach = Callable[[RequestLimit], Response | None]


class _Visit:
    """One request's dealings with one limiter."""

    __slots__ = ("counted", "endpoint", "latest", "plan")

    def __init__(self, plan: Plan, endpoint: str) -> None:
        self.plan, self.endpoint = plan, endpoint
        self.counted: Sequence[RequestLimit] = ()
        self.latest: Sequence[RequestLimit] = ()

    def foremost(self) -> RequestLimit | None:
        """The limit that refused, or else the shortest, and the route's own before a shared one."""
        if len(self.latest) == 1:
            return self.latest[0]
        return min(
            self.latest,
            key=lambda it: (not it.breached, not it.breached and it.shared),
            default=None,
        )


class Limiter(Engine):
    """Rate limits for Flask. An argument that is left out is read from the app's config."""

    _breach_level = logging.INFO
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
        self._slot = f"sluicegate.limiter.{id(self)}"
        self._declared: dict[object, Declared] = {}
        self._has_warned = False
        if app is not None:
            self.init_app(app)

    def _setting(self, app: Flask, name: str, default: Any = None) -> Any:
        """`name` is one in `ConfigVars`."""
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
        self._open(app.name, setting("STORAGE_URI"), options, setting("STRATEGY") or "fixed-window")
        self._set_fallback(
            setting("IN_MEMORY_FALLBACK_ENABLED", False),
            declare_all(Limit, setting("IN_MEMORY_FALLBACK"), key),
        )
        self._decorations.version += 1
        self.initialized = True
        limiters = app.extensions.setdefault("limiter", set())
        if self not in limiters:
            limiters.add(self)
            app.extensions[self._slot] = plans = dict[Any, Plan]()
            app.before_request(lambda: self._before_request(plans))
            app.after_request(lambda response: self._after_request(response))
            app.cli.add_command(cli)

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
        """The limit that this request's headers are about."""
        visit: _Visit | None = _current_request().environ.get(self._slot)
        return visit.foremost() if visit else None

    @property
    def current_limits(self) -> list[RequestLimit]:
        """The limits that were checked together most lately in this request, shortest first."""
        visit = _current_request().environ.get(self._slot)
        return list(visit.latest) if visit else []

    def identify_request(self) -> str:
        """What stands for the endpoint in this request's keys."""
        identify = self._request_identifier if self.initialized else None
        return (identify() if identify else _current_request().endpoint) or ""

    def _group(self, blueprint: Blueprint) -> Group:
        self._decorations.version += 1
        return self._groups.setdefault(blueprint, Group())

    def _apply(self, limit: RouteLimit, target: Any) -> Any:
        if not isinstance(target, Blueprint):
            late = flask.has_request_context()
            return self._decorations.add(target, limit._declared, self._wrap, late)
        if limit._declared not in (limits := self._group(target).limits):
            limits.append(limit._declared)
        return target

    def _wrap(self, view: Callable[..., Any], stack: Stack) -> Callable[..., Any]:
        def limited(*args: Any, **kwargs: Any) -> Any:
            self._enforce_stack(stack)
            return view(*args, **kwargs)

        def limited_async(*args: Any, **kwargs: Any) -> Any:
            self._enforce_stack(stack)
            return flask.current_app.ensure_sync(view)(*args, **kwargs)

        return functools.wraps(view)(limited_async if is_async(view) else limited)

    def _before_request(self, plans: dict[Any, Plan]) -> None:
        if self.enabled:
            request = _current_request()
            visit = request.environ.get(self._slot) or self._start_visit(request, plans)
            checks = visit.plan.early
            if checks is None or checks or visit.plan.meta:
                self._enforce(visit, request, checks, visit.plan.early_checks)

    def _start_visit(self, request: flask.Request, plans: dict[Any, Plan]) -> _Visit:
        rule = request.url_rule
        key = (rule.endpoint, request.method) if rule else (None, "")
        plan = plans.get(key)
        if plan is None or plan.version != self._decorations.version:
            plan = plans[key] = Plan(self, flask.current_app, *key)
        endpoint = self.identify_request() if self._request_identifier else key[0] or ""
        visit = request.environ[self._slot] = _Visit(plan, endpoint)
        return visit

    def _enforce_block(self, limit: Declared) -> None:
        self._enforce_stack(Stack(limit))

    def _enforce_stack(self, stack: Stack) -> None:
        if not self.enabled:
            return
        request = _current_request()
        visit = request.environ.get(self._slot)
        if visit is None:
            plans = flask.current_app.extensions.get(self._slot)
            if plans is None and not self.initialized:
                self._warn_unattached()
                return
            visit = self._start_visit(request, {} if plans is None else plans)
        checks = visit.plan.in_wrapper.get(stack)
        if checks is None and stack not in visit.plan.stacks:
            visit.plan.note_helper(stack.limits)
        self._enforce(visit, request, checks, visit.plan.checks_with, stack.limits)

    def _warn_unattached(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("sluicegate").error(
                "limits are NOT enforced: this Limiter has no app; call limiter.init_app(app)"
            )

    def _enforce(
        self,
        visit: _Visit,
        request: flask.Request,
        checks: list[Check] | None,
        find_checks: Callable[..., list[Check]],
        *limits: Sequence[Declared],
    ) -> None:
        """Raises if the request is refused. Checks that no plan could fix are found now."""
        endpoint = visit.endpoint
        if not endpoint or (endpoint.endswith("static") and endpoint.split(".")[-1] == "static"):
            return
        try:
            for lets_off in self._request_filters:
                if plain(lets_off()):
                    return
            if checks is None:
                checks = find_checks(*limits)
            self._check_meta(visit, request, checks)
            counted = self._count(
                checks, request, request.method, endpoint, visit.counted, self._fail_on_first_breach
            )
        except RateLimitExceeded:
            raise
        except Exception:
            if self._swallow("check the rate limits"):
                return
            raise
        if counted:
            visit.latest = counted
            visit.counted = [*visit.counted, *counted] if visit.counted else counted
            for limit in counted:
                if limit.breached:
                    self._refuse(visit, request, [it for it in counted if it.breached])

    def _check_meta(self, visit: _Visit, request: flask.Request, checks: Iterable[Check]) -> None:
        meta = visit.plan.meta_checks(checks)
        tested = meta and self._count(
            meta, request, request.method, visit.endpoint, (), spend=False, is_meta=True
        )
        if tested and (last := tested[-1]).breached:
            visit.latest = [last]
            raise RateLimitExceeded(last.check, self._response(self._on_meta_breach, [last]))

    def _refuse(self, visit: _Visit, request: flask.Request, breached: list[RequestLimit]) -> None:
        response = self._response(self._on_breach, breached)
        try:
            meta = visit.plan.meta_checks(limit.check for limit in breached)
            self._count(meta, request, request.method, visit.endpoint, (), False, is_meta=True)
        except Exception:
            if not self._swallow("count a refusal"):
                raise
        raise RateLimitExceeded(breached[0].check, response)

    def _response(self, general: OnBreach | None, breached: list[RequestLimit]) -> Response | None:
        """Tells the callbacks. The last response that one of them gives is the one to send."""
        response = None
        for limit in breached:
            for callback in filter(None, dict.fromkeys([general, limit.check.on_breach])):
                try:
                    result = plain(callback(limit))
                except Exception as error:
                    if not self._swallow_errors:
                        raise
                    self.logger.exception("on_breach callback failed with error %s", error)
                else:
                    response = result if isinstance(result, Response) else response
        return response

    def _after_request(self, response: Response) -> Response:
        visit: _Visit | None = _current_request().environ.get(self._slot)
        if visit is None or not visit.latest:
            return response
        for counted in visit.counted:
            if counted.check.deduct_when is not None:
                self._deduct(counted, counted.check.deduct_when, response)
        if self._headers_enabled and self.enabled and (limit := visit.foremost()):
            self._add_headers(limit, response)
        return response

    def _deduct(self, limit: RequestLimit, when: Callable[..., object], response: Response) -> None:
        try:
            if plain(when(response)):
                self._charge(limit)
        except Exception:
            if not self._swallow("deduct from a rate limit"):
                raise

    def _add_headers(self, limit: RequestLimit, response: Response) -> None:
        limit_name, remaining_name, reset_name, retry_name = self._header_names
        headers, own_retry, wanted = response.headers, None, retry_name.lower()
        for name, value in headers:
            if name.lower() == wanted:
                own_retry = value
        values = self._header_values(limit.limit, limit.request_args, limit.breached, own_retry)
        if values is not None:
            if own_retry is not None:
                del headers[retry_name]
            # The names were checked once and the values are ours, so they need no check each time.
            headers._list += (
                (limit_name, str(values[0])),
                (remaining_name, str(values[1])),
                (reset_name, str(values[2])),
                (retry_name, values[3]),
            )

    def _reset_at(self, reset: float) -> float:
        return int(reset + 1)

    def _address(self, request: flask.Request) -> str:
        return get_remote_address()
