"""What the script keeps in Redis: earlier formats, long logs, expiry and backfills."""

import codecs
import contextlib
import json
import random
import socket
import struct
import time
from pathlib import Path

import pytest
import redis
from formats.make_samples import BUSY, KEYS, RATES, START, be_busy
from support.redis_servers import Proxy
from support.servers import wait_for

from sluicegate import Limiter, ManualClock

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def server(fleet):
    """Its users may do only what the manual asks for."""
    commands = "+eval +evalsha +time +hget +hset +pttl +pexpire +del"
    server = fleet.start(f"user app on >sesame ~sluicegate:* {commands}")
    server.raw = redis.Redis("127.0.0.1", server.port)
    server.store = f"redis://app:sesame@127.0.0.1:{server.port}?timeout=10"
    yield server
    server.raw.close()


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture
def make(server, clock):
    defaults = {"store": server.store, "name": "x", "clock": clock, "on_error": "raise"}
    return lambda rate, **options: Limiter(rate, **defaults | options)


def load(server, sample):
    for key, fields in json.loads((FORMATS / f"{sample}.json").read_text()).items():
        mapping = {bytes.fromhex(name): bytes.fromhex(value) for name, value in fields.items()}
        server.raw.hset(key, mapping=mapping)


@pytest.mark.parametrize(
    ("sample", "bobs_limit"), [("redis-1", 1), ("redis-1-overrides", 4), ("redis-2", 4)]
)
def test_keys_of_each_format_open_whole(server, make, clock, sample, bobs_limit):
    load(server, sample)
    clock.advance(3)
    limiters = [make(rate, algorithm=algorithm) for rate, algorithm in RATES]
    for limiter in limiters:
        assert [limiter.decide(1, key).remaining for key in KEYS] == [6] * len(KEYS)
    limiters[0].reset("alice")
    assert {limiter.peek(1, "alice").remaining for limiter in limiters} == {10}
    bobs = make("1/day")
    assert bobs.peek(1, "bob").limit == bobs_limit
    bobs.override("bob", None)
    assert bobs.peek(1, "bob").limit == 1


@pytest.mark.parametrize("sample", ["redis-1-busy", "redis-2-busy"])
def test_long_logs_of_each_format_go_on_as_if_never_stored(server, make, clock, sample):
    load(server, sample)
    pairs = [*zip(be_busy("memory://", clock), [make(it, name="busy") for it in BUSY], strict=True)]
    chance = random.Random(1)
    for nth in range(900):
        clock.advance(chance.choice([0.1, 0.45, 3]) * (1 if nth < 400 else 200))
        cost = chance.choice([1, 1, 1, 5, 700])
        for expected, stored in pairs:
            assert stored.decide(cost, "busy") == expected.decide(cost, "busy")
    assert not any(server.raw.hget(key, name) for key, name in flat_logs(server))


def flat_logs(server):
    fields = [(key, name) for key in server.raw.scan_iter() for name in server.raw.hkeys(key)]
    return [(key, name) for key, name in fields if name[8:] == b"+"]


@pytest.mark.parametrize("algorithm", ["sliding-log", "sliding-counter"])
def test_a_long_log_agrees_with_private_memory_whatever_is_done_to_it(make, clock, algorithm):
    options = {"algorithm": algorithm, "clock": clock}
    pair = make("5000/minute", **options), Limiter("5000/minute", store="memory://", **options)
    chance, reservations = random.Random(5), []
    for nth in range(9000):
        # The log grows past its most entries, shrinks and grows again, so its ring has to as well.
        pace = [0.3, 0.07, 0.02, 0.6, 0.1, 0.04][nth // 1500]
        clock.advance(chance.choices([pace * chance.random() * 2, 0, 20, -1], [900, 50, 1, 2])[0])
        cost = chance.choices([1, 3, chance.randrange(5000)], [80, 18, 2])[0]
        if cost == 3 and pair[1].peek(3):
            reservations.append([limiter.reserve(3) for limiter in pair])
        elif cost > 3:
            assert pair[0].peek(cost) == pair[1].peek(cost)
        else:
            assert pair[0].decide(cost) == pair[1].decide(cost)
        if reservations and chance.random() < 0.12:
            spent = chance.choice([0, 0, 1, 5])
            for reservation in reservations.pop(chance.choice([-1, -1, len(reservations) // 2])):
                reservation.settle(spent)


def test_a_busy_keys_memory_stops_growing(server, make, clock):
    limiter = make("200/minute")
    for _ in range(3000):
        clock.advance(0.6)
        assert limiter.allow()
    (key,) = server.raw.keys()
    assert sum(map(len, server.raw.hvals(key))) < 1.5 * 100 * 16


def test_a_key_expires_half_a_second_after_its_usage_at_most(server, make):
    limiter, end = make("1M/3 seconds", clock=None), time.monotonic() + 1.2
    while time.monotonic() < end:
        start = time.monotonic()
        assert limiter.allow()
        left = server.raw.pttl(*server.raw.keys()) / 1000
        assert 3 - (time.monotonic() - start) <= left <= 3.502


class EarlierRelease:
    """Calls the script of format 1 as release 0.1 does, for a log of 100 a minute."""

    def __init__(self, server, make, clock):
        make("100/minute").allow()
        (self.key,) = server.raw.keys()
        server.raw.flushall()
        self.script = server.raw.register_script((FORMATS / "redis-1.lua").read_text())
        self.clock = clock

    def allow(self):
        span, take = 60_000_000, 2
        request = struct.pack("<BBd", 0, 1, round(self.clock() * 1e6))
        request += struct.pack("<HBBQ5d", 1, 1, take, span << 12 | 1, 1, 100, span, 100, span)
        return struct.unpack("<8d", self.script([self.key], [request, ""]))[1] == 0


def test_releases_of_both_formats_keep_one_exact_count(server, make, clock):
    earlier, chance = EarlierRelease(server, make, clock), random.Random(6)
    releases, expected = [earlier, make("100/minute")], make("100/minute", store="memory://")
    assert earlier.allow() and expected.allow()
    for _ in range(1500):
        clock.advance(chance.random())
        assert chance.choice(releases).allow() == expected.allow()


def test_an_earlier_release_counts_a_paged_log_whole_and_for_a_span_at_most(server, make, clock):
    earlier, limiter = EarlierRelease(server, make, clock), make("100/minute")
    for _ in range(60):
        clock.advance(0.5)
        assert limiter.allow()
    clock.advance(1)
    assert sum(earlier.allow() for _ in range(50)) == 40 and not limiter.allow()
    clock.advance(59)
    assert limiter.peek().remaining == 60


@pytest.fixture
def outage(server):
    def during(limiter, work):
        server.admin.config_set("maxmemory", 1)
        assert limiter.decide(1, "another key").degraded
        work()
        server.admin.config_set("maxmemory", 0)
        wait_for(lambda: not limiter.peek().degraded)

    return during


@pytest.mark.parametrize(("rate", "algorithm"), RATES)
def test_what_was_admitted_in_an_outage_is_added(make, clock, outage, rate, algorithm):
    limiter = make(rate, algorithm=algorithm, on_error="local")
    limiter.consume(2)
    clock.advance(5)
    outage(limiter, lambda: limiter.consume(3))
    assert [limiter.peek().remaining for _ in range(3)] == [5] * 3


def test_a_backfill_goes_among_a_logs_entries_at_its_age(server, make, clock):
    with contextlib.closing(Proxy(server.port)) as proxy:
        cut_off = make("100/minute", store=proxy.url, on_error="local")
        other, expected = make("100/minute"), make("100/minute", store="memory://")
        proxy.on_reply = "hang up"
        assert cut_off.peek().degraded
        # A fallback notes tokens as one if they come within a sixteenth of the span.
        for limiter in [other] * 20 + [other, other, other, cut_off] * 3:
            clock.advance(1.5)
            assert limiter.allow() and expected.allow()
        proxy.on_reply = "pass"
        wait_for(lambda: not cut_off.peek().degraded)
    for cost in range(60, 101):
        assert other.peek(cost) == expected.peek(cost)


def commands_with(monitor, word):
    """The commands that a connection in MONITOR mode has seen up to an ECHO."""
    for line in monitor.makefile("rb"):
        if b'"ECHO"' in line:
            return
        if b'"EVALSHA"' in line and word in line:
            parts = line.split(b'] "', 1)[1].removesuffix(b'"\r\n').split(b'" "')
            yield [codecs.escape_decode(part)[0] for part in parts]


def test_a_backfill_that_comes_again_is_ignored_even_after_a_reset(server, make, outage):
    limiter = make("10/day", on_error="local")
    limiter.consume(4)
    with socket.create_connection(("127.0.0.1", server.port)) as monitor:
        outage(
            limiter,
            lambda: (limiter.reset(), limiter.consume(3), monitor.sendall(b"MONITOR\r\n")),
        )
        assert limiter.peek().remaining == 7
        server.raw.echo("")
        backfills = [*commands_with(monitor, b"backfill")]

    def left_after_sending_again():
        for backfill in backfills:
            server.raw.execute_command(*backfill)
        return limiter.peek().remaining

    assert limiter.allow() and left_after_sending_again() == 6
    limiter.reset()
    assert left_after_sending_again() == 10
    assert all(0 < server.raw.ttl(key) < 3 * 86400 for key in server.raw.scan_iter())
    server.raw.flushall()
    assert left_after_sending_again() == 7
