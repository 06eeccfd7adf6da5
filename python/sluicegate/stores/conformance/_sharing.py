"""Several processes on one store. Each is a copy of it, which shares only the server."""

import contextlib
import copy
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sluicegate import Limiter, ManualClock, RateLimitExceeded, Reservation


def _rivals(count: int, rate: str, store: object, **options: Any) -> list[Limiter]:
    stores = [store + " " * n if isinstance(store, str) else copy.copy(store) for n in range(count)]
    return [Limiter(rate, store=own, **options) for own in stores]


def test_rivals_that_race_get_exactly_the_limit(store: object, name: str) -> None:
    def spend(limiter: Limiter) -> int:
        return sum(limiter.allow(key) for key in range(40) for _ in range(3))

    with ThreadPoolExecutor(4) as pool:
        rivals = _rivals(4, "5/hour", store, name=name, on_error="raise")
        assert sum(pool.map(spend, rivals)) == 40 * 5


def test_rivals_see_each_change_at_once(options: dict[str, Any], clock: ManualClock) -> None:
    rate = "30/minute; 4 concurrent"
    rivals, model, chance = (
        _rivals(3, rate, **options),
        Limiter(rate, clock=clock),
        random.Random(6),
    )
    held: list[Reservation] = []
    for _ in range(300):
        clock.advance(chance.choice([0, 0.5, 4]))
        step, tokens = chance.random(), chance.randrange(12)
        own_rate = chance.choice([None, "20/minute; 100/hour", "2 concurrent; 50/minute"])
        for limiter in (chance.choice(rivals), model):
            if step < 0.1:
                limiter.override("a", own_rate)
            elif step < 0.15 and not held:
                limiter.reset("a")
            elif step < 0.6:
                with contextlib.suppress(RateLimitExceeded):
                    held.append(limiter.reserve(tokens, "a"))
            elif held:
                with held.pop(0) as reservation:
                    reservation.settle(tokens)
        assert chance.choice(rivals).peek(5, "a") == model.peek(5, "a")
    for reservation in held:
        reservation.release()


def test_the_store_keeps_real_time_and_long_spans(store: object, name: str) -> None:
    for span in ["29 days", "31 days", "3650 days"]:
        one, other = _rivals(2, f"1/{span}", store, name=f"{name} {span}", on_error="raise")
        assert one.allow() and not other.allow()
    day = Limiter("1/calendar day", store=store, name=name, on_error="raise")
    past_midnight = (time.time() + day.decide().reset_after) % 86400
    assert min(past_midnight, 86400 - past_midnight) < 60
