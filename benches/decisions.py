"""One decision, through the classes."""

import asyncio
import random
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from ipaddress import IPv4Address, IPv6Address
from itertools import repeat
from typing import Any
from uuid import UUID

import limits
import rust_py_rate_limit
import throttled
import token_bucket
from harness import Fresh, Row, Work, race

from sluicegate import Limiter, TokenBucket

PEER = "rust-py-rate-limit"
PLENTY = 10**9
RATE = f"{PLENTY}/minute"
CALLS = 200_000
KEPT = "... with `release_gil=False`"


def keys(distinct: int, calls: int = CALLS, length: int = 0) -> list[str]:
    pool = [f"user:{n}".ljust(length, "x") for n in range(distinct)]
    return random.Random(1).choices(pool, k=calls)


def each(call: Callable[[str], object], keys: list[str]) -> Work:
    def work() -> int:
        for key in keys:
            call(key)
        return len(keys)

    return work


def in_batches(call: Callable[[list[str]], list[bool]], keys: list[str]) -> Work:
    batches = [keys[at : at + 1000] for at in range(0, len(keys), 1000)]
    return lambda: sum(len(call(batch)) for batch in batches)


def peer(limit: int = PLENTY) -> Any:
    return rust_py_rate_limit.RateLimiter(limit=limit, window_seconds=3600).allow


def no_key() -> Iterator[Row]:
    def consuming(release_gil: bool) -> Work:
        consume = TokenBucket(PLENTY, PLENTY, release_gil=release_gil).consume

        def work() -> int:
            for _ in repeat(None, CALLS):
                consume()
            return CALLS

        return work

    pure = token_bucket.Limiter(PLENTY, PLENTY, token_bucket.MemoryStorage()).consume
    ours = {"released": consuming(True), "kept": consuming(False)}
    took = race({**ours, PEER: each(peer(), keys(1)), "token-bucket": each(pure, keys(1))})
    work = "`TokenBucket.consume()`"
    yield Row(work, took["released"], "ns", PEER, took[PEER], 2.5, "One token bucket")
    yield Row(KEPT, took["kept"], "ns", PEER, took[PEER], 4)
    yield Row(work, took["released"], "ns", "token-bucket", took["token-bucket"])


def keyed(
    label: str,
    sample: list[Any],
    limit: int,
    targets: tuple[float | None, ...],
    *,
    fresh: bool = False,
    headline: str = "",
) -> Iterator[Row]:
    """With `fresh` each round has new limiters, so it pays for every log's growth."""
    rate = f"{limit}/hour"
    makers: dict[str, Callable[[], Work]] = {
        "released": lambda: each(Limiter(rate).allow, sample),
        "kept": lambda: each(Limiter(rate, release_gil=False).allow, sample),
        "batch": lambda: in_batches(Limiter(rate).consume_many, sample),
        PEER: lambda: each(peer(limit), sample),
    }
    took = race({name: Fresh(make) if fresh else make() for name, make in makers.items()})
    works = {
        "released": f"`allow(key)`, {label}",
        "kept": KEPT,
        "batch": "... through `consume_many`",
    }
    for (name, work), target in zip(works.items(), targets, strict=False):
        yield Row(work, took[name], "ns", PEER, took[PEER], target, headline * (name == "released"))


def beside_our_plain_call() -> Iterator[Row]:
    """A ratio of 0.62 here means that it costs 1.6 times as much."""
    chance, strings = random.Random(2), keys(1000)

    def objects(make: Callable[[int], object], bits: int) -> list[Any]:
        return chance.choices([make(chance.getrandbits(bits)) for _ in range(1000)], k=CALLS)

    def growing(rate: str, sample: list[Any] = strings, overrides: int = 0) -> Fresh:
        def make() -> Work:
            limiter = Limiter(rate)
            for nth in range(overrides):
                limiter.override(f"other:{nth}", "5/hour")
            return each(limiter.allow, sample)

        return Fresh(make)

    cases = {
        "Two rules": (growing("1000/minute; 2000/hour"), 1.6),
        "... one of them daily": (growing("1000/minute; 20k/day"), 1.6),
        "... one of them a calendar quota": (growing("1000/minute; 20k/month"), 1.6),
        "Another key has an override": (growing("1000/hour", overrides=1), 1.1),
        "1,000 other keys have overrides": (growing("1000/hour", overrides=1000), 1.1),
        "A UUID key": (growing("1000/hour", objects(lambda n: UUID(int=n), 128)), 2.5),
        "An IPv4 key": (growing("1000/hour", objects(IPv4Address, 32)), 2.5),
        "An IPv6 key": (growing("1000/hour", objects(IPv6Address, 128)), 2.5),
    }
    took = race({"plain": growing("1000/hour")} | {name: it[0] for name, it in cases.items()})
    for name, (_, most) in cases.items():
        yield Row(name, took[name], "ns", "our plain call", took["plain"], round(1 / most, 3))


def with_a_second_thread() -> Iterator[Row]:
    """Releasing the GIL costs more from then on. floodgate-rs starts a thread, so it comes here."""
    sample, done = keys(1000), threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield from keyed("logs still growing, a second thread alive", sample, 1000, (None,), fresh=True)
    done.set()
    thread.join()
    if sys.version_info >= (3, 15):
        return  # floodgate-rs 0.1.3 crashes there.
    import floodgate

    ours = Fresh(lambda: each(Limiter("1000/hour", release_gil=False).allow, sample))
    theirs = Fresh(lambda: each(floodgate.FixedMapping(1000, timedelta(hours=1)).trigger, sample))
    took = race({"ours": ours, "theirs": theirs})
    yield Row(KEPT, took["ours"], "ns", "floodgate-rs", took["theirs"], 1.7)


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
    label, headline = "1,000 keys, logs still growing", "One of 1,000 growing logs"
    yield from keyed(label, keys(1000), 1000, (2, 2.8, 4), fresh=True, headline=headline)
    yield from keyed("1,000 keys, all refused", keys(1000), 10, (2.2, 3.2, 4))
    label = "1,000 keys of 64 characters, logs still growing"
    yield from keyed(label, keys(1000, length=64), 1000, (None,), fresh=True)
    yield from keyed("200,000 keys", keys(200_000, 400_000), 1000, (1.25, 1.8, 4))
    yield from keyed("1 key", keys(1), PLENTY, (2.3, 3.5))
    yield from no_key()
    yield from beside_our_plain_call()
    yield from beside_pure_python()
    yield from with_a_second_thread()
    yield from threaded()
