"""Soaks two servers of four workers under wrk, while workers and Redis are killed at random.

The load comes in rounds, and between them one worker of each server, which is never killed, is
measured at rest. Exits with 1 if anything failed, hung or grew. Needs glibc, wrk and redis-server.
"""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from harness import print_header, print_row, running
from soaked import CAP, ROUTES, STORES

WORKERS = 4
ROUND_SECONDS = 30
HANG_SECONDS = 20
COMMANDS = {
    "Flask on gunicorn": f"gunicorn soaked:wsgi() -w {WORKERS} --threads 4 -b 127.0.0.1:{{port}}",
    "FastAPI on uvicorn": f"uvicorn soaked:asgi --factory --workers {WORKERS} --port {{port}}"
    " --no-access-log --no-proxy-headers --lifespan off --timeout-graceful-shutdown 5"
    f" --timeout-worker-healthcheck {HANG_SECONDS}",
}
NOISE = {
    "private KB": 1024,
    "heap KB": 256,  # What is freed to a thread's cache still counts as in use.
    "descriptors": 2,  # Connections to Redis, one for each thread that was in a call at once.
    "threads": 2,  # Those that renew leases and probe Redis come and go.
    "objects": 100,
    "blocks": 300,
    "references": 1000,
}
"""How far the least of the last quarter may be above the most of the second."""
CEILINGS = {
    "shared KB": 2 * 48 * 1024,  # The default store, and the one that stands in for Redis.
    "pooled threads": 16 + 32,  # Ours, and the event loop's.
}
"""For what is meant to fill up."""

WRK_SCRIPT = """
local threads, paths = {}, {}
seen = {}
function setup(thread) table.insert(threads, thread) end
function init(args)
  math.randomseed(tonumber(args[1]))
  for nth = 2, #args do table.insert(paths, args[nth]) end
end
function request()
  local random = math.random
  return wrk.format("GET", paths[random(#paths)], {
    ["X-Key"] = string.rep("k", random(200)) .. random(1e9),
    ["X-Regular"] = "regular-" .. random(0, 19),
    ["X-Forwarded-For"] = random(2) == 1 and "203.0.113." .. random(20)
      or string.format("2001:db8:%x:%x::1", random(65535), random(65535)),
  })
end
function response(status, headers, body)
  local what = status < 429 and body:match("^/%S+") or tostring(status)
  seen[what] = (seen[what] or 0) + 1
end
function done(summary)
  for what, count in pairs(threads[1]:get("seen")) do print("seen", what, count) end
  print("seen", "timeout", summary.errors.timeout)
end
"""


class Redis:
    """A server that comes back on the same port."""

    def __init__(self, folder: Path) -> None:
        # Bound but not listening, this keeps the port from others while the server is down.
        self._placeholder = socket.socket()
        self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._placeholder.bind(("127.0.0.1", 0))
        self._folder = folder
        self.port = self._placeholder.getsockname()[1]
        self.outages = Counter[str]()
        self._start()

    def _start(self) -> None:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def restart(self, seconds: float) -> None:
        self.close()
        time.sleep(seconds)
        self._start()
        self.outages["killed"] += 1

    def freeze(self, seconds: float) -> None:
        self._process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        self._process.send_signal(signal.SIGCONT)
        self.outages["frozen"] += 1


class Server:
    def __init__(self, name: str, folder: Path, port: int) -> None:
        self.name, self.folder, self.port = name, folder, port
        self.seen = Counter[str]()
        self.sizes: list[dict[str, float]] = []
        self.metrics: list[dict[str, Counter[str]]] = []
        self.kills = 0
        self.slowest = 0.0
        deadline = time.monotonic() + 6 * HANG_SECONDS
        while len(self.workers()) < WORKERS:
            if time.monotonic() > deadline:
                sys.exit(f"{name} did not start")
            time.sleep(0.1)
        self.survivor = self.workers()[0]

    def workers(self) -> list[Path]:
        return sorted(self.folder.glob("*.worker"))

    def kill_a_worker(self, chance: random.Random) -> None:
        mortal = [worker for worker in self.workers() if worker != self.survivor]
        if len(mortal) > 1:
            victim = chance.choice(mortal)
            self.ask(victim)  # It is alive, so the id is still its own.
            os.kill(int(victim.stem), signal.SIGKILL)
            victim.unlink()
            self.kills += 1

    def ask(self, worker: Path, *, sizes: bool = False) -> dict[str, float]:
        try:
            with socket.socket(socket.AF_UNIX) as line:
                line.settimeout(HANG_SECONDS)
                line.connect(str(worker))
                line.sendall(b"+" if sizes else b"-")
                signs: dict[str, float] = json.loads(line.recv(4096))
        except (OSError, ValueError) as error:
            sys.exit(f"{self.name}: worker {worker.stem} has crashed or hung: {error!r}")
        self.slowest = max(self.slowest, signs["slowest"])
        return signs

    @contextlib.contextmanager
    def under_load(self, script: Path, seed: int) -> Iterator[None]:
        routes = [*ROUTES, "metrics", *["flooded"] * len(ROUTES)]
        paths = [f"/{store}/{route}" for store in STORES for route in routes]
        command = ["wrk", "-t1", "-c24", f"-d{ROUND_SECONDS}s", f"--timeout={HANG_SECONDS}s"]
        command += ["-s", str(script), f"http://127.0.0.1:{self.port}", str(seed), *paths]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
            yield
            for what, count in re.findall(r"seen\t(\S+)\t(\d+)", wrk.communicate()[0]):
                self.seen[what] += int(count)

    def measure_at_rest(self) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while any(self.ask(worker)["unfinished"] for worker in self.workers()):
            if time.monotonic() > deadline:
                sys.exit(f"{self.name}: a request has hung")
            time.sleep(0.1)
        self.sizes.append(self.ask(self.survivor, sizes=True))
        self.metrics.append({store: self.scrape(store) for store in STORES})

    def scrape(self, store: str) -> Counter[str]:
        url = f"http://127.0.0.1:{self.port}/{store}/metrics"
        with urllib.request.urlopen(url, timeout=HANG_SECONDS) as response:
            samples = re.findall(r"^sluicegate_(\S+) (\d+)$", response.read().decode(), re.M)
        return Counter({name: int(value) for name, value in samples})

    def span(self, size: str) -> tuple[float, float]:
        """The most in the second quarter of the soak, and the least in the last."""
        values = [sizes[size] for sizes in self.sizes]
        quarter = len(values) // 4
        return max(values[quarter : 2 * quarter]), min(values[-quarter:])

    def faults(self) -> Iterator[str]:
        for what, count in self.seen.items():
            if count and what not in ("200", "429") and not what.startswith("/"):
                yield f"{count} responses were {what}"
        log = (self.folder / "log").read_text()
        if error := re.search(r"^(ERROR|CRITICAL) (.|\n(?!WARNING|ERROR))*", log, re.M):
            yield f"an error was logged: {error[0]}"
        if self.slowest > HANG_SECONDS:
            yield f"a request took {self.slowest:.0f} s"
        if not 0 < (capped := self.seen["/shared/capped"]) <= CAP:
            yield f"{capped} requests were admitted under a limit of {CAP}"
        for size, noise in NOISE.items():
            early, late = self.span(size)
            if late > early + noise:
                yield f"{size} grew from {early:,} to {late:,}"
        for size, ceiling in CEILINGS.items():
            if (last := self.sizes[-1][size]) > ceiling:
                yield f"{size} grew to {last:,}"
        yield from self._idle_parts()

    def _idle_parts(self) -> Iterator[str]:
        """What had stopped working by the last quarter, or was never put to the test."""
        early, late = self.span("served")
        if late - early < 10 * max(NOISE.values()):
            yield f"the measured worker served {late - early:,} requests, too few to show a leak"
        before, after = self.metrics[-1 - len(self.metrics) // 4], self.metrics[-1]
        for store in STORES:
            wanted = ["store_latency_seconds_count"] if store == "redis" else []
            for route, options in ROUTES.items():
                outcomes = ["shadowed" if options.get("shadow") else "refused", "allowed"]
                outcomes = {"flooded": ["allowed"], "capped": ["refused"]}.get(route, outcomes)
                wanted += [f'decisions_total{{limit="{route}",outcome="{o}"}}' for o in outcomes]
            for metric in wanted:
                if after[store][metric] <= before[store][metric]:
                    yield f"on {store}, {metric} stood still"

    def figures(self) -> dict[str, str]:
        shared, redis = (self.metrics[-1][store] for store in STORES)
        counts = {
            "Responses": self.seen.total(),
            "Refused": self.seen["429"],
            "Status 500": self.seen["500"],
            "Workers killed": self.kills,
            "Decided without Redis": redis["store_errors_total"],
            "Keys in shared memory": shared["store_keys"],
            "Live keys dropped": shared["store_keys_dropped_total"],
            f"Admitted under a limit of {CAP}": self.seen["/shared/capped"],
            "Slowest request, ms": round(self.slowest * 1000),
        }
        spans = {
            f"One worker: {size}": "{:,} to {:,}".format(*self.span(size))
            for size in ["served", *NOISE, *CEILINGS]
        }
        return {name: f"{count:,}" for name, count in counts.items()} | spans


def write_policy(folder: Path, chance: random.Random) -> None:
    key = chance.choice(["everyone", "header:X-Regular"])
    # Only a few, or the gate's cache of parsed rates would still be filling at the end.
    rate = f"{chance.randint(1, 2)}/{chance.choice([1, 20])}s"
    (folder / "draft").write_text(f'[limits.policy]\nrate = "{rate}"\nkey = "{key}"\n')
    (folder / "draft").replace(folder / "limits.toml")


def make_trouble(servers: list[Server], redis: Redis, chance: random.Random) -> None:
    """For most of one round. Redis is up again by its end."""
    end = time.monotonic() + ROUND_SECONDS - 8
    while time.monotonic() < end:
        time.sleep(chance.uniform(1, 5))
        server, draw = chance.choice(servers), chance.random()
        if draw < 0.45:
            server.kill_a_worker(chance)
        elif draw < 0.7:
            redis.restart(chance.uniform(0, 2))
        elif draw < 0.8:
            redis.freeze(chance.uniform(0.2, 2))
        else:
            write_policy(server.folder, chance)


def soak(minutes: float, chance: random.Random, stack: contextlib.ExitStack) -> list[Server]:
    root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (script := root / "load.lua").write_text(WRK_SCRIPT)
    redis = stack.enter_context(contextlib.closing(Redis(root)))
    servers = []
    for nth, (name, command) in enumerate(COMMANDS.items()):
        (folder := root / str(nth)).mkdir()
        write_policy(folder, chance)
        settings = {
            "SOAK_FOLDER": str(folder),
            "SOAK_REDIS": f"redis://127.0.0.1:{redis.port}/{nth}",
            "SLUICEGATE_STORE": "",
        }
        serving = running(command, cwd=Path(__file__).parent, env=os.environ | settings)
        servers.append(Server(name, folder, stack.enter_context(serving)))

    for nth in range(round(minutes * 60 / ROUND_SECONDS)):
        with contextlib.ExitStack() as loads:
            for server in servers:
                loads.enter_context(server.under_load(script, chance.randrange(2**31)))
            make_trouble(servers, redis, chance)
        for server in servers:
            server.measure_at_rest()
            print(nth + 1, server.name, server.sizes[-1], file=sys.stderr, flush=True)
    print(
        f"Redis was killed {redis.outages['killed']} times, and frozen {redis.outages['frozen']}."
    )
    return servers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=float, nargs="?", default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.minutes * 60 < 4 * ROUND_SECONDS:
        parser.error(f"it takes at least {4 * ROUND_SECONDS / 60:g} minutes to see growth")
    with contextlib.ExitStack() as stack:
        servers = soak(options.minutes, random.Random(options.seed), stack)
        columns = [server.figures() for server in servers]
        print_header(["", *COMMANDS])
        for name in columns[0]:
            print_row([name, *(column[name] for column in columns)])
        faults = [f"{server.name}: {fault}" for server in servers for fault in server.faults()]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
