"""How decisions on distinct keys scale with threads. Run it on a free-threaded Python too.

It needs no other package: `python benches/run.py threads`.
"""

import os
import sys
import threading
from collections.abc import Iterator

from harness import Row, Work, race

from sluicegate import Limiter

CALLS = 500_000


def in_threads(count: int) -> Work:
    limiter = Limiter("1000M/minute", release_gil=False)

    def spend(thread: int) -> None:
        allow, keys = limiter.allow, [f"{thread}:{n}" for n in range(100)]
        for _ in range(CALLS // len(keys)):
            for key in keys:
                allow(key)

    def work() -> int:
        threads = [threading.Thread(target=spend, args=(nth,)) for nth in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return count * CALLS

    return work


def rows() -> Iterator[Row]:
    gil = "on" if getattr(sys, "_is_gil_enabled", lambda: True)() else "off"
    counts = sorted({1, 2, os.cpu_count() or 2, 8})
    took = race({str(count): in_threads(count) for count in counts}, rounds=7)
    for count in counts[1:]:
        yield Row(f"{count} threads, GIL {gil}", took[str(count)], "ns", "one thread", took["1"])
