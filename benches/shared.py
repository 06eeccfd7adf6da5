"""One decision in shared memory, beside an unshared peer and the usual way to share."""

import os
from collections.abc import Iterator
from functools import partial

import limits
from decisions import PEER, RATE, each, keys, peer
from harness import Row, race, redis_url

from sluicegate import Limiter
from sluicegate._native import shared_path_prefixes


def rows() -> Iterator[Row]:
    store = f"bench-{os.getpid()}"
    with redis_url() as redis:
        window = limits.strategies.MovingWindowRateLimiter(
            limits.storage.storage_from_string(redis)
        )
        for label, distinct in [("1 key", 1), ("1,000 keys", 1000)]:
            sample = keys(distinct)
            took = race(
                {
                    "ours": each(
                        Limiter(RATE, store=f"shared://{store}", name=label).allow, sample
                    ),
                    PEER: each(peer(), sample),
                    "limits": each(partial(window.hit, limits.parse("10000/minute")), sample[:500]),
                }
            )
            work = f"`allow(key)` on `shared://`, {label}"
            yield Row(work, took["ours"], "ns", PEER, took[PEER], 1)
            yield Row(work, took["ours"], "ns", "limits on Redis", took["limits"], 500)
    os.unlink(shared_path_prefixes()[0] + store)
