"""Transports for httpx and httpx2 that keep to a rate, and heed what servers say about theirs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Any

from sluicegate._client._native import Policy
from sluicegate._client.exchange import DEADLINE, TRIES, Deadline, Exchange, policy_for
from sluicegate._client.libraries import LIBRARIES, library_of, of_each
from sluicegate._drive.awaiting import drive_async, finish_async
from sluicegate._drive.blocking import without_waiting
from sluicegate._native import Limiter, Task

__all__ = ["AsyncTransport", "Transport"]

_BaseTransport: Any = of_each("BaseTransport")
_AsyncBaseTransport: Any = of_each("AsyncBaseTransport")
_SyncByteStream: Any = of_each("SyncByteStream")
_AsyncByteStream: Any = of_each("AsyncByteStream")


class _Wrapper:
    _client_class: str
    _handler: str

    def __init__(
        self,
        rate: str | Limiter,
        transport: Any = None,
        *,
        tries: int = TRIES,
        deadline: Deadline = DEADLINE,
    ) -> None:
        """Sends through `transport`, or else as a plain client would, proxies included.

        A request goes out at most `tries` times, and no wait ends more than `deadline` seconds
        after the call began.
        """
        self._policy = policy_for(rate, tries, deadline)
        self._transport = transport
        if transport is None:
            self._make_clients()
        elif not hasattr(transport, self._handler):
            given = type(transport).__name__
            raise TypeError(f"transport must be one for httpx.{self._client_class}, not {given}")

    def _make_clients(self) -> None:
        self._clients = {each: getattr(each, self._client_class)() for each in LIBRARIES}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_clients"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._transport is None:
            self._make_clients()

    def _transport_for(self, request: Any) -> Any:
        if self._transport is not None:
            return self._transport
        # Only a client reads the environment's proxies, and not once it is given a transport.
        return self._clients[library_of(request)]._transport_for_url(request.url)

    def _wrapped(self) -> list[Any]:
        return [*self._clients.values()] if self._transport is None else [self._transport]


class Transport(_Wrapper, _BaseTransport):  # type: ignore[misc]
    """For `httpx.Client(transport=...)`. Each host has a budget of `rate`."""

    _client_class, _handler = "Client", "handle_request"

    def handle_request(self, request: Any) -> Any:
        return without_waiting(_Exchange(self._policy, self._transport_for(request), request).run())

    def __enter__(self) -> Transport:
        if self._transport is not None:
            self._transport.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        for wrapped in self._wrapped():
            wrapped.__exit__(*exception)

    def close(self) -> None:
        for wrapped in self._wrapped():
            wrapped.close()


class AsyncTransport(_Wrapper, _AsyncBaseTransport):  # type: ignore[misc]
    """For `httpx.AsyncClient(transport=...)`. Each host has a budget of `rate`."""

    _client_class, _handler = "AsyncClient", "handle_async_request"

    async def handle_async_request(self, request: Any) -> Any:
        return await _AsyncExchange(self._policy, self._transport_for(request), request).run()

    async def __aenter__(self) -> AsyncTransport:
        if self._transport is not None:
            await self._transport.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        for wrapped in self._wrapped():
            await wrapped.__aexit__(*exception)

    async def aclose(self) -> None:
        for wrapped in self._wrapped():
            await wrapped.aclose()


class _Exchange(Exchange[Any]):
    def __init__(self, policy: Policy, transport: Any, request: Any) -> None:
        has_key = bool(request.headers.get("Idempotency-Key"))
        super().__init__(policy, request.method, str(request.url), has_key)
        self._transport, self._request = transport, request
        self._is_repeatable = _is_repeatable(request)

    async def send(self) -> Any:
        return self._transport.handle_request(self._request)

    def rewind(self) -> bool:
        return self._is_repeatable

    async def discard(self, response: Any) -> None:
        response.close()

    def release_on_close(self, response: Any) -> bool:
        if not response.is_closed:
            response.stream = _HoldingStream(response.stream, self)
        return not response.is_closed


class _AsyncExchange(_Exchange):
    async def wait_for(self, task: Task[None] | None) -> None:
        await drive_async(task)

    async def release(self) -> None:
        await finish_async(self._call.release())

    async def send(self) -> Any:
        return await self._transport.handle_async_request(self._request)

    async def discard(self, response: Any) -> None:
        await response.aclose()


def _is_repeatable(request: Any) -> bool:
    """Whether the body is in memory, or a form whose files httpx rewinds by itself."""
    if isinstance(request.stream, library_of(request).ByteStream):
        return True
    fields = getattr(request.stream, "fields", None)
    return fields is not None and all(
        isinstance(file, str | bytes) or (hasattr(file, "seekable") and file.seekable())
        for file in (getattr(field, "file", b"") for field in fields)
    )


class _HoldingStream(_SyncByteStream, _AsyncByteStream):  # type: ignore[misc]
    """A response's body, which holds a slot until it is closed."""

    def __init__(self, stream: Any, exchange: _Exchange) -> None:
        self._stream, self._exchange = stream, exchange

    def __iter__(self) -> Iterator[bytes]:
        yield from self._stream

    def __aiter__(self) -> AsyncIterator[bytes]:
        chunks: AsyncIterator[bytes] = aiter(self._stream)
        return chunks

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            without_waiting(self._exchange.release())

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            await self._exchange.release()
