"""Memcached, on pymemcache."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import Any

from pymemcache import MemcacheClientError, MemcacheError, MemcacheUnknownCommandError
from pymemcache.client.base import Client

from sluicegate._native import StoreError
from sluicegate.stores._database import Connection, Database, Row
from sluicegate.stores._sockets import handshake_timeout, is_ready
from sluicegate.stores._tls import Tls, is_untrusted
from sluicegate.stores._url import Url

# The server takes a longer expiry for a date, which has to fit in 31 bits.
_LONGEST_SPAN = 30 * 86400
_LAST_DATE = 2**31 - 1
_DATE_MARGIN = 3600
# These replies mean that nothing was stored. A proxy's own errors leave that open.
_NOT_STORED = (
    b"NOT_STORED",
    b"EXISTS",
    b"NOT_FOUND",
    b"SERVER_ERROR out of memory",
    b"SERVER_ERROR object too large",
)


class Memcached(Database):
    errors = (MemcacheError,)
    _replaces_expired_rows = True
    clock_error = 2.1  # It counts whole seconds, from a start that it rounded, and ticks late.

    def __init__(
        self,
        server: tuple[str, int] | str,
        prefix: str,
        timeout: float,
        tls: Tls,
        settings: dict[str, Any],
    ) -> None:
        self.server, self.prefix, self.timeout = server, prefix, timeout
        self.tls, self.settings = tls, settings
        place = server if isinstance(server, str) else "{}:{}".format(*server)
        self.name = f"{place} ({prefix})"

    def connect(self) -> _Connection:
        return _Connection(self)

    def is_outage(self, error: Exception) -> bool:
        return not is_untrusted(error)


class _Connection(Connection):
    def __init__(self, database: Memcached) -> None:
        self._prefix, patience = database.prefix, handshake_timeout(database.timeout)
        settings = database.settings | {"timeout": patience, "connect_timeout": patience}
        if database.tls.is_required():
            settings.setdefault("tls_context", database.tls.context())
        self._client = Client(database.server, no_delay=True, **settings)
        try:
            stats = self._client.stats()
        except MemcacheUnknownCommandError:
            raise ConnectionError(
                "it turned the connection away, as it does when it has too many"
            ) from None
        except MemcacheClientError as error:  # A server that wants a log-in says so with this.
            raise StoreError(f"it refuses our commands: {error}") from None
        if not stats.keys() >= {b"pid", b"time", b"uptime"}:
            self._client.close()
            raise StoreError("its stats do not give its process and time, as Memcached's do")
        # A server that restarts hands out the same CAS numbers again, so a version names its run.
        self._run = b"%d.%d:" % (stats[b"pid"], stats[b"time"] - stats[b"uptime"])
        self._clock_offset = stats[b"time"] - int(time.monotonic())
        self._socket = self._client.sock
        self._socket.settimeout(database.timeout)
        self._replies = self._socket.makefile("rb")

    def read(self, key: str) -> Row | None:
        self._socket.sendall(f"gets {self._prefix}:{key}\r\n".encode())
        return self._row()

    def replace(
        self, key: str, version: bytes | None, value: bytes, seconds: int | None
    ) -> tuple[bool, Row | None]:
        """The driver has no way to send a write and a read together, which halves the trips."""
        name = f"{self._prefix}:{key}".encode()
        item = b"%s 0 %d %d" % (name, self._expiry(seconds), len(value))
        if version is None:
            write = b"add " + item
        elif version.startswith(self._run):
            write = b"cas %s %s" % (item, version.removeprefix(self._run))
        else:
            self._may_have_written = False
            return False, self.read(key)
        self._may_have_written = True
        self._socket.sendall(b"%s\r\n%s\r\ngets %s\r\n" % (write, value, name))
        line = self._replies.readline()
        self._may_have_written = not line.startswith(_NOT_STORED)
        reply = _words(line, b"STORED", b"NOT_STORED", b"EXISTS", b"NOT_FOUND")
        return reply == [b"STORED"], self._row()

    def now(self) -> float:
        return float(self._client.stats()[b"time"] + 1)

    def is_stale(self) -> bool:
        return is_ready(self._socket.fileno(), 0)

    def close(self) -> None:
        # A forked child has a copy of the socket, which would keep the connection open.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._replies.close()
        self._client.close()

    def _expiry(self, seconds: int | None) -> int:
        """Zero means never. An item can go a second early."""
        if seconds is None:
            return 0
        if seconds < _LONGEST_SPAN:
            return seconds + 1
        date: int = self._clock_offset + int(time.monotonic()) + seconds + _DATE_MARGIN
        return date if date <= _LAST_DATE else 0

    def _row(self) -> Row | None:
        if (header := _words(self._replies.readline(), b"VALUE", b"END")) == [b"END"]:
            return None
        _, _, _, length, cas = header
        if cas == b"0":
            raise StoreError("it has CAS turned off; start it without -C")
        value = self._replies.read(int(length) + 2)[:-2]
        _words(self._replies.readline(), b"END")
        return value, self._run + cas


def _words(line: bytes, *expected: bytes) -> list[bytes]:
    if not line.endswith(b"\r\n"):
        raise ConnectionError("it closed the connection")
    if (words := line.split()) and words[0] in expected:
        return words
    raise MemcacheError(line[:100].decode(errors="replace"))


def databases(url: Url) -> list[Database]:
    timeout, prefix = url.take_timeout(), url.take_name("prefix")
    tls = Tls.take_from(url)
    url.check_options("prefix", "timeout", "ssl_mode", "ssl_ca")
    if url.user or url.password:
        raise url.invalid("logging in is not supported")
    servers: list[tuple[str, int] | str] = [*url.hosts(11211)]
    if url.path and not url.authority:
        servers = [f"/{url.path}"]
        if tls.is_required():
            raise url.invalid("TLS needs a host, and not a socket's path")
    elif url.path or not all(host for host, _ in url.hosts(11211)):
        raise url.invalid("write memcached://host:11211,host2 or memcached:///path/to/socket")
    return [Memcached(server, prefix, timeout, tls, url.settings) for server in servers]
