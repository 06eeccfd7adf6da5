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


class _Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        stem = text.removesuffix("/*").removesuffix("/")
        if "*" in stem:
            raise ValueError(f'invalid path {text!r}: "*" can only end one, as in "/api/*"')
        segments = "[^/]+".join(map(re.escape, re.split(r"\{[^/{}]*\}", stem)))
        self.matches = re.compile(
            segments + ("(/.*)?" if text.endswith("/*") else "/?"), re.S
        ).fullmatch
        self.depth = stem.count("/"), not text.endswith("/*"), -stem.count("{")


class PathGate(BaseGate[App]):
    """Each pattern is a group, within those that are less specific."""

    app: App

    def __init__(self, app: App | None = None, **options: Any) -> None:
        self._patterns: list[_Pattern] = []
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
        if all(pattern.text != text for pattern in self._patterns):
            self._patterns = sorted(
                [*self._patterns, _Pattern(text)], key=lambda found: found.depth
            )
        return next(pattern for pattern in self._patterns if pattern.text == text)

    def _plan(self, path: str, method: str) -> Plan:
        path = _normal(path)
        matching = tuple([pattern for pattern in self._patterns if pattern.matches(path)])
        if plan := self._planner.plans.get((matching, method)):
            return plan
        own = (marks.marks_on(pattern).limits for pattern in matching if pattern.text != "/*")
        is_covered = any(limit.displaces_the_default(method) for limits in own for limit in limits)
        groups = [("", self), *((pattern.text, pattern) for pattern in matching)]
        return self._planner.plan(matching, method, Route(groups, reaches_view=not is_covered))

    def _hook_into(self, app: App) -> None:
        pass

    def _app_name(self, app: App) -> str:
        return str(getattr(self.app, "__qualname__", ""))

    def _is_group(self, target: object) -> bool:
        return isinstance(target, _Pattern)

    def _watch_group(self, group: Any, limited: bool) -> None:
        pass
