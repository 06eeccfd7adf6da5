"""Database URLs. No error repeats any of one, since any part of a mistyped one may be secret."""

from __future__ import annotations

import importlib
import os
import re
from typing import Any

from sluicegate._native import database_of, parse_hosts, parse_url
from sluicegate.stores._database import Database
from sluicegate.stores._foreign_options import PRISMAS_OWN, ignored_by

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
        self._given = options
        self.settings: dict[str, Any] = {}
        self.product = database_of(self.scheme) or self.scheme
        self.is_from_prisma = not self.options.keys().isdisjoint(PRISMAS_OWN)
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
        """A host is empty if only a port is given, or nothing. Celery parts hosts with `;`."""
        try:
            return parse_hosts(self.authority.replace(";", ","), default_port)
        except ValueError as error:
            raise self.invalid(str(error)) from None

    def take_all(self, *names: str) -> list[str]:
        """Removes these options however they are spelt, and gives each of their values."""
        wanted, values = {_plain(name) for name in names}, []
        for name in [name for name in self.options if _plain(name) in wanted]:
            last = self.options.pop(name)
            values += [*[value for other, value in self._given if other == name][:-1], last]
        return values

    def take(self, *names: str) -> str | None:
        return next(reversed(self.take_all(*names)), None)

    def drop_foreign_options(self) -> None:
        self.take_all(*ignored_by(self.product))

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

    def check_options(self, *known: str) -> None:
        """Call it once the `known` options have been taken."""
        self.drop_foreign_options()
        if self.options:
            raise self.invalid(f"it has an option that is not supported; use {', '.join(known)}")


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
