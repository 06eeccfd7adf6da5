import asyncio
import contextlib
import itertools
import signal
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import redis
from support.network import DelayingProxy
from support.servers import free_port, wait_for
from support.web import FastAPI, view
from support.workers import APPS, GUNICORN, statuses, workers

from sluicegate import Limiter, StoreError


@pytest.fixture(params=["url", "client"])
def connect(request):
    def store(port):
        return (
            f"redis://127.0.0.1:{port}"
            if request.param == "url"
            else redis.Redis("127.0.0.1", port)
        )

    return lambda port, **options: Limiter("5/hour", store=store(port), name="x", **options)


def passed(limiter, key="meanwhile"):
    return sum(limiter.allow(key) for _ in range(50))


def wait_for_recovery(limiter, caplog):
    wait_for(lambda: limiter.peek() is not None and len(caplog.messages) > 1)
    assert ["has failed" in caplog.messages[0], *caplog.messages[1:]] == [
        True,
        "the store has recovered",
    ]


def test_a_frozen_server(fleet, connect, caplog):
    server = fleet.start()
    limiter = connect(server.port)
    limiter.consume(2)
    server.process.send_signal(signal.SIGSTOP)
    assert all(limiter.allow("meanwhile") for _ in range(4)) and passed(limiter, None) == 3
    server.process.send_signal(signal.SIGCONT)
    wait_for_recovery(limiter, caplog)
    assert limiter.peek().remaining == 0
    # The first call reached the server late, and the backfill has only the other three.
    assert limiter.peek(1, "meanwhile").remaining == 1


def test_a_kill_and_a_restart(fleet, connect, caplog):
    server = fleet.start()
    limiter = connect(server.port)
    limiter.consume(2)
    server.kill()
    assert passed(limiter) == 5
    server = fleet.start(port=server.port)
    wait_for_recovery(limiter, caplog)
    assert passed(limiter) == 0 and passed(limiter, "later") == 5


def test_the_app_starts_while_its_store_is_down(fleet, connect, caplog):
    port = free_port()
    limiter = connect(port)
    assert passed(limiter) == 5
    fleet.start(port=port)
    wait_for_recovery(limiter, caplog)


def test_a_full_server(fleet, connect, caplog):
    server = fleet.start()
    limiter = connect(server.port)
    server.admin.config_set("maxmemory", 1)
    assert passed(limiter) == 5 and "OOM" in caplog.text

    def refusals_by_the_server():
        limiter.allow("meanwhile")
        return server.admin.info("errorstats")["errorstat_OOM"]["count"]

    # It stays one outage for as long as the server is full.
    wait_for(lambda: refusals_by_the_server() > 3)
    assert len(caplog.messages) == 1
    server.admin.config_set("maxmemory", 0)
    wait_for_recovery(limiter, caplog)
    assert limiter.peek(1, "meanwhile").remaining == 0 and server.admin.dbsize() == 1


def test_a_script_flush_and_a_closed_connection_are_no_outage(fleet, connect):
    server = fleet.start()
    limiter = connect(server.port, on_error="raise")
    limiter.allow()
    server.admin.script_flush()
    assert limiter.consume_many([None, None]) == [True, True]
    assert server.admin.client_kill_filter(_type="normal", skipme=True) == 1
    assert limiter.decide().remaining == 1


@pytest.mark.parametrize("fault", ["swallow", "hang up"])
def test_a_call_whose_reply_is_lost_is_not_sent_again(proxy, connect, fault, caplog):
    limiter = connect(proxy.port)
    proxy.on_reply = fault
    assert limiter.allow()
    proxy.on_reply = "pass"
    wait_for_recovery(limiter, caplog)
    assert limiter.peek().remaining == 4


def test_the_other_choices_for_on_error(connect):
    port = free_port()
    assert passed(connect(port, on_error="allow")) == 50
    assert passed(connect(port, on_error="deny")) == 0
    with pytest.raises(StoreError, match=f"127.0.0.1:{port} has failed"):
        asyncio.run(connect(port, on_error="raise").aio.allow())


def test_a_password_that_changes_is_an_error_and_no_outage(fleet):
    server = fleet.start()
    limiter = Limiter("5/hour", store=server.url, name="x")
    server.admin.config_set("requirepass", "new")
    server.admin.client_kill_filter(_type="normal", skipme=True)
    with pytest.raises(StoreError, match="needs a password"):
        limiter.allow()


def test_one_dead_shard_leaves_the_others_in_use(fleet):
    nodes = fleet.cluster()
    limiter = Limiter("1/hour", store=f"redis+cluster://127.0.0.1:{nodes[0].port}", name="x")
    limiter.consume_many(range(300))
    lost = nodes[0].admin.dbsize()
    nodes[0].kill()
    decisions = [limiter.decide(1, key) for key in range(300)]
    assert not any(decisions) and sum(decision.degraded for decision in decisions) == lost


def test_workers_share_one_budget_while_the_store_is_down(serve):
    environment = {"SLUICEGATE_STORE": f"redis://127.0.0.1:{free_port()}"}
    port = serve(GUNICORN, cwd=APPS, env=environment).port
    workers(port, 4)
    assert statuses(port, 300) == {200: 100, 429: 200}


def test_a_frozen_server_does_not_block_the_loop(fleet):
    server, app = fleet.start(), FastAPI.app()
    gate = FastAPI.Gate(app, store=f"{server.url}?timeout=30")
    app.get("/limited")(gate.limit("5/hour")(view()))
    app.get("/free")(view())

    async def requests():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://test"
        ) as client:
            server.process.send_signal(signal.SIGSTOP)
            limited = [asyncio.create_task(client.get("/limited")) for _ in range(8)]
            for _ in range(20):
                assert (await client.get("/free")).status_code == 200
            assert not any(task.done() for task in limited)
            server.process.send_signal(signal.SIGCONT)
            return sorted(response.status_code for response in await asyncio.gather(*limited))

    assert asyncio.run(requests()) == [200] * 5 + [429] * 3


@contextlib.contextmanager
def answering(line):
    """Gives the port of a server that has one answer to everything, and when it was called."""
    times = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            times.append(time.monotonic())
            with contextlib.suppress(OSError):
                while request := self.request.recv(1 << 16):
                    self.request.sendall(f"{line}\r\n".encode() * (request.count(b"\n*") + 1))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.server_address[1], times
        server.shutdown()


@pytest.mark.parametrize(
    "error",
    [
        "ERR Connection refused",
        "ERR max requests limit exceeded. Limit: 10000, Usage: 10000",
        "ERR max concurrent connections exceeded",
        "no upstream host",
        "ERR cannot reach authentication-db: invalid password or certificate",
    ],
)
def test_an_error_of_a_proxy_or_a_host_is_an_outage(connect, error, caplog):
    with answering(f"-{error}") as (port, _):
        assert passed(connect(port)) == 5
        assert passed(Limiter("5/hour", store=f"redis://:a@127.0.0.1:{port}/1", name="x")) == 5
    assert error.split()[-1] in caplog.messages[0]


def test_probes_back_off():
    with answering("-LOADING") as (port, times):
        _limiter = Limiter("5/hour", store=f"redis://127.0.0.1:{port}", name="x")
        wait_for(lambda: len(times) >= 7)
    pauses = [later - earlier for earlier, later in itertools.pairwise(times[1:])]
    assert all(pause >= 0.025 * 2**nth for nth, pause in enumerate(pauses))


def test_a_reply_that_makes_no_sense_is_an_outage_once_the_server_has_worked(lasting, caplog):
    server = lasting("redis")
    with answering("HTTP/1.1 503 Unavailable") as (port, _), DelayingProxy(server.port) as proxy:
        limiter = Limiter("5/hour", store=f"redis://127.0.0.1:{proxy.port}", name="garbled")
        proxy.target = port
        server.admin.client_kill_filter(_type="normal", skipme=True)
        wait_for(lambda: limiter.peek().degraded and proxy.accepted > 2)
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("kind", ["url", "client"])
def test_a_handshake_slower_than_the_timeout_is_finished_and_kept(kind, fleet, caplog):
    server = fleet.start("requirepass sesame")
    with DelayingProxy(server.port, greeting=1.5) as proxy, ThreadPoolExecutor(6) as pool:
        url = f"redis://:sesame@127.0.0.1:{proxy.port}"
        limiter = Limiter("1M/hour", store=url if kind == "url" else redis.from_url(url), name="x")
        assert limiter.decide().degraded
        wait_for(lambda: not limiter.peek().degraded)
        assert all(pool.map(limiter.allow, [None] * 600))
        assert limiter.peek().remaining == 10**6 - 601
        assert proxy.open == proxy.accepted
    assert sum("has failed" in message for message in caplog.messages) == 1
