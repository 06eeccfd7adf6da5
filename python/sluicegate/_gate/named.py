"""A gate's named limits: what its policy file makes of them, and what operators do to them."""

from __future__ import annotations

import logging
import weakref
from typing import TYPE_CHECKING, Any

from sluicegate import keys
from sluicegate._gate.limit import Limit
from sluicegate._gate.plan import Account, Planner
from sluicegate._native import Budget, Rate, start_upkeep

if TYPE_CHECKING:
    import os

    from sluicegate._gate.base import BaseGate
    from sluicegate._policy import PolicyFile

_with_a_policy: list[weakref.ref[NamedLimits]] = []


def follow_policies() -> None:
    """A request calls this a few times a second, before it looks for its plan."""
    for reference in _with_a_policy[:]:
        if named := reference():
            named.follow_policy()


class NamedLimits:
    def __init__(self, gate: BaseGate[Any], config: str | os.PathLike[str] | None) -> None:
        self._gate = gate
        self._declared: dict[str, Limit] = {}
        self._fixed_rates: dict[str, tuple[Rate, object]] = {}
        self._unused: set[str] = set()
        self.policy: PolicyFile | None = None
        if config is not None:
            from sluicegate._policy import PolicyFile

            self.policy = PolicyFile(config, lambda rate: gate._check_lasting(Rate(rate)))
            _with_a_policy.append(weakref.ref(self, _with_a_policy.remove))
            start_upkeep(follow_policies)

    def declare(self, name: str, limit: Limit, line: object) -> None:
        if isinstance(limit.rate, Rate):
            # A line that runs again is an app factory's, and may bring another app's rate.
            first_rate, first_line = self._fixed_rates.setdefault(name, (limit.rate, line))
            if line == first_line:
                self._fixed_rates[name] = limit.rate, line
            else:
                limit.check_same_rate(first_rate)
        self._declared[name] = limit
        for account in self._gate._accounts():
            account.announce(self.in_force(limit))

    def announce_all(self, account: Account) -> None:
        for limit in [*self._declared.values()]:
            account.announce(self.in_force(limit))

    def in_force(self, limit: Limit) -> Limit:
        """The limit as the policy file has it."""
        setting = self.policy.limits.get(limit.name) if self.policy and limit.name else None
        return limit.replacing(*setting) if setting else limit

    def follow_policy(self) -> None:
        if self.policy is None:
            return
        if self.policy.refresh():
            Planner.forget_all()
            for account in self._gate._accounts():
                self.announce_all(account)

    def check_policy_is_used(self) -> None:
        """For when a plan is made, by which time the app has declared its limits."""
        unused = self.policy.limits.keys() - self._declared.keys() if self.policy else set()
        for name in sorted(unused - self._unused):
            logging.getLogger("sluicegate").error(
                "the policy file sets %r, but no limit of this gate has that name", name
            )
        self._unused = unused

    def find(self, name: str, key: object) -> tuple[Limit, list[Budget], object]:
        """The limit, its budget in each of the gate's apps, and the key as it counts there."""
        if name not in self._declared:
            known = ", ".join(map(repr, sorted(self._declared))) or "none"
            raise LookupError(f"no limit is named {name!r}; this gate's names are {known}")
        self.follow_policy()
        limit = self.in_force(self._declared[name])
        budgets = [account.budget(limit, ()) for account in self._gate._accounts()]
        if not budgets:
            raise RuntimeError("this Gate is not attached to an app; call gate.init_app(app)")
        if limit.key is keys.everyone or key is keys.everyone:
            return limit, budgets, None
        if key is None or key in ("", b""):
            raise ValueError(f"the limit {name!r} needs a key, or a client's ip_address(...)")
        return limit, budgets, key
