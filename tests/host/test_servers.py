"""One budget across real servers' workers, with no option given."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from pathlib import Path

import pytest
from support.programs import files_of, groups_kept_by, outside_tests
from support.servers import free_port, system_packages, wait_for
from support.workers import APPS, GRANIAN, GUNICORN, UVICORN, UWSGI, get, statuses, workers

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these servers need Unix")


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
        "hypercorn served:asgi -b 127.0.0.1:{port} -w 4",
    ],
    ids=lambda command: " ".join(word for word in command.split() if "/" not in word),
)
def test_four_workers_admit_the_limit_once(command, serve):
    port = serve(command, cwd=APPS).port
    are_threads = "granian" in command and sysconfig.get_config_var("Py_GIL_DISABLED")
    workers(port, 1 if are_threads else 4)
    assert_one_budget(port)


def assert_one_budget(port):
    for path in ["/", "/limiter", "/named"]:
        assert statuses(port, 300, path) == {200: 100, 429: 200}, path


@pytest.mark.parametrize(
    "command",
    [
        "python -m daphne -p {port} served:asgi",
        "waitress-serve --listen 127.0.0.1:{port} served:wsgi",
    ],
)
def test_servers_of_one_process_share_with_each_other(command, serve):
    env = outside_tests(GATE=command, PYTHONPATH=os.path.join(sys.prefix, "daphne"))
    ports = [serve(command, cwd=APPS, env=env).port for _ in range(2)]
    assert [statuses(port, 70)[200] for port in ports] == [70, 30]


@pytest.fixture
def readable_folder():
    """A folder with the app in it, where a user other than root can read it."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shutil.copy(APPS / "served.py", folder)
        yield Path(folder)


@pytest.mark.skipif(os.name == "posix" and os.geteuid() != 0, reason="only root can change user")
@pytest.mark.parametrize("preload", ["", "--preload"])
def test_workers_that_run_as_another_user(preload, serve, readable_folder):
    # The system's Python, since other users may be unable to read the one that runs the tests.
    python, env = "/usr/bin/python3", os.environ | {"PYTHONPATH": system_packages()}
    server = serve(f"{python} -m {GUNICORN} --user nobody {preload}", cwd=readable_folder, env=env)
    for pid in (first := workers(server.port, 4)):
        os.kill(pid, signal.SIGKILL)
    workers(server.port, 4, besides=first)
    assert_one_budget(server.port)


def test_mod_wsgi_gives_each_site_one_budget(serve, readable_folder):
    modules, port = Path("/usr/lib/apache2/modules"), free_port()
    module = modules / "mod_wsgi.so"
    if not module.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{module} is not installed")
    ports, sites, packages = [port, free_port()], "", system_packages()
    for each in ports:
        (site := readable_folder / str(each)).mkdir()
        shutil.copy(APPS / "served.py", site)
        (site / "site.wsgi").write_text("from served import wsgi as application")
        sites += f"""
            Listen 127.0.0.1:{each}
            <VirtualHost 127.0.0.1:{each}>
            WSGIDaemonProcess {each} processes=4 threads=1 python-path={site}:{packages}
            WSGIProcessGroup {each}
            WSGIScriptAlias / {site}/site.wsgi
            </VirtualHost>
        """
    (readable_folder / "httpd.conf").write_text(f"""
        LoadModule mpm_event_module {modules}/mod_mpm_event.so
        LoadModule authz_core_module {modules}/mod_authz_core.so
        LoadModule wsgi_module {module}
        ServerName localhost
        User nobody
        Group nogroup
        PidFile {readable_folder}/pid
        ErrorLog {readable_folder}/log
        WSGISocketPrefix {readable_folder}/wsgi
        {sites}
    """)
    serve(f"apache2 -DFOREGROUND -f {readable_folder}/httpd.conf", port=port)
    for each in ports:
        workers(each, 3)
        assert_one_budget(each)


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
    kept = groups_kept_by(first.process.pid)
    assert len([path for path in files_of(kept) if "running-app" in path and "+" not in path]) == 1
    second = serve(command, cwd=APPS, port=first.port)
    assert statuses(second.port, 110)[200] == 100
    assert not files_of(kept)


def test_an_app_that_ends_by_itself_leaves_no_file():
    command = [sys.executable, "-c", "import served; print(flush=True); input()"]
    with subprocess.Popen(command, cwd=APPS, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as app:
        app.stdout.readline()
        assert files_of(kept := groups_kept_by(app.pid))
        app.communicate(b"\n")
    assert app.returncode == 0 and not files_of(kept)


def test_one_app_in_two_folders_has_two_budgets(serve, tmp_path):
    shutil.copy(APPS / "served.py", tmp_path)
    servers = [serve(GUNICORN, cwd=folder, env=outside_tests()) for folder in [APPS, tmp_path]]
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
