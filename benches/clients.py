"""Four processes that call a sluicegate-limited server at its own rate, sharing one Redis count."""

import asyncio
import multiprocessing
import os
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import httpx
import pyrate_limiter
import redis
import throttled
from fastapi import FastAPI
from harness import redis_url, running
from pyrate_limiter.extras.httpx_limiter import RateLimiterTransport

from sluicegate import Limiter
from sluicegate.fastapi import Gate
from sluicegate.httpx import AsyncTransport, Transport

PER_SECOND = 50
BURST = 20
SECONDS = 20
PROCESSES = 4
TASKS = 10
LOG, BUCKET = f"{PER_SECOND}/second", f"{PER_SECOND}/second burst {BURST}"

Answers = list[tuple[float, int]]
"""When each call ended, and its last status."""


def app() -> FastAPI:
    api, refusals = FastAPI(), []
    gate = Gate(api, store="memory://", on_limit=lambda *_: refusals.append(1))

    @api.get("/")
    @gate.limit(os.environ["RATE"])
    async def limited() -> str:
        return "ok"

    @api.get("/refusals")
    async def refused() -> int:
        return len(refusals)

    return api


@dataclass
class Job:
    url: str
    rate: str
    store: str
    name: str
    start: float

    def repeat(self, call: Callable[[], httpx.Response]) -> Answers:
        time.sleep(max(self.start - time.time(), 0))
        answers = []
        while time.time() < self.start + SECONDS:
            status = call().status_code
            answers.append((time.time(), status))
        return answers

    def through(self, transport: httpx.BaseTransport) -> Answers:
        with httpx.Client(transport=transport) as client:
            return self.repeat(lambda: client.get(self.url))

    def limiter(self) -> Limiter:
        return Limiter(self.rate, store=self.store, name=self.name, on_error="raise")


def ours(job: Job) -> Answers:
    return job.through(Transport(job.limiter()))


def ours_async(job: Job) -> Answers:
    answers = []

    async def task(client: httpx.AsyncClient) -> None:
        await asyncio.sleep(job.start - time.time())
        while time.time() < job.start + SECONDS:
            status = (await client.get(job.url)).status_code
            answers.append((time.time(), status))

    async def together() -> None:
        async with httpx.AsyncClient(transport=AsyncTransport(job.limiter())) as client:
            await asyncio.gather(*(task(client) for _ in range(TASKS)))

    asyncio.run(together())
    return answers


def pyrate(job: Job) -> Answers:
    rates = [pyrate_limiter.Rate(PER_SECOND, pyrate_limiter.Duration.SECOND, BURST)]
    server = redis.Redis.from_url(job.store)
    if job.rate == LOG:
        bucket = pyrate_limiter.RedisBucket.init(rates, server, job.name)
    else:
        state = pyrate_limiter.RedisStateStore(server, job.name)
        bucket = pyrate_limiter.StateBucket(rates, store=state)
    return job.through(RateLimiterTransport(pyrate_limiter.Limiter(bucket)))


def throttled_py(job: Job) -> Answers:
    """It has no transport, and no sliding log: the nearest is a sliding window of two counters."""
    using, burst = ("sliding_window", None) if job.rate == LOG else ("gcra", BURST)
    quota, store = throttled.per_sec(PER_SECOND, burst), throttled.RedisStore(server=job.store)
    throttle = throttled.Throttled(key=job.name, using=using, quota=quota, store=store, timeout=60)
    with httpx.Client(event_hooks={"request": [lambda _: throttle.limit()]}) as client:
        return job.repeat(lambda: client.get(job.url))


@dataclass
class Result:
    """A row whose target has three parts."""

    work: str
    is_ours: bool
    share: float
    refused: float
    failed: int

    def cells(self) -> list[str]:
        figures = f"{self.share:.1%} of the rate, {self.refused:.1%} refused, {self.failed} failed"
        if not self.is_ours:
            return [self.work, "", figures, "", ""]
        met = self.share >= 0.95 and self.refused < 0.01 and self.failed == 0
        return [self.work, figures, "", "", "95%, under 1%, none" + ("" if met else " (missed)")]


def measure(work: str, client: Callable[[Job], Answers], rate: str, store: str) -> Result:
    command = "uvicorn clients:app --factory --port {port} --no-access-log"
    with (
        running(command, cwd=Path(__file__).parent, env=os.environ | {"RATE": rate}) as port,
        multiprocessing.Pool(PROCESSES) as pool,
    ):
        job = Job(f"http://127.0.0.1:{port}/", rate, store, uuid.uuid4().hex, time.time() + 3)
        answers = [answer for each in pool.map(client, [job] * PROCESSES, 1) for answer in each]
        refusals = httpx.get(f"{job.url}refusals").json()
    passed = sorted(at for at, status in answers if status == 200)
    # The time that each second's worth took, once the opening burst is over.
    steady = passed[BURST:] if rate == BUCKET else passed
    share = 1 / mean(later - at for at, later in zip(steady, steady[PER_SECOND:], strict=False))
    refused, failed = refusals / (refusals + len(passed)), len(answers) - len(passed)
    return Result(work, client in (ours, ours_async), share, refused, failed)


def rows() -> Iterator[Result]:
    with redis_url() as store:
        yield measure(f"Four processes calling a gate at its own `{LOG}`", ours, LOG, store)
        yield measure(f"... with {TASKS} tasks in each", ours_async, LOG, store)
        yield measure("... pyrate-limiter", pyrate, LOG, store)
        yield measure("... throttled-py", throttled_py, LOG, store)
        yield measure(f"The same at `{BUCKET}`", ours, BUCKET, store)
        yield measure(f"... with {TASKS} tasks in each", ours_async, BUCKET, store)
        yield measure("... pyrate-limiter", pyrate, BUCKET, store)
        yield measure("... throttled-py", throttled_py, BUCKET, store)
