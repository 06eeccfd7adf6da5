"""One request: wait for its turn, send it, heed the response, and perhaps go again."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import timedelta
from typing import Generic, Protocol, TypeVar
from urllib.parse import urlsplit

from sluicegate._client._native import OutgoingCall, Policy
from sluicegate._drive.blocking import drive
from sluicegate._native import Limiter, Task

TRIES = 5
DEADLINE = 300.0

Deadline = float | timedelta | None


class HasStatus(Protocol):
    @property
    def status_code(self) -> int: ...
    @property
    def headers(self) -> Mapping[str, str]: ...


Response = TypeVar("Response", bound=HasStatus)


def policy_for(rate: str | Limiter, tries: int, deadline: Deadline) -> Policy:
    if not isinstance(rate, str | Limiter):
        given = type(rate).__name__
        raise TypeError(f'rate must be a string such as "50/second" or a Limiter, not {given}')
    return Policy(Limiter(rate) if isinstance(rate, str) else rate, tries, deadline)


def host_of(url: str) -> str:
    """The key of a URL's budget: its host, with the port unless that is the scheme's own."""
    parts = urlsplit(url)
    host = re.sub(r"^.*@|\.(?=(:\d*)?$)", "", parts.netloc.lower())
    return host.removesuffix(":443" if parts.scheme in ("https", "wss") else ":80")


class Exchange(ABC, Generic[Response]):
    """A subclass speaks to one HTTP library. Where that is sync, no coroutine here suspends."""

    def __init__(self, policy: Policy, method: str, url: str, has_idempotency_key: bool) -> None:
        self._has_slots = policy.has_slots
        self._call = OutgoingCall(policy, host_of(url), method, has_idempotency_key)

    @abstractmethod
    async def send(self) -> Response: ...

    @abstractmethod
    def rewind(self) -> bool:
        """Makes the body ready to be sent again, and says whether it is."""

    @abstractmethod
    async def discard(self, response: Response) -> None: ...

    @abstractmethod
    def release_on_close(self, response: Response) -> bool:
        """Has the response call `release`. False if it is already complete."""

    async def wait_for(self, task: Task[None] | None) -> None:
        drive(task)

    async def release(self) -> None:
        drive(self._call.release())

    async def run(self) -> Response:
        while True:
            await self.wait_for(self._call.wait_for_turn())
            is_handed_on = False
            try:
                if (response := await self._try()) is not None:
                    is_handed_on = self._has_slots and self.release_on_close(response)
                    return response
            finally:
                if self._has_slots and not is_handed_on:
                    await self.release()

    async def _try(self) -> Response | None:
        """The response, unless the request is to go again."""
        call, response, is_final = self._call, await self.send(), False
        try:
            await self.wait_for(
                call.note_response(response.status_code, [*response.headers.items()])
            )
            is_final = not (call.plan_retry() and self.rewind())
        finally:
            if not is_final:
                await self.discard(response)
        return response if is_final else None
