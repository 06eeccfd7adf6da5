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
from support.network import DelayingProxy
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
        ("redis://127.0.0.1?ssl_cert_reqs=required", "need rediss://"),
        ("rediss://127.0.0.1?ssl_cert_reqs=sesame", "required or none"),
        ("rediss://127.0.0.1?ssl=false", "turned off"),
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
    assert refuses(lasting("cluster")[0].url, "use redis\\+cluster://")


def test_unix_sockets(fleet, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "redis.sock"
    fleet.start(f"unixsocket {path}", "requirepass sesame")
    assert limits(f"redis+unix://:sesame@{path}?db=1")
    assert limits(f"redis+socket://:sesame@{path}?virtual_host=2")
    assert limits(redis.Redis(unix_socket_path=str(path), password="sesame"))


@pytest.fixture
def make_certificate(tmp_path):
    def make(name, *options, command="req -x509"):
        command += f" -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run(
            [program("openssl"), *command.split(), *files, *options], cwd=tmp_path, check=True
        )
        return tmp_path / f"{name}.pem", tmp_path / f"{name}.key"

    return make


def start_with_tls(fleet, cert, key, *settings):
    files = [f"tls-cert-file {cert}", f"tls-key-file {key}", f"tls-ca-cert-file {cert}"]
    return fleet.start(f"tls-port {(port := free_port())}", *files, *settings), port


def test_tls(fleet, tmp_path, monkeypatch, make_certificate):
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


def test_certificates_of_version_1_with_checks_off(fleet, make_certificate, tmp_path):
    request, key = make_certificate("old", command="req")
    sign = f"x509 -req -in {request} -signkey {key} -out {(cert := tmp_path / 'v1.pem')}"
    # Debian's OpenSSL still makes version 1 when no extension is asked for.
    subprocess.run(["/usr/bin/openssl", *sign.split()], check=True)
    _, port = start_with_tls(fleet, cert, key)
    url = f"rediss://localhost:{port}?ssl_certfile={cert}&ssl_keyfile={key}"
    assert refuses(f"{url}&ssl_ca_certs={make_certificate('other')[0]}", "UnsupportedCertVersion")
    assert limits(f"{url}&ssl_cert_reqs=CERT_NONE")
    assert refuses(f"rediss://localhost:{port}?ssl_cert_reqs=none", "CertificateRequired")


def test_a_trusted_certificate_is_excused_only_for_being_an_authority(fleet, make_certificate):
    name = "-addext", "subjectAltName=DNS:localhost"
    flawed = "-addext", "basicConstraints=CA:FALSE", "-addext", "1.2.3.4=critical,ASN1:NULL"
    cert, key = make_certificate("flawed", *name, *flawed)
    _, port = start_with_tls(fleet, cert, key, "tls-auth-clients no")
    assert refuses(f"rediss://localhost:{port}?ssl_ca_certs={cert}", "CriticalExtension")
    cert, key = make_certificate("sound", *name)
    twin, _ = make_certificate("twin", *name)
    _, port = start_with_tls(fleet, cert, key, "tls-auth-clients no")
    assert refuses(f"rediss://localhost:{port}?ssl_ca_certs={twin}", "certificate")
    assert limits(f"rediss://127.0.0.1:{port}?ssl_ca_certs={cert}&ssl_check_hostname=False")
    assert limits(f"redis://localhost:{port}?ssl=true&ssl_ca_certs={cert}", "switched on")


def test_a_cluster_that_names_its_nodes_by_address_under_tls(fleet, make_certificate):
    cert, key = make_certificate("own", "-addext", "subjectAltName=DNS:localhost")
    settings = ["cluster-enabled yes", f"cluster-port {free_port()}", "tls-cluster yes"]
    settings += ["cluster-announce-ip 127.0.0.1", "tls-auth-clients no"]
    server, port = start_with_tls(fleet, cert, key, *settings)
    server.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    wait_for(lambda: "state:ok" in server.admin.execute_command("CLUSTER", "INFO"))
    assert limits(f"rediss+cluster://localhost:{port}?ssl_ca_certs={cert}")
    assert refuses(f"rediss+cluster://127.0.0.1:{port}?ssl_ca_certs={cert}", "certificate")


def test_a_cluster_clients_address_remap_is_followed(fleet):
    [node] = fleet.cluster(1)
    with (
        DelayingProxy(node.port) as proxy,
        redis.RedisCluster(
            "127.0.0.1", node.port, address_remap=lambda _: ("127.0.0.1", proxy.port)
        ) as client,
    ):
        limiter = Limiter("9/hour", store=client, name="x", on_error="raise")
        before = proxy.trips
        assert limiter.allow() and proxy.trips == before + 1


@pytest.mark.parametrize(
    "options",
    [
        "health_check_interval=30&socket_keepalive=True&retry_on_timeout=true&protocol=3",
        "socket_connect_timeout=5&socket_timeout=5&decode_responses=True&client_name=shop",
        "visibility_timeout=3600&ssl_cert_reqs=none",
        "family=0&SSL=false",
    ],
)
def test_the_options_of_other_clients_are_passed_over(redis_url, options):
    assert limits(f"{redis_url}&{options}")


def two_limits_hold(store):
    app = Flask().app()
    gate = Flask.Gate(app, store=store, on_error="raise")
    gate.limit("20/minute", key=everyone)(app)
    app.get("/")(gate.limit("2/minute")(view()))
    return [admitted(app, address=f"203.0.113.{n}") for n in range(20)] == [2] * 10 + [0] * 10


def test_a_cluster_with_one_address(fleet):
    assert two_limits_hold(fleet.cluster(1)[0].url)


@pytest.mark.parametrize("tag", ["", 'hash_tag: "{}"'], ids=["no hash tag", "a hash tag"])
def test_shards_behind_twemproxy(fleet, serve, tmp_path, tag):
    shards, port = [fleet.start() for _ in range(3)], free_port()
    lines = ["pool:", f"listen: 127.0.0.1:{port}", "redis: true", tag, "servers:"]
    lines += [f"- 127.0.0.1:{shard.port}:1" for shard in shards]
    (tmp_path / "pool.yml").write_text("\n  ".join(lines))
    serve(f"nutcracker -c {tmp_path}/pool.yml -a 127.0.0.1 -s {free_port()}", port=port)
    url = f"redis://127.0.0.1:{port}"
    assert two_limits_hold(url)
    limiter = Limiter("1/minute", store=url, name="x", on_error="raise")
    for shard in shards:
        shard.admin.script_flush()
    assert all(limiter.consume_many(range(90))) and not any(map(limiter.peek, [1] * 90, range(90)))


def start_watched(fleet, *settings):
    """A master, its replica and their sentinel."""
    master = fleet.start()
    replica = fleet.replica_of(master)
    watch = f"sentinel monitor main 127.0.0.1 {master.port} 1"
    sentinel = fleet.start(watch, *settings, sentinel=True)
    wait_for(
        lambda: [
            found
            for found in sentinel.admin.sentinel_slaves("main")
            if found["master-link-status"] == "ok"
        ]
    )
    return master, replica, sentinel


def test_a_planned_failover_is_followed_while_the_old_master_still_takes_writes(fleet, caplog):
    master, replica, sentinel = start_watched(fleet)
    watcher = redis.sentinel.Sentinel([("127.0.0.1", sentinel.port)], socket_timeout=1)
    stores = [f"redis+sentinel://127.0.0.1:{sentinel.port}/main", watcher.master_for("main")]
    limiters = [Limiter("10/hour", store=store, name="x") for store in stores]
    assert all(limiter.allow("before") for limiter in limiters)
    sentinel.admin.sentinel_failover("main")
    wait_for(lambda: sentinel.admin.sentinel_master("main")["port"] == replica.port)
    assert all(limiter.allow("after") for limiter in limiters)
    assert master.admin.info("replication")["role"] == "master"
    assert Limiter("10/hour", store=replica.url, name="x").peek(1, "after").remaining == 8
    sentinel.kill()
    assert [limiter.decide(1, "after").remaining for limiter in limiters] == [7, 6]
    assert not caplog.messages
    watcher.sentinels[0].close()


def test_sentinel_and_its_failover(fleet, caplog):
    master, replica, sentinel = start_watched(fleet, "sentinel down-after-milliseconds main 300")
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

    assert two_limits_hold(url)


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
