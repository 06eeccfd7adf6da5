"""What one process must be told, whatever its store."""

import asyncio
import math
import random
import sys
import threading
import uuid
from datetime import datetime, timezone
from typing import Any

import pytest

from sluicegate import (
    FixedWindow,
    LeakyBucket,
    Limiter,
    ManualClock,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from sluicegate.stores.conformance._model import Model as _Model

ALGORITHMS = [
    "sliding-log",
    "sliding-counter",
    "weighted-counter",
    "fixed-window",
    "token-bucket",
    "leaky-bucket",
]
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


@pytest.fixture
def name() -> str:
    """New for each test, so that the store need not be empty."""
    return uuid.uuid4().hex


@pytest.fixture
def clock() -> ManualClock:
    return ManualClock()


@pytest.fixture
def options(store: object, name: str, clock: ManualClock) -> dict[str, Any]:
    """A fallback would pass every test, so a failure has to raise."""
    return {"store": store, "name": name, "clock": clock, "on_error": "raise"}


def passed(limiter: Limiter, tries: int, key: str | None = None) -> int:
    return sum(limiter.allow(key) for _ in range(tries))


@pytest.mark.parametrize("bucket", [TokenBucket, LeakyBucket])
def test_a_bucket_refills_at_its_rate_up_to_its_capacity(
    bucket: type[TokenBucket | LeakyBucket], options: dict[str, Any], clock: ManualClock
) -> None:
    limiter = bucket(10, 2, **options)
    assert passed(limiter, 10) == 10
    clock.advance(3)
    assert passed(limiter, 8) == 6
    clock.advance(10**6)
    assert limiter.decide(5).remaining == 5
    clock.advance(1)
    assert limiter.peek().remaining == 7


def test_a_float_rate_is_its_simplest_fraction(options: dict[str, Any], clock: ManualClock) -> None:
    bucket = TokenBucket(1, 1 / 60, **options)
    assert bucket.consume()
    clock.advance(59.999999)
    assert not bucket.consume()
    clock.advance(0.000001)
    assert bucket.consume()


def test_polling_loses_nothing(options: dict[str, Any], clock: ManualClock) -> None:
    limiter = Limiter("100/minute", algorithm="token-bucket", **options)
    limiter.consume(100)
    total = 0
    for _ in range(600):
        clock.advance(0.1)
        total += limiter.allow()
    assert total == 100


@pytest.mark.parametrize(
    ("algorithm", "more"),
    [("fixed-window", 100), ("weighted-counter", 0), ("sliding-log", 0), ("sliding-counter", 0)],
)
def test_bursts_either_side_of_a_window_edge(
    algorithm: str, more: int, options: dict[str, Any], clock: ManualClock
) -> None:
    limiter = Limiter("100/minute", algorithm=algorithm, **options)
    clock.advance(59.5)
    assert passed(limiter, 100) == 100
    clock.advance(1)
    assert passed(limiter, 100) == more


def test_the_weighted_counter_fades_the_last_window(
    options: dict[str, Any], clock: ManualClock
) -> None:
    limiter = SlidingWindowCounter(60, 100, weighted=True, **options)
    limiter.consume(80)
    clock.advance(75)
    assert limiter.peek().remaining == 40


@pytest.mark.parametrize("window", [SlidingWindowCounter, SlidingWindowLog])
@pytest.mark.parametrize("start", [0, 0.3, 59.999, 1_700_000_017.25])
def test_a_token_exactly_one_window_old_no_longer_counts(
    window: type[SlidingWindowCounter | SlidingWindowLog],
    start: float,
    options: dict[str, Any],
    clock: ManualClock,
) -> None:
    limiter = window(60, 10, **options)
    clock.advance(start)
    results = []
    for _ in range(15):
        results.append(limiter.is_allowed("a"))
        clock.advance(5)
    assert results == [True] * 10 + [False] * 2 + [True] * 3


def test_fixed_windows_are_aligned_to_the_epoch(
    options: dict[str, Any], clock: ManualClock
) -> None:
    clock.advance(1_700_000_000)
    assert FixedWindow(3600, 1, **options).decide().reset_after == 2800


def test_a_quota_resets_on_the_calendar(options: dict[str, Any], clock: ManualClock) -> None:
    clock.advance(datetime(2026, 1, 20, tzinfo=timezone.utc).timestamp())
    limiter = Limiter("10/month", **options)
    assert passed(limiter, 11) == 10
    clock.advance(limiter.decide().retry_after)
    assert clock() == datetime(2026, 2, 1, tzinfo=timezone.utc).timestamp()
    assert passed(limiter, 11) == 10


@each_algorithm
def test_a_refusal_costs_nothing(algorithm: str, options: dict[str, Any]) -> None:
    limiter = Limiter("10/minute", algorithm=algorithm, **options)
    for cost in [11, 10**30]:
        assert limiter.decide(cost).retry_after == math.inf
    assert [limiter.consume(cost) for cost in (3, 8, 1, 0)] == [True, False, True, True]
    assert limiter.peek(6) and limiter.peek().remaining == 6


@pytest.mark.parametrize("rate", ["20/minute; 5/second", "5/second; 20/minute"])
def test_layers_are_charged_all_or_nothing(
    rate: str, options: dict[str, Any], clock: ManualClock
) -> None:
    limiter = Limiter(rate, **options)
    assert passed(limiter, 30) == 5
    assert limiter.peek().rule == "5/second"
    total = 0
    for _ in range(30):
        clock.advance(1)
        total += limiter.allow()
    assert total == 15


def test_the_longest_wait_speaks_for_all_layers(options: dict[str, Any]) -> None:
    limiter = Limiter("5/second; 5/minute", **options)
    limiter.consume(5)
    decision = limiter.decide()
    assert (decision.rule, decision.retry_after) == ("5/minute", 60)


@each_algorithm
def test_retry_after_is_true(algorithm: str, options: dict[str, Any], clock: ManualClock) -> None:
    limiter = Limiter("7/3s; 20/minute", algorithm=algorithm, **options)
    chance = random.Random(1)
    refusals = 0
    for _ in range(100):
        clock.advance(chance.random())
        cost = chance.randint(1, 7)
        if not (decision := limiter.decide(cost)):
            refusals += 1
            clock.advance(decision.retry_after - 0.000001)
            assert not limiter.consume(cost)
            clock.advance(0.000001)
            assert limiter.consume(cost)
    assert refusals > 20


@each_algorithm
def test_usage_outlives_a_change_of_amount(algorithm: str, options: dict[str, Any]) -> None:
    limiters = {n: Limiter(f"{n}/minute", algorithm=algorithm, **options) for n in (10, 5, 12)}
    assert [passed(limiter, 20) for limiter in limiters.values()] == [10, 0, 2]


def test_keys_and_names_count_apart(options: dict[str, Any]) -> None:
    one, other = (
        Limiter("1/minute", **options),
        Limiter("1/minute", **options | {"name": options["name"] + "2"}),
    )
    assert one.consume_many(["a", "b", "a", None, "", None]) == [
        True,
        True,
        False,
        True,
        True,
        False,
    ]
    assert other.allow("a")


def test_reset_forgets_one_key_under_every_rule(options: dict[str, Any]) -> None:
    limiter, other_tier = Limiter("1/minute; 1/day", **options), Limiter("1/hour", **options)
    assert limiter.consume_many(["a", "b"]) == other_tier.consume_many(["a", "b"]) == [True, True]
    limiter.reset("a")
    assert limiter.consume_many(["a", "b"]) == other_tier.consume_many(["a", "b"]) == [True, False]


@each_algorithm
def test_a_step_back_neither_frees_nor_locks_out(algorithm: str, store: object, name: str) -> None:
    now = 7200.0
    limiter = Limiter(
        "5/minute", algorithm=algorithm, store=store, name=name, on_error="raise", clock=lambda: now
    )
    limiter.consume(5)
    now -= 3600
    assert not limiter.allow()
    now += 72 if algorithm == "weighted-counter" else 60
    assert limiter.allow()


@each_algorithm
@pytest.mark.parametrize(
    "rate",
    [
        "5/second; 40/minute",
        "3000/minute",
        "1000000000000000/3650 days; 9/calendar hour",
        "900/calendar week; 2000/2 months",
    ],
)
def test_every_store_agrees_with_the_model_and_with_private_memory(
    algorithm: str, rate: str, options: dict[str, Any], clock: ManualClock
) -> None:
    clock.advance(1_700_000_000)
    limiter = Limiter(rate, algorithm=algorithm, **options)
    in_memory = Limiter(rate, algorithm=algorithm, clock=clock)
    model = _Model(rate, algorithm, clock)
    chance = random.Random(2)
    for _ in range(2500):
        clock.advance(chance.choice([0, 0.001, 0.02, 0.02, 0.03]) * chance.choice([1] * 99 + [300]))
        call = chance.choice(["decide"] * 9 + ["peek"])
        cost, key = chance.choice([1] * 9 + [0, 2, 4]), chance.choice("aaaaaaab")
        decision = getattr(limiter, call)(cost, key)
        model.check(decision, cost, key, spends=call == "decide")
        # The model leaves a merged log some latitude, but all stores must merge alike.
        assert decision == getattr(in_memory, call)(cost, key)


@pytest.mark.parametrize("release_gil", [True, False])
@pytest.mark.parametrize("rate", ["1000/hour", "1000/day burst 1000; 2000/hour"])
def test_threads_get_exactly_the_limit(
    rate: str, release_gil: bool, store: object, name: str
) -> None:
    limiter = Limiter(rate, store=store, name=name, on_error="raise", release_gil=release_gil)
    counts: list[int] = []
    threads = [
        threading.Thread(target=lambda: counts.append(passed(limiter, 400))) for _ in range(8)
    ]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert sum(counts) == 1000


@each_algorithm
@pytest.mark.parametrize(
    "rate", ["999999999999999/3001 days", "1.7/3s burst 50", "7/year; 3/month; 1/calendar week"]
)
def test_every_store_agrees_on_huge_numbers_and_a_clock_that_jumps(
    algorithm: str, rate: str, options: dict[str, Any], clock: ManualClock
) -> None:
    limiter = Limiter(rate, algorithm=algorithm, **options)
    in_memory = Limiter(rate, algorithm=algorithm, clock=clock)
    model = _Model(rate, algorithm, clock)
    chance = random.Random(4)
    for _ in range(300):
        clock.advance(chance.choice([0.000001, 1.1, 3601, 86400 * 9.3]) * chance.random())
        cost = chance.randint(0, in_memory.peek().limit // chance.choice([1, 50]) + 1)
        decision = limiter.decide(cost)
        model.check(decision, cost)
        assert decision == in_memory.decide(cost)
        clock.advance(-chance.choice([0, 0, 0, 0.000002]))


def test_aio_has_the_same_methods_and_usage(store: object, name: str) -> None:
    limiter = Limiter("8/minute", store=store, name=name, on_error="raise", clock=ManualClock())
    aio = limiter.aio

    async def spend() -> None:
        assert await asyncio.create_task(aio.allow("a")) and await aio.is_allowed("a")
        assert await aio.consume(2, "a") and await aio.consume(tokens_to_consume=2, key="a")
        assert await aio.consume_many(["a", "b"]) == [True, True]
        assert await aio.peek(1, "a") == limiter.peek(1, "a")
        assert (await aio.decide(1, "a")).remaining == 0
        await aio.reset("a")

    asyncio.run(spend())
    asyncio.run(spend())
