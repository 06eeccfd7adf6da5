"""Limits as decorators: gates for the frameworks whose views are functions and classes."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
import types
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, cast

from sluicegate._gate import marks
from sluicegate._gate.admission import Admission
from sluicegate._gate.base import App, BaseGate, not_attached
from sluicegate._gate.limit import Limit, Target, is_async
from sluicegate._gate.plan import NO_PLAN, Planner
from sluicegate._native import Stage


class ViewGate(BaseGate[App]):
    def _apply(self, limit: Limit, target: Target) -> Target:
        if self._is_group(target):
            return super()._apply(limit, target)
        if isinstance(target, type) and hasattr(target, self._dispatch_method):
            dispatch = getattr(target, self._dispatch_method)
            setattr(target, self._dispatch_method, self._wrap(limit, dispatch))
            Planner.forget_all()
            return target
        if isinstance(target, type) or not callable(target):
            raise TypeError(f"a limit goes on a view or a group of them, not on {target!r}")
        for layer in marks.layers(target):
            self._mark(limit, layer)
        return cast(Target, self._wrap(limit, target))

    def _wrap(self, limit: Limit, view: Callable[..., Any]) -> Callable[..., Any]:
        """A wrapper that makes sure of its limit, wherever it is called from."""
        where = (getattr(view, "__qualname__", ""), len(marks.enforced_by(view)))
        template = cast(types.FunctionType, self._wrapper(limit, where, view))
        # Some frameworks resolve the view's string annotations in the wrapper's globals.
        scope = getattr(inspect.unwrap(view), "__globals__", {})
        wrapper = types.FunctionType(template.__code__, scope, closure=template.__closure__)
        functools.update_wrapper(wrapper, view)
        marks.writable_marks_on(wrapper).enforces = limit
        return wrapper

    def _pending(
        self, admission: Admission | None, limit: Limit, where: tuple[str, int]
    ) -> Stage | None:
        """What is left for a limit's wrapper to do."""
        if not self._enabled:
            return None
        plan = admission.plan if admission else NO_PLAN
        if stage := plan.in_wrapper.get(limit):
            return stage
        if account := plan.accounts.get(self):
            # No plan could see this wrapper: it may be on a helper that the view calls.
            limit = self._named.in_force(limit)
            if limit.provided:
                raise RuntimeError(f"a limit with Depends goes on an endpoint, not on {where[0]}")
            applies = limit.rate is not None and limit.covers(self._current_method())
            place = (*plan.place, *where)
            members = [(limit, account.budget(limit, place))] if applies else None
            return Stage(members, self, is_catchable=True) if members else None
        if self._is_serving():
            raise RuntimeError(not_attached(where[0] or "this view"))
        return None

    @abstractmethod
    def _current_method(self) -> str: ...

    @abstractmethod
    def _wrapper(self, limit: Limit, where: tuple[str, int], view: Callable[..., Any]) -> object:
        """A function that uses no global names."""


class RaisingGate(ViewGate[App]):
    """For frameworks that know the request in progress, and let a wrapper refuse it by raising."""

    def _wrapper(self, limit: Limit, where: tuple[str, int], view: Callable[..., Any]) -> object:
        current_admission, pending = self._current_admission, self._pending
        enforce, enforce_sync = self._enforce, self._enforce_sync

        async def limited_async(*args: Any, **kwargs: Any) -> Any:
            admission = current_admission()
            if (admission is None or limit not in admission.plan.covered) and (
                stage := pending(admission, limit, where)
            ):
                await enforce(admission, stage)
            return await view(*args, **kwargs)

        def limited(*args: Any, **kwargs: Any) -> Any:
            admission = current_admission()
            if (admission is None or limit not in admission.plan.covered) and (
                stage := pending(admission, limit, where)
            ):
                enforce_sync(admission, stage)
            return view(*args, **kwargs)

        return limited_async if is_async(view) else limited

    @abstractmethod
    def _enforce(self, admission: Any, stage: Stage) -> Awaitable[None]:
        """Charges the stage from inside a wrapper, and raises to refuse."""

    @abstractmethod
    def _enforce_sync(self, admission: Any, stage: Stage) -> None: ...


def is_called_from(*modules: str) -> bool:
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_globals.get("__name__") in modules for frame, _ in frames)
