"""An adapter for requests that keeps to a rate, and heeds what servers say about theirs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter
from requests.utils import rewind_body

from sluicegate._client._native import Policy
from sluicegate._client.exchange import DEADLINE, TRIES, Deadline, Exchange, policy_for
from sluicegate._drive.blocking import without_waiting
from sluicegate._native import Limiter

__all__ = ["Adapter"]


class Adapter(HTTPAdapter):
    """For `session.mount(...)`. Each host has a budget of `rate`."""

    __attrs__ = [*HTTPAdapter.__attrs__, "_policy"]  # noqa: RUF012
    """What requests pickles."""

    def __init__(
        self,
        rate: str | Limiter,
        *,
        tries: int = TRIES,
        deadline: Deadline = DEADLINE,
        **options: Any,
    ) -> None:
        """`options` are those of `HTTPAdapter`.

        A request goes out at most `tries` times, and no wait ends more than `deadline` seconds
        after the call began.
        """
        self._policy = policy_for(rate, tries, deadline)
        super().__init__(**options)

    def send(
        self, request: PreparedRequest, stream: bool = False, *args: Any, **kwargs: Any
    ) -> Response:
        send = partial(super().send, request, stream, *args, **kwargs)
        return without_waiting(_Exchange(self._policy, request, send, stream).run())


class _Exchange(Exchange[Response]):
    def __init__(
        self, policy: Policy, request: PreparedRequest, send: Callable[[], Response], stream: bool
    ) -> None:
        has_key = bool(request.headers.get("Idempotency-Key"))
        super().__init__(policy, request.method or "", request.url or "", has_key)
        self._request, self._send, self._is_streamed = request, send, stream

    async def send(self) -> Response:
        return self._send()

    def rewind(self) -> bool:
        if not isinstance(self._request.body, str | bytes | bytearray | None):
            try:
                rewind_body(self._request)
            except (OSError, ValueError):  # It is no file, or cannot seek, or was closed.
                return False
        return True

    async def discard(self, response: Response) -> None:
        response.close()

    def release_on_close(self, response: Response) -> bool:
        if not self._is_streamed:
            _ = response.content  # As the session is about to.
            return False
        release_conn = response.raw.release_conn

        def release_both() -> None:
            try:
                release_conn()
            finally:
                without_waiting(self.release())

        # It is called on closing, at the end of the body, and when reading fails.
        response.raw.release_conn = release_both  # type: ignore[method-assign]
        return True
