"""Opening a shared store that an earlier release wrote."""

import os
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from formats.make_samples import BUSY, KEYS, RATES, START, be_busy

from sluicegate import Limiter, ManualClock

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses file modes and file locks")

MADE_AT, LOCKS, FIRST_SHARD = 96, 4096, 8192


@pytest.fixture
def plant(path):
    def plant(sample):
        with zipfile.ZipFile(Path(__file__).parents[1] / f"formats/{sample}.zip") as archive:
            path.write_bytes(archive.read("store"))
        path.chmod(0o600)

    return plant


@pytest.fixture
def open_limiter(shared_url):
    def open_limiter(rate="10/day", at=3, **options):
        return Limiter(rate, store=shared_url, name="x", clock=ManualClock(START + at), **options)

    return open_limiter


def overwrite(path, offset, *words):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(struct.pack(f"={len(words)}Q", *words))


@pytest.mark.parametrize(
    ("sample", "bobs_limit"), [("shared-1", 1), ("shared-1-overrides", 4), ("shared-2", 4)]
)
def test_a_sample_opens_whole(sample, bobs_limit, plant, open_limiter, caplog):
    plant(sample)
    for rate, algorithm in RATES:
        limiter = open_limiter(rate, algorithm=algorithm, max_memory=2**20)
        assert [limiter.peek(1, key).remaining for key in KEYS] == [7] * len(KEYS)
    assert open_limiter("1/day").peek(1, "bob").limit == bobs_limit
    assert not caplog.messages


@pytest.mark.parametrize("sample", ["shared-1-busy", "shared-2-busy"])
def test_long_and_merged_logs_keep_every_entry(sample, plant, shared_url):
    plant(sample)
    clock = ManualClock(START)
    models = be_busy("memory://", clock)
    stored = [Limiter(rate, store=shared_url, name="busy", clock=clock) for rate in BUSY]
    for _ in range(100):
        clock.advance(7)
        for limiter, model in zip(stored, models, strict=True):
            for cost in [1, 50, 700]:
                assert limiter.decide(cost, "busy") == model.decide(cost, "busy")


HOLDING_A_LEASE = """
import fcntl, mmap, sys
with open(sys.argv[1], "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
    fcntl.lockf(file, fcntl.LOCK_EX, 1, (2 << 40) + 9)
    print(flush=True)
    sys.stdin.read()
    print(mapped[:] == file.read())
"""


def test_the_old_file_stays_while_it_is_in_use_and_for_an_hour(plant, path, open_limiter):
    def version():
        return struct.unpack_from("=Q", path.read_bytes(), 8)[0]

    plant("shared-1")
    shards, successor = path.read_bytes()[FIRST_SHARD:], Path(f"{path}@2")
    assert open_limiter().decide(1, "alice").remaining == 6
    assert open_limiter().decide(1, "alice").remaining == 5

    command = [sys.executable, "-c", HOLDING_A_LEASE, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as old_worker:
        old_worker.stdout.readline()
        overwrite(successor, MADE_AT, 1)
        assert open_limiter().decide(1, "alice").remaining == 4
        assert version() == 1 and path.read_bytes()[FIRST_SHARD:] == shards
        assert old_worker.communicate()[0] == b"True\n"

    assert open_limiter().decide(1, "alice").remaining == 3
    assert version() == 2 and not successor.exists()
    assert open_limiter().decide(1, "alice").remaining == 2


def test_removing_the_stores_file_removes_its_successor_too(plant, path, open_limiter):
    plant("shared-1")
    earlier = open_limiter()
    path.unlink()
    assert [it.peek(1, "alice").remaining for it in (earlier, open_limiter())] == [7, 10]
    assert not Path(f"{path}@2").exists()


def test_workers_that_start_together_copy_it_once(plant, shared_url):
    plant("shared-1")
    code = f"""
from sluicegate import Limiter, ManualClock
limiter = Limiter("10/day", store="{shared_url}", name="x", clock=ManualClock({START + 3}))
print(sum(limiter.consume_many(["alice"] * 3)))
"""
    workers = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(6)
    ]
    assert sum(int(worker.communicate()[0]) for worker in workers) == 7


def test_a_write_that_a_dead_worker_left_unfinished_is_undone(plant, path, open_limiter):
    plant("shared-1")
    content = path.read_bytes()
    shards, shard_words = struct.unpack_from("=QQ", content, 16)
    for shard in range(shards):
        start = FIRST_SHARD + 8 * shard * shard_words
        words = struct.unpack_from("=17Q", content, start)
        if words[0]:
            # The undo note and the saved words, then rubbish in the first record and in the top.
            overwrite(path, start + 8 * 4, words[0] << 32 | 10, *words[12:17])
            overwrite(path, start + 8 * 12, *[9] * 5)
            overwrite(path, start, words[0] + 3)
            overwrite(path, LOCKS + 64 * shard, 77 << 32)
    for rate, algorithm in RATES:
        limiter = open_limiter(rate, algorithm=algorithm)
        assert [limiter.peek(1, key).remaining for key in KEYS] == [7] * len(KEYS)


def test_a_full_store_opens_whole_though_its_records_have_grown(plant, open_limiter, caplog):
    plant("shared-1-full")
    limiter = open_limiter("1/day", algorithm="fixed-window", max_memory=65536)
    assert not any(limiter.consume_many(range(950)))
    assert not caplog.messages
