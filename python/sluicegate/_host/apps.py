"""Which processes serve the same app, and the memory that they share.

An app is known by the source file that attaches its gate, and by the folder that it runs in.
"""

from __future__ import annotations

import json
import logging
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from sluicegate._host import groups, process, program, testing
from sluicegate._native import Registry, Store, StoreError

if TYPE_CHECKING:
    from sluicegate._native import _Key, _OnError

_NOTICE = "limit "
"""What a `Notice` starts with in a registry."""

_BUILDERS_OF_MIDDLEWARE = ("fastapi", "starlette")
"""After `app.add_middleware(Gate)`, it is a method of the app that attaches the gate."""

Parts = tuple[str | int, ...]

_statements: defaultdict[str, dict[int, int]] = defaultdict(dict)
"""For each file, the statements at its top level that have attached a gate, numbered."""
_first_in_use: dict[tuple[str, Parts], str] = {}
"""Of the apps that are alike, the token of the one that this process used first."""


class Notice(NamedTuple):
    """What a running app says of one of its named limits, for the `sluicegate` command."""

    name: str
    identity: _Key
    store: str
    """The fingerprint of its store, or empty if that is the app's own shared memory."""
    rate: str | None
    algorithm: str | None
    is_global: bool | None
    """Whether its key is `everyone`, if that is known."""
    url: str = ""
    """The URL of the app's own shared memory, if it is there."""
    gate: str | None = None


class Source(NamedTuple):
    """The code that attaches a gate."""

    module: str
    file: str
    """As Python found it, perhaps through a link that a deploy moves."""
    real_file: str
    folder: str

    @classmethod
    def of_caller(cls) -> tuple[Source, str | int]:
        """Also returns the calling function's name, or the number of the top-level statement.

        Unlike a line number, these stay the same when a reload finds the file edited.
        """
        frame = next(filter(_is_outside, (frame for frame, _ in traceback.walk_stack(None))))
        module = frame.f_globals.get("__name__", "")
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if module.partition(".")[0] in _BUILDERS_OF_MIDDLEWARE:
            module, file, function = _where_it_is_kept(frame.f_locals.get("self"))
        try:
            real_file, folder = os.path.realpath(file), os.getcwd()
        except FileNotFoundError:
            real_file, folder = file, ""
        source = cls(module, file, real_file, folder)
        if function != "<module>":
            return source, function
        statements = _statements[real_file]
        return source, statements.setdefault(frame.f_lasti, len(statements))

    def group(self) -> str:
        """The name of the processes that serve this source. A test changes it by forking."""
        lineage = _server_lineage()
        return _join(self, lineage[-1] if testing.is_in_a_test_run() else None)

    def begin_using(self, app: Parts, token: str) -> Parts:
        """What an app's usage is kept under, decided as it first needs that. `token` is its own.

        Apps from one factory are the same app, in whatever order workers make them. But tests make
        a new app to get a fresh count, so a process that is on its own gives them one.
        """
        group = self.group()
        is_first = _first_in_use.setdefault((group, app), token) == token
        return app if is_first or not _is_on_its_own(group) else (*app, token)


@cache
def open_store(name: str, on_error: _OnError = "local", max_memory: int | None = None) -> Store:
    try:
        return Store(store=f"shared://{name}", on_error=on_error, max_memory=max_memory)
    except StoreError as error:
        logging.getLogger("sluicegate").warning("each worker counts by itself: %s", error)
        return Store(on_error=on_error, max_memory=max_memory)


@cache
def registry_of(group: str) -> Registry:
    return registry_beside(open_store(group))


def registry_beside(store: Store) -> Registry:
    try:
        return Registry(store)
    except StoreError as error:
        logging.getLogger("sluicegate").warning("each worker has metrics of its own: %s", error)
        return Registry()


def post(registry: Registry, notice: Notice) -> None:
    registry.post(_NOTICE + json.dumps(notice))


def notices() -> Iterator[tuple[frozenset[int], Notice]]:
    """The named limits of this user's running apps, with each app's masters, the latest last."""

    def tuples(value: Any) -> Any:
        return tuple(map(tuples, value)) if isinstance(value, list) else value

    for group, masters in groups.running(groups.APP).items():
        posts = Registry(Store(store=f"shared://{group}")).read(_NOTICE)
        for text, _ in sorted(posts, key=lambda post: post[1]):
            yield frozenset(masters), Notice(*tuples(json.loads(text)))


def _is_outside(frame: FrameType) -> bool:
    """The command's service is an app like any other."""
    module = frame.f_globals.get("__name__", "")
    is_library = module.startswith("sluicegate.") and not module.startswith("sluicegate.cli.")
    return not is_library or frame.f_back is None


def _where_it_is_kept(app: object) -> tuple[str, str, str]:
    """The module, the file and the variable that hold an app.

    An app that a server got from a factory has none, and so is shared only by that server.
    """
    modules = (it for it in [*sys.modules.values()] if type(it) is ModuleType)
    found = (
        (module.__name__, file, name)
        for module in modules
        if isinstance(file := vars(module).get("__file__"), str)
        for name, value in [*vars(module).items()]
        if value is app and app is not None
    )
    nowhere = "", "<factory>", str(getattr(app, "title", ""))
    return min(found, key=lambda place: place[1:], default=nowhere)


def _server_lineage() -> list[int]:
    """A server that a test starts does not work for the test process."""
    lineage = program.lineage()
    return lineage[:-1] if lineage[1:] and lineage[-1] == testing.test_process() else lineage


@cache
def _join(source: Source, server_in_a_test: int | None) -> str:
    """A server in a test run is never found by its source, and so shares with no other."""
    master, known = program.master_among(_server_lineage()), program.what_its_processes_know()
    common: list[object] = [(source.real_file, source.folder)]
    if source.file.startswith("<"):
        common = []
    elif server_in_a_test is not None:
        # To a test, supervisord and all that it runs are one server.
        is_supervised = "SUPERVISOR_ENABLED" in os.environ and not testing.is_test_process()
        common = [(common, process.name_of(os.getppid()))] if is_supervised else []
    if program.lineage()[-1] == testing.test_process():
        known = [process.name_of(master)]
    # These servers have one app, which is still the same when a reload finds it in another folder.
    is_the_only_app = "gunicorn.arbiter" in sys.modules or "uwsgi" in sys.modules
    code = source.module if is_the_only_app else source.file
    group = groups.join(groups.APP, master, [(code, it) for it in known], common)
    open_store(group)
    return group


def _is_on_its_own(group: str) -> bool:
    is_worker = len(_server_lineage()) > 1 or (
        process.is_in_a_forking_server() and process.may_have_an_unknown_master()
    )
    return testing.is_test_process() or not (is_worker or open_store(group).has_other_users())
