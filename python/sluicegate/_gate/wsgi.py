"""Closing a request's ticket when a sync response ends."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from sluicegate._gate.visit import Visit


class ClosingBody:
    """Closes the ticket just before the client has the whole body, or else when the server does.

    Any later, and a client's next request could find its own slot still taken.
    """

    def __init__(self, visit: Visit, body: Iterable[bytes], length: str | None) -> None:
        self._visit = visit
        self._body = body
        self._length = int(length) if length and length.isdecimal() else math.inf

    def __iter__(self) -> Iterator[bytes]:
        sent = 0
        try:
            for chunk in self._body:
                sent += len(chunk)
                if sent >= self._length:
                    self._visit.close()
                yield chunk
        except Exception:
            self._visit.close()
            raise
        self._visit.close()

    def close(self) -> None:
        # The body first, since its own clean-up may settle the cost.
        try:
            if hasattr(self._body, "close"):
                self._body.close()
        finally:
            self._visit.close()


def closing(visit: Visit, body: Iterable[bytes]) -> ClosingBody:
    lengths = (value for name, value in visit.headers or () if name.lower() == "content-length")
    return ClosingBody(visit, body, next(lengths, None))
