"""Reaching Redis through the connections of a redis-py or valkey-py client."""

from __future__ import annotations

import importlib
import inspect
import ssl
from collections.abc import Callable
from typing import Any

from sluicegate._native import StoreError
from sluicegate.stores._redis_pools import PoolRecipe

_Address = tuple[str, int]
"""A host and a port, or a Unix socket's path and zero."""


class RedisClient:
    """A client as a store. Passing the client itself is the same, with these defaults.

    It makes connections with the client's settings and credentials, but with its own time-out and
    no retries, since a call that is sent twice is charged twice.
    """

    _remap: Callable[[_Address], _Address] | None = None

    def __init__(self, client: Any, *, prefix: str = "sluicegate", timeout: float = 0.4) -> None:
        self._is_cluster = hasattr(client, "get_default_node")
        if not (self._is_cluster or hasattr(client, "connection_pool")):
            raise TypeError(
                f"store must be a URL or a Database or redis-py client, not {type(client).__name__}"
            )
        if inspect.iscoroutinefunction(client.execute_command):
            raise TypeError("store must be a URL or a sync client, which serves async code too")
        self._client = client
        self._identity = repr((id(client), prefix, timeout))
        self._prefix = prefix
        self._timeout = timeout
        if self._is_cluster:
            self._pool = client.get_redis_connection(client.get_default_node()).connection_pool
            self._seeds = [(node.host, int(node.port)) for node in client.get_nodes()]
            self._remap = client.nodes_manager.address_remap
        else:
            self._pool = client.connection_pool
            self._seeds = [_address(self._pool.connection_kwargs)]
        self._db = int(self._pool.connection_kwargs.get("db") or 0)

    def __getstate__(self) -> dict[str, Any]:
        """A client cannot be pickled, and only its pool's settings are needed."""
        changes = {}
        if self._is_cluster and self._client is not None:
            changes["redis_connect_func"] = self._client.user_on_connect_func
        return vars(self) | {"_client": None, "_pool": PoolRecipe(self._pool, **changes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._identity = repr((id(self._pool), self._prefix, self._timeout))

    @property
    def _errors(self) -> Any:
        packages = (cls.__module__.split(".")[0] for cls in type(self._pool).__mro__)
        return importlib.import_module(
            f"{'valkey' if 'valkey' in packages else 'redis'}.exceptions"
        )

    @property
    def _sentinels(self) -> dict[_Address, Any]:
        """Each one's pool."""
        clients = getattr(getattr(self._pool, "sentinel_manager", None), "sentinels", ())
        pools = [client.connection_pool for client in clients]
        return {_address(pool.connection_kwargs): pool for pool in pools}

    def _find(self) -> tuple[str | None, list[_Address]]:
        """The master's name if the seeds are sentinels, and the seeds."""
        sentinels = [*self._sentinels]
        return (self._pool.service_name, sentinels) if sentinels else (None, self._seeds)

    def _connect(self, host: str, port: int, to_sentinel: bool, timeout: float) -> _Socket | str:
        """Text is an error from the server, which the core tells from an outage."""
        pool = self._sentinels[host, port] if to_sentinel else self._pool
        settings = pool.connection_kwargs | {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": None,
            "retry_on_error": [],
            "retry_on_timeout": False,
        }
        if self._is_cluster:
            # The client's own nodes, which are the seeds, have been remapped already.
            if self._remap is not None and (host, port) not in self._seeds:
                host, port = self._remap((host, port))
            settings |= {"host": host, "port": port}
        connection, errors = pool.connection_class(**settings), self._errors
        try:
            if manager := getattr(pool, "sentinel_manager", None):
                connection.connect_to((getattr(manager, "_force_master_ip", None) or host, port))
            else:
                connection.connect()
        except (errors.AuthenticationError, errors.NoPermissionError) as error:
            raise StoreError(str(error)) from None
        except errors.InvalidResponse:
            raise StoreError("what answers there is not Redis") from None
        except errors.ResponseError as error:
            return str(error)
        except errors.ConnectionError as error:
            if (
                isinstance(error.__context__, (ssl.SSLCertVerificationError, FileNotFoundError))
                and port
            ):
                raise StoreError(str(error)) from None
            raise
        connection._sock.settimeout(self._timeout)
        return _Socket(connection, errors)


def _address(settings: dict[str, Any]) -> _Address:
    if path := settings.get("path"):
        return path, 0
    return settings.get("host", "localhost"), int(settings.get("port", 6379))


class _Socket:
    """A connection's socket. The core speaks the protocol, as it does on its own sockets."""

    def __init__(self, connection: Any, errors: Any) -> None:
        self._connection = connection
        self._closed_error = errors.ConnectionError
        self.recv = connection._sock.recv
        self.sendall = connection._sock.sendall

    def is_idle(self) -> bool:
        try:
            return not self._connection.can_read(0)
        except self._closed_error:
            return False

    def __del__(self) -> None:
        self._connection.disconnect()
