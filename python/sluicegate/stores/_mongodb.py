"""MongoDB, on PyMongo."""

from __future__ import annotations

import _thread
import contextlib
import os
import re
import threading
import time
import weakref
from datetime import timezone
from typing import Any
from urllib.parse import quote, urlencode

import pymongo
from dns.exception import DNSException
from pymongo import errors, uri_parser

from sluicegate._native import StoreError
from sluicegate.stores._database import Connection, Database, Row
from sluicegate.stores._mongodb_pool import add_socket, has_sockets
from sluicegate.stores._sockets import handshake_timeout, server_timeout
from sluicegate.stores._tls import REFUSALS, is_untrusted
from sluicegate.stores._url import Url

_Client = pymongo.MongoClient[dict[str, Any]]
_Shares = dict[object, bool]
"""For each of our connections on one client, whether its socket has been made yet."""
# A bad value, no permission, a failed log-in, a bad name, and a write concern that cannot be met.
_MISCONFIGURED = {2, 13, 18, 73, 79, 100}
# Atlas has this one code for a failed log-in, a missing privilege and a quota that is used up.
_ATLAS_ERROR = 8000
# After any other error of the server's own, a command has changed nothing. These are a failed
# network behind mongos, a time-out, a shutdown, and an interruption such as by an election.
_IN_DOUBT = {6, 7, 50, 64, 89, 91, 189, 202, 262, 9001, 11600, 11601, 11602}
# What PyMongo 3 called these.
_OLD_NAMES = {
    "ssl_ca_certs": "tlsCAFile",
    "ssl_certfile": "tlsCertificateKeyFile",
    "ssl_pem_passphrase": "tlsCertificateKeyFilePassword",
}
_OLD_CHECKS = {"CERT_NONE": "true", "CERT_OPTIONAL": "false", "CERT_REQUIRED": "false"}


class MongoDB(Database):
    errors = (errors.PyMongoError,)
    _replaces_expired_rows = True

    def __init__(self, url: Url) -> None:
        self.timeout, self.collection = url.take_timeout(), url.take_name("collection")
        self.database = url.options.pop("database", "") or url.path or "sluicegate"
        self._url = _for_the_driver(url)
        given = {name.lower(): value for name, value in (url.options | url.settings).items()}
        if str(given.get("w")) == "0":
            raise url.invalid("with w=0 the server would not say whether a write was made")
        self.max_connections = min(int(given.get("maxpoolsize") or 0) or 8, 8)
        self._settings: dict[str, Any] = url.settings | {
            "w": given.get("w", "majority"),
            "connectTimeoutMS": handshake_timeout(self.timeout) * 1000,
            # With `timeoutMS` instead, the driver would take a slow greeting for the length of a
            # round trip, and refuse every call for some seconds.
            "socketTimeoutMS": self.timeout * 1000,
            # The driver would wait in steps of half a second, so `connect` does the waiting.
            "serverSelectionTimeoutMS": 0,
            "timeoutMS": None,
            "readPreference": "primary",
            "retryReads": False,
            "retryWrites": False,
        }
        self._clients: dict[int, tuple[_Client, _Shares]] = {}
        self.name = f"{url.authority}/{self.database} ({self.collection})"

    def connect(self) -> _Connection:
        client, shares = self._client()
        patience = 2 * handshake_timeout(self.timeout)  # The driver has one deadline for all steps.
        _wait_for_a_primary(client, patience)
        connection = _Connection(client, shares, self)
        try:
            with pymongo.timeout(patience):
                connection.prepare()
        except BaseException as error:
            connection.close()
            if isinstance(error, errors.OperationFailure) and error.code == _ATLAS_ERROR:
                raise StoreError(str(error)) from None
            raise
        return connection

    def is_outage(self, error: Exception) -> bool:
        if isinstance(error, errors.OperationFailure):
            return error.code not in _MISCONFIGURED
        if isinstance(error, errors.ConfigurationError):  # A failure to look up its hosts, too.
            return isinstance(error.__context__, (DNSException, OSError))
        return not _is_untrusted(error)

    def _client(self) -> tuple[_Client, _Shares]:
        """Each process has its own, which holds a pool and watches the servers."""
        pid = os.getpid()
        if pid not in self._clients:
            try:
                client = _Client(self._url, connect=True, **self._settings)
            except (ValueError, TypeError, FileNotFoundError, PermissionError) as error:
                raise StoreError(str(error)) from None
            if self._clients.setdefault(pid, (client, {}))[0] is client:
                weakref.finalize(self, _close, client, pid)
            else:
                client.close()
        return self._clients[pid]


def _is_untrusted(error: Exception) -> bool:
    """PyMongo's monitor drops an error's cause, and leaves OpenSSL's code after the address."""
    code = re.match(r"(?:SSL handshake failed: )?\S+: \[SSL: (\w+)]", str(error))
    return is_untrusted(error) or (code is not None and code[1].endswith(REFUSALS))


def _wait_for_a_primary(client: _Client, seconds: float) -> None:
    """The driver would wait its whole time-out even once every server had refused it."""

    def failures() -> list[Exception | None]:
        return [it.error for it in client.topology_description.server_descriptions().values()]

    earlier, deadline = failures(), time.monotonic() + seconds
    while not client.topology_description.has_writable_server():
        latest = failures()
        causes = sorted(filter(None, latest), key=_is_untrusted, reverse=True)
        if latest and all(error is not None and error not in earlier for error in latest):
            raise causes[0]
        if time.monotonic() > deadline:
            raise causes[0] if causes else TimeoutError("it has no primary")
        # Asking has the driver look at its servers again, and returns at the first news.
        with contextlib.suppress(errors.ServerSelectionTimeoutError), pymongo.timeout(0.001):
            _ = client.is_primary


def _for_the_driver(url: Url) -> str:
    if not all(host for host, _ in url.hosts(27017)):
        raise url.invalid("it needs a host, as in mongodb://localhost/shop")
    url.drop_foreign_options()
    for old, new in _OLD_NAMES.items():
        if old in url.options:
            url.options[new] = url.options.pop(old)
    if check := _OLD_CHECKS.get(url.options.get("ssl_cert_reqs", "").removeprefix("ssl.")):
        del url.options["ssl_cert_reqs"]
        url.options["tlsAllowInvalidCertificates"] = check
    if url.options.get("ssl") in ("require", "required"):
        url.options["ssl"] = "true"
    about_replicas = ("readpreference", "maxstaleness")  # Only the primary is up to date.
    options = [it for it in url.options.items() if not it[0].lower().startswith(about_replicas)]
    try:
        if query := urlencode(options):
            uri_parser.split_options(query)  # A client would only warn, and go on without it.
    except (errors.PyMongoError, ValueError, TypeError, OSError):
        raise url.invalid(
            "its options must be collection, database, timeout or valid ones of MongoDB's own"
        ) from None
    login = f"{quote(url.user, safe='')}:{quote(url.password, safe='')}".removesuffix(":")
    scheme = "mongodb+srv" if url.scheme.endswith("+srv") else "mongodb"
    return f"{scheme}://{login}{'@' * bool(login)}{url.authority}/{quote(url.path)}?{query}"


def _close(client: _Client, pid: int) -> None:
    """The collector runs this anywhere, even inside the driver, so it hands the work on."""
    if os.getpid() != pid:
        return
    if threading.main_thread().is_alive():
        _thread.start_new_thread(client.close, ())
    else:
        client.close()


class _Connection(Connection):
    """A share in the client's pool, which has a socket for each of these."""

    def __init__(self, client: _Client, shares: _Shares, database: MongoDB) -> None:
        self._client, self._database = client, client[database.database]
        self._rows = self._database[database.collection]
        # With no `wtimeout`, a write that waits for a replica outlives its client.
        concern = client.write_concern.document
        most = max(round(server_timeout(database.timeout) * 1000), 1)
        self._concern = concern | {"wtimeout": min(concern.get("wtimeout") or most, most)}
        self._shares, self._share = shares, object()
        shares[self._share] = False

    def prepare(self) -> None:
        add_socket(self._client, len(self._shares))
        self._shares[self._share] = True
        if "expires_1" not in self._rows.index_information():
            index = {"key": {"expires": 1}, "name": "expires_1", "expireAfterSeconds": 0}
            self._database.command(
                "createIndexes", self._rows.name, indexes=[index], writeConcern=self._concern
            )

    def read(self, key: str) -> Row | None:
        return _row(self._rows.find_one(key))

    def replace(
        self, key: str, version: bytes | None, value: bytes, seconds: int | None
    ) -> tuple[bool, Row | None]:
        new = os.urandom(8)
        expires = None if seconds is None else {"$add": ["$$NOW", seconds * 1000]}
        # Choosing in the update, and not in the query, brings the row back whichever way it goes.
        is_unchanged: dict[str, Any] = {"$eq": [{"$ifNull": ["$version", None]}, version]}
        if version is None:
            has_expired = {"$lt": [{"$ifNull": ["$expires", "$$NOW"]}, "$$NOW"]}
            is_unchanged = {"$or": [is_unchanged, has_expired]}
        written = {"_id": key, "value": value, "version": new, "expires": expires}
        command = {
            "findAndModify": self._rows.name,
            "query": {"_id": key},
            "update": [{"$replaceWith": {"$cond": [is_unchanged, written, "$$ROOT"]}}],
            "upsert": version is None,
            "new": True,
            "writeConcern": self._concern,
        }
        self._may_have_written = True
        try:
            reply = self._database.command(command)
        except errors.PyMongoError as error:
            self._may_have_written = _leaves_doubt(error)
            if not isinstance(error, errors.DuplicateKeyError):
                raise
            return False, self.read(key)
        if failure := reply.get("writeConcernError"):
            raise errors.WriteConcernError(failure["errmsg"], failure["code"])
        row = _row(reply["value"])
        return row is not None and row[1] == new, row

    def now(self) -> float:
        now = self._database.command("hello")["localTime"]
        return float(now.replace(tzinfo=now.tzinfo or timezone.utc).timestamp())

    def is_stale(self) -> bool:
        return not has_sockets(self._client, sum(self._shares.copy().values()))

    def close(self) -> None:
        self._shares.pop(self._share, None)


def _leaves_doubt(error: errors.PyMongoError) -> bool:
    if isinstance(error, (errors.ServerSelectionTimeoutError, errors.WaitQueueTimeoutError)):
        return False
    reply = getattr(error, "details", None)
    if not isinstance(reply, dict) or "code" not in reply:
        return True
    return reply.get("ok") != 0 or reply["code"] in _IN_DOUBT


def _row(document: dict[str, Any] | None) -> Row | None:
    if document is None or "version" not in document:
        return None
    value = document.get("value")
    return value if isinstance(value, bytes) else b"", document["version"]


def databases(url: Url) -> list[Database]:
    return [MongoDB(url)]
