"""What holds for several of the modules: fake time, workers, and needing none of the originals."""

import contextlib
import datetime
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import flask
import freezegun
import hiro
import pytest
import time_machine
from support.workers import get, statuses, workers

from sluicegate.compat import flask_limiter, limits, ratelimit, token_bucket

PACKAGES = ["limits", "flask_limiter", "slowapi", "aiolimiter", "ratelimit", "token_bucket"]


@contextlib.contextmanager
def with_freezegun(start):
    with freezegun.freeze_time(datetime.datetime.fromtimestamp(start, datetime.timezone.utc)) as it:
        yield it.tick


@contextlib.contextmanager
def with_time_machine(start):
    with time_machine.travel(start, tick=False) as traveller:
        yield traveller.shift


@contextlib.contextmanager
def with_hiro(start):
    with hiro.Timeline().freeze(start) as timeline:
        yield timeline.forward


@contextlib.contextmanager
def with_mock(start):
    clock = mock.Mock(return_value=start)
    with mock.patch("time.time", clock), mock.patch("time.monotonic", clock):
        yield lambda seconds: setattr(clock, "return_value", clock.return_value + seconds)


def limits_hit():
    limiter = limits.strategies.FixedWindowRateLimiter(limits.storage.MemoryStorage())
    return lambda: limiter.hit(limits.parse("1/minute"))


def request_with_no_storage_configured():
    app = flask.Flask(__name__)
    flask_limiter.Limiter(lambda: "all", app=app, default_limits=["1/minute"])
    app.get("/")(lambda: "ok")
    return lambda: app.test_client().get("/").status_code == 200


def bucket_consume():
    limiter = token_bucket.Limiter(1 / 60, 1, token_bucket.MemoryStorage())
    return lambda: limiter.consume("key")


def ratelimit_call():
    return ratelimit.limits(1, 60, raise_on_limit=False)(lambda: True)


FAKES = [with_freezegun, with_time_machine, with_hiro, with_mock]
# time-machine leaves `time.monotonic` alone.
CASES = [
    (make, fake) for make in (limits_hit, request_with_no_storage_configured) for fake in FAKES
]
CASES += [
    (make, fake)
    for make in (bucket_consume, ratelimit_call)
    for fake in FAKES
    if fake is not with_time_machine
]


@pytest.mark.parametrize("years", [-30, 0, 30])
@pytest.mark.parametrize(("make", "fake"), CASES)
def test_fake_time_is_followed(make, fake, years):
    with fake(time.time() + years * 3e7) as advance:
        allow = make()
        assert allow() and not allow()
        advance(59)
        assert not allow()
        advance(1.001)
        assert allow() and not allow()


@pytest.mark.parametrize("fake", FAKES)
@pytest.mark.parametrize("make", [limits_hit, request_with_no_storage_configured])
def test_usage_from_real_time_carries_into_fake_time(make, fake):
    allow = make()
    assert allow()
    with fake(time.time() + 10) as advance:
        assert not allow()
        advance(51)
        assert allow()


@pytest.mark.skipif(os.name != "posix", reason="these servers need Unix")
@pytest.mark.parametrize(
    ("command", "uri"),
    [
        ("gunicorn served_compat:wsgi -b 127.0.0.1:{port} -w 2", ""),
        ("gunicorn served_compat:wsgi -b 127.0.0.1:{port} -w 2 --preload", "memory://"),
        ("uvicorn served_compat:asgi --port {port} --no-access-log --workers 2", ""),
    ],
)
def test_workers_share_one_budget_unless_told_to_use_memory(command, uri, serve):
    port = serve(command, cwd=Path(__file__).parent, env={**os.environ, "URI": uri}).port
    workers(port, at_least=2)
    if uri:
        assert statuses(port, 600)[200] == 100
        return
    for _ in range(2):
        assert statuses(port, 200) == {200: 50, 429: 150}
        get(port, "/reset")


def test_none_of_the_originals_is_needed(tmp_path):
    code = f"import sys; sys.modules.update(dict.fromkeys({PACKAGES}))\n"
    code += "".join(
        f"import sluicegate.compat.{name}\n" for name in [*PACKAGES, "slowapi.middleware"]
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "name",
    [
        *PACKAGES,
        *("limits.storage", "limits.aio", "limits.aio.storage", "limits.storage.redis"),
        *("limits.aio.storage.memory", "flask_limiter.contrib.util", "token_bucket.storage_base"),
    ],
)
def test_the_public_names_of_the_original_exist(name, both):
    theirs, ours = both(name)
    defined = [key for key, it in vars(theirs).items() if getattr(it, "__module__", "") == name]
    names = set(getattr(theirs, "__all__", defined)) - {"Entry"}
    assert names and names <= set(dir(ours))


def test_the_stub_matches_the_native_module(tmp_path):
    command = [sys.executable, "-m", "mypy.stubtest", "sluicegate.compat._native"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
