import asyncio
import signal

import httpx
import pytest
import redis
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
    assert passed(limiter) == 5
    server.process.send_signal(signal.SIGCONT)
    wait_for_recovery(limiter, caplog)
    assert limiter.peek().remaining == 3
    # Only the first call waited for the server, and it was sent only once.
    assert limiter.peek(1, "meanwhile").remaining == 4


def test_a_kill_and_a_restart(fleet, connect, caplog):
    server = fleet.start()
    limiter = connect(server.port)
    limiter.consume(2)
    server.kill()
    assert passed(limiter) == 5
    server = fleet.start(port=server.port)
    wait_for_recovery(limiter, caplog)
    assert passed(limiter) == 5 and server.admin.dbsize() == 1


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
    assert server.admin.dbsize() == 0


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
    assert [sum(limiter.consume_many(range(300))) for _ in range(2)] == [lost, 0]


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
