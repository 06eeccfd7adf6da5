"""Following a plan on ASGI, with no framework."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar, cast

from sluicegate._drive.awaiting import drive_async
from sluicegate._gate.admission import Admission
from sluicegate._gate.base import App, BaseGate
from sluicegate._gate.limit import (
    MESSAGE,
    PREFLIGHT,
    Limit,
    OfRequest,
    is_preflight,
    result_of,
)
from sluicegate._gate.plan import NO_PLAN, Plan
from sluicegate._native import Stage, Task

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
AsgiApp = Callable[[Scope, Receive, Send], Awaitable[None]]

_POLICY_VIOLATION = {"code": 1008, "reason": "Too Many Requests"}


class AsgiAdmission(Admission):
    __slots__ = ("message_plan", "receive", "scope", "seen")
    is_async = True
    scope: Scope
    receive: Receive
    plans: ClassVar[Mapping[Any, Plan]] = {}
    """The plans that a route and a method alone settle."""
    message_plan: Plan
    """On a WebSocket, the limits of its messages."""
    seen: deque[Message]
    """The messages that the app's functions have read. It is set only if there are any."""

    def find_plan(self, route_id: Any, scope: Scope) -> Plan:
        """For a request that `plans` has nothing for."""
        return self.plan

    async def enforce(self, stages: list[Stage], request: Any) -> None:
        await self.conclude(self.admit(stages, self.scope, request), request)

    async def conclude(self, started: Task[bool] | bool, request: Any) -> None:
        """Raises `Refused` unless what `admit` returned ends in an admission."""
        try:
            if not await drive_async(started):
                raise Refused
        finally:
            if self.plan is NO_PLAN:  # The request has ended meanwhile, without this task.
                await self.close_async()
            if hasattr(self, "seen"):
                self.receive = partial(_replay, self.seen, self.receive)
                del self.seen
                await request.close()

    async def record(self) -> Message:
        """A `receive` for the app's functions, which leaves the body readable for the endpoint."""
        message = await self.receive()
        self.seen = getattr(self, "seen", deque())
        self.seen.append(message)
        return message

    async def send_body(self, send: Send, message: Message) -> None:
        """Closes before the last part, so that a client's next request finds its slot free."""
        if not message.get("more_body"):
            await self.close_async()
        await send(message)


async def _replay(seen: deque[Message], receive: Receive) -> Message:
    return seen.popleft() if seen else await receive()


_current: ContextVar[AsgiAdmission | None] = ContextVar("sluicegate", default=None)


class Refused(Exception):
    """Carries a refusal out of the endpoint, past anything that might take it for a result."""


def _is_refusal(error: BaseException) -> bool:
    """A task group raises its tasks' errors together."""
    together = getattr(error, "exceptions", None)
    return (
        all(map(_is_refusal, together))
        if isinstance(together, tuple) and together
        else isinstance(error, Refused)
    )


def guard(handle: AsgiApp, route_id: object) -> AsgiApp:
    """Runs a route's early limits, then its handler. Apps can share routes, so it knows no app."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        admission = scope.get("sluicegate")
        if not isinstance(admission, AsgiAdmission):
            return await handle(scope, receive, send)
        plan = admission.plans.get((route_id, scope.get("method"))) or admission.find_plan(
            route_id, scope
        )
        admission.plan, admission.scope, admission.receive = plan, scope, receive
        token = _current.set(admission)
        try:
            if stages := plan.early:
                request = (
                    stages[0].gate._request(scope, admission.record) if plan.is_dynamic else None
                )
                if (started := admission.admit(stages, scope, request)) is not True:
                    await admission.conclude(started, request)
                    receive = admission.receive
            if scope["type"] == "websocket":
                receive = _limiting_messages(admission.message_plan, scope, receive, send)
            await handle(scope, receive, send)
        except Exception as error:
            if admission.status is not None or not _is_refusal(error):
                admission.status = admission.status or getattr(error, "status_code", None)
                raise
            admission.expect_status(None)
            await admission.refused_by._refuse(admission, send)
        finally:
            _current.reset(token)
            admission.plan = NO_PLAN  # A task that outlives the request is no part of it.
            scope.pop("sluicegate", None)  # A cycle would wait for the collector.
            if admission.is_open:
                await admission.close_async()
        return None

    return guarded


def _limiting_messages(plan: Plan, scope: Scope, receive: Receive, send: Send) -> Receive:
    if plan.late:
        raise TypeError("a limit on messages cannot use Depends")

    async def limited() -> Message:
        message = await receive()
        if message["type"] == "websocket.receive":
            admission = AsgiAdmission(True, None)
            admission.plan, admission.scope, admission.receive = plan, scope, receive
            try:
                await admission.enforce(plan.early, plan.early[0].gate._request(scope, receive))
            except Refused:
                await send({"type": "websocket.close", **_POLICY_VIOLATION})
                return {"type": "websocket.disconnect", **_POLICY_VIOLATION}
            finally:
                await admission.close_async()
        return message

    return limited if plan.early else receive


class AsgiGate(BaseGate[App]):
    _callables_run_late = False
    _current_admission = _current.get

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

    async def _refuse(self, admission: AsgiAdmission, send: Send) -> None:
        scope, kind = admission.scope, "http.response"
        if scope["type"] == "websocket":
            kind = "websocket.http.response"
            if kind not in (scope.get("extensions") or ()):
                return await send({"type": "websocket.close", **_POLICY_VIOLATION})
        if response := await self._own_response(admission):
            return await response(scope, admission.receive, send)
        body = admission.problem
        headers = [
            (b"content-type", b"application/problem+json"),
            (b"content-length", b"%d" % len(body)),
        ]
        await send({"type": f"{kind}.start", "status": 429, "headers": headers})
        return await send({"type": f"{kind}.body", "body": body})

    async def _own_response(self, admission: AsgiAdmission) -> AsgiApp | None:
        """The app's word on a refusal."""
        if self._on_limit is None:
            return None
        response = await result_of(
            self._on_limit, self._request(admission.scope, admission.receive), admission.decision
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
