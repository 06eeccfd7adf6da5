"""One request's way through its limits."""

from __future__ import annotations

from typing import Any

from sluicegate import _native
from sluicegate._drive.awaiting import Background, finish_async
from sluicegate._drive.blocking import drive
from sluicegate._drive.wakers import running_loop
from sluicegate._gate.plan import NO_PLAN, Plan
from sluicegate._native import Budget, HttpOptions


class Admission(_native.RequestAdmission):
    """What a request has been charged, and its plan."""

    __slots__ = ("plan",)
    plan: Plan
    """`NO_PLAN` until the route is known, and again once the app has returned."""
    is_async = False
    """Whether an event loop will close it."""

    @property
    def options(self) -> HttpOptions:
        """The innermost gate's, by which `client_address(request)` reads the address."""
        return [*self.plan.accounts.values()][-1].gate._options

    def close(self) -> None:
        """At the end of the response: applies `count_if`, and frees the request's slots."""
        if self.is_open:
            try:
                self.finish()
            finally:
                drive(self.flush(True))

    async def close_async(self) -> None:
        if self.is_open:
            try:
                self.finish()
            finally:
                await finish_async(self.flush(True))

    def settle(self, budget: Budget, actual: float) -> None:
        self.note_cost(budget, actual)
        on_a_loop = running_loop() is not None
        if budget.is_remote and self.plan is not NO_PLAN and (self.is_async or on_a_loop):
            self.is_open = True  # It goes with the freeing of the slots, in one round trip.
        elif (task := self.flush(False)) and on_a_loop:
            Background(task)
        else:
            drive(task)


class RequestReservation:
    """What a request reserved under one limit. It can be kept, and settled after streaming."""

    def __init__(self, reserved: tuple[Any, Budget] | None) -> None:
        self._reserved = reserved

    def settle(self, actual: float) -> None:
        """Books the true cost: a debt if it is more than was reserved, and else a refund.

        It never blocks an event loop, and so is not awaited.
        """
        if self._reserved is not None:
            admission, budget = self._reserved
            admission.settle(budget, actual)
