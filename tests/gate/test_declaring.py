"""Which limits a request meets, on either framework."""

import functools

import pytest
from support.web import admitted, send, view

from sluicegate.keys import everyone, header


def opaque(view):
    def inner():
        return view()

    return inner


def transparent(view):
    return functools.wraps(view)(opaque(view))


class Callable:
    """A decorator that gives no way to find what it wraps."""

    __name__ = "hidden"

    def __init__(self, view):
        self.view = view

    def __call__(self):
        return self.view()


@pytest.mark.parametrize("between", [lambda view: view, transparent, opaque])
@pytest.mark.parametrize("key", [None, lambda request: "a"])
def test_the_order_of_decorators_does_not_matter(web, app, between, key):
    gate = web.Gate(app, default="1/minute")
    limit = gate.limit("3/minute", key=key)
    web.route(app, "/under")(between(limit(view())))
    limit(between(web.route(app, "/above")(view())))
    assert (admitted(app, "/under"), admitted(app, "/above")) == (3, 3)


def test_a_limit_that_cannot_be_seen_still_holds(web, app, gate):
    helper = gate.limit("3/minute")(view())
    web.route(app, "/hidden")(Callable(gate.limit("2/minute")(view())))
    web.route(app, "/helper")(lambda: [helper() for _ in "x"])
    assert (admitted(app, "/hidden"), admitted(app, "/helper")) == (2, 3)
    assert send(app, "/hidden").json()["limit"] == 2


def test_one_view_on_several_routes(web, app, gate):
    shared = view()
    web.route(app, "/one")(gate.limit("1/minute")(shared))
    web.route(app, "/two")(gate.limit("2/minute")(shared))
    web.route(app, "/free")(shared)
    web.route(app, "/outer")(gate.limit("3/minute")(web.route(app, "/inner")(view())))
    paths = ["/one", "/two", "/free", "/outer", "/inner"]
    assert [admitted(app, path) for path in paths] == [1, 2, 8, 3, 3]


@pytest.mark.parametrize("attached_elsewhere", [False, True])
def test_a_gate_that_is_not_attached_is_an_error(web, app, attached_elsewhere):
    gate = web.Gate(web.app() if attached_elsewhere else None)
    web.route(app, "/")(gate.limit("1/minute")(view()))
    with pytest.raises(RuntimeError, match="init_app"):
        send(app)


def test_a_view_can_be_called_as_a_plain_function(gate):
    limited = gate.limit("1/minute")(view())
    assert [limited(), limited(), limited.__name__] == [{"ok": True}, {"ok": True}, "answer"]


def test_a_route_has_one_budget_and_each_handler_its_own(web, app, gate):
    limit = gate.limit("2/minute")
    web.route(app, "/items/{id}")(limit(view()))
    web.route(app, "/items/{id}", ["POST", "PUT"])(limit(view()))
    calls = [("GET", 1), ("HEAD", 2), ("GET", 3), ("POST", 1), ("PUT", 2), ("POST", 3)]
    refused = [send(app, f"/items/{n}", method).status_code == 429 for method, n in calls]
    assert refused == [False, False, True] * 2


def test_limits_with_one_name_share_a_budget_that_is_charged_once(web, app, gate):
    web.route(app, "/a")(gate.limit("5/minute", name="api")(view()))
    web.route(app, "/b")(gate.limit("5 per 60s", name="api", cost=2)(view()))
    gate.limit("5/minute", name="api")(app)
    assert [admitted(app, "/a", 1), admitted(app, "/b"), admitted(app, "/a")] == [1, 2, 0]


def test_one_name_with_two_rates_is_an_error(web, app, gate):
    gate.limit("5/minute", name="api")
    with pytest.raises(ValueError, match=r"'api'.*two rates"):
        gate.limit("6/minute", name="api")


def test_stacked_limits_are_charged_all_or_nothing(web, app, gate):
    gate.limit("20/minute", key=everyone, name="global")(app)
    by_user = gate.limit("2/minute", key=lambda request: request.headers["user"])
    web.route(app, "/")(gate.limit("10/minute", key=everyone)(by_user(view())))
    assert [admitted(app, tries=20, headers={"user": user}) for user in "abcdef"] == [2] * 5 + [0]
    assert admitted(app, "/missing", 20) == 10


def test_the_default_yields_only_to_a_limit_that_covers_the_request(web, app, clock):
    gate = web.Gate(app, default="2/minute", clock=clock)
    web.route(app, "/a")(view())
    web.route(app, "/b")(view())
    web.route(app, "/own", ["GET", "POST"])(gate.limit("4/minute", methods=["post"])(view()))
    assert [admitted(app, path) for path in ["/a", "/b", "/own", "/missing"]] == [2, 2, 2, 8]
    assert admitted(app, "/own", method="POST") == 4
    assert admitted(app, "/a", method="DELETE") == 8


def test_nested_groups(web, app, clock):
    gate = web.Gate(app, default="4/minute", clock=clock)
    outer, inner, free = web.group(), web.group(), web.group()
    gate.limit("5/minute")(outer)
    gate.limit("3/minute")(inner)
    gate.exempt(free)
    for group in [outer, inner, free]:
        web.route(group, "/a")(view())
        web.route(group, "/b")(view())
    web.route(inner, "/exempt")(gate.exempt(view()))
    web.route(free, "/own")(gate.limit("6/minute")(view()))
    web.include(outer, inner, "/inner")
    web.include(outer, free, "/free")
    web.include(app, outer, "/outer")
    paths = ["inner/a", "inner/b", "a", "b", "inner/exempt", "free/a", "free/own"]
    assert [admitted(app, f"/outer/{path}") for path in paths] == [3, 0, 2, 0, 8, 8, 6]


def test_one_group_under_a_limited_and_a_free_parent(web, app, gate):
    child, strict, free = web.group(), web.group(), web.group()
    web.route(child, "/x")(gate.limit("5/minute")(view()))
    gate.limit("2/minute")(strict)
    for parent, prefix in [(strict, "/strict"), (free, "/free")]:
        web.include(parent, child, "/child")
        web.include(app, parent, prefix)
    assert [admitted(app, f"/{parent}/child/x") for parent in ["strict", "free"]] == [2, 5]


def test_a_group_can_be_limited_after_it_is_included(web, app, gate):
    group = web.group()
    web.route(group, "/x")(view())
    web.include(app, group, "/v1")
    web.include(app, group, "/v2")
    assert admitted(app, "/v1/x") == 8
    gate.limit("3/minute")(group)
    assert [admitted(app, "/v1/x"), admitted(app, "/v2/x")] == [3, 0]


def test_exempt_lifts_the_apps_limit_in_either_order(web, app, gate):
    gate.limit("1/minute")(app)
    web.route(app, "/under")(gate.exempt(view()))
    gate.exempt(web.route(app, "/above")(view()))
    assert [admitted(app, path) for path in ["/under", "/above", "/missing"]] == [8, 8, 1]
    assert "RateLimit-Limit" not in send(app, "/under").headers


def test_each_app_of_a_factory_starts_fresh_with_its_own_rate(web):
    gate, group = web.Gate(), web.group()
    web.route(group, "/x")(gate.limit("2/minute")(view()))
    for amount in [3, 4, 3]:
        app = web.app()
        gate.init_app(app)
        web.include(app, group, "/group")
        web.route(app, "/")(gate.limit(f"{amount}/minute", name="api")(view()))
        assert (admitted(app), admitted(app, "/group/x")) == (amount, 2)


def test_two_gates_on_one_app(web, app, gate):
    other = web.Gate(app, key=header("user"))
    web.route(app, "/")(gate.limit("3/minute")(other.limit("2/minute")(view())))
    assert [admitted(app, headers={"user": user}) for user in "abc"] == [2, 1, 0]


def test_a_disabled_gate_does_nothing(web, app):
    gate = web.Gate(app, default="1/minute", enabled=False)
    web.route(app, "/")(gate.limit("2/minute")(view()))
    assert admitted(app) == 8
    gate.enabled = True
    assert admitted(app) == 2


def test_gates_on_a_named_store_share_by_route_and_by_name(limited, shared_url, monkeypatch):
    monkeypatch.setenv("SLUICEGATE_STORE", shared_url)
    apps = [limited("3/month", clock=None, name=name) for name in [None, None, "other"]]
    assert [admitted(app) for app in apps] == [3, 0, 3]


@pytest.mark.parametrize(
    ("declare", "error", "message"),
    [
        (lambda Gate: Gate().limit("2/fortnight"), ValueError, "fortnight"),
        (lambda Gate: Gate(enabled=False).limit(""), ValueError, "empty"),
        (lambda Gate: Gate(default="100/M"), ValueError, "ambiguous"),
        (lambda Gate: Gate().limit("1M/month"), ValueError, "shared://"),
        (lambda Gate: Gate().limit(5), TypeError, "rate"),
        (lambda Gate: Gate().limit(view()), TypeError, "rate must be a callable that takes"),
        (lambda Gate: Gate().limit("1/s", cost=-1), ValueError, "cost"),
        (lambda Gate: Gate().limit("1/s", key="X-API-Key"), TypeError, "sluicegate.keys"),
        (lambda Gate: Gate().limit("1/s", key=lambda: 1), TypeError, "takes \\(request\\)"),
        (lambda Gate: Gate().limit("1/s", key=header), TypeError, "header\\("),
        (lambda Gate: Gate().limit("1/s", skip=True), TypeError, "skip"),
        (lambda Gate: Gate().limit("1/s", methods=[]), ValueError, "methods"),
        (lambda Gate: Gate().limit("1/s", methods="GET, POST"), ValueError, "methods"),
        (lambda Gate: Gate().limit(str, algorithm="gcra"), ValueError, "algorithm"),
        (lambda Gate: Gate().limit("1/s")(5), TypeError, "goes on a view"),
        (lambda Gate: Gate(object()), TypeError, "needs a"),
        (lambda Gate: Gate(store="nowhere"), ValueError, "not a URL"),
        (lambda Gate: Gate(enabled="false"), TypeError, "enabled"),
        (lambda Gate: Gate(headers=["ietf-6", "ietf-11"]), ValueError, "at most one"),
        (lambda Gate: Gate(headers=["y"]), ValueError, "unknown header style"),
        (lambda Gate: Gate(trusted_proxies=True), TypeError, "trusted_proxies"),
        (lambda Gate: Gate(trusted_proxies=["10.0.0.0/33"]), ValueError, "10.0.0.0/33"),
        (lambda Gate: Gate(on_limit=lambda request: 1), TypeError, "on_limit"),
        (lambda Gate: header("X API Key"), ValueError, "header's name"),
    ],
)
def test_a_mistake_raises_where_it_is_written(web, declare, error, message):
    with pytest.raises(error, match=message):
        declare(web.Gate)
