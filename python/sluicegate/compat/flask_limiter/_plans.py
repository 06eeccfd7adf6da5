"""Which limits apply to an endpoint, and in which phase of a request."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from flask import Flask

from .._web.declared import Check, Declared, Stack, all_fixed, checks_of
from .constants import ExemptionScope as Scope

if TYPE_CHECKING:
    from ._extension import Limiter

FULLY = Scope.APPLICATION | Scope.DEFAULT | Scope.META


@dataclass
class Group:
    """What has been put on a blueprint."""

    limits: list[Declared] = field(default_factory=list)
    exemption: Scope = Scope.NONE


class Plan:
    """One endpoint's limits, for one method.

    Application limits run before the request. So do default and blueprint limits, unless the
    view has limits of its own: then those of them that it keeps run with its own, in its wrapper.
    """

    def __init__(self, limiter: Limiter, app: Flask, endpoint: str | None, method: str) -> None:
        decorations = limiter._decorations
        view = _wrapped_view(limiter, app, endpoint)
        self.endpoint = unless_static(endpoint or "")
        self.version = decorations.version
        self.stacks = decorations.enforced_by(view)
        self._method = method
        self._helpers_override = False
        exemption = Scope.NONE
        for scope in decorations.exemptions(view):
            exemption |= scope
        self._own_are_exempt = FULLY in exemption
        inherited, self._of_blueprints = _from_blueprints(limiter, app, endpoint)
        self.exemption = exemption = exemption | inherited
        self.application = [] if Scope.APPLICATION in exemption else limiter._application_limits
        self._defaults = [] if Scope.DEFAULT in exemption else limiter._default_limits
        self.checks_meta_limits = Scope.META not in exemption
        """An endpoint that is exempt from meta limits still adds its refusals to them."""
        self._meta = limiter._meta_limits
        self._is_fixed = all_fixed(self.application, self._defaults, self._of_blueprints)
        self.fixed: dict[Stack | None, list[Check]] = {}
        """The results of `checks` that are the same for every request."""
        for stack in [None, *self.stacks] if self._is_fixed else ():
            if stack is None or all_fixed(stack.limits):
                self.fixed[stack] = self.checks(stack)
        self.has_early_work = self.fixed.get(None) != [] or bool(
            self._meta and self.checks_meta_limits
        )

    def checks(self, stack: Stack | None) -> list[Check]:
        """Returns the checks for a stack's wrapper. With `None`, they run before the request."""
        if stack is None:
            checks = checks_of(self.application, None)
            if not self.stacks and not self._helpers_override:
                checks += self._with_inherited([])
            return _by_unit(checks)
        if stack not in self.stacks:
            self._note_helper(stack.limits)
        return self.checks_with(stack.limits)

    def checks_with(self, limits: Sequence[Declared]) -> list[Check]:
        own = [] if self._own_are_exempt else checks_of(limits, None)
        return _by_unit(self._with_inherited(own))

    def meta_checks(self, checks: Iterable[Check]) -> list[Check]:
        """The limiter's meta limits, and those that go with `checks`."""
        limits = self._meta
        for check in checks:
            if check.meta_limits:
                limits = [*limits, *check.meta_limits]
        return checks_of(dict.fromkeys(limits), None) if limits else []

    def _note_helper(self, limits: Sequence[Declared]) -> None:
        """A limit that is first seen inside a view replaces its defaults from the next request."""
        if not self._helpers_override and any(it.options.override_defaults for it in limits):
            self._helpers_override = True
            if self._is_fixed:
                self.fixed[None] = self.checks(None)

    def _with_inherited(self, own: list[Check]) -> list[Check]:
        of_blueprints = [] if _overrides(own) else checks_of(self._of_blueprints, None)
        explicit = own + of_blueprints
        if _overrides(explicit) and any(check.covers(self._method) for check in explicit):
            return explicit
        return checks_of(self._defaults, None) + explicit


def is_static(endpoint: str) -> bool:
    """Flask's static files are never limited."""
    return endpoint.rpartition(".")[2] == "static"


def unless_static(endpoint: str) -> str:
    return "" if is_static(endpoint) else endpoint


def _overrides(checks: list[Check]) -> bool:
    return any(check.override_defaults for check in checks)


def _by_unit(checks: list[Check]) -> list[Check]:
    return sorted(checks, key=lambda check: check.limit.GRANULARITY.seconds)


def _wrapped_view(limiter: Limiter, app: Flask, endpoint: str | None) -> Any:
    """The endpoint's view, inside the wrappers of any limits above the route's decorator."""
    views, decorations = app.view_functions, limiter._decorations
    if endpoint not in views or endpoint is None:
        return None
    earlier = (views[name] for name in takewhile(lambda name: name != endpoint, views))
    for stack in decorations.stacks_above(views[endpoint], earlier):
        views[endpoint] = decorations.wrap(views[endpoint], stack)
    return views[endpoint]


def _from_blueprints(
    limiter: Limiter, app: Flask, endpoint: str | None
) -> tuple[Scope, list[Declared]]:
    """The exemption and the limits that an endpoint has from the blueprints that it is in."""
    names = (endpoint or "").split(".")[:-1]
    found: list[Any] = [
        app.blueprints.get(".".join(names[: depth + 1])) for depth in range(len(names))
    ]
    if not found or found[-1] is None:
        return Scope.NONE, []
    chain = [limiter._groups.get(blueprint, Group()) for blueprint in found if blueprint]
    own = chain[-1]
    exemption = own.exemption
    for group in chain:
        if Scope.DESCENDENTS in group.exemption:
            exemption |= group.exemption
    if FULLY in own.exemption or Scope.DESCENDENTS in own.exemption:
        chain = []
    elif Scope.ANCESTORS in own.exemption or (
        own.limits and all(limit.options.override_defaults for limit in own.limits)
    ):
        chain = [own]
    kept = [group for group in chain if Scope.DESCENDENTS not in group.exemption]
    return exemption, [limit for group in kept for limit in group.limits]
