"""Time, resident memory and the worst pause, at a million keys and at ten million. Linux only."""

import gc
import mmap
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import rust_py_rate_limit
from decisions import PEER, each
from harness import Row, race

from sluicegate import Limiter, TokenBucket
from sluicegate._native import shared_path_prefixes

T = TypeVar("T")
ROOM = 2 * 10**9
MOST_BYTES = {("token bucket", 10**6): 75, ("sliding log", 10**6): 110}


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def fill(kind: str, keys: int) -> tuple[float, float, float]:
    """Bytes a key, the longest call in ms of this thread's CPU, and then ns for a random key."""
    if kind == PEER:
        allow = rust_py_rate_limit.RateLimiter(limit=100, window_seconds=3600).allow
    elif kind == "token bucket":
        allow = TokenBucket(100, 1 / 3600, max_memory=ROOM).allow
    elif kind == "sliding log":
        allow = Limiter("100/hour", max_memory=ROOM).allow
    else:
        name = f"bench-{os.getpid()}"
        allow = Limiter("100/hour", store=f"shared://{name}", name="x", max_memory=ROOM).allow
        os.unlink(shared_path_prefixes()[0] + name)
    gc.disable()
    before, worst = resident_bytes(), 0
    for n in range(keys):
        key = f"user:{n}"
        start = time.thread_time_ns()
        allow(key)
        worst = max(worst, time.thread_time_ns() - start)
    size = (resident_bytes() - before) / keys
    sample = [f"user:{n}" for n in random.Random(1).choices(range(keys), k=1_000_000)]
    parts = (sample[at : at + 200_000] for at in range(0, len(sample), 200_000))
    return size, worst / 1e6, race({kind: lambda: each(allow, next(parts))()}, rounds=5)[kind]


def in_a_fresh_process(measure: Callable[..., T], *arguments: object) -> T:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, arguments)


def fill_logs(keys: int) -> float:
    """Bytes for each full `1000/hour` log."""
    allow, before = Limiter("1000/hour").allow, resident_bytes()
    for _ in range(1000):
        for key in range(keys):
            allow(key)
    return (resident_bytes() - before) / keys


def rows() -> Iterator[Row]:
    size = in_a_fresh_process(fill_logs, 10_000)
    yield Row("10,000 full `1000/hour` logs: each", size, "B", target=5000)
    for keys in (10**6, 10**7):
        theirs = in_a_fresh_process(fill, PEER, keys)
        for kind in ("token bucket", "sliding log", "shared log"):
            size, pause, took = in_a_fresh_process(fill, kind, keys)
            most = MOST_BYTES.get((kind, keys))
            yield Row(f"{keys:,} keys, {kind}: each", size, "B", PEER, theirs[0], most=most)
            yield Row("... the longest call", pause, "ms", PEER, theirs[1], most=most and 5)
            yield Row("... `allow` of a random key", took, "ns", PEER, theirs[2])
