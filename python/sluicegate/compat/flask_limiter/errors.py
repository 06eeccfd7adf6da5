"""The refusal."""

from werkzeug.exceptions import TooManyRequests
from werkzeug.sansio.response import Response

from .._web.declared import Check, describe


class RateLimitExceeded(TooManyRequests):
    """Flask sends `response` if there is one, or else Werkzeug's page for a 429."""

    def __init__(self, limit: Check, response: Response | None = None) -> None:
        self.limit = limit
        super().__init__(description=describe(limit), response=response)
