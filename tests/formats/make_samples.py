"""Writes a sample of a store's current format.

    python make_samples.py shared-N.zip, shared-N-busy.zip or shared-N-full.zip
    python make_samples.py redis-N.json or redis-N-busy.json redis://an-empty-server
    python make_samples.py database-N.json

Each released format has its sample here, and every later release must open it whole. A format
that gained overrides has a sample from before, and one with them.
"""

import contextlib
import json
import os
import sqlite3
import sys
import tempfile
import time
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
BUSY = ["1000/hour", "9000/10 minutes", "100k/day"]


def fill(store):
    clock = ManualClock(START)
    options = {"store": store, "name": "x", "clock": clock, "max_memory": 2**20}
    for _ in range(3):
        for rate, algorithm in RATES:
            Limiter(rate, algorithm=algorithm, **options).consume_many(KEYS)
        clock.advance(1)
    Limiter("1/day", **options).override("bob", "4/day")


def be_busy(store, clock):
    """Long logs: of single tokens that have begun to expire, merged, and of several tokens each."""
    options = {"store": store, "name": "busy", "clock": clock, "max_memory": 2**20}
    limiters = singles, merged, costly = [Limiter(rate, **options) for rate in BUSY]
    for nth in range(9000):
        clock.advance(0.45)
        merged.consume(1 + nth % 3, "busy")
        if nth % 10 == 0:
            singles.allow("busy")
            costly.reserve(nth % 70, "busy").settle(nth % 50)
    return limiters


def fill_up(store):
    options = {"store": store, "name": "x", "clock": ManualClock(START), "max_memory": 65536}
    Limiter("1/day", algorithm="fixed-window", **options).consume_many(range(950))


def write_shared(sample):
    name = uuid.uuid4().hex
    if "busy" in sample:
        be_busy(f"shared://{name}", ManualClock(START))
    else:
        (fill_up if "full" in sample else fill)(f"shared://{name}")
    with zipfile.ZipFile(sample, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(shared_path_prefixes()[0] + name, "store")
    os.unlink(shared_path_prefixes()[0] + name)


def write_redis(sample, url):
    import redis

    if "busy" in sample:
        be_busy(url, ManualClock(START))
    else:
        fill(url)
    client = redis.Redis.from_url(url)
    hashes = {
        key.decode(): {name.hex(): value.hex() for name, value in client.hgetall(key).items()}
        for key in client.scan_iter()
    }
    Path(sample).write_text(json.dumps(hashes, indent=1) + "\n")


def write_database(sample):
    """Every database holds the same values. Their usage expires by this machine's clock, so the
    sample's time of writing is kept, for a test to go back to."""
    with tempfile.TemporaryDirectory() as folder:
        fill(f"sqlite:///{folder}/store")
        with contextlib.closing(sqlite3.connect(f"{folder}/store")) as file:
            rows = file.execute("SELECT id, hex(value) FROM sluicegate WHERE length(value)")
            content = {"written": int(time.time()), "values": dict(rows)}
    Path(sample).write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    writers = {"shared": write_shared, "redis": write_redis, "database": write_database}
    writers[sys.argv[1].partition("-")[0]](*sys.argv[1:])
