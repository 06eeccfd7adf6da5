"""Reaching Redis through the connections of a redis-py or valkey-py client."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

from sluicegate._native import StoreError
from sluicegate.stores._redis_pools import PoolRecipe


class RedisClient:
    """A client as a store. Passing the client itself is the same, with these defaults.

    It makes connections with the client's settings and credentials, but with its own time-out and
    no retries, since a call that is sent twice is charged twice.
    """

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
        else:
            self._pool = client.connection_pool
            settings = self._pool.connection_kwargs
            name = settings.get("path") or getattr(self._pool, "service_name", None)
            host = settings.get("host", "localhost"), int(settings.get("port", 6379))
            self._seeds = [(name, 0) if name else host]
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

    def _connect(self, host: str, port: int) -> _Socket:
        settings = self._pool.connection_kwargs | {
            "socket_timeout": self._timeout,
            "socket_connect_timeout": self._timeout,
            "retry": None,
            "retry_on_error": [],
            "retry_on_timeout": False,
        }
        if self._is_cluster:
            settings |= {"host": host, "port": port}
        connection, errors = self._pool.connection_class(**settings), self._errors
        try:
            connection.connect()
        except (errors.AuthenticationError, errors.ResponseError, errors.InvalidResponse) as error:
            raise StoreError(str(error).split(", with args")[0]) from None
        except (errors.ConnectionError, errors.TimeoutError) as error:
            raise (StoreError if "CERTIFICATE" in str(error) else OSError)(str(error)) from None
        return _Socket(connection, errors)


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
