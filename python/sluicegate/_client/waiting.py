"""The two ways to wait, behind one interface, so that an exchange is written once."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from sluicegate import _errands
from sluicegate._aio import AsyncReservation
from sluicegate._native import Limiter, Reservation

Result = TypeVar("Result")


class Blocking:
    """Its coroutines block, and never suspend."""

    async def turn(self, limiter: Limiter, host: str, timeout: float | None) -> Turn:
        return BlockingTurn(limiter.reserve(1, host, timeout))

    async def call(self, method: Callable[[], Result]) -> Result:
        return method()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class BlockingTurn:
    def __init__(self, reservation: Reservation) -> None:
        self._reservation = reservation

    async def settle(self, actual: float) -> None:
        self._reservation.settle(actual)

    async def release(self) -> None:
        self._reservation.release()


class Awaiting:
    """On asyncio or Trio."""

    async def turn(self, limiter: Limiter, host: str, timeout: float | None) -> Turn:
        return await limiter.aio.reserve(1, host, timeout)

    call = staticmethod(_errands.call)

    async def sleep(self, seconds: float) -> None:
        if _errands.running_loop():
            return await asyncio.sleep(seconds)
        import anyio

        return await anyio.sleep(seconds)


Turn = BlockingTurn | AsyncReservation
