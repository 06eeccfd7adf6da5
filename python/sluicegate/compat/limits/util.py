"""Parsing rates, and helpers for storages of the user's own."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping
from functools import cached_property
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

from .errors import ConfigurationError
from .limits import GRANULARITIES, RateLimitItem

_RULE = re.compile(r"([0-9]+)\s*(?:/|per)\s*(?:([0-9]+)\s*)?([a-z]+)", re.IGNORECASE)


class WindowStats(NamedTuple):
    reset_time: float
    """In Unix seconds."""
    remaining: int


def parse_many(limit_string: str) -> list[RateLimitItem]:
    """The items of a rate such as `"10/second; 100 per 5 minutes"`."""
    if not isinstance(limit_string, str):
        raise ValueError(f"couldn't parse rate limit string {limit_string!r}: it is not a string")
    items = []
    for text in re.split("[,;|]", limit_string):
        rule = _RULE.fullmatch(text.strip())
        if rule is None:
            raise ValueError(
                f"couldn't parse rate limit string {limit_string!r}; "
                'write one like "100/minute" or "10 per 5 seconds"'
            )
        amount, multiples, unit = rule.groups()
        items.append(granularity_from_string(unit)(int(amount), int(multiples or 1)))
    return items


def parse(limit_string: str) -> RateLimitItem:
    """The first item of a rate."""
    return parse_many(limit_string)[0]


def granularity_from_string(granularity_string: str) -> type[RateLimitItem]:
    for item in GRANULARITIES.values():
        if item.check_granularity_string(granularity_string):
            return item
    raise ValueError(
        f"no granularity matched for {granularity_string}; use one of {', '.join(GRANULARITIES)}"
    )


class Dependency(NamedTuple):
    name: str
    version_required: Any
    version_found: Any
    module: ModuleType


class LazyDependency:
    """`dependencies[name]` imports one of `DEPENDENCIES`, which may give each a least version."""

    DEPENDENCIES: ClassVar[Mapping[str, Any] | list[str]] = []

    @cached_property
    def dependencies(self) -> dict[str, Dependency]:
        return _Dependencies(self.DEPENDENCIES)


class _Dependencies(dict[str, Dependency]):
    def __init__(self, wanted: Mapping[str, Any] | list[str]) -> None:
        self._wanted = wanted if isinstance(wanted, Mapping) else dict.fromkeys(wanted)

    def __missing__(self, name: str) -> Dependency:
        least = self._wanted[name]
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            raise ConfigurationError(f"{name!r} prerequisite not available") from error
        found = getattr(importlib.import_module(name.partition(".")[0]), "__version__", "0")
        if least is not None and (found := type(least)(found)) < least:
            raise ConfigurationError(
                f"the minimum version of {least} for {name!r} could not be found, only {found}"
            )
        return self.setdefault(name, Dependency(name, least, found, module))
