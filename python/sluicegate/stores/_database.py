"""The protocol between the core and a database: read a value, and replace it if it is unchanged."""

from __future__ import annotations

import contextlib
import itertools
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator

from sluicegate._native import StoreError

Row = tuple[bytes, bytes]
"""A key's value, and its version: any bytes that the key has never had before."""

_opened: defaultdict[tuple[object, str], Iterator[int]] = defaultdict(itertools.count)


class Connection(ABC):
    """Has one caller at a time, in the process that made it. It is closed once it has raised.

    Every wait needs a time-out, and a write that may have run must never be sent again.
    """

    _may_have_written = True
    """Whether a `replace` that has just raised may have written. If not, it is backfilled."""

    @abstractmethod
    def read(self, key: str) -> Row | None:
        """The key's latest row, if it has one. A key is 32 hexadecimal digits."""

    @abstractmethod
    def replace(
        self, key: str, version: bytes | None, value: bytes, seconds: int | None
    ) -> tuple[bool, Row | None]:
        """Writes `value` in one atomic step, if the key has `version`, or no row if that is `None`.

        Returns whether it wrote, and the key's row as it then stood. The new row has to be kept
        for `seconds`, or for ever if that is `None`.
        """

    def now(self) -> float | None:
        """The server's Unix time. Without it, each machine goes by its own clock."""
        return None

    def remove_expired(self, most: int) -> int:
        """Removes up to `most` expired rows and counts them, unless the server does so itself."""
        return 0

    def is_stale(self) -> bool:
        """Whether the server hung up while this lay idle, which would else count as an outage."""
        return False

    def close(self) -> None:  # noqa: B027
        """Frees whatever the connection holds."""


class Database(ABC):
    """A store of your own. Pass an instance as `store=`."""

    name: str
    """Tells the store from others, and is shown in messages, so it must hold no password."""
    errors: tuple[type[Exception], ...] = ()
    """The driver's exceptions, besides `OSError`. Any other goes to the caller as it is."""
    max_connections: int = 8
    """For each process. Further callers wait their turn."""
    timeout: float = 0.4
    """Seconds to wait for a connection, and for an async call's turn. Then `on_error` decides."""
    clock_error: float = 0.001
    """By how many seconds `Connection.now` may be out."""
    _replaces_expired_rows = False
    """Whether `replace` with no version also writes over a row that has expired."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(cls, "name"):
            cls.name = cls.__name__

    @abstractmethod
    def connect(self) -> Connection:
        """A new connection, with any table created. Many processes may call this at once.

        It runs in the background, so give each of its steps several seconds.
        """

    def is_outage(self, error: Exception) -> bool:
        """Whether the error may pass by itself. If not, callers get a `StoreError`."""
        return True

    def _identity(self) -> str:
        """What its fallback is found by. A class's name does not tell its instances apart."""
        cls = type(self)
        if all(self.name != base.__name__ for base in cls.__mro__):
            return self.name
        file = getattr(sys.modules.get(cls.__module__), "__file__", "")
        return f"{file} {self.name} {next(_opened[file, self.name])}"

    def _open(self) -> tuple[Connection, _Closer]:
        connection = self.connect()
        return connection, _Closer(connection, self.errors)

    def _explain(self, error: BaseException) -> tuple[bool, str] | None:
        """Whether it is an outage, and its cause. `None` if it is no failure of the store."""
        errors: tuple[type[Exception], ...] = (OSError, *self.errors)
        if not isinstance(error, errors):
            return None
        is_outage = not isinstance(error, StoreError) and self.is_outage(error)
        return is_outage, " ".join(str(error).split()) or type(error).__name__


class _Closer:
    """Lets the core close a connection by letting go of it, on any thread and at any time."""

    def __init__(self, connection: Connection, errors: tuple[type[Exception], ...]) -> None:
        self._close = connection.close
        self._quietly = contextlib.suppress(OSError, *errors)

    def __del__(self) -> None:
        with self._quietly:
            self._close()
