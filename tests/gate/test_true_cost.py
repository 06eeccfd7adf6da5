"""Slots, `count_if` and settling, on either framework and every store."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.servers import wait_for
from support.web import admitted, send, view


@pytest.fixture
def gate(web, app, clock, store):
    return web.Gate(app, clock=clock, store=store, on_error="raise")


def test_a_slot_is_held_through_a_stream_and_freed_after_any_ending(web, app, gate):
    slot, during = gate.limit("1 concurrent", name="slot"), []

    def parts():
        yield b"first"
        with ThreadPoolExecutor(1) as other_client:
            during.append(other_client.submit(send, app).result())
        yield b"second"

    def broken():
        yield b"first"
        raise ZeroDivisionError

    web.route(app, "/")(slot(view()))
    web.route(app, "/stream")(slot(lambda: web.stream(parts())))
    web.route(app, "/broken")(slot(lambda: web.stream(broken())))
    web.route(app, "/raises")(slot(lambda: 1 / 0))
    web.route(app, "/refused")(slot(gate.limit("0/s", key=lambda request: "late")(view())))
    assert send(app, "/stream").text == "firstsecond"
    assert (during[0].status_code, during[0].headers["retry-after"]) == (429, "1")
    for path in ["/broken", "/raises"]:
        with pytest.raises(ZeroDivisionError):
            send(app, path)
    assert [admitted(app, "/refused"), admitted(app)] == [0, 8]


def test_headers_speak_of_the_rate_unless_the_slots_refuse(limited):
    plain, named = (
        send(limited("10/minute; 2 concurrent", headers=style)).headers
        for style in ["ietf-6", "ietf-12"]
    )
    assert (plain["ratelimit-limit"], plain["ratelimit-policy"]) == ("10", "10;w=60")
    assert (
        named["ratelimit-policy"]
        == '"10/minute";q=10;w=60, "2 concurrent";q=2;qu="concurrent-requests"'
    )
    assert named["ratelimit"] == '"10/minute";a=9;w=60, "2 concurrent";a=1'


def test_only_failed_log_ins_count(web, app, gate):
    failures = gate.limit("3/minute", name="log-in", count_if=lambda status: status >= 400)
    web.route(app, "/right")(failures(view()))
    web.route(app, "/wrong")(failures(lambda: web.response("no", 401)))
    web.route(app, "/raises")(failures(lambda: 1 / 0))
    assert admitted(app, "/right") == 8
    with pytest.raises(ZeroDivisionError):
        send(app, "/raises")
    assert [admitted(app, "/wrong"), admitted(app, "/right")] == [2, 0]


def test_thirty_log_ins_at_once_let_five_reach_the_handler(web, app, gate):
    reached, go_on = [], threading.Event()

    def log_in():
        reached.append(None)
        go_on.wait(30)
        return web.response("no", 401)

    web.route(app, "/")(gate.limit("5/minute", count_if=lambda status: status == 401)(log_in))
    send(app, "/missing")
    with ThreadPoolExecutor(30) as pool:
        attempts = [pool.submit(send, app) for _ in range(30)]
        wait_for(lambda: sum(attempt.done() for attempt in attempts) + len(reached) == 30)
        go_on.set()
    assert len(reached) == 5


@pytest.mark.parametrize(("actual", "later"), [(1500, 0), (700, 3), (0, 10)])
def test_an_endpoint_settles_its_own_limit_after_streaming(web, app, gate, actual, later):
    tokens = gate.limit("1000/minute", cost=100, name="tokens")

    def complete():
        reservation = gate.reservation()

        def parts():
            yield b"text"
            reservation.settle(actual)

        return web.stream(parts())

    web.route(app, "/complete")(gate.limit("50/minute")(tokens(complete)))
    web.route(app, "/")(tokens(view()))
    assert send(app, "/complete").text == "text"
    assert admitted(app, tries=12) == later


def test_settling_needs_to_know_which_limit(web, app, gate):
    def settle(name):
        return lambda: gate.reservation(name).settle(5) or {}

    gate.limit("9/minute", name="global")(app)
    web.route(app, "/named")(settle("global"))
    web.route(app, "/unclear")(gate.limit("5/s")(gate.limit("5/hour")(settle(None))))
    assert send(app, "/named").status_code == 200
    with pytest.raises(LookupError, match="2 limits of its own"):
        send(app, "/unclear")
    assert admitted(app, "/missing") == 3
