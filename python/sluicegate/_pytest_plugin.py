"""The pytest plug-in, which pytest loads by itself."""

import os
from collections.abc import Iterator

import pytest

from sluicegate import ManualClock
from sluicegate._gate.process import TEST_RUNNER


def pytest_configure() -> None:
    os.environ[TEST_RUNNER] = str(os.getpid())


@pytest.fixture
def sluicegate_clock() -> Iterator[ManualClock]:
    """A manual clock that every gate follows during this test, with nothing counted yet."""
    from sluicegate._gate import storage
    from sluicegate._gate.plan import Planner

    clock = storage.test_clock = ManualClock(start=1_767_225_600)  # 1 January 2026, 00:00 UTC.
    Planner.forget_all()
    yield clock
    storage.test_clock = None
    Planner.forget_all()
