"""The threads that connect to a store, probe one that is down, and renew leases."""

import threading
from collections.abc import Callable


def start(work: Callable[[], None], seconds: float) -> bool:
    """Returns whether the work has started. Waits up to `seconds` for its end, or its error.

    Under gevent the thread is a greenlet, like the callers'.
    """
    errors: list[BaseException] = []

    def run() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="sluicegate", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The interpreter is exiting, or has too many threads.
        return False
    if seconds:
        thread.join(seconds)
        if errors:
            raise errors.pop()
    return True
