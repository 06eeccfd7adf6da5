"""Driving a task on a thread or a greenlet."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from sluicegate._native import Batch, PendingCall, Task

Result = TypeVar("Result")

# On Windows, Ctrl-C does not interrupt a wait for a lock.
_LONGEST_SLEEP = 0.05 if os.name == "nt" else threading.TIMEOUT_MAX

_sleepers: set[int] = set()
"""A thread that begins to wait while it sleeps is in a signal handler."""


def without_waiting(work: Awaitable[Result]) -> Result:
    """Runs a coroutine that has no need to suspend, so that sync code can share its logic."""
    steps = work.__await__()
    try:
        next(steps)
    except StopIteration as finished:
        return cast(Result, finished.value)
    steps.close()
    raise TypeError("in sync code, a limit's callable cannot wait for anything")


def drive(
    task: Task[Result] | Result, resolve: Callable[[Awaitable[Any]], object] = without_waiting
) -> Result:
    """Blocks until there is a result. `resolve` does the same for an awaitable of the app's."""
    if not isinstance(task, Task):
        return task
    asleep = threading.Lock()  # Under gevent this is one that lets other greenlets run.
    asleep.acquire()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # It has been woken already.
            asleep.release()

    try:
        task.set_waker(wake, 0, goes_first=threading.get_ident() in _sleepers)
        step = task.poll()
        while step is not None:
            if isinstance(step, float):
                _sleep(asleep, step)
                step = task.poll()
            elif isinstance(step, PendingCall):
                make_calls([step], task)
                step = task.poll()
            else:
                step = task.poll(resolve(step))
    except BaseException:
        undo(task)
        raise
    return cast(Result, task.result)


def _sleep(asleep: threading.Lock, seconds: float) -> None:
    try:
        _sleepers.add(threading.get_ident())
        asleep.acquire(timeout=min(seconds, _LONGEST_SLEEP))
    finally:
        _sleepers.discard(threading.get_ident())


def undo(task: Task[Any]) -> None:
    """Gives back what the task has charged, unless another caller has its call in flight."""
    task.cancel()
    with contextlib.suppress(Exception):  # The caller has an error to raise already.
        while isinstance(step := task.poll(), PendingCall) and not step.is_in_flight:
            make_calls([step], task)


def make_calls(calls: list[PendingCall], task: Task[Any] | None = None) -> None:
    """Blocks until the calls, which are on one store and may be `task`'s, have their answers."""
    batch, monkey = Batch(calls, None), sys.modules.get("gevent.monkey")
    if not (monkey and monkey.is_module_patched("socket") and calls):
        return batch.finish()
    import gevent

    # In a greenlet of its own, the batch outlives a caller that is killed or times out.
    worker = gevent.spawn(_finish_cooperatively, batch, calls[0].is_native)
    try:
        error = worker.get()
    except BaseException:
        if task is not None:
            worker.link(lambda _: undo(task))
        raise
    if error is not None:
        raise error
    return None


def _finish_cooperatively(batch: Batch, is_native: bool) -> Exception | None:
    """Returns any error of the driver's, which gevent would print if it were raised."""
    import gevent.socket

    while isinstance(step := batch.advance(), tuple):
        with contextlib.suppress(TimeoutError):  # The batch keeps the time itself.
            gevent.socket.wait_read(step[0].fileno(), step[1])
    try:
        if not step:
            # A Python driver's sockets are gevent's already, where ours would block every greenlet.
            gevent.get_hub().threadpool.apply(batch.finish) if is_native else batch.finish()
    except Exception as error:
        return error
    return None
