"""examples/saas.py, on four real workers."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest


@pytest.fixture(params=["shared", "redis"])
def start(request, serve):
    environment = os.environ | {"SLUICEGATE_STORE": request.getfixturevalue(f"{request.param}_url")}
    command = "uvicorn saas:app --port {port} --workers 4 --no-access-log"
    return lambda: serve(command, cwd=Path(__file__).parents[2] / "examples", env=environment)


@pytest.fixture
def call():
    # No connection is used twice, so that requests spread over the workers.
    with httpx.Client(
        limits=httpx.Limits(max_keepalive_connections=0), timeout=30, trust_env=False
    ) as client:

        def call(server, path, key="", language="en", **body):
            headers = {"X-API-Key": key, "Accept-Language": language}
            url = f"http://127.0.0.1:{server.port}{path}"
            return client.request(
                "POST" if body else "GET", url, headers=headers, json=body or None
            )

        yield call


def test_plans_hold_and_outlive_the_workers(start, call):
    server = start()
    for key, amount in [("free-key", 10), ("pro-key", 100), ("enterprise-key", 110)]:
        assert [call(server, "/search", key).status_code for _ in range(110)].count(200) == amount
    assert call(server, "/search", "made-up").status_code == 401
    server.kill()
    server = start()
    assert call(server, "/search", "free-key").json()["violated-policies"] == ["plan"]
    refusal = call(server, "/search", "free-key", "de-AT,de;q=0.9")
    assert refusal.json()["title"] == "Zu viele Anfragen." and "retry-after" in refusal.headers


def test_log_ins_and_completions(start, call):
    server = start()
    assert {call(server, "/login", password="example").status_code for _ in range(10)} == {200}
    with ThreadPoolExecutor(30) as pool:
        attempts = pool.map(
            lambda _: call(server, "/login", password="guess").status_code, range(30)
        )
        assert Counter(attempts) == {401: 5, 429: 25}

    assert {call(server, "/complete", "pro-key", words=10).text for _ in range(20)} == {
        "word " * 10
    }
    assert call(server, "/complete", "pro-key", words=1500).status_code == 200
    assert call(server, "/complete", "pro-key", words=1).json()["violated-policies"] == ["tokens"]
