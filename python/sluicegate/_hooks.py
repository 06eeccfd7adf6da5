"""All of our Python that the core calls. Each part is imported when it is first needed."""

TYPE_CHECKING = False  # Importing `typing` would take longer than importing the rest.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from sluicegate._native import Limiter, PendingCall, Task


def drive(task: "Task[Any]") -> object:
    from sluicegate._drive import blocking

    return blocking.drive(task)


def make_calls(calls: "list[PendingCall]") -> None:
    from sluicegate._drive import blocking

    blocking.make_calls(calls)


def async_limiter(
    limiter: "Limiter", cls: "type[Limiter]", is_remote: bool, has_slots: bool
) -> object:
    from sluicegate._aio import AsyncLimiter

    return AsyncLimiter(limiter, cls, is_remote, has_slots)


def decorate(limiter: "Limiter", function: "Callable[..., Any]") -> object:
    from sluicegate._decorator import throttled

    return throttled(limiter, function)


def before_first_limiter() -> None:
    from sluicegate._host import program

    program.before_first_limiter()


def reduce_limiter(limiter: "Limiter") -> object:
    from sluicegate._host import copies

    return copies.reduce(limiter)


def adapt_store(store: object) -> object:
    from sluicegate.stores import _adapt

    return _adapt(store)


def start_thread(work: "Callable[[], None]", seconds: float) -> bool:
    from sluicegate.stores import _background

    return _background.start(work, seconds)


def log(level: str, message: str) -> None:
    import logging

    getattr(logging.getLogger("sluicegate"), level)("%s", message)
