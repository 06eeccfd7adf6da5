"""The drop-in modules on real Redis, beside the originals on the same server."""

import asyncio
import random
import signal
import uuid

import flask
import httpx
import pytest
import redis
from fastapi import FastAPI, Request, Response
from support.servers import free_port, wait_for
from support.web import admitted, send

from sluicegate import StoreError
from sluicegate.compat import flask_limiter, limits, slowapi
from sluicegate.compat.limits.errors import ConfigurationError, StorageError
from sluicegate.compat.limits.storage import storage_from_string
from sluicegate.compat.limits.strategies import STRATEGIES, FixedWindowRateLimiter

ITEM = limits.parse("3/hour")


def hits(storage):
    return sum(FixedWindowRateLimiter(storage).hit(ITEM, "a") for _ in range(5))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_seeded_traffic_gets_the_same_answers_as_from_the_original(strategy, both, lasting):
    def answers(package):
        storage = package.storage.storage_from_string(
            lasting("redis").url, key_prefix=uuid.uuid4().hex
        )
        limiter, chance, seen = (
            package.strategies.STRATEGIES[strategy](storage),
            random.Random(1),
            [],
        )
        for _ in range(300):
            item, key = package.parse(chance.choice(["7/year", "30/year"])), chance.choice("abcd")
            cost = chance.choice([1, 1, 2, 5])
            if chance.random() < 0.03:
                limiter.clear(item, key)
            seen += [limiter.test(item, key, cost=cost), limiter.hit(item, key, cost=cost)]
            seen.append(limiter.get_window_stats(item, key).remaining)
        return seen

    theirs, ours = map(answers, both("limits"))
    assert theirs == ours


def test_the_web_packages_answer_as_the_originals_do(both, lasting):
    def options():
        return {
            "storage_uri": lasting("redis").url,
            "headers_enabled": True,
            "key_prefix": uuid.uuid4().hex,
        }

    def flask_app(package):
        app = flask.Flask(__name__)
        app.get("/")(
            package.Limiter(lambda: "a", app=app, **options()).limit("3/hour")(lambda: "ok")
        )
        return app

    def fastapi_app(package):
        app = FastAPI()
        app.state.limiter = package.Limiter(lambda: "a", **options())
        app.add_exception_handler(429, package._rate_limit_exceeded_handler)

        @app.get("/")
        @app.state.limiter.limit("3/hour")
        async def view(request: Request, response: Response): ...

        return app

    for name, make in [("flask_limiter", flask_app), ("slowapi", fastapi_app)]:
        responses = [[send(app) for _ in range(5)] for app in map(make, both(name))]
        theirs, ours = (
            [(r.status_code, r.text, r.headers["x-ratelimit-remaining"]) for r in all]
            for all in responses
        )
        assert theirs == ours and ours[-1][0] == 429


def test_a_hit_is_one_round_trip_and_a_reset_reaches_other_storages(proxy):
    one, other = (storage_from_string(proxy.url) for _ in range(2))
    limiter, item = FixedWindowRateLimiter(one), limits.parse("50/hour")
    proxy.trips = 0
    assert sum(limiter.hit(item) for _ in range(50)) == 50 and proxy.trips <= 52
    other.reset()
    wait_for(lambda: limiter.test(item))


def test_uris_and_options(fleet, lasting):
    server = fleet.start("requirepass sesame")
    pool = redis.ConnectionPool.from_url(server.url, password="sesame", db=3)
    for uri, options in [
        (server.url, {"password": "sesame", "socket_connect_timeout": 5, "key_prefix": "a b"}),
        (f"{server.url}/1?password=sesame&socket_timeout=5", {}),
        (f"{server.url}/2?health_check_interval=5", {"password": "sesame", "client_name": "app"}),
        ("redis://", {"connection_pool": pool}),
        (
            f"redis+cluster://127.0.0.1:{lasting('cluster')[0].port}",
            {"key_prefix": uuid.uuid4().hex},
        ),
    ]:
        assert hits(storage_from_string(uri, **options)) == 3
    sentinel = fleet.start(
        f"sentinel monitor main 127.0.0.1 {server.port} 1",
        "sentinel auth-pass main sesame",
        "requirepass other",
        sentinel=True,
    )
    options = {
        "service_name": "main",
        "password": "sesame",
        "sentinel_kwargs": {"password": "other"},
    }
    assert hits(storage_from_string(f"redis+sentinel://127.0.0.1:{sentinel.port}", **options)) == 3
    with pytest.raises(ConfigurationError, match="not supported"):
        storage_from_string(f"redis+cluster://127.0.0.1:{server.port}", made_up=1)


def test_the_async_storage(redis_url):
    limiter = limits.aio.strategies.MovingWindowRateLimiter(
        storage_from_string(f"async+{redis_url}")
    )

    async def together():
        return sum(await asyncio.gather(*(limiter.hit(ITEM) for _ in range(9))))

    assert asyncio.run(together()) == 3


def test_an_outage():
    uri = f"redis://127.0.0.1:{free_port()}"
    assert not storage_from_string(uri).check()
    for options, error in [({}, StoreError), ({"wrap_exceptions": True}, StorageError)]:
        with pytest.raises(error):
            hits(storage_from_string(uri, **options))
    for options, expected in [
        ({}, 3),
        ({"swallow_errors": True}, 8),
        ({"in_memory_fallback": ["2/hour"]}, 2),
    ]:
        app = flask.Flask(__name__)
        flask_limiter.Limiter(
            lambda: "a", app=app, default_limits=["3/hour"], storage_uri=uri, **options
        )
        app.get("/")(lambda: "ok")
        assert admitted(app) == expected


def test_slowapi_does_not_block_the_loop(fleet):
    server, app = fleet.start(), FastAPI()
    limiter = app.state.limiter = slowapi.Limiter(
        lambda: "a", storage_uri=f"{server.url}?timeout=30"
    )

    @app.get("/limited")
    @limiter.limit("3/hour")
    async def limited(request: Request): ...

    @app.get("/free")
    async def free(): ...

    async def requests():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://test"
        ) as client:
            server.process.send_signal(signal.SIGSTOP)
            waiting = asyncio.create_task(client.get("/limited"))
            for _ in range(20):
                await client.get("/free")
                await asyncio.sleep(0)
            assert not waiting.done()
            server.process.send_signal(signal.SIGCONT)
            return (await waiting).status_code

    assert asyncio.run(requests()) == 200
