"""`limiter.aio`."""

from __future__ import annotations

from collections.abc import Coroutine, Generator, Iterable
from typing import TYPE_CHECKING, Any

from sluicegate._errands import call, finishing, in_thread
from sluicegate._waiting import wait_async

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
        from sluicegate._host import copies

        return copies.reduce_aio(self._limiter, self._class)

    async def consume(self, tokens: float = 1, key: _Key | None = None, **alias: float) -> bool:
        """Spends the tokens if they fit. `tokens_to_consume=` is another spelling."""
        if alias:
            given = () if tokens == 1 else (tokens,)
            return await call(self._limiter.consume, *given, key=key, **alias)
        consume = self._limiter.consume
        return await call(consume, tokens, key) if self._is_remote else consume(tokens, key)

    async def allow(self, key: _Key | None = None) -> bool:
        """Spends one token for this key if it fits."""
        return await call(self._limiter.allow, key) if self._is_remote else self._limiter.allow(key)

    is_allowed = allow

    async def consume_many(self, keys: Iterable[_Key | None], tokens: float = 1) -> list[bool]:
        """`consume` for each key in turn."""
        consume = self._limiter.consume_many
        return await in_thread(consume, keys, tokens) if self._is_remote else consume(keys, tokens)

    async def decide(self, tokens: float = 1, key: _Key | None = None) -> Decision:
        """`consume`, with the details."""
        decide = self._limiter.decide
        return await call(decide, tokens, key) if self._is_remote else decide(tokens, key)

    async def peek(self, tokens: float = 1, key: _Key | None = None) -> Decision:
        """Says whether the tokens would fit. Spends nothing."""
        peek = self._limiter.peek
        return await call(peek, tokens, key) if self._is_remote else peek(tokens, key)

    async def acquire(
        self, tokens: float = 1, key: _Key | None = None, timeout: _Timeout = None
    ) -> bool:
        """Waits its turn, and spends the tokens. False at once if the turn lies past `timeout`."""
        waiter = self._limiter._acquiring(tokens, key, timeout)
        return waiter is None or await wait_async(waiter, self._is_remote)

    def reserve(
        self, tokens: float = 1, key: _Key | None = None, timeout: _Timeout = 0
    ) -> Reserving:
        """Takes the tokens and any slot, or raises `RateLimitExceeded`. Await it, or enter it."""
        return Reserving(self._reserve(tokens, key, timeout))

    async def _reserve(
        self, tokens: float, key: _Key | None, timeout: _Timeout
    ) -> AsyncReservation:
        if waiter := self._limiter._reserving(tokens, key, timeout):
            await wait_async(waiter, self._is_remote)
            return AsyncReservation(waiter.reservation(), self._is_remote)
        if not self._is_remote:
            return AsyncReservation(self._limiter.reserve(tokens, key, timeout), False)
        reserving = call(self._limiter.reserve, tokens, key, timeout)
        reservation = await finishing(reserving, lambda taken: call(taken.release))
        return AsyncReservation(reservation, True)

    async def reset(self, key: _Key | None = None) -> None:
        """Forgets this key's usage."""
        await call(self._limiter.reset, key)

    async def override(self, key: _Key | None, rate: str | None) -> None:
        """Gives one key its own rate in every process. `None` ends that."""
        await call(self._limiter.override, key, rate)

    async def __aenter__(self) -> None:
        if self._entered is not None:
            self._entered.append(await self._reserve(1, None, None))
        elif (waiter := self._limiter._acquiring(1, None, None)) and not await wait_async(
            waiter, self._is_remote
        ):
            waiter.reservation()  # Raises, with the decision.

    async def __aexit__(self, *_exception: object) -> None:
        if self._entered is not None:
            await self._entered.pop().release()


class AsyncReservation:
    """A `Reservation` whose methods are awaited."""

    def __init__(self, reservation: Reservation, is_remote: bool) -> None:
        self._reservation = reservation
        self._is_remote = is_remote
        self.decision = reservation.decision

    async def settle(self, actual: float) -> None:
        """Books the true cost: a debt if it is more than was reserved, and else a refund."""
        await self._book(call(self._reservation.settle, actual))

    async def release(self) -> None:
        """Frees the concurrency slots, as leaving an `async with` block does."""
        await self._book(call(self._reservation.release))

    async def _book(self, booking: Coroutine[Any, Any, None]) -> None:
        await (finishing(booking) if self._is_remote else booking)

    async def __aenter__(self) -> AsyncReservation:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.release()


class Reserving(Coroutine[Any, Any, AsyncReservation]):
    """A coroutine that `async with` also takes."""

    def __init__(self, coroutine: Coroutine[Any, Any, AsyncReservation]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, AsyncReservation]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> AsyncReservation:
        self._entered = await self._coroutine
        return self._entered

    async def __aexit__(self, *_exception: object) -> None:
        await self._entered.release()
