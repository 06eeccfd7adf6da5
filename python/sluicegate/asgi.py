"""Rate limits by path, in front of any ASGI app."""

from __future__ import annotations

from sluicegate._gate.asgi import (
    AsgiAdmission,
    AsgiApp,
    AsgiGate,
    Receive,
    Scope,
    Send,
    guard,
    method_of,
    path_of,
)
from sluicegate._gate.limit import MESSAGE
from sluicegate._gate.paths import PathGate

__all__ = ["Gate"]


class Gate(PathGate[AsgiApp], AsgiGate[AsgiApp]):
    """ASGI middleware. Its callables take the scope, and `on_limit` may return an ASGI app."""

    def init_app(self, app: AsgiApp) -> None:
        super().init_app(app)
        self._guarded = guard(app, None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        path = path_of(scope, scope.get("root_path", ""))
        admission = scope["sluicegate"] = AsgiAdmission(True, send)
        admission.plan = self._plan(path, method_of(scope))
        if scope["type"] == "websocket":
            admission.message_plan = self._plan(path, MESSAGE)
        return await self._guarded(scope, receive, admission.send)
