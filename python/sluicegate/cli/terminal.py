"""Writing to standard error: complaints, and progress."""

from __future__ import annotations

import sys
import time

_BAR_WIDTH = 30
_SECONDS_BETWEEN_DRAWS = 0.1


def printable(text: str) -> str:
    """Spells out whatever a terminal would obey, or would not show."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def complain(message: str) -> None:
    print(f"sluicegate: {printable(message)}", file=sys.stderr)


class Progress:
    """Bytes read, shown only on a terminal. `total` is `None` where it is not known."""

    def __init__(self, total: int | None) -> None:
        self._total = total
        self._done = 0
        self._width = 0
        self._next_draw = 0.0 if sys.stderr.isatty() else float("inf")

    def advance(self, size: int) -> None:
        self._done += size
        if time.monotonic() >= self._next_draw:
            self._next_draw = time.monotonic() + _SECONDS_BETWEEN_DRAWS
            text = f"{self._done / 1e6:,.0f} MB"
            if self._total:
                share = min(self._done / self._total, 1)
                text = f"[{'#' * round(share * _BAR_WIDTH):{_BAR_WIDTH}}] {share:4.0%}  {text}"
            self._width = len(text)
            print(f"\r{text}", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._width:
            print(f"\r{' ' * self._width}\r", end="", file=sys.stderr, flush=True)
