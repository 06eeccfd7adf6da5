"""httpx and httpx2, whichever are installed. They are alike, but each has its own classes."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import Any

# httpx2 can stand in under both names.
LIBRARIES: set[Any] = {import_module(name) for name in ("httpx", "httpx2") if find_spec(name)}
if not LIBRARIES:
    raise ModuleNotFoundError("sluicegate.httpx needs httpx or httpx2", name="httpx")


def library_of(request: object) -> Any:
    for library in LIBRARIES:
        if isinstance(request, library.Request):
            return library
    raise TypeError(f"expected a request of httpx or httpx2, not {type(request).__name__}")


def of_each(name: str) -> Any:
    """A class that derives from each library's class of this name."""
    return type(name, tuple(getattr(library, name) for library in LIBRARIES), {})
