"""A proxy that puts a loopback server at a distance."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import threading
import time


class DelayingProxy:
    """Each round trip through it takes `round_trip` seconds, and a new connection is held for
    `greeting` seconds more. Both can be changed at any time, and so can the `target` port."""

    def __init__(self, target: int, round_trip: float = 0, *, greeting: float = 0) -> None:
        self.target, self.round_trip, self.greeting = target, round_trip, greeting
        self.trips = 0
        """How often a client has spoken first, or after hearing from the server."""
        self.accepted = 0
        self.open = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()])
        self._thread.start()

    def __enter__(self) -> DelayingProxy:
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self._loop.close()

    async def _serve(self) -> None:
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._accept, relays := set())
        await self._stop.wait()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        await asyncio.sleep(0)  # A relay has to start before it can close its sockets.
        for relay in relays:
            relay.cancel()
        await asyncio.gather(*relays, return_exceptions=True)

    def _accept(self, relays: set[asyncio.Task[None]]) -> None:
        with contextlib.suppress(OSError):
            relays.add(relay := self._loop.create_task(self._relay(self._listener.accept()[0])))
            relay.add_done_callback(relays.discard)

    async def _relay(self, client: socket.socket) -> None:
        self.accepted += 1
        self.open += 1
        speakers: list[socket.socket] = []
        try:
            with client, socket.socket() as server, contextlib.suppress(OSError):
                for end in client, server:
                    end.setblocking(False)
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self._loop.sock_connect(server, ("127.0.0.1", self.target))
                # TCP's own handshake takes a round trip too.
                await asyncio.sleep(self.round_trip + self.greeting)
                await asyncio.gather(
                    self._carry(client, server, speakers, is_request=True),
                    self._carry(server, client, speakers, is_request=False),
                    return_exceptions=True,
                )
        finally:
            self.open -= 1

    async def _carry(
        self,
        source: socket.socket,
        sink: socket.socket,
        last_speaker: list[socket.socket],
        *,
        is_request: bool,
    ) -> None:
        """Reads on while earlier bytes are in flight, so that delays do not add up."""
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def read() -> None:
            with contextlib.suppress(OSError):
                while data := await self._loop.sock_recv(source, 1 << 16):
                    self.trips += is_request and last_speaker != [source]
                    last_speaker[:] = [source]
                    in_flight.put_nowait((time.monotonic() + self.round_trip / 2, data))
            in_flight.put_nowait((time.monotonic() + self.round_trip / 2, b""))

        async def write() -> None:
            with contextlib.suppress(OSError):
                while True:
                    due, data = await in_flight.get()
                    await asyncio.sleep(due - time.monotonic())
                    if not data:
                        return sink.shutdown(socket.SHUT_WR)
                    await self._loop.sock_sendall(sink, data)

        await asyncio.gather(read(), write(), return_exceptions=True)
