"""The same tests where the system tells less: gVisor has no flags in /proc, and macOS no /proc."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these sandboxes need Linux")

HERE = Path(__file__).parent
IN_BOTH = [
    "test_a_pool_has_one_budget_with_its_parent and Pool",
    "test_so_do_workers_whose_parent_imports_it_late_or_never",
    "test_a_fork_for_each_job_and_the_next_run",
    "test_one_process_makes_no_file",
    "test_a_program_removes_its_files_as_it_exits",
    "test_killed_programs_do_not_pile_up",
    "test_four_workers_admit_the_limit_once and (threads or uvicorn or lazy)",
    "test_django_under_threads",
    "test_usage_is_kept_when_the_only_worker_is_replaced",
    "test_tenant_apps_are_never_matched_by_their_order",
    "test_a_process_on_its_own_gives_each_new_app_a_fresh_count",
]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("system", ["gVisor", "no /proc"])
def test_budgets_are_shared_there_too(system, sandbox):
    chosen = " or ".join(f"({test})" for test in IN_BOTH)
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-k", chosen]
    done = subprocess.run(
        [*sandbox(system), sys.executable, "-m", "pytest", HERE, *options],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
