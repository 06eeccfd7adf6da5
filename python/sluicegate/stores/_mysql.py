"""MySQL and MariaDB, on PyMySQL."""

from __future__ import annotations

import os
from typing import Any

import pymysql
from pymysql.constants import CLIENT, CR, ER

from sluicegate.stores._database import Connection, Database, Row
from sluicegate.stores._sockets import handshake_timeout, is_ready, server_timeout
from sluicegate.stores._tls import Mode, Tls, is_untrusted
from sluicegate.stores._url import Url

_CREATE = """CREATE TABLE IF NOT EXISTS `{}` (
    id BINARY(32) PRIMARY KEY,
    value MEDIUMBLOB NOT NULL,
    version BINARY(8) NOT NULL,
    expires BIGINT,
    INDEX (expires)
) ENGINE = InnoDB"""
# The columns are assigned in order, so `expires` has to come last.
_IF_EXPIRED = """ON DUPLICATE KEY UPDATE
    value = IF(expires < UNIX_TIMESTAMP(), %s, value),
    version = IF(expires < UNIX_TIMESTAMP(), %s, version),
    expires = IF(expires < UNIX_TIMESTAMP(), UNIX_TIMESTAMP() + %s, expires)"""
_MISCONFIGURED = {
    ER.DBACCESS_DENIED_ERROR,
    ER.ACCESS_DENIED_ERROR,
    ER.BAD_DB_ERROR,
    ER.BAD_FIELD_ERROR,
    ER.HOST_NOT_PRIVILEGED,
    ER.TABLEACCESS_DENIED_ERROR,
    ER.COLUMNACCESS_DENIED_ERROR,
    ER.WRONG_DB_NAME,
    1698,  # Access denied, with no password.
    1820,  # The password has expired.
    1862,  # The same.
    2026,  # The server has no TLS.
    2059,  # The driver lacks the way of logging in.
    3118,  # The account is locked.
    3159,  # The server insists on TLS.
    4151,  # The account is locked, on MariaDB.
}
# After any other error of the server's own, a statement has changed nothing.
_IN_DOUBT = {
    ER.SERVER_SHUTDOWN,
    ER.UNKNOWN_ERROR,  # Vitess reports a lost connection so.
    *range(ER.ABORTING_CONNECTION, ER.NET_WRITE_INTERRUPTED + 1),
    ER.ERROR_DURING_COMMIT,
    1927,  # The connection was killed.
    3100,  # Replication failed during the commit.
}


class MySQL(Database):
    errors = (pymysql.MySQLError,)
    _replaces_expired_rows = True

    def __init__(self, url: Url) -> None:
        self.timeout, self.table = url.take_timeout(), url.take_table()
        (host, port), *others = url.hosts(3306)
        if others or not url.path:
            raise url.invalid("it needs one host and a database, as in mysql://user@host/shop")
        self.tls, socket = Tls.take_from(url), url.take("unix_socket", "socket")
        self.name = f"{socket or url.authority}/{url.path} ({self.table})"
        self.settings: dict[str, Any] = {
            "host": host or "localhost",
            "port": port,
            "unix_socket": socket or (host if host.startswith("/") else None),
            "user": url.take("user") or url.user or None,
            "password": (url.take("password") or url.password).encode(),
            "database": url.path,
            "charset": url.take("charset") or "",
        }
        url.check_options("table", "timeout", "unix_socket", "charset", "ssl_mode", "ssl_ca")

    def connect(self) -> _Connection:
        return _Connection(self)

    def is_outage(self, error: Exception) -> bool:
        if is_untrusted(error) or is_untrusted(error.__context__):
            return False
        return isinstance(error, OSError) or not _MISCONFIGURED.intersection(error.args[:1])


class _Driver(pymysql.Connection):  # type: ignore[misc]
    def __init__(self, tls: Tls, **settings: Any) -> None:
        self._tls, is_off = tls, tls.mode == Mode.DISABLE
        super().__init__(ssl=tls.is_required() or None, ssl_disabled=is_off, **settings)

    def _create_ssl_ctx(self, _: object) -> Any:
        """With no CA file, PyMySQL's own context would not check the server's name."""
        return self._tls.context()

    def _request_authentication(self) -> None:
        """Before version 1.2, PyMySQL would go on without TLS."""
        if self._tls.is_required() and not self.server_capabilities & CLIENT.SSL:
            raise pymysql.OperationalError(
                CR.CR_SSL_CONNECTION_ERROR, "the URL asks for TLS, which the server does not have"
            )
        super()._request_authentication()


class _Connection(Connection):
    def __init__(self, database: MySQL) -> None:
        self._table = f"`{database.table}`"
        self._read = f"SELECT value, version FROM {self._table} WHERE id = %s"
        patience = handshake_timeout(database.timeout)
        self._connection = _Driver(
            database.tls,
            **database.settings,
            autocommit=True,
            client_flag=CLIENT.MULTI_STATEMENTS,
            connect_timeout=patience,
            read_timeout=patience,
            write_timeout=patience,
        )
        self._cursor = self._connection.cursor()
        try:
            self._set_up(database)
        except BaseException:
            if self._connection.open:
                self.close()
            raise
        self._connection._read_timeout = self._connection._write_timeout = database.timeout

    def _set_up(self, database: MySQL) -> None:
        # A statement that we stop waiting for must stop too, or each would keep a connection.
        seconds = max(int(server_timeout(database.timeout)), 1)
        waits = f"SET lock_wait_timeout = {seconds}, innodb_lock_wait_timeout = {seconds}"
        try:
            self._cursor.execute(f"{waits}; {self._read}", ("",))
            self._cursor.nextset()
        except pymysql.ProgrammingError:
            # Only a user who finds no table needs the right to make one.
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
            write = f"INSERT INTO {self._table} SET {columns}, id = %s {_IF_EXPIRED}"
            values: tuple[object, ...] = *new, seconds, key, *new, seconds
        else:
            write = f"UPDATE {self._table} SET {columns} WHERE id = %s AND version = %s"
            values = *new, seconds, key, version
        changed = self._write(f"{write}; {self._read} AND version <> %s", *values, key, new[1])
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
        self._may_have_written = True
        try:
            changed = int(self._cursor.execute(statement, values))
        except pymysql.MySQLError as error:
            code = error.args[0] if error.args else None
            # The driver's own codes lie between these, and ProxySQL's above.
            is_servers = code in range(1000, 2000) or code in range(3000, 9000)
            self._may_have_written = not is_servers or code in _IN_DOUBT
            if code != ER.LOCK_DEADLOCK:
                raise
            return None
        self._may_have_written = changed > 0
        return changed

    def _row(self) -> Row | None:
        row = self._cursor.fetchone()
        return None if row is None else (row[0], row[1])


def databases(url: Url) -> list[Database]:
    return [MySQL(url)]
