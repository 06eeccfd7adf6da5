"""aiolimiter, ratelimit and token-bucket."""

import asyncio
import pickle
import random
import selectors
import time
from unittest import mock

import pytest

from sluicegate.compat import ratelimit, token_bucket
from sluicegate.compat.aiolimiter import AsyncLimiter


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its time jumps to the next timer."""

    def __init__(self):
        self.now = 0.0
        selector = selectors.DefaultSelector()
        selector.select = self.skip
        super().__init__(selector)

    def skip(self, timeout):
        assert timeout is not None, "every task waits for ever"
        self.now += timeout
        return []

    def time(self):
        return self.now


def run(coroutine):
    loop = VirtualLoop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()


def now():
    return asyncio.get_running_loop().time()


@pytest.mark.parametrize("seed", range(5))
def test_aiolimiter_admits_each_task_when_the_original_does(seed, both):
    async def traffic(package):
        # These are exact in binary. With others the original's floats spin on a virtual clock.
        limiter, rng = package.AsyncLimiter(4, 2), random.Random(seed)

        async def task(start, amount):
            await asyncio.sleep(start)
            await limiter.acquire(amount)
            return now()

        starts = [start / 4 + 2**-9 * nth for nth, start in enumerate(rng.sample(range(160), 60))]
        return await asyncio.gather(*(task(at, rng.choice([0.5, 1, 1, 2, 4])) for at in starts))

    theirs, ours = (run(traffic(package)) for package in both("aiolimiter"))
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert max(ours) > 41


def test_aiolimiter_a_cancelled_waiter_costs_nothing_even_once_woken():
    async def main():
        limiter = AsyncLimiter(1, 1)
        await limiter.acquire()
        first, second, third = (asyncio.create_task(limiter.acquire()) for _ in range(3))
        await asyncio.sleep(0.5)
        first.cancel()
        asyncio.get_running_loop().call_at(1 + 1e-10, second.cancel)
        await third
        return now(), second.cancelled()

    assert run(main()) == (pytest.approx(1), True)


def test_aiolimiter_keeps_its_pace_with_fractions_and_a_changed_rate():
    async def main():
        limiter = AsyncLimiter(2, 60)
        for _ in range(3):
            await limiter.acquire(2 / 3)
        assert now() == 0 and not limiter.has_capacity(0.01)
        waiter = asyncio.create_task(limiter.acquire())
        await asyncio.sleep(0)
        limiter.time_period = 6
        await waiter
        for amount in (-1, 3, float("nan")):
            with pytest.raises(ValueError, match="amount"):
                await limiter.acquire(amount)
        return now()

    assert run(main()) == pytest.approx(3, abs=1e-4)


def test_aiolimiter_works_on_one_loop_after_another():
    limiter = AsyncLimiter(1, 1)

    async def main():
        await asyncio.gather(*(limiter.acquire() for _ in range(4)))
        return now()

    assert run(main()) == 3
    with pytest.warns(RuntimeWarning, match="re-used across loops"):
        assert 3 <= run(main()) <= 4


@pytest.mark.parametrize("raises", [True, False])
def test_ratelimit_answers_as_the_original_does(raises, both, fake_time):
    def outcome(function, argument):
        try:
            return function(value=argument)
        except Exception as refusal:
            return type(refusal).__name__, refusal.args, refusal.period_remaining

    functions = [
        package.limits(3.7, 10, fake_time, raises)(lambda value: value)
        for package in both("ratelimit")
    ]
    rng, refusals = random.Random(1), 0
    for call in range(1000):
        fake_time.advance(rng.choice([0, 0.5, 1, 1, 2.5, 10]))
        theirs, ours = (outcome(function, call) for function in functions)
        assert ours == theirs
        refusals += ours != call
    assert refusals > 200


def test_ratelimit_opens_its_first_window_at_decoration(fake_time):
    limited = ratelimit.limits(1, 10, fake_time)(lambda: None)
    fake_time.advance(7)
    limited()
    with pytest.raises(ratelimit.RateLimitException) as caught:
        limited()
    copied = pickle.loads(pickle.dumps(caught.value))
    assert (str(copied), copied.period_remaining) == ("too many calls", 3)


def test_ratelimit_sleeps_out_the_window(fake_time):
    limited = ratelimit.sleep_and_retry(ratelimit.limits(2, 10, fake_time)(fake_time))
    with mock.patch("time.sleep", fake_time.advance):
        start = fake_time.now
        assert [limited() - start for _ in range(5)] == [0, 0, 10, 10, 20]


def test_ratelimit_lets_the_loop_run_while_a_coroutine_waits():
    async def main():
        @ratelimit.sleep_and_retry
        @ratelimit.limits(1, 10, now)
        async def limited():
            return now()

        return await asyncio.gather(limited(), limited(), asyncio.sleep(1, "awake"))

    with mock.patch("time.sleep", side_effect=AssertionError):
        assert run(main()) == [0, 10, "awake"]


@pytest.mark.parametrize(
    "options", [{"period": 0}, {"period": float("nan")}, {"calls": float("nan")}]
)
def test_ratelimit_refuses_a_limit_that_would_do_nothing(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ratelimit.limits(**options)


class OwnBuckets(token_bucket.MemoryStorage):
    """A subclass is asked through its methods."""


@pytest.mark.parametrize("storage", [token_bucket.MemoryStorage, OwnBuckets])
def test_token_bucket_answers_as_the_original_does(storage, both, fake_time, monkeypatch):
    monkeypatch.setattr(time, "monotonic", fake_time)
    peer = both("token_bucket")[0]
    storages = [peer.MemoryStorage(), storage()]
    sizes = {"a": (0.5, 3), "b": (2.25, 10), b"c": (0.5, 3)}
    limiters = [
        {key: package.Limiter(*size, where) for key, size in sizes.items()}
        for package, where in zip((peer, token_bucket), storages, strict=True)
    ]
    assert [where.get_token_count("a") for where in storages] == [0, 0]
    rng, refusals = random.Random(1), 0
    for _ in range(2000):
        fake_time.advance(rng.choice([0, 0, 0.25, 1, 3]))
        key, tokens = rng.choice(list(sizes)), rng.choice([1, 1, 1.5, 4])
        theirs, ours = (by_key[key].consume(key, tokens) for by_key in limiters)
        assert ours == theirs
        assert storages[1].get_token_count(key) == storages[0].get_token_count(key)
        refusals += not ours
    assert refusals > 300


def test_token_bucket_refuses_nan():
    storage = token_bucket.MemoryStorage()
    with pytest.raises(ValueError, match="rate"):
        token_bucket.Limiter(float("nan"), 1, storage)
    with pytest.raises(ValueError, match="num_tokens"):
        token_bucket.Limiter(1, 1, storage).consume("key", float("nan"))


def test_token_bucket_forgets_full_buckets_and_keeps_the_rest(fake_time, monkeypatch):
    monkeypatch.setattr(time, "monotonic", fake_time)
    storage = token_bucket.MemoryStorage()
    quick, slow = token_bucket.Limiter(1, 2, storage), token_bucket.Limiter(1e-6, 2, storage)
    slow.consume("slow")
    for key in range(1, 100_000):
        quick.consume(key)
        fake_time.now += 0.01
    assert sum(storage.get_token_count(key) > 0 for key in range(1, 100_000)) < 20_000
    assert storage.get_token_count("slow") == pytest.approx(1, abs=0.01)
