"""Seeing and changing the limits of an app on four real workers."""

import json
import os
import subprocess
import sys

import pytest
from support.servers import wait_for
from support.workers import APPS, get, statuses, workers

from sluicegate import Limiter

pytestmark = pytest.mark.skipif(os.name != "posix", reason="gunicorn needs Unix")


def run(*words):
    command = [sys.executable, "-m", "sluicegate", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.stdout if done.returncode == 0 else f"failed: {done.stderr}"


@pytest.fixture
def start(serve):
    def start(**environment):
        command = "gunicorn operated:wsgi -b 127.0.0.1:{port} -w 4"
        server = serve(command, cwd=APPS, env=os.environ | environment)
        workers(server.port, 4)
        return server.port, server.process.pid

    return start


@pytest.mark.parametrize("in_redis", [False, True])
def test_the_command_and_the_metrics_reach_every_worker(in_redis, start, redis_url):
    port, pid = start(**{"SLUICEGATE_STORE": redis_url, "GATE": "shop"} if in_redis else {})
    where = ["--store", redis_url, "--gate", "shop"] if in_redis else ["--pid", pid]
    assert statuses(port, 30) == {200: 20, 429: 10}
    for _ in range(4):
        metrics = get(port, "/metrics")[1].decode()
        assert 'total{limit="api",outcome="allowed"} 20\n' in metrics
        assert 'total{limit="api",outcome="refused"} 10\n' in metrics

    assert "0 of 20 left under '20/hour'" in run("usage", "api", "127.0.0.1", *where)
    assert "20 of 20 left" in run("usage", "api", "127.0.0.1", "--text", *where)
    assert json.loads(run("usage", "global", "--json", *where))["remaining"] == 980
    run("override", "api", "127.0.0.1", "25/hour", *where)
    wait_for(lambda: get(port)[0] == 200)
    assert statuses(port, 30)[200] <= 4
    run("override", "api", "127.0.0.1", "none", *where)
    run("reset", "api", "127.0.0.1", *where)
    assert "20 of 20 left" in run("usage", "api", "127.0.0.1", *where)

    assert "needs an address or a key" in run("reset", "api", *where)
    assert "unknown unit" in run("override", "api", "x", "1/fortnight", *where)
    if in_redis:
        assert "pass its URL as --store" in run("reset", "api", "x", "--pid", pid)
        assert "pass --gate 'shop'" in run("reset", "api", "x", "--store", redis_url)
    else:
        assert "(they have 'api', 'global')" in run("reset", "apj", "x", *where)


@pytest.mark.parametrize("store", ["shared_url", "redis_url"])
def test_servers_that_are_started_one_by_one_report_together(store, serve, request):
    env = os.environ | {"SLUICEGATE_STORE": request.getfixturevalue(store)}
    command = "gunicorn operated:wsgi -b 127.0.0.1:{port}"
    ports = [serve(command, cwd=APPS, env=env).port for _ in range(2)]
    assert [statuses(port, 15)[200] for port in ports] == [15, 5]
    for port in ports:
        assert b'{limit="api",outcome="allowed"} 20\n' in get(port, "/metrics")[1]


def test_a_saved_policy_reaches_every_worker(start, tmp_path):
    policy = tmp_path / "limits.toml"
    policy.write_text('[limits.api]\nrate = "5/hour"\n')
    port, pid = start(POLICY=str(policy))
    assert statuses(port, 30)[200] == 5
    policy.write_text('[limits.api]\nrate = "40/hour"\n')
    wait_for(lambda: get(port)[0] == 200)
    assert "34 of 40 left" in run("usage", "api", "127.0.0.1", "--pid", pid)
    assert statuses(port, 200)[200] <= 34
    wait_for(
        lambda: statuses(port, 8) and "0 of 40" in run("usage", "api", "127.0.0.1", "--pid", pid)
    )


def test_the_command_works_on_a_limiter_whose_app_is_elsewhere(shared_url):
    limiter, where = Limiter("3/hour", store=shared_url, name="mail"), ["--store", shared_url]
    limiter.consume(2, "alice")
    assert "pass --rate" in run("usage", "mail", "alice", *where)
    assert "1 of 3 left" in run("usage", "mail", "alice", "--rate", "3/hour", *where)
    run("override", "mail", "alice", "9/hour", *where)
    assert limiter.peek(1, "alice").remaining == 7
    run("override", "mail", "alice", "1 concurrent", *where)
    with pytest.raises(OSError, match="needs `reserve`"):
        limiter.allow("alice")


def test_the_command_finds_a_gate_that_has_its_own_max_memory(start):
    port, pid = start(MAX_MEMORY="1000000")
    assert statuses(port, 30) == {200: 20, 429: 10}
    assert "0 of 20 left" in run("usage", "api", "127.0.0.1", "--pid", pid)
