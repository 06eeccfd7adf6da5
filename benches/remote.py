"""Decisions on one loopback Redis server, and the ceiling of a cluster."""

import asyncio
import contextlib
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import limits
import limits.aio.storage
import limits.aio.strategies
import redis
import throttled
from decisions import each, keys
from harness import Row, Work, race, redis_url, running

from sluicegate import Limiter, ManualClock

RATE = "1000/second"
CALLS = 2000


def one_at_a_time(url: str) -> Iterator[Row]:
    sample = keys(1000, CALLS)
    window = limits.strategies.MovingWindowRateLimiter(limits.storage.storage_from_string(url))
    item, one = limits.parse(RATE), limits.parse("1/hour")
    throttle = throttled.Throttled(
        using="gcra", quota=throttled.per_sec(1000), store=throttled.RedisStore(server=url)
    )
    ours = partial(Limiter, store=url, on_error="raise")
    took = race(
        {
            "allow": each(ours(RATE, name="allow").allow, sample),
            "client": each(
                ours(RATE, name="client", store=redis.Redis.from_url(url)).allow, sample
            ),
            "decide": each(partial(ours(RATE, name="decide").decide, 1), sample),
            "refused": each(ours("1/hour", name="refused").allow, keys(1, 20 * CALLS)),
            "prefetch": each(
                ours("1000M/minute", name="hot", prefetch=100).allow, keys(1, 20 * CALLS)
            ),
            "hit": each(partial(window.hit, item), sample),
            "stats": each(
                lambda key: (window.hit(item, key), window.get_window_stats(item, key)), sample
            ),
            "hit refused": each(partial(window.hit, one), keys(1, CALLS)),
            "throttled-py": each(throttle.limit, sample),
        },
        rounds=7,
    )
    took = {name: nanos / 1000 for name, nanos in took.items()}
    yield Row("`allow(key)` on Redis", took["allow"], "µs", "limits", took["hit"], 2)
    yield Row("... through a redis-py client", took["client"], "µs", "limits", took["hit"])
    yield Row(
        "`decide(1, key)` on Redis",
        took["decide"],
        "µs",
        "limits",
        took["stats"],
        4,
        "Redis, with the headers' figures",
    )
    yield Row(
        "`decide(1, key)` on Redis", took["decide"], "µs", "throttled-py", took["throttled-py"]
    )
    yield Row(
        "A repeated refusal",
        took["refused"] * 1000,
        "ns",
        "limits",
        took["hit refused"] * 1000,
        100,
    )
    yield Row(
        "A hot key, `prefetch=100`", took["prefetch"] * 1000, "ns", "limits", took["hit"] * 1000, 50
    )


def on_a_loop(url: str) -> Iterator[Row]:
    loop, sample = asyncio.new_event_loop(), keys(1000, CALLS)

    def tasks(call: Callable[[str], Awaitable[object]], count: int) -> Work:
        async def task(own: list[str]) -> None:
            for key in own:
                await call(key)

        async def together() -> int:
            await asyncio.gather(*(task(sample[n::count]) for n in range(count)))
            return CALLS

        return lambda: loop.run_until_complete(together())

    storage = limits.aio.storage.RedisStorage(
        f"async+{url}", implementation="redispy", max_connections=200
    )
    hit = partial(limits.aio.strategies.MovingWindowRateLimiter(storage).hit, limits.parse(RATE))
    limiter = Limiter(RATE, store=url, name="aio", on_error="raise")
    contenders = {"sync": each(limiter.allow, sample)}
    for count in (1, 100):
        contenders[f"ours {count}"] = tasks(limiter.aio.allow, count)
        contenders[f"peer {count}"] = tasks(hit, count)
    took = {name: nanos / 1000 for name, nanos in race(contenders, rounds=9).items()}
    yield Row(
        "A lone `await aio.allow(key)`", took["ours 1"], "µs", "limits.aio", took["peer 1"], 2
    )
    yield Row("... beside our sync call", took["ours 1"], "µs", "`allow`", took["sync"], 0.77)
    yield Row("100 tasks on one loop", took["ours 100"], "µs", "limits.aio", took["peer 100"], 5)


def nearly_full(url: str) -> Iterator[Row]:
    """The day's log is spread over the whole day, which is its longest form."""
    clock = ManualClock()
    day = Limiter("70000/day", store=url, name="day", clock=clock)
    second = Limiter("10/second", store=url, name="second", clock=clock)
    for _ in range(11_000):
        day.consume(5)
        clock.advance(7.8)

    def paced(limiter: Limiter) -> Work:
        def call(_: str) -> None:
            clock.advance(0.11)
            assert limiter.allow()

        return each(call, keys(1, CALLS))

    took = race({"day": paced(day), "second": paced(second)}, rounds=7)
    work = "`70000/day`, nearly full"
    yield Row(work, took["day"] / 1000, "µs", "our `10/second`", took["second"] / 1000, 0.67)


def cluster(shards: int) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        command = "redis-server --bind 127.0.0.1 --port {port} --cluster-enabled yes"
        command += " --cluster-port {spare}"
        nodes = []
        for nth in range(shards):
            port = stack.enter_context(
                running(command, cwd=stack.enter_context(tempfile.TemporaryDirectory()))
            )
            nodes.append((port, redis.Redis("127.0.0.1", port, decode_responses=True)))
            run = partial(nodes[-1][1].execute_command, "CLUSTER")
            run("ADDSLOTSRANGE", nth * 16384 // shards, (nth + 1) * 16384 // shards - 1)
            run(
                "MEET",
                "127.0.0.1",
                nodes[0][0],
                nodes[0][1].config_get("cluster-port")["cluster-port"],
            )
        while not all("state:ok" in node.execute_command("CLUSTER", "INFO") for _, node in nodes):
            pass

        def cpu_seconds() -> float:
            spent = [node.info("cpu") for _, node in nodes]
            return sum(cpu["used_cpu_user"] + cpu["used_cpu_sys"] for cpu in spent)

        limiter = Limiter(
            RATE, store=f"redis+cluster://127.0.0.1:{nodes[0][0]}", name="x", on_error="raise"
        )
        sample, before = keys(10_000, 20_000), cpu_seconds()
        took = race({"batch": lambda: len(limiter.consume_many(sample))}, rounds=5)["batch"]
        yield Row(f"`consume_many` on a cluster of {shards}", took / 1000, "µs")
        yield Row(
            "... and Redis's own CPU for each", (cpu_seconds() - before) * 1e6 / 100_000, "µs"
        )


def rows() -> Iterator[Row]:
    with redis_url() as url:
        yield from one_at_a_time(url)
        yield from on_a_loop(url)
        yield from nearly_full(url)
    yield from cluster(1)
    yield from cluster(3)
