"""Writes a sample of the current shared-memory format: python make_shared.py shared-N.zip

Each released format has its sample here, and every later release must open it whole.
"""

import os
import sys
import uuid
import zipfile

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

if __name__ == "__main__":
    name, clock = uuid.uuid4().hex, ManualClock(START)
    options = {"store": f"shared://{name}", "name": "x", "clock": clock, "max_memory": 2**20}
    for _ in range(3):
        for rate, algorithm in RATES:
            Limiter(rate, algorithm=algorithm, **options).consume_many(KEYS)
        clock.advance(1)
    with zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(shared_path_prefixes()[0] + name, "store")
    os.unlink(shared_path_prefixes()[0] + name)
