"""Resident memory and the worst pause, on the way to a million keys. Linux only."""

import gc
import mmap
import multiprocessing
import time
from collections.abc import Iterator
from pathlib import Path

import rust_py_rate_limit
from harness import Row

from sluicegate import Limiter, TokenBucket

KEYS = 1_000_000


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def fill(kind: str) -> tuple[float, float]:
    """Bytes a key, and the longest call in milliseconds of this thread's CPU time."""
    allow = {
        "token bucket": TokenBucket(100, 1 / 3600),
        "sliding log": Limiter("100/hour"),
        "rust-py-rate-limit": rust_py_rate_limit.RateLimiter(limit=100, window_seconds=3600),
    }[kind].allow
    gc.disable()
    before, worst = resident_bytes(), 0
    for n in range(KEYS):
        key = f"user:{n}"
        start = time.thread_time_ns()
        allow(key)
        worst = max(worst, time.thread_time_ns() - start)
    return (resident_bytes() - before) / KEYS, worst / 1e6


def rows() -> Iterator[Row]:
    for kind, target in [("token bucket", 75), ("sliding log", 110), ("rust-py-rate-limit", None)]:
        with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
            size, pause = fresh_process.apply(fill, (kind,))
        yield Row(f"A million keys, {kind}: each", size, "B", target=target)
        yield Row("... and the longest call", pause, "ms", target=target and 5)
