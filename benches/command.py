"""The command: `replay` on a made-up log, and `serve` beside an empty app. It needs wrk."""

import contextlib
import gzip
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Row, race, running
from servers import HERE, load

LINES = 2_000_000
REST = (
    '"GET /products/{}?page=2 HTTP/1.1" 200 {} "https://shop.example/search" '
    '"Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/126.0"'
)
# A child's peak memory starts at its parent's, so a small process has to be the parent.
PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000)
"""


def write_log(path: Path, lines: int, clients: int) -> Path:
    """200 requests a second, most from a few clients, each up to two seconds out of order."""
    dice = random.Random(1)
    stamps = [
        time.strftime("%d/%b/%Y:%H:%M:%S +0000", time.gmtime(1_700_000_000 + second))
        for second in range(lines // 200 + 3)
    ]
    with path.open("w") as log:
        for line in range(lines):
            client = int(clients * dice.random() ** 3)
            address = f"10.{client >> 16}.{client >> 8 & 255}.{client & 255}"
            rest = REST.format(dice.getrandbits(16), dice.getrandbits(14))
            log.write(f"{address} - - [{stamps[line // 200 + dice.randrange(3)]}] {rest}\n")
    return path


def replay(log: Path, *rates: str) -> list[str]:
    options = [f"--rate={rate}" for rate in rates or ["100/minute"]]
    return [sys.executable, "-m", "sluicegate", "replay", str(log), *options]


def replaying(folder: Path) -> Iterator[Row]:
    log, packed = write_log(folder / "access.log", LINES, 50_000), folder / "access.log.gz"
    with log.open("rb") as plain, gzip.open(packed, "wb", compresslevel=6) as file:
        shutil.copyfileobj(plain, file)

    def run(command: list[str]) -> int:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return LINES

    commands = {
        "`replay`, 50,000 clients": replay(log),
        "... gzipped": replay(packed),
        "... with three rates": replay(log, "100/minute", "10/second burst 20", "1000/hour"),
    }
    works = {name: lambda command=command: run(command) for name, command in commands.items()}
    for name, nanos in race(works, rounds=3).items():
        yield Row(name, nanos, "ns a line", target=1000)
    for lines, clients in [(LINES // 4, 5000), (LINES, 5000), (LINES, 1_000_000)]:
        command = [sys.executable, "-c", PEAK_MEMORY, *replay(write_log(log, lines, clients))]
        megabytes = float(subprocess.check_output(command))
        yield Row(f"`replay`, {lines:,} lines from up to {clients:,} clients", megabytes, "MB")


async def empty(scope: dict[str, Any], receive: Any, send: Any) -> None:
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]}
    )
    await send({"type": "http.response.body"})


def serving(folder: Path) -> Iterator[Row]:
    (folder / "limits.toml").write_text('limits.api.rate = "1000M/minute"')
    plain = "uvicorn command:empty --port {port} --no-access-log --lifespan off"
    commands = {
        "ours": f"sluicegate serve {folder / 'limits.toml'} --port {{port}}",
        "an empty app": plain,
        "one with the options of `serve`": (
            f"{plain} --no-proxy-headers --no-server-header --no-date-header --ws none"
        ),
    }
    took = dict.fromkeys(commands, float("inf"))
    with contextlib.ExitStack() as servers:
        ports = {name: servers.enter_context(running(commands[name], cwd=HERE)) for name in took}
        for name, port in [*ports.items()] * 12:
            per_second, admitted = load(port, "/api", 1)
            assert admitted > per_second / 2, f"{name} did not answer 200"
            took[name] = min(took[name], 1e9 / per_second)
    ours = took.pop("ours")
    for name, theirs in took.items():
        yield Row(
            f"`serve`, one worker, {theirs / ours:.0%}", ours, "ns a request", name, theirs, 0.8
        )


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from replaying(Path(folder))
        yield from serving(Path(folder))
