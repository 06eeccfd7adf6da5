"""From a storage's URI to one of our stores, and calling a storage from a coroutine."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import partial
from types import BuiltinFunctionType
from typing import Any, NamedTuple, TypeVar

from sluicegate._gate.storage import Space
from sluicegate._gate.storage import Storage as GateStorage
from sluicegate._native import Store
from sluicegate.compat._native import ClockedStore

from ..errors import ConfigurationError
from ._databases import database_store
from ._redis import redis_store
from .base import AnyStorage

Result = TypeVar("Result")

_CLOCK = (time, "time")


class OpenedStore(NamedTuple):
    clocked_store: ClockedStore
    may_block: bool = False


def open_uri(uri: str, options: dict[str, Any]) -> OpenedStore:
    scheme = uri.partition(":")[0].lower()
    options = dict(options)
    on_error = options.pop("on_error", "raise")
    try:
        if scheme.startswith(("redis", "valkey")):
            store = Store(store=redis_store(uri, options), on_error=on_error)
        elif scheme.startswith(("memcached", "mongodb")):
            store = Store(store=database_store(uri, options), on_error=on_error)
        else:
            _check_local_options(f"{scheme}://", options, "max_memory")
            store = Store(
                store=uri if scheme == "shared" else None,
                max_memory=options.get("max_memory"),
                on_error=on_error,
            )
    except (ValueError, TypeError, ImportError) as error:
        raise ConfigurationError(str(error)) from None
    if scheme == "memory":
        return OpenedStore(ClockedStore(store, _CLOCK, key_index=True))
    return OpenedStore(
        ClockedStore(store, _CLOCK, name=("compat", "limits"), shared=True), store.is_remote
    )


def space_for_app(app_name: str, options: Mapping[str, Any]) -> Space:
    """Returns memory that the app's workers share, as a gate with no store would use."""
    _check_local_options("the default", options)
    # It gets a file of its own, because it follows faked time and gates do not.
    return Space(GateStorage(None, None, None, "local"), app_name, suffix="-drop-in")


def open_in(space: Space) -> OpenedStore:
    store, name = space.locate(("compat", "limits"))
    return OpenedStore(ClockedStore(store, _CLOCK, name=name, shared=True), store.is_remote)


def _check_local_options(storage: str, options: Mapping[str, Any], *known: str) -> None:
    # A local store never makes its caller wait for a server, so any time-out is met.
    if unknown := [name for name in options if name not in known and "timeout" not in name]:
        raise ConfigurationError(f"{storage} storage has no option {unknown[0]!r}")


async def call_storage(
    storage: AnyStorage, work: Callable[..., Result], *args: Any, **kwargs: Any
) -> Result:
    """Does `work`, which uses a sync storage, without holding up the event loop."""
    if storage._may_block and asyncio._get_running_loop():
        return await asyncio.to_thread(call_on_thread, partial(work, *args, **kwargs))
    return work(*args, **kwargs)


def call_on_thread(work: Callable[..., Result], *args: Any, frames: int = 5) -> Result:
    """Calls `work` from a worker thread, in such a way that it sees a faked clock.

    freezegun gives the real time if one of the five nearest callers is in `threading`. Native code
    has no frames, so while the clock is faked this function adds enough of its own.
    """
    if frames > 1 and not isinstance(time.time, BuiltinFunctionType):
        return call_on_thread(work, *args, frames=frames - 1)
    return work(*args)
