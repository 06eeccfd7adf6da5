import functools
import logging
import random

import flask
import pytest
from werkzeug.test import EnvironBuilder

from sluicegate.compat import flask_limiter
from sluicegate.compat.flask_limiter import ExemptionScope, Limiter
from sluicegate.compat.flask_limiter.util import get_remote_address
from sluicegate.compat.limits.errors import ConfigurationError
from sluicegate.compat.limits.storage import MemoryStorage
from sluicegate.flask import Gate

FIELDS = ["X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"]


def user():
    return flask.request.args["user"]


def random_app(package, rng):
    """Limits of every kind, on views and nested blueprints. Returns the app and its paths."""
    # No two rules are alike, since the original would count both under one key.
    amounts = {unit: iter(rng.sample(range(2, 40), 38)) for unit in ("3 seconds", "minute", "hour")}

    def rate(*units):
        units = units or rng.sample(list(amounts), rng.choice([1, 1, 2]))
        text = ";".join(f"{next(amounts[unit])}/{unit}" for unit in units)
        return rng.choice([text, text, lambda: text, lambda: text if user() == "a" else ""])

    def some(**options):
        return {name: value for name, value in options.items() if rng.random() < 0.25}

    def limit(*units):
        options = some(
            key_func=lambda: "everyone",
            per_method=True,
            methods=["POST"],
            error_message="slow <down>",
            exempt_when=lambda: user() == "b",
            override_defaults=False,
            deduct_when=lambda response: response.status_code == 400,
            on_breach=lambda it: flask.make_response(f"{it.key} {it.remaining}", 503),
            cost=rng.choice([3, lambda: 2]),
        )
        if rng.random() < 0.2:
            return limiter.shared_limit(rate(*units), "pool", **options)
        return limiter.limit(rate(*units), **some(scope=lambda endpoint: "part"), **options)

    app = flask.Flask("random")
    options = some(
        application_limits=[rate()],
        application_limits_per_method=True,
        default_limits_cost=2,
        default_limits_per_method=True,
        fail_on_first_breach=False,
        meta_limits=["25/minute"],
        retry_after="http-date",
    )
    uri = "memory://" if package is not flask_limiter else None
    limiter = package.Limiter(
        user, app=app, storage_uri=uri, headers_enabled=True, default_limits=[rate()], **options
    )
    scope = package.ExemptionScope
    groups = [app, *(flask.Blueprint(name, name, url_prefix=f"/{name}") for name in "xyz")]
    paths = []
    for depth, group in enumerate(groups):
        if depth and rng.random() < 0.6:
            # Each has its own unit, since the original orders blueprints' equal units by chance.
            limit(list(amounts)[depth - 1])(group)
        if depth and rng.random() < 0.3:
            flags = [scope.DEFAULT, scope.ANCESTORS, scope.APPLICATION | scope.DESCENDENTS]
            limiter.exempt(group, **rng.choice([{}, *({"flags": it} for it in flags)]))
        for name in "pq":

            def view():
                return ("bad", 400) if "bad" in flask.request.args else "ok"

            view.__name__ = name
            view.__qualname__ = f"{name}{depth}"
            if rng.random() < 0.1:
                view = limiter.exempt(view)
            for _ in range(rng.choice([0, 1, 2])):
                view = limit()(view)
            group.route(f"/{name}", methods=["GET", "POST"])(view)
            paths.append("/".join(["", *"xyz"[:depth], name]))
    for outer, inner in zip(groups[-2::-1], groups[:0:-1], strict=True):
        outer.register_blueprint(inner)
    return app, paths


@pytest.mark.parametrize("seed", range(30))
def test_seeded_apps_answer_as_with_the_original(seed, both, fake_time):
    apps = [random_app(package, random.Random(seed)) for package in both("flask_limiter")]
    clients, rng, statuses = [app.test_client() for app, _ in apps], random.Random(seed), set()
    paths = rng.sample(apps[0][1], 4)
    for _ in range(150):
        fake_time.advance(rng.choice([0] * 20 + [1, 3, 30]))
        url = f"{rng.choice(paths)}?user={rng.choice('aaab')}{rng.choice(['', '&bad'])}"
        method = rng.choice(["GET", "POST"])
        theirs, ours = (client.open(url, method=method) for client in clients)
        assert (ours.status_code, ours.text) == (theirs.status_code, theirs.text), url
        if theirs.headers.get("Retry-After") == "0":
            theirs.headers["Retry-After"] = "1"
        if FIELDS[0] in theirs.headers:
            assert sorted(ours.headers) == sorted(theirs.headers), url
        statuses.add(ours.status_code)
    assert len(statuses) > 1


def make(config=None, **options):
    app = flask.Flask(__name__)
    app.config.update(config or {}, TESTING=True)
    return app, Limiter(options.pop("key_func", get_remote_address), app=app, **options)


def statuses(app, path="/", times=3, **options):
    client = app.test_client()
    return [client.get(path, **options).status_code for _ in range(times)]


def passing_through(view):
    return functools.wraps(view)(lambda: view())


def test_every_setting_of_the_original_is_known(both):
    theirs, ours = (
        {name: value for name, value in vars(module.ConfigVars).items() if name.isupper()}
        for module in both("flask_limiter.constants")
    )
    assert ours == theirs


def test_settings_come_from_the_config(fake_time):
    config = {
        "RATELIMIT_KEY_FUNC": lambda: "key",
        "RATELIMIT_DEFAULT": "4/minute",
        "RATELIMIT_DEFAULTS_COST": 2,
        "RATELIMIT_KEY_PREFIX": "app",
        "RATELIMIT_STRATEGY": "moving-window",
        "RATELIMIT_REQUEST_IDENTIFIER": lambda: "any",
        "RATELIMIT_HEADERS_ENABLED": True,
        "RATELIMIT_HEADER_RETRY_AFTER": "Wait",
        "RATELIMIT_ON_BREACH_CALLBACK": lambda limit: flask.make_response(limit.key, 429),
    }
    app, _ = make(config, key_func=None)
    assert statuses(app, "/missing") == [404, 404, 429]
    response = app.test_client().get("/other")
    assert (response.text, response.headers["Wait"]) == ("LIMITER/app/key/any/4/1/minute", "60")


@pytest.mark.parametrize("between", [lambda view: view, passing_through])
def test_a_limit_above_the_route_holds(between):
    app, limiter = make()
    limiter.limit("2/hour")(between(app.get("/")(lambda: "ok")))
    assert statuses(app) == [200, 200, 429]


def test_a_view_that_is_also_served_bare_stays_free():
    app, limiter = make()

    def view():
        return "ok"

    app.add_url_rule("/", "limited", limiter.limit("1/hour")(view))
    app.add_url_rule("/free", "free", view)
    assert statuses(app) + statuses(app, "/free") == [200, 429, 429, 200, 200, 200]


def test_a_limit_on_a_bound_method_stays_with_its_instance():
    class Page:
        def view(self):
            return "ok"

    app, limiter = make()
    app.add_url_rule("/free", "free", Page().view)
    limiter.limit("1/hour")(app.get("/")(Page().view))
    assert statuses(app, "/free") + statuses(app) == [200, 200, 200, 200, 429, 429]


def test_an_exemption_does_not_spread_to_a_function_that_other_views_use():
    def page(text):
        return text

    app, limiter = make(default_limits=["1/hour"])
    app.add_url_rule("/free", "free", limiter.exempt(functools.partial(page, "free")))
    app.add_url_rule("/", "limited", functools.partial(page, "limited"))
    assert statuses(app, "/free") + statuses(app) == [200, 200, 200, 200, 429, 429]


def test_two_limiters_and_a_gate_keep_their_marks_apart():
    app, limiter = make(default_limits=["1/hour"])
    other = Limiter(lambda: "other", app=app, default_limits=["2/hour"])
    gate = Gate(app)
    app.get("/", endpoint="exempt")(limiter.exempt(lambda: "ok"))
    app.get("/gate")(gate.limit("1/hour")(other.exempt(limiter.limit("9/hour")(lambda: "ok"))))
    assert statuses(app) + statuses(app, "/gate") == [200, 200, 429, 200, 429, 429]


def test_a_partial_exemption_leaves_the_views_own_limit():
    app, limiter = make(application_limits=["1/hour"])
    exempt = limiter.exempt(flags=ExemptionScope.APPLICATION)
    app.get("/")(limiter.limit("2/hour")(exempt(lambda: "ok")))
    assert statuses(app) == [200, 200, 429]


@pytest.mark.parametrize("key", [None, ""])
def test_an_empty_key_falls_back_to_the_address(key):
    app, limiter = make(key_func=lambda: flask.request.args.get("key", key))
    app.get("/")(limiter.limit("1/hour")(lambda: "ok"))
    assert statuses(app) == [200, 429, 429]
    assert statuses(app, times=1, environ_base={"REMOTE_ADDR": "192.0.2.1"}) == [200]
    assert statuses(app, "/?key=127.0.0.1", times=1) == [200]


def test_what_cannot_work_raises():
    async def key():
        return "key"

    app, limiter = make()
    with pytest.raises(ValueError, match="fortnight"):
        limiter.limit("2/fortnight")
    with pytest.raises(TypeError, match="async"):
        limiter.limit("1/day", key_func=key)
    with pytest.raises(ValueError, match="cost"):
        limiter.limit("1/day", cost=-1)
    with pytest.raises(ConfigurationError, match="retry_after"):
        make(retry_after="soon")
    with pytest.raises(ConfigurationError, match="header"):
        make({"RATELIMIT_HEADER_LIMIT": "A: b\r\nC"})
    app.get("/rate", endpoint="rate")(limiter.limit(lambda: "2/fortnight")(lambda: "ok"))
    app.get("/key")(limiter.limit("1/day", key_func=lambda: key())(lambda: "ok"))
    with pytest.raises(ValueError, match="fortnight"):
        statuses(app, "/rate")
    with pytest.raises(TypeError, match="coroutine"):
        statuses(app, "/key")


def test_a_limiter_with_no_app_says_so_once(caplog):
    app = flask.Flask(__name__)
    app.get("/")(Limiter(get_remote_address).limit("1/hour")(lambda: "ok"))
    statuses(app)
    assert ["init_app" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("strategy", ["fixed-window", "moving-window"])
@pytest.mark.parametrize("age", [0.3, 0.7, 4.2, 4.9])
def test_waiting_for_retry_after_is_enough(strategy, age, fake_time):
    app, _ = make(default_limits=["1/5 seconds"], headers_enabled=True, strategy=strategy)
    app.get("/")(lambda: "ok")
    statuses(app, times=1)
    fake_time.advance(age)
    fake_time.advance(int(app.test_client().get("/").headers["Retry-After"]))
    assert statuses(app, times=1) == [200]


def test_a_reused_environ_is_a_new_request():
    app, _ = make(default_limits=["1/hour"])
    app.get("/")(lambda: "ok")
    environ, seen = EnvironBuilder("/").get_environ(), []
    for _ in range(2):
        app(environ, lambda status, headers: seen.append(status[:3]))
    assert seen == ["200", "429"]


def test_hooks_keep_their_order_and_see_the_headers():
    app, seen = flask.Flask(__name__), []
    app.before_request(lambda: setattr(flask.g, "user", "alice"))
    app.after_request(lambda response: seen.append(response.headers[FIELDS[1]]) or response)
    Limiter(lambda: flask.g.user, app=app, default_limits=["2/hour"], headers_enabled=True)
    app.get("/")(lambda: "ok")
    assert (statuses(app), seen) == ([200, 200, 429], ["1", "0", "0"])


def test_a_limit_that_is_declared_in_each_request_applies_once():
    app, limiter = make()
    helper = limiter.limit("9/hour")(lambda: "ok")
    app.get("/")(lambda: limiter.limit("5/hour")(helper)())
    assert statuses(app, times=6) == [200] * 5 + [429]


def test_a_key_in_the_log_stays_on_its_line(caplog):
    app, _ = make(key_func=lambda: "a\nb", default_limits=["0/hour"])
    app.get("/", endpoint="home")(lambda: "ok")
    with caplog.at_level(logging.INFO):
        statuses(app, times=1)
    assert caplog.messages == [r"ratelimit 0 per 1 hour (a\nb) exceeded at endpoint: home"]


class Flaky(MemoryStorage):
    STORAGE_SCHEME = ("flaky",)
    is_down = True

    def check(self):
        return not self.is_down

    def incr(self, key, expiry, amount=1):
        if self.is_down:
            raise OSError("down")
        return super().incr(key, expiry, amount)


@pytest.mark.parametrize(
    ("options", "while_down"),
    [
        ({"swallow_errors": True}, [200, 200, 200]),
        ({"in_memory_fallback_enabled": True}, [200, 200, 429]),
        ({"in_memory_fallback": ["1/hour"]}, [200, 429, 429]),
    ],
)
def test_an_outage_is_met_as_configured_and_ends(options, while_down, fake_time):
    app, limiter = make(storage_uri="flaky://", application_limits=["9/hour"], **options)
    app.get("/")(limiter.limit("2/hour")(lambda: "ok"))
    assert statuses(app) == while_down
    limiter.storage.is_down = False
    fake_time.advance(2)
    assert statuses(app) == [200, 200, 429]


def test_a_swallowed_error_is_logged_with_its_traceback_and_an_exit_is_not_swallowed(caplog):
    def failing_key():
        raise errors.pop()

    errors = [SystemExit(), OSError("no key")]
    app, _ = make(key_func=failing_key, default_limits=["1/hour"], swallow_errors=True)
    app.get("/")(lambda: "ok")
    assert statuses(app, times=1) == [200]
    assert "in failing_key" in caplog.text and "OSError: no key" in caplog.text
    with pytest.raises(SystemExit):
        statuses(app, times=1)


def test_the_command_shows_and_clears_usage():
    app, limiter = make(application_limits=["9/hour"], key_prefix="app")
    app.get("/", endpoint="home")(limiter.limit("2/hour", per_method=True)(lambda: "ok"))

    def command(line):
        return app.test_cli_runner().invoke(args=["limiter", *line.split()]).output

    statuses(app, times=2)
    usage = command("limits --key 127.0.0.1")
    assert "9 per 1 hour: Pass (7 out of 9 remaining)" in usage
    assert "2 per 1 hour (GET): Fail (0 out of 2 remaining)" in usage
    assert "RATELIMIT_KEY_PREFIX: app" in command("config")
    assert "9 per" not in command("clear --key 127.0.0.1 --path / -y")
    assert statuses(app) == [200, 200, 429]
