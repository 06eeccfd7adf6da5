"""Working out, once for each route and method, which limits a request meets and when."""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from sluicegate import keys
from sluicegate._gate import marks
from sluicegate._gate.limit import MESSAGE, PREFLIGHT, Limit, Provided
from sluicegate._native import Budget, Rate, Stage

if TYPE_CHECKING:
    from sluicegate._gate.base import BaseGate
    from sluicegate._gate.storage import Space

# Clients can invent methods, so plans for others are not kept.
_USUAL_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"}
_USUAL_METHODS |= {PREFLIGHT, MESSAGE}

Place = tuple[str | int, ...]


@dataclass
class Route:
    """What a framework tells the planner about where a request is going."""

    groups: Sequence[tuple[str, object]]
    """The app, then each blueprint or router, with a label that is the same in every worker."""
    path: str = ""
    methods: Iterable[str] = ()
    view: object = None
    view_class: type | None = None
    handlers: Mapping[str, str] = field(default_factory=dict)
    """The class's method for an HTTP method, in lower case, where their names differ."""
    earlier_views: Iterable[object] = ()
    provide: Callable[[list[Provided]], None] | None = None
    """Arranges for the framework to work out these values, and then to run the late stages."""
    reaches_view: bool = False
    """False on a 404, a 405 or an OPTIONS that the framework answers: only groups count those."""

    @property
    def place(self) -> Place:
        methods = {"GET" if method == "HEAD" else method for method in self.methods}
        return "route", self.path, ",".join(sorted(methods - {"OPTIONS"} or methods))


@dataclass(slots=True)
class Plan:
    place: Place = ()
    accounts: dict[object, Account] = field(default_factory=dict)
    early: list[Stage] = field(default_factory=list)
    """These run as soon as the route is known."""
    late: list[Stage] = field(default_factory=list)
    """These run after the app's hooks."""
    stages: list[Stage] = field(default_factory=list)
    """Both, for a framework that runs them together."""
    is_dynamic: bool = False
    """Whether an early stage has a function that takes the request."""
    in_wrapper: dict[Limit, Stage] = field(default_factory=dict)
    """Each runs in its own wrapper, inside the decorators above it."""
    covered: set[Limit] = field(default_factory=set)
    """Limits whose wrappers have nothing left to do."""
    budgets: list[tuple[Limit, Budget, bool]] = field(default_factory=list)
    """Every limit, and whether it is the view's own."""


NO_PLAN = Plan()


class Account:
    """Where one gate keeps the usage of one app."""

    def __init__(self, gate: BaseGate[Any], space: Space) -> None:
        self.gate = gate
        self.space = space
        self._named_rates: dict[str, Rate] = {}

    def budget(self, limit: Limit, place: Place) -> Budget:
        name = limit.name
        if name is not None and isinstance(limit.rate, Rate) and limit.is_as_declared:
            limit.check_same_rate(self._named_rates.setdefault(name, limit.rate))
        return Budget(
            self.space.monitor,
            self.gate._options,
            self.space.locate(place if name is None else name)[1],
            label=name or _label(place),
            name=name,
            count_if=limit.count_if,
            max_wait=limit.max_wait,
            shadow=limit.shadow,
            on_error=limit.on_error,
            adapts=not limit.covers(MESSAGE),
        )

    def announce(self, limit: Limit) -> None:
        """Tells the `sluicegate` command of a named limit."""
        rate = str(limit.rate) if isinstance(limit.rate, Rate) else None
        self.space.announce(str(limit.name), rate, limit.algorithm, limit.key is keys.everyone)


def _label(place: Place) -> str:
    """A limit that has no name goes by where it is, such as "GET /search #2"."""
    if place[:1] == ("group",):
        words = [re.sub("[(),']", "", str(place[1])).strip() or "app", *place[2:]]
    else:
        words = [*(str(methods).upper() for methods in place[2:3]), *place[1:2], *place[3:]]
    return " ".join(f"#{word + 1}" if isinstance(word, int) else word for word in words if word)


class Planner:
    """An app's plans."""

    _in_use: ClassVar[weakref.WeakSet[Planner]] = weakref.WeakSet()
    _changes: ClassVar[int] = 0

    def __init__(self) -> None:
        self.plans: dict[tuple[Hashable, str | None], Plan] = {}

    @classmethod
    def forget_all(cls) -> None:
        Planner._changes += 1
        with contextlib.suppress(KeyError):  # None is left. Another thread may take the last.
            while True:
                cls._in_use.pop().forget()

    def forget(self) -> None:
        self.plans.clear()

    def plan(self, route_id: Hashable, method: str, route: Route) -> Plan:
        """Compiles the plan, and leaves it in `plans` for next time."""
        plan, changes = Plan(route.place), Planner._changes
        for _, group in route.groups:
            for account in marks.marks_on(group).accounts:
                plan.accounts.setdefault(account.gate, account)
        for account in plan.accounts.values():
            if account.gate.enabled:
                _add_stages(plan, account, route, method)
        if method in _USUAL_METHODS or method in route.methods:
            self.plans[route_id, method] = plan
            self._in_use.add(self)
            if changes != Planner._changes:  # Another thread changed a limit meanwhile.
                self.forget()
        return plan


if hasattr(os, "register_at_fork"):
    # The child may be a test's server or a test runner's worker, with budgets of its own.
    os.register_at_fork(after_in_child=Planner.forget_all)


def _add_stages(plan: Plan, account: Account, route: Route, method: str) -> None:
    early, late = [], []
    account.gate._named.check_policy_is_used()
    for declared, place, has_wrapper in _limits(account.gate, route, method):
        limit = account.gate._named.in_force(declared)
        is_own = place[0] != "group" and limit is not account.gate._default
        if limit.provided and route.provide is None:
            if is_own:
                raise TypeError(f"{route.path} is not a FastAPI route, so it cannot use Depends")
        elif limit.rate is not None and limit.covers(method):
            member = limit, account.budget(limit, place)
            plan.budgets.append((*member, is_own))
            if limit.provided and route.provide:
                route.provide(limit.provided)
                late.append(member)
            elif not (limit.is_dynamic and account.gate._callables_run_late):
                early.append(member)
            elif not has_wrapper:
                late.append(member)
            else:
                plan.in_wrapper[declared] = Stage([member], account.gate)
        if has_wrapper and declared not in plan.in_wrapper:
            plan.covered.add(declared)
    plan.early += [Stage(early, account.gate)] if early else []
    plan.late += [Stage(late, account.gate)] if late else []
    plan.stages = plan.early + plan.late
    plan.is_dynamic = any(stage.is_dynamic for stage in plan.early)


def _limits(gate: BaseGate[Any], route: Route, method: str) -> Iterator[tuple[Limit, Place, bool]]:
    """Each limit, its place, and whether the request will pass through its wrapper."""
    views = [(route.view, route.place)]
    if cls := route.view_class:
        handler = "get" if method == "HEAD" and not hasattr(cls, "head") else method.lower()
        handler = "options" if method == PREFLIGHT else handler
        handler = route.handlers.get(handler, handler)
        views.append((getattr(cls, gate._dispatch_method, None), (*route.place, "class")))
        views.append((getattr(cls, handler, None), ("method", route.path, handler)))

    own = []
    for view, place in views if route.reaches_view else ():
        above = marks.declared_above(view, route.earlier_views) if view is route.view else []
        found = [(limit, False) for limit in above if gate._owns(limit)]
        found += [(limit, True) for limit in marks.enforced_by(view) if gate._owns(limit)]
        own += [(limit, (*place, nth), wraps) for nth, (limit, wraps) in enumerate(found)]

    inherited: list[tuple[Limit, Place, bool]] = []
    is_covered = any(limit.displaces_the_default(method) for limit, *_ in own)
    if gate._default and route.reaches_view and not is_covered:
        inherited.append((gate._default, (*route.place, "default"), False))
    for label, group in route.groups:
        if gate in marks.marks_on(group).exempt_from:
            inherited.clear()
        limits = enumerate(filter(gate._owns, marks.marks_on(group).limits))
        inherited += [(limit, ("group", label, nth), False) for nth, limit in limits]
    if not any(marks.is_exempt(view, gate) for view, _ in [*views, (route.view_class, ())]):
        yield from inherited
    yield from own
