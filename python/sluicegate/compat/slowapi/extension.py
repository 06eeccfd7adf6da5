"""The limiter."""

from __future__ import annotations

import functools
import inspect
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from email.utils import formatdate
from typing import Any, TypeVar, cast

from starlette.config import Config
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response

from sluicegate._gate.limit import is_async
from sluicegate.compat._native import CheckResult, add_headers, enforce_slowapi_limits

from .._web.declared import Check, Declared, Stack, all_fixed, checks_of
from .._web.engine import MAX_BACKEND_CHECKS, Engine, HeaderSource, RuleAndKey
from ..limits import RateLimitItem
from ..limits.errors import ConfigurationError
from ..limits.storage._stores import call_on_thread, call_storage
from ._endpoints import (
    ADDED_RESPONSE,
    endpoints_before,
    replace_endpoint,
    response_parameter,
    routes_near_caller,
    signature_of,
    with_response,
)
from .errors import RateLimitExceeded
from .util import get_remote_address
from .wrappers import LimitGroup

__all__ = ["HEADERS", "MAX_BACKEND_CHECKS", "C", "Limiter", "_rate_limit_exceeded_handler"]

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
StrOrCallableStr = str | Callable[..., str]
CurrentLimit = tuple[RateLimitItem, list[Any]] | None

# Each refusal is a warning, which should be printed only if the app asks.
logging.getLogger("slowapi").addHandler(logging.NullHandler())


class C:
    """The settings, which come from the environment or from a `.env` file."""

    ENABLED = "RATELIMIT_ENABLED"
    KEY_PREFIX = "RATELIMIT_KEY_PREFIX"
    STRATEGY = "RATELIMIT_STRATEGY"
    STORAGE_URL = "RATELIMIT_STORAGE_URL"
    STORAGE_OPTIONS = "RATELIMIT_STORAGE_OPTIONS"
    SWALLOW_ERRORS = "RATELIMIT_SWALLOW_ERRORS"
    IN_MEMORY_FALLBACK = "RATELIMIT_IN_MEMORY_FALLBACK"
    IN_MEMORY_FALLBACK_ENABLED = "RATELIMIT_IN_MEMORY_FALLBACK_ENABLED"
    APPLICATION_LIMITS = "RATELIMIT_APPLICATION"
    DEFAULT_LIMITS = "RATELIMIT_DEFAULT"
    GLOBAL_LIMITS = "RATELIMIT_GLOBAL"
    HEADERS_ENABLED = "RATELIMIT_HEADERS_ENABLED"
    HEADER_LIMIT = "RATELIMIT_HEADER_LIMIT"
    HEADER_REMAINING = "RATELIMIT_HEADER_REMAINING"
    HEADER_RESET = "RATELIMIT_HEADER_RESET"
    HEADER_RETRY_AFTER = "RATELIMIT_HEADER_RETRY_AFTER"
    HEADER_RETRY_AFTER_VALUE = "RATELIMIT_HEADER_RETRY_AFTER_VALUE"


class HEADERS:
    RESET, REMAINING, LIMIT, RETRY_AFTER = range(1, 5)


@dataclass(slots=True)
class _Plan:
    """What the middleware knows of an endpoint."""

    version: int
    endpoint: object
    """The plan keeps the endpoint alive, so that its `id` is not reused."""
    label: str
    is_exempt: bool
    limits: list[Declared]
    early_limits: list[Declared] | None
    """The limits that no wrapper will enforce, or `None` if wrappers enforce them all."""
    early_checks: list[Check] | None


def _rate_limit_exceeded_handler(request: Request, exc: Any) -> Response:
    """The usual handler for `RateLimitExceeded`: a JSON body, and the headers if they are on."""
    response = JSONResponse({"error": f"Rate limit exceeded: {exc.detail}"}, status_code=429)
    # The app may have no limiter in its state, or another than the one that refused.
    limiter = getattr(exc, "_limiter", None) or request.app.state.limiter
    limiter._inject_headers(response, getattr(request.state, "view_rate_limit", None))
    return response


class Limiter(Engine):
    """Rate limits for Starlette and FastAPI. Default and application limits need the middleware."""

    _breach_level = logging.WARNING
    _is_asgi = True
    _format_date = staticmethod(formatdate)

    def __init__(
        self,
        key_func: Callable[..., str],
        default_limits: Sequence[StrOrCallableStr] = (),
        application_limits: Sequence[StrOrCallableStr] = (),
        headers_enabled: bool = False,
        strategy: str | None = None,
        storage_uri: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        auto_check: bool = True,
        swallow_errors: bool = False,
        in_memory_fallback: Sequence[StrOrCallableStr] = (),
        in_memory_fallback_enabled: bool = False,
        retry_after: str | None = None,
        key_prefix: str = "",
        enabled: bool = True,
        config_filename: str | None = None,
        key_style: str = "url",
    ) -> None:
        if key_style not in ("url", "endpoint"):
            raise ConfigurationError(f'key_style must be "url" or "endpoint", not {key_style!r}')
        self.app_config = Config(config_filename or (".env" if os.path.isfile(".env") else None))
        setting = self.get_app_config
        super().__init__(setting(C.ENABLED, bool(enabled)))
        self.logger = logging.getLogger("slowapi")
        self._key_func, self._key_style, self._auto_check = key_func, key_style, auto_check
        self._key_prefix = key_prefix or setting(C.KEY_PREFIX, "")
        self._swallow_errors = setting(C.SWALLOW_ERRORS, bool(swallow_errors))
        self._state_key = f"sluicegate.limiter.{id(self)}"
        self._plans: dict[int, _Plan] = {}

        def declared(given: Any, name: str, scope: str | None = None) -> list[Declared]:
            rates = given or setting(name) or ()
            rates = [rates] if isinstance(rates, str) or callable(rates) else rates
            return [LimitGroup(rate, key_func, scope) for rate in rates]

        self._application_limits = declared(application_limits, C.APPLICATION_LIMITS, "global")
        self._default_limits = declared(
            default_limits or setting(C.GLOBAL_LIMITS), C.DEFAULT_LIMITS
        )
        names = [
            setting(C.HEADER_LIMIT, "X-RateLimit-Limit"),
            setting(C.HEADER_REMAINING, "X-RateLimit-Remaining"),
            setting(C.HEADER_RESET, "X-RateLimit-Reset"),
            setting(C.HEADER_RETRY_AFTER, "Retry-After"),
        ]
        self._set_headers(
            headers_enabled or setting(C.HEADERS_ENABLED, False),
            names,
            retry_after or setting(C.HEADER_RETRY_AFTER_VALUE),
        )
        self._set_fallback(
            in_memory_fallback_enabled or setting(C.IN_MEMORY_FALLBACK_ENABLED, False),
            declared(in_memory_fallback, C.IN_MEMORY_FALLBACK),
        )
        self._open(
            "slowapi",
            storage_uri or setting(C.STORAGE_URL),
            {**json.loads(setting(C.STORAGE_OPTIONS) or "{}"), **(storage_options or {})},
            strategy or setting(C.STRATEGY) or "fixed-window",
        )

    def get_app_config(self, key: str, default_value: Any = None) -> Any:
        """A setting, cast to the type of its default."""
        cast_to = None if default_value is None else type(default_value)
        return self.app_config.get(key, cast_to, default_value)

    def limit(
        self,
        limit_value: StrOrCallableStr,
        key_func: Callable[..., str] | None = None,
        per_method: bool = False,
        methods: Iterable[str] | None = None,
        error_message: str | Callable[[], str] | None = None,
        exempt_when: Callable[..., bool] | None = None,
        cost: int | Callable[..., int] = 1,
        override_defaults: bool = True,
    ) -> Callable[[Endpoint], Endpoint]:
        """A decorator for an endpoint that has a `request` parameter."""
        options = per_method, methods, error_message, exempt_when, cost, override_defaults
        return self._decorator(LimitGroup(limit_value, key_func or self._key_func, None, *options))

    def shared_limit(
        self,
        limit_value: StrOrCallableStr,
        scope: StrOrCallableStr,
        key_func: Callable[..., str] | None = None,
        error_message: str | Callable[[], str] | None = None,
        exempt_when: Callable[..., bool] | None = None,
        cost: int | Callable[..., int] = 1,
        override_defaults: bool = True,
    ) -> Callable[[Endpoint], Endpoint]:
        """`limit`, with one budget for all endpoints that have the same `scope`."""
        options = False, None, error_message, exempt_when, cost, override_defaults
        return self._decorator(LimitGroup(limit_value, key_func or self._key_func, scope, *options))

    def exempt(self, obj: Endpoint) -> Endpoint:
        """Lifts every limit from an endpoint."""
        self._decorations.exempt(obj, True)
        return obj

    def _decorator(self, limit: Declared) -> Callable[[Endpoint], Endpoint]:
        def decorate(view: Endpoint) -> Endpoint:
            limited = self._decorations.add(view, limit)
            if limited is not view:
                self._wrap_routes_of(view)
            return cast(Endpoint, limited)

        return decorate

    def _wrap_routes_of(self, view: Callable[..., Any]) -> None:
        """Makes a limit above the route's decorator take effect."""
        routes, decorations = list(routes_near_caller()), self._decorations
        bare = inspect.unwrap(view)
        for nth, route in enumerate(routes):
            if inspect.unwrap(route.endpoint) is bare:
                earlier = (route.endpoint for route in routes[:nth])
                for stack in decorations.stacks_above(route.endpoint, earlier):
                    replace_endpoint(route, decorations.wrap(route.endpoint, stack))

    def _wrap(self, view: Callable[..., Any], stack: Stack) -> Callable[..., Any]:
        signature = signature_of(view)
        names = list(signature.parameters)
        name = next((name for name in names if name in ("request", "websocket")), None)
        if name is None:
            raise TypeError(f'No "request" or "websocket" argument on function "{view}"')
        position, label = names.index(name), _label(view)
        response_name = response_parameter(signature)
        adds_parameter = response_name is None and self._headers_enabled
        response_key = response_name or ADDED_RESPONSE

        def admit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> HeaderSource | None:
            request: Any = kwargs.get(name) if len(args) <= position else args[position]
            if type(request) is not Request and not isinstance(request, HTTPConnection):
                raise TypeError(
                    "parameter `request` must be an instance of starlette.requests.Request"
                )
            if not self._auto_check:
                return self._current_limit(request.scope)
            if stack.version != self._decorations.version:
                self._compile(stack, wrapper)
            if stack.is_exempt:
                return None
            return enforce_slowapi_limits(self, request, label, stack.checks, stack.limits)

        def write_headers(source: HeaderSource, result: object, injected: object) -> None:
            response = result if isinstance(result, Response) else injected
            if isinstance(response, Response):
                add_headers(self, response.raw_headers, source)
            elif response_name is not None:
                raise TypeError(
                    "parameter `response` must be an instance of starlette.responses.Response"
                )

        def limited(*args: Any, **kwargs: Any) -> Any:
            injected = (
                kwargs.pop(response_key, None) if adds_parameter else kwargs.get(response_key)
            )
            source = call_on_thread(admit, args, kwargs) if self.enabled else None
            result = view(*args, **kwargs)
            if source is not None and self._headers_enabled:
                call_on_thread(write_headers, source, result, injected)
            return result

        async def limited_async(*args: Any, **kwargs: Any) -> Any:
            injected = (
                kwargs.pop(response_key, None) if adds_parameter else kwargs.get(response_key)
            )
            storage = self._storage
            if not self.enabled:
                return await view(*args, **kwargs)
            if storage._may_block:
                source = await call_storage(storage, admit, args, kwargs)
            else:
                source = admit(args, kwargs)
            result = await view(*args, **kwargs)
            if source is not None and self._headers_enabled:
                if storage._may_block:
                    await call_storage(storage, write_headers, source, result, injected)
                else:
                    write_headers(source, result, injected)
            return result

        wrapper = functools.wraps(view)(limited_async if is_async(view) else limited)
        vars(wrapper)["__signature__"] = with_response(signature) if adds_parameter else signature
        return wrapper

    def _compile(self, stack: Stack, wrapper: object) -> None:
        stack.checks = self._fixed_checks(stack.limits)
        stack.is_exempt = bool(self._decorations.exemptions(wrapper))
        stack.version = self._decorations.version

    def _fixed_checks(self, limits: Sequence[Declared] | None) -> list[Check] | None:
        is_fixed = all_fixed(limits or (), self._application_limits, self._default_limits)
        return self._checks_with(limits, None) if is_fixed else None

    def _checks_with(self, limits: Sequence[Declared] | None, request: Any) -> list[Check]:
        """With `None`, returns only the application's checks, since a wrapper runs the rest."""
        checks = checks_of(self._application_limits, request)
        if limits is not None:
            own = checks_of(sorted(limits, key=lambda limit: limit.fixed is None), request)
            checks += own
            if not any(check.override_defaults for check in own):
                checks += checks_of(self._default_limits, request)
        return checks

    def _check_request_limit(
        self, request: HTTPConnection, endpoint_func: Any, in_middleware: bool = True
    ) -> HeaderSource | None:
        """Raises if the request is refused. The middleware skips limits that wrappers enforce."""
        if not self.enabled:
            return None
        plan = self._plans.get(id(endpoint_func))
        if plan is None or plan.version != self._decorations.version:
            plan = self._plan(endpoint_func, getattr(request.scope.get("app"), "routes", ()))
        if plan.is_exempt:
            return None
        if in_middleware:
            return enforce_slowapi_limits(
                self, request, plan.label, plan.early_checks, plan.early_limits
            )
        return enforce_slowapi_limits(self, request, plan.label, None, plan.limits)

    def _plan(self, endpoint: Any, routes: Sequence[Any]) -> _Plan:
        decorations = self._decorations
        above = decorations.stacks_above(endpoint, endpoints_before(routes, endpoint))
        wrapped, unwrapped = (
            [limit for stack in stacks for limit in stack.limits]
            for stacks in (decorations.enforced_by(endpoint), above)
        )
        early = unwrapped or (None if wrapped else [])
        if len(self._plans) >= 10_000:
            self._plans.clear()
        plan = self._plans[id(endpoint)] = _Plan(
            decorations.version,
            endpoint,
            _label(endpoint),
            bool(decorations.exemptions(endpoint)),
            wrapped + unwrapped,
            early,
            self._fixed_checks(early),
        )
        return plan

    @staticmethod
    def _shortest(results: Sequence[CheckResult]) -> CheckResult:
        return min(results, key=lambda result: result.limit.GRANULARITY.seconds)

    @staticmethod
    def _current_limit(scope: Mapping[str, Any]) -> RuleAndKey | None:
        current = scope.get("state", {}).get("view_rate_limit")
        return RuleAndKey(*current) if current else None

    def _refusal(self, check: Check) -> RateLimitExceeded:
        refusal = RateLimitExceeded(check)
        refusal._limiter = self
        return refusal

    def _inject_headers(self, response: Response, current_limit: CurrentLimit) -> Response:
        """For handlers of the user's own. `current_limit` is `request.state.view_rate_limit`."""
        add_headers(
            self, response.raw_headers, RuleAndKey(*current_limit) if current_limit else None
        )
        return response

    def _inject_asgi_headers(
        self, headers: MutableHeaders, current_limit: CurrentLimit
    ) -> MutableHeaders:
        add_headers(self, headers.raw, RuleAndKey(*current_limit) if current_limit else None)
        return headers

    def _address(self, request: HTTPConnection) -> str:
        return get_remote_address(request)


def _label(endpoint: Any) -> str:
    named = endpoint if hasattr(endpoint, "__name__") else type(endpoint)
    return f"{named.__module__}.{named.__name__}"
