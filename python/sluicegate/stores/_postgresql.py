"""PostgreSQL, on psycopg's libpq layer: above that, no wait has a time-out under two seconds."""

from __future__ import annotations

import contextlib
import os
import re

import psycopg
from psycopg import pq
from psycopg.conninfo import make_conninfo

from sluicegate.stores._database import Connection, Database, Row
from sluicegate.stores._sockets import is_ready
from sluicegate.stores._url import Url

# A statement that we stop waiting for must stop too, or each would keep a connection. The setting
# is made anew in each transaction, since a pooler would hand a session's on to other clients.
_BOUNDED = "set_config('lock_timeout', '{milliseconds}', true) IS NOT NULL"
_CREATE = f"""
DO $$ BEGIN
    PERFORM {_BOUNDED};
    IF to_regclass('"{{table}}"') IS NULL THEN
        PERFORM pg_advisory_xact_lock(hashtext('{{table}}'));
        CREATE TABLE IF NOT EXISTS "{{table}}" (
            id text COLLATE "C" PRIMARY KEY,
            value bytea NOT NULL,
            version bytea NOT NULL,
            expires bigint
        ) WITH (fillfactor = 70);
        CREATE INDEX IF NOT EXISTS "{{table}}_expires" ON "{{table}}" (expires);
    END IF;
    LOCK TABLE "{{table}}" IN ROW EXCLUSIVE MODE;
END $$"""
_NOW = "date_part('epoch', now())"
_EXPIRES = f"ceil({_NOW})::bigint + $4::text::bigint"
_STATEMENTS = {
    "read": 'SELECT value, version FROM "{table}" WHERE id = $1 AND version <> $2',
    "insert": f"""INSERT INTO "{{table}}" SELECT $1, $2, $3, {_EXPIRES} WHERE {_BOUNDED}
        ON CONFLICT DO NOTHING""",
    "update": f"""UPDATE "{{table}}" SET value = $2, version = $3, expires = {_EXPIRES}
        WHERE id = $1 AND version = $5 AND {_BOUNDED}""",
    "now": "SELECT date_part('epoch', clock_timestamp())::numeric::text",
    "sweep": f"""DELETE FROM "{{table}}" WHERE id = ANY (ARRAY(
        SELECT id FROM "{{table}}" WHERE expires < floor({_NOW})::bigint
        ORDER BY expires LIMIT $1::text::bigint FOR UPDATE SKIP LOCKED))""",
}
_PREFIX = b"sluicegate_"
_NO_VERSION = b"none"
# Not supported, bad data, a pooler that loses statements, no login, database, schema or right.
_MISCONFIGURED = ("0A", "22", "26", "28", "3D", "3F", "42")
# libpq gives no code for a failure to connect.
_REFUSED = re.compile(
    r"authentication|password|does not exist|pg_hba|permission denied|not permitted|certificate"
    r"|invalid |does not support SSL|unrecognized|unsupported"
)


class PostgreSQL(Database):
    errors = (psycopg.Error,)

    def __init__(self, url: Url) -> None:
        self.timeout, self.table = url.take_timeout(), url.take_table()
        self._hosts = url.hosts(5432) if url.authority else []
        given = {"user": url.user, "password": url.password, "dbname": url.path}
        self._settings = {name: value for name, value in given.items() if value} | url.options
        try:
            self._conninfo()
        except psycopg.ProgrammingError:
            raise url.invalid("its options must be table, timeout or libpq's own") from None
        self.name = f"{url.authority or url.options.get('host', '')}/{url.path} ({self.table})"

    def connect(self) -> _Connection:
        hosts = self._hosts
        try:
            return _Connection(self, self._conninfo())
        except TimeoutError:
            self._hosts = hosts[1:] + hosts[:1]  # libpq would never get past a silent host.
            raise

    def is_outage(self, error: Exception) -> bool:
        if code := getattr(error, "sqlstate", None):
            # A table that has gone is made again when the store is probed.
            return code == "42P01" or not code.startswith(_MISCONFIGURED)
        return not _REFUSED.search(str(error))

    def _conninfo(self) -> str:
        place = {
            "host": ",".join(host for host, _ in self._hosts),
            "port": ",".join(str(port) for _, port in self._hosts),
        }
        return make_conninfo("", **(place if self._hosts else {}) | self._settings)


class _Connection(Connection):
    def __init__(self, database: PostgreSQL, conninfo: str) -> None:
        self._timeout = database.timeout
        blanks = {"table": database.table, "milliseconds": round(database.timeout * 1000)}
        self._pq = pq.PGconn.connect_start(conninfo.encode())
        status: int = pq.PollingStatus.WRITING
        while self._pq.status not in (pq.ConnStatus.OK, pq.ConnStatus.BAD):
            self._wait(to_write=status == pq.PollingStatus.WRITING)
            status = self._pq.connect_poll()
        if self._pq.status == pq.ConnStatus.BAD:
            raise psycopg.OperationalError(self._pq.error_message.decode(errors="replace"))
        self._pq.nonblocking = 1
        self._pq.enter_pipeline_mode()
        self._pq.send_query_params(_CREATE.format_map(blanks).encode(), None)
        for name, statement in _STATEMENTS.items():
            self._pq.send_prepare(_PREFIX + name.encode(), statement.format_map(blanks).encode())
        self._commit()

    def read(self, key: str) -> Row | None:
        while True:
            self._send("read", key.encode(), _NO_VERSION)
            with contextlib.suppress(psycopg.errors.SerializationFailure):
                return _row(self._commit()[0])

    def replace(
        self, key: str, version: bytes | None, value: bytes, seconds: int | None
    ) -> tuple[bool, Row | None]:
        new = value, os.urandom(8)
        values = key.encode(), *new, None if seconds is None else b"%d" % seconds
        if version is None:
            self._send("insert", *values)
        else:
            self._send("update", *values, version)
        self._send("read", key.encode(), new[1])
        try:
            written, other = self._commit()
        except psycopg.errors.SerializationFailure:  # How a stricter isolation level says no.
            return False, self.read(key)
        return (True, new) if written.command_tuples else (False, _row(other))

    def now(self) -> float:
        self._send("now")
        return float(self._commit()[0].get_value(0, 0) or b"")

    def remove_expired(self, most: int) -> int:
        self._send("sweep", b"%d" % most)
        try:
            return self._commit()[0].command_tuples or 0
        except psycopg.errors.SerializationFailure:
            return 0

    def is_stale(self) -> bool:
        return is_ready(self._pq.socket, 0)

    def close(self) -> None:
        self._pq.finish()

    def _send(self, statement: str, *values: bytes | None) -> None:
        name, binary = _PREFIX + statement.encode(), pq.Format.BINARY
        self._pq.send_query_prepared(name, [*values], [binary] * len(values), binary)

    def _commit(self) -> list[pq.abc.PGresult]:
        """Runs what was sent as one transaction, in one round trip."""
        self._pq.pipeline_sync()
        while self._pq.flush():
            self._wait(to_write=True)
            self._pq.consume_input()
        results: list[pq.abc.PGresult] = []
        while not results or results[-1].status != pq.ExecStatus.PIPELINE_SYNC:
            if self._pq.status == pq.ConnStatus.BAD:
                raise ConnectionError("it closed the connection")
            if self._pq.is_busy():
                self._wait(to_write=False)
                self._pq.consume_input()
            elif (result := self._pq.get_result()) is not None:
                results.append(result)
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
        return results[:-1]

    def _wait(self, *, to_write: bool) -> None:
        if not is_ready(self._pq.socket, self._timeout, to_write=to_write):
            raise TimeoutError("timed out")


def _row(result: pq.abc.PGresult) -> Row | None:
    if not result.ntuples:
        return None
    return result.get_value(0, 0) or b"", result.get_value(0, 1) or b""


def databases(url: Url) -> list[Database]:
    return [PostgreSQL(url)]
