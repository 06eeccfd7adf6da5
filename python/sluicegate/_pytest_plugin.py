"""The pytest plug-in, which pytest loads by itself."""

from collections.abc import Iterator

import pytest

from sluicegate._host import testing
from sluicegate._native import ManualClock, set_test_clock

# No hook of pytest's runs before other plug-ins are imported, and one of those may make an app.
testing.mark_as_test_process()


@pytest.fixture
def sluicegate_clock() -> Iterator[ManualClock]:
    """A manual clock that every gate and limiter follows in this test, with nothing counted yet."""
    clock = ManualClock(start=1_767_225_600)  # 1 January 2026, 00:00 UTC.
    _follow(clock)
    yield clock
    _follow(None)


def _follow(clock: ManualClock | None) -> None:
    from sluicegate._gate.plan import Planner

    testing.clock = clock
    set_test_clock(clock)
    Planner.forget_all()
