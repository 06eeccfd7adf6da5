"""Limits by path, for middleware that knows nothing of an app's routes."""

from __future__ import annotations

import posixpath
import re
from typing import Any, cast

from sluicegate._gate import marks
from sluicegate._gate.base import App, BaseGate
from sluicegate._gate.limit import Limit, Target
from sluicegate._gate.plan import Plan, Planner, Route


def _normal(path: str) -> str:
    """Apps commonly serve `//login/` as `/login`, so it must not escape that limit."""
    return posixpath.normpath("/" + path.lstrip("/"))


_PLACEHOLDER = re.compile(r"\{[^/{}]*\}")


class _Pattern:
    def __init__(self, text: str, number: int) -> None:
        self.text = text
        stem = text.removesuffix("/*").removesuffix("/")
        if "*" in stem:
            raise ValueError(f'invalid path {text!r}: "*" can only end one, as in "/api/*"')
        self.segments = stem.split("/")[1:]
        self.is_prefix = text.endswith("/*")
        self.depth = len(self.segments), not self.is_prefix, -stem.count("{"), number


class _Node:
    """The patterns that begin with the same segments. A path meets only those on its own way."""

    def __init__(self) -> None:
        self._by_text: dict[str, _Node] = {}
        self._by_form: dict[re.Pattern[str], _Node] = {}
        self._prefixes: list[_Pattern] = []
        self._whole: list[_Pattern] = []

    def add(self, pattern: _Pattern) -> None:
        node = self
        for segment in pattern.segments:
            if len(parts := _PLACEHOLDER.split(segment)) == 1:
                node = node._by_text.setdefault(segment, _Node())
            else:
                form = re.compile("[^/]+".join(map(re.escape, parts)))
                # A new dict, since a request on another thread may be going through the old one.
                node._by_form = {form: _Node(), **node._by_form}
                node = node._by_form[form]
        (node._prefixes if pattern.is_prefix else node._whole).append(pattern)

    def matching(self, path: str) -> list[_Pattern]:
        nodes, found = [self], [*self._prefixes]
        for segment in path.split("/")[1:] if path != "/" else ():
            parents, nodes = nodes, []
            for parent in parents:
                if child := parent._by_text.get(segment):
                    nodes.append(child)
                for form, child in parent._by_form.items():
                    if form.fullmatch(segment):
                        nodes.append(child)
            if not nodes:
                break
            for node in nodes:
                found += node._prefixes
        for node in nodes:
            found += node._whole
        return found


class PathGate(BaseGate[App]):
    """Each pattern is a group, within those that are less specific."""

    app: App

    def __init__(self, app: App | None = None, **options: Any) -> None:
        self._patterns: dict[str, _Pattern] = {}
        self._root = _Node()
        self._planner = Planner()
        super().__init__(app, **options)

    def init_app(self, app: App) -> None:
        """Puts the gate in front of an app. Serve the gate in its place."""
        if not callable(app) or getattr(self, "app", app) is not app:
            raise TypeError("this Gate goes in front of one app, which must be callable")
        self.app = app
        super().init_app(cast(App, self))

    def exempt(self, target: Target) -> Target:
        """Lifts every limit that a path pattern would inherit."""
        super().exempt(self._pattern(target))
        return target

    def _apply(self, limit: Limit, target: Target) -> Target:
        self._mark(limit, self._pattern(target))
        return target

    def _pattern(self, target: object) -> _Pattern:
        text = "/*" if target is self or target is getattr(self, "app", self) else target
        if not (isinstance(text, str) and text.startswith("/")):
            raise TypeError(f'this Gate takes a path such as "/login" or "/api/*", not {target!r}')
        text = _normal(text)
        if text not in self._patterns:
            self._patterns[text] = _Pattern(text, len(self._patterns))
            self._root.add(self._patterns[text])
        return self._patterns[text]

    def _plan(self, path: str, method: str) -> Plan:
        found = tuple(self._root.matching(_normal(path)))
        if plan := self._planner.plans.get((found, method)):
            return plan
        matching = sorted(found, key=lambda pattern: pattern.depth)
        own = (marks.marks_on(pattern).limits for pattern in matching if pattern.text != "/*")
        is_covered = any(limit.displaces_the_default(method) for limits in own for limit in limits)
        groups = [("", self), *((pattern.text, pattern) for pattern in matching)]
        return self._planner.plan(found, method, Route(groups, reaches_view=not is_covered))

    def _hook_into(self, app: App) -> None:
        pass

    def _app_name(self, app: App) -> str:
        return str(getattr(self.app, "__qualname__", ""))

    def _is_group(self, target: object) -> bool:
        return isinstance(target, _Pattern)

    def _watch_group(self, group: Any, limited: bool) -> None:
        pass
