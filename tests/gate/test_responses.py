"""Headers and refusals."""

import pytest
from support.web import admitted, send, view

from sluicegate.keys import everyone


def fields(response):
    found = [
        item
        for item in response.headers.multi_items()
        if "ratelimit" in item[0] or "retry" in item[0]
    ]
    assert len(found) == len(dict(found))
    return dict(found)


def test_the_default_headers_and_the_problem_body(limited, clock):
    clock.advance(1000.5)
    app = limited("2/minute", limit={"name": "search"})
    assert fields(send(app)) == {
        "x-ratelimit-limit": "2",
        "x-ratelimit-remaining": "1",
        "x-ratelimit-reset": "1061",
        "ratelimit-limit": "2",
        "ratelimit-remaining": "1",
        "ratelimit-reset": "60",
        "ratelimit-policy": "2;w=60",
    }
    clock.advance(20.2)
    send(app)
    refusal = send(app)
    assert (refusal.status_code, refusal.headers["content-type"]) == (
        429,
        "application/problem+json",
    )
    assert refusal.headers["retry-after"] == refusal.headers["ratelimit-reset"] == "40"
    assert refusal.json() == {
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Too Many Requests",
        "status": 429,
        "detail": "Rate limit exceeded: 2/minute. Try again in 40 seconds.",
        "violated-policies": ["search"],
        "limit": 2,
        "remaining": 0,
        "reset_after_seconds": 40,
    }
    clock.advance(40)
    assert admitted(app) == 1


@pytest.mark.parametrize(("style", "left", "span"), [("ietf-11", "r", "t"), ("ietf-12", "a", "w")])
def test_the_drafts_that_name_their_policies(web, app, clock, style, left, span):
    gate = web.Gate(app, headers=[style], clock=clock)
    gate.limit("2000/day", name="day", key=everyone)(app)
    web.route(app, "/")(gate.limit("1/minute", name="login")(view()))
    assert fields(send(app)) == {
        "ratelimit-policy": '"day";q=2000;w=86400, "login";q=1;w=60',
        "ratelimit": f'"day";{left}=1999;{span}=86400, "login";{left}=0;{span}=60',
    }
    assert send(app).json()["violated-policies"] == ["login"]


def test_a_name_stays_text(web, app, gate):
    gate = web.Gate(app, headers="ietf-12")
    for name in ['a"\\\r\nSet-Cookie: é', "same", "SAME"]:
        gate.limit("0/minute", name=name)(app)
    response = send(app)
    names = ['"a\\"\\\\%0d%0aSet-Cookie: %c3%a9"', '"same"', '"SAME-2"']
    assert response.headers["ratelimit-policy"] == ", ".join(f"{name};q=0;w=60" for name in names)
    assert len(response.json()["violated-policies"]) == 3


def test_layers_give_one_set_of_headers_for_the_tightest(web, app, gate):
    gate.limit("100/hour")(app)
    web.route(app, "/")(gate.limit("10/month; 120/minute burst 4")(view()))
    found = fields(send(app))
    assert (found["ratelimit-limit"], found["ratelimit-remaining"]) == ("4", "3")
    assert found["ratelimit-policy"] == "100;w=3600, 10;w=2678400, 4;w=2"


def test_retry_after_is_never_zero_and_is_sent_with_no_other_headers(limited):
    app = limited("1/5ms", headers=())
    assert [fields(send(app)), fields(send(app))] == [{}, {"retry-after": "1"}]


def test_a_cost_that_can_never_fit_has_no_retry_after(limited):
    response = send(limited("10/minute", limit={"cost": 11}))
    assert response.status_code == 429 and "retry-after" not in response.headers


def test_a_refund_leaves_no_trace_in_the_budget(web, app, gate, clock):
    gate.limit("6/minute burst 3")(app)
    web.route(app, "/")(gate.limit("0/minute", key=lambda request: "late")(view()))
    assert admitted(app) == 0
    assert admitted(app, "/missing") == 3


@pytest.mark.parametrize("key", [None, lambda request: "late"])
def test_on_limit_may_give_another_response(web, limited, key):
    def on_limit(request, decision):
        if request.headers.get("accept-language") == "de":
            return web.response(f"Bitte {decision.retry_after:.0f} s warten", 429)
        return None

    app = limited("1/minute", limit={"key": key}, on_limit=on_limit)
    send(app)
    translated = send(app, headers={"Accept-Language": "de"})
    assert (translated.text, fields(translated)["retry-after"]) == ("Bitte 60 s warten", "60")
    assert send(app).json()["status"] == 429


@pytest.mark.parametrize("key", [None, lambda request: "late"])
def test_the_apps_own_429_handler_is_honoured(web, limited, key):
    def respond(detail):
        response = web.response(f"Sorry. {detail}", 429)
        response.headers["Retry-After"] = "1"
        return response

    app = limited("1/minute", limit={"key": key})
    web.on_429(app, respond)
    send(app)
    response = send(app)
    assert response.text.startswith("Sorry. Rate limit exceeded: 1/minute")
    assert fields(response)["retry-after"] == "60"
