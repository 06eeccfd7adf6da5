"""Tests share no budget with each other's processes, or with a server that runs beside them."""

import os
import shutil

import pytest
from support.programs import outside_tests
from support.workers import APPS, UVICORN, statuses

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these need fork")

LAUNCH_TWICE = """
import multiprocessing, pytest, uvicorn
from support.servers import free_port, is_listening, wait_for
from support.workers import statuses

@pytest.mark.parametrize("method", ["fork", "fork", "spawn", "spawn", "forkserver", "forkserver"])
@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_server_of_its_own(method, is_imported_first):
    if is_imported_first:
        import served
    port = free_port()
    server = multiprocessing.get_context(method).Process(
        target=uvicorn.run, args=["served:asgi"], kwargs={"port": port, "log_level": "error"}
    )
    server.start()
    try:
        wait_for(lambda: is_listening(port))
        assert statuses(port, 110)[200] == 100
    finally:
        server.kill()
"""

USE_THE_WHOLE_BUDGET = """
import time, unittest, served

class One(unittest.TestCase):
    def test_budget(self):
        time.sleep(0.5)  # So that the other worker takes the other class.
        client = served.wsgi.test_client()
        for path in ["/", "/limiter", "/named"]:
            assert sum(client.get(path).status_code == 200 for _ in range(110)) == 100, path

class Two(One):
    pass

if __name__ == "__main__":
    unittest.main()
"""

A_POOL_IN_A_TEST = """
import multiprocessing, pytest, sluicegate

limiter = sluicegate.Limiter("10/hour")

def job(key):
    return limiter.allow(key)

@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_it_has_one_budget(method):
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert job(method) + sum(pool.map(job, [method] * 30)) == 10
"""


@pytest.mark.parametrize(
    ("tests", "command"),
    [
        (LAUNCH_TWICE, "-m pytest"),
        (A_POOL_IN_A_TEST, "-m pytest"),
        (USE_THE_WHOLE_BUDGET, "-m pytest -k One"),
        (USE_THE_WHOLE_BUDGET, "-m pytest -k One -p no:sluicegate"),
        (USE_THE_WHOLE_BUDGET, "-m pytest -n 2 --dist each -k One"),
        (USE_THE_WHOLE_BUDGET, "-m unittest -k One"),
        (USE_THE_WHOLE_BUDGET, "test_app.py One"),
        (USE_THE_WHOLE_BUDGET, "-m django test -k One --settings settings"),
        (USE_THE_WHOLE_BUDGET, "-m django test --parallel 2 --settings settings"),
        (USE_THE_WHOLE_BUDGET, "spawning.py test --parallel 2 --settings settings"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_tests_do_not_share_a_budget(tests, command, folder, serve):
    spawning = """
        import multiprocessing, django.core.management
        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            django.core.management.execute_from_command_line()
    """
    folder.write(test_app=tests, settings="SECRET_KEY = 'x'", spawning=spawning)
    shutil.copy(APPS / "served.py", folder.path)
    env = outside_tests(PYTHONPATH=str(APPS.parent))
    development = serve(UVICORN.replace("asgi", "wsgi --interface wsgi"), cwd=folder.path, env=env)
    assert statuses(development.port, 30)[200] == 30
    with folder.start(*command.split(), env=env) as runner:
        output = "".join(runner.communicate())
    assert runner.returncode == 0, output
    assert statuses(development.port, 80)[200] == 70
