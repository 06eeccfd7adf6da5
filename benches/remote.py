"""Decisions on one loopback Redis server, and the ceiling of a cluster."""

import asyncio
import contextlib
import itertools
import os
import tempfile
import time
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


@contextlib.contextmanager
def on_one_core(url: str) -> Iterator[None]:
    """Waking another core takes longer than the work on either side, and hides it."""
    cores, server = os.sched_getaffinity(0), redis.Redis.from_url(url).info()["process_id"]
    for process in (0, server):
        os.sched_setaffinity(process, {max(cores)})
    try:
        yield
    finally:
        for process in (0, server):
            os.sched_setaffinity(process, cores)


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
            "making": each(lambda _: Limiter(RATE, store=url, name="made"), sample),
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
    yield Row("Making a `Limiter` on an open store", took["making"] * 1000, "ns", target=5000)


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


def full_and_empty(url: str) -> Iterator[Row]:
    """Each call on the full log finds that an entry has expired, and adds one."""

    def paced(name: str, seconds: float) -> Work:
        clock = ManualClock()
        limiter = Limiter("1000/minute", store=url, name=name, clock=clock, on_error="raise")

        def call(_: str) -> None:
            clock.advance(seconds)
            assert limiter.allow()

        return each(call, keys(1, CALLS))

    took = race({"full": paced("full", 0.0606), "empty": paced("empty", 61)})
    full, empty = took["full"] / 1000, took["empty"] / 1000
    yield Row("`1000/minute`, nearly full", full, "µs", "an empty one", empty, 0.91)


def own_cpu(entries: int, seconds: int, together: int) -> Row:
    """The time in a script for each decision, on the server's own clock. Calls are paced so that a
    log loses entries as fast as it gains them. Where ours go together, limits' are pipelined."""
    pause, rate = 0.004, f"{entries + entries // 10 + 1}/{seconds} seconds"
    turns = range(round(seconds / entries / pause))
    width = max(together, 8)
    groups = itertools.cycle([[f"{turn}:{nth}" for nth in range(width)] for turn in turns])
    with redis_url() as our_url, redis_url() as their_url:
        servers = [redis.Redis.from_url(url) for url in (our_url, their_url)]
        limiter = Limiter(rate, store=our_url, name="cpu", on_error="raise")
        script = limits.storage.RedisStorage(their_url).lua_acquire_moving_window
        script_hash, amount = servers[1].script_load(script.script), limits.parse(rate).amount

        def hit_each(batch: tuple[str, ...]) -> list[int | None]:
            pipeline = servers[1].pipeline(transaction=False)
            for key in batch:
                pipeline.evalsha(script_hash, 1, key, time.time(), amount, seconds, 1)
            return pipeline.execute()

        def micros_for_each(rounds: int) -> list[float]:
            for server in servers:
                server.config_resetstat()
            for group in itertools.islice(groups, rounds):
                end, batches = (
                    time.monotonic() + pause,
                    [*itertools.batched(group, together, strict=True)],
                )
                assert all(all(hit_each(batch)) for batch in batches)
                assert all(all(limiter.consume_many(batch)) for batch in batches)
                while time.monotonic() < end:
                    pass
            spent = [server.info("commandstats")["cmdstat_evalsha"]["usec"] for server in servers]
            return [micros / rounds / width for micros in spent]

        micros_for_each(round(1.2 * seconds / pause))
        ours, theirs = map(min, zip(*(micros_for_each(125) for _ in range(10)), strict=True))
    work = f"Redis's own CPU at {entries:,} entries" + f", {together} together" * (together > 1)
    return Row(work, ours, "µs", "limits", theirs, 1.5 if together > 1 else 1)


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
        with on_one_core(url):
            yield from one_at_a_time(url)
            yield from full_and_empty(url)
        yield from on_a_loop(url)
        yield from nearly_full(url)
    for together in (1, 32):
        yield own_cpu(entries=10, seconds=1, together=together)
        yield own_cpu(entries=1000, seconds=4, together=together)
    yield from cluster(1)
    yield from cluster(3)
