"""Driving a task on an event loop."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar, cast

from sluicegate._drive import blocking, pipelines
from sluicegate._drive.wakers import Waker, is_on_a_loop, new_waker
from sluicegate._native import PendingCall, Task

Result = TypeVar("Result")

_WAIT_FOR_UNDOING = 0.1
"""Long enough that the caller's next call usually finds its tokens back. After that, a slow store
gets its refund in the background."""


async def drive_async(task: Task[Result] | Result) -> Result:
    """Awaits the result. If it is cancelled, nothing stays charged and no slot stays held."""
    if not isinstance(task, Task):
        return task
    waker, call = new_waker(), None
    try:
        task.set_waker(waker.wake, id(waker.loop))
        step = task.poll()
        while step is not None:
            if isinstance(step, PendingCall):
                if step is not call:
                    pipelines.submit(call := step, waker)
                await waker.woken()
            elif isinstance(step, float):
                await waker.sleep(step)
            else:
                step = task.poll(await step)
                continue
            waker.reset()
            step = task.poll()
    except GeneratorExit:  # The loop has gone, so nothing more can be awaited.
        blocking.undo(task)
        raise
    except BaseException:
        task.cancel()
        await Background(task, waker).wait(_WAIT_FOR_UNDOING)
        raise
    return cast(Result, task.result)


class Background:
    """Sees through a task that only makes calls, whether or not anyone waits for it."""

    def __init__(self, task: Task[Any], waker: Waker | None = None) -> None:
        """Off the loop, as on a worker thread or once the loop has closed, it blocks instead."""
        self._error: Exception | None = None
        self._is_done = not is_on_a_loop()
        if self._is_done:
            blocking.drive(task)
            return
        self._task, self._waker = task, waker or new_waker()
        self._call: PendingCall | None = None
        self._waker.on_wake = self._resume
        self._poll()
        if not self._is_done:
            self._waker.keep_the_loop_running()

    def _resume(self) -> None:
        if not self._is_done:
            self._poll()

    def _poll(self) -> None:
        try:
            self._waker.raise_any_error()
            step = self._task.poll()
        except Exception as error:
            self._error, step = error, None
        if not isinstance(step, PendingCall):
            self._is_done = True
            self._waker.finish()
        elif step is not self._call:
            self._call = step
            pipelines.submit(step, self._waker)

    async def wait(self, seconds: float = math.inf) -> None:
        """It goes on even if the caller is cancelled."""
        if not self._is_done:
            await self._waker.finished(seconds)

    async def result(self) -> None:
        await self.wait()
        error, self._error = self._error, None
        if error is not None:
            raise error


async def finish_async(task: Task[None] | None) -> None:
    """Awaits a refund or a settlement, which goes on even if the caller is cancelled."""
    if task is not None:
        await Background(task).result()


class Lazy(Coroutine[Any, Any, Result], Generic[Result]):
    """A coroutine that is made when it is first run, so that nothing warns if it never is."""

    def __init__(self, function: Callable[[], Awaitable[Result]]) -> None:
        self._function = function
        self._steps: Generator[Any, Any, Result] | None = None

    def __await__(self) -> Generator[Any, Any, Result]:
        self._steps = self._steps or self._function().__await__()
        return self._steps

    def send(self, value: Any) -> Any:
        return self.__await__().send(value)

    def throw(self, *exception: Any) -> Any:
        return self.__await__().throw(*exception)

    def close(self) -> None:
        self.__await__().close()
