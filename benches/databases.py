"""Decisions on a loopback server of each database, with the settings that it comes with."""

import contextlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import limits
import psycopg_pool
import pyrate_limiter
from decisions import each, keys
from harness import Row, Work, race

from sluicegate import Limiter

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.database_servers import KINDS, starting
from support.network import DelayingProxy

AMOUNT = 1_000_000
RATE = f"{AMOUNT}/minute"
CALLS = 500
NAMES = dict(zip(KINDS, ["PostgreSQL", "MariaDB", "SQLite", "Memcached", "MongoDB"], strict=True))


def ours(url: str, name: str) -> Limiter:
    return Limiter(RATE, store=url, name=name, on_error="raise")


def microseconds(contenders: dict[str, Work]) -> dict[str, float]:
    return {name: nanos / 1000 for name, nanos in race(contenders, rounds=7).items()}


def beside_limits(kind: str, server: Any) -> Iterator[Row]:
    """The peer has no moving window on Memcached, and takes more calls to get the figures."""
    strategy = limits.strategies.STRATEGIES[
        "sliding-window-counter" if kind == "memcached" else "moving-window"
    ]
    storage = limits.storage.storage_from_string(f"{kind}://127.0.0.1:{server.port}")
    window, item, sample = strategy(storage), limits.parse(RATE), keys(100, CALLS)
    urls = {"": server.url()}
    if kind == "mongodb":
        urls[", not waiting for the disk (`w=1`), as limits does not"] = server.url() + "&w=1"
    contenders = {
        label: each(partial(ours(url, str(len(label))).decide, 1), sample)
        for label, url in urls.items()
    }
    contenders["peer"] = each(
        lambda key: (window.hit(item, key), window.get_window_stats(item, key)), sample
    )
    took = microseconds(contenders)
    for label in urls:
        work = f"`decide(1, key)` on {NAMES[kind]}{label}"
        yield Row(work, took[label], "µs", "limits", took["peer"], 2)


def beside_pyrate(kind: str, server: Any) -> Iterator[Row]:
    """The peer has a table for each key, so both get one key. On SQLite, it gets the settings that
    let processes share the file, which are the same as ours."""
    rates, sample = [pyrate_limiter.Rate(AMOUNT, pyrate_limiter.Duration.MINUTE)], keys(1, CALLS)
    with contextlib.ExitStack() as stack:
        if kind == "sqlite":
            path = str(server.folder / "peer.db")
            bucket = pyrate_limiter.SQLiteBucket.init_from_file(
                rates, db_path=path, use_file_lock=True
            )
        else:
            pool = psycopg_pool.ConnectionPool(server.address(server.port), open=True)
            bucket = pyrate_limiter.PostgresBucket(stack.enter_context(pool), "peer", rates)
        peer = stack.enter_context(pyrate_limiter.Limiter(bucket))
        took = microseconds(
            {
                "ours": each(partial(ours(server.url(), "one").decide, 1), sample),
                "peer": each(peer.try_acquire, sample),
            }
        )
    yield Row(
        f"`decide(1, key)` on {NAMES[kind]}", took["ours"], "µs", "pyrate-limiter", took["peer"], 2
    )


def alone(kind: str, server: Any) -> Iterator[Row]:
    took = microseconds({"": each(partial(ours(server.url(), "x").decide, 1), keys(100, CALLS))})
    yield Row(f"`decide(1, key)` on {NAMES[kind]}", took[""], "µs")


def hammer(url: str, start: float, seconds: float) -> list[float]:
    """How long each call took."""
    limiter, waits = ours(url, "hot"), []
    limiter.peek()
    time.sleep(max(start - time.time(), 0))
    while (before := time.time()) < start + seconds:
        limiter.allow()
        waits.append(time.time() - before)
    return waits


def hot_key(kind: str, server: Any, seconds: float = 3) -> Iterator[Row]:
    with multiprocessing.Pool(8) as pool:
        waits = pool.starmap(hammer, [(server.url(), time.time() + 2, seconds)] * 8, chunksize=1)
    calls = sum(map(len, waits))
    yield Row(f"Eight processes on one key of {NAMES[kind]}", calls / seconds, "a second")
    yield Row("... the least that one of them got", 100 * min(map(len, waits)) / calls, "%")
    yield Row("... the longest call", 1000 * max(max(own) for own in waits), "ms")


@contextlib.contextmanager
def at_a_distance(server: Any, round_trip: float) -> Iterator[Limiter]:
    with DelayingProxy(server.port, round_trip) as proxy:
        yield ours(server.url(port=proxy.port), f"{round_trip} away")


def lone_calls(kind: str, server: Any) -> Iterator[Row]:
    """The calls go on for long enough that a clock reading and a sweep fall due."""
    waits = []
    with at_a_distance(server, 0.1) as limiter:
        for _ in range(20):
            before = time.perf_counter()
            limiter.allow()
            waits.append(1000 * (time.perf_counter() - before))
            time.sleep(0.5)
    yield Row(
        f"A lone call to {NAMES[kind]}, 100 ms away", statistics.median(waits), "ms", target=150
    )
    yield Row("... the longest of 20", max(waits), "ms", target=150)


def distant_threads(kind: str, server: Any, seconds: float = 3) -> Iterator[Row]:
    with at_a_distance(server, 0.03) as limiter, ThreadPoolExecutor(20) as pool:
        start = time.perf_counter()

        def call(_: int) -> int:
            calls = 0
            while time.perf_counter() < start + seconds:
                calls += limiter.allow()
            return calls

        rate = sum(pool.map(call, range(20))) / (time.perf_counter() - start)
    work = f"20 threads on one key of {NAMES[kind]}, 30 ms away"
    yield Row(work, rate, "a second")
    yield Row("... the time for each call, at 300 a second or more", 1000 / rate, "ms", target=3.3)


def rows() -> Iterator[Row]:
    compare = {"postgresql": beside_pyrate, "sqlite": beside_pyrate, "mysql": alone}
    for kind in KINDS:
        with starting() as start:
            server = start(kind, durable=True)
            yield from compare.get(kind, beside_limits)(kind, server)
            yield from hot_key(kind, server)
            if kind != "sqlite":
                yield from lone_calls(kind, server)
                yield from distant_threads(kind, server)
