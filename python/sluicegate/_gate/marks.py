"""Leaving limits on views and groups, and finding them again through other decorators.

A limit both wraps a view and marks it. Under the route's decorator the framework holds the
wrapper; above it the framework already holds the view, and only the mark can tell.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

AnyLimit = TypeVar("AnyLimit")


@dataclass(eq=False)
class Marks(Generic[AnyLimit]):
    owner: object
    """`functools.wraps` copies attributes, so marks say whom they are really on."""
    limits: list[AnyLimit] = field(default_factory=list)
    exempt_from: list[object] = field(default_factory=list)
    enforces: AnyLimit | None = None
    """Set on a limit's own wrapper."""
    accounts: list[Any] = field(default_factory=list)
    """On an app, one for each gate that is attached to it."""


class Marker(Generic[AnyLimit]):
    """Keeps marks in one attribute. Markers with different attributes never see each other's."""

    def __init__(self, attribute: str) -> None:
        self._attribute = attribute

    def marks_on(self, target: object) -> Marks[AnyLimit]:
        marks = getattr(target, self._attribute, None)
        return marks if isinstance(marks, Marks) and marks.owner is target else Marks(target)

    def writable_marks_on(self, target: object) -> Marks[AnyLimit]:
        marks = self.marks_on(target)
        with contextlib.suppress(AttributeError):  # Bound methods; their functions take the mark.
            setattr(target, self._attribute, marks)
        return marks

    def enforced_by(self, view: object) -> list[AnyLimit]:
        """The limits whose wrappers a call to the view passes through."""
        return [limit for layer in layers(view) if (limit := self.marks_on(layer).enforces)]

    def declared_above(self, view: object, earlier_views: Iterable[object]) -> list[AnyLimit]:
        """The limits that were put on the view after a route took it, from the outside in.

        If an earlier route holds a limit's wrapper, the limit came first, and this route was given
        the bare view on purpose.
        """
        bare = getattr(view, "__func__", view)
        limits = self.marks_on(bare).limits[::-1]
        for earlier in earlier_views if limits else ():
            if any(layer is bare for layer in layers(earlier)):
                limits = [limit for limit in limits if limit not in self.enforced_by(earlier)]
        return limits

    def exemptions(self, view: object) -> list[Any]:
        """All that the view, or anything that it wraps, is exempt from."""
        return [it for layer in layers(view) for it in self.marks_on(layer).exempt_from]


# All gates share one marker.
_MARKER: Marker[Any] = Marker("_sluicegate_marks")
marks_on = _MARKER.marks_on
writable_marks_on = _MARKER.writable_marks_on
enforced_by = _MARKER.enforced_by
declared_above = _MARKER.declared_above


def is_exempt(view: object, gate: object) -> bool:
    return gate in _MARKER.exemptions(view)


def layers(view: object) -> list[Any]:
    """The view and all that it wraps, from the outside in."""
    found = [view]
    for layer in found:
        found += [inner for inner in _wrapped_by(layer) if not any(inner is seen for seen in found)]
    return found


def _wrapped_by(layer: Any) -> Iterator[object]:
    if inspect.ismethod(layer):
        yield layer.__func__
    elif isinstance(layer, functools.partial):
        yield layer.func
    elif "__wrapped__" in getattr(layer, "__dict__", ()):
        yield layer.__wrapped__
    elif inspect.isfunction(layer):
        # A decorator that skips `functools.wraps` still closes over a function from elsewhere.
        # One from the same scope is only a neighbour that the view may call.
        for cell in layer.__closure__ or ():
            with contextlib.suppress(ValueError):  # An empty cell.
                inner = cell.cell_contents
                if inspect.isfunction(inner) and _is_handed_in(inner, layer):
                    yield inner


def _is_handed_in(inner: Any, outer: Any) -> bool:
    home, scope = (function.__qualname__.rpartition(".")[0] for function in (inner, outer))
    return home != scope or inner.__code__ is outer.__code__
