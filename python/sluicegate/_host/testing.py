"""Telling test processes from others, so that tests share no budget with anything else."""

import os
import sys

from sluicegate._host import process
from sluicegate._native import ManualClock

_RUNNER = "SLUICEGATE_TEST_RUNNER"
"""A test process puts its id in this variable, for the processes that its tests start."""

clock: ManualClock | None = None
"""While a test has set this, every gate follows it, in memory of that test's own."""

_test_process = 0
"""In a forked child, this is still the id of the test process that it came from."""


def mark_as_test_process() -> None:
    global _test_process
    _test_process = os.getpid()
    os.environ[_RUNNER] = str(_test_process)


def is_test_process() -> bool:
    if _test_process != os.getpid() and (
        _is_django_worker() or (not _test_process and _is_running_tests())
    ):
        mark_as_test_process()
    return _test_process == os.getpid()


def is_in_a_test_run() -> bool:
    """True of a test process, and of everything that its tests start."""
    return is_test_process() or _RUNNER in os.environ or "PYTEST_CURRENT_TEST" in os.environ


def test_process() -> int | None:
    """The id of the test process that this one is, or was started from."""
    if is_test_process():
        return os.getpid()
    text = os.environ.get(_RUNNER, "")
    return int(text) if text.isdecimal() else None


def is_starting_test_processes() -> bool:
    """Django's parallel runner starts them just as a program starts its workers."""
    suite = getattr(sys.modules.get("django.test.runner"), "ParallelTestSuite", None)
    if suite is None or _is_django_worker():
        return False
    import traceback

    return any(frame.f_code is suite.run.__code__ for frame, _ in traceback.walk_stack(None))


def _is_django_worker() -> bool:
    return bool(getattr(sys.modules.get("django.test.runner"), "_worker_id", 0))


def _is_running_tests() -> bool:
    """For the runners other than pytest, whose plug-in marks the process."""
    if getattr(sys.modules.get("unittest.signals"), "_results", None):
        return True
    if process.is_spawned():
        return False
    # These tell before the first test runs, while the app is being imported.
    main = sys.modules.get("__main__")
    script = os.path.basename(getattr(main, "__file__", None) or "")
    return (
        getattr(getattr(main, "__spec__", None), "name", "") == "unittest.__main__"
        or ("test" in script and (hasattr(main, "unittest") or hasattr(main, "TestCase")))
        or (sys.argv[1:2] == ["test"] and "django.core.management" in sys.modules)
        or ("_pytest.runner" in sys.modules and "PYTEST_CURRENT_TEST" in os.environ)
    )
