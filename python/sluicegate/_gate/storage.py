"""Where a gate keeps usage. By default that is memory which its app's workers share."""

from __future__ import annotations

import atexit
import contextlib
import glob
import hashlib
import itertools
import json
import logging
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

from sluicegate._gate import process
from sluicegate._native import (
    Adaptive,
    Board,
    ManualClock,
    Monitor,
    Store,
    StoreError,
    remove_if_unused,
    shared_path_prefixes,
)

if TYPE_CHECKING:
    from sluicegate._native import _Key, _OnError

# The digit is the format version, so that workers of two releases never meet in one file.
_STORE_NAME = "running-app-1{}.{}.{}.{}"
_ANY_STORE_NAME = "running-app-[0-9]*.[0-9]*.[0-9]*.[0-9]*"

NOTICE = "limit "
"""What a `Notice` starts with on a board."""

_Parts = tuple[str | int, ...]

_apps_made: defaultdict[tuple[str, ...], Iterator[int]] = defaultdict(itertools.count)

test_clock: ManualClock | None = None
"""While a test has set this, every gate follows it, in memory of that test's own."""


class Storage:
    """A gate's storage options, checked."""

    def __init__(
        self,
        url: object,
        name: str | None,
        clock: Callable[[], float] | None,
        on_error: _OnError,
        adaptive: Adaptive | None = None,
    ) -> None:
        if not isinstance(adaptive, Adaptive | None):
            raise TypeError(
                f"adaptive must be a sluicegate.Adaptive, not {type(adaptive).__name__}"
            )
        self.adaptive = adaptive
        if url is None and clock is None:
            url = os.environ.get("SLUICEGATE_STORE", "").strip() or None
        self.ends_with_the_app = url is None and clock is None
        self.clock = clock
        self.url = url
        self._prefix = () if name is None else (name,)
        self._on_error = on_error
        self._checked = self._open()  # Bad options need not wait for an app.

    def for_app(self, app_name: str, file: str = "") -> Space:
        """Each call is for another app, which in a store of no lasting name starts fresh."""
        # Every worker makes the same apps in the same order, from the same files.
        origin = (_calling_file(), file, app_name, *self._prefix)
        if not self.ends_with_the_app:
            app = (*origin, "lasting", next(_apps_made[(*origin, "lasting")]))
            return Space(self, self._open(), self._prefix, app)
        store = _running_app_store(process.master(), file, self._on_error)
        app = (*origin, next(_apps_made[origin]))
        return Space(self, store, app, app)

    def _open(self) -> Store:
        return Store(store=self.url, clock=self.clock, on_error=self._on_error)


class Space:
    """One app's part of a store, and of the board on which its workers count."""

    def __init__(self, storage: Storage, store: Store, prefix: _Parts, app: _Parts) -> None:
        self._storage = storage
        self._store = store
        self._prefix = prefix
        self._app = app
        self._master = process.master()
        self._for_test: tuple[ManualClock, Store, Monitor] | None = None

    def locate(self, limit: _Key) -> tuple[Store, _Key]:
        """The store for a limit, and what it is called there."""
        if test := self._in_test():
            return test[1], limit
        if self._storage.ends_with_the_app and process.is_test_worker():
            return self._store, (self._prefix, os.getpid(), limit)
        return self._store, (self._prefix, limit) if self._prefix else limit

    @property
    def monitor(self) -> Monitor:
        return test[2] if (test := self._in_test()) else self._monitor

    def announce(self, name: str, rate: str | None, algorithm: str | None, is_global: bool) -> None:
        url = self._storage.url
        store = "" if url is None else fingerprint(str(url).strip())
        notice = Notice(name, self.locate(name)[1], store, rate, algorithm, is_global)
        self._board.post(NOTICE + json.dumps(notice))

    @cached_property
    def _board(self) -> Board:
        is_private = self._storage.url is None and not self._storage.ends_with_the_app
        return Board() if is_private else _running_app_board(self._master)

    @cached_property
    def _monitor(self) -> Monitor:
        app = (self._app, os.getpid()) if process.is_test_worker() else self._app
        return Monitor(self._store, self._board, f"{fingerprint(app)} ", self._storage.adaptive)

    def _in_test(self) -> tuple[ManualClock, Store, Monitor] | None:
        if test_clock is None:
            return None
        if self._for_test is None or self._for_test[0] is not test_clock:
            store = Store(clock=self._storage.clock or test_clock)
            self._for_test = test_clock, store, Monitor(store, Board(), "", self._storage.adaptive)
        return self._for_test


class Notice(NamedTuple):
    """What a running app says of one of its named limits."""

    name: str
    identity: _Key
    store: str
    """The fingerprint of its store, or empty for the app's own shared memory."""
    rate: str | None
    algorithm: str | None
    is_global: bool | None
    """Whether its key is `everyone`, if that is known."""


def fingerprint(value: object) -> str:
    """A store's URL may hold a password."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def running_apps() -> Iterator[tuple[process.Process, str]]:
    """The master of each of this user's apps on this machine, and its shared memory's URL."""
    for prefix, path, master in _app_files():
        if path == prefix + _STORE_NAME.format("", *master) and master.is_seen_running():
            yield master, f"shared://{path.removeprefix(prefix)}"


def _calling_file() -> str:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    outside = (f for f in frames if f.f_globals.get("__name__", "").split(".")[0] != "sluicegate")
    return next((frame.f_code.co_filename for frame in outside), "")


@cache
def _running_app_store(master: process.Process, file: str, on_error: _OnError) -> Store:
    name = _STORE_NAME.format(file, *master)
    _remove_stores_of_ended_apps(but=name)
    try:
        store = Store(store=f"shared://{name}", on_error=on_error)
    except StoreError as error:
        logging.getLogger("sluicegate").warning("each worker counts by itself: %s", error)
        return Store(on_error=on_error)
    atexit.register(_remove_own_store, master, name)
    return store


@cache
def _running_app_board(master: process.Process) -> Board:
    try:
        return Board(_running_app_store(master, "", "local"))
    except StoreError as error:
        logging.getLogger("sluicegate").warning("each worker has metrics of its own: %s", error)
        return Board()


def _app_files() -> Iterator[tuple[str, str, process.Process]]:
    for prefix in shared_path_prefixes():
        for path in glob.glob(glob.escape(prefix) + _ANY_STORE_NAME):
            if all(map(str.isdecimal, numbers := path.split(".")[-3:])):
                yield prefix, path, process.Process(*map(int, numbers))


def _remove_stores_of_ended_apps(but: str) -> None:
    for prefix, path, master in _app_files():
        # Another app may be removing it too, and a stranger's file is not ours to judge.
        with contextlib.suppress(OSError):
            if path != prefix + but and not master.is_seen_running():
                remove_if_unused(path)


def _remove_own_store(master: process.Process, name: str) -> None:
    for prefix in shared_path_prefixes() if os.getpid() == master.pid else ():
        with contextlib.suppress(OSError):
            os.unlink(prefix + name)
