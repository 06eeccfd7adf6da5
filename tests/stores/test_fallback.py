"""An outage keeps the limit: the fallback starts from the usage last seen, and is backfilled."""

import asyncio
import contextlib
import itertools
import pickle
import random
import subprocess
import sys
import threading

import httpx
import pytest
from support.own_store import Dictionary, Link
from support.servers import free_port, wait_for
from support.web import Flask, admitted, send, view

from sluicegate import Limiter, RateLimitExceeded, StoreError
from sluicegate._native import forget_recent_stores
from sluicegate.compat.limits import parse
from sluicegate.compat.limits.storage import storage_from_string
from sluicegate.compat.limits.strategies import STRATEGIES
from sluicegate.httpx import Transport
from sluicegate.keys import everyone

ALGORITHMS = ["sliding-log", "sliding-counter", "weighted-counter", "fixed-window", "token-bucket"]


class Machine(Dictionary):
    """One machine's way to the rows. Each has a fallback of its own."""

    def __init__(self, beside=None):
        super().__init__()
        self.name = f"machine {random.getrandbits(64)}"
        if beside is not None:
            self.rows, self.lock = beside.rows, beside.lock

    def limiter(self, rate="10/minute", **options):
        return Limiter(rate, store=self, name="x", **options)

    @contextlib.contextmanager
    def cut_off(self):
        def fail(method):
            raise ConnectionRefusedError

        watcher = Limiter("1/s", store=self, name="watcher")
        self.before = fail
        assert watcher.peek().degraded
        yield
        self.before = lambda method: None
        wait_for(lambda: not watcher.peek().degraded)


@pytest.fixture
def here():
    return Machine()


@pytest.fixture
def there(here):
    return Machine(here)


def passed(limiter, key=None):
    return sum(limiter.allow(key) for _ in range(30))


@pytest.mark.parametrize("rate", ["10/month", "10/calendar day", "10/hour; 20/day"])
def test_a_client_gets_what_it_had_left_and_that_is_counted_once(here, there, rate):
    limiter, other = here.limiter(rate), there.limiter(rate)
    assert other.consume(10, "spent") and other.consume(3, "busy") and limiter.allow("busy")
    assert not limiter.peek(1, "spent")
    with here.cut_off():
        assert [passed(limiter, key) for key in ["spent", "busy"]] == [0, 6]
        assert limiter.consume(4, "new")
    # No call for these keys is needed.
    wait_for(lambda: [other.peek(1, key).remaining for key in ["busy", "new"]] == [0, 6])
    assert limiter.decide(1, "new").remaining == 5


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_one_machine_decides_through_an_outage_as_if_there_were_none(here, clock, algorithm):
    options = {"clock": clock, "algorithm": algorithm}
    limiter, model = here.limiter("40/minute", **options), Limiter("40/minute", **options)
    chance = random.Random(1)

    def compare(is_degraded):
        for _ in range(150):
            clock.advance(chance.expovariate(1))
            cost = chance.choice([1, 1, 1, 7])
            got, wanted = limiter.decide(cost), model.decide(cost)
            assert (got.allowed, got.remaining) == (wanted.allowed, wanted.remaining)
            assert got.degraded == is_degraded or not got.allowed

    compare(is_degraded=False)
    with here.cut_off():
        compare(is_degraded=True)
    # A backfill's tokens come back late by at most a sixteenth of the window, and never early.
    left = []
    for _ in range(33):
        left.append((limiter.peek().remaining, model.peek().remaining))
        clock.advance(3.75)
    assert all(got <= wanted for got, wanted in left) and left[-1] == (40, 40)
    if algorithm != "weighted-counter":
        assert all(later[0] >= earlier[1] for earlier, later in itertools.pairwise(left))


def test_other_machines_tokens_count_for_as_long_as_they_can(here, there, clock):
    limiter, other = here.limiter(clock=clock), there.limiter(clock=clock)
    assert limiter.consume(2)
    clock.advance(10)
    assert other.consume(3)
    clock.advance(10)
    assert other.consume(5) and not limiter.peek()
    with here.cut_off():
        clock.advance(39)
        assert limiter.decide().retry_after == 1
        clock.advance(1)
        assert passed(limiter) == 2
        clock.advance(20)
        assert passed(limiter) == 8


def test_two_machines_backfills_add_up(here, there):
    limiter, other = here.limiter(), there.limiter()
    with here.cut_off(), there.cut_off():
        assert limiter.consume(3) and other.consume(4)
    wait_for(lambda: limiter.peek().remaining == other.peek().remaining == 3)


def test_a_backfill_whose_reply_is_lost_goes_again_and_counts_once(here, there, monkeypatch):
    limiter, other, lost = here.limiter(), there.limiter(), []
    replace = Link.replace

    def lose_the_reply(link, key, version, value, seconds):
        result = replace(link, key, version, value, seconds)
        if value and link.database is here and not lost:
            raise TimeoutError(lost.append(key))
        return result

    with here.cut_off():
        assert limiter.consume(3)
        monkeypatch.setattr(Link, "replace", lose_the_reply)
    wait_for(lambda: lost and not limiter.peek().degraded)
    assert limiter.peek().remaining == other.peek().remaining == 7


@contextlib.contextmanager
def refusing_values(machine, monkeypatch, is_refused):
    """Probes still pass, since they write no value. Gives a list with each refused write."""
    replace, refused = Link.replace, []

    def refuse(link, key, version, value, seconds):
        if value and link.database is machine and is_refused():
            raise TimeoutError(refused.append(key))
        return replace(link, key, version, value, seconds)

    with monkeypatch.context() as patch:
        patch.setattr(Link, "replace", refuse)
        yield refused


def test_a_call_is_decided_on_every_outage_of_its_key(here, monkeypatch):
    limiter, caller = here.limiter("100/hour"), threading.current_thread()
    with refusing_values(
        here, monkeypatch, lambda: threading.current_thread() != caller
    ) as refused:
        for tokens in [10, 50]:
            with here.cut_off():
                assert limiter.consume(tokens)
            wait_for(lambda: refused)
        decision = limiter.decide(60)
    assert (decision.allowed, decision.remaining, decision.degraded) == (False, 40, False)


def test_a_backfill_that_fails_is_tried_again_with_no_call(here, there, monkeypatch):
    limiter = here.limiter()
    with refusing_values(here, monkeypatch, lambda: True) as refused:
        with here.cut_off():
            assert limiter.consume(3)
        wait_for(lambda: refused)
    wait_for(lambda: there.limiter().peek().remaining == 7)


def test_a_transports_calls_are_backfilled(here, there):
    limiter, upstream = here.limiter("100/hour"), httpx.MockTransport(lambda _: httpx.Response(200))
    with httpx.Client(transport=Transport(limiter, upstream)) as client, here.cut_off():
        assert all(client.get("http://api").is_success for _ in range(7))
    wait_for(lambda: there.limiter("100/hour").peek(1, "api").remaining == 93)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_drop_ins_hits_are_backfilled(fleet, strategy):
    storage = storage_from_string(f"redis://127.0.0.1:{(port := free_port())}", on_error="local")
    window, item = STRATEGIES[strategy](storage), parse("10/day")
    assert all(window.hit(item, "a") for _ in range(3))
    fleet.start(port=port)
    other = STRATEGIES[strategy](storage_from_string(f"redis://localhost:{port}"))
    wait_for(lambda: other.get_window_stats(item, "a").remaining == 7)


def test_what_is_given_back_in_an_outage_is_free_once_it_is_over(here, there):
    rate = "100/hour; 1 concurrent"
    with here.limiter(rate, on_error="deny").reserve(30) as reservation, here.cut_off():
        reservation.settle(10)
        reservation.release()
    with here.limiter(rate).reserve(0):
        assert there.limiter(rate).peek().retry_after == 1
    assert there.limiter("100/hour").peek().remaining == 90


@pytest.mark.parametrize("is_async", [False, True])
def test_a_block_from_an_outage_frees_no_slot_on_the_server(here, there, is_async):
    limiter = here.limiter("3 concurrent")
    enter, leave = limiter.__enter__, limiter.__exit__
    if is_async:
        enter, leave = (
            lambda: asyncio.run(limiter.__aenter__()),
            lambda: asyncio.run(limiter.__aexit__()),
        )
    with here.cut_off():
        enter()
    enter()
    leave()
    assert there.limiter("3 concurrent").peek().remaining == 2
    leave()
    assert there.limiter("3 concurrent").peek().remaining == 3


def test_a_reset_from_long_ago_is_not_sent(here, there, clock):
    limiter, other = (machine.limiter("10/day", clock=clock) for machine in (here, there))
    with here.cut_off():
        limiter.reset()
        clock.advance(61)
        assert other.consume(4) and limiter.allow()
    assert limiter.peek().remaining == other.peek().remaining == 5


def test_a_fallback_that_drops_keys_says_so(here, caplog):
    limiter = here.limiter(max_memory=65_536)
    with here.cut_off():
        limiter.consume_many(range(2000))
    assert sum("the fallback is full" in message for message in caplog.messages) == 1


def test_a_reset_is_followed_before_an_outage_and_sent_after_one(here, there):
    limiter, other = here.limiter(), there.limiter()
    assert limiter.consume(10, "before") and limiter.consume(10, "during")
    limiter.reset("before")
    with here.cut_off():
        assert passed(limiter, "before") == 10
        limiter.reset("during")
        assert limiter.consume(4, "during")
    wait_for(lambda: other.peek(1, "during").remaining == 6)


def test_true_costs_are_backfilled(here, there):
    limiter, other = here.limiter("100/hour"), there.limiter("100/hour")
    early = limiter.reserve(10)
    with here.cut_off():
        early.settle(15)
        limiter.reserve(30).settle(20)
        late = limiter.reserve(1)
        assert limiter.peek().remaining == 64
    late.settle(3)
    assert limiter.peek().remaining == other.peek().remaining == 62


def test_slots_that_are_held_still_count(here, there):
    limiter, other = here.limiter("3 concurrent"), there.limiter("3 concurrent")
    with other.reserve(), contextlib.ExitStack() as own:
        own.enter_context(limiter.reserve())
        with here.cut_off(), limiter.reserve():
            with pytest.raises(RateLimitExceeded):
                limiter.reserve()
            own.close()
            assert limiter.peek().remaining == 1


def test_an_override_holds_after_the_store_is_opened_again(here, there):
    there.limiter().override("banned", "0/second")
    there.limiter().override("pardoned", "0/second")
    assert not here.limiter().allow("banned") and not here.limiter().allow("pardoned")
    there.limiter().override("pardoned", None)
    forget_recent_stores()
    assert here.limiter().allow("pardoned")
    forget_recent_stores()
    with here.cut_off():
        assert [passed(here.limiter(), key) for key in ["banned", "pardoned"]] == [0, 9]


def test_two_stores_of_one_class_have_a_fallback_each():
    def refuse():
        raise ConnectionRefusedError

    down, up = Dictionary(), Dictionary()
    down.connect = refuse
    assert Limiter("5/hour", store=down, name="x").allow()
    assert Limiter("5/hour", store=up, name="x").peek().remaining == 5


@pytest.mark.parametrize("on_error", ["local", "allow", "deny"])
def test_a_decision_says_when_the_store_did_not_make_it(here, on_error):
    limiter = here.limiter(on_error=on_error)
    assert not limiter.decide().degraded and "degraded" not in repr(limiter.peek())
    with here.cut_off():
        decision = limiter.decide()
        assert decision.degraded and asyncio.run(limiter.aio.decide()).degraded
    assert pickle.loads(pickle.dumps(decision)) == decision and "degraded=True" in repr(decision)


def test_a_limit_can_have_its_own_on_error(here):
    app = Flask().app()
    gate = Flask.Gate(app, store=here, on_error="allow")
    shared = gate.limit("5/hour", key=everyone, name="all", on_error="local")
    for choice in [None, "local", "deny", "raise"]:
        own = gate.limit("2/hour", on_error=choice)
        app.get(f"/{choice}", endpoint=str(choice))(shared(own(view())))
    app.get("/free", endpoint="free")(gate.limit("2/hour")(view()))
    with here.cut_off():
        with pytest.raises(StoreError):
            send(app, "/raise")
        counts = [admitted(app, path) for path in ["/deny", "/local", "/None", "/free"]]
    assert counts == [0, 2, 3, 8]
    with pytest.raises(ValueError, match='on_error must be "local", "allow"'):
        gate.limit("2/hour", on_error="open")


def test_a_limiter_for_each_request_reuses_the_connection_and_the_breaker(here):
    connect, made = here.connect, []
    here.connect = lambda: made.append(None) or connect()
    here.limiter().allow()
    made.clear()
    assert sum(here.limiter().allow() for _ in range(3)) == 3 and not made
    with here.cut_off():
        assert sum(here.limiter().allow() for _ in range(200)) == 6
    assert len(here.calls) < 50


def test_short_jobs_share_a_fallback_and_a_later_one_backfills_it(fleet):
    url = f"redis://127.0.0.1:{(port := free_port())}"
    code = (
        f"from sluicegate import Limiter as L; print(L('5/hour', store='{url}', name='x').allow())"
    )

    def job():
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout

    assert [job() for _ in range(3)] == ["True\n"] * 3
    fleet.start(port=port)
    assert [job() for _ in range(3)] == ["True\n", "True\n", "False\n"]


def test_a_gates_metrics_do_not_outlast_it_in_the_fallbacks_file(redis_url):
    code = f"""
import flask, sluicegate.flask
app = flask.Flask("app")
gate = sluicegate.flask.Gate(app, store="{redis_url}", default="9/hour")
app.get("/")(lambda: "ok")
app.test_client().get("/")
print(gate.metrics())
"""
    first, second = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(2))
    counts = [[line for line in it.splitlines() if b"allowed" in line] for it in (first, second)]
    assert counts[0] and counts[0] == counts[1]
