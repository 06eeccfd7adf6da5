"""Closing a request's admission when a sync response ends."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from sluicegate._gate.admission import Admission


class ClosingBody:
    """Closes the admission just before the client has the whole body, or else when the server does.

    Any later, and a client's next request could find its own slot still taken.
    """

    def __init__(self, admission: Admission, body: Iterable[bytes], length: str | None) -> None:
        self._admission = admission
        self._body = body
        self._length = int(length) if length and length.isdecimal() else math.inf

    def __iter__(self) -> Iterator[bytes]:
        sent = 0
        try:
            for chunk in self._body:
                sent += len(chunk)
                if sent >= self._length:
                    self._admission.close()
                yield chunk
        except Exception:
            self._admission.close()
            raise
        self._admission.close()

    def close(self) -> None:
        # The body first, since its own clean-up may settle the cost.
        try:
            if hasattr(self._body, "close"):
                self._body.close()
        finally:
            self._admission.close()


def closing(admission: Admission, body: Iterable[bytes]) -> ClosingBody:
    lengths = (value for name, value in admission.headers or () if name.lower() == "content-length")
    return ClosingBody(admission, body, next(lengths, None))
