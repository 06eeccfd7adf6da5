"""The refusal."""

from typing import Any


class RateLimitException(Exception):
    """A call was over the limit. The window ends in `period_remaining` seconds."""

    def __init__(self, message: str, period_remaining: float) -> None:
        super().__init__(message)
        self.period_remaining = period_remaining

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.period_remaining), vars(self)
