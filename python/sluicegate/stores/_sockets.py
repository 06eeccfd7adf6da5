"""How long to wait on a driver's socket, and a way that gevent can patch and Ctrl-C can end."""

import select


def handshake_timeout(timeout: float) -> float:
    """How long each step of connecting may take. It is done in the background, and a server holds
    a handshake that is broken off against the client."""
    return max(timeout, 5)


def server_timeout(timeout: float) -> float:
    """How long the server may wait on our behalf, so that its answer still comes in time."""
    return 0.75 * timeout


def is_ready(socket: int, seconds: float, *, to_write: bool = False) -> bool:
    """Whether there is something to read, or with `to_write` also room to write."""
    if not hasattr(select, "poll"):
        return any(select.select([socket], [socket] * to_write, [socket], seconds))
    poll = select.poll()  # `select` cannot take a descriptor above 1023.
    poll.register(socket, select.POLLIN | select.POLLOUT * to_write)
    return bool(poll.poll(seconds * 1000))
