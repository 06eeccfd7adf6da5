"""Waiting on a driver's socket, in a way that gevent can patch and Ctrl-C can end."""

import select


def is_ready(socket: int, seconds: float, *, to_write: bool = False) -> bool:
    """Whether there is something to read, or with `to_write` also room to write."""
    if not hasattr(select, "poll"):
        return any(select.select([socket], [socket] * to_write, [socket], seconds))
    poll = select.poll()  # `select` cannot take a descriptor above 1023.
    poll.register(socket, select.POLLIN | select.POLLOUT * to_write)
    return bool(poll.poll(seconds * 1000))
