"""Real servers that freeze, die and come back."""

import asyncio
import contextlib
import signal
import socket
import subprocess
import sys
import threading

import pytest
from support.database_servers import KINDS, on, on_each, over_a_network
from support.databases import limiter_at
from support.redis_servers import Proxy
from support.servers import wait_for

from sluicegate import StoreError
from sluicegate._native import forget_recent_stores


def passed(limiter, key="meanwhile"):
    return sum(limiter.allow(key) for _ in range(50))


def wait_for_recovery(limiter, caplog):
    wait_for(lambda: limiter.peek() is not None and "recovered" in caplog.messages[-1])
    assert "has failed" in caplog.messages[0]


@on_each
def test_a_frozen_server(kind, database, caplog):
    limiter = limiter_at(url := database.empty_url(timeout=1))
    limiter.consume(2)
    with database.frozen():
        assert passed(limiter) == 5
        with pytest.raises(StoreError, match="has failed"):
            limiter_at(url + " ", on_error="raise").allow("starting")
    wait_for_recovery(limiter, caplog)
    assert limiter.peek().remaining == 3
    # Only the first call went to the server, which may have applied it. The rest are backfilled.
    assert limiter.peek(1, "meanwhile").remaining in ([0] if kind == "sqlite" else [0, 1])


@over_a_network
def test_a_kill_loses_nothing_but_on_memcached(kind, start_database, caplog):
    database = start_database(kind, durable=True)
    limiter, bystander = limiter_at(database.url()), limiter_at(database.url() + " ")
    limiter.override("vip", "9/hour")
    assert bystander.allow("idle") and all(limiter.consume_many(range(50), 2))
    database.kill()
    assert passed(limiter_at(database.url(timeout=1))) == 5
    caplog.clear()
    database.start()
    kept = kind != "memcached"
    # Those that made no call meanwhile see no outage.
    remaining = sorted(limiter.peek(1, key).remaining for key in range(50))
    if kind == "mongodb" and remaining[-1] == 5:
        remaining.pop()  # A killed mongod can lose its last journalled write, from any client.
    assert set(remaining) == {3 if kept else 5}
    assert bystander.decide(1, "vip").limit == (9 if kept else 5)
    assert not caplog.messages


def test_sqlite_loses_nothing_when_its_process_is_killed(start_database):
    url = start_database("sqlite").url()
    code = "import os, sluicegate, sys\n"
    code += "limiter = sluicegate.Limiter('5/hour', store=sys.argv[1], name='x')\n"
    code += "limiter.consume(2) and os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code, url]).returncode == -signal.SIGKILL
    assert limiter_at(url).peek().remaining == 3


@over_a_network
def test_the_app_starts_while_its_store_is_down(kind, caplog):
    with contextlib.closing(KINDS[kind]()) as database:
        limiter = limiter_at(database.url(timeout=1))
        assert limiter.consume(3, "meanwhile")
        database.start()
        wait_for_recovery(limiter, caplog)
        assert passed(limiter) == 2


def test_a_version_from_before_memcached_restarted_matches_nothing(start_database):
    database = start_database("memcached")
    limiter = limiter_at(database.url())
    limiter.allow()
    database.kill()
    # The same steps give this write the same CAS number.
    assert limiter_at(database.start().url() + " ").consume(5)
    assert not limiter.allow()


@over_a_network
@pytest.mark.parametrize("fault", ["swallow", "hang up"])
def test_a_write_whose_reply_is_lost_is_not_sent_again(database, fault, caplog):
    with contextlib.closing(Proxy(database.port)) as proxy:
        limiter = limiter_at(database.empty_url(port=proxy.port, timeout=1))
        assert limiter.allow() and limiter.allow()
        proxy.on_reply = fault
        assert limiter.allow()
        proxy.on_reply = "pass"
        wait_for_recovery(limiter, caplog)
        assert limiter.peek().remaining == 2


@on("postgresql", "mysql", "sqlite")
def test_a_table_that_is_dropped_is_made_again(database, caplog):
    limiter = limiter_at(database.url("dropped"))
    limiter.consume(5)
    database.sql("DROP TABLE dropped")
    limiter.peek()
    wait_for_recovery(limiter, caplog)
    assert passed(limiter, None) == 5 and database.count_values("dropped") == 1


@on("postgresql", "mysql")
def test_calls_that_time_out_on_a_lock_leave_no_connections_behind(database):
    limiter = limiter_at(database.url("locked", timeout=0.3), on_error="deny")
    wait_for(limiter.allow)
    with database.admin() as admin, admin.cursor() as cursor:
        cursor.execute("BEGIN")
        cursor.execute("SELECT * FROM locked FOR UPDATE")
        assert not limiter.allow()
        del limiter
        forget_recent_stores()
        wait_for(lambda: database.count_lock_waits() == 0, seconds=10)


@on_each
def test_a_frozen_server_does_not_block_the_loop(database):
    limiter = limiter_at(database.empty_url(timeout=30), on_error="raise")

    async def calls():
        with database.frozen():
            tasks = [asyncio.create_task(limiter.aio.allow()) for _ in range(8)]
            await asyncio.sleep(0.1)
            assert not any(task.done() for task in tasks)
        return sum(await asyncio.gather(*tasks))

    assert asyncio.run(calls()) == 5


@on_each
def test_ctrl_c_ends_a_wait_and_is_no_outage(database, caplog):
    limiter = limiter_at(database.empty_url(timeout=600))
    limiter.allow()
    timer = threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    with database.frozen(), pytest.raises(KeyboardInterrupt):
        timer.start()
        limiter.allow("interrupted")
    assert limiter.decide().remaining == 3 and not caplog.messages


@on("postgresql")
def test_a_silent_host_is_passed_over(database, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = database.empty_url(timeout=1)
        limiter = limiter_at(url.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},"))
        wait_for_recovery(limiter, caplog)
