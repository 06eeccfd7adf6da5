"""The forward-auth service: a gate whose paths are the names in a policy file."""

from __future__ import annotations

import os
from collections.abc import Container
from typing import Any, cast

from sluicegate import asgi
from sluicegate._drive.awaiting import drive_async
from sluicegate._gate.asgi import AsgiAdmission, Message, Receive, Scope, Send
from sluicegate._gate.plan import Plan, Route
from sluicegate._native import Rate
from sluicegate._policy import PolicyFile

# No limit's name can start with "-".
HEALTH_PATH = "/-/health"
METRICS_PATH = "/-/metrics"

_METHOD = "GET"
"""Every request is planned as this, since a gate would let a CORS preflight through for free."""
_MAX_PLANS = 10_000
"""Names can be joined in more ways than is worth remembering."""
_ADMITTED = {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]}
_NO_BODY = {"type": "http.response.body"}


class _Group:
    """Carries one limit of the file."""


class Service(asgi.Gate):
    def __init__(self, refuse_with: int, **options: Any) -> None:
        self._refuse_with = refuse_with
        self._groups: dict[str, _Group] = {}
        self._declared: object = None
        self._policy_path: str = os.path.abspath(options["config"])
        super().__init__(self._other_paths, **options)
        self._declare_limits()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """With no app to run behind the limits, it skips what a gate keeps ready for one."""
        admission, path = (
            AsgiAdmission(True, send),
            scope["path"],
        )  # A new admission takes up any edit.
        plan = self._planner.plans.get((path, _METHOD)) or self._plan_by_names(path[1:])
        if plan is None:
            return await self.app(scope, receive, send)
        try:
            if (started := admission.admit(plan.early, scope, None)) is True or await drive_async(
                started
            ):
                await admission.send(_ADMITTED)
                await send(_NO_BODY)
            else:
                admission.scope, admission.receive = scope, receive
                await self._refuse(admission, admission.send)
        finally:
            if admission.is_open:
                await admission.close_async()

    def _app_name(self, app: object) -> str:
        return self._policy_path

    def _plan_by_names(self, text: str) -> Plan | None:
        known, names = self._declare_limits(), [text]
        if text not in known:
            text = text.partition("/")[0]  # Envoy adds the client's own path.
            names = [*dict.fromkeys(text.split("+"))]
        if not all(name in known for name in names):
            return None
        if plan := self._planner.plans.get((f"/{text}", _METHOD)):
            return plan
        if len(self._planner.plans) >= _MAX_PLANS:
            self._planner.forget()
        groups = [("", self), *((name, self._groups[name]) for name in names)]
        return self._planner.plan(f"/{text}", _METHOD, Route(groups))

    def _declare_limits(self) -> Container[str]:
        """Gives the gate a limit for each name that the file now has, and returns the names."""
        limits = cast(PolicyFile, self._policy).limits
        if limits is not self._declared:
            self._declared = limits
            for name in limits.keys() - self._groups.keys():
                self._groups[name] = _Group()
                self._mark(self.limit(None, name=name), self._groups[name])
        return limits

    async def _other_paths(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == HEALTH_PATH:
            await _send_text(send, 200, "ok\n")
        elif scope["path"] == METRICS_PATH:
            await _send_text(send, 200, self.metrics(), b"text/plain; version=0.0.4")
        else:
            await _send_text(send, 404, "The policy file has no limit of that name.\n")

    async def _refuse(self, admission: AsgiAdmission, send: Send) -> None:
        async def with_status(message: Message) -> None:
            await send({**message, "status": self._refuse_with} if "status" in message else message)

        await super()._refuse(admission, with_status)

    def _check_lasting(self, rate: Rate) -> Rate:
        """The gate passes each rate of the policy file through here."""
        if rate.has_slots:
            raise ValueError(f'cannot serve "{rate}": a gateway does not say when a request ends')
        try:
            return super()._check_lasting(rate)
        except ValueError:
            raise ValueError(
                f'the quota "{rate}" would be lost each time that the service restarts; '
                "give a store that lasts, such as --store shared://quotas"
            ) from None


async def _send_text(send: Send, status: int, text: str, kind: bytes = b"text/plain") -> None:
    body = text.encode()
    headers = [
        (b"content-type", kind + b"; charset=utf-8"),
        (b"content-length", b"%d" % len(body)),
    ]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
