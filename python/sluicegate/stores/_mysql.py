"""MySQL and MariaDB, on PyMySQL."""

from __future__ import annotations

import math
import os
import ssl
from typing import Any, ClassVar

import pymysql
from pymysql.constants import CLIENT, ER

from sluicegate.stores._database import Connection, Database, Row
from sluicegate.stores._sockets import is_ready
from sluicegate.stores._url import Url

_CREATE = """CREATE TABLE IF NOT EXISTS `{}` (
    id BINARY(32) PRIMARY KEY,
    value MEDIUMBLOB NOT NULL,
    version BINARY(8) NOT NULL,
    expires BIGINT,
    INDEX (expires)
) ENGINE = InnoDB"""
_OPTIONS = ("unix_socket", "charset", "ssl_ca", "ssl_cert", "ssl_key")
_SWITCHES = ("ssl_verify_cert", "ssl_verify_identity", "ssl_disabled")
_MISCONFIGURED = {
    ER.DBACCESS_DENIED_ERROR,
    ER.ACCESS_DENIED_ERROR,
    ER.BAD_DB_ERROR,
    ER.BAD_FIELD_ERROR,
    ER.HOST_NOT_PRIVILEGED,
    ER.TABLEACCESS_DENIED_ERROR,
    ER.COLUMNACCESS_DENIED_ERROR,
    1698,  # Access denied, with no password.
    1820,  # The password has expired.
    1862,  # The same.
    2026,  # The server has no TLS.
    2059,  # The driver lacks the way of logging in.
    3159,  # The server insists on TLS.
}


class MySQL(Database):
    errors = (pymysql.MySQLError,)

    def __init__(self, url: Url) -> None:
        self.timeout, self.table = url.take_timeout(), url.take_table()
        url.check_options("table", "timeout", others=_OPTIONS + _SWITCHES)
        (host, port), *others = url.hosts(3306)
        if others or not url.path:
            raise url.invalid("it needs one host and a database, as in mysql://user@host/shop")
        self.settings: dict[str, Any] = {
            "host": host or "localhost",
            "port": port,
            "user": url.user or None,
            "password": url.password.encode(),
            "database": url.path,
            **url.options,
        }
        for name in self.settings.keys() & _SWITCHES:
            if self.settings[name].lower() not in ("true", "false"):
                raise url.invalid(f"{name} must be true or false")
            self.settings[name] = self.settings[name].lower() == "true"
        self.name = f"{url.options.get('unix_socket', url.authority)}/{url.path} ({self.table})"

    def connect(self) -> _Connection:
        return _Connection(self)

    def is_outage(self, error: Exception) -> bool:
        if isinstance(getattr(error, "original_exception", None), ssl.SSLCertVerificationError):
            return False
        # A socket's errors come wrapped, so this one is about a certificate's file.
        if isinstance(error, (FileNotFoundError, PermissionError, ssl.SSLError)):
            return False
        return isinstance(error, OSError) or not _MISCONFIGURED.intersection(error.args[:1])


class _Driver(pymysql.Connection):  # type: ignore[misc]
    _contexts: ClassVar[dict[str, ssl.SSLContext]] = {}

    def _create_ssl_ctx(self, options: dict[str, Any]) -> Any:
        """Loading the system's certificates for each connection would use up the time-out."""
        if options.get("ca") or options.get("cert"):  # These files may be replaced.
            return super()._create_ssl_ctx(options)
        if (name := repr(options)) not in self._contexts:
            self._contexts[name] = super()._create_ssl_ctx(options)
        return self._contexts[name]


class _Connection(Connection):
    def __init__(self, database: MySQL) -> None:
        self._table = f"`{database.table}`"
        self._read = f"SELECT value, version FROM {self._table} WHERE id = %s"
        # A statement that we stop waiting for must stop too, or each would keep a connection.
        waits = "SET lock_wait_timeout = {0}, innodb_lock_wait_timeout = {0}"
        self._connection = _Driver(
            **database.settings,
            autocommit=True,
            client_flag=CLIENT.MULTI_STATEMENTS,
            init_command=waits.format(math.ceil(database.timeout)),
            connect_timeout=database.timeout,
            read_timeout=database.timeout,
            write_timeout=database.timeout,
        )
        self._cursor = self._connection.cursor()
        try:
            self.read("")  # Only a user who finds no table needs the right to create one.
        except pymysql.ProgrammingError:
            self._cursor.execute(_CREATE.format(database.table))

    def read(self, key: str) -> Row | None:
        self._cursor.execute(self._read, (key,))
        return self._row()

    def replace(
        self, key: str, version: bytes | None, value: bytes, seconds: int | None
    ) -> tuple[bool, Row | None]:
        new = value, os.urandom(8)
        columns = "value = %s, version = %s, expires = UNIX_TIMESTAMP() + %s"
        if version is None:
            write = f"INSERT INTO {self._table} SET {columns}, id = %s"
            write += " ON DUPLICATE KEY UPDATE id = id"
        else:
            write = f"UPDATE {self._table} SET {columns} WHERE id = %s AND version = %s"
        values = *new, seconds, key, *([] if version is None else [version]), key, new[1]
        changed = self._write(f"{write}; {self._read} AND version <> %s", *values)
        if changed is None:
            return False, self.read(key)
        self._cursor.nextset()
        return (True, new) if changed else (False, self._row())

    def now(self) -> float:
        self._cursor.execute("SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))")
        return int(self._cursor.fetchall()[0][0]) / 1e6

    def remove_expired(self, most: int) -> int:
        sweep = f"DELETE FROM {self._table} WHERE expires < UNIX_TIMESTAMP() ORDER BY expires"
        return self._write(f"{sweep} LIMIT %s", most) or 0

    def is_stale(self) -> bool:
        return is_ready(self._connection._sock.fileno(), 0)

    def close(self) -> None:
        self._connection.close()

    def _write(self, statement: str, *values: object) -> int | None:
        """How many rows changed, or `None` if the server undid the write to end a deadlock."""
        try:
            return int(self._cursor.execute(statement, values))
        except pymysql.OperationalError as error:
            if error.args[0] != ER.LOCK_DEADLOCK:
                raise
            return None

    def _row(self) -> Row | None:
        row = self._cursor.fetchone()
        return None if row is None else (row[0], row[1])


def databases(url: Url) -> list[Database]:
    return [MySQL(url)]
