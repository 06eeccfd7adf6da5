import math

import pytest

from sluicegate import Limiter, ManualClock

DAY = 86400


@pytest.mark.parametrize(
    ("rate", "amount", "seconds"),
    [
        *[
            (rate, 100, 60)
            for rate in [
                "100/minute",
                "100 per minute",
                "100/min",
                "100/m",
                " 100 / MINUTE ",
                "100PerMinute",
                "100/minutes;",
                "100 requests per 1 minute",
                "\ufeff100\u00a0per\tminute\r\n",
                "100.0/60s",
            ]
        ],
        ("10r/s", 10, 1),
        ("10/5s", 10, 5),
        ("10 per 5 seconds", 10, 5),
        ("5/250ms", 5, 0.25),
        ("5/1MS", 5, 0.001),
        ("5/1.5h", 5, 5400),
        ("1,000/hour", 1000, 3600),
        ("1 000/hour", 1000, 3600),
        ("1,000,000/hour", 10**6, 3600),
        ("10_000/day", 10_000, DAY),
        ("10k/week", 10_000, 7 * DAY),
        ("1.1K/day", 1100, DAY),
        ("1000000000000000/3650 days", 10**15, 3650 * DAY),
        ("100/minute burst 20", 20, 12),
        ("100/minuteBURST1,000", 1000, 600),
        ("1.5/second", 2, 1.333334),
        ("0.125/second", 1, 8),
        (f"{100 / 3}/second burst 100", 100, 3),
        ("1M/month", 10**6, 31 * DAY),
        ("1m/3 months", 10**6, 90 * DAY),
        ("5/year", 5, 365 * DAY),
        ("5/10 years", 5, 3652 * DAY),
        ("1000/calendar day", 1000, DAY),
        ("1000 per calendar week", 1000, 4 * DAY),
    ],
)
def test_a_rate_means_what_it_says(rate, amount, seconds):
    limiter = Limiter(rate, clock=ManualClock())
    decision = limiter.decide(amount)
    assert (decision.allowed, decision.limit, decision.remaining) == (True, amount, 0)
    assert decision.reset_after == seconds


@pytest.mark.parametrize(
    ("rate", "second_rule"),
    [
        ("2/second;100/hour", "100/hour"),
        ("2/second,100/hour", "100/hour"),
        ("2/second, 1,000/hour", "1,000/hour"),
        ("2/second burst 2,100/hour", "100/hour"),
        ("2/second burst 2, 100/hour", "100/hour"),
    ],
)
def test_rules_are_joined_by_semicolons_or_commas(rate, second_rule):
    clock = ManualClock()
    limiter = Limiter(rate, clock=clock)
    assert [limiter.allow() for _ in range(3)] == [True, True, False]
    clock.advance(1)
    while decision := limiter.decide():
        clock.advance(1)
    assert decision.rule == second_rule


@pytest.mark.parametrize(
    ("rate", "cause"),
    [
        ("", "empty"),
        (" ; ", "empty"),
        ("2/fortnight", 'unknown unit "fortnight"'),
        ("1/s; 2/fortnight", 'in "2/fortnight"'),
        ("1,5/second", "ambiguous"),
        ("1.000/hour", "ambiguous"),
        ("10 5/s", "ambiguous"),
        ("100/M", "minute or month"),
        ("100", 'expected "/"'),
        ("100/", "expected a unit"),
        ("/minute", "expected a number"),
        ("-1/minute", "0 or more"),
        ("nan/minute", "expected a number"),
        ("1.2.3/minute", "not a number"),
        ("1/minute 2/hour", "before the next"),
        ("1/0s", "1 ms to 10 years"),
        ("1/0.5ms", "1 ms to 10 years"),
        ("1/11 years", "1 ms to 10 years"),
        ("1000000000000001/day", "10\\^15"),
        ("1/calendar minute", "whole hours"),
        ("1.5/month", "whole amount"),
        ("10/minute burst", "expected a number"),
        ("10/minute burst 1.5", "whole number"),
        ("0/minute burst 5", "above 0"),
        (";".join(f"1/{n}s" for n in range(1, 18)), "maximum is 16"),
        ("1/s" + " " * 1022, "1024 characters"),
    ],
)
def test_a_bad_rate_names_its_cause(rate, cause):
    with pytest.raises(ValueError, match=cause):
        Limiter(rate)


def test_zero_refuses_everything():
    decision = Limiter("0/second").decide()
    assert (decision.allowed, decision.retry_after) == (False, math.inf)


def test_twin_rules_each_count_once():
    limiter = Limiter("4/minute; 3/minute; 3 per 60 seconds")
    assert sum(limiter.allow() for _ in range(9)) == 3


def test_an_unknown_algorithm_lists_the_known():
    with pytest.raises(ValueError, match="sliding-log, sliding-counter"):
        Limiter("1/s", algorithm="gcra")
