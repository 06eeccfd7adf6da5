"""A pickled or copied limiter has the same budget as the original."""

import asyncio
import copy
import pickle
import subprocess
import sys
import uuid

import httpx
import pytest
import redis
from support.programs import outside_tests

import sluicegate
from sluicegate import Limiter, ManualClock, RateLimitExceeded
from sluicegate.compat.aiolimiter import AsyncLimiter
from sluicegate.httpx import AsyncTransport, Transport
from sluicegate.stores import RedisClient


def pickled(value):
    return pickle.loads(pickle.dumps(value))


every_way = pytest.mark.parametrize("clone", [pickled, copy.deepcopy, copy.copy])

SPEND = """
import pickle, sys
data = bytes.fromhex(sys.argv[1])
print(sum(pickle.loads(data).allow("alice") for _ in range(9)))
"""


def spend_elsewhere(limiter, *sandbox):
    """Another program unpickles it for each of nine calls."""
    data = limiter if isinstance(limiter, str) else pickle.dumps(limiter).hex()
    command = [*sandbox, sys.executable, "-c", SPEND, data]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    return subprocess.run(command, env=outside_tests(), text=True, **pipes).stdout.strip()


@every_way
@pytest.mark.parametrize(
    "make",
    [
        lambda: Limiter("3/hour"),
        lambda: Limiter("3/hour", name=uuid.uuid4().hex),
        lambda: Limiter("3/hour", store="memory://"),
        lambda: Limiter("3/hour", clock=ManualClock(5)),
        lambda: Limiter("3/hour", algorithm="token-bucket", max_memory=100_000),
        lambda: sluicegate.TokenBucket(bucket_size=3, fill_rate=1 / 3000),
        lambda: sluicegate.LeakyBucket(3, 1e-4),
        lambda: sluicegate.FixedWindow(10**8, 3),
        lambda: sluicegate.SlidingWindowLog(3600, 3),
        lambda: sluicegate.SlidingWindowCounter(3600, 3),
        lambda: sluicegate.SlidingWindowCounter(10**8, 3, weighted=True),
    ],
)
def test_copies_spend_one_budget(make, clone):
    limiter = make()
    assert limiter.allow("alice")
    twin = clone(clone(limiter))
    assert (type(twin), repr(twin)) == (type(limiter), repr(limiter))
    assert twin.allow("alice") and asyncio.run(clone(limiter.aio).allow("alice"))
    assert not limiter.allow("alice") and not twin.allow("alice")
    assert make().allow("alice")


class Labelled(sluicegate.TokenBucket):
    def __new__(cls, labels):
        return super().__new__(cls, 1, 1e-6)

    def __init__(self, labels):
        self.labels = labels


@pytest.mark.parametrize("clone", [pickled, copy.deepcopy])
def test_a_subclass_keeps_its_attributes(clone):
    twin = clone(limiter := Labelled(["a"]))
    assert type(twin) is Labelled and twin.labels == ["a"] and twin.labels is not limiter.labels
    assert twin.allow() and not limiter.allow()


def test_a_limiter_on_any_store_pickles(store):
    limiter = Limiter("5/hour", store=store, name=uuid.uuid4().hex, on_error="raise")
    assert pickled(limiter).consume(2, "alice")
    own_budget = store == "memory://"
    assert spend_elsewhere(limiter) == ("5" if own_budget else "3")
    assert limiter.peek(1, "alice").remaining == (3 if own_budget else 0)


@pytest.mark.parametrize("kind", ["client", "adapter", "bucket", "sentinel", "cluster"])
def test_so_does_one_on_a_redis_client(kind, fleet):
    if kind == "cluster":
        client = redis.RedisCluster("127.0.0.1", fleet.cluster()[0].port)
    elif kind == "sentinel":
        watch = f"sentinel monitor main 127.0.0.1 {fleet.start().port} 1"
        sentinel = fleet.start(watch, sentinel=True)
        watcher = redis.sentinel.Sentinel([("127.0.0.1", sentinel.port)])
        client = watcher.master_for("main")
    else:
        client = redis.Redis(port=fleet.start().port, db=3)
    with client:
        store = RedisClient(client, prefix="other") if kind == "adapter" else client
        limiter = Limiter("5/hour", store=store, name="x", on_error="raise")
        if kind == "bucket":
            limiter = sluicegate.RedisTokenBucket(client, "x", 5, 1e-6, on_error="raise")
        assert copy.deepcopy(limiter).consume(2, "alice")
        assert spend_elsewhere(limiter) == "3" and not limiter.allow("alice")
    if kind == "sentinel":
        watcher.sentinels[0].close()


@pytest.mark.parametrize("name", [None, "sent-to-another-program"])
def test_another_program_on_this_machine_shares_while_this_one_runs(name):
    limiter = Limiter("5/hour", name=name)
    assert limiter.consume(2, "alice")
    assert spend_elsewhere(limiter) == "3" and not limiter.allow("alice")


def test_after_its_program_has_ended_it_starts_fresh(folder):
    main = """
        import pickle, sluicegate
        limiter = sluicegate.Limiter("5/hour")
        limiter.consume(4, "alice")
        print(pickle.dumps(limiter).hex())
    """
    assert spend_elsewhere(*folder.run(main)) == "5"


@pytest.mark.skipif(sys.platform != "linux", reason="these sandboxes need Linux")
@pytest.mark.parametrize("machine", ["gVisor", "another /dev/shm"])
def test_on_another_machine_it_raises(machine, sandbox, shared_url):
    message = spend_elsewhere(Limiter("5/hour"), *sandbox(machine)).splitlines()[-1]
    assert message.startswith("sluicegate.StoreError") and "store=" in message
    assert spend_elsewhere(Limiter("5/hour", store="memory://"), *sandbox(machine)) == "5"


def answer(request):
    return httpx.Response(200)


@pytest.mark.parametrize("clone", [pickled, copy.deepcopy])
@pytest.mark.parametrize("make_rate", [str, Limiter])
def test_a_transport_shares_with_its_copies(make_rate, clone):
    transport = Transport(make_rate("2/hour"), httpx.MockTransport(answer), deadline=0)
    clients = [httpx.Client(transport=it) for it in (transport, clone(transport), clone(transport))]
    assert [client.get("http://api.test").status_code for client in clients[:2]] == [200, 200]
    with pytest.raises(RateLimitExceeded):
        clients[2].get("http://api.test")


def test_a_transport_that_wraps_no_other_makes_its_own_connections_anew():
    async def get():
        transport = pickled(AsyncTransport("0/hour", deadline=0))
        async with httpx.AsyncClient(transport=transport) as client:
            await client.get("http://api.test")

    with pytest.raises(RateLimitExceeded):
        asyncio.run(get())


@pytest.mark.parametrize("clone", [pickled, copy.deepcopy])
def test_as_in_aiolimiter_a_copy_starts_as_full_and_counts_by_itself(clone):
    async def main():
        limiter = AsyncLimiter(10, 3600)
        await limiter.acquire(4)
        twin = clone(limiter)
        assert (twin.max_rate, twin.time_period) == (10, 3600) and not twin.has_capacity(6.1)
        await twin.acquire(6)
        assert limiter.has_capacity(6) and not twin.has_capacity()

    asyncio.run(main())
