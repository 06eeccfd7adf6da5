"""`limiter.aio`."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from sluicegate._drive.awaiting import Background, Lazy, drive_async, finish_async
from sluicegate._drive.pipelines import in_thread
from sluicegate._host import copies

if TYPE_CHECKING:
    from sluicegate._native import Decision, Limiter, Reservation, _Key, _Timeout


class AsyncLimiter:
    """A limiter's methods as coroutines. They share its usage, and belong to no event loop."""

    __slots__ = ("_class", "_entered", "_is_remote", "_limiter")

    def __init__(
        self, limiter: Limiter, cls: type[Limiter], is_remote: bool, has_slots: bool
    ) -> None:
        """`limiter` is a plain twin of the user's own, whose class is `cls`."""
        self._limiter, self._class = limiter, cls
        self._entered: list[AsyncReservation] | None = [] if has_slots else None
        self._is_remote = is_remote

    def __reduce__(self) -> tuple[Any, ...]:
        return copies.reduce_aio(self._limiter, self._class)

    async def consume(self, tokens: float = 1, key: _Key | None = None, **alias: float) -> bool:
        """Spends the tokens if they fit. `tokens_to_consume=` is another spelling."""
        if alias:
            tokens = self._limiter._tokens_of(*(() if tokens == 1 else (tokens,)), **alias)
        if self._is_remote:
            return await drive_async(self._limiter._start_taking(tokens, key))
        return self._limiter.consume(tokens, key)

    async def allow(self, key: _Key | None = None) -> bool:
        """Spends one token for this key if it fits."""
        if self._is_remote:
            return await drive_async(self._limiter._start_taking(1, key))
        return self._limiter.allow(key)

    is_allowed = allow

    async def consume_many(self, keys: Iterable[_Key | None], tokens: float = 1) -> list[bool]:
        """`consume` for each key in turn."""
        consume = self._limiter.consume_many
        return await in_thread(consume, keys, tokens) if self._is_remote else consume(keys, tokens)

    async def decide(self, tokens: float = 1, key: _Key | None = None) -> Decision:
        """`consume`, with the details."""
        if self._is_remote:
            return await drive_async(self._limiter._start_deciding(tokens, key))
        return self._limiter.decide(tokens, key)

    async def peek(self, tokens: float = 1, key: _Key | None = None) -> Decision:
        """Says whether the tokens would fit. Spends nothing."""
        if self._is_remote:
            return await drive_async(self._limiter._start_peeking(tokens, key))
        return self._limiter.peek(tokens, key)

    async def acquire(
        self, tokens: float = 1, key: _Key | None = None, timeout: _Timeout = None
    ) -> bool:
        """Waits its turn, and spends the tokens. False at once if the turn lies past `timeout`."""
        started: Any = self._limiter._start_acquiring(tokens, key, timeout)
        return started is True or await drive_async(started)

    def reserve(
        self, tokens: float = 1, key: _Key | None = None, timeout: _Timeout = 0
    ) -> Reserving:
        """Takes the tokens and any slot, or raises `RateLimitExceeded`. Await it, or enter it."""
        return Reserving(partial(self._reserve, tokens, key, timeout))

    async def _reserve(
        self, tokens: float, key: _Key | None, timeout: _Timeout
    ) -> AsyncReservation:
        started = self._limiter._start_reserving(tokens, key, timeout)
        return AsyncReservation(await drive_async(started))

    async def reset(self, key: _Key | None = None) -> None:
        """Forgets this key's usage."""
        await finish_async(self._limiter._start_resetting(key))

    async def override(self, key: _Key | None, rate: str | None) -> None:
        """Gives one key its own rate in every process. `None` ends that."""
        await finish_async(self._limiter._start_overriding(key, rate))

    async def __aenter__(self) -> None:
        if (started := self._limiter._start_entering()) is not True:
            reservation = await drive_async(started)
            if self._entered is not None:
                # As in `with`, the slots that a fallback granted are freed first.
                place = len(self._entered) if reservation.decision.degraded else 0
                self._entered.insert(place, AsyncReservation(reservation))

    async def __aexit__(self, *_exception: object) -> None:
        if self._entered is not None:
            await self._entered.pop().release()


class AsyncReservation:
    """A `Reservation` that never blocks the event loop."""

    def __init__(self, reservation: Reservation) -> None:
        self._reservation = reservation
        self._settling: Background | None = None
        self.decision = reservation.decision

    def settle(self, actual: float) -> Lazy[None]:
        """Books the true cost: a debt if it is more than was reserved, and else a refund.

        It counts whether or not it is awaited. Awaiting it, or leaving the block, waits until the
        store has it.
        """
        if task := self._reservation._start_settling(actual):
            self._settling = Background(task)
        return Lazy(self._settled)

    async def _settled(self) -> None:
        if self._settling is not None:
            await self._settling.result()

    async def release(self) -> None:
        """Frees the concurrency slots, as leaving an `async with` block does."""
        try:
            await self._settled()
        finally:
            await finish_async(self._reservation._start_releasing())

    async def __aenter__(self) -> AsyncReservation:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.release()


class Reserving(Lazy[AsyncReservation]):
    """A coroutine that `async with` also takes."""

    async def __aenter__(self) -> AsyncReservation:
        self._entered = await self._function()
        return self._entered

    async def __aexit__(self, *_exception: object) -> None:
        await self._entered.release()
