"""Poolers, standbys, replica sets, names with several addresses, and other tools' URLs."""

from __future__ import annotations

import socket
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from support.database_servers import PASSWORD, PgBouncer, Standby, on
from support.databases import is_refused, limiter_at, wait_until_served, works
from support.servers import free_port, wait_for

from sluicegate.stores import _adapt

Start = Callable[..., Any]


@on("postgresql")
def test_pgbouncer_in_transaction_mode(database: Any, start_beside: Start) -> None:
    pooler = start_beside(PgBouncer(database, "default_pool_size = 3"))
    urls = [pooler.url("pooled"), pooler.url("pooled") + " ", database.url("pooled")]
    limiters = [limiter_at(url, on_error="raise") for url in urls]

    def spend(nth: int) -> int:
        return sum(limiters[nth % 3].allow((key + nth) % 20) for key in range(20))

    with ThreadPoolExecutor(9) as pool:
        assert sum(pool.map(spend, range(9))) == 20 * 5
    for _ in range(3):  # Nothing is left in the sessions, which other clients get too.
        assert pooler.count_rows("pg_prepared_statements") == 0
        assert pooler.sql("SHOW lock_timeout") == [("0",)]


@on("postgresql")
def test_a_direct_connection_prepares_its_statements(database: Any) -> None:
    connection = _adapt(database.empty_url())[1][0].connect()
    connection.read("key")
    connection._pq.exit_pipeline_mode()
    assert connection._pq.exec_(b"SELECT * FROM pg_prepared_statements").ntuples == 1
    connection.close()


def test_the_primary_is_found_before_and_after_a_failover(
    start_database: Start, start_beside: Start
) -> None:
    primary = start_database("postgresql")
    standby = start_beside(Standby(primary))
    limiter = limiter_at(primary.url().replace("@", f"@127.0.0.1:{standby.port},"))
    assert not limiter.decide(2).degraded
    listed = f"host=127.0.0.1:{primary.port}&host=127.0.0.1:{standby.port}"
    assert works(f"postgresql+psycopg://app:{PASSWORD}@/postgres?{listed}&table=other&timeout=10")
    wait_for(lambda: standby.sql("SELECT to_regclass('other')") != [(None,)])
    primary.kill()
    # A take that reached the dying server would go unanswered, and so not be backfilled.
    wait_for(lambda: limiter.peek().degraded)
    assert limiter.decide().degraded
    standby.sql("SELECT pg_promote()")
    wait_until_served(limiter)
    assert limiter.peek().remaining == 2


@on("postgresql")
@pytest.mark.parametrize("source", ["authority", "option", "environment", "service"])
def test_python_resolves_a_host_and_each_of_its_addresses_is_tried(
    database: Any, source: str, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    """Only this resolver would give the name two addresses, and it has released the GIL."""
    resolve, asked = socket.getaddrinfo, []

    def resolve_to_two(host: str, *given: Any, **options: Any) -> list[Any]:
        asked.append((host, threading.current_thread().name))
        return [it for n in (2, 1) for it in resolve(f"127.0.0.{n}", *given, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_two)
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    (tmp_path / "services").write_text("[shop]\nhost=localhost\n")
    url = f"postgresql://app:{PASSWORD}@/postgres?port={database.port}&timeout=10&table={source}"
    if source == "environment":
        monkeypatch.setenv("PGHOST", "localhost")
    url += {"option": "&host=localhost", "service": "&service=shop"}.get(source, "")
    assert works(url.replace("@", "@localhost") if source == "authority" else url)
    assert asked == [("localhost", "sluicegate")]


def test_mongodb_with_a_secondary_down(start_database: Start, caplog: Any) -> None:
    server = start_database("mongodb", flags="--replSet rs")
    members = [{"_id": 0, "host": f"127.0.0.1:{server.port}"}]
    with server.admin() as admin:
        admin.admin.command("replSetInitiate", {"_id": "rs", "members": members})
        wait_for(lambda: admin.admin.command("hello")["isWritablePrimary"])
        config = admin.admin.command("replSetGetConfig")["config"]
        config["members"] += [
            {"_id": 1, "host": f"127.0.0.1:{free_port()}", "votes": 0, "priority": 0}
        ]
        admin.admin.command("replSetReconfig", config, force=True)

        def status() -> tuple[int, int]:
            found = admin.admin.command("serverStatus")
            return found["metrics"]["getLastError"]["wtimeouts"], found["connections"][
                "totalCreated"
            ]

        limiter = limiter_at(server.url(timeout=0.6).replace("w=1", "w=2"))
        timeouts, connections = wait_for(lambda: (now := status())[0] >= 2 and now)
        wait_for(lambda: status()[0] >= timeouts + 3)
        assert status()[1] == connections and limiter.decide().degraded

        # A write that the primary has and a secondary lacks may last, so it is not sent again.
        (store,) = _adapt(server.url(timeout=0.6).replace("w=1", "w=2"))[1]
        connection = store.connect()
        with pytest.raises(Exception, match="waiting for replication timed out"):
            connection.replace("key", None, b"value", 60)
        assert connection._may_have_written and connection.read("key")[0] == b"value"


COPIED = {
    "postgresql": [
        "postgres://{}?supa=base-pooler.x&pgbouncer=true&connection_limit=1&pool_timeout=20",
        "postgresql://{}?schema=public&connect_timeout=15&statement_cache_size=0",
        "postgresql+asyncpg://{}?ssl=prefer&prepared_statement_cache_size=0",
        "db+postgresql+psycopg2://{}?client_encoding=utf8&target_session_attrs=read-only",
        "postgis://{}?conn_max_age=600&currentSchema=Public",
        "pgsql://{}?ssl=false&ApplicationName=shop&prepareThreshold=0&targetServerType=primary",
    ],
    "mysql": [
        "db+mysql://{}?charset=utf8mb4&ssl-mode=PREFERRED",
        "mysql2://{}?reconnect=true&encoding=utf8mb4&pool=5",
        "mysql://{}?useSSL=false&serverTimezone=UTC&allowPublicKeyRetrieval=true",
        "mariadb+pymysql://{}?connection_limit=5&socket_timeout=3&ssl_disabled=true",
    ],
    "sqlite": [
        "db+sqlite://{}?check_same_thread=false",
        "sqlite+aiosqlite://{}?connection_limit=1",
    ],
    "memcached": ["cache+memcached://{}/?", "pymemcache://{}?no_delay=true"],
    "mongodb": ["mongodb://{}?retryWrites=true&w=majority&appName=Cluster0&useNewUrlParser=true"],
}


@on(*COPIED)
def test_urls_from_other_tools_lead_to_the_same_limit(kind: str, database: Any) -> None:
    plain = database.empty_url()
    place, _, options = plain.partition("://")[2].removesuffix("&w=1").partition("?")
    urls = [plain, *(f"{url.format(place)}&{options}" for url in COPIED[kind])]
    left = [limiter_at(url, "9/hour", on_error="raise").decide().remaining for url in urls]
    assert left == list(range(8, 8 - len(urls), -1))
    assert is_refused(f"{urls[-1]}&sslmod={PASSWORD}", "option", ValueError)


def test_celery_parts_memcached_hosts_with_semicolons() -> None:
    names = [it.name for it in _adapt("cache+memcached://127.0.0.1:1;127.0.0.1:2/")[1]]
    assert names == ["127.0.0.1:1 (sluicegate)", "127.0.0.1:2 (sluicegate)"]


@on("postgresql")
def test_a_schema_is_honoured(database: Any) -> None:
    table = f"t{uuid.uuid4().hex}"
    database.sql('CREATE SCHEMA "Shop-1"')
    assert limiter_at(database.url(table)).consume(5)
    assert limiter_at(f"{database.url(table)}&schema=Shop-1").decide().remaining == 4
    assert limiter_at(f"{database.url(table)}&currentSchema=%22Shop-1%22,a").decide().remaining == 3
    assert database.count_values(f'"Shop-1".{table}') == 1
    assert is_refused(f"{database.url(table)}&schema=a'b", "the schema must be", ValueError)


@pytest.mark.parametrize("prefix", ["", "db+"])
def test_a_relative_sqlite_url_follows_the_folder(
    prefix: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        assert limiter_at(f"{prefix}sqlite:///limits.db").consume(5)


@pytest.mark.parametrize("deleted", ["limits.db", "limits.db*"])
def test_a_sqlite_file_that_is_deleted_is_made_again(
    deleted: str, tmp_path: Path, caplog: Any
) -> None:
    url = f"sqlite:///{tmp_path}/limits.db"
    one, other = limiter_at(url), limiter_at(f"{url} ")
    assert one.consume(2) and other.consume(2)
    for file in tmp_path.glob(deleted):
        file.unlink()
    left = [limiter.decide().remaining for limiter in (one, other, limiter_at(f"{url}  "), one)]
    assert left == [4, 3, 2, 1] and not caplog.messages
