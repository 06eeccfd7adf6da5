"""Where a gate keeps usage. By default that is memory which all of its app's processes share."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from sluicegate._host import apps, testing, upgrade
from sluicegate._host.apps import Notice, Parts
from sluicegate._host.groups import fingerprint
from sluicegate._native import Adaptive, Monitor, Registry, Store

if TYPE_CHECKING:
    from sluicegate._native import _Key, _OnError


class Storage:
    """A gate's storage options, checked."""

    def __init__(
        self,
        url: object,
        name: str | None,
        clock: Callable[[], float] | None,
        on_error: _OnError,
        adaptive: Adaptive | None = None,
        max_memory: int | None = None,
    ) -> None:
        if not isinstance(adaptive, Adaptive | None):
            raise TypeError(
                f"adaptive must be a sluicegate.Adaptive, not {type(adaptive).__name__}"
            )
        self.adaptive = adaptive
        if url is None and clock is None:
            url = os.environ.get("SLUICEGATE_STORE", "").strip() or None
        self.ends_with_the_app = url is None and clock is None
        self.clock = clock
        self.url = url
        self.name = name
        self.max_memory = max_memory
        self.on_error = on_error
        self._checked = self.open()  # Bad options need not wait for an app.

    def open(self) -> Store:
        return Store(
            store=self.url, clock=self.clock, on_error=self.on_error, max_memory=self.max_memory
        )


class _Place(NamedTuple):
    """Where an app's limits are, for as long as `owner` is the same."""

    owner: object
    """The app's group of processes, or a test's clock."""
    store: Store
    prefix: Parts
    monitor: Monitor


class Space:
    """One app's part of a store, and of the registry in which its workers count."""

    def __init__(
        self, storage: Storage, app_name: str, nth_gate: int = 0, suffix: str = ""
    ) -> None:
        """`suffix` asks for a file apart from the app's other gates, if there is no store."""
        self._storage = storage
        self._name = () if storage.name is None else (storage.name,)
        self._source, code = apps.Source.of_caller()
        self._app: Parts = (code, suffix, app_name, nth_gate, *self._name)
        # A file has one size, so gates share one only if they ask for the same.
        self._suffix = suffix + (
            "" if storage.max_memory is None else f"-{int(storage.max_memory)}"
        )
        self._token = os.urandom(8).hex()
        self._notices: dict[str, Notice] = {}
        self._place: _Place | None = None
        self._place_in_test: _Place | None = None
        self._earlier = None
        if storage.ends_with_the_app:
            parts = (app_name, *self._name)
            self._earlier = upgrade.earlier_place(self._source.file, self._suffix, parts)
        # The store is opened now, since a server's master may be about to fork and change user.
        self._store = self._open(self._group())

    def locate(self, limit: _Key) -> tuple[Store, _Key]:
        """The store for a limit, and what it is called there."""
        place = self._current_place()
        return place.store, _within(place.prefix, limit)

    @property
    def monitor(self) -> Monitor:
        return self._current_place().monitor

    def announce(self, name: str, rate: str | None, algorithm: str | None, is_global: bool) -> None:
        url = self._storage.url
        store = "" if url is None else fingerprint(str(url).strip())
        notice = Notice(name, name, store, rate, algorithm, is_global, gate=self._storage.name)
        self._notices[name] = notice
        self._post(notice)

    def _group(self) -> str | None:
        """A gate that has only a clock of its own shares nothing."""
        is_private = self._storage.url is None and not self._storage.ends_with_the_app
        return None if is_private else self._source.group()

    def _store_name(self, group: str) -> str:
        return self._earlier[0] if self._earlier else group + self._suffix

    def _open(self, group: str | None) -> Store:
        storage = self._storage
        if group is None or not storage.ends_with_the_app:
            return storage.open()
        return apps.open_store(self._store_name(group), storage.on_error, storage.max_memory)

    def _prefix(self, app: Parts) -> Parts:
        if not self._storage.ends_with_the_app:
            return self._name
        return self._earlier[1] if self._earlier else app

    def _current_place(self) -> _Place:
        if (clock := testing.clock) is not None:
            if self._place_in_test is None or self._place_in_test.owner is not clock:
                storage = self._storage
                store = Store(clock=storage.clock or clock, max_memory=storage.max_memory)
                monitor = Monitor(store, Registry(), "", storage.adaptive)
                self._place_in_test = _Place(clock, store, (), monitor)
            return self._place_in_test
        group = self._group()
        if self._place is None or self._place.owner != group:
            self._place = self._find_place(group)
            for notice in [*self._notices.values()]:
                self._post(notice)
        return self._place

    def _find_place(self, group: str | None) -> _Place:
        storage, store = self._storage, self._store
        if group is None:
            return _Place(
                group, store, self._name, Monitor(store, Registry(), "", storage.adaptive)
            )
        app = self._source.begin_using(self._app, self._token)
        if storage.ends_with_the_app:
            store = self._open(group)
        # Servers in different folders have only their store in common.
        is_beside = storage.url is not None and store.has_a_file
        registry = apps.registry_beside(store) if is_beside else apps.registry_of(group)
        monitor = Monitor(store, registry, f"{fingerprint(app)} ", storage.adaptive)
        return _Place(group, store, self._prefix(app), monitor)

    def _post(self, notice: Notice) -> None:
        if (group := self._group()) is not None:
            prefix = self._place.prefix if self._place else self._prefix(self._app)
            url = "" if notice.store else f"shared://{self._store_name(group)}"
            notice = notice._replace(identity=_within(prefix, notice.name), url=url)
            apps.post(apps.registry_of(group), notice)


def _within(prefix: Parts, limit: _Key) -> _Key:
    return (prefix, limit) if prefix else limit
