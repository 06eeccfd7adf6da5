import functools

import flask
import pytest
from flask.views import MethodView
from support import web as frameworks
from support.web import admitted, send, view
from werkzeug.middleware.proxy_fix import ProxyFix

from sluicegate.flask import Gate


@pytest.fixture
def web():
    return frameworks.Flask()


def login_required(view):
    @functools.wraps(view)
    def checked():
        flask.g.user = flask.request.headers.get("user") or flask.abort(401)
        return view()

    return checked


def test_an_address_limit_runs_before_hooks_and_a_key_function_after(clock):
    app = flask.Flask(__name__)
    app.before_request(lambda: flask.abort(403) if "banned" in flask.request.headers else None)
    gate = Gate(app, clock=clock)
    by_user = gate.limit("2/minute", key=lambda request: flask.g.user)
    app.get("/")(login_required(gate.limit("6/minute")(by_user(view()))))
    assert admitted(app, headers={"user": "a"}) == 2
    assert admitted(app, headers={"banned": "1"}, tries=2) == 2
    assert [send(app).status_code for _ in range(3)] == [401, 401, 429]


def test_a_blueprints_key_function_sees_the_work_of_hooks(app, gate):
    group = flask.Blueprint("group", __name__)
    group.before_request(lambda: setattr(flask.g, "user", flask.request.headers["user"]))
    gate.limit("2/minute", key=lambda request: flask.g.user)(group)
    group.get("/")(view())
    app.register_blueprint(group)
    assert [admitted(app, headers={"user": user}) for user in "aba"] == [2, 2, 0]


def test_a_blueprint_with_a_gate_that_is_never_attached_is_an_error(app):
    group = Gate().limit("1/minute")(flask.Blueprint("group", __name__))
    group.get("/")(view())
    app.register_blueprint(group)
    with pytest.raises(RuntimeError, match="init_app"):
        send(app)


def test_class_based_views(app):
    gate = Gate(app, default="1/minute")

    class Base(MethodView):
        def get(self):
            return "ok"

        def post(self):
            return "ok"

    @gate.limit("3/minute")
    class Whole(Base):
        pass

    class Listed(Base):
        decorators = (gate.limit("4/minute"),)

    class ByMethod(Base):
        @gate.limit("5/minute")
        async def post(self):
            return "ok"

    @gate.exempt
    class Free(Base):
        pass

    classes = [Base, Whole, Listed, ByMethod, Free]
    for cls in classes:
        app.add_url_rule(f"/{cls.__name__}", view_func=cls.as_view(cls.__name__))
    counts = [
        [admitted(app, f"/{cls.__name__}", method=m) for m in ("GET", "POST")] for cls in classes
    ]
    assert counts == [[1, 0], [3, 0], [4, 0], [1, 5], [8, 8]]


def test_every_kind_of_response_has_headers(app, gate):
    gate.limit("9/minute")(app)
    app.testing = False
    app.add_url_rule("/stream", "stream", lambda: (part for part in "abc"))
    app.add_url_rule("/abort", "abort", lambda: flask.abort(418))
    app.add_url_rule("/crash", "crash", lambda: 1 / 0)
    responses = [send(app, path) for path in ["/stream", "/abort", "/crash", "/missing"]]
    assert [response.status_code for response in responses] == [200, 418, 500, 404]
    assert [response.headers["ratelimit-remaining"] for response in responses] == list("8765")


def test_a_refusal_passes_the_apps_after_hooks_but_not_its_catch_all(limited):
    app = limited("1/minute", limit={"key": lambda request: "late"})
    app.register_error_handler(Exception, lambda error: ("oops", 500))
    app.after_request(
        lambda response: response.headers.add("Access-Control-Allow-Origin", "*") or response
    )
    send(app)
    response = send(app)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (429, "*")


def test_a_key_from_the_form_leaves_it_for_the_view(app, gate):
    by_name = gate.limit("2/minute", key=lambda request: request.form["name"])
    app.post("/")(by_name(lambda: flask.request.form["name"]))
    assert send(app, method="POST", data={"name": "a"}).text == "a"
    assert [admitted(app, method="POST", data={"name": name}) for name in "ab"] == [1, 2]


def test_proxy_fix_is_respected(limited, caplog):
    app = limited("1/minute")
    app.wsgi_app = ProxyFix(app.wsgi_app)
    assert [admitted(app, headers={"X-Forwarded-For": f"10.0.0.{n}"}) for n in (1, 2)] == [1, 1]
    assert not caplog.messages


def test_an_environ_that_is_used_again_is_charged_again(limited):
    app, statuses = limited("1/minute"), []
    environ = app.test_request_context().request.environ
    for _ in range(2):
        app(environ, lambda status, headers: statuses.append(status[:3]))
    assert statuses == ["200", "429"]


def test_a_slot_is_freed_when_the_server_abandons_a_stream(app, gate):
    app.get("/")(gate.limit("1 concurrent")(lambda: (part for part in "abc")))
    unread = app(app.test_request_context().request.environ, lambda status, headers: None)
    assert admitted(app, address="") == 0
    unread.close()
    assert admitted(app, address="") == 8
