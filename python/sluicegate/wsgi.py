"""Rate limits by path, in front of any WSGI app."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from sluicegate._errands import without_waiting
from sluicegate._gate.limit import PREFLIGHT, is_preflight
from sluicegate._gate.paths import PathGate
from sluicegate._gate.visit import Visit
from sluicegate._gate.wsgi import closing

__all__ = ["Gate"]

Environ = dict[str, Any]
WsgiApp = Callable[[Environ, Any], Iterable[bytes]]

_current: ContextVar[Visit | None] = ContextVar("sluicegate", default=None)


class Gate(PathGate[WsgiApp]):
    """WSGI middleware. Its callables take the environ, and `on_limit` may return a WSGI app."""

    _callables_run_late = False
    _current_visit = _current.get

    def __call__(self, environ: Environ, start_response: Any) -> Iterable[bytes]:
        path = environ.get("PATH_INFO", "").encode("latin-1").decode(errors="replace")
        visit = environ["sluicegate"] = Visit(False, start_response)
        visit.plan = self._plan(path, _method(environ))
        token = _current.set(visit)
        try:
            body = self._admit(visit, environ)(environ, visit.start_response)
        except BaseException:
            visit.close()
            raise
        finally:
            _current.reset(token)
        return closing(visit, body) if visit.is_open else body

    def _admit(self, visit: Visit, environ: Environ) -> WsgiApp:
        """The app, or else one that refuses."""
        for stage in visit.plan.early:
            terms = stage.fixed or without_waiting(stage.terms(visit, environ))
            if not visit.admitted(visit.charge(environ, terms)):
                own: WsgiApp | None = self._on_limit and self._on_limit(environ, visit.decision)
                return own or _problem(visit.problem)
        return self.app


def _problem(body: bytes) -> WsgiApp:
    def refuse(environ: Environ, start_response: Any) -> list[bytes]:
        headers = [("Content-Type", "application/problem+json"), ("Content-Length", str(len(body)))]
        start_response("429 Too Many Requests", headers)
        return [body]

    return refuse


def _method(environ: Environ) -> str:
    def header(name: str) -> str | None:
        name = name.upper().replace("-", "_")
        return environ.get(name if name == "CONTENT_LENGTH" else f"HTTP_{name}")

    method: str = environ["REQUEST_METHOD"].upper()
    return PREFLIGHT if method == "OPTIONS" and is_preflight(header) else method
