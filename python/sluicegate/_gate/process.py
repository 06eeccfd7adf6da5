"""Telling which process stands for a whole running app: the server's master, or else this one."""

from __future__ import annotations

import os
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

TEST_RUNNER = "SLUICEGATE_TEST_RUNNER"
"""Our pytest plug-in puts its process id in this variable. Its children are not its workers."""

_FORKED_WITHOUT_EXEC = 0x40


class _Status(NamedTuple):
    is_zombie: bool
    is_fork: bool
    started: int


class Process(NamedTuple):
    """Never the same for two processes of one boot, where the system tells enough."""

    namespace: int
    pid: int
    started: int

    @classmethod
    def with_id(cls, pid: int) -> Process:
        try:
            namespace = os.stat("/proc/self/ns/pid").st_ino
        except OSError:
            namespace = 0
        status = _status(pid)
        return cls(namespace, pid, status.started if status else 0)

    def is_seen_running(self) -> bool:
        if os.name != "posix":
            return False
        try:
            os.kill(self.pid, 0)
        except PermissionError:
            pass
        except (ProcessLookupError, OverflowError):
            return False
        status = _status(self.pid)
        return self == Process.with_id(self.pid) and not (status and status.is_zombie)


def master() -> Process:
    parent = _supervisor()
    is_worker = parent is not None and str(parent) != os.environ.get(TEST_RUNNER)
    return Process.with_id(parent if parent and is_worker else os.getpid())


def is_test_worker() -> bool:
    """Django's parallel runner forks its workers just as a server does."""
    return bool(getattr(sys.modules.get("django.test.runner"), "_worker_id", 0))


def is_called_from(*modules: str) -> bool:
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_globals.get("__name__") in modules for frame, _ in frames)


def _supervisor() -> int | None:
    """The process that made this one as a copy of itself, or through `multiprocessing`."""
    parent = os.getppid()
    multiprocessing = sys.modules.get("multiprocessing")
    starter = multiprocessing and multiprocessing.parent_process()
    if _is_fork() and not (starter and _is_fork_server(parent)):
        # A daemon is a fork too, but has left its parent's session.
        return parent if parent and os.getsid(parent) == os.getsid(0) else None
    return starter.pid if starter else None


def _is_fork() -> bool:
    if status := _status(os.getpid()):
        return status.is_fork
    # With no /proc, only the servers that we know can be recognised.
    uwsgi = sys.modules.get("uwsgi")
    in_uwsgi_worker = uwsgi is not None and uwsgi.masterpid() == os.getppid()
    return in_uwsgi_worker or is_called_from("gunicorn.workers.base")


def _is_fork_server(pid: int) -> bool:
    status = _status(pid)
    return not (status and status.is_fork) and b"multiprocessing.forkserver" in _read(
        pid, "cmdline"
    )


def _status(pid: int) -> _Status | None:
    # The fields of proc_pid_stat(5) after the program's name, which may hold anything.
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    if not fields:
        return None
    return _Status(fields[0] == b"Z", bool(int(fields[6]) & _FORKED_WITHOUT_EXEC), int(fields[19]))


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""
