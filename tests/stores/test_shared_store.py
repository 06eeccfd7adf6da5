"""The `shared://` store's file, and the faults that it survives."""

import mmap
import os
import random
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from formats.make_samples import START
from support.servers import wait_for

from sluicegate import Limiter, StoreError

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses signals and file modes")
needs_root = pytest.mark.skipif(
    not os.environ.get("CI") and (sys.platform != "linux" or os.geteuid() != 0), reason="needs root"
)

NEXT_LEASE, LOCKS, FIRST_SHARD = 72, 4096, 8192


@pytest.fixture
def open_limiter(shared_url):
    return lambda rate="5/hour", **options: Limiter(rate, store=shared_url, name="x", **options)


@pytest.fixture
def worker(shared_url):
    """Starts a process that runs `code`, with `limiter` open on the store."""
    started = []

    def start(code, rate="5/hour"):
        opening = f"limiter = sluicegate.Limiter({rate!r}, store={shared_url!r}, name='x')"
        command = [sys.executable, "-u", "-c", f"import sluicegate\n{opening}\n{code}"]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_processes_that_start_together_get_exactly_the_limit(worker):
    workers = [
        worker("print(sum(limiter.allow() for _ in range(90000)))", "100k/hour") for _ in range(6)
    ]
    assert sum(int(worker.stdout.read()) for worker in workers) == 100_000


def test_a_store_outlives_its_processes_until_its_file_is_removed(worker, open_limiter, path):
    worker("limiter.consume(5, 'secret-token')").wait()
    assert path.stat().st_mode & 0o777 == 0o600
    assert path.stat().st_blocks * 512 < 4_000_000
    assert b"secret-token" not in path.read_bytes()
    limiter = open_limiter()
    assert not limiter.allow("secret-token")
    path.unlink()
    assert open_limiter().allow("secret-token")


def test_400_000_light_clients_fit(open_limiter, path, caplog):
    limiter = open_limiter("1/hour")
    assert all(limiter.consume_many(range(400_000)))
    assert not any(limiter.consume_many(range(400_000)))
    assert path.stat().st_blocks * 512 <= 48_000_000 and not caplog.messages


def test_it_refuses_a_planted_file(open_limiter, path):
    target = path.with_name(path.name + "-target")
    target.write_text("precious")
    target.chmod(0o600)
    for plant, cause in [
        (lambda: path.symlink_to(target), "link"),
        (lambda: os.link(target, path), "link"),
        (lambda: os.mkfifo(path, 0o600), "not a plain file"),
        (lambda: (path.touch(), path.chmod(0o666)), "other users have access"),
    ]:
        plant()
        with pytest.raises(StoreError, match=cause):
            open_limiter()
        path.unlink()
    assert target.read_text() == "precious"


@needs_root
def test_it_refuses_another_users_file(open_limiter, path):
    path.touch(0o600)
    os.chown(path, 65534, 65534)
    with pytest.raises(StoreError, match="another user owns it"):
        open_limiter()


def test_another_format_version_is_refused_and_left_alone(worker, open_limiter, path):
    worker("limiter.allow()").wait()
    overwrite(path, 8, struct.pack("=Q", 99))
    before = path.read_bytes()
    with pytest.raises(StoreError, match="format version 99"):
        open_limiter()
    assert path.read_bytes() == before


@pytest.mark.parametrize("size", [3, 40, 5000, 1_000_000])
def test_a_truncated_file_starts_afresh_and_says_so(size, worker, open_limiter, path, caplog):
    worker("limiter.allow()").wait()
    os.truncate(path, size)
    assert sum(open_limiter().consume_many([*range(1000)] * 6)) == 5000
    assert "damaged" in caplog.text


def test_a_damaged_header_does_not_end_those_who_have_the_file_mapped(worker, open_limiter, path):
    user = worker(
        "import os, time\nlimiter.consume_many([*range(50_000)] * 5)\nprint(flush=True)\n"
        f"while not os.path.exists('{path}-go'): time.sleep(0.01)\n"
        "print(sum(limiter.consume_many(range(50_000))))"
    )
    user.stdout.readline()
    overwrite(path, 0, b"rubbish!")
    assert open_limiter(max_memory=65536).allow()
    Path(f"{path}-go").touch()
    assert (user.stdout.read(), user.wait()) == ("0\n", 0)


OPENING_FOR_EACH_TASK = """
import os
for _ in range(4):
    if os.fork() == 0:
        admitted = sum(sluicegate.Limiter("5/hour", **options).allow() for _ in range(20_000))
        os.write(1, b"%d " % admitted)
        os._exit(0)
for _ in range(4):
    os.wait()
"""


def test_forked_workers_that_open_it_for_each_task_keep_one_mapping(worker, shared_url, path):
    forking = worker(f"options = dict(store={shared_url!r}, name='x')" + OPENING_FOR_EACH_TASK)
    assert sum(map(int, forking.stdout.read().split())) == 5
    # Each opening of the file takes a lease, and so does each forked worker.
    assert struct.unpack_from("=Q", path.read_bytes(), NEXT_LEASE) == (1 + 1 + 4,)


def test_garbage_in_the_file_is_no_crash(open_limiter, path):
    chance = random.Random(1)
    for _ in range(20):
        open_limiter(max_memory=65536).consume_many([*range(200)] * 2)
        for _ in range(300):
            word = chance.getrandbits(64) >> chance.choice([0, 32, 52, 60])
            overwrite(
                path,
                56 + 8 * chance.randrange(chance.choice([1100, 5000])),
                struct.pack("=Q", word),
            )
        limiter = open_limiter(on_error="raise")
        limiter.consume_many(range(2000))
        newcomer = chance.getrandbits(64)
        assert sum(limiter.allow(newcomer) for _ in range(9)) == 5
        del limiter
        path.unlink()


def test_usage_and_time_are_right_after_a_reboot(worker, open_limiter, path):
    worker("limiter.consume(5)").wait()
    # Another boot's id, a boot a week earlier, and every lock left held.
    boot_time = struct.unpack_from("=q", path.read_bytes(), 64)[0]
    overwrite(path, 56, struct.pack("=Qq", 1, boot_time - 7 * 86400 * 10**6))
    overwrite(path, LOCKS, struct.pack("=Q", 2 << 32) * 512)
    assert 3500 < open_limiter(on_error="raise").decide().retry_after < 3600


HAMMER = """
import itertools
print("ready")
for round in itertools.count():
    limiter.consume_many([(round % 50, n % 400) for n in range(2000)])
"""


def stop_inside_a_lock(process, path):
    """Call it before this process opens the store, since closing the file would end its lease."""
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), FIRST_SHARD, prot=mmap.PROT_READ) as mapped,
    ):

        def holds_many():
            process.send_signal(signal.SIGCONT)
            time.sleep(0.001)
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            return all(
                struct.unpack_from("=Q", mapped, LOCKS + 64 * shard)[0] >> 32 for shard in range(64)
            )

        wait_for(holds_many)


def test_a_process_killed_in_a_decision_blocks_nobody_and_harms_no_key(
    worker, open_limiter, path, caplog
):
    clients = [f"client-{n}" for n in range(3000)]
    worker("limiter.consume_many([f'client-{n}' for n in range(3000)] * 3)").wait()
    for _ in range(8):
        victim = worker(HAMMER, "1000/second")
        victim.stdout.readline()
        stop_inside_a_lock(victim, path)
        victim.kill()  # It is left a zombie, which `kill(pid, 0)` would take for alive.
        limiter = open_limiter(on_error="raise")
        assert {limiter.peek(1, client).remaining for client in clients} == {2}
        del limiter
    assert not caplog.messages


def test_a_stopped_process_brings_on_error_until_it_moves_on(worker, open_limiter, path, caplog):
    sleeper = worker("limiter.consume(5, 'known')" + HAMMER)
    sleeper.stdout.readline()
    stop_inside_a_lock(sleeper, path)

    local = open_limiter()
    assert sum(local.consume_many([*range(200)] * 7)) == 200 * 5
    assert all(open_limiter(on_error="allow").consume_many(["a"] * 9))
    assert open_limiter(on_error="deny").decide().retry_after == 1
    with pytest.raises(StoreError, match="stopped"):
        open_limiter(on_error="raise").allow()

    sleeper.send_signal(signal.SIGCONT)
    wait_for(lambda: not local.peek(1, "known"))
    assert ["stopped" in caplog.messages[0], caplog.messages[1:]] == [
        True,
        ["the store has recovered"],
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a lease needs its descriptor")
def test_a_process_that_closed_its_descriptors_is_not_taken_for_dead(worker, open_limiter, path):
    growing_no_more = "limiter.consume_many((n // 400, n % 400) for n in range(20_000))\n"
    sleeper = worker(growing_no_more + "import os; os.closerange(3, 1000)" + HAMMER)
    sleeper.stdout.readline()
    stop_inside_a_lock(sleeper, path)
    with pytest.raises(StoreError, match="stopped"):
        open_limiter(on_error="raise").allow()


def test_metrics_count_the_keys_in_a_worker_that_has_served_nothing(worker, shared_url):
    code = f"""
import os, sluicegate.wsgi
gate = sluicegate.wsgi.Gate(print, default="5/hour", store={shared_url!r})
limiter.consume_many(range(50))
if os.fork() == 0:
    print(gate.metrics())
"""
    assert "\nsluicegate_store_keys 50\n" in worker(code).stdout.read()


IN_ITS_OWN_MOUNTS = """
import os, flask, sluicegate.flask
app = flask.Flask("app")
gate = sluicegate.flask.Gate(app, default="5/hour")
app.get("/")(lambda: "ok")
sluicegate.flask.Gate(flask.Flask("another"))
def admitted(tries):
    return sum(app.test_client().get("/").status_code == 200 for _ in range(tries))
if os.fork() == 0:
    os._exit(admitted(3))
print(os.waitstatus_to_exitcode(os.wait()[1]) + admitted(9))
"""


def run_with_mounts(mounts, code):
    script = f'{mounts} && exec "$0" -c "$1"'
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable, code]
    return subprocess.run(command, capture_output=True, text=True, check=True)


@needs_root
@pytest.mark.parametrize(
    ("mounts", "logged"),
    [
        ("mount -t tmpfs tmpfs /dev", "sharing limits through"),
        ("mount -t tmpfs -o size=64k tmpfs /dev/shm", "No space left"),
        ("mount -t tmpfs -o ro tmpfs /dev/shm && export TMPDIR=/dev/shm", "processes forked from"),
    ],
    ids=["no /dev/shm", "full", "read-only"],
)
def test_a_gate_shares_as_widely_as_it_can_and_says_so_once(mounts, logged):
    done = run_with_mounts(mounts, IN_ITS_OWN_MOUNTS)
    assert done.stdout == "5\n"
    assert [logged in line for line in done.stderr.splitlines()] == [True]


@needs_root
def test_an_old_store_with_no_room_beside_it_is_copied_to_the_temporary_folder(tmp_path):
    code = f"""
import os, zipfile, sluicegate
with open("/dev/shm/sluicegate-0-old", "wb", opener=lambda *it: os.open(*it, 0o600)) as file:
    file.write(zipfile.ZipFile("{Path(__file__).parents[1]}/formats/shared-1-full.zip").read("store"))
options = dict(store="shared://old", name="x", clock=sluicegate.ManualClock({START}))
for key in (0, -1, -1):
    print(sluicegate.Limiter("1/day", algorithm="fixed-window", **options).allow(key))
"""
    mounts = f"mount -t tmpfs -o size=100k tmpfs /dev/shm && export TMPDIR={tmp_path}"
    assert run_with_mounts(mounts, code).stdout.split() == ["False", "True", "False"]
    assert os.listdir(tmp_path) == ["sluicegate-0-old@2"]


@needs_root
def test_dev_shm_filling_up_is_a_full_store_and_no_sigbus():
    code = """
import sluicegate
limiter = sluicegate.Limiter("5/hour", store="shared://filling", name="x")
limiter.consume(5, "limited")
print(all(limiter.consume_many(range(300_000))), limiter.allow("limited"))
"""
    done = run_with_mounts("mount -t tmpfs -o size=1m tmpfs /dev/shm", code)
    assert done.stdout == "True False\n" and "live keys" in done.stderr
