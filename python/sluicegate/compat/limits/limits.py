"""Rate limit items: an amount in a number of some unit."""

from __future__ import annotations

from functools import cached_property, lru_cache, total_ordering
from typing import Any, ClassVar, NamedTuple

from sluicegate.compat._native import ItemRules, key_path


class Granularity(NamedTuple):
    seconds: int
    name: str


TIME_TYPES = {
    name: Granularity(seconds, name)
    for name, seconds in [
        ("second", 1),
        ("minute", 60),
        ("hour", 3600),
        ("day", 86_400),
        ("month", 30 * 86_400),
        ("year", 360 * 86_400),
    ]
}
GRANULARITIES: dict[str, type[RateLimitItem]] = {}

item_rules = lru_cache(maxsize=1024)(ItemRules)


@total_ordering
class RateLimitItem:
    """A subclass that sets `GRANULARITY` adds a unit, which `parse` then knows."""

    GRANULARITY: ClassVar[Granularity]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "GRANULARITY" in vars(cls):
            GRANULARITIES[cls.GRANULARITY.name] = cls

    def __init__(self, amount: int, multiples: int | None = 1, namespace: str = "LIMITER") -> None:
        self.amount = int(amount)
        self.multiples = int(multiples or 1)
        self.namespace = namespace

    @classmethod
    def check_granularity_string(cls, granularity_string: str) -> bool:
        return granularity_string.lower() in (cls.GRANULARITY.name, f"{cls.GRANULARITY.name}s")

    def get_expiry(self) -> int:
        """The length of the window, in seconds."""
        return self.GRANULARITY.seconds * self.multiples

    def key_for(self, *identifiers: object) -> str:
        """The key under which a storage counts these identifiers."""
        return f"{self.namespace}{key_path(identifiers)}{self._key_tail()}"

    def _key_tail(self) -> str:
        return f"/{self.amount}/{self.multiples}/{self.GRANULARITY.name}"

    @cached_property
    def _rules(self) -> ItemRules | None:
        """The item's native form, or `None` if a subclass may vary its key or expiry."""
        mine, base = type(self), RateLimitItem
        if mine.key_for is not base.key_for or mine.get_expiry is not base.get_expiry:
            return None
        return item_rules(self.amount, self.get_expiry(), str(self.namespace), self._key_tail())

    def __setattr__(self, name: str, value: object) -> None:
        vars(self).pop("_rules", None)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_rules"}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RateLimitItem) and self._parts() == other._parts()

    def __hash__(self) -> int:
        return hash(self._parts())

    def _parts(self) -> tuple[int, int, Granularity]:
        return self.amount, self.multiples, self.GRANULARITY

    def __lt__(self, other: RateLimitItem) -> bool:
        """Only the units are compared."""
        return self.GRANULARITY.seconds < other.GRANULARITY.seconds

    def __repr__(self) -> str:
        return f"{self.amount} per {self.multiples} {self.GRANULARITY.name}"


class RateLimitItemPerSecond(RateLimitItem):
    GRANULARITY = TIME_TYPES["second"]


class RateLimitItemPerMinute(RateLimitItem):
    GRANULARITY = TIME_TYPES["minute"]


class RateLimitItemPerHour(RateLimitItem):
    GRANULARITY = TIME_TYPES["hour"]


class RateLimitItemPerDay(RateLimitItem):
    GRANULARITY = TIME_TYPES["day"]


class RateLimitItemPerMonth(RateLimitItem):
    GRANULARITY = TIME_TYPES["month"]


class RateLimitItemPerYear(RateLimitItem):
    GRANULARITY = TIME_TYPES["year"]
