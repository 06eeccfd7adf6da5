"""One decision in shared memory, beside an unshared peer and the usual way to share."""

import os
from collections.abc import Iterator
from functools import partial

import limits
from decisions import PEER, each, keys, peer
from harness import Fresh, Row, Work, race, redis_url

from sluicegate import Limiter
from sluicegate._native import shared_path_prefixes


def fresh_store(sample: list[str]) -> Work:
    store = f"bench-{os.getpid()}"
    limiter = Limiter("1000/hour", store=f"shared://{store}", name="bench")
    os.unlink(shared_path_prefixes()[0] + store)
    return each(limiter.allow, sample)


def rows() -> Iterator[Row]:
    sample = keys(1000)
    with redis_url() as redis:
        window = limits.strategies.MovingWindowRateLimiter(
            limits.storage.storage_from_string(redis)
        )
        took = race(
            {
                "ours": Fresh(lambda: fresh_store(sample)),
                PEER: Fresh(lambda: each(peer(1000), sample)),
                "limits": each(partial(window.hit, limits.parse("1000/hour")), sample[:500]),
            }
        )
    work = "`allow(key)` on `shared://`, 1,000 keys, logs still growing"
    yield Row(work, took["ours"], "ns", PEER, took[PEER], 1.5)
    yield Row(work, took["ours"], "ns", "limits on Redis", took["limits"], 500)
