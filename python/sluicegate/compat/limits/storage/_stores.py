"""From a storage's URI to one of our stores, and calling a storage from a coroutine."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from sluicegate._gate.storage import Storage as GateStorage
from sluicegate._native import Store
from sluicegate.compat._native import Ledger

from ..errors import ConfigurationError
from .base import AnyStorage

Result = TypeVar("Result")

_CLOCK = (time, "time")


class Opened(NamedTuple):
    ledger: Ledger
    may_block: bool = False


def open_uri(uri: str, options: dict[str, Any]) -> Opened:
    scheme = uri.partition(":")[0].lower()
    if scheme not in ("memory", "shared"):
        raise ConfigurationError(
            f'{scheme}:// storage is not supported yet; use "memory://" or "shared://name"'
        )
    _check_local_options(f"{scheme}://", options, "max_memory")
    max_memory = options.get("max_memory")
    try:
        if scheme == "memory":
            return Opened(Ledger(Store(max_memory=max_memory), _CLOCK, roster=True))
        store = Store(store=uri, max_memory=max_memory, on_error="raise")
    except ValueError as error:
        raise ConfigurationError(str(error)) from None
    return Opened(Ledger(store, _CLOCK, name=("compat", "limits"), shared=True))


def open_for_app(app_name: str, options: dict[str, Any]) -> Opened:
    """What a gate with no store would use: memory that the app's workers share."""
    _check_local_options("the default", options)
    space = GateStorage(None, None, None, "local").for_app(f"limits of {app_name}")
    store, name = space.locate(("compat", "limits"))
    return Opened(Ledger(store, _CLOCK, name=name, shared=True))


def _check_local_options(storage: str, options: dict[str, Any], *known: str) -> None:
    # A local store never makes its caller wait for a server, so any time-out is met.
    if unknown := [name for name in options if name not in known and "timeout" not in name]:
        raise ConfigurationError(f"{storage} storage has no option {unknown[0]!r}")


async def call_storage(
    storage: AnyStorage, work: Callable[..., Result], *args: Any, **kwargs: Any
) -> Result:
    """Does `work`, which uses a sync storage, without holding up the event loop."""
    if storage._may_block and asyncio._get_running_loop():
        return await asyncio.to_thread(work, *args, **kwargs)
    return work(*args, **kwargs)
