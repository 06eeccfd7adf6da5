"""The thread that probes a store which is down, or renews leases on it."""

import atexit
import threading
from collections.abc import Callable

_REPEAT_EVERY = 0.1


def repeat(task: Callable[[], bool]) -> None:
    """On one of Python's threads, which under gevent is a greenlet like the callers'."""
    exiting = threading.Event()

    def run() -> None:
        while not task() and not exiting.wait(_REPEAT_EVERY):
            pass
        atexit.unregister(stop)

    def stop() -> None:
        exiting.set()
        thread.join()

    thread = threading.Thread(target=run, name="sluicegate", daemon=True)
    atexit.register(stop)
    thread.start()
