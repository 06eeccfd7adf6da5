"""Only a mistake is an error. Whatever else goes wrong is an outage."""

from __future__ import annotations

import contextlib
import socket
import sqlite3
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pytest
from support.database_servers import PASSWORD, PgBouncer, on
from support.databases import is_an_outage, is_refused, limiter_at, wait_until_served, works
from support.servers import free_port

from sluicegate.stores import _postgresql_login

Start = Callable[..., Any]
LIKE_A_MISTAKE = "FATAL:  28P01: password authentication failed"


def test_no_name_makes_a_dead_postgresql_a_mistake(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
    assert is_an_outage(f"postgresql://password@authentication-db:{free_port()}/certificate")
    assert is_an_outage(f"postgresql:///db?host=/{quote(LIKE_A_MISTAKE)}")
    assert is_an_outage(f"postgresql:///db?host={tmp_path}/authentication")


@on("postgresql")
@pytest.mark.parametrize("has_codes", [True, False])
def test_no_name_makes_a_full_postgresql_a_mistake(
    database: Any, has_codes: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    if not has_codes:
        monkeypatch.setattr(_postgresql_login, "_find_set_verbosity", lambda: None)
    user = f"{has_codes}\n{LIKE_A_MISTAKE}"
    database.sql(f"""CREATE USER "{user}" PASSWORD '{PASSWORD}' CONNECTION LIMIT 0""")
    url = database.empty_url().replace("app:", f"{quote(user, safe='')}:")
    assert is_an_outage(url)
    assert is_refused(
        url.replace(PASSWORD, "wrong"), "28P01" if has_codes else "failed: FATAL: password"
    )


@on("postgresql")
def test_mistakes_that_libpq_finds_by_itself(database: Any) -> None:
    url = database.empty_url()
    assert is_refused(url.replace(f":{PASSWORD}", ""), "no password")
    assert is_refused(f"{url}&gssencmode=sometimes", "invalid gssencmode")
    assert is_refused(f"{url}&channel_binding=require", "channel binding")
    assert is_refused(f"{url}&port=1,2", "differ in length")
    assert is_refused(f"{url}&schema=missing", "does not exist")


@on("postgresql")
def test_through_pgbouncer(database: Any, start_beside: Start) -> None:
    pooler = start_beside(PgBouncer(database, "max_client_conn = 3"))
    url = pooler.empty_url()
    assert is_refused(url.replace(PASSWORD, "wrong"), "authentication failed")
    assert is_refused(url.replace("app:", "nobody:"), "authentication failed")
    assert is_refused(url.replace("/postgres?", "/unlisted?"), "no such database")
    assert is_refused(url.replace("/postgres?", "/missing?"), "does not exist")
    with pooler.admin(), pooler.admin(), pooler.admin():
        limiter = limiter_at(url)
        assert limiter.decide().degraded
    wait_until_served(limiter)


def test_memcached_at_its_limit_of_connections(start_database: Start) -> None:
    server = start_database("memcached", flags="-t 1 -c 20")
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            last = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert last.recv(100).startswith(b"ERROR Too many")
        limiter = limiter_at(server.url())
        assert limiter.decide().degraded
    wait_until_served(limiter)


def test_memcached_that_wants_a_login(start_database: Start) -> None:
    server = start_database("memcached")
    server.kill()
    (server.folder / "users").write_text("app:secret\n")
    server.flags, server.is_ready = "-Y users", lambda: True
    assert is_refused(server.start().url(), "unauthenticated")


@on("mysql")
def test_mysql_at_its_limit_of_connections(database: Any) -> None:
    database.sql(f"CREATE USER few IDENTIFIED BY '{PASSWORD}' WITH MAX_USER_CONNECTIONS 1")
    database.sql("GRANT ALL ON shop.* TO few")
    url = database.empty_url().replace("app:", "few:")
    assert works(url) and is_an_outage(f"{url} ")


def test_mongodb_whose_hosts_cannot_be_looked_up(monkeypatch: pytest.MonkeyPatch) -> None:
    import dns.resolver

    def resolve(*_: object, **__: object) -> None:
        raise dns.resolver.NXDOMAIN

    monkeypatch.setattr(dns.resolver, "resolve", resolve)
    assert is_an_outage(f"mongodb+srv://{uuid.uuid4().hex}.cluster.invalid/shop")


def test_sqlite_with_a_table_of_other_columns(tmp_path: Path) -> None:
    with contextlib.closing(sqlite3.connect(tmp_path / "app.db")) as file:
        file.execute("CREATE TABLE locked (id, expires)")
    assert is_refused(f"sqlite:///{tmp_path}/app.db?table=locked", "no such column")


@on("postgresql", "mysql")
def test_tls_that_the_server_lacks(database: Any) -> None:
    for option in [
        "ssl=true",
        "ssl=require",
        "ssl-mode=REQUIRED",
        "sslaccept=accept_invalid_certs",
    ]:
        assert is_refused(f"{database.empty_url()}&{option}", "not support SSL|does not have")


@on("postgresql", "mysql", "memcached")
def test_certificates(kind: str, lasting_database: Start, monkeypatch: pytest.MonkeyPatch) -> None:
    server = lasting_database(kind, tls=True)
    by_address = server.empty_url()
    by_name, folder = by_address.replace("127.0.0.1", "localhost"), server.folder
    assert works(f"{by_address}&ssl=require")
    assert works(f"{by_address}&ssl-mode=VERIFY_CA&ssl-ca={folder}/ca.pem")
    assert works(f"{by_name}&sslaccept=strict&sslcert={folder}/ca.pem")
    assert is_refused(f"{by_address}&sslaccept=strict&sslcert={folder}/ca.pem", "match")
    assert works(f"{by_name}&sslaccept=accept_invalid_certs&sslcert={folder}/other.pem")
    assert is_refused(f"{by_name}&ssl_ca={folder}/other.pem", "verify failed")
    assert is_refused(f"{by_name}&sslmode=verify-ca&ssl_ca={folder}/none", "certificate")
    strict = ["sslaccept=strict", 'ssl={"rejectUnauthorized":true}', "sslmode=verify-full&ssl=1"]
    for option in [*strict, "sslmode=verify-full&sslrootcert=system"]:
        monkeypatch.setenv("SSL_CERT_FILE", f"{folder}/other.pem")
        assert is_refused(f"{by_name}&{option}", "verify failed")
        monkeypatch.setenv("SSL_CERT_FILE", f"{folder}/ca.pem")
        assert is_refused(f"{by_address}&{option}", "match")
        assert works(f"{by_name}&{option}")


def test_certificates_on_mongodb(lasting_database: Start) -> None:
    server = lasting_database("mongodb", tls=True)
    by_address = f"{server.empty_url()}&ssl=require"
    by_name, folder = by_address.replace("127.0.0.1", "localhost"), server.folder
    assert works(f"{by_name}&ssl_ca_certs={folder}/ca.pem")
    assert works(f"{by_address}&ssl_cert_reqs=CERT_NONE")
    assert is_refused(f"{by_name}&tlsCAFile={folder}/other.pem", "verify failed")
    assert is_refused(f"{by_address}&tlsCAFile={folder}/ca.pem", "match")
