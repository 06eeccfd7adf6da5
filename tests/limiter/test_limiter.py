"""Arguments, keys and results."""

import enum
import gc
import math
import random
import sys
import time
import uuid
import weakref
from datetime import timedelta
from decimal import Decimal
from ipaddress import IPv6Address, ip_address

import pytest

from sluicegate import FixedWindow, LeakyBucket, Limiter, ManualClock, SlidingWindowLog, TokenBucket


class Plan(enum.IntEnum):
    PRO = 7


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        (-1, ValueError, "0 or more, not -1"),
        (-(10**400), ValueError, "0 or more"),
        (0.5, ValueError, "whole number"),
        (math.nan, ValueError, "not nan"),
        (math.inf, ValueError, "not inf"),
        ("alice", TypeError, "key="),
        (None, TypeError, "not NoneType"),
        (True, TypeError, "not bool"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_cost_is_named_and_spends_nothing(tokens, error, message):
    limiter = Limiter("1/minute")
    for method in [
        limiter.consume,
        limiter.decide,
        limiter.peek,
        lambda n: limiter.consume_many([None], n),
    ]:
        with pytest.raises(error, match=message):
            method(tokens)
    assert limiter.allow()


def test_other_spellings():
    bucket = TokenBucket(bucket_size=10, fill_rate=2, clock=ManualClock())
    assert (
        bucket.consume(tokens_to_consume=3) and bucket.consume(3.0) and bucket.consume(Decimal(3))
    )
    assert bucket.peek().remaining == 1
    assert (
        SlidingWindowLog(timedelta(minutes=2), 1, clock=ManualClock()).decide().reset_after == 120
    )
    with pytest.raises(TypeError, match="not both"):
        bucket.consume(1, tokens_to_consume=1)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: TokenBucket(-1, 1), ValueError, "capacity"),
        (lambda: TokenBucket(1.5, 1), ValueError, "capacity"),
        (lambda: TokenBucket(1, 0), ValueError, "refill_rate=0"),
        (lambda: TokenBucket(1, math.nan), ValueError, "refill_rate=nan"),
        (lambda: TokenBucket(1, 1e-300), ValueError, "too slow"),
        (lambda: TokenBucket(10**16, 1), ValueError, "10\\^15"),
        (lambda: TokenBucket(1), TypeError, "refill_rate"),
        (lambda: TokenBucket(1, 1, bucket_size=1), TypeError, "not both"),
        (lambda: LeakyBucket(1, "fast"), TypeError, "leak_rate"),
        (lambda: FixedWindow(0, 1), ValueError, "window_size=0"),
        (lambda: FixedWindow(1e300, 1), ValueError, "10 years"),
        (lambda: FixedWindow(math.inf, 1), ValueError, "window_size"),
        (lambda: Limiter(100), TypeError, "100/minute"),
        (lambda: Limiter("1/s", stor="memory://"), TypeError, "stor"),
        (lambda: Limiter("1/s", store="ftp://user:secret@host"), ValueError, 'scheme "ftp"; use'),
        (lambda: Limiter("1/s", store="shared://../x", name="x"), ValueError, "letters"),
        (lambda: Limiter("1/s", store="shared://x"), ValueError, "needs name="),
        (lambda: Limiter("1/s", clock=5), TypeError, "clock"),
        (lambda: Limiter("1/s", clock=time.time_ns).allow(), ValueError, "Unix seconds"),
        (lambda: Limiter("1/s", max_memory=100), ValueError, "at least 65536"),
        (lambda: Limiter("1/s", on_error="ignore"), ValueError, '"deny"'),
        (lambda: Limiter("1/s", release_gil="no"), TypeError, "release_gil"),
        (lambda: ManualClock().advance(1e12), ValueError, "2262"),
        (lambda: ManualClock(math.nan), ValueError, "start"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("key", "twin"),
    [
        (42, "42"),
        (10**30, str(10**30)),
        (Plan.PRO, 7),
        ("é", "é".encode()),
        (uuid.UUID(int=1), str(uuid.UUID(int=1))),
        (ip_address("2001:db8::1"), "2001:db8::1"),
        (("a", 1), ("a", "1")),
    ],
)
def test_keys_that_are_one_client(key, twin):
    assert Limiter("1/minute").consume_many([key, twin]) == [True, False]


def test_keys_that_are_different_clients():
    keys = [None, "", (), ("",), ("", ""), "a", ("a",), (("a",),), ("a/b", "c"), ("a", "b/c")]
    keys += ["x" * 2**20, "x" * 2**20 + "y", "\ud800", "\ud801", b"\xff", b"\xfe", "a\0"]
    limiter = Limiter("1/minute", max_memory=65536)
    assert all(limiter.consume_many(keys))
    assert not any(limiter.consume_many(iter(keys)))


@pytest.mark.parametrize("key", [1.5, True, ["a"], ("a", None), object()])
def test_a_bad_key_spends_nothing_of_its_batch(key):
    limiter = Limiter("1/minute")
    with pytest.raises(TypeError, match="a key must be"):
        limiter.consume_many(["a", key])
    assert limiter.allow("a")


def test_a_string_is_not_a_batch():
    with pytest.raises(TypeError, match="collection of keys"):
        Limiter("1/minute").consume_many("alice")


def test_a_deeply_nested_key_is_refused():
    key = ()
    for _ in range(1000):
        key = (key,)
    with pytest.raises(ValueError, match="nest"):
        Limiter("1/minute").allow(key)


def test_a_decision_is_an_immutable_value():
    limiter = Limiter("2/minute", clock=ManualClock())
    decision = limiter.decide()
    assert repr(decision) == (
        "Decision(allowed=True, limit=2, remaining=1, retry_after=0.0, reset_after=60.0, "
        "rule='2/minute')"
    )
    assert decision and not limiter.decide(2)
    assert {decision} == {limiter.peek()}
    with pytest.raises(AttributeError):
        decision.allowed = False


def test_limiters_with_no_name_share_nothing():
    assert [Limiter("1/minute").allow() for _ in range(2)] == [True, True]


def test_a_name_is_shared_only_under_the_same_clock():
    limiters = [Limiter("1/minute", name="x", clock=ManualClock()) for _ in range(20)]
    assert all(limiter.allow() for limiter in limiters)
    for _ in range(20):
        # Each reservation's lease outlives its limiter and its clock.
        Limiter("1 concurrent", name="x", clock=lambda: 0).reserve()


def test_three_thirds_make_a_second(clock):
    for _ in range(3):
        clock.advance(1 / 3)
    assert clock() == 1


def test_real_time_passes():
    limiter = Limiter("1/20ms")
    start = time.monotonic()
    assert limiter.allow()
    while not limiter.allow():
        pass
    assert time.monotonic() - start >= 0.0199


def test_a_limiter_in_a_cycle_with_its_clock_is_freed():
    class Owner:
        def __init__(self):
            self.limiter = Limiter("1/s", clock=self.now)
            self.aio = self.limiter.aio

        def now(self):
            return 0

    owner = weakref.ref(Owner())
    gc.collect()
    assert owner() is None


def test_calls_leak_no_references():
    limiter, key = Limiter("5/minute"), "".join(["some", "key"])
    before = sys.getrefcount(key), sys.getrefcount(limiter)
    for _ in range(100):
        limiter.decide(1, key)
        limiter.consume_many([key, (key,)])
    assert (sys.getrefcount(key), sys.getrefcount(limiter)) == before


def test_a_uuid_or_an_address_is_the_same_client_as_its_text():
    chance = random.Random(1)

    def groups():
        return sum(chance.choice([0, 0, 1, 0xAB, 0x123, 0xFFFF]) << 16 * nth for nth in range(8))

    keys = {ip_address("fe80::1%eth0"), ip_address("::ffff:1.2.3.4"), IPv6Address(0)}
    for _ in range(5000):
        octets = bytes(chance.choice([0, 9, 10, 99, 100, 255]) for _ in range(4))
        keys |= {IPv6Address(groups()), ip_address(octets), uuid.UUID(int=chance.getrandbits(128))}
    limiter = Limiter("2/hour")
    assert all(limiter.consume_many(keys)) and all(map(limiter.allow, map(str, keys)))
    assert not any(map(limiter.allow, keys))
    assert all(limiter.consume_many((key, 1) for key in [*keys] * 2))
    assert not any(limiter.consume_many((str(key), 1) for key in keys))


@pytest.mark.parametrize("release_gil", [True, False])
def test_every_way_to_pass_the_key_reaches_the_same_client(release_gil):
    limiter = Limiter("100/hour", release_gil=release_gil)
    made_at_run_time = {"".join(["k", "ey"]): "é"}
    assert all(
        [
            limiter.allow("é"),
            limiter.allow(key="é"),
            limiter.allow(**made_at_run_time),
            limiter.is_allowed("é".encode()),
            Limiter.allow(limiter, "é"),
            limiter.consume(key="é"),
            limiter.consume(2, "é"),
            limiter.consume(3, key="é"),
            limiter.consume(key="é", tokens=4),
            limiter.consume(5.0, "é"),
        ]
    )
    assert limiter.allow(None) and limiter.consume() and limiter.consume(2, None)
    assert [limiter.peek(1, key).remaining for key in ("é", None)] == [80, 96]
    for call in [
        lambda: limiter.allow("é", "é"),
        lambda: limiter.allow("é", key="é"),
        lambda: limiter.allow(tokens=1),
        lambda: limiter.consume(1, "é", 1),
        lambda: Limiter.allow("é"),
    ]:
        with pytest.raises(TypeError):
            call()
