"""The drop-in modules on real Memcached and MongoDB, beside the originals on the same server."""

import asyncio
import uuid

import flask
import pytest
from support.database_servers import on
from support.web import admitted

from sluicegate.compat import flask_limiter, limits
from sluicegate.compat.limits.aio.strategies import MovingWindowRateLimiter
from sluicegate.compat.limits.storage import storage_from_string

pytestmark = on("memcached", "mongodb")


@pytest.fixture
def uri(kind, database):
    return f"{kind}://127.0.0.1:{database.port}"


# The original never closes its client.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("strategy", ["fixed-window", "sliding-window-counter"])
def test_the_answers_are_the_originals(strategy, uri, both):
    def answers(package):
        storage = package.storage.storage_from_string(uri)
        limiter, key = package.strategies.STRATEGIES[strategy](storage), uuid.uuid4().hex
        item, seen = package.parse("7/day"), [storage.check()]
        for cost in [1, 2, 5, 1, 3, 1]:
            seen += [limiter.test(item, key, cost=cost), limiter.hit(item, key, cost=cost)]
            seen.append(limiter.get_window_stats(item, key).remaining)
        limiter.clear(item, key)
        seen.append(limiter.hit(item, key))
        getattr(storage.storage if package is not limits else None, "close", list)()
        return seen

    theirs, ours = map(answers, both("limits"))
    assert theirs == ours


def test_options_and_an_async_storage(kind, uri):
    def passed(space):
        options = {
            "memcached": {"key_prefix": f"{space}:".encode(), "connect_timeout": 10},
            "mongodb": {"database_name": space, "socketTimeoutMS": 10_000, "appname": "shop"},
        }
        limiter = MovingWindowRateLimiter(storage_from_string(f"async+{uri}", **options[kind]))
        return sum(asyncio.run(limiter.hit(limits.parse("3/hour"))) for _ in range(5))

    assert [passed("one"), passed("one"), passed("two")] == [3, 0, 3]


def test_two_flask_apps_share_a_limit(database):
    def app(url):
        app = flask.Flask(__name__)
        limiter = flask_limiter.Limiter(lambda: "a", app=app, storage_uri=url)
        app.get("/")(limiter.limit("3/hour")(lambda: "ok"))
        return app

    url = database.empty_url()
    assert [admitted(app(url), "/", 2), admitted(app(url + "&"), "/", 5)] == [2, 1]
