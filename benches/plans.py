"""A route with a tier, a quota and a global limit; and a plain limit on Django."""

import os
import types
from collections.abc import Iterator
from typing import Any

import django.conf
import django.core.wsgi
import django.urls
import flask
import flask_limiter
import slowapi
from django.http import HttpResponse
from fastapi import FastAPI, Request, Response
from harness import Row
from web import RATE, added, asgi_requests, wsgi_requests

import sluicegate.django
import sluicegate.fastapi
import sluicegate.flask
from sluicegate._native import shared_path_prefixes
from sluicegate.keys import everyone

TIER = f"{RATE}; 1000000000/month"
STORE = f"bench-{os.getpid()}"


def plan(gate: Any, app: Any, view: Any) -> Any:
    gate.limit(RATE, key=everyone)(app)
    return gate.limit(lambda request: TIER, key=lambda request: request.headers["user-agent"])(view)


def flask_app(limiter: str) -> flask.Flask:
    app = flask.Flask(__name__)

    def view() -> str:
        return "ok"

    if limiter == "ours":
        view = plan(sluicegate.flask.Gate(app, store=f"shared://{STORE}"), app, view)
    elif limiter == "peer":
        options = {"storage_uri": "memory://", "headers_enabled": True}
        peer = flask_limiter.Limiter(lambda: "all", app=app, application_limits=[RATE], **options)
        view = peer.limit(lambda: TIER, key_func=lambda: flask.request.headers["user-agent"])(view)
    app.get("/")(view)
    return app


def fastapi_app(limiter: str) -> FastAPI:
    app = FastAPI()

    async def view(request: Request, response: Response) -> dict[str, bool]:
        return {"ok": True}

    if limiter == "ours":
        view = plan(sluicegate.fastapi.Gate(app, store=f"shared://{STORE}"), app, view)
    elif limiter == "peer":
        peer = app.state.limiter = slowapi.Limiter(lambda: "all", headers_enabled=True)
        view = peer.limit(lambda: TIER, key_func=lambda request: request.headers["user-agent"])(
            view
        )
        view = peer.shared_limit(RATE, scope="global")(view)
    app.get("/")(view)
    return app


def django_app(limiter: str, rate: str = RATE) -> Any:
    def view(request: Any) -> HttpResponse:
        return HttpResponse("ok")

    if not django.conf.settings.configured:
        django.conf.settings.configure(ROOT_URLCONF="unused", ALLOWED_HOSTS=["*"])
    if limiter.startswith("ours"):
        headers = () if limiter == "ours, no headers" else ("ietf-6", "x")
        view = sluicegate.django.Gate(headers=headers, name=rate).limit(rate)(view)
    elif limiter == "peer":
        from django_ratelimit.decorators import ratelimit

        view = ratelimit(key="ip", rate="1000000/m")(view)
    urls, handler = types.ModuleType(limiter), django.core.wsgi.get_wsgi_application()
    urls.urlpatterns = [django.urls.path("", view)]

    class WithItsOwnUrls(handler.request_class):
        urlconf = urls

    handler.request_class = WithItsOwnUrls
    return handler


def rows() -> Iterator[Row]:
    for framework, peer, target, make, drive in [
        ("Flask", "Flask-Limiter", 20, flask_app, wsgi_requests),
        ("FastAPI", "slowapi", 12, fastapi_app, asgi_requests),
    ]:
        took = added({name: drive(make(name), name != "bare") for name in ("bare", "ours", "peer")})
        yield Row(
            f"A tier, a quota and a global limit on {framework}",
            took["ours"],
            "µs",
            peer,
            took["peer"],
            target,
        )
    os.unlink(shared_path_prefixes()[0] + STORE)

    names = ["bare", "ours", "ours, no headers", "peer"]
    took = added({name: wsgi_requests(django_app(name), name == "ours") for name in names})
    yield Row("Added to a Django request", took["ours"], "µs", "django-ratelimit", took["peer"], 10)
    yield Row(
        "... with no headers, like the peer",
        took["ours, no headers"],
        "µs",
        "django-ratelimit",
        took["peer"],
        10,
    )
