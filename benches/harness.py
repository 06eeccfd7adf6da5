"""Timing contenders side by side, and printing how they compare."""

import contextlib
import gc
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Work = Callable[[], int]
"""Does some calls, and returns how many."""


@dataclass
class Fresh:
    """Work that is made anew for each round, before the timing starts."""

    make: Callable[[], Work]


@dataclass
class Row:
    work: str
    ours: float
    unit: str
    peer: str = ""
    theirs: float | None = None
    target: float | None = None
    """The least ratio to the peer or, with no peer, the most that ours may be."""
    headline: str = ""
    """Its label in the README's chart, if it is there."""

    most: float | None = None
    """A target for our own figure, beside a peer."""

    def shown(self, figure: float) -> str:
        return f"{figure:,.{0 if figure >= 20 or isinstance(figure, int) else 1}f} {self.unit}"

    def cells(self) -> list[str]:
        ours = self.shown(self.ours)
        if self.theirs is None:
            met = self.target is None or self.ours <= self.target
            peer, ratio, target = "", "", f"{self.target:g} {self.unit}" if self.target else ""
        else:
            times = self.theirs / self.ours
            met = self.target is None or times >= self.target
            peer = f"{self.peer}: {self.shown(self.theirs)}"
            ratio, target = (
                f"{times:,.{2 if times < 5 else 1}f}x",
                f"{self.target:g}x" if self.target else "",
            )
        if self.most:
            met, target = self.ours <= self.most, f"{self.most:g} {self.unit}"
        return [self.work, ours, peer, ratio, target + ("" if met else " (missed)")]


def race(contenders: Mapping[str, Work | Fresh], rounds: int = 15) -> dict[str, float]:
    """The best nanoseconds a call for each. They take turns, so noise falls on all alike."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, contender in contenders.items():
            work = contender.make() if isinstance(contender, Fresh) else contender
            gc.collect()
            start = time.perf_counter_ns()
            calls = work()
            best[name] = min(best[name], (time.perf_counter_ns() - start) / calls)
    return best


def print_row(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(cells: list[str]) -> None:
    print_row(cells)
    print_row(["---"] * len(cells))


@contextlib.contextmanager
def running(command: str, **options: Any) -> Iterator[int]:
    """Runs a server on a free loopback port, which fills `{port}`. `{spare}` is another."""
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        port, spare = one.getsockname()[1], two.getsockname()[1]
    words = command.format(port=port, spare=spare).split()
    words = words if words[0].endswith("-server") else [sys.executable, "-m", *words]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, **quiet, **options) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield port
        finally:
            server.terminate()


@contextlib.contextmanager
def redis_url() -> Iterator[str]:
    with (
        tempfile.TemporaryDirectory() as folder,
        running("redis-server --bind 127.0.0.1 --port {port}", cwd=folder) as port,
    ):
        yield f"redis://127.0.0.1:{port}"
