"""What the core does with any database, seen through one that a test controls."""

import copy
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from formats.make_samples import KEYS, RATES, START
from support.own_store import Dictionary, Link
from support.servers import wait_for

from sluicegate import Limiter, ManualClock, StoreError


@pytest.fixture
def own():
    return Dictionary()


def limiter_on(own, rate="5/hour", **options):
    """As from a process of its own."""
    limiter = Limiter(rate, store=copy.copy(own), name="x", **{"on_error": "raise"} | options)
    own.rows.pop(next(reversed(own.rows)))  # The probe's.
    own.calls.clear()
    return limiter


SUITE = """
import pytest, time
from sluicegate.stores.conformance import *
from support.own_store import Dictionary, Link

class Racy(Link):
    def replace(self, key, version, value, seconds):
        row = self.read(key)
        if (row and row[1]) != version:
            return False, row
        time.sleep(0.001)
        self.database.rows[key] = value, value
        return True, (value, value)

@pytest.fixture
def store():
    store = Dictionary()
    {}
    return store
"""


@pytest.mark.parametrize("is_atomic", [True, False])
def test_the_suite_passes_a_sound_store_and_fails_a_racy_one(is_atomic, pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent.parent), prepend=os.pathsep)
    pytester.makepyfile(SUITE.format("" if is_atomic else "Dictionary.connect = lambda s: Racy(s)"))
    result = pytester.runpytest_subprocess(*[] if is_atomic else ["-k", "race"])
    outcomes = result.parseoutcomes()
    assert outcomes.keys() & {"passed", "failed", "errors"} == {"passed" if is_atomic else "failed"}


def test_a_batch_on_one_key_is_one_write(own):
    assert limiter_on(own).consume_many(["a", "b"] * 7) == [True] * 10 + [False] * 4
    assert own.calls == ["replace"] * 2


def test_sweeps_keep_up_with_a_flood_of_keys(own):
    limiter_on(own).consume_many(range(5000))
    assert sum(own.sweeps) > 5000 and len(own.sweeps) < 50


def test_values_of_format_1_open_whole(own):
    sample = json.loads((Path(__file__).parent / "../formats/database-1.json").read_text())
    own.rows.update({key: (bytes.fromhex(value), b"1") for key, value in sample["values"].items()})
    own.now = lambda: sample["written"] + 1
    for rate, algorithm in RATES:
        limiter = limiter_on(own, rate, algorithm=algorithm, clock=ManualClock(START + 3))
        assert [limiter.peek(1, key).remaining for key in KEYS] == [7] * len(KEYS)
        assert limiter.peek(1, "bob").limit == 4


def test_a_damaged_value_starts_afresh_and_is_logged(own, caplog):
    limiter, chance = limiter_on(own), random.Random(1)
    limiter.allow()
    ((key, (value, _)),) = own.rows.items()
    for nth, damaged in enumerate([b"", value[:-1], value[::-1], chance.randbytes(99)]):
        own.rows[key] = damaged, bytes([nth])
        caplog.clear()
        assert [limiter.decide().remaining for _ in range(2)] == [4, 3]
        assert caplog.messages == ["part of the store was damaged, so its keys start afresh"]


def test_a_value_is_kept_as_long_as_its_usage_or_its_override(own):
    limiter = limiter_on(own, "5/minute; 9/hour")
    limiter.allow()
    (key,) = own.rows
    assert 3600 < own.lifetimes[key] < 3605
    limiter.override(None, "1/second")
    assert own.lifetimes[key] is None
    limiter.reset()
    limiter.override(None, None)
    assert own.lifetimes[key] == 1


def test_a_long_log_stays_small(own, clock):
    limiter, sizes = limiter_on(own, "70000/day", clock=clock), []
    for _ in range(25_000):
        clock.advance(7.8)
        assert limiter.consume(5)
        sizes += [len(value) for value, _ in own.rows.values()]
    assert max(sizes) < 10_000


def test_time_is_the_servers(own):
    own.now = lambda: time.time() + 5 * 3600
    reset_after = limiter_on(own, "1/calendar day").decide().reset_after
    assert abs((own.now() + reset_after + 43200) % 86400 - 43200) < 5


def test_clocks_that_differ_a_little_do_not_age_the_usage(own):
    ahead = limiter_on(own, "100/minute")
    own.now = lambda: time.time() - 4
    behind = limiter_on(own, "100/minute")
    assert sum(limiter.allow() for limiter in [ahead, behind] * 100) == 100


def test_a_step_back_of_the_servers_clock_neither_frees_nor_locks_out(own):
    limiter_on(own, "5/minute").consume(5)
    own.now = lambda: time.time() - 3600
    assert 50 < limiter_on(own, "5/minute").decide().retry_after <= 60


def test_a_slow_process_gets_its_turn_beside_fast_ones(own):
    own.before = lambda method: time.sleep(0.0005)
    fast = [limiter_on(own, "1000000/hour") for _ in range(3)]
    own.before = lambda method: time.sleep(0.02)
    slow, done = limiter_on(own, "1000000/hour"), threading.Event()

    def hammer(limiter):
        deadline, count = time.monotonic() + 60, 0
        while not done.is_set():
            assert time.monotonic() < deadline
            count += limiter.allow()
        return count

    with ThreadPoolExecutor(3) as pool:
        counts = pool.map(hammer, fast)
        for _ in range(5):
            before = len(own.calls)
            wait_for(lambda before=before: len(own.calls) > before + 50)
            assert slow.allow()
        done.set()
        assert sum(counts) + 5 == 1000000 - slow.peek().remaining


def test_a_process_has_only_so_many_connections_and_one_caller_at_a_key(own):
    inside, most = [], []

    def before(method):
        inside.append(None)
        time.sleep(0.002)
        most.append(len(inside))
        inside.pop()

    own.before, own.max_connections = before, 3
    limiter = limiter_on(own, "1000/hour")
    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(limiter.allow, ["hot"] * 60))
        assert max(most) == 1 and limiter.peek(key="hot").remaining == 940
        assert all(pool.map(limiter.allow, range(60)))
        assert max(most) == 3


def test_callers_who_wait_for_one_key_share_a_write_and_each_get_their_own_answer(own):
    limiter = limiter_on(own, "1000/hour")
    own.before = lambda method: time.sleep(0.02)  # The others arrive meanwhile.
    with ThreadPoolExecutor(20) as pool:
        decisions = list(pool.map(limiter.decide, [1, 5000] * 20))
    assert own.calls.count("replace") < 20 and not any(decisions[1::2])
    assert sorted(it.remaining for it in decisions[::2]) == list(range(980, 1000))


def test_callers_in_the_queue_share_one_failure(own):
    def before(method):
        if failing and threading.current_thread().name != "sluicegate":
            failing.append(None)
            time.sleep(0.5)
            raise TimeoutError

    own.before, failing = before, []
    limiter = limiter_on(own, on_error="deny")
    failing.append(None)
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(limiter.allow, ["hot"] * 8))
    assert len(failing) == 2


def test_ctrl_c_in_the_queue_leaves_the_key_usable(own):
    def before(method):
        if holding and not holding[0].is_set():
            holding[0].set()
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait()

    own.before, holding, interrupted = before, [], threading.Event()
    limiter = limiter_on(own)
    holding.append(threading.Event())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(limiter.allow)
        with pytest.raises(KeyboardInterrupt):
            holding[0].wait()
            limiter.allow()
        interrupted.set()
    assert first.result() and limiter.decide().remaining == 3


def test_an_exception_that_is_not_the_drivers_reaches_the_caller(own, caplog):
    faults = []

    def before(method):
        if faults:
            raise faults.pop()

    own.before, own.errors = before, (LookupError,)
    own.is_outage = lambda error: not isinstance(error, KeyError)
    limiter = limiter_on(own, on_error="allow")
    faults += [KeyError("no such table"), ZeroDivisionError()]
    with pytest.raises(ZeroDivisionError):
        limiter.allow()
    with pytest.raises(StoreError, match=r"cannot use the store at Dictionary: .*no such table"):
        limiter.allow()
    assert limiter.decide().remaining == 4 and not caplog.messages
    faults.append(IndexError("gone"))
    assert limiter.allow() and "Dictionary has failed: gone" in caplog.text


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (True, TypeError, r"replace\(\) must return a bool and a row"),
        ((True, ("text", 1)), TypeError, r"replace\(\) must return a bool and a row"),
        ((False, None), StoreError, "turns down writes"),
    ],
)
def test_a_store_that_breaks_the_protocol_is_an_error(result, error, message, own, monkeypatch):
    limiter = limiter_on(own, on_error="allow")
    monkeypatch.setattr(Link, "replace", lambda *_: result)
    with pytest.raises(error, match=message):
        limiter.allow()
