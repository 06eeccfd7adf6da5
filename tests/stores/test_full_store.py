"""A full local store gives up precision before counts."""

import re
from collections import Counter

import pytest

from sluicegate import Limiter
from sluicegate.wsgi import Gate

# With a 32nd of the clients, this fills just as a store of the default size does.
SMALL = 48_000_000 // 32
FIVE_RULES = "1000/hour; 1500/90 minutes; 2000/2 hours; 2500/150 minutes; 3000/3 hours"


@pytest.fixture(params=["memory://", "shared"])
def options(request, shared_url, clock):
    return {"store": shared_url if request.param == "shared" else request.param, "clock": clock}


@pytest.fixture
def small(options):
    return lambda rate: Limiter(rate, name="x", max_memory=SMALL, **options)


def admitted(limiter, clients, clock, tries, gap):
    """How many clients got each number of their tries through."""
    got = [0] * clients
    for _ in range(tries):
        got = list(map(sum, zip(got, limiter.consume_many(range(clients)), strict=True)))
        clock.advance(gap)
    return Counter(got)


@pytest.mark.parametrize(("rate", "clients"), [("1000/hour", 3125), (FIVE_RULES, 625)])
def test_no_busy_client_gets_over_its_limit(rate, clients, small, clock, caplog):
    assert admitted(small(rate), clients, clock, 1500, 2) == {1000: clients}
    assert not caplog.messages


@pytest.mark.parametrize(("rate", "clients"), [("1000/hour", 3125), (FIVE_RULES, 625)])
def test_a_client_that_keeps_under_its_limit_is_never_refused(rate, clients, small, clock):
    assert admitted(small(rate), clients, clock, 3000, 4) == {3000: clients}


def test_nor_is_one_that_spends_its_900_in_a_burst_each_hour(small, clock):
    limiter = small("1000/hour")
    for _ in range(3):
        assert admitted(limiter, 3125, clock, 900, 0.1) == {900: 3125}
        clock.advance(3600 - 90)


def test_logs_get_as_coarse_as_it_takes_to_keep_every_count(small, clock, caplog):
    assert admitted(small("40/hour"), 12_500, clock, 50, 60) == {40: 12_500}
    assert not caplog.messages


def test_precision_returns_when_there_is_room_again(small, clock):
    limiter = small("1000/hour")

    def lateness():
        """Of client 0's second oldest token, which came an hour less four seconds ago."""
        return limiter.peek(limiter.peek(0, 0).remaining + 1, 0).retry_after - 4

    admitted(limiter, 3125, clock, 900, 4)
    assert 0 < lateness() < 3600 / 16
    # It never stops, so its log never empties, while everyone else's expires.
    admitted(limiter, 1, clock, 2 * 900 + 20, 4)
    for _ in range(20):
        admitted(limiter, 1, clock, 1, 4)
        assert lateness() == 0


@pytest.mark.parametrize("comes_after", [0, 1_000_000])
@pytest.mark.parametrize(("flooded", "cost"), [("login", 1), ("login", 5), ("other", 5)])
def test_a_client_that_keeps_trying_during_a_flood_gets_its_limit(
    flooded, cost, comes_after, shared_url
):
    login, flood = (Limiter("5/hour", store=shared_url, name=it) for it in ("login", flooded))
    got = 0
    for first in range(0, 2_000_000, 99_999):
        got += first >= comes_after and login.allow("client")
        assert all(flood.consume_many(range(first, first + 99_999), cost))
    assert got == 5


def test_the_last_100_000_keys_stay_even_under_five_rules(shared_url):
    limiter = Limiter("1/minute; 2/hour; 3/day; 4/week; 5/2 weeks", store=shared_url, name="x")
    assert all(limiter.consume_many(range(200_000)))
    for rate in ["1/minute", "1/hour", "1/day", "1/week", "1/2 weeks"]:
        one_rule = Limiter(rate, store=shared_url, name="x")
        assert not any(one_rule.consume_many(range(100_000, 200_000)))


def test_a_flood_takes_neither_counts_nor_precision_from_another_limit(shared_url, clock):
    options = {"store": shared_url, "clock": clock, "max_memory": SMALL}
    api, idle = (Limiter("1000/hour", name=name, **options) for name in ("api", "idle"))
    admitted(api, 100, clock, 500, 1)
    idle.consume_many(range(2000))
    Limiter("1/hour", name="flood", **options).consume_many(range(200_000))
    assert {api.peek(600, key).retry_after for key in range(100)} == {3600 - 500 + 99}
    assert {idle.peek(1, key).remaining for key in range(2000)} == {999}


@pytest.mark.parametrize(("clients", "safe_from"), [(80, 0), (1000, 2700)])
def test_a_flood_on_their_own_limit_does_not_keep_busy_clients_refused(
    clients, safe_from, small, clock
):
    """Many busy logs get very coarse to fit the flood, but only until keys are dropped anyway."""
    limiter = small("1000/hour")
    for nth in range(1, 4500):
        assert all(limiter.consume_many(range(clients))) or nth < safe_from
        limiter.consume_many(range(-40 * nth, -40 * nth + 40))
        clock.advance(4)


def serve(gate, client):
    statuses = []
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "REMOTE_ADDR": f"10.0.{client}.1"}
    gate(environ, lambda status, *_: statuses.append(status))
    return statuses == ["200 OK"]


def app(environ, start_response):
    start_response("200 OK", [])
    return []


@pytest.mark.parametrize(("max_memory", "coarsened"), [(None, False), (65_536, True)])
def test_a_gate_takes_max_memory_and_counts_coarsened_logs(max_memory, coarsened):
    Gate(app, default="1/hour").metrics()  # It has the default store open already.
    gate = Gate(app, default="400/hour", max_memory=max_memory)
    assert sum(serve(gate, client) for _ in range(450) for client in range(100)) == 400 * 100
    counts = dict(re.findall(r"^sluicegate_store_(\w+)_total (\d+)", gate.metrics(), re.M))
    assert (int(counts["logs_coarsened"]) > 0, counts["keys_dropped"]) == (coarsened, "0")


@pytest.mark.parametrize(("size", "error"), [(100, ValueError), ("48 MB", TypeError)])
def test_a_gates_max_memory_is_checked_at_once(size, error):
    with pytest.raises(error, match="max_memory"):
        Gate(max_memory=size)
