"""Making the limiters that have no store hold for the whole program.

A program with one process keeps their usage on its heap. Just before it starts another, or pickles
a limiter, that usage moves to a shared store which the others find.
"""

import os
import sys

from sluicegate import _native
from sluicegate._host import process, testing

_LARGE_BYTES = 256_000_000
_SMALL_BYTES = 48_000_000
"""For a folder with little room, such as Docker's /dev/shm."""

_has_limiters = _started_alone = False
_group: str | None = None
_file_bytes = 0
_told_to_children: list[object] = []


def install() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_child=_native.after_fork)


def share() -> None:
    """Moves the usage of every limiter that is alive to the program's shared store."""
    global _group, _file_bytes
    if (group := _group) is None:
        group, _file_bytes = _join(), _default_bytes()
    _native.share_limiters(group, _file_bytes)
    _group = group


def owns(store_name: str) -> bool:
    if _group is None:
        before_first_limiter()
    return _group is not None and store_name.startswith(_group)


def is_running(store_name: str) -> bool:
    from sluicegate._host import groups

    return store_name.startswith(tuple(groups.running(groups.PROGRAM)))


def lineage() -> list[int]:
    """This process, and those that it works for. A test process works for none."""
    pids, test_process = process.lineage(), testing.test_process()
    return pids[: pids.index(test_process) + 1] if test_process in pids else pids


def master_among(lineage: list[int]) -> int:
    """The process that started a daemon has ended, and so is not its master."""
    running = (pid for pid in reversed(lineage) if process.is_running(process.name_of(pid)))
    return next(running) if os.name == "posix" else lineage[-1]


def what_its_processes_know() -> list[object]:
    """What no other program's processes know. Workers that start together agree on the first."""
    master = master_among(lineage())
    known: list[object] = [process.name_of(master)]
    if master != testing.test_process():
        known.insert(0, _native.exec_id())
        if process.is_spawned() or (process.has_spawned() and not process.may_be_a_fork()):
            known[:0] = process.authkeys()
        # gunicorn's USR2 starts a new master on the old one's sockets.
        if (old := os.environ.get("GUNICORN_PID", "")).isdecimal():
            known.append(process.name_of(int(old)))
    elif process.is_spawned() and master != os.getpid():
        known += process.authkeys()
    return _on_this_site(known)


def _join() -> str:
    from sluicegate._host import groups

    # A process that started alone has digests of its own already, so it cannot join the group that
    # it left before an `exec`.
    known = [(_native.exec_id(), os.getpid())] if _started_alone else what_its_processes_know()
    return groups.join(groups.PROGRAM, master_among(lineage()), [*known], [])


def _on_this_site(known: list[object]) -> list[object]:
    """One Apache server forks the processes of many sites."""
    site = getattr(sys.modules.get("mod_wsgi"), "process_group", "")
    return [(site, it) for it in known]


def before_first_limiter() -> None:
    """Several threads may get here at once, and none may go on until the answer is acted on."""
    global _has_limiters, _started_alone
    had_limiters, _has_limiters = _has_limiters, True
    if not had_limiters:
        _StartWatcher.install()
    if _may_have_other_processes():
        share()
    else:
        _started_alone = True


def _may_have_other_processes() -> bool:
    if len(lineage()) > 1 or process.has_forked or process.has_spawned() or process.has_children():
        return True
    # A server may fork without telling Python, or take over from an earlier master.
    is_in_doubt = process.may_be_a_fork() or process.is_in_a_forking_server()
    return is_in_doubt and not testing.is_test_process()


def _default_bytes() -> int:
    folder = os.path.dirname(_native.shared_path_prefixes()[0])
    if sys.platform == "win32" or not os.path.isdir(folder):
        return _SMALL_BYTES
    room = os.statvfs(folder)
    return _LARGE_BYTES if room.f_blocks * room.f_frsize >= 2 * _LARGE_BYTES else _SMALL_BYTES


def _before_fork() -> None:
    lineage()
    if not testing.is_starting_test_processes():
        process.has_forked = True
        if _has_limiters:
            share()


def _before_start() -> None:
    """A child that is no fork inherits nothing from us, but is given the libraries' keys."""
    if testing.is_starting_test_processes():
        return
    from sluicegate._host import groups

    share()
    known = _on_this_site([process.name_of(os.getpid()), *process.authkeys()])
    if _group and known != _told_to_children:
        groups.add_tokens(groups.PROGRAM, _group, known)
        _told_to_children[:] = known


class _StartWatcher:
    """Has `Process.start` call `_before_start`, since Python has no hook for a spawned child.

    Importing multiprocessing takes several times as long as importing sluicegate. So this waits,
    as an import finder that finds nothing, until the program imports it.
    """

    def __init__(self) -> None:
        self._waiting_for = set(process.LIBRARIES)

    @classmethod
    def install(cls) -> None:
        watcher = cls()
        sys.meta_path.insert(0, watcher)
        for library in process.LIBRARIES:
            watcher.find_spec(library)

    def find_spec(self, name: str, *_where: object) -> None:
        library = name.partition(".")[0]
        if library in self._waiting_for:
            base = getattr(sys.modules.get(f"{library}.process"), "BaseProcess", None)
            if base is not None:
                self._waiting_for.discard(library)
                _wrap_start(base)


def _wrap_start(base: type) -> None:
    import functools

    original = base.start  # type: ignore[attr-defined]

    @functools.wraps(original)
    def start(self: object) -> None:
        _before_start()
        original(self)

    base.start = start  # type: ignore[attr-defined]
