"""Finding the shared stores of a running program or app, and removing those of ended ones.

A group is the processes that share some stores. Its name starts the name of each store. Beside the
stores lie empty files called `<group>+<keeper>+<token>+...`, which are its members:

- A token is the fingerprint of something that a process knows, such as its app's source file. A
  process joins the group that has one of its tokens, or else starts a group named after the first.
- A keeper is a process, usually a server's master. A group lasts while a keeper is running or a
  process has its store open, so it outlives any worker.
"""

import atexit
import os
import sys

from sluicegate import _native
from sluicegate._host import process

APP, PROGRAM = "app", "program"
"""The kinds of group."""

_GUESSED = "maybe."
"""Where the system cannot tell a process's master, it and its parent are keepers with this mark."""
_MAX_GUESSED_GROUPS = 16
"""That parent may be a shell that starts a program again and again, so only the latest are kept."""


class _Member:
    def __init__(self, path: str, label: str, *tokens: str) -> None:
        self.path, self.label, self.tokens = path, label, set(tokens)
        self.is_guessed, self.keeper = label.startswith(_GUESSED), label.removeprefix(_GUESSED)
        self.is_running = process.is_running(self.keeper)


class _Group:
    def __init__(self) -> None:
        self.stores: list[str] = []
        self.members: list[_Member] = []

    def has_any(self, tokens: list[str]) -> bool:
        return any(member.tokens.intersection(tokens) for member in self.members)

    def keepers(self, guessed: bool = False) -> set[str]:
        return {it.keeper for it in self.members if it.is_running and it.is_guessed == guessed}

    def remove(self, even_if_ours: bool = False) -> bool:
        """False if it is in use. Every member has its first store open, so that one decides."""
        if not all(remove_store(store, even_if_ours) for store in sorted(self.stores, key=len)):
            return False
        _unlink(self.members)
        return True


def fingerprint(value: object) -> str:
    """It may be shown, where the value may be a secret or a URL with a password."""
    return _native.fingerprint(ascii(value))


def join(kind: str, master: int, own: list[object], common: list[object]) -> str:
    """Makes this process a member of a group, and returns the group's name.

    Only this run of the program knows what is in `own`. Other runs know what is in `common` too,
    so that leads only to a group that is still running.
    """
    own_tokens = [fingerprint((kind, known)) for known in own]
    common_tokens = [fingerprint((kind, known)) for known in common]
    groups = _remove_ended_groups(own_tokens, common_tokens)
    found = (
        name
        for token in own_tokens + common_tokens
        for name, group in sorted(groups.items())
        if group.has_any([token])
    )
    tokens = common_tokens + own_tokens
    name = next(found, f"running-{kind}.{tokens[0]}")
    keepers = [process.name_of(master)]
    if process.may_have_an_unknown_master():
        keepers = [_GUESSED + process.name_of(pid) for pid in (master, os.getppid())]
    # Workers come and go under one master, and must not each leave a file.
    members = groups[name].members if name in groups else []
    alike = [it for it in members if it.tokens & {*own_tokens} and it.tokens >= {*common_tokens}]
    for keeper in {*keepers} - {member.label for member in alike}:
        _add_member(name, keeper, tokens)
    if master == os.getpid():
        atexit.register(_leave, name, master, keepers)
    return name


def add_tokens(kind: str, name: str, known: list[object]) -> None:
    """Leads processes that know any of this to the group, for as long as this process runs."""
    _add_member(name, process.name_of(os.getpid()), [fingerprint((kind, it)) for it in known])


def running(kind: str) -> dict[str, set[int]]:
    """This user's groups of one kind, each with the ids of its keepers."""
    groups = _remove_ended_groups([], [])
    return {
        name: {int(it.keeper.partition(".")[0]) for it in group.members if it.is_running}
        for name, group in groups.items()
        if name.startswith(f"running-{kind}.") and group.stores
    }


def files() -> list[tuple[str, str]]:
    """The path of each of this user's files for a running program, and its name as a store's."""
    found = []
    for prefix in _native.shared_path_prefixes():
        folder, start = os.path.split(prefix)
        for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():
            if name.startswith(f"{start}running-") and _status(path := os.path.join(folder, name)):
                found.append((path, name.removeprefix(start)))
    return found


def remove_store(path: str, even_if_ours: bool = False) -> bool:
    """False if it is still there."""
    try:
        return _native.remove_if_unused(path, even_if_ours)
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _status(path: str) -> os.stat_result | None:
    """`None` if the file is gone, or is another user's: anyone can make one in these folders."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status if sys.platform == "win32" or status.st_uid == os.geteuid() else None


def _groups() -> dict[str, _Group]:
    groups: dict[str, _Group] = {}
    for path, name in files():
        store, *member = name.split("+")
        kind, _, rest = store.partition(".")
        if kind in (f"running-{APP}", f"running-{PROGRAM}"):
            group = groups.setdefault(f"{kind}.{rest.partition('-')[0]}", _Group())
            if member:
                group.members.append(_Member(path, *member))
            else:
                group.stores.append(path)
    return groups


def _remove_ended_groups(own: list[str], common: list[str]) -> dict[str, _Group]:
    """Returns those that are left."""
    groups, guessed = _groups(), 0
    for name, group in sorted(groups.items(), key=lambda item: -_last_joined(item[1])):
        is_kept = bool(group.keepers()) or group.has_any(own)
        # If this is another run of the same app, a guess is no reason to go on with its usage.
        if not is_kept and group.keepers(guessed=True) and not group.has_any(common):
            guessed += 1
            is_kept = guessed <= _MAX_GUESSED_GROUPS
        if not is_kept and group.remove():
            del groups[name]
        elif any(member.is_running for member in group.members):
            _unlink([member for member in group.members if not member.is_running])
    return groups


def _last_joined(group: _Group) -> float:
    found = (_status(member.path) for member in group.members)
    return max((status.st_mtime for status in found if status), default=0)


def _add_member(name: str, keeper: str, tokens: list[str]) -> None:
    """If no folder takes it, the store cannot be made either, and that is logged."""
    for prefix in _native.shared_path_prefixes():
        try:
            path = "+".join([prefix + name, keeper, *tokens])
            return os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            return None
        except OSError:
            continue
    return None


def _unlink(members: list[_Member]) -> None:
    for member in members:
        try:
            os.unlink(member.path)
        except OSError:  # Another process may be removing it too.
            continue


def _leave(name: str, master: int, keepers: list[str]) -> None:
    """Removes the group as its last keeper exits. Where that is in doubt, a later program does."""
    may_go_on = (
        os.getpid() != master
        # uWSGI reloads by ending its interpreter and starting another in the same process.
        or "uwsgi" in sys.modules
        or (process.is_in_a_forking_server() and process.may_have_an_unknown_master())
        # A child that is becoming a daemon may not have taken its membership yet.
        or (process.has_forked and process.has_children())
    )
    group = None if may_go_on else _groups().get(name)
    if group and not (
        group.keepers() <= {process.name_of(master)} and group.remove(even_if_ours=True)
    ):
        _unlink(
            [member for member in group.members if member.is_guessed and member.label in keepers]
        )
