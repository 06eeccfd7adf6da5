"""Where a gate keeps usage. By default that is memory which its app's workers share."""

from __future__ import annotations

import atexit
import contextlib
import glob
import itertools
import logging
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from sluicegate._gate import process
from sluicegate._native import (
    ManualClock,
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
    ) -> None:
        if url is None and clock is None:
            url = os.environ.get("SLUICEGATE_STORE", "").strip() or None
        self.ends_with_the_app = url is None and clock is None
        self.clock = clock
        self._url = url
        self._prefix = () if name is None else (name,)
        self._on_error = on_error
        self._checked = self._open()  # Bad options need not wait for an app.

    def for_app(self, app_name: str, file: str = "") -> Space:
        """Each call is for another app, which in a store of no lasting name starts fresh."""
        if not self.ends_with_the_app:
            return Space(self, self._open(), self._prefix)
        # Every worker makes the same apps in the same order, from the same files.
        origin = (_calling_file(), file, app_name, *self._prefix)
        store = _running_app_store(process.master(), file, self._on_error)
        return Space(self, store, (*origin, next(_apps_made[origin])))

    def _open(self) -> Store:
        return Store(store=self._url, clock=self.clock, on_error=self._on_error)


class Space:
    """One app's part of a store."""

    def __init__(self, storage: Storage, store: Store, prefix: tuple[str | int, ...]) -> None:
        self._storage = storage
        self._store = store
        self._prefix = prefix
        self._for_test: tuple[ManualClock, Store] | None = None

    def locate(self, limit: _Key) -> tuple[Store, _Key]:
        """The store for a limit, and what it is called there."""
        if test_clock is not None:
            if self._for_test is None or self._for_test[0] is not test_clock:
                self._for_test = test_clock, Store(clock=self._storage.clock or test_clock)
            return self._for_test[1], limit
        if self._storage.ends_with_the_app and process.is_test_worker():
            return self._store, (self._prefix, os.getpid(), limit)
        return self._store, (self._prefix, limit) if self._prefix else limit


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


def _remove_stores_of_ended_apps(but: str) -> None:
    for prefix in shared_path_prefixes():
        for path in glob.glob(glob.escape(prefix) + _ANY_STORE_NAME):
            # Another app may be removing it too, and a stranger's file is not ours to judge.
            with contextlib.suppress(OSError, ValueError):
                master = process.Process(*map(int, path.split(".")[-3:]))
                if path != prefix + but and not master.is_seen_running():
                    remove_if_unused(path)


def _remove_own_store(master: process.Process, name: str) -> None:
    for prefix in shared_path_prefixes() if os.getpid() == master.pid else ():
        with contextlib.suppress(OSError):
            os.unlink(prefix + name)
