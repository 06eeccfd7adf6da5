"""The gates that go in front of any ASGI or WSGI app."""

import json

import pytest
from support.web import admitted, send

import sluicegate.asgi
import sluicegate.wsgi
from sluicegate.keys import client_address, header


def wsgi_app(environ, start_response):
    start_response("404 Not Found" if "missing" in environ["PATH_INFO"] else "200 OK", [])
    yield b"ok"


async def asgi_app(scope, receive, send):
    await send(
        {"type": "http.response.start", "status": 404 if "missing" in scope["path"] else 200}
    )
    await send({"type": "http.response.body", "body": b"ok"})


@pytest.fixture(
    params=[(sluicegate.wsgi.Gate, wsgi_app), (sluicegate.asgi.Gate, asgi_app)],
    ids=["wsgi", "asgi"],
)
def make_gate(request, clock):
    gate, app = request.param
    return lambda **options: gate(app, clock=clock, **options)


def test_limits_by_path(make_gate):
    gate = make_gate(default="4/minute")
    gate.limit("2/minute", methods=["POST"])("/login")
    gate.limit("5/minute")("/api/*")
    gate.limit("1/minute")("/api/items/{id}")
    gate.exempt("/api/health")
    assert [admitted(gate, path, method="POST") for path in ["/login", "http://test//login/"]] == [
        2,
        0,
    ]
    assert [
        admitted(gate, path) for path in ["/api/items/1", "/api/items/2", "/api", "/api/health"]
    ] == [1, 0, 4, 8]
    assert [admitted(gate, path) for path in ["/apiary", "/login"]] == [4, 0]


def test_headers_refusals_and_callables(make_gate):
    gate = make_gate(trusted_proxies=1)
    gate.limit("1/minute", key=lambda request: (client_address(request), header("user")(request)))(
        gate
    )
    assert send(gate).headers["ratelimit-remaining"] == "0"
    refusal = send(gate)
    assert (refusal.headers["retry-after"], json.loads(refusal.text)["status"]) == ("60", 429)
    assert [
        admitted(gate, headers={name: "192.0.2.1"}) for name in ["user", "x-forwarded-for"]
    ] == [1, 1]


def test_on_limit_returns_an_app(make_gate):
    gate = make_gate(default="0/minute", on_limit=lambda request, decision: gate.app)
    assert send(gate).text == "ok"


def test_slots_and_count_if(make_gate):
    gate = make_gate()
    gate.limit("2/minute; 1 concurrent", count_if=lambda status: status == 404)("/*")
    assert [admitted(gate), admitted(gate, "/missing")] == [8, 2]


@pytest.mark.parametrize(
    ("path", "error"), [("login", TypeError), ("/a/*/b", ValueError), (len, TypeError)]
)
def test_a_bad_pattern_raises(make_gate, path, error):
    with pytest.raises(error, match="/api/\\*"):
        make_gate().limit("1/minute")(path)


def test_waiting_shadows_and_metrics(make_gate, clock):
    gate = make_gate()
    gate.limit("1/second", max_wait=1)("/api/*")
    gate.limit("2/minute", shadow=True, name="trial")("/*")
    assert (admitted(gate, "/api/x", tries=3), clock()) == (3, 2)
    assert '{limit="/api/*",outcome="allowed"} 3\n' in gate.metrics()
    assert '{limit="trial",outcome="shadowed"} 1\n' in gate.metrics()
