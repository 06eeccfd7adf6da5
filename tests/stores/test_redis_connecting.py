"""Every way of reaching Redis and Valkey."""

import asyncio
import http.server
import subprocess
import sys
import threading
import traceback

import pytest
import redis
import redis.asyncio
import redis.sentinel
from support.servers import free_port, program, wait_for
from support.web import Flask, admitted, view

from sluicegate import Limiter, RedisTokenBucket, StoreError
from sluicegate.keys import everyone
from sluicegate.stores import RedisClient


def limits(store, name="x"):
    limiter = Limiter("3/minute", store=store, name=name, on_error="raise")

    async def on_a_loop():
        return [await limiter.aio.allow("b") for _ in range(4)]

    return (
        [limiter.allow("a") for _ in range(4)] == asyncio.run(on_a_loop()) == [*[True] * 3, False]
    )


def refuses(store, cause):
    with pytest.raises(StoreError, match=cause) as caught:
        Limiter("3/minute", store=store, name="x")
    return "sesame" not in "".join(traceback.format_exception(caught.value.with_traceback(None)))


def test_keys_have_the_prefix_the_version_and_an_expiry_but_not_the_client(fleet):
    server = fleet.start()
    Limiter("5/second; 9/hour", store=f"{server.url}/2?prefix=my%20app:", name="x").allow("token")
    RedisTokenBucket(server.url + "/2", "bucket", 10, 1 / 60).consume(2)
    server.admin.select(2)
    first, second = sorted(server.admin.keys())
    assert first.startswith("my app:v1:") and second.startswith("sluicegate:v1:")
    assert [round(server.admin.pttl(key), -4) for key in (first, second)] == [3_600_000, 120_000]


@pytest.mark.parametrize("command", ["hset", "pexpire", "del"])
def test_a_user_who_lacks_a_write_finds_out_at_the_start_and_leaves_no_key(fleet, command):
    server = fleet.start(f"user app on >sesame ~* +@all -{command}")
    assert refuses(server.url.replace("//", "//app:sesame@"), "can't run this|no permissions")
    wait_for(lambda: not server.admin.keys())


def test_passwords_and_acl_users(fleet, caplog):
    commands = "+eval +evalsha +time +hget +hset +pttl +pexpire +del"
    users = [f"user app on >open/sesame@ ~sluicegate:* {commands}", "user weak on >sesame ~* +ping"]
    server = fleet.start("requirepass sesame", *users)
    host = server.url.removeprefix("redis://")
    assert limits(f"redis://:sesame@{host}")
    assert limits(f"redis://app:open%2Fsesame%40@{host}", "escaped")
    assert limits(f"redis://app:open/sesame@@{host}", "unescaped")
    assert refuses(server.url, "needs a password")
    assert refuses(f"redis://:not-sesame@{host}", "wrong user name or password")
    assert refuses(f"redis://weak:sesame@{host}", "NOPERM")
    assert refuses(f"redis://:sesame@{host}/99", "out of range")
    assert refuses(
        redis.Redis("127.0.0.1", server.port, password="not-sesame"), "invalid username-password"
    )
    assert (
        "sesame"
        not in repr(Limiter("1/s", store=f"redis://:sesame@{host}", name="x")) + caplog.text
    )


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://", "needs a host"),
        ("redis://:sesame", "port"),
        ("redis://:sesame@127.0.0.1:99999", "port"),
        ("redis://:sesame@127.0.0.1/zero", "database"),
        ("redis://127.0.0.1?sesame=1", "not supported"),
        ("redis://127.0.0.1?prefix={a}", "braces"),
        ("redis://127.0.0.1?timeout=soon", "timeout"),
        ("redis://127.0.0.1:1,127.0.0.1:2", "redis\\+cluster"),
        ("redis+sentinel://127.0.0.1", "master's name"),
        ("redis+unix://relative.sock", "absolute path"),
    ],
)
def test_a_bad_url_names_its_fault_and_no_password(url, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        Limiter("1/s", store=url, name="x")
    assert "sesame" not in str(caught.value)


def test_a_server_of_another_kind_is_an_error(lasting):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as web_server:
        thread = threading.Thread(target=web_server.handle_request)
        thread.start()
        assert refuses(f"redis://127.0.0.1:{web_server.server_port}?timeout=10", "not Redis")
        thread.join()
    assert refuses(f"redis+cluster://127.0.0.1:{lasting('redis').port}", "cluster support disabled")
    with pytest.raises(StoreError, match="use redis\\+cluster://"):
        Limiter("1/s", store=lasting("cluster")[0].url, name="x").consume_many(range(50))


def test_unix_sockets(fleet, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "redis.sock"
    fleet.start(f"unixsocket {path}", "requirepass sesame")
    assert limits(f"redis+unix://:sesame@{path}?db=1")
    assert limits(redis.Redis(unix_socket_path=str(path), password="sesame"))


def test_tls(fleet, tmp_path, monkeypatch):
    def make_certificate(name, *options):
        command = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run(
            [program("openssl"), *command.split(), *files, *options], cwd=tmp_path, check=True
        )

    make_certificate("ca", "-addext", "keyUsage=keyCertSign")
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    make_certificate("own", *signed.split(), "-addext", "subjectAltName=DNS:localhost")
    ca, cert, key = (tmp_path / name for name in ["ca.pem", "own.pem", "own.key"])
    port = free_port()
    server = fleet.start(
        f"tls-port {port}", f"tls-cert-file {cert}", f"tls-key-file {key}", f"tls-ca-cert-file {ca}"
    )
    identity = f"ssl_certfile={cert}&ssl_keyfile={key}"
    assert limits(f"rediss://localhost:{port}?ssl_ca_certs={ca}&{identity}")
    assert refuses(f"rediss://localhost:{port}?{identity}", "certificate")
    assert refuses(f"rediss://127.0.0.1:{port}?ssl_ca_certs={ca}&{identity}", "certificate")
    assert refuses(f"rediss://localhost:{port}?ssl_ca_certs={tmp_path}/missing", "missing")
    server.admin.config_set("tls-auth-clients", "no")
    assert limits(redis.Redis("localhost", port, ssl=True, ssl_ca_certs=str(ca)), "client")
    assert limits(f"rediss://127.0.0.1:{port}?ssl_cert_reqs=none", "unverified")

    make_certificate("self", "-addext", "subjectAltName=DNS:localhost")
    own = tmp_path / "self.pem"
    server.admin.config_set("tls-cert-file", str(own), "tls-key-file", str(tmp_path / "self.key"))
    assert limits(f"rediss://localhost:{port}?ssl_ca_certs={own}", "self-signed")
    assert refuses(f"rediss://127.0.0.1:{port}?ssl_ca_certs={own}", "certificate")
    assert refuses(f"rediss://localhost:{port}?ssl_ca_certs={ca}", "certificate")
    server.admin.config_set("tls-cert-file", str(cert), "tls-key-file", str(key))
    monkeypatch.setenv("SSL_CERT_FILE", str(ca))
    assert limits(f"rediss://localhost:{port}", "system roots")


def test_sentinel_and_its_failover(fleet, caplog):
    master = fleet.start()
    replica = fleet.replica_of(master)
    watch = [
        f"sentinel monitor main 127.0.0.1 {master.port} 1",
        "sentinel down-after-milliseconds main 300",
    ]
    sentinel = fleet.start(*watch, sentinel=True)
    wait_for(
        lambda: [
            found
            for found in sentinel.admin.sentinel_slaves("main")
            if found["master-link-status"] == "ok"
        ]
    )
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"
    assert refuses(f"redis+sentinel://{hosts}/other", 'no master named "other"')
    watcher = redis.sentinel.Sentinel([("127.0.0.1", sentinel.port)], socket_timeout=1)
    stores = [f"redis+sentinel://{hosts}/main/0", watcher.master_for("main")]
    limiters = [Limiter("10/hour", store=store, name="x") for store in stores]
    assert [limiter.decide(3).remaining for limiter in limiters] == [7, 4]
    wait_for(lambda: replica.admin.dbsize() == 1)
    assert not caplog.messages

    master.kill()
    assert all(limiter.allow("meanwhile") for limiter in limiters)
    wait_for(lambda: [limiter.peek().remaining for limiter in limiters] == [4, 4])
    assert asyncio.run(limiters[0].aio.peek()).remaining == 4
    assert replica.admin.info("replication")["role"] == "master"
    watcher.sentinels[0].close()


def test_a_cluster_spreads_clients_and_refunds_across_slots(fleet):
    nodes = fleet.cluster()
    url = f"redis+cluster://127.0.0.1:{free_port()},127.0.0.1:{nodes[1].port}"
    assert all(Limiter("1/minute", store=url, name="x", on_error="raise").consume_many(range(300)))
    assert all(60 < node.admin.dbsize() < 140 for node in nodes)
    with redis.RedisCluster("127.0.0.1", nodes[0].port) as client:
        assert not any(Limiter("1/minute", store=client, name="x").consume_many(range(300)))

    app = Flask().app()
    gate = Flask.Gate(app, store=url, on_error="raise")
    gate.limit("20/minute", key=everyone)(app)
    app.get("/")(gate.limit("2/minute")(view()))
    assert [admitted(app, address=f"203.0.113.{n}") for n in range(11)] == [2] * 10 + [0]


def test_resharding_under_load_loses_no_count_and_doubles_none(fleet, caplog):
    source, target, other = nodes = fleet.cluster()
    limiter = Limiter(
        "1M/hour", store=f"redis+cluster://127.0.0.1:{other.port}?timeout=10", name="x"
    )
    keys, rounds, done = range(60), [], threading.Event()

    def load():
        while not done.is_set():
            rounds.append(all(limiter.consume_many(keys)))

    def cluster(node, *words):
        return node.admin.execute_command("CLUSTER", *words)

    thread = threading.Thread(target=load)
    thread.start()
    try:
        wait_for(lambda: rounds)
        for key in [*source.admin.scan_iter()]:
            slot = cluster(source, "KEYSLOT", key)
            cluster(target, "SETSLOT", slot, "IMPORTING", cluster(source, "MYID"))
            cluster(source, "SETSLOT", slot, "MIGRATING", cluster(target, "MYID"))
            source.admin.migrate("127.0.0.1", target.port, [key], 0, 5000)
            wait_for(lambda before=len(rounds): len(rounds) > before + 1)  # noqa: B008
            for node in [target, source, other]:
                cluster(node, "SETSLOT", slot, "NODE", cluster(target, "MYID"))
    finally:
        done.set()
        thread.join()
    assert [node.admin.dbsize() > 0 for node in nodes] == [False, True, True]
    assert {limiter.peek(1, key).remaining for key in keys} == {10**6 - len(rounds)}
    assert all(rounds) and not caplog.messages


@pytest.mark.parametrize(
    "options", [{}, {"decode_responses": True}, {"protocol": 3}, {"protocol": 2}]
)
def test_a_client_and_a_url_share_a_bucket(lasting, options):
    server = lasting("redis")
    server.admin.flushall()
    with redis.Redis("127.0.0.1", server.port, **options) as client:
        buckets = [RedisTokenBucket(store, "api", 5, 0.001) for store in [client, server.url]]
        assert [buckets[n % 2].consume() for n in range(6)] == [True] * 5 + [False]
        assert not asyncio.run(buckets[0].aio.consume())
        assert RedisTokenBucket(RedisClient(client, prefix="other"), "api", 5, 1).consume()


def test_a_clients_own_authentication_is_used(fleet):
    class Vault(redis.CredentialProvider):
        def get_credentials(self):
            return ("sesame",)

    server = fleet.start("requirepass sesame")
    assert limits(redis.Redis("127.0.0.1", server.port, credential_provider=Vault()))


@pytest.mark.parametrize("store", [5, redis.asyncio.Redis()], ids=["number", "async client"])
def test_what_is_not_a_store(store):
    with pytest.raises(TypeError, match="store must be a URL or a"):
        Limiter("1/s", store=store, name="x")


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import gevent, redis, sluicegate, sys
from sluicegate.stores import RedisClient
client = redis.Redis("127.0.0.1", int(sys.argv[1]))
limiter = sluicegate.Limiter("100/hour", store=RedisClient(client, timeout=10), name="x")
client.client_pause(300)
calls = [gevent.spawn(lambda: sum(limiter.allow() for _ in range(10))) for _ in range(20)]
ticks = 0
while not all(call.ready() for call in calls):
    gevent.sleep(0.01)
    ticks += 1
print(sum(call.get() for call in calls), ticks > 5)
client.shutdown()
print(limiter.allow("while it is down"))
gevent.sleep(0.3)
"""


def test_a_client_lets_other_greenlets_run(fleet):
    command = [sys.executable, "-c", UNDER_GEVENT, str(fleet.start().port)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "100 True\nTrue\n" and len(done.stderr.splitlines()) == 1
