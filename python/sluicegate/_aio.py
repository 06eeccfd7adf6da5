"""`limiter.aio`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from sluicegate._errands import call, in_thread

if TYPE_CHECKING:
    from sluicegate._native import Decision, Limiter, _Key


class AsyncLimiter:
    """A limiter's methods as coroutines. They share its usage, and belong to no event loop."""

    __slots__ = ("_is_remote", "_limiter")

    def __init__(self, limiter: Limiter, is_remote: bool) -> None:
        self._limiter = limiter
        self._is_remote = is_remote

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

    async def reset(self, key: _Key | None = None) -> None:
        """Forgets this key's usage."""
        await call(self._limiter.reset, key)
