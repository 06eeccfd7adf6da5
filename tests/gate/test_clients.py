"""Who a request is from, and what it costs."""

import asyncio
import time
from ipaddress import ip_address

import pytest
from support.web import admitted, send, view

from sluicegate.keys import client_address, everyone, header


def share_a_budget(app, one, other):
    assert send(app, **one).status_code == 200
    return send(app, **other).status_code == 429


@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        ("203.0.113.1", "203.0.113.2", False),
        ("203.0.113.1", "::ffff:203.0.113.1", True),
        ("2001:db8:0:1::1", "2001:db8:0:ff::2", True),
        ("2001:db8:0:1::1", "2001:db8:0:100::1", False),
        ("64:ff9b::203.0.113.1", "64:ff9b::203.0.113.2", False),
        ("fe80::1%eth0", "fe80::1", True),
        ("", "not-an-address", True),
    ],
)
def test_addresses(limited, one, other, shared):
    assert share_a_budget(limited("1/minute"), {"address": one}, {"address": other}) == shared


@pytest.mark.parametrize(
    ("trusted", "peer", "forwarded", "client"),
    [
        (None, "10.0.0.1", "198.51.100.7", "10.0.0.1"),
        (0, "10.0.0.1", "198.51.100.7", "10.0.0.1"),
        (1, "10.0.0.1", "192.0.2.66, 198.51.100.7", "198.51.100.7"),
        (1, "10.0.0.1", "198.51.100.7:4711", "198.51.100.7"),
        (1, "10.0.0.1", "[2001:db8::1]:4711", "2001:db8::2"),
        (1, "10.0.0.1", "", "10.0.0.1"),
        (1, "10.0.0.1", "192.0.2.66, unknown", ""),
        (2, "10.0.0.1", "192.0.2.66,198.51.100.7 , 10.0.0.2", "198.51.100.7"),
        (["10.0.0.0/8"], "10.0.0.1", "192.0.2.66, 198.51.100.7, 10.9.9.9", "198.51.100.7"),
        (["10.0.0.0/8"], "198.51.100.7", "192.0.2.66", "198.51.100.7"),
        (["10.0.0.0/8"], "", "198.51.100.7", "198.51.100.7"),
        ("10.0.0.1", "::ffff:10.0.0.1", "198.51.100.7", "198.51.100.7"),
    ],
)
def test_forwarded_addresses_count_only_through_trusted_proxies(
    limited, trusted, peer, forwarded, client
):
    app = limited("1/minute", trusted_proxies=trusted)
    via_proxy = {"address": peer, "headers": {"X-Forwarded-For": forwarded}}
    assert share_a_budget(app, via_proxy, {"address": client})


def test_an_untrusted_proxy_is_logged_once(limited, caplog):
    app = limited("9/minute")
    admitted(app, address="198.51.100.7", headers={"X-Forwarded-For": "192.0.2.66"})
    assert not caplog.messages
    admitted(app, address="10.0.0.1", headers={"X-Forwarded-For": "192.0.2.66"})
    assert ["trusted_proxies" in line for line in caplog.messages] == [True]


async def async_key(request):
    await asyncio.sleep(0)
    return request.headers.get("user")


@pytest.mark.parametrize(
    "key", [header("User"), lambda request: request.headers.get("user"), async_key]
)
def test_a_missing_key_falls_back_to_the_address_and_never_collides_with_it(limited, key):
    app = limited("2/minute", limit={"key": key})
    assert [admitted(app, headers={"user": user}) for user in ["a", "203.0.113.1", ""]] == [2, 2, 2]
    assert [admitted(app), admitted(app, address="203.0.113.2")] == [0, 2]
    assert admitted(app, address="203.0.113.3", headers={"user": "a"}) == 0


def test_the_built_in_keys_work_inside_a_key_function(limited):
    seen = []

    def key(request):
        seen.append((client_address(request), header("user")(request), everyone(request)))
        return seen[-1]

    app = limited("1/minute", limit={"key": key}, trusted_proxies=1)
    assert admitted(app, headers={"X-Forwarded-For": "2001:db8::9", "User": "a"}) == 1
    assert seen[0] == (ip_address("2001:db8::"), "a", ())


def test_rate_cost_and_skip_may_depend_on_the_request(limited):
    options = {
        "cost": lambda request: int(request.headers.get("cost", 1)),
        "skip": lambda request: "skip" in request.headers,
    }
    app = limited(lambda request: request.headers.get("rate"), limit=options)
    assert admitted(app) == admitted(app, headers={"rate": "1/minute", "skip": "1"}) == 8
    assert admitted(app, headers={"rate": "5/minute", "cost": "2"}) == 2
    assert admitted(app, headers={"rate": "7/minute"}) == 3


@pytest.mark.parametrize(
    ("rate", "options", "error"),
    [
        (lambda request: "1/fortnight", {}, ValueError),
        (lambda request: ["1/s"], {}, TypeError),
        ("1/s", {"cost": lambda request: -1}, ValueError),
        ("1/s", {"key": lambda request: 1.5}, TypeError),
        ("1/s", {"skip": lambda request: 1 / 0}, ZeroDivisionError),
    ],
)
def test_a_bad_callable_fails_the_request_and_spends_nothing(web, app, gate, rate, options, error):
    gate.limit("1/minute")(app)
    web.route(app, "/")(gate.limit(rate, **options)(view()))
    with pytest.raises(error):
        send(app)
    assert admitted(app, "/missing") == 1


def test_a_cors_preflight_costs_nothing(web, app, gate):
    gate.limit("3/minute")(app)
    web.route(app, "/", ["POST", "OPTIONS"])(gate.limit("2/minute")(view()))
    preflight = {"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
    assert admitted(app, method="OPTIONS", headers=preflight) == 8
    assert admitted(app, method="OPTIONS", headers=preflight, content="work", tries=1) == 1
    assert admitted(app, method="POST", headers=preflight) == 1
    assert admitted(app, method="OPTIONS") == 0


def test_a_leaky_bucket_lets_no_burst_out(limited):
    app = limited("20/second burst 3", limit={"algorithm": "leaky-bucket"}, clock=None)
    start = time.monotonic()
    assert admitted(app, tries=3) == 3
    assert time.monotonic() - start >= 0.099
