"""Sleeping through a wait that the core directs, on a thread or on an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import math
import os
import threading
from collections.abc import AsyncIterator, Callable, Generator
from typing import TYPE_CHECKING, Any, Protocol

from sluicegate import _errands

if TYPE_CHECKING:
    from sluicegate._native import Limiter

# On Windows, Ctrl-C does not interrupt a wait for a lock.
_LONGEST_SLEEP = 0.05 if os.name == "nt" else threading.TIMEOUT_MAX


class Waiter(Protocol):
    def listen(self, ring: Callable[[], object], home: int) -> None: ...

    def resume(self) -> bool | float:
        """Whether it is admitted, or else the seconds to sleep before calling this again."""

    def abandon(self) -> None: ...


def wait(waiter: Waiter) -> bool:
    bell = threading.Lock()  # Under gevent this is one that lets other greenlets run.
    bell.acquire()

    def ring() -> None:
        with contextlib.suppress(RuntimeError):  # It has been rung already.
            bell.release()

    try:
        waiter.listen(ring, 0)
        while not isinstance(answer := waiter.resume(), bool):
            bell.acquire(timeout=min(answer, _LONGEST_SLEEP))
    except BaseException:
        waiter.abandon()
        raise
    return answer


async def wait_async(waiter: Waiter, is_remote: bool) -> bool:
    loop = _errands.running_loop()
    bell = _TrioBell() if loop is None else _Bell(loop)
    waiter.listen(bell.ring, id(bell.home))
    is_asking = False
    try:
        while True:
            bell.reset()
            if is_remote:
                is_asking = loop is not None
                asking = _errands.call(waiter.resume)
                answer = await _errands.finishing(asking, lambda _: _errands.call(waiter.abandon))
                is_asking = False
            else:
                answer = waiter.resume()
            if isinstance(answer, bool):
                return answer
            await bell.sleep(answer)
    except GeneratorExit:  # The loop has gone, so nothing more can be awaited.
        waiter.abandon()
        raise
    except BaseException as error:
        if not is_remote:
            waiter.abandon()
        elif isinstance(error, Exception) or not is_asking:
            await _errands.finishing(_errands.call(waiter.abandon))
        raise


class _Bell:
    __slots__ = ("_rung", "home")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.home = loop
        self._rung = loop.create_future()

    def reset(self) -> None:
        if self._rung.done():
            self._rung = self.home.create_future()

    def ring(self) -> None:
        if _errands.running_loop() is self.home:
            self._wake()
        else:
            try:
                self.home.call_soon_threadsafe(self._wake)
            except RuntimeError:  # The loop has closed, and only this keeps its task alive.
                self._rung = self.home.create_future()

    def _wake(self) -> None:
        if not self._rung.done():
            self._rung.set_result(None)

    async def sleep(self, seconds: float) -> None:
        if seconds == 0:
            await asyncio.sleep(0)
        elif seconds == math.inf:
            await self._rung
        else:
            timer = self.home.call_later(seconds, self._wake)
            try:
                await self._rung
            finally:
                timer.cancel()


class _TrioBell:
    def __init__(self) -> None:
        import trio

        self._trio = trio
        self.home = trio.lowlevel.current_trio_token()
        self._rung = trio.Event()

    def reset(self) -> None:
        if self._rung.is_set():
            self._rung = self._trio.Event()

    def ring(self) -> None:
        with contextlib.suppress(self._trio.RunFinishedError):
            self.home.run_sync_soon(lambda: self._rung.set())

    async def sleep(self, seconds: float) -> None:
        with self._trio.move_on_after(seconds):
            await self._rung.wait()


def throttled(limiter: Limiter, function: Callable[..., Any]) -> Callable[..., Any]:
    """`@limiter`. A generator waits when it is first advanced, and holds its slot to the end."""
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"a limiter decorates a function, not {type(function).__name__}")

    def plain(*args: Any, **kwargs: Any) -> Any:
        with limiter:
            return function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with limiter:
            return (yield from function(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        async with limiter:
            return await function(*args, **kwargs)

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with limiter, contextlib.aclosing(function(*args, **kwargs)) as items:
            async for item in items:
                yield item

    kinds: list[tuple[Callable[[object], bool], Callable[..., Any]]] = [
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isasyncgenfunction, async_generator),
        (inspect.isgeneratorfunction, generator),
    ]
    forms = function, type(function).__call__
    wrapper = next((wrapper for is_kind, wrapper in kinds if any(map(is_kind, forms))), plain)
    return functools.wraps(function)(wrapper)
