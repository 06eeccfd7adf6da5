"""What a task needs of asyncio or Trio: sleeping until a time, or until something wakes it."""

from __future__ import annotations

import asyncio
import contextlib
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

_LONGEST_SHUTDOWN = 2.0
"""How long a loop that is ending waits for refunds, whatever the store's time-out."""

running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
"""In a coroutine, `None` means Trio, on which Starlette also runs through AnyIO."""


def is_on_a_loop() -> bool:
    if running_loop() is None and (trio := sys.modules.get("trio")):
        with contextlib.suppress(RuntimeError):
            return trio.lowlevel.current_trio_token() is not None
    return running_loop() is not None


def new_waker() -> Waker:
    loop = running_loop()
    return _TrioWaker() if loop is None else _AsyncioWaker(loop)


class Waker(ABC):
    loop: Any
    call_soon: Callable[..., object]
    """Has the loop call a function. It is safe on any thread, and raises if the loop has ended."""
    error: Exception | None = None
    """What a store's driver has raised, for the caller to raise in turn."""
    on_wake: Callable[[], None] | None = None
    """Called in place of ending a sleep, once the task is in the background."""

    def wake(self) -> None:
        """Safe on any thread."""
        if running_loop() is self.loop:
            return self.wake_here()
        try:
            self.call_soon(self.wake_here)
        except RuntimeError:
            self._forget_the_sleeper()
        return None

    def wake_here(self) -> None:
        """For the loop's own thread."""
        (self.on_wake or self._end_sleep)()

    def reset(self) -> None:
        """Comes between a sleep and the next poll."""
        self._forget_the_sleeper()
        self.raise_any_error()

    def raise_any_error(self) -> None:
        if self.error is not None:
            error, self.error = self.error, None
            raise error

    def finish(self) -> None:
        """The task in the background is done."""
        self.on_wake = None
        self._end_sleep()

    @abstractmethod
    def _end_sleep(self) -> None: ...

    @abstractmethod
    def _forget_the_sleeper(self) -> None: ...

    @abstractmethod
    def woken(self) -> Awaitable[object]: ...

    @abstractmethod
    def sleep(self, seconds: float) -> Awaitable[object]: ...

    @abstractmethod
    def keep_the_loop_running(self) -> None:
        """Has a loop that shuts down wait for `finish` first."""

    @abstractmethod
    def finished(self, seconds: float) -> Awaitable[object]:
        """Waits for `finish`, after `keep_the_loop_running`."""


class _AsyncioWaker(Waker):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.call_soon = loop, loop.call_soon_threadsafe
        self._woken: asyncio.Future[None] | None = None
        self._is_awake = False

    def _end_sleep(self) -> None:
        self._is_awake = True
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def _forget_the_sleeper(self) -> None:
        self._woken, self._is_awake = None, False

    def woken(self) -> asyncio.Future[None]:
        woken: asyncio.Future[None] = self.loop.create_future()
        self._woken = woken
        if self._is_awake:
            woken.set_result(None)
        return woken

    def sleep(self, seconds: float) -> Awaitable[None]:
        if seconds == 0:
            return asyncio.sleep(0)
        return self.woken() if seconds == math.inf else self._sleep_at_most(seconds)

    async def _sleep_at_most(self, seconds: float) -> None:
        timer = self.loop.call_later(seconds, self._end_sleep)
        try:
            await self.woken()
        finally:
            timer.cancel()

    def keep_the_loop_running(self) -> None:
        # As `asyncio.run` ends it cancels every task, but it waits for generators to close.
        async def until_finished() -> AsyncGenerator[None]:
            with contextlib.suppress(GeneratorExit):
                yield
            if not finished.done():
                await asyncio.wait([finished], timeout=_LONGEST_SHUTDOWN)

        def run_to_the_next_stop(_: object = None) -> None:
            with contextlib.suppress(StopIteration, StopAsyncIteration):
                if not generator.ag_running:  # type: ignore[attr-defined]
                    generator.asend(None).send(None)

        self._forget_the_sleeper()
        finished, generator = self.woken(), until_finished()
        run_to_the_next_stop()
        finished.add_done_callback(run_to_the_next_stop)
        self._finished = finished

    def finished(self, seconds: float) -> Awaitable[object]:
        return asyncio.wait([self._finished], timeout=None if seconds == math.inf else seconds)


class _TrioWaker(Waker):
    def __init__(self) -> None:
        import trio

        self._trio = trio
        self.loop = trio.lowlevel.current_trio_token()
        self.call_soon = self.loop.run_sync_soon
        self._woken = trio.Event()

    def _end_sleep(self) -> None:
        self._woken.set()

    def _forget_the_sleeper(self) -> None:
        self._woken = self._trio.Event()

    def woken(self) -> Awaitable[None]:
        return self._woken.wait()

    async def sleep(self, seconds: float) -> None:
        with self._trio.move_on_after(seconds):
            await self._woken.wait()

    def keep_the_loop_running(self) -> None:
        self._forget_the_sleeper()
        self._trio.lowlevel.spawn_system_task(self.finished, _LONGEST_SHUTDOWN)

    async def finished(self, seconds: float) -> None:
        with self._trio.CancelScope(deadline=self._trio.current_time() + seconds, shield=True):
            await self._woken.wait()
