"""Prints where each kind of limit keeps its usage, as JSON.

    python identities.py redis://a-server-that-may-be-emptied > identities-redis-1.json
    python identities.py mongodb://another > identities-database-1.json

Release 0.1 wrote the samples. If a later one looked anywhere else, its users' quotas would start
again without a word. Every database has the same ids as MongoDB.
"""

import asyncio
import json
import sys
import types
import uuid
from ipaddress import ip_address
from wsgiref.simple_server import demo_app

import django.conf
import django.http
import django.test
import django.urls
import django.views
import fastapi
import fastapi.testclient
import flask
import flask.views
import httpx
import pymongo
import redis

import sluicegate.asgi
import sluicegate.django
import sluicegate.fastapi
import sluicegate.flask
import sluicegate.wsgi
from sluicegate import Limiter, keys
from sluicegate.compat import flask_limiter, limits, slowapi
from sluicegate.compat.slowapi.middleware import SlowAPIMiddleware
from sluicegate.httpx import Transport

RATE = "5/hour"
ADDRESS = "203.0.113.1"
HEADERS = {"X-API-Key": "secret"}
CASES = {}


def cases(family, run, **declarations):
    for name, declare in declarations.items():
        CASES[f"{family}: {name}"] = lambda store, declare=declare: run(store, declare)


def send(app, request="GET /api/items/7", address=ADDRESS):
    method, url = request.replace(" ", " http://test").split()
    if isinstance(app, (flask.Flask, sluicegate.wsgi.Gate)):
        client = httpx.Client(transport=httpx.WSGITransport(app, remote_addr=address))
        response = client.request(method, url, headers=HEADERS)
    else:
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(address, 1)))
        response = asyncio.run(client.request(method, url, headers=HEADERS))
    assert response.status_code == 200, response


class Site:
    """An app with the route /api/items/{id}, in a group within a group."""

    def __init__(self, framework, store, **options):
        self.is_flask = framework == "Flask"
        if self.is_flask:
            self.app = flask.Flask("site")
            self.outer, self.inner = (flask.Blueprint(it, "site") for it in ("outer", "inner"))
            self.gate = sluicegate.flask.Gate(self.app, store=store, **options)
        else:
            self.app, self.outer, self.inner = (
                fastapi.FastAPI(),
                fastapi.APIRouter(),
                fastapi.APIRouter(),
            )
            self.gate = sluicegate.fastapi.Gate(self.app, store=store, **options)

    def serve(self, *limits, methods=("GET",), address=ADDRESS):
        def view(id):
            return ""

        for limit in limits:
            view = limit(view)
        if self.is_flask:
            self.inner.route("/<int:id>", methods=methods)(view)
            self.outer.register_blueprint(self.inner, url_prefix="/items")
            self.app.register_blueprint(self.outer, url_prefix="/api")
        else:
            self.inner.api_route("/{id}", methods=list(methods))(view)
            self.outer.include_router(self.inner, prefix="/items")
            self.app.include_router(self.outer, prefix="/api")
        send(self.app, address=address)

    def limit(self, group, **options):
        self.gate.limit(RATE, **options)(getattr(self, group))
        self.serve()


def on_a_route(options=None, gate=None, **request):
    def declare(make):
        site = make(**(gate or {}))
        site.serve(site.gate.limit(**{"rate": RATE, **(options or {})}), **request)

    return declare


def twice(make):
    site = make()
    site.serve(site.gate.limit(RATE), site.gate.limit("9/day"))


for framework in ["Flask", "FastAPI"]:
    cases(
        framework,
        lambda store, declare, framework=framework: declare(
            lambda **options: Site(framework, store, **options)
        ),
        route=on_a_route(),
        route_of_several_methods=on_a_route(methods=["POST", "GET"]),
        route_with_two_limits=twice,
        route_limited_for_one_method=on_a_route({"methods": ["GET"]}),
        route_with_a_callable_rate=on_a_route({"rate": lambda request: RATE}),
        route_in_shadow=on_a_route({"shadow": True}),
        route_of_a_named_gate=on_a_route(gate={"name": "shop"}),
        named=on_a_route({"name": "login"}),
        named_in_a_named_gate=on_a_route({"name": "login"}, {"name": "shop"}),
        by_header=on_a_route({"key": keys.header("X-API-Key")}),
        by_everyone=on_a_route({"key": keys.everyone}),
        by_tuple=on_a_route({"key": lambda request: ("tenant", 7)}),
        by_ipv6_address=on_a_route(address="2001:db8:1:2:3:4:5:6"),
        default=lambda make: make(default=RATE).serve(),
        app=lambda make: make().limit("app"),
        outer_group=lambda make: make().limit("outer"),
        inner_group=lambda make: make().limit("inner"),
    )


def flask_class(store, is_on_the_class):
    site = Site("Flask", store)
    limit, unchanged = site.gate.limit(RATE), lambda it: it
    on_class, on_method = (limit, unchanged) if is_on_the_class else (unchanged, limit)

    @on_class
    class Items(flask.views.MethodView):
        @on_method
        def get(self, id):
            return ""

    site.app.add_url_rule("/api/items/<id>", view_func=Items.as_view("items"))
    send(site.app)


def fastapi_mount(site):
    mounted = fastapi.FastAPI()
    mounted.get("/items/{id}")(lambda: "")
    site.app.mount("/api", mounted)
    site.gate.limit(RATE)(site.app.routes[-1])
    send(site.app)


def fastapi_socket(site):
    @site.app.websocket("/chat")
    @site.gate.limit(RATE, key=keys.everyone)
    @site.gate.limit_messages("9/day", key=keys.everyone)
    async def chat(socket: fastapi.WebSocket):
        await socket.accept()
        await socket.send_text(await socket.receive_text())

    with fastapi.testclient.TestClient(site.app).websocket_connect("/chat") as socket:
        socket.send_text("hello")
        socket.receive_text()


cases("Flask", flask_class, view_class=True, view_method=False)
cases(
    "FastAPI",
    lambda store, declare: declare(Site("FastAPI", store)),
    mount=fastapi_mount,
    websocket=fastapi_socket,
)


def django_project(store, place):
    gate = sluicegate.django.Gate(store=store, default=RATE if place == "default" else None)
    project = sys.modules["project"] = types.ModuleType("project")
    project.middleware = gate.middleware

    def at(here, name=None):
        return gate.limit(RATE, name=name) if here == place else lambda it: it

    @at("view")
    @at("named", "login")
    def function(request, id):
        return django.http.HttpResponse()

    @at("class")
    class Items(django.views.View):
        @at("method")
        def get(self, request, id):
            return django.http.HttpResponse()

    view = Items.as_view() if place in ("class", "method") else function
    settings = {"ROOT_URLCONF": project, "MIDDLEWARE": ["project.middleware"]}
    with django.test.override_settings(**settings):
        included = django.urls.include([django.urls.path("items/<int:id>", view)])
        project.urlpatterns = [at("include")(django.urls.path("api/", included))]
        at("project")(gate.project)
        response = django.test.Client().get("/api/items/7", REMOTE_ADDR=ADDRESS)
    assert response.status_code == 200, response


django.conf.settings.configure(
    SECRET_KEY="x", ALLOWED_HOSTS=["*"], MIDDLEWARE=["project.middleware"]
)
django.setup()
PLACES = ["view", "named", "class", "method", "default", "include", "project"]
cases("Django", django_project, **{place: place for place in PLACES})


def by_path(gate, app):
    def run(store, pattern):
        limited = gate(app, store=store, default=None if pattern else RATE)
        if pattern:
            limited.limit(RATE)(pattern)
        send(limited)

    return run


PATTERNS = {"path": "/api/items/{id}", "prefix": "/api/*", "everything": "/*", "default": None}
cases("WSGI", by_path(sluicegate.wsgi.Gate, demo_app), **PATTERNS)
cases("ASGI", by_path(sluicegate.asgi.Gate, fastapi.Response()), **PATTERNS)

cases(
    "Limiter",
    lambda store, key: Limiter(RATE, store=store, name="emails").allow(key),
    no_key=None,
    text="alice",
    bytes=b"\xff",
    number=42,
    uuid=uuid.UUID(int=7),
    address=ip_address(ADDRESS),
    tuple=("tenant", (7, "alice")),
)


def transport(store, response):
    upstream = httpx.MockTransport(lambda request: response)
    limiter = Limiter(RATE, store=store, name="api")
    httpx.Client(transport=Transport(limiter, upstream, tries=1)).get("https://API.test:443/a")


cases(
    "Transport",
    transport,
    host=httpx.Response(200),
    pause=httpx.Response(429, headers={"Retry-After": "600"}),
)


def limits_strategy(store, name):
    strategy = limits.strategies.STRATEGIES[name](limits.storage.storage_from_string(store))
    assert strategy.hit(limits.parse(RATE), "login", "alice")


cases("limits", limits_strategy, **{name: name for name in limits.strategies.STRATEGIES})


def drop_in_options(store, place):
    return {
        "storage_uri": store,
        "key_prefix": "shop" if place == "prefix" else "",
        "default_limits": [RATE] if place == "default" else [],
        "application_limits": [RATE] if place == "app" else [],
    }


def drop_in_decorator(limiter, place):
    if place == "shared":
        return limiter.shared_limit(RATE, scope="login")
    return limiter.limit(RATE) if place in ("route", "prefix") else lambda it: it


def flask_limiter_app(store, place):
    app, blueprint = flask.Flask("site"), flask.Blueprint("api", "site")
    limiter = flask_limiter.Limiter(lambda: "alice", app=app, **drop_in_options(store, place))

    @blueprint.get("/api/items/<id>")
    @drop_in_decorator(limiter, place)
    def item(id):
        return ""

    if place == "blueprint":
        limiter.limit(RATE)(blueprint)
    app.register_blueprint(blueprint)
    send(app)


def slowapi_app(store, place):
    app = fastapi.FastAPI()
    limiter = app.state.limiter = slowapi.Limiter(lambda: "alice", **drop_in_options(store, place))
    app.add_middleware(SlowAPIMiddleware)

    @app.get("/api/items/{id}")
    @drop_in_decorator(limiter, place)
    def item(request: fastapi.Request):
        return ""

    send(app)


IN_BOTH = {place: place for place in ["route", "prefix", "shared", "default", "app"]}
cases("Flask-Limiter", flask_limiter_app, **IN_BOTH, blueprint="blueprint")
cases("slowapi", slowapi_app, **IN_BOTH)


def in_redis(case, url):
    """Each key, and each field of it, which names a rule."""
    with redis.Redis.from_url(url) as client:
        client.flushall()
        case(f"{url}?timeout=10")
        return [
            f"{key.decode()} {' '.join(sorted(field.hex() for field in client.hkeys(key)))}"
            for key in client.scan_iter()
        ]


def in_mongodb(case, url):
    """The drop-in modules use the database that their originals do."""
    with pymongo.MongoClient(url) as client:
        collections = [client.sluicegate.sluicegate, client.limits.sluicegate]
        for rows in collections:
            rows.delete_many({})
        case(f"{url}/?timeout=10")
        return [
            f"{rows.full_name} {id}"
            for rows in collections
            for id in rows.distinct("_id", {"value": {"$ne": b""}})
        ]


if __name__ == "__main__":
    find = in_mongodb if sys.argv[1].startswith("mongodb") else in_redis
    found = {name: sorted(find(case, sys.argv[1])) for name, case in CASES.items()}
    print(json.dumps(found, indent=1))
