"""One decision, through the classes."""

import asyncio
import random
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

import limits
import rust_py_rate_limit
import throttled
import token_bucket
from harness import Row, Work, race

from sluicegate import Limiter, TokenBucket

PEER = "rust-py-rate-limit"
PLENTY = 10**9
RATE = f"{PLENTY}/minute"
CALLS = 200_000


def keys(distinct: int, calls: int = CALLS, length: int = 0) -> list[str]:
    pool = [f"user:{n}".ljust(length, "x") for n in range(distinct)]
    return random.Random(1).choices(pool, k=calls)


def each(call: Callable[[str], object], keys: list[str]) -> Work:
    def work() -> int:
        for key in keys:
            call(key)
        return len(keys)

    return work


def peer(limit: int = PLENTY) -> Any:
    return rust_py_rate_limit.RateLimiter(limit=limit, window_seconds=60).allow


def no_key() -> Iterator[Row]:
    consume = TokenBucket(PLENTY, PLENTY).consume

    def ours() -> int:
        for _ in repeat(None, CALLS):
            consume()
        return CALLS

    pure = token_bucket.Limiter(PLENTY, PLENTY, token_bucket.MemoryStorage()).consume
    took = race({"ours": ours, PEER: each(peer(), keys(1)), "token-bucket": each(pure, keys(1))})
    work = "`TokenBucket.consume()`"
    yield Row(work, took["ours"], "ns", PEER, took[PEER], 2, "One token bucket")
    yield Row(work, took["ours"], "ns", "token-bucket", took["token-bucket"])


def keyed(label: str, sample: list[str], limit: int = PLENTY, **options: Any) -> Iterator[Row]:
    rate = f"{limit}/minute"
    batch = Limiter(rate, **options).consume_many
    batches = [sample[at : at + 1000] for at in range(0, len(sample), 1000)]
    took = race(
        {
            "released": each(Limiter(rate, **options).allow, sample),
            "kept": each(Limiter(rate, release_gil=False, **options).allow, sample),
            "batch": lambda: sum(len(batch(keys)) for keys in batches),
            PEER: each(peer(limit), sample),
        }
    )
    yield Row(
        f"`allow(key)`, {label}",
        took["released"],
        "ns",
        PEER,
        took[PEER],
        1.7,
        "One of 1,000 keys" * (label == "1,000 keys"),
    )
    yield Row("... with `release_gil=False`", took["kept"], "ns", PEER, took[PEER], 2.7)
    yield Row("... through `consume_many`", took["batch"], "ns", PEER, took[PEER], 4)


def beside_pure_python() -> Iterator[Row]:
    sample = keys(1000, 20_000)
    window = limits.strategies.MovingWindowRateLimiter(limits.storage.MemoryStorage())
    throttle = throttled.Throttled(using="sliding_window", quota=throttled.per_min(1000))
    decide = Limiter("1000/minute").decide
    aio = Limiter("1000/minute").aio

    def detailed() -> int:
        for key in sample:
            decide(1, key)
        return len(sample)

    async def awaited() -> int:
        for key in sample:
            await aio.allow(key)
        return len(sample)

    took = race(
        {
            "allow": each(Limiter("1000/minute").allow, sample),
            "decide": detailed,
            "aio": lambda: asyncio.run(awaited()),
            "limits": each(partial(window.hit, limits.parse("1000/minute")), sample),
            "throttled-py": each(throttle.limit, sample),
        }
    )
    yield Row(
        "`allow(key)`, 1,000 keys",
        took["allow"],
        "ns",
        "limits",
        took["limits"],
        25,
        "A key's sliding log",
    )
    yield Row("`await aio.allow(key)`", took["aio"], "ns", "limits", took["limits"])
    yield Row("`decide(1, key)`", took["decide"], "ns", "throttled-py", took["throttled-py"])


def threaded() -> Iterator[Row]:
    def in_threads(call: Callable[[str], object]) -> Work:
        def work() -> int:
            threads = [
                threading.Thread(target=each(call, [f"user:{n}"] * 20_000)) for n in range(8)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            return 8 * 20_000

        return work

    took = race({"ours": in_threads(Limiter(RATE).allow), PEER: in_threads(peer())})
    yield Row("8 threads on distinct keys", took["ours"], "ns", PEER, took[PEER], 1)


def rows() -> Iterator[Row]:
    yield from no_key()
    yield from keyed("1 key", keys(1))
    yield from keyed("1,000 keys", keys(1000))
    yield from keyed("1,000 keys, all refused", keys(1000), limit=10)
    yield from keyed("1,000 keys of 64 characters", keys(1000, length=64))
    yield from keyed("200,000 keys", keys(200_000, 400_000))
    label = "200,000 keys, a fixed window like the peer's"
    yield from keyed(label, keys(200_000, 400_000), algorithm="fixed-window")
    yield from beside_pure_python()
    yield from threaded()
