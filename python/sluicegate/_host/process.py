"""What the system tells about this process and those that it works for.

Siblings never need any of this to find each other. It only tells whether a file is needed at all,
and how long to keep one that no process has open.
"""

import os
import sys

LIBRARIES = ("multiprocessing", "billiard")
"""Celery's billiard is a fork of multiprocessing, and joblib's loky is built on it."""

_FORKING_SERVERS = ("gunicorn.arbiter", "mod_wsgi", "uwsgi")
_FORKED_WITHOUT_EXEC = 0x40

has_forked = False
"""Set as this process forks, and so in the child too."""

_lineage: list[int] = []


class _Status:
    """Some fields of proc_pid_stat(5). gVisor gives 0 for the flags."""

    def __init__(self, fields: list[bytes]) -> None:
        self.is_zombie = fields[0] == b"Z"
        self.parent, self.session, self.flags, self.started = (
            int(fields[nth]) for nth in (1, 3, 6, 19)
        )


def lineage() -> list[int]:
    """This process's id, and then those of the processes that it is known to work for."""
    global _lineage
    if not _lineage or _lineage[0] != os.getpid():
        # Before a fork this is called in the parent, so a child needs no help from the system.
        is_inherited = _lineage and not _is_from_a_fork_server()
        _lineage = [os.getpid(), *_lineage] if is_inherited else _find_lineage()
    return _lineage


def may_be_a_fork() -> bool:
    status = _status(os.getpid())
    if status is None:
        return os.name == "posix"
    if status.flags:
        return bool(status.flags & _FORKED_WITHOUT_EXEC)
    return status.parent != 0 and _has_same_exec(os.getpid(), status.parent) is not False


def may_have_an_unknown_master() -> bool:
    return len(lineage()) == 1 and may_be_a_fork()


def is_in_a_forking_server() -> bool:
    return any(name in sys.modules for name in _FORKING_SERVERS)


def is_spawned() -> bool:
    """Whether this interpreter was started anew as a worker, or is a fork of one that was."""
    command = " ".join(sys.orig_argv)
    is_rq_job = "RQ_JOB_ID" in os.environ and "rq" in sys.modules and "-c" in sys.orig_argv
    signs = ("--multiprocessing-fork", "--billiard-fork", ".forkserver import", ".popen_loky_")
    return is_rq_job or any(sign in command for sign in signs)


def has_spawned() -> bool:
    """The libraries import each of these as they first start a process in that way."""
    methods = ("spawn_posix", "spawn_win32", "forkserver")
    names = [f"{library}.popen_{method}" for library in LIBRARIES for method in methods]
    names += [f"{package}loky.backend.popen_loky_posix" for package in ("", "joblib.externals.")]
    return any(name in sys.modules for name in names)


def has_children() -> bool:
    if sys.platform == "win32" or not hasattr(os, "waitid"):
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def authkeys() -> list[bytes]:
    """The random keys that the libraries hand to the processes they start, if they are in use.

    A key of another length was set by the program, and so may be another program's too.
    """
    keys = [bytes(getattr(it, "authkey", b"")) for it in _current_processes()]
    return [key for key in keys if len(key) == 32]


def name_of(pid: int) -> str:
    """Never the same for two processes of one boot, where the system tells when they started."""
    status = _status(pid)
    return f"{pid}.{status.started if status else 0}"


def is_running(name: str) -> bool:
    if os.name != "posix":
        return name == name_of(os.getpid())
    try:
        pid, started = map(int, name.split("."))
        os.kill(pid, 0)
    except PermissionError:
        pass
    except (ProcessLookupError, OverflowError, ValueError):
        return False
    # The process that gave the name may have been told more than this one is, or less.
    status = _status(pid)
    return status is None or (started in (0, status.started) and not status.is_zombie)


def _find_lineage() -> list[int]:
    found = _with_forkers(os.getpid())
    starters = (getattr(it, "_parent_pid", None) for it in _current_processes())
    starter = next(filter(None, starters), None)
    if starter is None and is_spawned():
        status = _status(found[-1])
        starter = status.parent if status else os.getppid()
    if starter is None or starter in found:
        return found
    # A fork server forks workers for the process that started it, so it is not their master.
    if len(found) > 1 and _is_from_a_fork_server():
        found.pop()
    return found + _with_forkers(starter)


def _is_from_a_fork_server() -> bool:
    return ".forkserver import" in " ".join(sys.orig_argv)


def _current_processes() -> list[object]:
    modules = (sys.modules.get(f"{library}.process") for library in LIBRARIES)
    return [module.current_process() for module in modules if hasattr(module, "current_process")]  # type: ignore[union-attr]


def _with_forkers(pid: int) -> list[int]:
    """The process, the one that it is a fork of, and so on."""
    status = _status(pid)
    if status is None or (status.flags and not status.flags & _FORKED_WITHOUT_EXEC):
        return [pid]
    is_fork = _has_same_exec(pid, status.parent)
    if is_fork is None and status.flags:
        # A daemon is a fork too, but its parent is another program now, in another session.
        parent = _status(status.parent)
        is_fork = parent is not None and parent.session == status.session
    return [pid, *_with_forkers(status.parent)] if is_fork else [pid]


def _has_same_exec(one: int, other: int) -> bool | None:
    """The auxiliary vector has addresses that each `exec` draws anew. Other users' are secret."""
    first, second = _read(one, "auxv"), _read(other, "auxv")
    return first == second if first and second else None


def _status(pid: int) -> _Status | None:
    # The program's name comes before these fields, and may hold anything.
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return _Status(fields) if fields else None


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""
