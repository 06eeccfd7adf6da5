"""One request: wait for its turn, send it, heed the response, and perhaps go again."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import timedelta
from typing import ClassVar, Generic, Protocol, TypeVar
from urllib.parse import urlsplit

from sluicegate._client._native import Call, Policy
from sluicegate._client.waiting import Awaiting, Blocking, Turn
from sluicegate._native import Limiter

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
    """A subclass speaks to one HTTP library."""

    waiting: ClassVar[Blocking | Awaiting] = Blocking()

    def __init__(self, policy: Policy, method: str, url: str, has_idempotency_key: bool) -> None:
        self._policy = policy
        self._host = host_of(url)
        self._call = Call(policy, self._host, method, has_idempotency_key)

    @abstractmethod
    async def send(self) -> Response: ...

    @abstractmethod
    def rewind(self) -> bool:
        """Makes the body ready to be sent again, and says whether it is."""

    @abstractmethod
    async def discard(self, response: Response) -> None: ...

    @abstractmethod
    def release_on_close(self, response: Response, turn: Turn) -> bool:
        """Has the response release the turn. False if it is already complete."""

    async def run(self) -> Response:
        while True:
            turn = await self.waiting.turn(self._policy.limiter, self._host, self._call.time_left())
            is_handed_on = False
            try:
                if await self._may_depart(turn) and (response := await self._try(turn)) is not None:
                    is_handed_on = self._policy.has_slots and self.release_on_close(response, turn)
                    return response
            finally:
                if self._policy.has_slots and not is_handed_on:
                    await turn.release()
            await self.waiting.sleep(self._call.rest())

    async def _may_depart(self, turn: Turn) -> bool:
        """Asked after the turn has come, since a pause may have begun during the wait."""
        may_depart = False
        try:
            may_depart = await self.waiting.call(self._call.depart)
        finally:
            if not may_depart:
                await turn.settle(0)
        return may_depart

    async def _try(self, turn: Turn) -> Response | None:
        """The response, unless the request is to go again."""
        call, response, is_final = self._call, await self.send(), False
        try:
            call.hear(response.status_code, list(response.headers.items()))
            while await self.waiting.call(call.book):
                pass
            if call.is_recounted:
                await turn.settle(0)
            is_final = not (call.plan_retry() and self.rewind())
        finally:
            if not is_final:
                await self.discard(response)
        return response if is_final else None
