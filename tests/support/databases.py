"""What the tests of databases do with a limiter, again and again."""

from __future__ import annotations

import traceback
from typing import Any

import pytest

from sluicegate import Limiter, StoreError
from support.database_servers import PASSWORD
from support.servers import wait_for


def limiter_at(url: Any, rate: str = "5/hour", **options: Any) -> Limiter:
    return Limiter(rate, store=url, name="x", **options)


def works(url: str) -> bool:
    return not limiter_at(url, "1000/hour", on_error="raise").decide().degraded


def is_refused(url: str, match: str, error: type[Exception] = StoreError) -> bool:
    """Whether it is an error whatever `on_error` says, which shows no password."""
    with pytest.raises(error, match=match) as raised:
        limiter_at(url, on_error="allow")
    return PASSWORD not in "".join(traceback.format_exception(raised.value, limit=0))


def is_an_outage(url: str) -> bool:
    return limiter_at(url).decide().degraded


def wait_until_served(limiter: Limiter) -> None:
    wait_for(lambda: not limiter.peek(1, "is it back").degraded)
