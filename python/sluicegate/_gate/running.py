"""The memory that a running app's workers share, and finding it from outside the app."""

from __future__ import annotations

import atexit
import contextlib
import glob
import hashlib
import logging
import os
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from sluicegate._gate import process
from sluicegate._native import Board, Store, StoreError, remove_if_unused, shared_path_prefixes

if TYPE_CHECKING:
    from sluicegate._native import _Key, _OnError

# It stays the same from release to release, so that usage lasts through a reload that upgrades.
_STORE_NAME = "running-app-1{}.{}.{}.{}"
_ANY_STORE_NAME = "running-app-[0-9]*.[0-9]*.[0-9]*.[0-9]*"

NOTICE = "limit "
"""What a `Notice` starts with on a board."""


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
    file: str = ""
    """Which of the app's files it is in, if it is in the app's own shared memory."""


def fingerprint(value: object) -> str:
    """A store's URL may hold a password."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def url_of(master: process.Process, file: str = "") -> str:
    return f"shared://{_STORE_NAME.format(file, *master)}"


def running_apps() -> Iterator[process.Process]:
    """The master of each of this user's apps on this machine."""
    for prefix, path, master in _app_files():
        if path == prefix + _STORE_NAME.format("", *master) and master.is_seen_running():
            yield master


@cache
def store_of(
    master: process.Process, file: str, on_error: _OnError, max_memory: int | None
) -> Store:
    name = _STORE_NAME.format(file, *master)
    _remove_stores_of_ended_apps(but=name)
    try:
        store = Store(store=url_of(master, file), on_error=on_error, max_memory=max_memory)
    except StoreError as error:
        logging.getLogger("sluicegate").warning("each worker counts by itself: %s", error)
        return Store(on_error=on_error, max_memory=max_memory)
    atexit.register(_remove_own_store, master, name)
    return store


@cache
def board_of(master: process.Process) -> Board:
    return board_beside(store_of(master, "", "local", None))


def board_beside(store: Store) -> Board:
    try:
        return Board(store)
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
        # A file of an earlier format has a successor beside it.
        for path in [prefix + name, *glob.glob(glob.escape(prefix + name) + "@*")]:
            with contextlib.suppress(OSError):
                os.unlink(path)
