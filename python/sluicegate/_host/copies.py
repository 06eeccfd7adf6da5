"""Pickling and copying a limiter. The copy has the same budget as the original."""

from __future__ import annotations

import contextlib
import os
import socket
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sluicegate._host import groups, program
from sluicegate._native import Limiter, RedisTokenBucket, StoreError, shared_path_prefixes

_Digest = tuple[int, int]


class _Machine(NamedTuple):
    """Processes can share memory if they have the same user and the same folder for it."""

    name: str
    boot: str
    folder: int

    def is_same_as(self, other: _Machine) -> bool:
        # A folder's device number may change in a reboot.
        has_rebooted = self.boot and other.boot and self.boot != other.boot
        return self.name == other.name and bool(self.folder == other.folder or has_rebooted)


class _Recipe:
    """How to make a copy. Copying it changes nothing, but pickling it shares the usage."""

    def __init__(self, limiter: Limiter) -> None:
        self.limiter = limiter

    def __deepcopy__(self, memo: object) -> _Recipe:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        arguments, keywords = self.limiter._made_from()
        keywords = dict(keywords or {})
        _, file = keywords.pop("_copy_of", (None, None))
        if keywords.get("store") is None and keywords.get("clock") is None:
            program.share()
        elif "store" in keywords:
            keywords["store"] = _portable(keywords["store"])
        digest, own_file = self.limiter._whereabouts()
        return _Arrived, (arguments, keywords, digest, file or own_file, _this_machine())

    def read(self) -> tuple[tuple[object, ...], dict[str, object]]:
        arguments, keywords = self.limiter._made_from()
        return arguments, {"_copy_of": (self.limiter._whereabouts()[0], None), **(keywords or {})}


class _Arrived(NamedTuple):
    """A recipe that has been unpickled."""

    arguments: tuple[object, ...]
    keywords: dict[str, object]
    digest: _Digest
    file: str | None
    machine: _Machine

    def read(self) -> tuple[tuple[object, ...], dict[str, object]]:
        return self.arguments, {**self.keywords, "_copy_of": (self.digest, self._foreign_file())}

    def _foreign_file(self) -> str | None:
        """If the program that it came from has ended, the copy starts fresh in this one."""
        if self.file is None:
            return None
        if program.owns(self.file):
            return None
        if not self.machine.is_same_as(_this_machine()):
            raise StoreError(
                "this limiter has no store, so its usage stayed on the machine where it was "
                "pickled, for the user who pickled it; to share it more widely, give it a name= "
                'and a store=, such as store="redis://host"'
            )
        return self.file if program.is_running(self.file) else None


def reduce(limiter: Limiter) -> tuple[Any, ...]:
    get_state = getattr(limiter, "__getstate__", lambda: getattr(limiter, "__dict__", None))
    return _make, (type(limiter), _Recipe(limiter)), get_state()


def reduce_aio(limiter: Limiter, cls: type[Limiter]) -> tuple[Any, ...]:
    return _make_aio, (cls, _Recipe(limiter))


def _make_aio(cls: type[Limiter], recipe: _Recipe | _Arrived) -> object:
    return _make(cls, recipe).aio


def _make(cls: type[Limiter], recipe: _Recipe | _Arrived) -> Limiter:
    """A subclass's own `__new__` and `__init__` are skipped, as pickle skips `__init__`."""
    arguments, keywords = recipe.read()
    ours: Any = next(base for base in cls.__mro__ if base.__module__ == "sluicegate")
    if ours is RedisTokenBucket:
        arguments = (keywords.pop("store"), keywords.pop("name"), *arguments)
    copy: Limiter = ours.__new__(cls, *arguments, **keywords)
    return copy


def _portable(store: object) -> object:
    """A redis-py client cannot be pickled, but what we use of it can."""
    if isinstance(store, str | None):
        return store
    from sluicegate.stores import _as_store

    return _as_store(store)


@cache
def _this_machine() -> _Machine:
    def read(path: str) -> str:
        with contextlib.suppress(OSError):
            return groups.fingerprint(Path(path).read_bytes())
        return ""

    prefixes = shared_path_prefixes()
    folder = next(filter(os.path.isdir, map(os.path.dirname, prefixes)), os.sep)
    name = socket.gethostname(), read("/etc/machine-id"), os.path.basename(prefixes[0])
    boot = read("/proc/sys/kernel/random/boot_id")
    return _Machine(groups.fingerprint(name), boot, os.stat(folder).st_dev)
