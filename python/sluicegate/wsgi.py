"""Rate limits by path, in front of any WSGI app."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from sluicegate._drive.blocking import drive
from sluicegate._gate.admission import Admission
from sluicegate._gate.limit import PREFLIGHT, is_preflight
from sluicegate._gate.paths import PathGate
from sluicegate._gate.wsgi import closing

__all__ = ["Gate"]

Environ = dict[str, Any]
WsgiApp = Callable[[Environ, Any], Iterable[bytes]]

_current: ContextVar[Admission | None] = ContextVar("sluicegate", default=None)


class Gate(PathGate[WsgiApp]):
    """WSGI middleware. Its callables take the environ, and `on_limit` may return a WSGI app."""

    _callables_run_late = False
    _current_admission = _current.get

    def __call__(self, environ: Environ, start_response: Any) -> Iterable[bytes]:
        path = environ.get("PATH_INFO", "").encode("latin-1").decode(errors="replace")
        admission = environ["sluicegate"] = Admission(False, start_response)
        admission.plan = self._plan(path, _method(environ))
        token = _current.set(admission)
        try:
            body = self._admit(admission, environ)(environ, admission.start_response)
        except BaseException:
            admission.close()
            raise
        finally:
            _current.reset(token)
        return closing(admission, body) if admission.is_open else body

    def _admit(self, admission: Admission, environ: Environ) -> WsgiApp:
        """The app, or else one that refuses."""
        if drive(admission.admit(admission.plan.early, environ, environ)):
            return self.app
        own: WsgiApp | None = self._on_limit and self._on_limit(environ, admission.decision)
        return own or _problem(admission.problem)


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
