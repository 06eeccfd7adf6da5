"""What it costs that a limiter with no store holds for the whole program."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from harness import Row, Work, race

from sluicegate import Limiter
from sluicegate._native import shared_path_prefixes

KEYS = [f"client-{nth}" for nth in range(1000)]


def making(**options: Any) -> Work:
    def work() -> int:
        for _ in range(20_000):
            Limiter("100/minute", **options)
        return 20_000

    return work


def deep(calls: int, work: Work) -> int:
    return deep(calls - 1, work) if calls else work()


def allowing(limiter: Limiter) -> Work:
    return lambda: len([*map(limiter.allow, KEYS * 100)])


def fork() -> float:
    start = time.perf_counter()
    if os.fork() == 0:
        os._exit(0)
    took = time.perf_counter() - start
    os.wait()
    return took * 1e3


def first_fork(limiters: int, keys: int, store: str | None) -> float:
    """Only a process's first fork moves its limiters, so each try has a process of its own."""
    command = [sys.executable, __file__, str(limiters), str(keys), store or ""]
    return min(float(subprocess.check_output(command)) for _ in range(3))


def rows() -> Iterator[Row]:
    took = race(
        {
            "Making a `Limiter`": making(),
            "The same, 40 calls deep": partial(deep, 40, making()),
            "The same, with a name": making(name="bench"),
        }
    )
    for work, nanoseconds in took.items():
        yield Row(work, nanoseconds, "ns", target=2000)

    for work, limiters, keys in [
        ("Added to the first fork by one limiter with one key", 1, 1),
        ("... by 100,000 limiters with no keys", 100_000, 0),
        ("... by 100,000 limiters with one key each", 100_000, 1),
        ("... by one limiter with 200,000 keys", 1, 200_000),
    ]:
        added = first_fork(limiters, keys, None) - first_fork(limiters, keys, "memory://")
        yield Row(work, added, "ms", target=50 if limiters > 1 else None)

    moved, name = Limiter("5/hour"), f"bench-{os.getpid()}"
    shared = Limiter("5/hour", store=f"shared://{name}", name="bench")
    os.unlink(shared_path_prefixes()[0] + name)
    fork()
    took = race({"moved": allowing(moved), "shared": allowing(shared)}, rounds=41)
    work = "`allow(key)` after a fork, 1,000 keys, all refused"
    yield Row(work, took["moved"], "ns", "`shared://`", took["shared"], 1)


if __name__ == "__main__":
    alive = [Limiter("100/minute", store=sys.argv[3] or None) for _ in range(int(sys.argv[1]))]
    for limiter in alive:
        limiter.consume_many(range(int(sys.argv[2])))
    print(fork())
