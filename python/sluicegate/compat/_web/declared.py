"""Limits as the user declared them, and finding them again on a view."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import count, takewhile
from typing import Any

from sluicegate._gate.limit import is_async
from sluicegate._gate.marks import Marker, layers
from sluicegate.compat._native import CheckOptions, plain, whole_cost

from ..limits import RateLimitItem, parse_many

OfRequest = Callable[[Any], Any]

_MAX_MARKS = 32  # An app may decorate the same function again in each request.
_NO_RULE: Any = None
_limiter_numbers = count()
_parse = lru_cache(maxsize=1024)(parse_many)


@dataclass
class Check:
    """One rule of a limit, with the limit's options. Its callables take the request."""

    limit: RateLimitItem
    key_func: OfRequest
    scope: Any = None
    per_method: bool = False
    methods: Sequence[str] | None = None
    error_message: str | Callable[[], str] | None = None
    exempt_when: OfRequest | None = None
    cost: Any = 1
    override_defaults: bool = False
    shared: bool = False
    """If true, the scope replaces the endpoint in the key. Otherwise it follows the endpoint."""
    deduct_when: Callable[[Any], object] | None = None
    on_breach: Callable[[Any], object] | None = None
    meta_limits: Sequence[Declared] = ()

    @cached_property
    def _options(self) -> CheckOptions:
        """The native form of the fields. It is made again after one of them changes."""
        return CheckOptions(self)

    def __setattr__(self, name: str, value: object) -> None:
        vars(self).pop("_options", None)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_options"}

    def covers(self, method: str) -> bool:
        return self.methods is None or method.lower() in self.methods


def describe(check: Check) -> str:
    """Returns the message for a refusal."""
    message = check.error_message
    return str(check.limit) if not message else message() if callable(message) else message


class Declared:
    """A rate, or a callable that gives one for each request, with the options of a `Check`."""

    def __init__(
        self, rate: str | OfRequest, *, methods: Iterable[str] | None = None, **options: Any
    ) -> None:
        methods = [methods] if isinstance(methods, str) else methods
        methods = tuple(method.lower() for method in methods) if methods else None
        self.options = Check(_NO_RULE, methods=methods, **options)
        if not callable(self.options.cost):
            whole_cost(self.options.cost)
        self.rate = rate
        self._by_text: dict[str, tuple[Check, ...]] = {}
        self.fixed = None if callable(rate) else self._checks_for(rate)

    def checks(self, request: Any) -> tuple[Check, ...]:
        if self.fixed is not None:
            return self.fixed
        text = plain(self.rate(request))  # type: ignore[operator]
        return self._by_text.get(text) or self._checks_for(text)

    def _checks_for(self, text: str) -> tuple[Check, ...]:
        if text is None or text == "":
            return ()
        checks = tuple(replace(self.options, limit=item) for item in _parse(text))
        for check in checks:
            _ = check.limit._rules  # A rule that cannot be counted raises now.
        if len(self._by_text) >= 256:
            self._by_text.clear()
        return self._by_text.setdefault(text, checks)


def checks_of(limits: Iterable[Declared], request: Any) -> list[Check]:
    return [check for limit in limits for check in limit.checks(request)]


def all_fixed(*groups: Iterable[Declared]) -> bool:
    return all(limit.fixed is not None for limits in groups for limit in limits)


def check_plain(option: str, function: object) -> None:
    """Rejects `async def`. Nothing would await it, so each coroutine would count as a new key."""
    if not callable(function):
        raise TypeError(f"{option} must be callable, not {type(function).__name__}")
    if is_async(function):
        raise TypeError(f"{option} must be a plain function, not `async def`")


class Stack:
    """The limits that one wrapper enforces, from the inside out."""

    def __init__(self, limit: Declared, instance: object = None) -> None:
        self.limits = [limit]
        self.instance = instance
        """The object whose bound method was decorated, if any."""
        # A wrapper that has no endpoint to keep its plan under keeps it here.
        self.version = -1
        self.checks: list[Check] | None = None
        self.is_exempt = False


class Decorations(Marker[Stack]):
    """What one limiter has put on functions."""

    def __init__(self, wrap: Callable[[Any, Stack], Any]) -> None:
        super().__init__(f"_sluicegate_limiter_{next(_limiter_numbers)}")
        self._wrap = wrap
        self.version = 0
        """This changes whenever plans that were compiled earlier may be wrong."""

    def add(self, view: Any, limit: Declared, during_request: bool = False) -> Any:
        """Returns the limited view. Limits that stack share the innermost wrapper."""
        if isinstance(view, type) or not callable(view):
            raise TypeError(f"a limit goes on a function, not on {view!r}")
        for layer in _certain_layers(view):
            if stack := self.marks_on(layer).enforces:
                if limit not in stack.limits:
                    stack.limits.append(limit)
                    self.version += 1
                return view
        stack = Stack(limit, _instance_of(view))
        if not during_request:
            for marks in map(self.writable_marks_on, _certain_layers(view)):
                marks.limits = [*marks.limits[-_MAX_MARKS:], stack]
            self.version += 1
        return self.wrap(view, stack)

    def wrap(self, view: object, stack: Stack) -> Any:
        wrapper = self._wrap(view, stack)
        self.writable_marks_on(wrapper).enforces = stack
        return wrapper

    def stacks_above(self, view: object, earlier_views: Iterable[object]) -> list[Stack]:
        """From the inside out. A method's marks are on its function, which instances share."""
        stacks = reversed(self.declared_above(view, earlier_views))
        return [stack for stack in stacks if stack.instance is _instance_of(view)]

    def exempt(self, view: object, scope: object) -> None:
        if not callable(view):
            raise TypeError(f"exempt goes on a view, not on {type(view).__name__}")
        for layer in _certain_layers(view):
            self.writable_marks_on(layer).exempt_from = [scope]
        self.version += 1


def _certain_layers(view: Any) -> list[Any]:
    """Leaves out what a closure or a partial holds, since other views may use that too."""
    innermost = inspect.unwrap(view)
    last = getattr(innermost, "__func__", innermost)
    return [*takewhile(lambda layer: layer is not last, layers(view)), last]


def _instance_of(view: Any) -> object:
    return next((layer.__self__ for layer in layers(view) if inspect.ismethod(layer)), None)
