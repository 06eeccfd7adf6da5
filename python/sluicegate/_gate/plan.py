"""Working out, once for each route and method, which limits a request meets and when."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from sluicegate._gate import marks
from sluicegate._gate.limit import PREFLIGHT, Limit, Term
from sluicegate._native import Budget, HttpOptions, Rate, Store, Ticket

if TYPE_CHECKING:
    from sluicegate._gate.base import BaseGate

# Clients can invent methods, so plans for others are not kept.
_USUAL_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY", PREFLIGHT}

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
    earlier_views: Iterable[object] = ()
    reaches_view: bool = False
    """False on a 404, a 405 or an OPTIONS that the framework answers: only groups count those."""

    @property
    def place(self) -> Place:
        methods = {"GET" if method == "HEAD" else method for method in self.methods}
        return "route", self.path, ",".join(sorted(methods - {"OPTIONS"} or methods))


class Stage:
    """Limits that are charged together."""

    __slots__ = ("fixed", "is_async", "members")

    def __init__(self, members: list[tuple[Limit, Budget]]) -> None:
        self.members = members
        self.is_async = any(limit.is_async for limit, _ in members)
        self.fixed: list[Term] | None = None
        """The terms, if they are the same for every request."""
        if not any(limit.is_dynamic for limit, _ in members):
            self.fixed = [
                (budget, cast(Rate, limit.rate), limit.key, limit.cost) for limit, budget in members
            ]

    async def terms(self, request: object) -> list[Term]:
        terms = []
        for limit, budget in self.members:
            if term := await limit.term(budget, request):
                terms.append(term)
        return terms


@dataclass(slots=True)
class Plan:
    site: Site
    place: Place
    early: Stage | None = None
    """Runs as soon as the route is known."""
    late: Stage | None = None
    """Runs after the app's hooks."""
    in_wrapper: dict[Limit, Stage] = field(default_factory=dict)
    """Each runs in its own wrapper, inside the decorators above it."""
    covered: set[Limit] = field(default_factory=set)
    """Limits whose wrappers have nothing left to do."""


class Visit(Ticket):
    """A request's ticket, and the plan of each gate that it has met."""

    __slots__ = ("plans",)
    plans: tuple[Plan, ...]

    @property
    def options(self) -> HttpOptions:
        return self.plans[-1].site.gate._options


class Site:
    """One gate on one app."""

    def __init__(self, gate: BaseGate[Any], store: Store, prefix: Place) -> None:
        self.gate = gate
        self.plans: dict[tuple[int, str], Plan] = {}
        self._store = store
        self._prefix = prefix
        self._named_rates: dict[str, Rate] = {}

    def plan(self, route_id: int, method: str, route: Route) -> Plan:
        """Compiles the plan, and leaves it in `plans` for next time."""
        plan = Plan(self, route.place)
        early, late = [], []
        for limit, place, has_wrapper in self._limits(route, method) if self.gate.enabled else ():
            if limit.rate is not None and limit.covers(method):
                member = limit, self._budget(limit, place)
                if not (limit.is_dynamic and self.gate._callables_run_late):
                    early.append(member)
                elif not has_wrapper:
                    late.append(member)
                else:
                    plan.in_wrapper[limit] = Stage([member])
            if has_wrapper and limit not in plan.in_wrapper:
                plan.covered.add(limit)
        plan.early = Stage(early) if early else None
        plan.late = Stage(late) if late else None
        if method in _USUAL_METHODS or method in route.methods:
            self.plans[route_id, method] = plan
        return plan

    def unforeseen(self, limit: Limit, place: Place, method: str) -> Stage | None:
        """For a wrapper that no plan could see, such as one on a helper that the view calls."""
        applies = limit.rate is not None and limit.covers(method)
        return Stage([(limit, self._budget(limit, place))]) if applies else None

    def _limits(self, route: Route, method: str) -> Iterator[tuple[Limit, Place, bool]]:
        """Each limit, its place, and whether the request will pass through its wrapper."""
        gate, place = self.gate, route.place
        views = [(route.view, place)]
        if cls := route.view_class:
            handler = "get" if method == "HEAD" and not hasattr(cls, "head") else method.lower()
            handler = "options" if method == PREFLIGHT else handler
            views.append((getattr(cls, gate._dispatch_method, None), (*place, "class")))
            views.append((getattr(cls, handler, None), ("method", route.path, handler)))

        own = []
        for view, where in views if route.reaches_view else ():
            above = marks.declared_above(view, route.earlier_views) if view is route.view else []
            found = [(limit, False) for limit in above]
            found += [(limit, True) for limit in marks.enforced_by(view)]
            found = [(limit, wraps) for limit, wraps in found if gate._owns(limit)]
            own += [(limit, (*where, nth), wraps) for nth, (limit, wraps) in enumerate(found)]

        inherited = []
        if (
            gate._default
            and route.reaches_view
            and not any(limit.covers(method) for limit, _, _ in own)
        ):
            inherited.append((gate._default, (*place, "default"), False))
        for label, group in route.groups:
            if gate in marks.marks_on(group).exempt_from:
                inherited.clear()
            limits = enumerate(filter(gate._owns, marks.marks_on(group).limits))
            inherited += [(limit, ("group", label, nth), False) for nth, limit in limits]
        if not any(
            marks.is_exempt(view, gate) for view in (route.view_class, *(view for view, _ in views))
        ):
            yield from inherited
        yield from own

    def _budget(self, limit: Limit, place: Place) -> Budget:
        if limit.name is not None and isinstance(limit.rate, Rate):
            check_same_rate(
                limit.name, limit.rate, self._named_rates.setdefault(limit.name, limit.rate)
            )
        identity = place if limit.name is None else limit.name
        in_store = (self._prefix, identity) if self._prefix else identity
        return Budget(self._store, self.gate._options, in_store, limit.name)


def check_same_rate(name: str, rate: Rate, other: Rate) -> None:
    if rate != other:
        raise ValueError(
            f'the limit {name!r} is declared with two rates, "{other}" and "{rate}"; '
            "give them one rate, or two names"
        )
