"""A shared store of the default size that is full: who gets through, and at what cost."""

import gc
import logging
import os
import time
from collections.abc import Iterator

from harness import Row

from sluicegate import Limiter, ManualClock
from sluicegate._native import shared_path_prefixes

FIVE_RULES = "1000/hour; 1500/90 minutes; 2000/2 hours; 2500/150 minutes; 3000/3 hours"


def limiter_of(rate: str, clock: ManualClock) -> Limiter:
    store = f"bench-{os.getpid()}"
    limiter = Limiter(rate, store=f"shared://{store}", name="bench", clock=clock)
    os.unlink(shared_path_prefixes()[0] + store)
    return limiter


def busy(label: str, rate: str, clients: int) -> Iterator[Row]:
    """Each client tries 1,500 times: every two seconds, and then at 900 an hour."""
    keys = list(range(clients))
    for gap, work, expected in [(2, "admitted over the limit", 1000), (4, "refused", 1500)]:
        clock = ManualClock()
        limiter, wrong, start = limiter_of(rate, clock), 0, time.perf_counter_ns()
        for nth in range(1500):
            wrong += limiter.consume_many(keys).count(nth >= expected)
            clock.advance(gap)
        took = (time.perf_counter_ns() - start) / 1500 / clients
        yield Row(f"{label}, each every {gap} s: {work}", wrong, "calls")
        yield Row("... each, through `consume_many`", took, "ns")


def flood() -> Iterator[Row]:
    allow, keys = limiter_of("5/hour", ManualClock()).allow, range(3_000_000)
    gc.disable()
    got = worst = 0
    for key in keys:
        start = time.thread_time_ns()
        allow(key)
        worst = max(worst, time.thread_time_ns() - start)
        got += key > 1_000_000 and key % 50_000 == 0 and allow("client")
    gc.enable()
    yield Row(
        "3 million new keys under `5/hour`: a client that comes among them gets", got, "calls"
    )
    yield Row("... the longest call", worst / 1e6, "ms", target=5)


def rows() -> Iterator[Row]:
    logging.getLogger("sluicegate").setLevel(logging.ERROR)
    yield from busy("100,000 clients under `1000/hour`", "1000/hour", 100_000)
    yield from busy("20,000 clients under five rules", FIVE_RULES, 20_000)
    yield from flood()
