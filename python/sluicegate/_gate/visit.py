"""One request's way through its limits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sluicegate import _errands, _waiting
from sluicegate._native import Budget, HttpOptions, Ticket

if TYPE_CHECKING:
    from sluicegate._gate.limit import Term
    from sluicegate._gate.plan import Plan


class Visit(Ticket):
    """A request's ticket, and its plan."""

    __slots__ = ("plan",)
    plan: Plan

    @property
    def options(self) -> HttpOptions:
        """The innermost gate's, by which `client_address(request)` reads the address."""
        return [*self.plan.accounts.values()][-1].gate._options

    def admitted(self, answer: bool | float) -> bool:
        """Whether the request is admitted, after any wait that `charge` asked for."""
        return answer if isinstance(answer, bool) else _waiting.wait(self)

    def close(self) -> None:
        """At the end of the response: applies `count_if`, and frees the request's slots."""
        if self.is_open:
            try:
                self.judge()
            finally:
                self.book(True)

    def book_settlement(self) -> None:
        self.book(False)


class RequestReservation:
    """What a request reserved under one limit. It can be kept, and settled after streaming."""

    def __init__(self, reserved: tuple[Visit, Budget] | None) -> None:
        self._reserved = reserved

    def settle(self, actual: float) -> None:
        """Books the true cost: a debt if it is more than was reserved, and else a refund.

        It never blocks an event loop, and so is not awaited.
        """
        if self._reserved is not None:
            visit, budget = self._reserved
            visit.settle(budget, actual)
            visit.book_settlement()


class AsyncVisit(Visit):
    """The same, for a request on an event loop, which a remote store must not block."""

    __slots__ = ("is_remote",)
    is_remote: bool
    """Set only once the request has used a remote store."""

    async def admit(self, request: Mapping[str, Any], terms: list[Term]) -> bool:
        """Charges the terms, and waits for the request's turn if they allow that."""
        is_remote = bool(terms) and terms[0][0].is_remote
        if is_remote:
            self.is_remote = self.is_open = True
            answer = await _errands.call(self.charge, request, terms)
        else:
            answer = self.charge(request, terms)
        return answer if isinstance(answer, bool) else await _waiting.wait_async(self, is_remote)

    async def close_async(self) -> None:
        if self.is_open:
            try:
                self.judge()
            finally:
                if self.is_due and hasattr(self, "is_remote"):
                    await _errands.finishing(_errands.call(self.book, True))
                else:
                    self.book(True)

    def book_settlement(self) -> None:
        is_remote = hasattr(self, "is_remote")
        if is_remote and self.is_open:
            return  # It goes with the freeing of the slots, in one round trip.
        if is_remote and _errands.running_loop():
            _errands.in_background(_errands.call(self.book, False))
        else:
            self.book(False)
