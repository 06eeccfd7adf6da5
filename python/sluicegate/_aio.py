"""`limiter.aio`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable

    from sluicegate._native import Decision, Limiter, _Key


class AsyncLimiter:
    """A limiter's methods as coroutines. They share its usage, and belong to no event loop."""

    __slots__ = ("_limiter",)

    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter

    async def consume(self, tokens: float = 1, key: _Key | None = None, **alias: float) -> bool:
        """Spends the tokens if they fit. `tokens_to_consume=` is another spelling."""
        if alias and tokens == 1:
            return self._limiter.consume(key=key, **alias)
        return self._limiter.consume(tokens, key, **alias)

    async def allow(self, key: _Key | None = None) -> bool:
        """Spends one token for this key if it fits."""
        return self._limiter.allow(key)

    is_allowed = allow

    async def consume_many(self, keys: Iterable[_Key | None], tokens: float = 1) -> list[bool]:
        """`consume` for each key in turn."""
        return self._limiter.consume_many(keys, tokens)

    async def decide(self, tokens: float = 1, key: _Key | None = None) -> Decision:
        """`consume`, with the details."""
        return self._limiter.decide(tokens, key)

    async def peek(self, tokens: float = 1, key: _Key | None = None) -> Decision:
        """Says whether the tokens would fit. Spends nothing."""
        return self._limiter.peek(tokens, key)

    async def reset(self, key: _Key | None = None) -> None:
        """Forgets this key's usage."""
        self._limiter.reset(key)
