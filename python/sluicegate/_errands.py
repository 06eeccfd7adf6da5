"""Awaiting a remote store. Calls that wait at the same time share a round trip and a thread."""

from __future__ import annotations

import asyncio
import contextlib
import os
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar, cast

from sluicegate._native import Errand, run_errands

Result = TypeVar("Result")
_Batch = list[tuple[Errand, "asyncio.Future[None]"]]

# While the server works on one batch, the loop can work on the answers to another.
_TRIPS_AT_ONCE = 2
_FULL_BATCH = 50


@cache
def _threads() -> ThreadPoolExecutor:
    """Not the loop's own, where a decision could queue behind the app's slow work."""
    return ThreadPoolExecutor(16, thread_name_prefix="sluicegate")


class _Courier:
    """Gathers one loop's errands."""

    def __init__(self) -> None:
        self.waiting: _Batch = []
        self.trips = 0

    def depart(self) -> None:
        if self.waiting and self.trips < _TRIPS_AT_ONCE:
            batch, self.waiting = self.waiting, []
            self.trips += 1
            try:
                _threads().submit(self.travel, batch)
            except RuntimeError:  # The interpreter is exiting, and starts no more threads.
                self.travel(batch)

    def travel(self, batch: _Batch) -> None:
        failure = None
        try:
            run_errands([errand for errand, future in batch if not future.cancelled()])
        except Exception as error:
            failure = error
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            batch[0][1].get_loop().call_soon_threadsafe(self.arrive, batch, failure)

    def arrive(self, batch: _Batch, failure: Exception | None) -> None:
        self.trips -= 1
        self.depart()
        for _, future in batch:
            if not future.done():
                future.set_exception(failure) if failure else future.set_result(None)


_couriers: weakref.WeakKeyDictionary[object, _Courier] = weakref.WeakKeyDictionary()
_background: set[asyncio.Task[None]] = set()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)
    os.register_at_fork(after_in_child=_couriers.clear)


async def call(method: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Calls a native method that may use a remote store, and never blocks the loop."""
    errand = Errand()
    while (result := errand.attempt(method, args, kwargs or None)) is errand:
        if (loop := running_loop()) is None:
            await in_thread(run_errands, [errand])
            continue
        courier = _couriers.get(loop) or _couriers.setdefault(loop, _Courier())
        future = loop.create_future()
        courier.waiting.append((errand, future))
        if len(courier.waiting) == 1:
            loop.call_soon(courier.depart)
        elif len(courier.waiting) == _FULL_BATCH:
            courier.depart()
        await future
    return cast(Result, result)


async def finishing(
    work: Coroutine[Any, Any, Result],
    undo: Callable[[Result], Awaitable[object]] | None = None,
) -> Result:
    """Awaits work that goes on if the caller is cancelled, and whose result `undo` then gets."""
    if running_loop() is None:
        import anyio

        with anyio.CancelScope(shield=True):
            return await work
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:

        async def finish() -> None:
            with contextlib.suppress(Exception):  # Nobody is left to tell.
                result = await task
                if undo is not None:
                    await undo(result)

        in_background(finish())
        raise


def in_background(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.get_running_loop().create_task(work)
    _background.add(task)  # The loop holds its tasks only weakly.
    task.add_done_callback(_background.discard)


async def in_thread(function: Callable[..., Result], *args: Any) -> Result:
    if loop := running_loop():
        return await loop.run_in_executor(_threads(), partial(function, *args))
    import anyio.to_thread

    return await anyio.to_thread.run_sync(function, *args)


def without_waiting(work: Coroutine[Any, Any, Result]) -> Result:
    """Runs a coroutine that has no need to suspend, so that sync code can share its logic."""
    try:
        work.send(None)
    except StopIteration as finished:
        return cast(Result, finished.value)
    work.close()
    raise TypeError("in sync code, a limit's callable that awaits must be `async def`")


def running_loop() -> asyncio.AbstractEventLoop | None:
    """In a coroutine, `None` means Trio, on which Starlette also runs through AnyIO."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
