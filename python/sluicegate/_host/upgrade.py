"""The default store of a server that was started on release 0.1, and has been reloaded since.

That release named the store after the server's master, and numbered its apps in the order in which
they were made. Such a server goes on counting there until it stops.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from sluicegate._host import groups, process, program
from sluicegate._host.apps import Parts

_NAME = re.compile(r"running-app-1(?P<suffix>[\w-]*)\.\d+\.(?P<master>\d+\.\d+)(@\d+)?")

_apps_made: defaultdict[Parts, Iterator[int]] = defaultdict(itertools.count)


def earlier_place(file: str, suffix: str, app: Parts) -> tuple[str, Parts] | None:
    """The store that release 0.1 had for an app that is being made, and its prefix there."""
    if (name := _stores_of_this_server().get(suffix)) is None:
        return None
    prefix = (file, suffix, *app)
    return name, (*prefix, next(_apps_made[prefix]))


@cache
def _stores_of_this_server() -> dict[str, str]:
    """By the suffix of each. This also removes the stores of servers that have stopped."""
    stores, masters = {}, set(map(process.name_of, program.lineage()))
    for path, name in sorted(groups.files()):
        if (parts := _NAME.fullmatch(name)) and parts["master"] in masters:
            stores[parts["suffix"]] = name.partition("@")[0]
        elif parts and not process.is_running(parts["master"]):
            groups.remove_store(path)
    return stores
