"""Writes a sample of a store's current format.

    python make_samples.py shared-N.zip
    python make_samples.py redis-N.json redis://an-empty-server

Each released format has its sample here, and every later release must open it whole.
"""

import json
import os
import sys
import uuid
import zipfile
from pathlib import Path

from sluicegate import Limiter, ManualClock
from sluicegate._native import shared_path_prefixes

START = 1_767_225_600
KEYS = [None, "alice", ("tenant", 7)]
ALGORITHMS = [
    "sliding-log",
    "sliding-counter",
    "weighted-counter",
    "fixed-window",
    "token-bucket",
    "leaky-bucket",
]
RATES = [("10/day", algorithm) for algorithm in ALGORITHMS]
RATES += [("10/month", None), ("10/calendar week", None)]


def fill(store):
    clock = ManualClock(START)
    options = {"store": store, "name": "x", "clock": clock, "max_memory": 2**20}
    for _ in range(3):
        for rate, algorithm in RATES:
            Limiter(rate, algorithm=algorithm, **options).consume_many(KEYS)
        clock.advance(1)


def write_shared(sample):
    name = uuid.uuid4().hex
    fill(f"shared://{name}")
    with zipfile.ZipFile(sample, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(shared_path_prefixes()[0] + name, "store")
    os.unlink(shared_path_prefixes()[0] + name)


def write_redis(sample, url):
    import redis

    fill(url)
    client = redis.Redis.from_url(url)
    hashes = {
        key.decode(): {name.hex(): value.hex() for name, value in client.hgetall(key).items()}
        for key in client.scan_iter()
    }
    Path(sample).write_text(json.dumps(hashes, indent=1) + "\n")


if __name__ == "__main__":
    (write_redis if sys.argv[1].startswith("redis") else write_shared)(*sys.argv[1:])
