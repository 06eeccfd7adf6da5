"""Making sockets for PyMongo's pool ahead of the calls that need them.

PyMongo connects inside whichever call finds its pool empty, and has no public way to add a socket.
If a release changes what this reaches into, these functions do nothing, and calls connect for
themselves.
"""

from __future__ import annotations

import contextlib
from typing import Any

import pymongo


def has_sockets(client: pymongo.MongoClient[Any], count: int) -> bool:
    """Whether a server takes writes, and each that does has this many sockets."""
    try:
        pools = _pools(client)
        return bool(pools) and all(_size(pool) >= count for pool in pools)
    except AttributeError:
        return client.topology_description.has_writable_server()


def add_socket(client: pymongo.MongoClient[Any], most: int) -> None:
    """Adds one for each server that takes writes and has fewer than `most`."""
    with contextlib.suppress(AttributeError):
        for pool in _pools(client):
            if _size(pool) < most:
                socket = pool.connect()
                with pool.lock:
                    pool.active_contexts.discard(socket.cancel_context)
                    pool.conns.appendleft(socket)


def _pools(client: pymongo.MongoClient[Any]) -> list[Any]:
    servers = list(client._topology._servers.values())
    return [server.pool for server in servers if server.description.is_writable]


def _size(pool: Any) -> int:
    """Drops idle sockets that the server has closed, since a call would replace them itself."""
    with pool.lock:
        closed = [it for it in pool.conns if it.idle_time_seconds() > 1 and it.conn_closed()]
        for socket in closed:
            pool.conns.remove(socket)
        size: int = len(pool.conns) + pool.active_sockets
    for socket in closed:
        socket.close_conn(None)
    return size
