"""Reaching a PostgreSQL server through libpq, and telling a mistake from an outage on the way."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import glob
import os
import re
import socket
import ssl
import sys
from collections.abc import Callable
from typing import NamedTuple

import psycopg
from psycopg import pq
from psycopg.conninfo import make_conninfo

from sluicegate._native import StoreError
from sluicegate.stores._sockets import is_ready

# Not supported, bad data, no login, no database, no schema, and no right or no such name.
_MISTAKES = ("0A", "22", "28", "3D", "3F", "42")
# A table that has gone is made again when the store is probed, and a statement is prepared again.
_PASSING = ("42P01", "42P05")
# Poolers give one of these codes to every error of their own.
_CODES_OF_POOLERS = (None, "08P01", "XX000")
_SERVERS_ERROR = re.compile(r"[^\s:]+:  (?:([0-9A-Z]{5}): )?")
# Neither libpq nor a pooler has codes for these. Each is matched only at the very start of the
# reason, which is fixed text, so that no host, user or database can pass for one.
_MISTAKES_WITH_NO_CODE = re.compile(
    r"(password|SASL|certificate|\"trust\") authentication failed|no such (database|user)"
    r"|(database|role) \".*\" does not exist|no pg_hba\.conf entry|login rejected|SSL required"
    r"|unsupported startup parameter|server does not support SSL|server certificate for "
    r"|SSL error: (certificate verify failed|\S+ alert (unknown ca|certificate|bad certificate))"
    r"|root certificate file|could not (open|read|load) (root certificate|certificate|private key)"
    r"|could not get home directory|certificate (present|does not match)|private key file"
    r"|channel binding (is )?required|authentication method requirement"
)
_VERBOSE = 2


class Address(NamedTuple):
    """As libpq's settings. A name with no `hostaddr` has yet to be resolved."""

    host: str
    hostaddr: str
    port: str


def is_mistake(sqlstate: str) -> bool:
    return sqlstate.startswith(_MISTAKES) and sqlstate not in _PASSING


def complete(settings: dict[str, str]) -> dict[str, str]:
    """Adds the hosts that come from the environment or a service file, and the system's CAs."""
    # libpq fills in its defaults, and then stops at this value before it resolves any name.
    stopped = pq.PGconn.connect_start(_conninfo(settings | {"target_session_attrs": "?"}))
    found = {it.keyword.decode(): os.fsdecode(it.val or b"") for it in stopped.info}
    stopped.finish()
    settings = settings | {name: found[name] for name in Address._fields}
    own_roots = found["sslrootcert"] not in ("", "system") or (
        not found["sslrootcert"] and os.path.exists(_default_roots())
    )
    if found["sslmode"] == "verify-full" and not own_roots:
        # The OpenSSL in psycopg's wheel does not know where this system keeps them.
        roots = ssl.get_default_verify_paths().cafile or found["sslrootcert"]
        settings |= {"sslmode": "verify-full", "sslrootcert": roots}
    return settings


def hosts_in(settings: dict[str, str]) -> list[Address]:
    hosts, addresses, ports = (settings[name].split(",") for name in Address._fields)
    count = max(len(hosts), len(addresses))
    columns = [it * count if it == [""] else it for it in (hosts, addresses)]
    columns.append(ports * count if len(ports) == 1 else ports)
    if any(len(column) != count for column in columns):
        raise StoreError("its lists of hosts, addresses and ports differ in length")
    if not all(re.fullmatch(r"\s*\d{0,5}\s*", port) for port in ports):
        raise StoreError("its port is not a number")
    return [Address(*(it.strip() for it in row)) for row in zip(*columns, strict=True)]


def resolve(address: Address) -> list[Address]:
    """libpq would hold the GIL while it did this."""
    host = address.host
    if address.hostaddr or not host or os.path.isabs(host) or host.startswith("@"):
        return [address]
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise StoreError("its host is not a valid name") from None
    return [address._replace(hostaddr=it) for it in dict.fromkeys(str(it[4][0]) for it in found)]


def log_in(settings: dict[str, str], to_connect: float, for_a_step: float) -> pq.abc.PGconn:
    """Connects to one address, within these time-outs. A mistake raises `StoreError`."""
    connection = pq.PGconn.connect_start(_conninfo(settings))
    try:
        if connection.status == pq.ConnStatus.BAD:
            error = StoreError if _is_invalid(settings) else psycopg.OperationalError
            raise error(connection.error_message.decode(errors="replace"))
        _ask_for_codes(connection)
        status: int = pq.PollingStatus.WRITING
        while status != pq.PollingStatus.OK:
            seconds = to_connect if connection.status == pq.ConnStatus.STARTED else for_a_step
            if not is_ready(
                connection.socket, seconds, to_write=status == pq.PollingStatus.WRITING
            ):
                raise TimeoutError("timed out")
            # libpq names the server before it tries it, so what it adds from here is the reason.
            earlier = len(connection.error_message)
            if (status := connection.connect_poll()) == pq.PollingStatus.FAILED:
                raise _failure(connection, earlier)
    except BaseException:
        connection.finish()
        raise
    return connection


def _failure(connection: pq.abc.PGconn, reason_at: int) -> Exception:
    reason, code = connection.error_message[reason_at:].decode(errors="replace"), None
    if from_server := _SERVERS_ERROR.match(reason):
        reason, code = reason[from_server.end() :], from_server[1]
    if code in _CODES_OF_POOLERS:
        is_lasting = connection.needs_password or bool(_MISTAKES_WITH_NO_CODE.match(reason))
    else:
        is_lasting = is_mistake(code or "")
    message = re.sub(r"(?m)^LOCATION: .*", "", connection.error_message.decode(errors="replace"))
    return StoreError(message) if is_lasting else psycopg.OperationalError(message)


def _is_invalid(settings: dict[str, str]) -> bool:
    """Whether libpq refuses the settings themselves. It is given a socket that cannot exist."""
    nowhere = {"host": os.path.join(os.path.abspath(__file__), "none"), "hostaddr": ""}
    return pq.PGconn.ping(_conninfo(settings | nowhere)) == pq.Ping.NO_ATTEMPT


def _conninfo(settings: dict[str, str]) -> bytes:
    return make_conninfo("", **settings).encode()


def _default_roots() -> str:
    if sys.platform == "win32":
        return os.path.expandvars(r"%APPDATA%\postgresql\root.crt")
    return os.path.expanduser("~/.postgresql/root.crt")


def _ask_for_codes(connection: pq.abc.PGconn) -> None:
    """Only a verbose message has a failed log-in's SQLSTATE, and psycopg cannot ask for one."""
    if set_verbosity := _find_set_verbosity():
        set_verbosity(ctypes.c_void_p(connection.pgconn_ptr), _VERBOSE)


@functools.cache
def _find_set_verbosity() -> Callable[[ctypes.c_void_p, int], int] | None:
    """It has to come from the very libpq that psycopg has loaded."""
    if pq.__impl__ == "python":
        files = [sys.modules["psycopg.pq._pq_ctypes"].pq._name]
    else:
        # A library's symbols include those of what it links to, except on Windows.
        module = sys.modules[pq.PGconn.__module__].__file__ or ""
        files = [module, *glob.glob(f"{glob.escape(os.path.dirname(module))}.libs/libpq*.dll")]
    for file in files:
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.CDLL(file).PQsetErrorVerbosity
    return None
