"""Following a plan on ASGI, with no framework."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from contextvars import ContextVar
from typing import Any, cast

from sluicegate._gate.base import App, BaseGate
from sluicegate._gate.limit import (
    MESSAGE,
    PREFLIGHT,
    Limit,
    OfRequest,
    Term,
    is_preflight,
    result_of,
)
from sluicegate._gate.plan import NO_PLAN, Plan, Stage
from sluicegate._gate.visit import AsyncVisit
from sluicegate._waiting import wait_async

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
AsgiApp = Callable[[Scope, Receive, Send], Awaitable[None]]

_POLICY_VIOLATION = {"code": 1008, "reason": "Too Many Requests"}


class AsgiVisit(AsyncVisit):
    __slots__ = ("message_plan", "receive", "scope")
    scope: Scope
    receive: Receive
    message_plan: Plan
    """On a WebSocket, the limits of its messages."""

    async def send_body(self, send: Send, message: Message) -> None:
        """Closes before the last part, so that a client's next request finds its slot free."""
        if not message.get("more_body"):
            await self.close_async()
        await send(message)


_current: ContextVar[AsgiVisit | None] = ContextVar("sluicegate", default=None)


class Refused(Exception):
    """Carries a refusal out of the endpoint, past anything that might take it for a result."""

    def __init__(self, gate: AsgiGate[Any]) -> None:
        self.gate = gate


async def serve(
    visit: AsgiVisit, handle: AsgiApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """Runs the early limits of the visit's plan, and then the handler."""
    visit.scope, visit.receive = scope, receive
    token = _current.set(visit)
    try:
        for stage in visit.plan.early:
            if not stage.is_instant:
                await stage.gate._admit(visit, stage)
            elif (answer := visit.charge(scope, stage.fixed)) is not True and (
                answer is False or not await wait_async(visit, False)
            ):
                raise Refused(stage.gate)
        if scope["type"] == "websocket":
            visit.receive = _limiting_messages(visit.message_plan, scope, receive, send)
        await handle(scope, visit.receive, send)
    except Refused as refused:
        await refused.gate._refuse(visit, send)
    except Exception as error:
        visit.status = visit.status or getattr(error, "status_code", None)
        raise
    finally:
        _current.reset(token)
        visit.plan = NO_PLAN  # A task that outlives the request is no part of it.
        scope.pop("sluicegate", None)  # A cycle would wait for the collector.
        if visit.is_open:
            await visit.close_async()


def _limiting_messages(plan: Plan, scope: Scope, receive: Receive, send: Send) -> Receive:
    if plan.late:
        raise TypeError("a limit on messages cannot use Depends")

    async def limited() -> Message:
        message = await receive()
        if message["type"] == "websocket.receive":
            visit = AsgiVisit(True, None)
            visit.plan, visit.scope, visit.receive = plan, scope, receive
            try:
                for stage in plan.early:
                    await stage.gate._admit(visit, stage)
            except Refused:
                await send({"type": "websocket.close", **_POLICY_VIOLATION})
                return {"type": "websocket.disconnect", **_POLICY_VIOLATION}
            finally:
                await visit.close_async()
        return message

    return limited if plan.early else receive


class AsgiGate(BaseGate[App]):
    _callables_run_late = False
    _current_visit = _current.get

    def limit_messages(
        self,
        rate: str | OfRequest | None,
        *,
        key: OfRequest | None = None,
        cost: int | OfRequest = 1,
        name: str | None = None,
        algorithm: str | None = None,
    ) -> Limit:
        """A limit on the messages that WebSockets receive. One too many closes its socket."""
        return self.limit(rate, key=key, cost=cost, name=name, algorithm=algorithm, methods=MESSAGE)

    def _request(self, scope: Scope, receive: Receive) -> Any:
        """What the app's callables are given."""
        return scope

    async def _admit(self, visit: AsgiVisit, stage: Stage) -> None:
        await self._charge(visit, stage.fixed or await self._terms(visit, stage))

    async def _charge(self, visit: AsgiVisit, terms: list[Term]) -> None:
        if not await visit.admit(visit.scope, terms):
            raise Refused(self)

    async def _terms(self, visit: AsgiVisit, stage: Stage) -> list[Term]:
        """Asks the app's callables, and leaves the body readable for the endpoint."""
        receive, seen = visit.receive, deque[Message]()

        async def record() -> Message:
            seen.append(await receive())
            return seen[-1]

        async def replay() -> Message:
            return seen.popleft() if seen else await receive()

        request = self._request(visit.scope, record)
        try:
            return await stage.terms(visit, request)
        finally:
            if seen:
                visit.receive = replay
                await request.close()

    async def _refuse(self, visit: AsgiVisit, send: Send) -> None:
        scope, kind = visit.scope, "http.response"
        if scope["type"] == "websocket":
            kind = "websocket.http.response"
            if kind not in (scope.get("extensions") or ()):
                return await send({"type": "websocket.close", **_POLICY_VIOLATION})
        if response := await self._own_response(visit):
            return await response(scope, visit.receive, send)
        body = visit.problem
        headers = [
            (b"content-type", b"application/problem+json"),
            (b"content-length", b"%d" % len(body)),
        ]
        await send({"type": f"{kind}.start", "status": 429, "headers": headers})
        return await send({"type": f"{kind}.body", "body": body})

    async def _own_response(self, visit: AsgiVisit) -> AsgiApp | None:
        """The app's word on a refusal."""
        if self._on_limit is None:
            return None
        response = await result_of(
            self._on_limit, self._request(visit.scope, visit.receive), visit.decision
        )
        if response is not None and not callable(response):
            raise TypeError(
                f"on_limit must return a response or None, not {type(response).__name__}"
            )
        return cast("AsgiApp | None", response)


def path_of(scope: Scope, root_path: str) -> str:
    """The path as an app under `root_path` routes it."""
    path: str = scope["path"]
    return path.removeprefix(root_path) if path.startswith(root_path + "/") else path


def method_of(scope: Scope) -> str:
    method: str = scope.get("method", "GET")
    if method != "OPTIONS":
        return method
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    return PREFLIGHT if is_preflight(headers.get) else method
