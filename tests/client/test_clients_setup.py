"""Making a transport: its options, its imports, proxies and pickling."""

import pickle
import subprocess
import sys

import httpx
import pytest
import requests

from sluicegate import RateLimitExceeded
from sluicegate.httpx import AsyncTransport, Transport
from sluicegate.requests import Adapter


@pytest.mark.parametrize("make", [Transport, AsyncTransport, Adapter])
def test_bad_options_are_named(make):
    for rate, options, message in [
        ("5/fortnight", {}, "fortnight"),
        (50, {}, "rate must be .* or a Limiter, not int"),
        ("5/second", {"tries": 0}, "tries must be at least 1"),
        ("5/second", {"tries": "3"}, "tries must be a whole number"),
        ("5/second", {"deadline": -1}, "deadline must be 0 or more"),
        ("5/second", {"deadline": float("nan")}, "deadline must be finite"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make(rate, **options)


def test_a_transport_of_the_wrong_kind_is_named():
    with pytest.raises(TypeError, match=r"for httpx\.AsyncClient, not HTTPTransport"):
        AsyncTransport("5/second", httpx.HTTPTransport())


@pytest.mark.parametrize(
    ("missing", "code"),
    [
        ("requests httpx2", "import sluicegate.httpx as ours; ours.Transport('1/s').close()"),
        ("requests httpx", "import sluicegate.httpx as ours; ours.Transport('1/s').close()"),
        ("httpx httpx2", "import sluicegate.requests as ours; ours.Adapter('1/s')"),
        ("", "import httpx2; httpx2.alias_httpx(); import sluicegate.httpx"),
    ],
)
def test_each_needs_only_its_own_library(missing, code):
    hide = f"import sys; sys.modules.update(dict.fromkeys({missing.split()}))"
    subprocess.run([sys.executable, "-c", f"{hide}; {code}"], check=True)


def test_the_stub_matches_the_module(tmp_path):
    command = [sys.executable, "-m", "mypy.stubtest", "sluicegate._client._native"]
    subprocess.run(command, check=True, cwd=tmp_path)


def test_the_environments_proxy_is_used_and_budgets_stay_by_host(caller, upstream, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", upstream.url)
    call, urls = caller("1/hour"), [f"http://127.0.0.1:{port}/" for port in (1, 2)]
    assert [call(url).status_code for url in urls] == [200, 200]
    assert [arrival.path for arrival in upstream.arrivals] == urls


def test_a_wrapped_transport_is_entered_and_closed():
    events = []

    class Inner(httpx.BaseTransport):
        def __enter__(self):
            events.append("enter")

        def close(self):
            events.append("close")

    with httpx.Client(transport=Transport("5/second", Inner())):
        pass
    httpx.Client(transport=Transport("5/second", Inner())).close()
    assert events == ["enter", "close", "close"]


def test_a_retried_response_gives_its_connection_back(caller_of, upstream):
    one_connection = httpx.HTTPTransport(limits=httpx.Limits(max_connections=1))
    for call in [
        caller_of("httpx", transport=one_connection),
        caller_of("requests", pool_maxsize=1, pool_block=True),
    ]:
        upstream.will_answer(503, times=2)
        assert call(upstream.url).status_code == 200


def test_a_pickled_session_is_still_limited(upstream):
    session = requests.Session()
    session.mount("http://", Adapter("1/hour", deadline=0))
    with pickle.loads(pickle.dumps(session)) as copy:
        copy.get(upstream.url)
        with pytest.raises(RateLimitExceeded):
            copy.get(upstream.url)
    with session, pytest.raises(RateLimitExceeded):
        session.get(upstream.url)
