"""MongoDB, on PyMongo."""

from __future__ import annotations

import _thread
import os
import threading
import weakref
from concurrent import futures
from datetime import timezone
from typing import Any
from urllib.parse import quote, urlencode

import pymongo
from pymongo import errors, uri_parser

from sluicegate.stores._database import Connection, Database, Row
from sluicegate.stores._url import Url

_Client = pymongo.MongoClient[dict[str, Any]]
# A bad value, no permission, a failed log-in, a bad name, and a write concern that cannot be met.
_MISCONFIGURED = {2, 13, 18, 73, 79, 100, 8000}
_LONG_ENOUGH_TO_CONNECT = 2


class MongoDB(Database):
    errors = (errors.PyMongoError,)

    def __init__(self, url: Url) -> None:
        self.timeout, self.collection = url.take_timeout(), url.take_name("collection")
        self.database = url.options.pop("database", "") or url.path or "sluicegate"
        self._url = _for_the_driver(url)
        given = {name.lower(): value for name, value in (url.options | url.settings).items()}
        if str(given.get("w")) == "0":
            raise url.invalid("with w=0 the server would not say whether a write was made")
        self._settings: dict[str, Any] = url.settings | {
            "w": given.get("w", "majority"),
            "connectTimeoutMS": self.timeout * 1000,
            "socketTimeoutMS": self.timeout * 1000,
            # The driver would wait in steps of half a second, so `connect` does the waiting.
            "serverSelectionTimeoutMS": 0,
            "timeoutMS": None,
            "readPreference": "primary",
            "retryReads": False,
            "retryWrites": False,
        }
        self._clients: dict[int, _Client] = {}
        self.name = f"{url.authority}/{self.database} ({self.collection})"

    def connect(self) -> _Connection:
        ready: futures.Future[_Connection] = futures.Future()

        def prepare() -> None:
            try:
                # Its threads start here: on some Pythons they would inherit the deadline below.
                client = self._client()
                with pymongo.timeout(max(self.timeout, _LONG_ENOUGH_TO_CONNECT)):
                    ready.set_result(_Connection(client, self))
            except Exception as error:
                ready.set_exception(error)

        # It goes on if we give up, so a server that is slow to log in to is ready the next time.
        threading.Thread(target=prepare, name="sluicegate", daemon=True).start()
        if not futures.wait([ready], self.timeout).done:
            raise TimeoutError(self._last_error() or "timed out")
        return ready.result()

    def is_outage(self, error: Exception) -> bool:
        if isinstance(error, errors.OperationFailure):
            return error.code not in _MISCONFIGURED
        if isinstance(error, errors.ConfigurationError):  # A failure to look up its hosts, too.
            return any(cause in str(error) for cause in ("lifetime expired", "nameservers failed"))
        is_about_a_file = isinstance(error, (FileNotFoundError, PermissionError))
        return not (is_about_a_file or "CERTIFICATE_VERIFY_FAILED" in str(error))

    def _client(self) -> _Client:
        """Each process has its own, which holds a pool and watches the servers."""
        pid = os.getpid()
        if pid not in self._clients:
            try:
                client = _Client(self._url, connect=True, **self._settings)
            except (ValueError, TypeError) as error:
                raise errors.ConfigurationError(str(error)) from None
            weakref.finalize(self, _close, client, pid)
            self._clients.setdefault(pid, client)
        return self._clients[pid]

    def _last_error(self) -> Exception | None:
        client = self._clients.get(os.getpid())
        servers = client.topology_description.server_descriptions().values() if client else ()
        return next((server.error for server in servers if server.error), None)


def _for_the_driver(url: Url) -> str:
    if not all(host for host, _ in url.hosts(27017)):
        raise url.invalid("it needs a host, as in mongodb://localhost/shop")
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
    return f"{url.scheme}://{login}{'@' * bool(login)}{url.authority}/{quote(url.path)}?{query}"


def _close(client: _Client, pid: int) -> None:
    """The collector runs this anywhere, even inside the driver, so it hands the work on."""
    if os.getpid() != pid:
        return
    if threading.main_thread().is_alive():
        _thread.start_new_thread(client.close, ())
    else:
        client.close()


class _Connection(Connection):
    def __init__(self, client: _Client, database: MongoDB) -> None:
        self._client, self._database = client, client[database.database]
        self._rows = self._database[database.collection]
        self._concern = client.write_concern.document
        if "expires_1" not in self._rows.index_information():
            self._rows.create_index("expires", expireAfterSeconds=0)

    def read(self, key: str) -> Row | None:
        return _row(self._rows.find_one(key))

    def replace(
        self, key: str, version: bytes | None, value: bytes, seconds: int | None
    ) -> tuple[bool, Row | None]:
        new = os.urandom(8)
        expires = None if seconds is None else {"$add": ["$$NOW", seconds * 1000]}
        # Choosing in the update, and not in the query, brings the row back whichever way it goes.
        is_unchanged = {"$eq": [{"$ifNull": ["$version", None]}, version]}
        written = {"_id": key, "value": value, "version": new, "expires": expires}
        command = {
            "findAndModify": self._rows.name,
            "query": {"_id": key},
            "update": [{"$replaceWith": {"$cond": [is_unchanged, written, "$$ROOT"]}}],
            "upsert": version is None,
            "new": True,
            "writeConcern": self._concern,
        }
        try:
            reply = self._database.command(command)
        except errors.DuplicateKeyError:
            return False, self.read(key)
        if failure := reply.get("writeConcernError"):
            raise errors.WriteConcernError(failure["errmsg"], failure["code"])
        row = _row(reply["value"])
        return row is not None and row[1] == new, row

    def now(self) -> float:
        time = self._database.command("hello")["localTime"]
        return float(time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp())

    def is_stale(self) -> bool:
        return not self._client.topology_description.has_writable_server()


def _row(document: dict[str, Any] | None) -> Row | None:
    if document is None or "version" not in document:
        return None
    value = document.get("value")
    return value if isinstance(value, bytes) else b"", document["version"]


def databases(url: Url) -> list[Database]:
    return [MongoDB(url)]
