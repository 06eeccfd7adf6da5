"""Metrics, shadow limits, and changing a limit while the app runs."""

import logging
import os
import time
from ipaddress import ip_address

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from support.servers import free_port, wait_for
from support.web import admitted, send, view

from sluicegate import Adaptive, Limiter
from sluicegate.keys import everyone, header
from sluicegate.prometheus import Collector

CLIENT = ip_address("203.0.113.1")


def samples(text):
    families = text_string_to_metric_families(text)
    return {
        (sample.name.removeprefix("sluicegate_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def decisions(gate):
    found = samples(gate.metrics()).items()
    return {key[1:]: count for key, count in found if key[0] == "decisions_total" and count}


def test_each_limit_counts_its_own_decisions(web, app, gate):
    gate.limit("5/minute", key=everyone)(app)
    web.route(app, "/")(gate.limit("2/minute", name='a "b"\\\n')(view()))
    web.route(app, "/other")(gate.limit("9/minute")(view()))
    assert [admitted(app), admitted(app, "/other")] == [2, 3]
    assert decisions(gate) == {
        ('a "b"\\\n', "allowed"): 2,
        ('a "b"\\\n', "refused"): 6,
        ("GET /other", "allowed"): 3,
        ("app", "allowed"): 5,
        ("app", "refused"): 5,
    }
    assert samples(gate.metrics())["store_keys",] == 3
    registry = CollectorRegistry()
    registry.register(Collector(gate))
    assert samples(generate_latest(registry).decode()) == samples(gate.metrics())


def test_a_remote_store_has_its_latency_and_errors_counted(web, redis_url):
    counts = []
    for store in (redis_url, f"redis://127.0.0.1:{free_port()}"):
        gate = web.Gate(app := web.app(), store=store)
        web.route(app, "/")(gate.limit("100/minute")(view()))
        admitted(app, tries=3)
        found = samples(gate.metrics())
        counts.append((found["store_latency_seconds_bucket", "+Inf"], found["store_errors_total",]))
    assert counts == [(3, 0), (0, 3)]


def test_dropped_keys_are_counted_across_processes(web, app, shared_url):
    other = Limiter("5/hour", store=shared_url, name="flood", max_memory=100_000)
    gate = web.Gate(app, store=shared_url)
    other.consume_many(range(5000))
    found = samples(gate.metrics())
    assert found["store_keys",] + found["store_keys_dropped_total",] == 5000
    assert found["store_keys",] < 2000


def test_refusals_are_logged_now_and_then_with_no_key(web, app, gate, caplog):
    web.route(app, "/")(gate.limit("1/minute", name="api", key=header("X-Key"))(view()))
    with caplog.at_level(logging.INFO, "sluicegate"):
        assert admitted(app, headers={"X-Key": "secret"}) == 1
    assert [record.getMessage() for record in caplog.records if record.name == "sluicegate"] == [
        'the limit "api" refused a request under "1/minute"; 1 so far'
    ]
    assert "secret" not in gate.metrics() and str(CLIENT) not in gate.metrics()


@pytest.mark.parametrize("algorithm", ["sliding-log", "leaky-bucket"])
def test_a_shadow_counts_but_refuses_nothing_and_says_nothing(algorithm, web, app, gate, clock):
    shadow = gate.limit("2/minute", name="new", shadow=True, algorithm=algorithm, max_wait=60)
    web.route(app, "/")(shadow(view()))
    assert (admitted(app), clock()) == (8, 0)
    assert not [name for name in send(app).headers if "limit" in name or "retry" in name]
    assert decisions(gate) == {("new", "allowed"): 2, ("new", "shadowed"): 7}


def test_a_shadow_neither_displaces_nor_disturbs_other_limits(web, app, clock):
    gate = web.Gate(app, clock=clock, default="4/minute")
    web.route(app, "/")(gate.limit("1/minute", shadow=True)(view()))
    web.route(app, "/wide")(gate.limit("9/minute", shadow=True, name="wide")(view()))
    assert send(app).headers["x-ratelimit-limit"] == "4"
    assert [admitted(app), admitted(app, "/wide")] == [3, 4]
    assert gate.usage("wide", CLIENT).remaining == 5


@pytest.mark.parametrize("on_error", ["deny", "raise"])
def test_a_shadow_refuses_nothing_while_its_store_is_down(on_error, limited):
    store = f"redis://127.0.0.1:{free_port()}"
    assert (
        admitted(limited("1/minute", limit={"shadow": True}, store=store, on_error=on_error)) == 8
    )


def test_usage_reset_and_override(web, app, store, clock):
    gate = web.Gate(app, store=store, clock=clock)
    web.route(app, "/")(gate.limit("3/minute", name="api", key=header("X-Key"))(view()))
    alice = {"headers": {"X-Key": "alice"}}
    assert [admitted(app, tries=2, **alice), admitted(app, tries=1)] == [2, 1]
    keys = ["alice", CLIENT, str(CLIENT)]
    assert [gate.usage("api", key).remaining for key in keys] == [1, 2, 3]
    gate.override("api", "alice", "6/minute")
    assert send(app, **alice).headers["x-ratelimit-limit"] == "6"
    assert [admitted(app, **alice), admitted(app)] == [3, 2]
    gate.reset("api", "alice")
    assert [admitted(app, **alice), admitted(app)] == [6, 0]
    gate.override("api", "alice", None)
    assert gate.usage("api", "alice").limit == 3


def test_an_override_can_add_a_concurrency_rule(web, app, store):
    gate = web.Gate(app, store=store)
    limit = gate.limit("100/minute", name="api")
    web.route(app, "/inner")(limit(view()))
    web.route(app, "/")(limit(lambda: {"inner": send(app, "/inner").status_code}))
    gate.override("api", CLIENT, "1 concurrent")
    assert [send(app).json() for _ in range(2)] == [{"inner": 429}] * 2


def test_live_changes_say_what_they_cannot_do(web, app):
    gate = web.Gate(app)
    web.route(app, "/")(gate.limit(lambda request: "3/minute", name="tiered")(view()))
    gate.limit("9/minute", key=everyone, name="global")(app)
    send(app)
    assert gate.usage("global").remaining == 8
    assert gate.usage("tiered", CLIENT, rate="3/minute").remaining == 2
    with pytest.raises(ValueError, match="rate="):
        gate.usage("tiered", CLIENT)
    with pytest.raises(LookupError, match="'global', 'tiered'"):
        gate.reset("teired", CLIENT)
    with pytest.raises(ValueError, match="needs a key"):
        gate.reset("tiered", None)
    with pytest.raises(ValueError, match="would be lost"):
        gate.override("tiered", CLIENT, "5/month")
    gate.override("tiered", CLIENT, "5/minute")
    assert gate.usage("tiered", CLIENT).remaining == 4


def save(path, text):
    """As if it had been saved a while ago."""
    path.write_text(text)
    os.utime(path, (time.time() - 5, time.time() - 5))
    return path


@pytest.mark.parametrize("rate", ["9/minute", None, lambda request: None])
def test_the_policy_file_wins_and_is_followed(rate, web, app, clock, tmp_path, caplog):
    policy = save(tmp_path / "limits.toml", '[limits.api]\nrate = "2/minute"')
    gate = web.Gate(app, clock=clock, config=policy)
    web.route(app, "/")(gate.limit(rate, name="api")(view()))
    assert admitted(app) == 2
    save(policy, '[limits.api]\nrate = "5/minute"\nkey = "header:X-Key"\n[limits.apj]\nrate="1/s"')
    wait_for(lambda: send(app, address="192.0.2.9") and "apj" in caplog.text)
    assert [admitted(app), admitted(app, headers={"X-Key": "a"})] == [3, 5]
    assert caplog.text.count("sets 'apj', but no limit") == 1
    save(policy, '[limits.api]\nrate = "7/fortnight"')
    wait_for(lambda: send(app) and "line 2" in caplog.text)
    assert gate.usage("api", "a").limit == 5


def test_a_policy_that_cannot_take_effect_is_an_error_at_the_start(web, tmp_path):
    with pytest.raises(ValueError, match=r"line 2.*would be lost"):
        web.Gate(config=save(tmp_path / "limits.toml", '[limits.api]\nrate = "2/month"'))


class Service:
    """An app behind an adaptive gate, whose latency and status a test sets."""

    def __init__(self, web, clock, rate):
        self.app, self.clock, self.latency, self.status = web.app(), clock, 0.01, 200
        self.gate = web.Gate(self.app, clock=clock, adaptive=Adaptive(0.1, floor=0.2))

        def answer():
            clock.advance(self.latency)
            return web.response("", self.status)

        web.route(self.app, "/")(self.gate.limit(rate, name="api")(answer))

    def scale_after(self, seconds):
        end = self.clock() + seconds
        while self.clock() < end:
            send(self.app)
            self.clock.advance(0.2)
        return samples(self.gate.metrics())["adaptive_scale",]


@pytest.mark.parametrize("fault", [{"latency": 0.3}, {"status": 503}])
def test_an_adaptive_gate_scales_down_to_its_floor_and_back(fault, web, clock):
    service = Service(web, clock, "1000/second")
    assert service.scale_after(3) == 1
    vars(service).update(fault)
    assert 0.2 < service.scale_after(5) < 1
    assert service.scale_after(15) == 0.2
    assert send(service.app).headers["x-ratelimit-limit"] == "200"
    vars(service).update(latency=0.01, status=200)
    assert service.scale_after(16) == 1
    assert service.gate.usage("api", CLIENT).rule == "1000/second"


@pytest.mark.parametrize(("rate", "least"), [("2/10ms", 1), ("5000/calendar day", 5000)])
def test_scaling_shuts_nobody_out_and_leaves_quotas_whole(rate, least, web, clock):
    service = Service(web, clock, rate)
    service.latency = 0.5
    assert service.scale_after(15) == 0.2
    assert service.gate.usage("api", CLIENT).limit == least


@pytest.mark.parametrize("options", [{"latency": 0}, {"floor": 0}, {"errors": 2}, {"floor": "x"}])
def test_bad_goals_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        Adaptive(**{"latency": 1} | options)


def test_the_pytest_fixture_gives_fresh_metrics_and_overrides(web, app, request):
    gate = web.Gate(app)
    web.route(app, "/")(gate.limit("2/minute", name="api")(view()))
    gate.override("api", CLIENT, "1/minute")
    assert admitted(app) == 1
    request.getfixturevalue("sluicegate_clock")
    assert admitted(app, tries=3) == 2
    assert decisions(gate) == {("api", "allowed"): 2, ("api", "refused"): 1}
