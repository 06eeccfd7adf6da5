"""After an outage a database has each admission once, whichever way the call failed."""

from __future__ import annotations

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
from support.database_servers import on, on_each
from support.databases import limiter_at, wait_until_served
from support.own_store import Dictionary, Link
from support.servers import wait_for

from sluicegate import Limiter


def used(limiter: Limiter, key: str | None = None) -> int:
    wait_until_served(limiter)
    decision = limiter.peek(1, key)
    assert not decision.degraded
    return decision.limit - decision.remaining


@on_each
def test_what_the_fallback_admitted_is_added_once(database: Any) -> None:
    url = database.empty_url(timeout=0.5)
    limiters = [limiter_at(it, "100/hour") for it in (url, f"{url} ")]
    wait_until_served(limiters[0])
    assert limiters[0].consume(10)
    with database.frozen():
        # These find out about the outage, and the server may yet apply them.
        assert all(limiter.decide(1, "first").degraded for limiter in limiters)
        assert all(limiter.allow(key) for limiter in limiters * 7 for key in (None, "quiet"))
    assert [used(limiter) for limiter in limiters] == [24, 24]
    # This one has a fallback of its own, so it sees only what the server has.
    other = limiter_at(url.replace("127.0.0.1", "localhost"), "100/hour")
    wait_for(lambda: used(other, "quiet") >= 14)
    assert [used(other), used(other, "quiet")] == [24, 14]


@on("postgresql", "mysql")
def test_a_write_that_timed_out_on_a_lock_is_made_up_for(kind: str, database: Any) -> None:
    limiter = limiter_at(database.url("waited", timeout=1.9))
    assert limiter.allow()
    with database.admin() as admin, admin.cursor() as cursor:
        cursor.execute("BEGIN")
        cursor.execute("SELECT * FROM waited FOR UPDATE")
        assert limiter.decide().degraded
    assert used(limiter) == 2


@on("postgresql")
def test_a_backfill_and_a_caller_take_turns_at_a_locked_row(database: Any) -> None:
    limiter = Limiter("100/hour", store=database.url("turns", timeout=0.8), name="x")
    assert limiter.allow()
    with database.admin() as admin, admin.cursor() as cursor:
        cursor.execute("BEGIN")
        cursor.execute("SELECT * FROM turns FOR UPDATE")
        assert limiter.decide().degraded
        wait_for(database.count_lock_waits)
        assert limiter.decide().degraded
    wait_for(lambda: not limiter.peek().degraded)
    assert limiter.peek().remaining == 97


@on("mysql")
def test_a_write_to_a_read_only_server_is_made_up_for(database: Any) -> None:
    database.sql("CREATE USER plain")
    database.sql("GRANT ALL ON shop.* TO plain")
    limiter = limiter_at("mysql://plain@" + database.empty_url().partition("@")[2])
    assert limiter.allow()
    with contextlib.ExitStack() as stack:
        stack.callback(database.sql, "SET GLOBAL read_only = 0")
        database.sql("SET GLOBAL read_only = 1")
        assert limiter.decide().degraded
    assert used(limiter) == 2


@on("mongodb")
def test_a_write_that_mongodb_refused_is_made_up_for(database: Any) -> None:
    limiter = limiter_at(database.url("validated"))
    assert limiter.allow()
    with database.admin() as admin:
        admin.shop.command("collMod", "validated", validator={"never": {"$exists": True}})
        assert limiter.decide().degraded
        admin.shop.command("collMod", "validated", validator={})
    assert used(limiter) == 2


def test_calls_in_a_write_that_was_interrupted_are_not_sent_again(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    store, replace, in_writes = Dictionary(), Link.replace, []
    limiter, arrived = limiter_at(store), threading.Semaphore(0)

    def write_and_raise_in_the_second(*given: Any) -> Any:
        in_writes.append(result := replace(*given))
        if len(in_writes) == 1:
            [arrived.acquire() for _ in range(3)]
            threading.Event().wait(0.2)  # The other two have yet to reach the queue.
        elif len(in_writes) == 2:
            raise ZeroDivisionError
        return result

    def call() -> None:
        arrived.release()
        with contextlib.suppress(ZeroDivisionError):
            limiter.allow()

    monkeypatch.setattr(Link, "replace", write_and_raise_in_the_second)
    with ThreadPoolExecutor(3) as pool:
        [pool.submit(call) for _ in range(3)]
    assert used(limiter) == 3
