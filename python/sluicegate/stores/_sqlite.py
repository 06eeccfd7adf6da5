"""SQLite, in write-ahead mode."""

from __future__ import annotations

import os
import random
import sqlite3
import sysconfig
import threading
import time
import weakref
from typing import Any

from sluicegate._native import StoreError
from sluicegate.stores._database import Connection, Database, Row
from sluicegate.stores._url import Url

_SET_UP = [
    "PRAGMA journal_mode = WAL",
    "PRAGMA synchronous = NORMAL",
    """CREATE TABLE IF NOT EXISTS "{0}" (
        id TEXT PRIMARY KEY, value BLOB NOT NULL, version BLOB NOT NULL, expires INTEGER
    )""",
    'CREATE INDEX IF NOT EXISTS "{0}_expires" ON "{0}" (expires)',
]
_ERROR, _BUSY, _LOCKED, _IO_ERROR = 1, 5, 6, 10
# No permission, read-only, damaged, cannot be opened, not authorised, and not a database.
_MISTAKES = {3, 8, 11, 14, 23, 26}
# Read-only for the moment: during a recovery or a rollback, or because the file has been moved.
_PASSING = {264, 776, 1032}
# Python 3.10 gives no code, but only SQLite's fixed text for it.
_CODES = {
    "access permission denied": 3,
    "database is locked": _BUSY,
    "database table is locked": _LOCKED,
    "attempt to write a readonly database": 8,
    "disk I/O error": _IO_ERROR,
    "database disk image is malformed": 11,
    "database or disk is full": 13,
    "unable to open database file": 14,
    "locking protocol": 15,
    "authorization denied": 23,
    "file is not a database": 26,
}
_LONGEST_PAUSE = 0.002
# With no GIL, only the thread that made a statement frees it, so `close` could leave the file open.
_CACHED_STATEMENTS = 0 if sysconfig.get_config_var("Py_GIL_DISABLED") else 16


class SQLite(Database):
    errors = (sqlite3.Error,)
    max_connections = 1  # The file has one writer at a time in any case.

    def __init__(self, url: Url) -> None:
        self.timeout, self.table = url.take_timeout(), url.take_table()
        url.check_options("table", "timeout")
        if url.authority or url.path in ("", ":memory:"):
            raise url.invalid(
                "it needs a file, as in sqlite:///relative.db or sqlite:////var/lib/absolute.db"
            )
        self.path = os.path.abspath(url.path)
        self.name = f"{self.path} ({self.table})"

    def connect(self) -> _Connection:
        return _Connection(self)

    def is_outage(self, error: Exception) -> bool:
        return _code(error) not in _MISTAKES or getattr(error, "sqlite_errorcode", 0) in _PASSING


def _code(error: Exception) -> int:
    """SQLite's primary result code."""
    return (getattr(error, "sqlite_errorcode", 0) or _CODES.get(str(error), _ERROR)) & 0xFF


def _file_at(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class _Connection(Connection):
    """Opens the file when it is used, since it is closed before each fork."""

    def __init__(self, database: SQLite) -> None:
        self._database = database
        self._file: sqlite3.Connection | None = None
        self._opened: tuple[int, int] | None = None
        self._in_use = threading.RLock()
        table = f'"{database.table}"'
        self._read = f"SELECT CAST(value AS BLOB), CAST(version AS BLOB) FROM {table} WHERE id = ?"
        self._insert = f"INSERT OR IGNORE INTO {table} VALUES (?4, ?1, ?2, ?3)"
        self._update = f"""UPDATE {table} SET value = ?1, version = ?2, expires = ?3
            WHERE id = ?4 AND CAST(version AS BLOB) = ?5"""
        self._sweep = f"""DELETE FROM {table}
            WHERE rowid IN (SELECT rowid FROM {table} WHERE expires < ? LIMIT ?)"""
        with _forking:
            _connections.add(self)

    def read(self, key: str) -> Row | None:
        return next(iter(self._run(self._read, key)[1]), None)

    def replace(
        self, key: str, version: bytes | None, value: bytes, seconds: int | None
    ) -> tuple[bool, Row | None]:
        new = value, os.urandom(8)
        expires = None if seconds is None else int(time.time()) + seconds
        if version is None:
            changed, _ = self._run(self._insert, *new, expires, key)
        else:
            changed, _ = self._run(self._update, *new, expires, key, version)
        return (True, new) if changed else (False, self.read(key))

    def remove_expired(self, most: int) -> int:
        return self._run(self._sweep, int(time.time()), most)[0]

    def is_stale(self) -> bool:
        """SQLite would go on using a file that has been deleted or replaced."""
        return self._file is not None and _file_at(self._database.path) != self._opened

    def close(self) -> None:
        with self._in_use:
            if self._file is not None:
                self._file.close()
                self._file = None

    def _run(self, statement: str, *values: object) -> tuple[int, list[Any]]:
        """SQLite's own wait for a lock cannot tell a busy file from one whose holder is stuck."""
        last_change, deadline = None, 0.0
        while True:
            try:
                with self._in_use:
                    cursor = (self._file or self._open()).execute(statement, values)
                    return cursor.rowcount, cursor.fetchall()
            except sqlite3.OperationalError as error:
                self._may_have_written = _code(error) == _IO_ERROR
                if _code(error) not in (_BUSY, _LOCKED):
                    raise
                if (change := self._last_change()) != last_change:
                    last_change, deadline = change, time.monotonic() + self._database.timeout
                elif time.monotonic() > deadline:
                    raise
            time.sleep(_chance.random() * _LONGEST_PAUSE)

    def _open(self) -> sqlite3.Connection:
        path, table = self._database.path, self._database.table
        file = sqlite3.connect(
            path,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=_CACHED_STATEMENTS,
        )
        try:
            self._opened = _file_at(path)
            for statement in _SET_UP:
                file.execute(statement.format(table))
            file.execute(self._read, ("",))
        except BaseException as error:
            file.close()
            # Here that means a table with other columns. Later it is one that has been dropped.
            if isinstance(error, sqlite3.OperationalError) and _code(error) == _ERROR:
                raise StoreError(str(error)) from None
            raise
        self._file = file
        return file

    def _last_change(self) -> int:
        """Moves with each commit of another connection."""
        try:
            with self._in_use:
                return (
                    self._file.execute("PRAGMA data_version").fetchall()[0][0] if self._file else 0
                )
        except sqlite3.OperationalError:
            return 0


_chance = random.SystemRandom()
_connections: weakref.WeakSet[_Connection] = weakref.WeakSet()
_forking = threading.RLock()
_held: list[_Connection] = []


def _close_before_fork() -> None:
    """A child would believe that it had its parent's locks, even on connections of its own."""
    _forking.acquire()
    for connection in list(_connections):
        connection._in_use.acquire()
        _held.append(connection)
        connection.close()


def _release_after_fork() -> None:
    while _held:
        _held.pop()._in_use.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork,
        after_in_parent=_release_after_fork,
        after_in_child=_release_after_fork,
    )


def databases(url: Url) -> list[Database]:
    return [SQLite(url)]
