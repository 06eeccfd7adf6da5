"""What every framework's `Gate` has in common: its options, and declaring limits."""

from __future__ import annotations

import inspect
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from sluicegate import keys
from sluicegate._gate import marks, metrics
from sluicegate._gate.admission import RequestReservation
from sluicegate._gate.limit import Limit, OfRequest, Target, check_callable, check_flag, check_name
from sluicegate._gate.named import NamedLimits
from sluicegate._gate.plan import NO_PLAN, Account, Planner
from sluicegate._gate.storage import Space, Storage
from sluicegate._native import Adaptive, Decision, HttpOptions, Monitor, Rate

if TYPE_CHECKING:
    import os
    from datetime import timedelta

    from sluicegate._native import _Key, _OnError, _Proxies

App = TypeVar("App")


class BaseGate(ABC, Generic[App]):
    _callables_run_late: ClassVar[bool]
    """Whether the app's callables may need the work of its hooks, such as `g.user`."""
    _dispatch_method: ClassVar[str] = ""
    """The method through which every request to a class-based view passes."""

    def __init__(
        self,
        app: App | None = None,
        *,
        default: str | OfRequest | None = None,
        key: OfRequest | None = None,
        store: object = None,
        name: str | None = None,
        max_memory: int | None = None,
        trusted_proxies: _Proxies | None = None,
        headers: Iterable[str] = ("ietf-6", "x"),
        on_limit: Callable[[Any, Decision], Any] | None = None,
        on_error: _OnError = "local",
        clock: Callable[[], float] | None = None,
        config: str | os.PathLike[str] | None = None,
        adaptive: Adaptive | None = None,
        enabled: bool = True,
    ) -> None:
        self._storage = Storage(store, check_name(name), clock, on_error, adaptive, max_memory)
        self._options = HttpOptions(trusted_proxies, headers)
        self._key = keys.client_address if key is None else self._as_callable(key)
        check_callable("key", self._key, "request")
        self._on_limit = on_limit
        if on_limit is not None:
            check_callable("on_limit", on_limit, "request", "decision")
        self._default = None if default is None else Limit(self, default, self._key)
        self._was_attached = False
        self._attached: list[weakref.ref[Account]] = []
        self._named = NamedLimits(self, config)
        self._policy = self._named.policy
        self.enabled = enabled
        if app is not None:
            self.init_app(app)

    @property
    def enabled(self) -> bool:
        """While false, no limit of this gate counts or refuses anything."""
        return self._enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        self._enabled = check_flag("enabled", enabled)
        Planner.forget_all()

    def init_app(self, app: App) -> None:
        """Attaches the gate to an app. Each app that it is attached to counts by itself."""
        if not marks.marks_on(app).accounts:
            self._hook_into(app)
        accounts = marks.writable_marks_on(app).accounts
        if not any(account.gate is self for account in accounts):
            space = Space(self._storage, self._app_name(app), len(accounts))
            accounts.append(Account(self, space))
            self._attached.append(weakref.ref(accounts[-1], self._attached.remove))
            self._named.announce_all(accounts[-1])
            self._was_attached = True
            Planner.forget_all()

    def limit(
        self,
        rate: str | OfRequest | None,
        *,
        key: OfRequest | None = None,
        cost: int | OfRequest = 1,
        name: str | None = None,
        algorithm: str | None = None,
        methods: Iterable[str] | None = None,
        skip: OfRequest | None = None,
        count_if: Callable[[int], object] | None = None,
        max_wait: float | timedelta = 0,
        shadow: bool = False,
        on_error: _OnError | None = None,
    ) -> Limit:
        """A limit, to put on a view, a class-based view, a blueprint, a router or the app.

        `rate`, `key`, `cost` and `skip` may be callables that take the request. `count_if` takes
        the response's status code, and the tokens are given back if it returns false. A request
        that does not fit is held for up to `max_wait` seconds before it is refused. A `shadow`
        limit counts and reports, but refuses nothing. `on_error` replaces the gate's.
        """
        if callable(rate) and self._is_group(rate):
            raise TypeError('give the rate first: gate.limit("100/minute")(target)')
        limit = Limit(
            self,
            rate,
            self._key if key is None else key,
            cost,
            name,
            algorithm,
            methods,
            skip,
            count_if,
            max_wait,
            shadow,
            on_error,
        )
        if name is not None:
            caller = sys._getframe(1)
            self._named.declare(name, limit, (caller.f_code, caller.f_lasti))
        return limit

    def exempt(self, target: Target) -> Target:
        """Lifts every limit that a view, a blueprint or a router would inherit."""
        is_group = self._is_group(target)
        if is_group:
            self._watch_group(target, limited=False)
        elif not callable(target):
            raise TypeError(
                f"exempt goes on a view or a group of them, not on {type(target).__name__}"
            )
        for layer in [target] if is_group else marks.layers(target):
            marks.writable_marks_on(layer).exempt_from.append(self)
        Planner.forget_all()
        return target

    def reservation(self, name: str | None = None) -> RequestReservation:
        """What the request in progress reserved, so that its endpoint can settle the true cost.

        That is under the limit called `name`, or else under the endpoint's own limit.
        """
        admission = self._current_admission()
        if not self._enabled or (admission is None and not self._is_serving()):
            return RequestReservation(None)
        chosen = [
            (limit, budget)
            for limit, budget, is_own in (admission.plan if admission else NO_PLAN).budgets
            if limit.gate is self and (limit.name == name if name else is_own)
        ]
        chosen = [(limit, budget) for limit, budget in chosen if limit.cost != 1] or chosen
        if not chosen or (name is None and len(chosen) > 1):
            wanted = f"no limit named {name!r}" if name else f"{len(chosen)} limits of its own"
            raise LookupError(f"this request has {wanted}; name the one to settle")
        return RequestReservation((admission, chosen[0][1]))

    def usage(self, name: str, key: _Key | None = None, *, rate: str | None = None) -> Decision:
        """What the limit called `name` would tell this client's next request. Spends nothing.

        An `ipaddress` object is a client's address, and anything else a key. `rate` is for a limit
        whose rate is a callable, and says which one this client has.
        """
        limit, budgets, client = self._named.find(name, key)
        known = limit.rate if rate is None else Rate(rate, limit.algorithm)
        by = known if isinstance(known, Rate) else Rate("1/second", limit.algorithm)
        if (decision := budgets[-1].usage(client, by, by is not known)) is None:
            raise ValueError(f"the limit {name!r} has no fixed rate; pass this client's as rate=")
        return decision

    def reset(self, name: str, key: _Key | None = None) -> None:
        """Forgets a client's usage of the limit called `name`."""
        _, budgets, client = self._named.find(name, key)
        for budget in budgets:
            budget.reset(client)

    def override(self, name: str, key: _Key | None, rate: str | None) -> None:
        """Gives one client its own rate in every worker, keeping its usage. `None` ends that."""
        _, budgets, client = self._named.find(name, key)
        own = None if rate is None else self._check_lasting(Rate(rate))
        for budget in budgets:
            budget.override(client, own)

    def metrics(self) -> str:
        """Prometheus text, for all of this app's workers on this machine."""
        return metrics.text(self._monitors())

    def _accounts(self) -> list[Account]:
        return [account for attached in self._attached[:] if (account := attached())]

    def _monitors(self) -> list[Monitor]:
        return [account.space.monitor for account in self._accounts()]

    def _apply(self, limit: Limit, target: Target) -> Target:
        self._watch_group(target, limited=True)
        self._mark(limit, target)
        return target

    def _mark(self, limit: Limit, target: object) -> None:
        # Some frameworks decorate a bound method anew for each request.
        is_passing = inspect.ismethod(getattr(target, "func", target))
        limits = marks.writable_marks_on(target).limits
        if limit not in limits and not is_passing:
            limits.append(limit)
            Planner.forget_all()

    def _as_callable(self, option: Any) -> Any:
        """Lets a framework turn a marker of its own into a callable that takes the request."""
        return option

    def _is_serving(self) -> bool:
        """False if a view is being called as a plain function, outside any request."""
        return True

    def _owns(self, limit: Limit) -> bool:
        limit.gate._check_attached()
        return limit.gate is self

    def _check_attached(self) -> None:
        if self._enabled and not self._was_attached:
            raise RuntimeError(not_attached("a route"))

    def _check_lasting(self, rate: Rate) -> Rate:
        if self._storage.ends_with_the_app and rate.outlasts_deploys:
            raise ValueError(
                f'the quota "{rate}" would be lost each time that the app restarts; give the Gate '
                'a store that lasts, such as store="shared://quotas", or a Redis or database URL'
            )
        return rate

    @abstractmethod
    def _hook_into(self, app: App) -> None:
        """Called for the first gate on each app."""

    @abstractmethod
    def _app_name(self, app: App) -> str: ...

    @abstractmethod
    def _is_group(self, target: object) -> bool: ...

    @abstractmethod
    def _watch_group(self, group: Any, limited: bool) -> None:
        """Makes sure that marks on the group will be found, or that their absence is loud."""

    @abstractmethod
    def _current_admission(self) -> Any:
        """The `Admission` of the request in progress, if a gate has seen it."""


def not_attached(what: str) -> str:
    return (
        f"{what} has a limit from a Gate that is not attached to this app; call gate.init_app(app)"
    )
