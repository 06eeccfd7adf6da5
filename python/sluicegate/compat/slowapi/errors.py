"""The refusal."""

from starlette.exceptions import HTTPException

from .._web.declared import Check, describe


class RateLimitExceeded(HTTPException):
    _limiter: object = None

    def __init__(self, limit: Check) -> None:
        self.limit = limit
        super().__init__(status_code=429, detail=describe(limit))
