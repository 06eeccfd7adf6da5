"""One budget across real servers' workers, with no option given."""

import contextlib
import glob
import http.client
import os
import random
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.servers import wait_for

from sluicegate._native import shared_path_prefixes

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these servers need Unix")

APPS = Path(__file__).parent / "apps"
GUNICORN = "gunicorn served:wsgi -b 127.0.0.1:{port} -w 4"
UVICORN = "uvicorn served:asgi --port {port} --no-access-log"
UWSGI = f"uwsgi --http-socket 127.0.0.1:{{port}} -H {sys.prefix} -w served:wsgi -p 4 --need-app"
GRANIAN = "granian --port {port} --workers 4"


def get(port, path="/"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()
    except (OSError, http.client.HTTPException):
        return None, b""
    finally:
        connection.close()


def in_parallel(port, path, requests):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda _: get(port, path), range(requests)))


def statuses(port, requests):
    return Counter(status for status, _ in in_parallel(port, "/", requests))


def workers(port, at_least, besides=()):
    seen = set()

    def enough():
        seen.update(int(body) for status, body in in_parallel(port, "/worker", 16) if status == 200)
        return len(seen - set(besides)) >= at_least

    wait_for(enough)
    return seen - set(besides)


def store_files(master):
    return glob.glob(f"{shared_path_prefixes()[0]}running-app-*.{master}.*")


@pytest.mark.parametrize(
    "command",
    [
        GUNICORN,
        f"{GUNICORN} --threads 4",
        f"{GUNICORN} -k gevent",
        f"{GUNICORN} --preload",
        f"{GUNICORN} --max-requests 60",
        f"{UVICORN} --workers 4",
        f"{UWSGI} --master",
        f"{UWSGI} --master --lazy-apps",
        f"{UWSGI} --lazy-apps",
        f"{GRANIAN} --interface asgi served:asgi",
        f"{GRANIAN} --interface wsgi served:wsgi",
    ],
    ids=lambda command: " ".join(word for word in command.split() if "/" not in word),
)
def test_four_workers_admit_the_limit_once(command, serve):
    port = serve(command, cwd=APPS).port
    are_threads = "granian" in command and sysconfig.get_config_var("Py_GIL_DISABLED")
    workers(port, 1 if are_threads else 4)
    assert statuses(port, 300) == {200: 100, 429: 200}


@pytest.mark.parametrize(
    "command",
    [GUNICORN, f"{UVICORN} --workers 2", f"{UWSGI} --master"],
    ids=lambda command: command.split()[0],
)
def test_usage_is_kept_through_a_reload_and_the_death_of_every_worker(command, serve):
    server = serve(command, cwd=APPS)
    count = 2 if "uvicorn" in command else 4
    first = workers(server.port, count)
    assert statuses(server.port, 40) == {200: 40}
    server.process.send_signal(signal.SIGHUP)
    second = workers(server.port, count, besides=first)
    wait_for(lambda: not any(Path(f"/proc/{pid}").exists() for pid in first))
    for pid in second:
        os.kill(pid, signal.SIGKILL)
    workers(server.port, count, besides=first | second)
    assert statuses(server.port, 100) == {200: 60, 429: 40}


@pytest.mark.parametrize("command", [GUNICORN, UVICORN], ids=lambda command: command.split()[0])
def test_a_restart_is_fresh_and_clears_away_a_killed_apps_file(command, serve):
    first = serve(command, cwd=APPS)
    assert statuses(first.port, 110)[200] == 100
    first.kill()
    assert len(store_files(first.process.pid)) == 1
    second = serve(command, cwd=APPS, port=first.port)
    assert statuses(second.port, 110)[200] == 100
    assert not store_files(first.process.pid)


def test_an_app_that_ends_by_itself_leaves_no_file():
    process = subprocess.Popen([sys.executable, "served.py"], cwd=APPS)
    assert process.wait() == 0 and not store_files(process.pid)


def test_one_app_in_two_folders_has_two_budgets(serve, tmp_path):
    shutil.copy(APPS / "served.py", tmp_path)
    servers = [serve(GUNICORN, cwd=folder) for folder in [APPS, tmp_path]]
    assert [statuses(server.port, 110)[200] for server in servers] == [100, 100]


def test_killing_workers_under_load_never_over_admits_or_blocks(serve):
    server = serve(f"{GUNICORN} --preload", cwd=APPS, env=os.environ | {"RATE": "2000/hour"})
    chance, killed, done = random.Random(1), [], threading.Event()

    def kill_at_random():
        while not done.wait(chance.uniform(0.02, 0.1)):
            status, pid = get(server.port, "/worker")
            with contextlib.suppress(ProcessLookupError):
                if status == 200:
                    os.kill(int(pid), signal.SIGKILL)
                    killed.append(pid)

    killer = threading.Thread(target=kill_at_random)
    killer.start()
    try:
        seen = statuses(server.port, 2500)
        while len(killed) < 10:
            seen += statuses(server.port, 100)
    finally:
        done.set()
        killer.join()
    # A killed worker may have been charged for a response that it never sent.
    assert 2000 - seen[None] <= seen[200] <= 2000 and set(seen) <= {200, 429, None}
    assert "stopped" not in server.log.read_text()


LAUNCH_TWICE = """
import multiprocessing, pytest, uvicorn
from support.servers import free_port, is_listening, wait_for
from test_workers import statuses

@pytest.mark.parametrize("method", ["fork", "fork", "spawn", "spawn", "forkserver", "forkserver"])
def test_a_server_of_its_own(method):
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
import unittest, served

class One(unittest.TestCase):
    def test_budget(self):
        import time; time.sleep(0.5)  # So that the other worker takes the other class.
        client = served.wsgi.test_client()
        assert sum(client.get("/").status_code == 200 for _ in range(110)) == 100

class Two(One):
    pass
"""


@pytest.mark.parametrize(
    ("tests", "command"),
    [
        (LAUNCH_TWICE, "pytest"),
        (USE_THE_WHOLE_BUDGET, "pytest -n 2 --dist each -k One"),
        (USE_THE_WHOLE_BUDGET, "django test --parallel 2 --settings settings"),
    ],
    ids=["servers launched from tests", "pytest-xdist", "Django"],
)
def test_tests_do_not_share_a_budget(tests, command, tmp_path):
    (tmp_path / "test_app.py").write_text(tests)
    (tmp_path / "settings.py").write_text("SECRET_KEY = 'x'")
    path = os.pathsep.join([str(APPS), str(APPS.parent)])
    done = subprocess.run(
        [sys.executable, "-m", *command.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
