"""Running a coroutine on each kind of event loop, and waiting on one for a condition."""

import asyncio
import sys
import time

import pytest

from sluicegate._drive import pipelines


def _on_uvloop(main):
    return pytest.importorskip("uvloop").run(main)


each_loop = pytest.mark.parametrize(
    "run", [asyncio.run, *[_on_uvloop] * (sys.platform != "win32")], ids=lambda run: run.__name__
)


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        await asyncio.sleep(0.001)


async def until_no_call_is_under_way():
    """An answer takes a few rounds of the loop to reach its task, which may then call again."""
    quiet_rounds = 0
    while quiet_rounds < 5:
        await asyncio.sleep(0 if quiet_rounds else 0.001)
        on_loops = pipelines._on_loops.values()
        is_busy = pipelines._on_threads or any(
            it._queue or it._in_flight for it in on_loops if it._loop.is_running()
        )
        quiet_rounds = 0 if is_busy else quiet_rounds + 1
