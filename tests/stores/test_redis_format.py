"""What the script keeps in Redis."""

import pytest
from formats.make_samples import RATES, START
from support.servers import wait_for

from sluicegate import Limiter, ManualClock


@pytest.mark.parametrize(("rate", "algorithm"), RATES)
def test_what_was_admitted_in_an_outage_is_added_once(fleet, rate, algorithm):
    server, clock = fleet.start(), ManualClock(START)
    limiter = Limiter(rate, algorithm=algorithm, store=server.url, name="x", clock=clock)
    limiter.consume(2)
    server.admin.config_set("maxmemory", 1)
    clock.advance(5)
    assert limiter.decide(3).degraded
    server.admin.config_set("maxmemory", 0)
    wait_for(lambda: not limiter.peek().degraded)
    assert [limiter.peek().remaining for _ in range(3)] == [5] * 3
