"""The apps that soak.py loads, and what each of their workers reports about itself."""

import asyncio
import contextlib
import ctypes
import gc
import json
import logging
import os
import random
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sluicegate import StoreError
from sluicegate.keys import everyone, header

STORES = ("shared", "redis")
CAP = 50
"""All that one client of the "capped" route may get, however long the soak is."""
IMMORTAL = 2**29
"""Objects that are never freed start with more references than this."""

by_key, by_regular = header("X-Key"), header("X-Regular")
ROUTES: dict[str, dict[str, Any]] = {
    "flooded": {"rate": "3/hour; 5/day; 10/week; 4/minute burst 4", "key": by_key},
    "address": {"rate": "2/10s", "algorithm": "weighted-counter"},
    "capped": {"rate": f"{CAP}/week", "key": everyone},
    "slots": {"rate": "1 concurrent; 1000/second", "key": everyone},
    "counted": {"rate": "1/5s", "key": by_regular, "count_if": lambda status: status == 401},
    "settled": {"rate": "30/10s", "key": by_regular, "cost": 10},
    "held": {"rate": "5/second burst 1", "key": everyone, "max_wait": 0.25},
    "shadow": {"rate": "1/second", "key": everyone, "shadow": True},
    "operated": {"rate": "1/10s", "key": by_regular},
    "policy": {"rate": "1/second"},
    "tiered": {
        "rate": lambda request: f"{random.randint(1, 9)}/{random.randint(1, 9)}s",
        "key": lambda request: ("tier", request.headers["X-Regular"][-1]),
        "cost": lambda request: random.randint(1, 3),
    },
}


@dataclass
class View:
    path: str
    route: str
    gate: Any
    limit: Callable[[Any], Any]

    @property
    def pause(self) -> float:
        """Requests must overlap to meet a concurrency rule."""
        return 0.01 if self.route == "slots" else 0

    def work(self) -> tuple[str, int]:
        """The body and the status."""
        if self.route == "metrics":
            return self.gate.metrics(), 200
        if self.route == "settled":
            self.gate.reservation(self.route).settle(random.randint(0, 25))
        if self.route == "operated":
            self._operate(f"regular-{random.randrange(20)}")
        return self.path, random.choice([200, 401]) if self.route == "counted" else 200

    def _operate(self, key: str) -> None:
        self.gate.usage(self.route, key)
        self.gate.reset(self.route, key)
        rate = random.choice([None, None, "0/second", "2/second; 9/minute"])
        with contextlib.suppress(StoreError):  # An override cannot be made during an outage.
            self.gate.override(self.route, key, rate)


def views(make_gate: Callable[..., Any]) -> Iterator[View]:
    """Each route, once for each store."""
    folder = Path(os.environ["SOAK_FOLDER"])
    for store, url in zip(STORES, [None, os.environ["SOAK_REDIS"]], strict=True):
        gate = make_gate(store=url, name=store, config=folder / "limits.toml", trusted_proxies=1)
        for route, options in ROUTES.items():
            yield View(f"/{store}/{route}", route, gate, gate.limit(name=route, **options))
        yield View(f"/{store}/metrics", "metrics", gate, gate.exempt)


class Worker:
    """Answers each connection to its socket in the soak's folder with its vital signs."""

    def __init__(self) -> None:
        folder = Path(os.environ["SOAK_FOLDER"])
        logging.basicConfig(filename=folder / "log", format="%(levelname)s %(name)s %(message)s")
        self._lock = threading.Lock()
        self._unfinished = self._served = 0
        self._slowest = 0.0
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(folder / f"{os.getpid()}.worker"))
        self._listener.listen()
        threading.Thread(target=self._report, daemon=True).start()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        start = time.monotonic()
        with self._lock:
            self._unfinished += 1
        try:
            yield
        except Exception:
            logging.exception("a request failed")
            raise
        finally:
            with self._lock:
                self._unfinished -= 1
                self._served += 1
                self._slowest = max(self._slowest, time.monotonic() - start)

    def _report(self) -> None:
        while True:
            with self._listener.accept()[0] as asker:
                sizes = measure() if asker.recv(1) == b"+" else {}
                counts = {"unfinished": self._unfinished, "served": self._served}
                asker.sendall(json.dumps(sizes | counts | {"slowest": self._slowest}).encode())


class Heap(ctypes.Structure):
    """What glibc's `mallinfo2` returns."""

    _fields_ = [("words", ctypes.c_size_t * 10)]

    def bytes_in_use(self) -> int:
        mapped, allocated = self.words[4], self.words[7]
        return int(mapped + allocated)


libc = ctypes.CDLL(None)
libc.mallinfo2.restype = Heap


def measure() -> dict[str, int]:
    sys._clear_type_cache()  # It slowly fills with up to 4,096 names.
    gc.collect()
    # Each thread's arena keeps what it has freed, such as a full store's lists of keys to drop.
    libc.malloc_trim(0)
    # Pools add threads whenever all of theirs happen to be busy, up to a maximum.
    pooled = sum(bool(re.fullmatch(r"\S+_\d+", each.name)) for each in threading.enumerate())
    status = dict(re.findall(r"(\w+):\s+(\d+)", Path("/proc/self/status").read_text()))
    sizes = {
        "private KB": int(status["RssAnon"]),
        "shared KB": int(status["RssShmem"]),
        "heap KB": libc.mallinfo2().bytes_in_use() // 1024,
        "threads": int(status["Threads"]) - pooled,
        "pooled threads": pooled,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "blocks": sys.getallocatedblocks(),
    }
    tracked = gc.get_objects()
    # Strings, numbers and None are not tracked, but references to them can leak too.
    reachable = {id(each): each for each in [*tracked, *gc.get_referents(*tracked)]}
    references = sum(
        count for count in map(sys.getrefcount, reachable.values()) if count < IMMORTAL
    )
    return sizes | {"objects": len(tracked), "references": references}


def wsgi() -> Callable[..., Any]:
    import flask

    from sluicegate.flask import Gate

    def add(view: View) -> None:
        @app.get(view.path, endpoint=view.path)
        @view.limit
        def respond() -> tuple[str, int]:
            time.sleep(view.pause)
            return view.work()

    def watched(environ: Any, start_response: Any) -> Iterator[bytes]:
        with worker.serving():
            body: Any = app(environ, start_response)
            try:
                yield from body
            finally:
                if hasattr(body, "close"):  # A refusal's body is a list.
                    body.close()

    app = flask.Flask(__name__)
    for view in views(partial(Gate, app)):
        add(view)
    worker = Worker()
    return watched


def asgi() -> Callable[..., Any]:
    from fastapi import FastAPI, Response

    from sluicegate.fastapi import Gate

    def add(view: View) -> None:
        @app.get(view.path)
        @view.limit
        async def respond() -> Response:
            await asyncio.sleep(view.pause)
            blocks = view.route == "operated"
            return Response(*(await asyncio.to_thread(view.work) if blocks else view.work()))

    async def watched(scope: Any, receive: Any, send: Any) -> None:
        with worker.serving():
            await app(scope, receive, send)

    app = FastAPI()
    for view in views(partial(Gate, app)):
        add(view)
    worker = Worker()
    return watched
