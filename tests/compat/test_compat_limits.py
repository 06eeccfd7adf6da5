import asyncio
import copy
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest

from sluicegate.compat import limits
from sluicegate.compat.limits import parse, parse_many
from sluicegate.compat.limits.errors import ConfigurationError, StorageError
from sluicegate.compat.limits.storage import MemoryStorage, storage_from_string
from sluicegate.compat.limits.strategies import STRATEGIES, FixedWindowRateLimiter

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


class Counting(MemoryStorage):
    """An override sends strategies the way that they go for a storage of the user's own."""

    calls = 0

    def incr(self, key, expiry, amount=1):
        self.calls += 1
        return super().incr(key, expiry, amount)


class AsyncCounting(limits.aio.storage.MemoryStorage):
    async def check(self):
        return True


class Awaited:
    def __init__(self, strategy, loop):
        self.strategy, self.loop = strategy, loop

    def __getattr__(self, name):
        method = getattr(self.strategy, name)
        return lambda *args, **kwargs: self.loop.run_until_complete(method(*args, **kwargs))


@pytest.fixture(params=["memory", "shared", "redis", "overridden", "async", "async overridden"])
def ours(request, strategy, shared_url):
    if request.param.startswith("async"):
        loop = asyncio.new_event_loop()
        request.addfinalizer(loop.close)
        is_plain = request.param == "async"
        storage = storage_from_string("async+memory://") if is_plain else AsyncCounting()
        return Awaited(limits.aio.strategies.STRATEGIES[strategy](storage), loop)
    if request.param == "redis":
        return STRATEGIES[strategy](storage_from_string(request.getfixturevalue("redis_url")))
    make = {"memory": MemoryStorage, "overridden": Counting}.get(request.param)
    return STRATEGIES[strategy](make() if make else storage_from_string(shared_url))


@every_strategy
def test_seeded_traffic_gets_the_same_answers_as_from_the_original(strategy, ours, both, fake_time):
    peer = both("limits")[0]
    theirs = peer.strategies.STRATEGIES[strategy](peer.storage.MemoryStorage())
    # Its timer thread drops entries behind the caller's back, at moments that no seed fixes.
    theirs.storage.timer.cancel()
    theirs.storage.timer = mock.Mock()
    rng, refusals = random.Random(strategy), 0
    for _ in range(1500):
        fake_time.advance(rng.choice([0, 0, rng.randrange(1, 900_000) / 1e6]))
        rate, key = rng.choice(["4/2 seconds", "30/minute"]), rng.choice([("a",), ("b", 7)])
        item, their_item, cost = parse(rate), peer.parse(rate), rng.choice([1, 1, 2, 5])
        assert item.key_for(*key) == their_item.key_for(*key)
        if rng.random() < 0.01:
            ours.clear(item, *key), theirs.clear(their_item, *key)
        assert ours.test(item, *key, cost=cost) == theirs.test(their_item, *key, cost=cost)
        fits = ours.hit(item, *key, cost=cost)
        assert fits == theirs.hit(their_item, *key, cost=cost)
        refusals += not fits
        stats, expected = (
            ours.get_window_stats(item, *key),
            theirs.get_window_stats(their_item, *key),
        )
        assert stats.remaining == expected.remaining
        if stats.remaining < item.amount:
            assert stats.reset_time == pytest.approx(expected.reset_time, abs=1e-4, rel=0)
    assert 300 < refusals < 1200


@pytest.mark.parametrize(
    "rate",
    [
        "1/second",
        " 2 PER  3minutes",
        "1/day|2/month,3/year;0/0 hour",
        "1/s",
        "1/second;",
        "",
        "1.5/day",
    ],
)
def test_rates_parse_as_in_the_original(rate, both):
    def parsed(package):
        try:
            return [(str(item), item.get_expiry()) for item in package.parse_many(rate)]
        except ValueError:
            return "refused"

    assert parsed(both("limits")[0]) == parsed(limits)


@pytest.mark.parametrize(
    ("strategy", "at_the_edge"), [("fixed-window", True), ("moving-window", False)]
)
def test_only_a_moving_window_counts_a_hit_exactly_one_period_old(strategy, at_the_edge, fake_time):
    limiter, item = STRATEGIES[strategy](MemoryStorage()), parse("1/minute")
    assert limiter.hit(item)
    fake_time.advance(60)
    assert limiter.test(item) == at_the_edge
    fake_time.advance(1e-6)
    assert limiter.hit(item)


@every_strategy
@pytest.mark.parametrize(("cost", "error"), [(-1, ValueError), (0.5, ValueError), ("1", TypeError)])
def test_a_bad_cost_raises_and_changes_nothing(ours, cost, error, fake_time):
    item = parse("2/minute")
    ours.hit(item)
    with pytest.raises(error, match="cost"):
        ours.hit(item, cost=cost)
    assert ours.get_window_stats(item).remaining == 1


def test_different_identifiers_never_share_a_key():
    parts = ["a", "b", "a/b", "/b", "a/", "/", "", "%", "a%2Fb", b"\xff", "%FF", "\ud800"]
    keys = [(), *((a,) for a in parts), *((a, b) for a in parts for b in parts)]
    keys += [(a, b, c) for a in parts for b in parts for c in parts]
    item, limiter = parse("1/day"), FixedWindowRateLimiter(MemoryStorage())
    assert all(limiter.hit(item, *key) for key in keys)
    assert all(limiter.storage.get(item.key_for(*key)) == 1 for key in keys)
    assert item.key_for("ip", "/items/1") == "LIMITER/ip//items/1/1/1/day"


@every_strategy
def test_threads_get_exactly_the_limit(strategy, fake_time, request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)
    limiter, item = STRATEGIES[strategy](MemoryStorage()), parse("1000/hour")
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: sum(limiter.hit(item) for _ in range(500)), range(8))) == 1000


def test_no_thread_is_started():
    before = set(threading.enumerate())
    FixedWindowRateLimiter(MemoryStorage()).hit(parse("1/second"))
    assert set(threading.enumerate()) <= before


def test_expired_keys_are_forgotten(fake_time):
    limiter, item = FixedWindowRateLimiter(MemoryStorage()), parse("1/second")
    for key in range(200_000):
        limiter.hit(item, key)
        fake_time.now += 0.01
    assert 95 <= limiter.storage.reset() <= 101
    assert limiter.hit(item, key)


@every_strategy
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_has_every_count_and_goes_its_own_way(strategy, clone, fake_time):
    limiter, item, rng = STRATEGIES[strategy](MemoryStorage()), parse("40/minute"), random.Random(1)
    limiter.storage.reset()
    for _ in range(150):
        fake_time.advance(rng.randrange(3) / 2)
        limiter.hit(item, rng.randrange(3), cost=rng.randrange(1, 3))
    twin, item = clone((limiter, item))
    for _ in range(300):
        fake_time.advance(0.25)
        key = rng.randrange(3)
        assert twin.get_window_stats(item, key) == limiter.get_window_stats(item, key)
        assert twin.hit(item, key) == limiter.hit(item, key)


def test_a_reset_of_shared_memory_reaches_every_user_of_it(shared_url):
    one, other = (FixedWindowRateLimiter(storage_from_string(shared_url)) for _ in range(2))
    item = parse("1/hour")
    for _ in range(3):
        assert (one.hit(item), other.hit(item)) == (True, False)
        other.storage.reset()


def test_shared_memory_keeps_every_count_while_time_is_faked_in_the_past(shared_url, fake_time):
    limiter, item = FixedWindowRateLimiter(storage_from_string(shared_url)), parse("1/hour")
    assert [sum(limiter.hit(item, key) for key in range(2000)) for _ in range(2)] == [2000, 0]


def test_overrides_patches_and_changes_are_obeyed():
    limiter, item = FixedWindowRateLimiter(MemoryStorage()), parse("1/hour")
    assert (limiter.hit(item), limiter.hit(item)) == (True, False)
    item.amount = 2
    assert [limiter.hit(item) for _ in range(3)] == [True, True, False]
    with mock.patch.object(limiter.storage, "incr", return_value=1):
        assert limiter.hit(item)
    limiter.storage = Counting()
    assert limiter.hit(item) and limiter.storage.calls == 1

    class Everyone(limits.RateLimitItemPerHour):
        def key_for(self, *identifiers):
            return "everyone"

    limiter = FixedWindowRateLimiter(MemoryStorage())
    assert [limiter.hit(Everyone(1), key) for key in "ab"] == [True, False]


def test_a_count_can_be_lowered_and_keeps_its_end(fake_time):
    storage = MemoryStorage()
    assert (storage.incr("k", 60, 5), storage.decr("k", 2), storage.decr("none")) == (5, 3, 0)
    assert storage.get_expiry("k") == fake_time.now + 60


def test_errors_of_a_users_storage_are_wrapped_on_request():
    class Failing(MemoryStorage):
        STORAGE_SCHEME = ("failing",)
        base_exceptions = KeyError

        def incr(self, key, expiry, amount=1):
            raise KeyError(key)

    for wrap, error in [(False, KeyError), (True, StorageError)]:
        storage = storage_from_string("failing://", wrap_exceptions=wrap)
        with pytest.raises(error):
            FixedWindowRateLimiter(storage).hit(parse("1/day"))


@pytest.mark.parametrize(
    ("uri", "options", "cause"),
    [
        ("nonsense://user:secret@host", {}, "unknown storage scheme 'nonsense'"),
        ("memcached://user:secret@localhost:1", {}, "logging in is not supported"),
        ("memcached://localhost:1", {"serde": 1}, "no option 'serde'"),
        ("async+mongodb://user:secret@localhost:1", {"w": 0}, "with w=0"),
        ("memory://", {"key_prefix": "x"}, "no option 'key_prefix'"),
        ("shared://a/b", {}, "needs a name"),
    ],
)
def test_a_storage_that_cannot_be_opened_says_why(uri, options, cause):
    with pytest.raises(ConfigurationError, match=cause) as caught:
        storage_from_string(uri, **options)
    assert "secret" not in str(caught.value)


def test_a_span_beyond_the_core_raises():
    with pytest.raises(ValueError, match="10 years"):
        FixedWindowRateLimiter(MemoryStorage()).hit(parse_many("1/11 years")[0])
