"""Servers that are far away, or slow to greet."""

from __future__ import annotations

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
from support.database_servers import on, over_a_network
from support.databases import limiter_at, wait_until_served
from support.network import DelayingProxy
from support.own_store import Dictionary, Link
from support.servers import wait_for

from sluicegate.stores import _adapt, _mongodb_pool

Start = Callable[..., Any]
MANY = "1000000/hour"


class Distant(Dictionary):
    """Notes what is asked of it, and whether by a caller or in the background."""

    def __init__(self, round_trip: float = 0) -> None:
        super().__init__()
        self.trips: list[tuple[str, bool]] = []
        self.round_trip, self.handshakes = round_trip, 0
        self.before, self.greet = self.travel, lambda: None

    def travel(self, method: str) -> None:
        self.trips.append((method, threading.current_thread().name != "sluicegate"))
        time.sleep(self.round_trip)

    def callers_trips(self) -> list[str]:
        return [method for method, is_callers in self.trips if is_callers]

    def connect(self) -> Link:
        self.handshakes += 1
        self.greet()
        return DistantLink(self)


class DistantLink(Link):
    def remove_expired(self, most: int) -> int:
        self.called("sweep")
        return most  # So the next sweep is due in a tenth of a second.


def test_sweeps_and_priority_hints_are_not_in_a_callers_way() -> None:
    store = Distant(0.03)
    limiter = limiter_at(store, MANY, on_error="raise")
    for calls in itertools.count(1):
        assert limiter.allow() and calls < 200
        if store.trips.count(("sweep", False)) > 2 and ("read", False) in store.trips:
            break
    assert store.callers_trips() == ["replace"] * calls and store.handshakes == 2


def test_a_near_server_gets_no_second_connection_for_its_sweeps() -> None:
    store = Distant()
    limiter = limiter_at(store, MANY, on_error="raise")
    wait_for(lambda: limiter.allow() and store.callers_trips().count("sweep") > 1)
    assert store.handshakes == 1


def test_a_distant_process_that_keeps_winning_still_lets_another_in() -> None:
    store, done = Distant(0.01), threading.Event()
    rival = Distant(0.03)
    rival.rows, rival.lock = store.rows, store.lock
    fast, slow = (limiter_at(it, MANY, on_error="raise") for it in (store, rival))

    def hammer() -> None:
        deadline = time.monotonic() + 30
        while not done.is_set():
            assert fast.allow() and time.monotonic() < deadline

    with ThreadPoolExecutor(1) as pool:
        hammering = pool.submit(hammer)
        wait_for(store.callers_trips)
        assert slow.allow()
        done.set()
        hammering.result()


def test_threads_on_one_distant_key_go_in_one_write_and_not_in_two() -> None:
    store = Distant(0.05)
    limiter = limiter_at(store, MANY, on_error="raise")

    def call(_: int) -> None:
        for _ in range(15):
            assert limiter.allow()
            time.sleep(0.001)  # The app's own work, which is enough to miss a write.

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))
    assert store.callers_trips().count("replace") < 28  # Two groups in turn would make 30.


def test_callers_take_a_freed_connection_while_few_handshakes_hang(caplog: Any) -> None:
    store, may_end = Distant(0.002), threading.Event()
    store.timeout, store.max_connections = 30, 4
    limiter = limiter_at(store, on_error="raise")
    store.greet = may_end.wait
    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(limiter.allow, range(100)))
    may_end.set()
    assert store.handshakes == 4 and not caplog.messages


def test_a_server_that_takes_no_more_connections_is_not_pestered(caplog: Any) -> None:
    def refuse() -> None:
        raise ConnectionRefusedError

    store = Distant(0.002)
    store.timeout = 30
    limiter, start = limiter_at(store, on_error="raise"), time.monotonic()
    store.greet = refuse
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(limiter.allow, range(200)))
    assert store.handshakes <= 8 * (time.monotonic() - start + 1) and not caplog.messages


def test_a_caller_does_not_wait_for_a_handshake_which_then_serves_the_next(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    store, may_end, stale = Distant(), threading.Event(), [True]
    store.timeout = 0.2
    limiter = limiter_at(store)
    wait_until_served(limiter)
    store.greet = may_end.wait
    monkeypatch.setattr(Link, "is_stale", lambda _: stale and stale.pop(), raising=False)
    assert limiter.decide().degraded
    may_end.set()
    wait_until_served(limiter)
    assert limiter.decide().remaining == 3 and store.handshakes == 2


def test_ctrl_c_ends_a_wait_for_a_handshake_which_goes_on(
    monkeypatch: pytest.MonkeyPatch, caplog: Any
) -> None:
    store, may_end, stale = Distant(), threading.Event(), [True]
    store.timeout = 600
    limiter = limiter_at(store)

    def interrupt() -> None:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        may_end.wait()

    store.greet = interrupt
    monkeypatch.setattr(Link, "is_stale", lambda _: stale and stale.pop(), raising=False)
    with pytest.raises(KeyboardInterrupt):
        limiter.allow()
    may_end.set()
    assert limiter.decide().remaining == 4 and store.handshakes == 2 and not caplog.messages


def test_an_exception_in_the_background_reaches_a_caller(monkeypatch: pytest.MonkeyPatch) -> None:
    store = Distant(0.01)
    limiter = limiter_at(store, MANY, on_error="allow")
    faults = [ZeroDivisionError()]

    def fail_once() -> None:
        if faults:
            raise faults.pop()

    store.greet = fail_once
    with pytest.raises(ZeroDivisionError):
        wait_for(lambda: not limiter.allow())  # A sweep's connection fails, with nobody waiting.
    faults.append(KeyError())
    monkeypatch.setattr(Link, "is_stale", lambda _: True, raising=False)
    with pytest.raises(KeyError):
        wait_for(lambda: not limiter.allow())
    assert not limiter.decide().degraded


@over_a_network
def test_the_first_call_is_one_round_trip_on_the_probes_connection(
    kind: str, database: Any
) -> None:
    with DelayingProxy(database.port, 0.01) as proxy:
        limiter = limiter_at(database.empty_url(port=proxy.port), on_error="raise")
        if kind == "mongodb":  # Its driver has two more connections, which watch the server.
            wait_for(lambda: proxy.accepted == 3 and proxy.trips >= 8)
        accepted, trips = proxy.accepted, proxy.trips
        assert all(limiter.allow() for _ in range(5))
        assert (proxy.accepted, proxy.trips) == (accepted, trips + 5)


def test_a_row_that_has_expired_is_replaced_in_one_write(
    lasting_database: Start, monkeypatch: pytest.MonkeyPatch
) -> None:
    """Rows expire in real time, so this one waits for them."""
    stores = [
        _adapt(lasting_database(kind).empty_url())[1][0]
        for kind in ("postgresql", "mysql", "memcached", "mongodb")
    ]
    limiters = [limiter_at(store, "1/10ms", on_error="raise") for store in stores]
    assert all(limiter.allow() for limiter in limiters)
    time.sleep(4.1)
    writes = []
    for store in stores:
        cls = sys.modules[type(store).__module__]._Connection

        def replace(*given: Any, original: Any = cls.replace) -> Any:
            writes.append((given[2], (result := original(*given))[0]))
            return result

        monkeypatch.setattr(cls, "replace", replace)
    assert all(limiter.allow() for limiter in limiters)
    assert writes == [(None, True)] * 4


@over_a_network
def test_a_handshake_longer_than_the_timeout_ends_and_the_store_stays_up(
    database: Any, caplog: Any
) -> None:
    with DelayingProxy(database.port, 0.004, greeting=0.7) as proxy:
        limiter = limiter_at(database.empty_url(port=proxy.port, timeout=0.5), MANY)
        wait_until_served(limiter)
        caplog.clear()
        until = time.monotonic() + 1  # This outlasts the handshakes that the threads start.

        def call(key: int) -> None:
            while time.monotonic() < until:
                assert not limiter.decide(1, key).degraded

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(call, range(4)))
        assert not caplog.messages and 1 < proxy.accepted == proxy.open <= 7


@on("mysql")
def test_slow_greetings_count_nothing_against_the_host_on_mariadb(database: Any) -> None:
    """It blocks a host for handshakes that are broken off, though never 127.0.0.1."""
    with DelayingProxy(database.port, greeting=0.8) as proxy:
        before = database.sql("SHOW GLOBAL STATUS LIKE 'Aborted_connects'")
        limiter = limiter_at(database.empty_url(port=proxy.port, timeout=0.2))
        assert limiter.decide().degraded
        wait_until_served(limiter)
        assert database.sql("SHOW GLOBAL STATUS LIKE 'Aborted_connects'") == before


@on("mongodb")
def test_mongodb_is_not_judged_by_its_greeting_nor_reconnected_by_a_caller(database: Any) -> None:
    with DelayingProxy(database.port, greeting=0.6) as proxy:
        (store,) = _adapt(database.empty_url(port=proxy.port, timeout=0.5))[1]
        connection = store.connect()
        (server,) = connection._client.topology_description.server_descriptions().values()
        assert server.round_trip_time > 0.5
        assert connection.replace("key", None, b"", 1)[0] and not connection.is_stale()
        (pool,) = _mongodb_pool._pools(connection._client)
        pool.conns[0].conn.get_conn.shutdown(socket.SHUT_WR)  # The server then hangs up.
        wait_for(connection.is_stale)


def test_mongodb_with_tls_from_100_ms_away(lasting_database: Start) -> None:
    server = lasting_database("mongodb", tls=True)
    with DelayingProxy(server.port, 0.1) as proxy:
        url = server.empty_url(port=proxy.port, timeout=None).replace("127.0.0.1", "localhost")
        wait_until_served(limiter_at(f"{url}&tls=true&tlsCAFile={server.folder}/ca.pem"))


AT_EXIT = """
import atexit, os, sluicegate, sys
limiter = sluicegate.Limiter("5/hour", store=sys.argv[1], name="x", on_error="raise")
if os.fork():
    os.wait()
    print(limiter.decide().remaining)
else:
    atexit.register(limiter.allow)
"""


@on("postgresql", "mysql", "memcached")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_child_connects_for_itself_even_as_it_exits(database: Any) -> None:
    with DelayingProxy(database.port) as proxy:
        command = [sys.executable, "-Wignore", "-c", AT_EXIT, database.empty_url(port=proxy.port)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.stdout, done.stderr, proxy.accepted) == ("3\n", "", 2)
