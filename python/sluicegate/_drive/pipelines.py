"""Taking an event loop's calls to a remote store. Calls that wait together go in one batch."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

from sluicegate._drive.wakers import Waker, running_loop
from sluicegate._native import Batch, PendingCall, Socket

Result = TypeVar("Result")
_Queue = dict[PendingCall, Waker]

_FULL_BATCH = 50
"""A batch of this size goes at once, so that the server works while the loop makes the next."""
_TICK = 0.1
_CAN_WATCH_SOCKETS = os.name == "posix"  # Windows's default loop has no `add_reader`.


def submit(call: PendingCall, waker: Waker) -> None:
    """Wakes `waker` once the call has its answer."""
    loop, store = running_loop(), call.store_id
    if loop is None or not (_CAN_WATCH_SOCKETS and call.is_native):
        return _ThreadPipeline.submit(store, call, waker)
    if (pipeline := _on_loops.get(key := (id(loop), store, call.group))) is None:
        max_batches = call.max_batches if call.group is None else 1
        pipeline = _on_loops[key] = _LoopPipeline(loop, max_batches)
    return pipeline.submit(call, waker)


class _LoopPipeline:
    """For a store whose sockets the loop can watch. Only making a connection takes a thread.

    Setting up a reader and a timer costs a third of a call, so both are kept from call to call.
    A signal handler may raise anywhere in here, and the timer then takes up what was left undone.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, max_batches: int) -> None:
        self._loop, self._max_batches = loop, max_batches
        self._queue: _Queue = {}
        self._in_flight: dict[Batch, _Queue] = {}
        self._expects_a_lone_call = True
        self._watched: dict[int, Socket] = {}
        self._waiting: dict[int, Batch] = {}
        self._has_timer = False

    def submit(self, call: PendingCall, waker: Waker) -> None:
        if not self._has_timer:
            self._set_timer()
        self._queue[call] = waker
        if (self._expects_a_lone_call and not self._in_flight) or len(self._queue) == _FULL_BATCH:
            self._send()
        elif len(self._queue) == 1:
            self._loop.call_soon(self._send)

    def _send(self) -> None:
        if self._queue and len(self._in_flight) < self._max_batches:
            self._expects_a_lone_call = len(self._queue) == 1 and not self._in_flight
            batch = Batch([*self._queue], None)
            self._in_flight[batch], self._queue = self._queue, {}
            self._advance(batch)

    def _advance(self, batch: Batch) -> None:
        step = batch.advance()
        if step is True:
            _wake_all(self._in_flight.get(batch, {}).values())
            self._in_flight.pop(batch, None)
            self._send()
        elif step is False:
            _start_thread(partial(self._finish_on_a_thread, batch, self._in_flight[batch]))
        elif step is not None:
            socket, seconds = step
            self._waiting[number := socket.fileno()] = batch
            if number not in self._watched:
                self._loop.add_reader(number, self._resume, number)
                self._watched[number] = socket
            if seconds < _TICK:
                self._loop.call_later(seconds, self._advance, batch)

    def _resume(self, number: int) -> None:
        if batch := self._waiting.pop(number, None):
            self._advance(batch)
        else:  # It is idle or closed, or a thread is using it.
            self._loop.remove_reader(number)
            self._watched.pop(number, None)

    def _set_timer(self) -> None:
        self._loop.call_later(_TICK, self._tick)
        self._has_timer = True

    def _tick(self) -> None:
        """Lets go of the sockets. Each batch then finds out whether its time is up."""
        self._has_timer = False
        if self._queue or self._in_flight:
            self._set_timer()
        self._waiting.clear()
        for number in [*self._watched]:
            self._resume(number)
        for batch in [*self._in_flight]:
            self._advance(batch)
        self._send()

    def _finish_on_a_thread(self, batch: Batch, queue: _Queue) -> None:
        _finish(batch, queue.values())
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._advance, batch)


class _Stopwatch:
    """Times a wait for the store, which the app's own computing is not, though it holds the GIL."""

    def __init__(self) -> None:
        self._started, self._computed = time.monotonic(), time.process_time()

    def seconds(self) -> float:
        passed = time.monotonic() - self._started
        # A fifth always counts, so that the queue of a busy process is bounded too.
        return max(passed - (time.process_time() - self._computed), passed / 5)


class _ThreadPipeline:
    """For a store that has to block. Its threads go from batch to batch, however busy a loop is."""

    def __init__(self, store: int) -> None:
        self._store = store
        self._queues = OrderedDict[int | None, tuple[_Queue, _Stopwatch]]()
        self._in_flight: set[int] = set()
        """The groups that have a batch in flight."""
        self._threads = 0

    @staticmethod
    def submit(store: int, call: PendingCall, waker: Waker) -> None:
        with _lock:
            self = _on_threads.get(store) or _on_threads.setdefault(store, _ThreadPipeline(store))
            is_new = call.group not in self._queues and call.group not in self._in_flight
            if call.group not in self._queues:
                self._queues[call.group] = {}, _Stopwatch()
            self._queues[call.group][0][call] = waker
            if not is_new or self._threads == call.max_batches:
                return
            self._threads += 1
        _start_thread(self._work)

    def _work(self) -> None:
        group = None
        while taken := self._take_next(group):
            group, queue, queued = taken
            _finish(Batch([*queue], queued.seconds()), queue.values())
            by_loop: dict[object, list[Waker]] = {}
            for waker in queue.values():
                by_loop.setdefault(waker.loop, []).append(waker)
            for wakers in by_loop.values():
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    wakers[0].call_soon(_wake_all, wakers)

    def _take_next(self, ended: int | None) -> tuple[int | None, _Queue, _Stopwatch] | None:
        """With `None`, the calling thread has to stop."""
        with _lock:
            self._in_flight.discard(ended)
            for group in self._queues:
                if group not in self._in_flight:
                    self._in_flight.update(() if group is None else [group])
                    return group, *self._queues.pop(group)
            self._threads -= 1
            if not self._threads:
                del _on_threads[self._store]
        return None


def _finish(batch: Batch, wakers: Iterable[Waker]) -> None:
    try:
        batch.finish()
    except Exception as error:
        for waker in wakers:
            waker.error = error


def _wake_all(wakers: Iterable[Waker]) -> None:
    for waker in wakers:
        waker.wake_here()


@cache
def _executor() -> ThreadPoolExecutor:
    """Not the loop's own, where a decision could queue behind the app's slow work."""
    return ThreadPoolExecutor(256, thread_name_prefix="sluicegate")


def _start_thread(work: Callable[[], None]) -> None:
    try:
        _executor().submit(work)
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        work()


async def in_thread(function: Callable[..., Result], *args: Any) -> Result:
    if loop := running_loop():
        return await loop.run_in_executor(_executor(), function, *args)
    import trio

    return await trio.to_thread.run_sync(function, *args)


_lock = threading.Lock()
_on_threads: dict[int, _ThreadPipeline] = {}
_on_loops = weakref.WeakValueDictionary[object, _LoopPipeline]()
"""A loop keeps its own pipelines alive, for as long as it has anything to do for them."""


def _start_anew() -> None:
    global _lock
    _lock = threading.Lock()
    _on_threads.clear()
    _on_loops.clear()
    _executor.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)
