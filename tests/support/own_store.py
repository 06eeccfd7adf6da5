"""A store of a user's own, in a dictionary, which tests can look into and spoil."""

import contextlib
import os
import threading
import time

from sluicegate.stores import Connection, Database


class Dictionary(Database):
    """A copy shares the rows, as another process would."""

    def __init__(self):
        self.rows, self.lifetimes, self.calls, self.sweeps = {}, {}, [], []
        self.lock = threading.Lock()
        self.now = time.time
        self.before = lambda method: None

    def connect(self):
        return Link(self)

    @contextlib.contextmanager
    def holding_replies(self):
        """Gives an event that is set once a write has begun."""
        has_begun, may_end = threading.Event(), threading.Event()
        self.before = lambda method: method == "replace" and (has_begun.set() or may_end.wait())
        try:
            yield has_begun
        finally:
            may_end.set()


class Link(Connection):
    def __init__(self, database):
        self.database = database

    def called(self, method):
        self.database.calls.append(method)
        self.database.before(method)

    def read(self, key):
        self.called("read")
        return self.database.rows.get(key)

    def replace(self, key, version, value, seconds):
        self.called("replace")
        rows = self.database.rows
        with self.database.lock:
            if is_unchanged := rows.get(key, (None, None))[1] == version:
                rows[key], self.database.lifetimes[key] = (value, os.urandom(8)), seconds
            return is_unchanged, rows.get(key)

    def remove_expired(self, most):
        self.database.sweeps.append(most)
        return 0

    def now(self):
        return self.database.now()
