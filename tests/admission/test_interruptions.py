"""Calls that something breaks into: the interpreter's exit, a signal handler, or gevent."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.own_store import Dictionary

from sluicegate import Limiter


def output_of(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


AT_EXIT = """
import sys, threading, time
import sluicegate.stores, sluicegate.wsgi

inside = threading.Event()

def dawdle(*_):
    inside.set()
    while True:
        time.sleep(0.001)

class Dawdling(sluicegate.stores.Database):
    connect = dawdle

def wait():
    limiter = sluicegate.Limiter("1000/second burst 1")
    while limiter.acquire():
        inside.set()

def serve(key, start_response):
    gate = sluicegate.wsgi.Gate(lambda environ, start: start("200 OK", []), store="memory://")
    gate.limit("9/hour", key=key)("/")
    gate({"REQUEST_METHOD": "GET", "PATH_INFO": "/"}, start_response)

class SlowToEnd:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)

last = SlowToEnd()
threading.Thread(target=lambda: eval(sys.argv[1]), daemon=True).start()
inside.wait()
"""


@pytest.mark.parametrize(
    "call",
    [
        "wait()",
        "sluicegate.Limiter('1/s', store=Dawdling(), name='x')",
        "sluicegate.Limiter('1/s', clock=dawdle).allow()",
        "serve(dawdle, None)",
        "serve(None, dawdle)",
    ],
)
def test_a_daemon_thread_in_a_call_does_not_abort_the_exit(call):
    assert output_of(AT_EXIT, call) == ""


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="it needs a signal to raise")
@pytest.mark.timeout(10)
def test_a_signal_handler_can_use_the_key_of_the_call_that_it_interrupts():
    own, answers = Dictionary(), []
    own.max_connections = 1
    limiter = Limiter("5/hour", store=own, name="x", on_error="raise")

    def interrupt_once(method):
        own.before = lambda method: None
        signal.raise_signal(signal.SIGUSR1)

    own.before = interrupt_once
    earlier = signal.signal(signal.SIGUSR1, lambda *_: answers.append(limiter.allow()))
    try:
        answers.append(limiter.allow())
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert answers == [True, True] and limiter.peek().remaining == 3


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer's signal")
def test_a_signal_handler_does_not_queue_behind_the_waiter_that_it_interrupts():
    code = """
import signal, sluicegate
limiter = sluicegate.Limiter("2/second burst 1")
limiter.acquire()
signal.signal(signal.SIGALRM, lambda *_: print("handler", limiter.acquire(timeout=20)))
signal.setitimer(signal.ITIMER_REAL, 0.05)
print("main", limiter.acquire())
"""
    assert sorted(output_of(code).splitlines()) == ["handler True", "main True"]


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import gevent, redis, sluicegate, sys
from sluicegate.compat import limits

url = sys.argv[1]
admin = redis.Redis.from_url(url, protocol=2)
options = {"store": url + "?timeout=10", "on_error": "raise"}
plain = sluicegate.Limiter("100/hour", name="plain", **options)
slots = sluicegate.Limiter("9/hour; 1 concurrent", name="slots", **options)
storage = limits.storage.storage_from_string(options["store"])
window = limits.strategies.FixedWindowRateLimiter(storage)

def while_paused(call):
    # Only another greenlet can end the pause, so a call that blocked them all would time out.
    admin.client_pause(60_000, all=False)
    caller = gevent.spawn(call)
    while not admin.info("clients")["blocked_clients"]:
        gevent.sleep(0.001)
    return caller

hit = lambda: window.hit(limits.parse("1/hour"), "a")
for call in [plain.allow, plain.acquire, lambda: all(plain.consume_many(range(9))), hit]:
    caller = while_paused(call)
    admin.client_unpause()
    print(caller.get())

while_paused(slots.reserve).kill()
admin.client_unpause()
gevent.wait(timeout=10)
print(slots.peek(9).remaining)
"""


def test_a_redis_url_lets_other_greenlets_run_and_a_killed_one_keeps_nothing(fleet):
    assert output_of(UNDER_GEVENT, fleet.start().url).split() == ["True"] * 4 + ["1"]


KILLED_IN_A_WRITE = """
from gevent import monkey; monkey.patch_all()
import gevent, sluicegate, sys
sys.path.insert(0, sys.argv[1])
from support.own_store import Dictionary

own = Dictionary()
limiter = sluicegate.Limiter("9/hour; 1 concurrent", store=own, name="x", on_error="raise")
with own.holding_replies() as held:
    caller = gevent.spawn(limiter.reserve, 5)
    held.wait()
    caller.kill()
gevent.wait(timeout=10)
print(limiter.peek(9).remaining)
"""


def test_a_greenlet_that_is_killed_in_a_database_write_keeps_nothing():
    assert output_of(KILLED_IN_A_WRITE, str(Path(__file__).parents[1])) == "1\n"
