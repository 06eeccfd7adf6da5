"""PostgreSQL, on psycopg's libpq layer: above that, no wait has a time-out under two seconds."""

from __future__ import annotations

import contextlib
import os
import re

import psycopg
from psycopg import pq
from psycopg.conninfo import make_conninfo

from sluicegate._native import StoreError
from sluicegate.stores._database import Connection, Database, Row
from sluicegate.stores._postgresql_login import (
    Address,
    complete,
    hosts_in,
    is_mistake,
    log_in,
    resolve,
)
from sluicegate.stores._sockets import handshake_timeout, is_ready, server_timeout
from sluicegate.stores._tls import Mode, Tls
from sluicegate.stores._url import Url

# A statement that we stop waiting for must stop too, or each would keep a connection. The setting
# is made anew in each transaction, since a pooler would hand a session's on to other clients.
_BOUNDED = "set_config('lock_timeout', '{milliseconds}', true) IS NOT NULL"
_CREATE = f"""
DO $$ BEGIN
    PERFORM {_BOUNDED};
    IF current_setting('transaction_read_only')::bool THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the server is read-only';
    END IF;
    IF to_regclass('{{table}}') IS NULL THEN
        PERFORM pg_advisory_xact_lock(hashtext('{{name}}'));
        CREATE TABLE IF NOT EXISTS {{table}} (
            id text COLLATE "C" PRIMARY KEY,
            value bytea NOT NULL,
            version bytea NOT NULL,
            expires bigint
        ) WITH (fillfactor = 70);
        CREATE INDEX IF NOT EXISTS "{{name}}_expires" ON {{table}} (expires);
    END IF;
    LOCK TABLE {{table}} IN ROW EXCLUSIVE MODE;
END $$"""
_NOW = "date_part('epoch', now())"
_EXPIRES = f"ceil({_NOW})::bigint + $4::text::bigint"
_STATEMENTS = {
    "read": "SELECT value, version FROM {table} WHERE id = $1 AND version <> $2",
    "insert": f"""INSERT INTO {{table}} AS known SELECT $1, $2, $3, {_EXPIRES} WHERE {_BOUNDED}
        ON CONFLICT (id) DO UPDATE SET value = $2, version = $3, expires = excluded.expires
        WHERE known.expires < {_NOW}""",
    "update": f"""UPDATE {{table}} SET value = $2, version = $3, expires = {_EXPIRES}
        WHERE id = $1 AND version = $5 AND {_BOUNDED}""",
    "now": "SELECT date_part('epoch', clock_timestamp())::numeric::text",
    "sweep": f"""DELETE FROM {{table}} WHERE id = ANY (ARRAY(
        SELECT id FROM {{table}} WHERE expires < floor({_NOW})::bigint
        ORDER BY expires LIMIT $1::text::bigint FOR UPDATE SKIP LOCKED))""",
}
_PREFIX = b"sluicegate_"
_NO_VERSION = b"none"
# A failure of the connection behind a proxy, and a commit whose outcome is not known.
_IN_DOUBT = ("08", "40003")


class PostgreSQL(Database):
    errors = (psycopg.Error,)
    _replaces_expired_rows = True

    def __init__(self, url: Url) -> None:
        self.timeout, name = url.take_timeout(), url.take_table()
        schema = _take_schema(url)
        place = f"{url.authority or url.options.get('host', '')}/{url.path}"
        self.name = f"{place} ({schema}.{name})" if schema else f"{place} ({name})"
        self.blanks = {
            "name": name,
            "table": f'"{schema}"."{name}"' if schema else f'"{name}"',
            "milliseconds": max(round(server_timeout(self.timeout) * 1000), 1),
        }
        self._settings = _take_settings(url)
        self._failed: dict[Address, None] = {}
        """The hosts and addresses that did not serve when they were last tried, the latest last."""

    def connect(self) -> _Connection:
        """Tries each address of each host, until one takes writes."""
        settings, failures = complete(self._settings), list[Exception]()
        patience = handshake_timeout(self.timeout)
        hosts = self._in_order(hosts_in(settings))
        for host in hosts:
            try:
                addresses = self._in_order(resolve(host))
            except OSError as error:
                addresses = []
                failures.append(error)
            for address in addresses:
                # To pass over an address that does not accept breaks off no handshake.
                is_last = (host, address) == (hosts[-1], addresses[-1])
                to_connect = patience if is_last else self.timeout
                try:
                    link = log_in(settings | address._asdict(), to_connect, patience)
                    connection = _Connection(self, link)
                except (OSError, psycopg.Error) as error:
                    failures.append(error)
                    self._note(address, has_failed=True)
                else:
                    self._note(host, address, has_failed=False)
                    return connection
            self._note(host, has_failed=True)
        mistakes = (it for it in failures if isinstance(it, StoreError) or not self.is_outage(it))
        raise next(mistakes, failures[0])

    def is_outage(self, error: Exception) -> bool:
        return not is_mistake(getattr(error, "sqlstate", None) or "")

    def _in_order(self, addresses: list[Address]) -> list[Address]:
        """So that a host which is silent does not hold up every connection."""
        ranks = {address: rank for rank, address in enumerate(self._failed)}
        return sorted(addresses, key=lambda address: ranks.get(address, -1))

    def _note(self, *addresses: Address, has_failed: bool) -> None:
        others = [address for address in self._failed if address not in addresses]
        self._failed = dict.fromkeys([*others[-100:], *(addresses if has_failed else ())])


def _take_schema(url: Url) -> str:
    """Of a search path, tables are made in the first schema. Its names are folded, as in SQL."""
    first = (url.take("current_schema", "search_path") or "").partition(",")[0].strip()
    schema = url.take("schema") or (first.strip('"') if first.startswith('"') else first.lower())
    if not re.fullmatch(r"[\w-]{0,63}", schema):
        raise url.invalid("the schema must be up to 63 letters, digits, underscores or hyphens")
    return schema


def _take_settings(url: Url) -> dict[str, str]:
    """The URL in libpq's words."""
    has_own_roots, tls = "sslrootcert" in url.options, Tls.take_from(url)
    # To libpq a CA file alone asks for nothing, but to the tools that name it otherwise it does.
    mode = tls.context_mode() if tls.ca and not has_own_roots else tls.mode
    hosts = url.hosts(5432) if url.authority else []
    given = {
        "host": ",".join(host for host, _ in hosts),
        "port": ",".join(str(port) for _, port in hosts),
        "user": url.user,
        "password": url.password,
        "dbname": url.path,
        "application_name": url.take("application_name"),
        "sslmode": None if mode is None else mode.name.lower().replace("_", "-"),
        "sslrootcert": None if tls.waives_checks and mode == Mode.REQUIRE else tls.ca,
        "sslcert": tls.cert,
        "sslkey": tls.key,
    }
    settings = {name: value for name, value in given.items() if value}
    # SQLAlchemy writes `host=a:1&host=b:2`. To libpq only the last counts, so that goes first.
    if listed := url.take_all("host")[::-1]:
        parts = [re.fullmatch(r"(?s)([^:]*):(\d+)|.*", host) for host in listed]
        settings["host"] = ",".join(it[1] or it[0] for it in parts if it)
        if any(it and it[2] for it in parts):
            settings["port"] = ",".join(it[2] or "5432" for it in parts if it)
    url.drop_foreign_options()
    try:
        make_conninfo("", **settings | url.options)
    except (psycopg.ProgrammingError, TypeError):
        raise url.invalid("its options must be table, schema, timeout or libpq's own") from None
    return settings | url.options | {"target_session_attrs": "any"}


class _Connection(Connection):
    def __init__(self, database: PostgreSQL, link: pq.abc.PGconn) -> None:
        self._pq, self._timeout = link, handshake_timeout(database.timeout)
        self._statements = {
            name: statement.format_map(database.blanks).encode()
            for name, statement in _STATEMENTS.items()
        }
        self._prepared: set[str] = set()
        self._preparing: list[str | None] = []
        """For each result that is awaited, the statement that it prepares, if it does."""
        try:
            link.nonblocking = 1
            link.enter_pipeline_mode()
            for statement in _CREATE.format_map(database.blanks), "SELECT pg_backend_pid()":
                link.send_query_params(statement.encode(), None)
                self._preparing.append(None)
            process = int(self._commit()[1].get_value(0, 0) or 0)
        except BaseException:
            link.finish()
            raise
        # A pooler makes up a process number. It may give each transaction another session, which
        # would not have the statements that we had prepared.
        self._has_own_session = process == link.backend_pid
        self._timeout = database.timeout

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
            try:
                return False, self.read(key)
            finally:
                self._may_have_written = False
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
        text, formats = self._statements[statement], [binary] * len(values)
        if not self._has_own_session:
            self._pq.send_query_params(text, [*values], None, formats, binary)
        else:
            if statement not in self._prepared:
                self._pq.send_prepare(name, text)
                self._preparing.append(statement)
            self._pq.send_query_prepared(name, [*values], formats, binary)
        self._preparing.append(None)

    def _commit(self) -> list[pq.abc.PGresult]:
        """Runs what was sent as one transaction, in one round trip."""
        preparing, self._preparing, self._may_have_written = self._preparing, [], True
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
        answers = []
        for statement, result in zip([*preparing, None], results, strict=False):
            if result.status == pq.ExecStatus.FATAL_ERROR:
                error = psycopg.errors.error_from_result(result)
                # The server has ended the transaction in good order, so it has undone it.
                self._may_have_written = (error.sqlstate or "08").startswith(_IN_DOUBT)
                raise error
            if statement:
                self._prepared.add(statement)
            else:
                answers.append(result)
        return answers[:-1]

    def _wait(self, *, to_write: bool) -> None:
        if not is_ready(self._pq.socket, self._timeout, to_write=to_write):
            raise TimeoutError("timed out")


def _row(result: pq.abc.PGresult) -> Row | None:
    if not result.ntuples:
        return None
    return result.get_value(0, 0) or b"", result.get_value(0, 1) or b""


def databases(url: Url) -> list[Database]:
    return [PostgreSQL(url)]
