"""A limiter as a decorator."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any

from sluicegate._native import Limiter


def throttled(limiter: Limiter, function: Callable[..., Any]) -> Callable[..., Any]:
    """`@limiter`. A generator waits when it is first advanced, and holds its slot to the end."""
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"a limiter decorates a function, not {type(function).__name__}")

    def plain(*args: Any, **kwargs: Any) -> Any:
        with limiter:
            return function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with limiter:
            return (yield from function(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        async with limiter:
            return await function(*args, **kwargs)

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with limiter, contextlib.aclosing(function(*args, **kwargs)) as items:
            async for item in items:
                yield item

    kinds: list[tuple[Callable[[object], bool], Callable[..., Any]]] = [
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isasyncgenfunction, async_generator),
        (inspect.isgeneratorfunction, generator),
    ]
    forms = function, type(function).__call__
    wrapper = next((wrapper for is_kind, wrapper in kinds if any(map(is_kind, forms))), plain)
    return functools.wraps(function)(wrapper)
