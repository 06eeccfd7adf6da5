"""A policy file, followed as it is edited."""

from __future__ import annotations

import logging
import os
import stat
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sluicegate import keys
from sluicegate._native import KeySource
from sluicegate._policy_parser import MAX_BYTES, parse

SETTLING_SECONDS = 1.0
"""Half of a file can be valid, so an edit counts only once it has stood for this long."""


class Setting(NamedTuple):
    rate: str
    key: KeySource | None
    algorithm: str | None


class PolicyFile:
    """Raises `OSError` if the file cannot be read, and `ValueError` if it is bad.

    `check` is given each rate, and makes the file bad by raising `ValueError`.
    """

    def __init__(
        self, path: str | os.PathLike[str], check: Callable[[str], object] | None = None
    ) -> None:
        self.path = Path(path).absolute()  # Links are kept: Kubernetes swaps them to save.
        self._check = check
        content, _ = self._read()
        # One value, so that threads which refresh at once never leave a mismatched pair.
        self._judged = content, self._parse(content)
        self._last_seen = content, time.monotonic()
        self._complaint: str | None = None

    @property
    def limits(self) -> dict[str, Setting]:
        """Those of the last good version."""
        return self._judged[1]

    def refresh(self) -> bool:
        """Takes up a finished edit, and says whether the limits changed. A bad one is logged."""
        judged, before = self._judged
        try:
            content, modified = self._read()
        except OSError as error:
            if self._complaint != str(error):
                self._complaint = str(error)
                _complain(error)
            return False
        self._complaint = None
        if not self._has_settled(content, modified) or content == judged:
            return False
        try:
            limits = self._parse(content)
        except ValueError as error:
            _complain(error)
            limits = before
        self._judged = content, limits
        return limits != before

    def _has_settled(self, content: bytes, modified: float) -> bool:
        if content != self._last_seen[0]:
            self._last_seen = content, time.monotonic()
        # The first serves an app that was idle; the second, a file that is saved over and over.
        ages = abs(time.time() - modified), time.monotonic() - self._last_seen[1]
        return max(ages) >= SETTLING_SECONDS

    def _read(self) -> tuple[bytes, float]:
        if not stat.S_ISREG(self.path.stat().st_mode):  # A pipe would block a request.
            raise OSError(f"{self.path} is not a regular file")
        with self.path.open("rb") as file:
            return file.read(MAX_BYTES + 1), os.fstat(file.fileno()).st_mtime

    def _parse(self, content: bytes) -> dict[str, Setting]:
        try:
            entries = parse(content, _key_source, self._check)
        except ValueError as error:
            raise ValueError(f"{self.path}, {error}") from None
        return {entry[0]: Setting(*entry[1:]) for entry in entries}


@cache
def _key_source(kind: str, header: str = "") -> KeySource:
    """The same object each time, so that equal settings compare equal."""
    if kind == "header":
        return keys.header(header)
    return keys.everyone if kind == "everyone" else keys.client_address


def _complain(error: Exception) -> None:
    logging.getLogger("sluicegate").error("%s; the last good policy stays in force", error)
