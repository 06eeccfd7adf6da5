"""One `gate.limit(...)`: its checked options, and what they ask of a request."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from sluicegate import keys
from sluicegate._native import KeySource, Limiter, Rate, check_cost, check_on_error, read_max_wait

if TYPE_CHECKING:
    from datetime import timedelta

    from sluicegate._gate.base import BaseGate
    from sluicegate._native import _OnError

Target = TypeVar("Target")
OfRequest = Callable[[Any], Any]

PREFLIGHT = "CORS preflight"
"""Stands in for the method of such a request."""
MESSAGE = "WEBSOCKET-MESSAGE"
"""Stands in for the method of a message on an open socket."""


class Provided:
    """Stands for a value that the framework works out, as FastAPI does for `Depends(...)`."""

    def __init__(self, marker: object) -> None:
        self.marker = marker

    def __call__(self, request: Any) -> object:
        return request.scope["sluicegate.provided"][self]


class Limit:
    """Call it on a view, a class-based view, a blueprint, a router or an app."""

    is_as_declared = True

    def __init__(
        self,
        gate: BaseGate[Any],
        rate: str | OfRequest | None,
        key: OfRequest,
        cost: int | OfRequest = 1,
        name: str | None = None,
        algorithm: str | None = None,
        methods: Iterable[str] | None = None,
        skip: OfRequest | None = None,
        count_if: Callable[[int], object] | None = None,
        max_wait: float | timedelta = 0,
        shadow: bool = False,
        on_error: _OnError | None = None,
    ) -> None:
        rate, key, cost, skip = map(gate._as_callable, (rate, key, cost, skip))
        if count_if is not None:
            check_callable("count_if", count_if, "status_code")
            if is_async(count_if):
                raise TypeError("count_if must not be async: it takes only the status code")
        self.count_if = count_if
        self.max_wait = read_max_wait(max_wait)
        self.shadow = check_flag("shadow", shadow)
        if on_error is not None:
            check_on_error(on_error)
        self.on_error = on_error
        self.gate = gate
        self.name = check_name(name)
        self.key = key
        self.cost = cost
        self.skip = skip
        self.algorithm = algorithm
        self.methods = None if methods is None else _method_names(methods)
        self.rate: Rate | OfRequest | None
        if callable(rate) or rate is None:
            Rate("1/second", algorithm)  # A bad algorithm need not wait for a request.
            self.rate = rate
        else:
            self.rate = gate._check_lasting(Rate(rate, algorithm))
        if not callable(cost):
            check_cost(cost)

        for option, function in self._note_callables().items():
            check_callable(option, function, "request")

    def _note_callables(self) -> dict[str, object]:
        callables: dict[str, object] = {"rate": self.rate, "cost": self.cost}
        callables = {option: value for option, value in callables.items() if callable(value)}
        if not isinstance(self.key, KeySource):
            callables["key"] = self.key
        if self.skip is not None:
            callables["skip"] = self.skip
        self.is_dynamic = bool(callables)
        self.provided = [value for value in callables.values() if isinstance(value, Provided)]
        self.parse_rate = None
        """For the text that a rate function returns."""
        if "rate" in callables:
            check, algorithm = self.gate._check_lasting, self.algorithm
            self.parse_rate = lru_cache(1024)(lambda text: check(Rate(text, algorithm)))
        return callables

    def replacing(self, rate: str, key: KeySource | None, algorithm: str | None) -> Limit:
        other = copy.copy(self)
        other.key, other.algorithm = key or self.key, algorithm or self.algorithm
        other.rate = Rate(rate, other.algorithm)
        other.is_as_declared = False
        other._note_callables()
        return other

    def check_same_rate(self, other: Rate) -> None:
        if self.rate != other:
            raise ValueError(
                f'the limit {self.name!r} is declared with two rates, "{other}" and "{self.rate}"; '
                "give them one rate, or two names"
            )

    def displaces_the_default(self, method: str) -> bool:
        return self.covers(method) and not self.shadow

    def __call__(self, target: Target) -> Target:
        return self.gate._apply(self, target)

    def covers(self, method: str) -> bool:
        if method == PREFLIGHT:
            return self.methods is not None and "OPTIONS" in self.methods
        return method != MESSAGE if self.methods is None else method in self.methods


def is_preflight(header: Callable[[str], str | None]) -> bool:
    """Whether an OPTIONS request has the form that browsers give a preflight."""
    has_body = header("transfer-encoding") or header("content-length") not in (None, "", "0")
    return bool(header("access-control-request-method") and header("origin") and not has_body)


async def result_of(function: Callable[..., Any], *args: object) -> Any:
    result = function(*args)
    return await result if hasattr(result, "__await__") else result


async def awaited(awaitable: Awaitable[object]) -> object:
    """A coroutine function, for a framework's bridge from sync code."""
    return await awaitable


def is_async(function: object) -> bool:
    call = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def check_flag(option: str, flag: bool) -> bool:
    if flag not in (True, False):
        raise TypeError(f"{option} must be True or False, not {flag!r}")
    return bool(flag)


def check_name(name: str | None) -> str | None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if name == "":
        raise ValueError("name must not be empty")
    return name


def check_callable(option: str, function: object, *parameters: str) -> None:
    wanted = f"{option} must be a callable that takes ({', '.join(parameters)})"
    if not callable(function) or isinstance(function, Limiter):
        hint = "; sluicegate.keys has some" if option == "key" else ""
        raise TypeError(f"{wanted}, not {type(function).__name__}{hint}")
    if function is keys.header:
        raise TypeError('header needs a name, as in key=header("X-API-Key")')
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters)
    except ValueError:
        pass  # Some built-in callables publish no signature.
    except TypeError as error:
        raise TypeError(f"{wanted}: {error}") from None


def _method_names(methods: Iterable[str]) -> frozenset[str]:
    given = [methods] if isinstance(methods, str) else list(methods)
    if not all(isinstance(method, str) for method in given):
        raise TypeError(f'methods must be strings, such as ["POST"], not {methods!r}')
    names = {method.strip().upper() for method in given}
    if not names or not all(re.fullmatch("[A-Z][A-Z_-]*", name) for name in names):
        raise ValueError(f'methods must be HTTP methods, such as ["GET", "POST"], not {methods!r}')
    return frozenset(names | {"HEAD"} if "GET" in names else names)
