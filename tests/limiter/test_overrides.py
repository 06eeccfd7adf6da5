"""A key's own rate, on every store."""

import asyncio

import pytest

from sluicegate import Limiter, RateLimitExceeded, StoreError, TokenBucket


@pytest.fixture
def options(store, clock):
    return {"store": store, "name": "limit", "clock": clock}


def passed(limiter, key, tries=20):
    return sum(limiter.allow(key) for _ in range(tries))


def test_an_override_keeps_the_usage_and_touches_no_other_key(options):
    limiter = Limiter("5/minute", **options)
    assert passed(limiter, "alice") == 5
    limiter.override("alice", "8/minute")
    assert [passed(limiter, "alice"), passed(limiter, "bob")] == [3, 5]
    assert (limiter.peek(1, "alice").limit, limiter.decide(1, "alice").rule) == (8, "8/minute")
    limiter.override("alice", None)
    assert limiter.peek(1, "alice").limit == 5


def test_an_override_outlasts_a_reset_and_any_time(options, clock):
    limiter = Limiter("5/minute", **options)
    limiter.override(7, "2/hour; 100/day")
    assert limiter.consume_many([7, "7", 7, 8]) == [True, True, False, True]
    limiter.reset(7)
    assert passed(limiter, 7) == 2
    clock.advance(10 * 365 * 86400)
    assert limiter.consume_many(range(100, 300)) == [True] * 200
    assert passed(limiter, 7) == 2


def test_an_override_is_read_with_the_limits_algorithm(options, clock):
    bucket = TokenBucket(2, 1, **options)
    bucket.consume(2)
    bucket.override(None, "10/second")
    assert bucket.peek().remaining == 8
    clock.advance(0.1)
    assert bucket.peek().remaining == 9


def test_a_reservation_is_settled_under_the_rules_that_granted_it(options):
    limiter = Limiter("5/minute; 3 concurrent", **options)
    limiter.override("a", "1 concurrent; 100/hour; 50/minute")
    with limiter.reserve(40, "a") as reservation:
        with pytest.raises(RateLimitExceeded, match="1 concurrent"):
            limiter.reserve(1, "a")
        limiter.override("a", None)
        reservation.settle(4)
    assert limiter.peek(1, "a").remaining == 1


def test_aio_overrides_too(options):
    aio = Limiter("1/minute", **options).aio

    async def spend():
        await aio.override("a", "3/minute")
        return sum(await asyncio.gather(*(aio.allow("a") for _ in range(9))))

    assert asyncio.run(spend()) == 3


def test_a_bad_override_changes_nothing():
    limiter = Limiter("1/minute")
    limiter.override("a", "0/second")
    with pytest.raises(ValueError, match="fortnight"):
        limiter.override("a", "1/fortnight")
    with pytest.raises(ValueError, match="concurrency"):
        limiter.override("a", "2 concurrent")
    assert not limiter.allow("a")


def test_another_connection_sees_an_override_on_its_next_call(redis_url):
    one = Limiter("5/minute", store=redis_url, name="limit")
    other = Limiter("5/minute", store=redis_url + "0", name="limit")
    assert other.allow("a")
    one.override("a", "7/minute")
    assert asyncio.run(other.aio.decide(1, "a")).remaining == 5
    one.override("a", None)
    assert other.decide(1, "a").remaining == 2


def test_overrides_outlast_a_flood_and_never_push_each_other_out():
    limiter, made = Limiter("5/minute", max_memory=65536), 0
    with pytest.raises(StoreError, match="no room for another override"):
        for made in range(10_000):
            limiter.override(made, "0/second")
    assert made > 500
    assert all(limiter.consume_many(range(10_000, 60_000)))
    assert not any(limiter.consume_many(range(made)))


def test_a_redis_key_expires_again_once_its_override_ends(redis_url, lasting):
    limiter = Limiter("5/minute", store=redis_url, name="limit")
    admin, prefix = lasting("redis").admin, redis_url.split("prefix=")[1].split("&")[0]
    limiter.override("unused", "1/hour")
    limiter.override("a", "1/hour")
    limiter.allow("a")
    assert min(map(admin.ttl, admin.keys(f"{prefix}*"))) > 10**9
    limiter.override("unused", None)
    limiter.override("a", None)
    assert [round(admin.ttl(key), -2) for key in admin.keys(f"{prefix}*")] == [3600]
