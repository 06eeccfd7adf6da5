"""What running in production adds to a request, and an adaptive gate on an overloaded server."""

import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from ipaddress import ip_address
from pathlib import Path

import flask
from harness import Row, running
from web import ADDRESSES, RATE, added, flask_app, wsgi_requests

from sluicegate._native import shared_path_prefixes
from sluicegate.flask import Gate

OFFERED, SECONDS = 600, 20
STORE = f"bench-{os.getpid()}"


def operated_app(policy: Path) -> flask.Flask:
    """A tenth of the clients have an override, as do 10,000 others."""
    policy.write_text(f'[limits.api]\nrate = "{RATE}"')
    app = flask.Flask(__name__)
    # A store of its own, so that its overrides cost the plain gate nothing.
    gate = Gate(app, config=policy, store=f"shared://{STORE}")
    app.get("/")(gate.limit("1/hour", name="api")(lambda: "ok"))
    for client in [*map(ip_address, ADDRESSES[::10]), *range(10_000)]:
        gate.override("api", client, "2000000/minute")
    return app


def overhead() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        apps = {"bare": flask_app("bare"), "plain": flask_app("ours")}
        apps["operated"] = operated_app(Path(folder, "limits.toml"))
        took = added({name: wsgi_requests(app, name != "bare") for name, app in apps.items()})
    os.unlink(shared_path_prefixes()[0] + STORE)
    work = "Added on Flask with a policy file and overrides"
    yield Row(work, took["operated"] * 1000, "ns", "a plain gate", took["plain"] * 1000, 0.91)


async def overload(port: int) -> list[float]:
    """The latency of each request admitted in the second half. Clients never wait for others."""
    latencies = []

    async def request(is_measured: bool) -> None:
        start = time.perf_counter()
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n\r\n")
        if b" 200 " in await reader.readline() and is_measured:
            latencies.append(time.perf_counter() - start)
        writer.close()

    requests, start = [], time.perf_counter()
    for nth in range(OFFERED * SECONDS):
        await asyncio.sleep(start + nth / OFFERED - time.perf_counter())
        requests.append(asyncio.create_task(request(nth >= OFFERED * SECONDS / 2)))
    await asyncio.gather(*requests)
    return latencies


def adaptive() -> Iterator[Row]:
    command = "uvicorn overloaded:app --port {port} --no-access-log"
    latencies = {}
    for setting in ("1", ""):
        env = os.environ | {"ADAPTIVE": setting}
        with running(command, cwd=Path(__file__).parent, env=env) as port:
            latencies[setting] = asyncio.run(overload(port))
    for name, nth in [("median", 4), ("90th percentile", 8)]:
        ours, fixed = (1000 * statistics.quantiles(latencies[it], n=10)[nth] for it in ("1", ""))
        yield Row(f"Overloaded, adaptive: {name} latency", ours, "ms", "a fixed limit", fixed)
    yield Row("... and the requests admitted", len(latencies["1"]) / (SECONDS / 2), "a second")


def rows() -> Iterator[Row]:
    yield from overhead()
    yield from adaptive()
