"""The algorithms in plain Python, as a reference that shares no code with any store.

Times are in whole microseconds. The model is written to be easy to check, and not to be fast.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from datetime import datetime, timezone
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from sluicegate import Decision

_SECOND = 1_000_000
_DAY = 86_400 * _SECOND
_SPANS = {"s": _SECOND, "second": _SECOND, "minute": 60 * _SECOND, "hour": 3600 * _SECOND}
_SPANS |= {"day": _DAY, "week": 7 * _DAY}
_MONTHS = {"month": 1, "year": 12}
_FIRST_MONDAY = 4 * _DAY
_RULE = re.compile(r"([\d.]+)/(calendar )?(\d*) ?([a-z]+?)s?(?: burst (\d+))?")
_LOG_SIZES = {"sliding-log": (1125, 1000), "sliding-counter": (67, 60)}
"""How many entries each log keeps exactly, and into how many slices it then cuts its window."""


class Expected(NamedTuple):
    """The fields of a `Decision`."""

    allowed: bool
    retry_after: float
    remaining: int
    reset_after: float
    limit: int
    rule: str


class Model:
    """Checks one limiter's decisions, which must be given to it in order.

    A log that has merged its entries may give a token back late, by up to one slice. So the model
    counts twice, with tokens on time and as late as they may be, and a decision must lie between
    the two. For all other usage the two are equal, and the check is exact.
    """

    def __init__(self, rate: str, algorithm: str, clock: Callable[[], float]) -> None:
        self._rules, self._algorithm, self._clock = rate.split("; "), algorithm, clock
        self._usage: dict[object, list[dict[str, _Usage]]] = {}

    def check(self, decision: Decision, cost: int, key: object = None, spends: bool = True) -> None:
        now = round(self._clock() * _SECOND)
        if key not in self._usage:
            self._usage[key] = [
                {rule: _usage_for(rule, self._algorithm, is_late) for rule in self._rules}
                for is_late in (False, True)
            ]
        charged = cost if spends and decision.allowed else 0
        on_time, late = (_decide(usage, now, cost, charged) for usage in self._usage[key])
        for field in Expected._fields:
            least, most = sorted([getattr(on_time, field), getattr(late, field)])
            assert least <= getattr(decision, field) <= most, f"wrong {field} in {decision}"


def _decide(usages: dict[str, _Usage], now: int, cost: int, charged: int) -> Expected:
    answers = []
    for rule, usage in usages.items():
        usage.move_to(now)
        wait = usage.wait_for(usage.limit - cost) / _SECOND if cost <= usage.limit else math.inf
        if charged:
            usage.charge(charged)
        remaining, reset = max(usage.limit - usage.used(), 0), usage.wait_for(0) / _SECOND
        answers.append(Expected(wait == 0, wait, remaining, reset, usage.limit, rule))
    # A decision describes the rule that refuses for longest, or else the one with least left.
    return min(answers, key=lambda it: (-it.retry_after, it.remaining, -it.reset_after))


def _usage_for(rule: str, algorithm: str, is_late: bool) -> _Usage:
    parts = _RULE.fullmatch(rule)
    assert parts, f"the model cannot read the rule {rule!r}"
    amount, on_calendar, count, unit, burst = parts.groups()
    if unit in _MONTHS:
        return _Window(int(amount), partial(_end_of_months, int(count or 1) * _MONTHS[unit]))
    span = int(count or 1) * _SPANS[unit]
    if on_calendar or (algorithm == "fixed-window" and not burst):
        origin = _FIRST_MONDAY if on_calendar and unit == "week" else 0
        return _Window(int(amount), lambda now: now + span - (now - origin) % span)
    if burst or algorithm.endswith("bucket"):
        return _Bucket(int(burst or amount), Fraction(amount) / span)
    if algorithm == "weighted-counter":
        return _WeightedCounter(int(amount), span)
    most_entries, slices = _LOG_SIZES[algorithm]
    return _Log(int(amount), span, most_entries, -(-span // slices) if is_late else 0)


def _end_of_months(months: int, now: int) -> int:
    today = datetime.fromtimestamp(now // _SECOND, timezone.utc)
    since_1970 = (today.year - 1970) * 12 + today.month - 1
    years, month = divmod((since_1970 // months + 1) * months, 12)
    return int(datetime(1970 + years, month + 1, 1, tzinfo=timezone.utc).timestamp()) * _SECOND


class _Usage(ABC):
    """One key's usage under one rule."""

    limit: int
    now = 0

    def move_to(self, now: int) -> None:
        self.now = now

    def wait_for(self, level: int) -> int:
        """How long it is until at most `level` tokens count."""
        return 0 if self.used() <= level else self.time_to_fall_to(level)

    @abstractmethod
    def used(self) -> int: ...

    @abstractmethod
    def charge(self, tokens: int) -> None: ...

    @abstractmethod
    def time_to_fall_to(self, level: int) -> int: ...


class _Window(_Usage):
    def __init__(self, limit: int, end_of_window: Callable[[int], int]) -> None:
        self.limit, self.end_of_window = limit, end_of_window
        self.by_end = Counter[int]()

    def move_to(self, now: int) -> None:
        self.now, self.end = now, self.end_of_window(now)

    def used(self) -> int:
        return self.by_end[self.end]

    def charge(self, tokens: int) -> None:
        self.by_end[self.end] += tokens

    def time_to_fall_to(self, level: int) -> int:
        return self.end - self.now


class _WeightedCounter(_Usage):
    def __init__(self, limit: int, span: int) -> None:
        self.limit, self.span = limit, span
        self.by_window = Counter[int]()

    def counts(self) -> tuple[int, int, int]:
        """The previous window's tokens, the current window's, and the time left in it."""
        window, elapsed = divmod(self.now, self.span)
        return self.by_window[window - 1], self.by_window[window], self.span - elapsed

    def used(self) -> int:
        previous, current, left = self.counts()
        return current + math.ceil(Fraction(previous * left, self.span))

    def charge(self, tokens: int) -> None:
        self.by_window[self.now // self.span] += tokens

    def time_to_fall_to(self, level: int) -> int:
        previous, current, left = self.counts()
        if current <= level:
            return left - (level - current) * self.span // previous
        return left + self.span - level * self.span // current


class _Bucket(_Usage):
    def __init__(self, limit: int, refill: Fraction) -> None:
        self.limit, self.refill = limit, refill
        self.level = self.level_when_charged = Fraction(0)
        self.charged_at = 0

    def move_to(self, now: int) -> None:
        # When the clock steps back, the usage moves back with it.
        self.now, self.charged_at = now, min(self.charged_at, now)
        drained = (now - self.charged_at) * self.refill
        self.level = max(self.level_when_charged - drained, Fraction(0))

    def used(self) -> int:
        return math.ceil(self.level)

    def charge(self, tokens: int) -> None:
        self.level = self.level_when_charged = self.level + tokens
        self.charged_at = self.now

    def time_to_fall_to(self, level: int) -> int:
        return math.ceil((self.level - level) / self.refill)


class _Log(_Usage):
    def __init__(self, limit: int, span: int, most_entries: int, lateness: int) -> None:
        """Tokens come back `lateness` late, once the log has had more than `most_entries`."""
        self.limit, self.span = limit, span
        self.most_entries, self.lateness = most_entries, lateness
        self.lifetime, self.total = span, 0
        self.entries = deque[tuple[int, int]]()

    def move_to(self, now: int) -> None:
        self.now = now
        if self.entries and (step_back := self.entries[-1][0] - now) > 0:
            self.entries = deque((time - step_back, tokens) for time, tokens in self.entries)
        while self.entries and self.entries[0][0] + self.lifetime <= now:
            self.total -= self.entries.popleft()[1]

    def used(self) -> int:
        return self.total

    def charge(self, tokens: int) -> None:
        self.total += tokens
        if self.entries and self.entries[-1][0] == self.now:
            tokens += self.entries.pop()[1]
        self.entries.append((self.now, tokens))
        if len(self.entries) > self.most_entries:
            self.lifetime = self.span + self.lateness

    def time_to_fall_to(self, level: int) -> int:
        # The newest tokens are the last to go, so the count starts from them.
        newest_first = reversed(self.entries)
        time, staying = next(newest_first)
        while staying <= level:
            time, tokens = next(newest_first)
            staying += tokens
        return time + self.lifetime - self.now
