"""An app that turns itself into a daemon closes our descriptors, and reuses their numbers."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="closes descriptors by number")

DAEMON = """
import gc, os, sys, tempfile, threading, redis, sluicegate
store, keys, steps = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
if "client" in steps:
    store = redis.Redis.from_url(store.partition("?")[0])
limiter = sluicegate.Limiter("2/hour", store=store, name="x", on_error="raise")
assert limiter.allow("early")
if "unlink" in steps:
    os.unlink(sluicegate._native.shared_path_prefixes()[0] + store.removeprefix("shared://"))
for thread in threading.enumerate():
    if thread.name == "sluicegate":  # The one that connected may still be on its way out.
        thread.join()
if "fork" in steps and os.fork():
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))

os.closerange(3, 1000)
files = [tempfile.TemporaryFile(buffering=0) for _ in range(20)]
for file in files:
    file.write(b"A" * 300_000)

assert [limiter.allow("early") for _ in range(2)] == [True, False]
assert sum(limiter.consume_many([*range(keys)] * 3)) == 2 * keys
del limiter
gc.collect()
for file in files:
    assert os.pread(file.fileno(), 10**6, 0) == b"A" * 300_000
"""


def run_daemon(store, keys, *steps):
    # PyMongo has threads of its own, and Python warns of a fork beside any thread.
    options = ["-Wignore:This process"] if store.startswith("mongodb") else []
    command = [sys.executable, *options, "-c", DAEMON, store, str(keys), *steps]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_after_a_fork_the_limit_holds_and_the_apps_files_are_left_alone(store):
    run_daemon(store, 50_000 if store.startswith("shared") else 20, "fork")


# PyMongo's own threads go on using its sockets, so MongoDB needs the fork.
@pytest.mark.parametrize(
    "store",
    ["shared", "redis", "cluster", "postgresql", "mysql", "sqlite", "memcached"],
    indirect=True,
)
def test_the_same_with_no_fork(store):
    run_daemon(store, 50_000 if store.startswith("shared") else 20)


def test_the_same_through_a_redis_client(redis_url):
    run_daemon(redis_url, 20, "client")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere growing needs a descriptor")
def test_a_shared_store_whose_file_is_gone_too_still_grows(shared_url):
    run_daemon(shared_url, 50_000, "unlink")


def test_a_fork_that_can_never_reach_the_file_again_counts_by_itself_and_says_so(shared_url, path):
    code = f"""
import os, sluicegate
limiter = sluicegate.Limiter("2/hour", store="{shared_url}", name="x")
os.unlink("{path}")
os.closerange(3, 1000)
if os.fork() == 0:
    print(sum(limiter.allow() for _ in range(9)))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "2\n"
    assert ["closed its descriptor" in line for line in done.stderr.splitlines()] == [True]
