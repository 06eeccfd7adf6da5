"""Where a gate keeps usage. By default that is memory which its app's workers share."""

from __future__ import annotations

import itertools
import json
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from sluicegate._gate import process, running
from sluicegate._gate.running import NOTICE, Notice, fingerprint
from sluicegate._native import (
    Adaptive,
    Board,
    ManualClock,
    Monitor,
    Store,
)

if TYPE_CHECKING:
    from sluicegate._native import _Key, _OnError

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
        max_memory: int | None = None,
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
        self.max_memory = max_memory
        self._prefix = () if name is None else (name,)
        self._on_error = on_error
        self._checked = self._open()  # Bad options need not wait for an app.
        # A file has one size, so gates share one only if they ask for the same.
        self.file = "" if max_memory is None else f"-{int(max_memory)}"

    def for_app(self, app_name: str, file: str = "") -> Space:
        """Each call is for another app, which in a store of no lasting name starts fresh."""
        # Every worker makes the same apps in the same order, from the same files.
        if not self.ends_with_the_app:
            nth = next(_apps_made[(fingerprint(self.url), app_name, *self._prefix)])
            return Space(self, self._open(), self._prefix, (app_name, *self._prefix, nth))
        origin = (_calling_file(), file, app_name, *self._prefix)
        master = process.master()
        store = running.store_of(master, file + self.file, self._on_error, self.max_memory)
        app = (*origin, next(_apps_made[origin]))
        return Space(self, store, app, app)

    def _open(self) -> Store:
        return Store(
            store=self.url, clock=self.clock, on_error=self._on_error, max_memory=self.max_memory
        )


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
        notice = Notice(
            name, self.locate(name)[1], store, rate, algorithm, is_global, self._storage.file
        )
        self._own_board.post(NOTICE + json.dumps(notice))

    @cached_property
    def _own_board(self) -> Board:
        is_private = self._storage.url is None and not self._storage.ends_with_the_app
        return Board() if is_private else running.board_of(self._master)

    @cached_property
    def _monitor(self) -> Monitor:
        app = (self._app, os.getpid()) if process.is_test_worker() else self._app
        # Servers that are started one by one have only their store in common.
        is_beside = self._storage.url is not None and self._store.has_a_file
        board = running.board_beside(self._store) if is_beside else self._own_board
        return Monitor(self._store, board, f"{fingerprint(app)} ", self._storage.adaptive)

    def _in_test(self) -> tuple[ManualClock, Store, Monitor] | None:
        if test_clock is None:
            return None
        if self._for_test is None or self._for_test[0] is not test_clock:
            store = Store(
                clock=self._storage.clock or test_clock, max_memory=self._storage.max_memory
            )
            self._for_test = test_clock, store, Monitor(store, Board(), "", self._storage.adaptive)
        return self._for_test


def _calling_file() -> str:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    outside = (f for f in frames if f.f_globals.get("__name__", "").split(".")[0] != "sluicegate")
    return next((frame.f_code.co_filename for frame in outside), "")
