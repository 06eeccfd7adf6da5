"""Database URLs. No error repeats any of one, since any part of a mistyped one may be secret."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Collection
from typing import Any

from sluicegate._native import parse_hosts, parse_url
from sluicegate.stores._database import Database

_ALIASES = {"postgres": "postgresql", "mariadb": "mysql"}
_DRIVERS = {
    "postgresql": "psycopg",
    "mysql": "pymysql",
    "memcached": "pymemcache",
    "mongodb": "pymongo",
}


class Url:
    """Its parts, unescaped. `settings` are more keywords for the driver."""

    def __init__(self, text: str) -> None:
        self.scheme, self.user, self.password, self.authority, self.path, options = parse_url(text)
        self.options = dict(options)
        self.settings: dict[str, Any] = {}
        # As in SQLAlchemy's URLs, a driver may be named after a plus.
        product = self.scheme.partition("+")[0]
        self.product = _ALIASES.get(product, product)
        is_relative = self.product == "sqlite" and not os.path.isabs(self.path)
        self._origin = text, os.getcwd() if is_relative else ""

    def identity(self) -> str:
        return repr((self._origin, self.options, self.settings))

    def databases(self) -> list[Database]:
        """One for each server. None has connected yet."""
        try:
            module = importlib.import_module(f"sluicegate.stores._{self.product}")
        except ImportError as error:
            if self.product not in _DRIVERS:
                raise
            raise ImportError(
                f"a {self.scheme}:// store needs {_DRIVERS[self.product]}: "
                f'pip install "sluicegate[{self.product}]"'
            ) from error
        databases: list[Database] = module.databases(self)
        return databases

    def invalid(self, why: str) -> ValueError:
        return ValueError(f"invalid {self.scheme}:// URL: {why}")

    def hosts(self, default_port: int) -> list[tuple[str, int]]:
        """A host is empty if only a port is given, or nothing."""
        try:
            return parse_hosts(self.authority, default_port)
        except ValueError as error:
            raise self.invalid(str(error)) from None

    def take_timeout(self) -> float:
        try:
            if 0.001 <= (seconds := float(self.options.pop("timeout", 0.4))) <= 3600:
                return seconds
        except ValueError:
            pass
        raise self.invalid("the timeout must be from 0.001 to 3600 seconds")

    def take_table(self) -> str:
        """A name that is safe inside a statement, where it cannot be a bound parameter."""
        return self._take("table", r"\w{1,48}", "1 to 48 letters, digits or underscores")

    def take_name(self, option: str) -> str:
        return self._take(option, r"[!-~]{1,100}", "1 to 100 ASCII characters, with no spaces")

    def _take(self, option: str, pattern: str, wanted: str) -> str:
        name = self.options.pop(option, "sluicegate")
        if not re.fullmatch(pattern, name, re.ASCII):
            raise self.invalid(f"the {option} must be {wanted}")
        return name

    def check_options(self, *taken: str, others: Collection[str] = ()) -> None:
        if self.options.keys() - set(others):
            known = ", ".join([*taken, *others])
            raise self.invalid(f"it has an option that is not supported; use {known}")
