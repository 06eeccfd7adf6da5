"""Memory bounds, the GIL and fork, on the stores that live on this machine."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from sluicegate import Limiter


@pytest.fixture(params=["memory://", "shared"])
def options(request, shared_url):
    return (
        {"store": shared_url, "name": "limit"}
        if request.param == "shared"
        else {"store": request.param}
    )


@pytest.mark.parametrize("rate", ["1/hour", "5/hour", "5/hour burst 5", "5/minute; 9/day"])
def test_a_flood_neither_frees_a_client_nor_shuts_out_a_newcomer(rate, options, caplog):
    limiter = Limiter(rate, max_memory=2**20, **options)
    while limiter.allow("limited"):
        pass
    assert all(limiter.consume_many(range(200_000)))
    assert not limiter.allow("limited")
    assert 1 <= sum(limiter.allow("newcomer") for _ in range(20)) <= 5
    assert ["live keys" in line for line in caplog.messages] == [True]


def test_expired_keys_make_room_before_any_live_one_goes(options, clock, caplog):
    limiter = Limiter("1/second", max_memory=2**20, clock=clock, **options)
    for second in range(20):
        keys = range(second * 5000, (second + 1) * 5000)
        assert all(limiter.consume_many(keys)) and not any(limiter.consume_many(keys))
        clock.advance(1.001)
    assert not caplog.messages


def test_the_longest_log_fits_the_smallest_store(options, clock):
    limiter = Limiter("5000/minute", max_memory=65536, clock=clock, **options)
    for _ in range(5000):
        assert limiter.allow()
        clock.advance(0.01)
    assert 10 <= limiter.decide().retry_after <= 10.06


MEASURE_MEMORY = """
import logging, mmap, sluicegate
def resident():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * mmap.PAGESIZE
sluicegate.Limiter("1/minute").allow()  # The first one imports modules, which are not the store's.
clock, start = sluicegate.ManualClock(), resident()
def fill(limiter, keys):
    for key in range(keys):
        limiter.allow(key)
    print(resident() - start)
fill(sluicegate.Limiter("5/minute", max_memory=8_000_000), 1_000_000)
limiter = sluicegate.Limiter("5/minute", clock=clock)
fill(limiter, 1_000_000)
clock.advance(61)
fill(limiter, 2000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_capped_and_comes_back_with_no_clean_up_call():
    output = subprocess.run([sys.executable, "-c", MEASURE_MEMORY], capture_output=True, check=True)
    capped, million, expired = map(int, output.stdout.split())
    assert capped < 9_500_000 < million
    assert expired < million / 10


@pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="there is no GIL")
@pytest.mark.parametrize("release_gil", [True, False])
def test_another_thread_runs_during_a_call_unless_the_gil_is_kept(release_gil):
    limiter = Limiter("1/minute", release_gil=release_gil)
    go, ran = threading.Lock(), []
    go.acquire()
    thread = threading.Thread(target=lambda: ran.append(go.acquire()))
    interval = sys.getswitchinterval()
    # With no switch by time, only a call that lets go of the GIL can let the thread in.
    sys.setswitchinterval(1000)
    try:
        thread.start()
        go.release()
        deadline = time.monotonic() + (30 if release_gil else 0.2)
        while not ran and time.monotonic() < deadline:
            limiter.consume()
        assert bool(ran) == release_gil
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_limiter_survives_a_fork_among_busy_threads(options):
    limiter = Limiter("3/hour", on_error="raise", **options)
    limiter.consume(3, "limited")
    done = threading.Event()

    def hammer():
        while not done.is_set():
            limiter.consume_many(range(20_000))

    threads = [threading.Thread(target=hammer) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for round in range(30):
            if (child := os.fork()) == 0:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(20)
                    fresh = limiter.consume_many((round, key) for key in range(1000))
                    os._exit(0 if all(fresh) and not limiter.allow("limited") else 1)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        for thread in threads:
            thread.join()
