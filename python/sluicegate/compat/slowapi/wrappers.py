"""Limits, from options whose callables may or may not take the request."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .._web.declared import Check as Limit
from .._web.declared import Declared, check_plain

__all__ = ["Limit", "LimitGroup"]


class LimitGroup(Declared):
    def __init__(
        self,
        limit_provider: str | Callable[..., str],
        key_function: Callable[..., str],
        scope: str | Callable[..., str] | None = None,
        per_method: bool = False,
        methods: Iterable[str] | None = None,
        error_message: str | Callable[[], str] | None = None,
        exempt_when: Callable[..., bool] | None = None,
        cost: int | Callable[..., int] = 1,
        override_defaults: bool = False,
    ) -> None:
        key_of = _of_request("key_func", key_function)
        super().__init__(
            _rate(limit_provider, key_of) if callable(limit_provider) else limit_provider,
            key_func=key_of,
            scope=_scope(scope) if callable(scope) else scope,
            shared=True,
            per_method=per_method,
            methods=methods,
            error_message=error_message,
            exempt_when=exempt_when and _of_request("exempt_when", exempt_when),
            cost=_of_request("cost", cost) if callable(cost) else cost,
            override_defaults=override_defaults,
        )

    def __iter__(self) -> Iterator[Limit]:
        return iter(self.checks(None))


def _parameters(option: str, function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    check_plain(option, function)
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Some built-ins have no signature.
        return {}


def _of_request(option: str, function: Callable[..., Any]) -> Callable[[Any], Any]:
    parameters = _parameters(option, function)
    # A key function whose parameters all have defaults is called without the request.
    needed = option != "key_func" or any(
        it.default is it.empty and it.kind <= it.POSITIONAL_OR_KEYWORD for it in parameters.values()
    )
    return function if "request" in parameters or (parameters and needed) else lambda _: function()


def _rate(provider: Callable[..., str], key_of: Callable[[Any], Any]) -> Callable[[Any], str]:
    parameters = _parameters("the rate", provider)
    if "key" in parameters:
        return lambda request: provider(key_of(request))
    return provider if "request" in parameters else lambda _: provider()


def _scope(scope: Callable[..., str]) -> Callable[[Any, str], str]:
    parameters = _parameters("scope", scope)
    if "request" in parameters:
        return lambda request, _: scope(request)
    return lambda _, endpoint: scope(endpoint) if parameters else scope()
