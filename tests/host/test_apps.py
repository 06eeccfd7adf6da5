"""Which gates share a budget follows from what the app is."""

import os
import shutil
import signal
import sys
from pathlib import Path

import flask
import pytest
from support.programs import outside_tests
from support.servers import free_port, is_listening, wait_for
from support.workers import APPS, GUNICORN, UVICORN, UWSGI, get, statuses, workers

from sluicegate.flask import Gate

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these servers need Unix")

FACTORY = """
    import flask
    from sluicegate.flask import Gate

    def create_app(name=None):
        app = flask.Flask("site")
        app.get("/")(Gate(app, name=name).limit("10/hour")(lambda: ""))
        return app

    def admitted(app, requests=20):
        return sum(app.test_client().get("/").status_code == 200 for _ in range(requests))
"""


@pytest.fixture
def deployed(tmp_path):
    """A folder with the app in it, which no other test uses."""
    (tmp_path / "1").mkdir()
    shutil.copy(APPS / "served.py", tmp_path / "1")
    return {"cwd": tmp_path / "1", "env": outside_tests(PYTHONPATH=".")}


def test_servers_of_one_app_share_until_the_last_one_stops(serve, deployed):
    first, second = serve(GUNICORN, **deployed), serve(GUNICORN.replace("-w 4", "-w 1"), **deployed)
    assert (statuses(first.port, 60)[200], statuses(second.port, 20)[200]) == (60, 20)
    first.kill()
    third = serve(GUNICORN, **deployed)
    assert statuses(third.port, 60)[200] == 20
    second.kill(), third.kill()
    assert statuses(serve(GUNICORN, **deployed).port, 110)[200] == 100


def test_a_name_another_folder_or_a_test_keeps_a_server_apart(serve, deployed, tmp_path):
    env = deployed["env"]
    for options in [
        deployed,
        deployed | {"env": env | {"GATE": "other"}},
        {"cwd": tmp_path, "env": env | {"PYTHONPATH": str(deployed["cwd"])}},
        deployed | {"env": None},
        deployed | {"env": None},
    ]:
        assert statuses(serve(UVICORN, **options).port, 110)[200] == 100


@pytest.mark.parametrize("is_in_a_test", [False, True])
def test_supervisord(is_in_a_test, serve, deployed):
    ports = [free_port() for _ in range(3)]
    command = f"{sys.executable} -m {UVICORN}"
    (deployed["cwd"] / "supervisord.conf").write_text(
        f"[supervisord]\nnodaemon=true\nchildlogdir={deployed['cwd']}\n"
        + "".join(f"[program:{port}]\ncommand={command.format(port=port)}\n" for port in ports)
    )
    options = deployed | {"env": None} if is_in_a_test else deployed
    supervisor = serve("supervisord -c supervisord.conf", listens=False, **options)
    try:
        wait_for(lambda: all(map(is_listening, ports)))
        assert [statuses(port, 40)[200] for port in ports] == [40, 40, 20]
    finally:
        supervisor.process.terminate()
        supervisor.process.wait()


@pytest.mark.parametrize(
    ("command", "number"),
    [
        (GUNICORN, signal.SIGUSR2),
        (f"{GUNICORN} --preload", signal.SIGUSR2),
        (GUNICORN, signal.SIGHUP),
        (f"{UWSGI} --master", signal.SIGHUP),
        (f"{UWSGI} --master --lazy-apps", signal.SIGHUP),
    ],
    ids=["USR2", "USR2 with preload", "gunicorn", "uWSGI", "uWSGI with lazy apps"],
)
def test_usage_is_kept_through_a_deploy_that_moves_a_link(command, number, serve, deployed):
    root = deployed["cwd"].parent
    (root / "2").mkdir()
    (root / "2/served.py").write_text(
        "# An edit.\nimport json\n" + (APPS / "served.py").read_text()
    )
    (root / "current").symlink_to("1")
    server = serve(f"{command} --chdir {root}/current", env=deployed["env"])
    old = workers(server.port, 4)
    assert statuses(server.port, 40)[200] == statuses(server.port, 40, "/named")[200] == 40

    (root / "next").symlink_to("2")
    (root / "next").replace(root / "current")
    server.process.send_signal(number)
    workers(server.port, 4, besides=old)
    if number == signal.SIGUSR2:
        server.process.terminate()
    wait_for(lambda: not any(map(is_alive, old)))
    assert statuses(server.port, 80)[200] == statuses(server.port, 80, "/named")[200] == 60


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_usage_is_kept_when_the_only_worker_is_replaced(serve, deployed):
    for _ in range(2):
        server = serve(GUNICORN.replace("-w 4", "-w 1 --max-requests 45"), **deployed)
        assert sum(get(server.port)[0] == 200 for _ in range(110)) == 100
        server.kill()


def test_middleware_that_the_framework_builds_belongs_to_its_own_app(serve, folder):
    code = """
        import fastapi, sluicegate.asgi

        def create():
            app = fastapi.FastAPI()
            app.add_middleware(sluicegate.asgi.Gate, default="10/hour")
            app.get("/")(lambda: "")
            return app

        app = create()
    """
    folder.write(shop=code, admin=code)
    targets = [
        "shop:app",
        "admin:app",
        "shop:app",
        "shop:create --factory",
        "admin:create --factory",
    ]
    options = {"cwd": folder.path, "env": outside_tests()}
    servers = [serve(f"uvicorn {target} --port {{port}}", **options) for target in targets]
    assert [statuses(server.port, 12)[200] for server in servers] == [10, 10, 0, 10, 10]


@pytest.mark.parametrize(
    "command", ["python main.py {port}", "uvicorn main:create --factory --port {port}"]
)
def test_a_drop_in_is_shared_by_servers_that_make_their_app_twice(command, serve, folder):
    main = """
        import fastapi, sys, uvicorn
        from sluicegate.compat.slowapi import Limiter

        def create():
            app = fastapi.FastAPI()
            limiter = app.state.limiter = Limiter(key_func=lambda: "everyone")

            @app.get("/")
            @limiter.limit("10/hour")
            def index(request: fastapi.Request):
                return ""

            return app

        app = create()

        if __name__ == "__main__":
            uvicorn.run("main:app", port=int(sys.argv[1]))
    """
    folder.write(main=main)
    servers = [serve(command, cwd=folder.path, env=outside_tests()) for _ in range(2)]
    assert [statuses(server.port, 12)[200] for server in servers] == [10, 0]


def test_django_under_threads(serve, folder):
    site = """
        import django.conf, django.core.wsgi, django.http, django.urls, os

        django.conf.settings.configure(ROOT_URLCONF="urls", SECRET_KEY="x", ALLOWED_HOSTS=["*"])
        application = django.core.wsgi.get_wsgi_application()
    """
    urls = """
        import os, time
        from django.http import HttpResponse
        from django.urls import path
        from sluicegate.django import Gate

        urlpatterns = [
            path("", Gate().limit("100/hour")(lambda request: HttpResponse())),
            path("worker", lambda request: time.sleep(0.05) or HttpResponse(str(os.getpid()))),
        ]
    """
    folder.write(project=site, urls=urls)
    command = "gunicorn project -b 127.0.0.1:{port} -w 4 --threads 4"
    server = serve(command, cwd=folder.path, env=outside_tests())
    workers(server.port, 3)
    assert statuses(server.port, 400) == {200: 100, 429: 300}


@pytest.mark.parametrize(("names", "expected"), [("None", ["10", "0"]), ("tenant", ["10", "10"])])
def test_tenant_apps_are_never_matched_by_their_order(names, expected, folder):
    main = f"""
        import os
        from factory import admitted, create_app

        def worker(order, tenant_in_use):
            if (pid := os.fork()) == 0:
                apps = {{tenant: create_app({names}) for tenant in order}}
                os._exit(admitted(apps[tenant_in_use]))
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        print(worker("ab", "a") + worker("ba", "a"), worker("ab", "b") + worker("ba", "b"))
    """
    assert folder.run(main, factory=FACTORY) == expected


def test_a_process_on_its_own_gives_each_new_app_a_fresh_count(folder):
    main = """
        from factory import admitted, create_app
        apps = [create_app(), create_app()]
        print(*map(admitted, apps), admitted(create_app()), *map(admitted, apps))
    """
    assert folder.run(main, factory=FACTORY) == ["10", "10", "10", "0", "0"]


def test_threads_that_bring_the_first_requests_together_count_in_one_place(folder):
    main = """
        import concurrent.futures, sys
        from factory import admitted, create_app

        sys.setswitchinterval(1e-6)
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            apps = [create_app(str(nth)) for nth in range(30)]
            print(*{sum(pool.map(admitted, [app] * 6, [3] * 6)) for app in apps})
    """
    assert folder.run(main, factory=FACTORY) == ["10"]


def test_an_app_that_is_made_but_never_served_does_not_set_the_next_one_apart(folder):
    """A script that calls `uvicorn.run("main:app")` makes its app twice."""
    main = """
        from factory import admitted, create_app
        print(admitted([create_app(), create_app()][1], 6), flush=True)
        input()
    """
    folder.write(main=main, factory=FACTORY)
    with folder.start("main.py") as first, folder.start("main.py") as second:
        assert int(first.stdout.readline()) + int(second.stdout.readline()) == 10
        first.communicate("\n"), second.communicate("\n")


def test_two_apps_and_two_gates_in_one_file_stay_apart_in_a_worker(folder):
    main = """
        import os, flask
        from factory import admitted
        from sluicegate.flask import Gate

        def make():
            app = flask.Flask("site")
            app.get("/")(lambda: "")
            return app

        public, admin, both = make(), make(), make()
        Gate(public, default="10/hour")
        Gate(admin, default="10/hour")
        for _ in range(2):
            Gate(both, default="10/hour")
        if os.fork() == 0:
            print(*map(admitted, [public, admin, both]))
        else:
            os.wait()
    """
    assert folder.run(main, factory=FACTORY) == ["10", "10", "10"]


@pytest.mark.parametrize("rate", ["5/month", "1M/28 days", "9/s; 5/365 days", "1/4 calendar weeks"])
def test_a_quota_that_a_deploy_would_lose_is_refused(rate, shared_url):
    with pytest.raises(ValueError, match="would be lost"):
        Gate(flask.Flask("app")).limit(rate)
    Gate(flask.Flask("app")).limit("1M/27 days")
    Gate(flask.Flask("app"), store=shared_url).limit(rate)


def test_a_server_that_started_on_release_0_1_keeps_its_store(folder):
    """The store's name and the limit's identity here are as that release made them."""
    main = """
        import os, flask
        from sluicegate import _native
        from sluicegate._host import process
        from sluicegate.flask import Gate

        name = f"running-app-1.4026531836.{process.name_of(os.getpid())}"
        monitor = _native.Monitor(_native.Store(store=f"shared://{name}"), _native.Registry(), "")
        for nth, rate in enumerate(["7/hour", "8/hour"]):
            identity = (__file__, "", "site", nth), "login"
            budget = _native.Budget(monitor, _native.HttpOptions(None, ()), identity, label="")
            budget.override("alice", _native.Rate(rate))

        if os.fork() == 0:
            for _ in range(2):
                gate = Gate(flask.Flask("site"))
                gate.limit("1/hour", name="login")
                print(gate.usage("login", "alice").limit)
        else:
            os.wait()
            print(_native.shared_path_prefixes()[0] + name)
    """
    *limits, path = folder.run(main, factory=FACTORY)
    assert limits == ["7", "8"]
    folder.run("import factory; factory.create_app()")
    assert not Path(path).exists()
