import asyncio
import pickle
import sys
import types
from ipaddress import ip_address

import django
import pytest
from django.conf import settings

if not settings.configured:
    settings.configure(
        SECRET_KEY="test", ALLOWED_HOSTS=["*"], REST_FRAMEWORK={"UNAUTHENTICATED_USER": None}
    )
    django.setup()

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse, StreamingHttpResponse
from django.test import AsyncClient, Client, RequestFactory, override_settings
from django.urls import include, path
from django.utils.decorators import method_decorator
from django.views import View
from rest_framework import authentication, decorators, exceptions, views, viewsets
from rest_framework.response import Response

from sluicegate.django import Gate
from sluicegate.keys import client_address


def view(request, **_):
    return HttpResponse("ok")


@pytest.fixture(params=["wsgi", "asgi"])
def project(request, monkeypatch):
    """Serves URL patterns, and returns a function that makes a request."""
    module = types.ModuleType("project")
    monkeypatch.setitem(sys.modules, "project", module)

    def start(patterns, gate=None):
        module.urlpatterns, module.middleware = patterns, gate and gate.middleware
        overridden = override_settings(
            ROOT_URLCONF=module, MIDDLEWARE=["project.middleware"] if gate else []
        )
        overridden.enable()
        request.addfinalizer(overridden.disable)
        if request.param == "wsgi":
            return Client().generic
        client = AsyncClient()

        async def over_asgi(*args, **options):
            return await client.generic(*args, **options)

        return lambda *args, **options: asyncio.run(over_asgi(*args, **options))

    return start


@pytest.fixture
def gate(clock):
    return Gate(clock=clock)


def admitted(call, url, method="GET", **options):
    return sum(call(method, url, **options).status_code != 429 for _ in range(8))


@pytest.mark.parametrize("with_middleware", [False, True])
def test_every_kind_of_view(project, gate, with_middleware):
    def limit(amount):
        return gate.limit(f"{amount}/minute")

    async def async_view(request):
        return HttpResponse("ok")

    class Base(View):
        def get(self, request):
            return HttpResponse("ok")

        post = get

    @limit(3)
    class Whole(Base):
        pass

    @gate.limit("4/minute", key=lambda request: client_address(request))
    class Async(View):
        async def get(self, request):
            return HttpResponse("ok")

    class ByMethod(Base):
        post = limit(5)(Base.get)

    @method_decorator(limit(6), name="dispatch")
    class Djangos(Base):
        pass

    patterns = [
        path("sync/<int:id>", limit(7)(limit(1)(view))),
        path("async", limit(2)(async_view)),
    ]
    patterns += [path(cls.__name__, cls.as_view()) for cls in [Whole, Async, ByMethod, Djangos]]
    call = project(patterns, gate if with_middleware else None)
    urls = ["/sync/1", "/sync/2", "/async", "/Whole", "/Async", "/ByMethod", "/Djangos"]
    assert [admitted(call, url) for url in urls] == [1, 0, 2, 3, 4, 8, 6]
    assert [admitted(call, url, "POST") for url in ["/Whole", "/ByMethod"]] == [0, 5]
    refusal = call("GET", "/async")
    assert (refusal["Retry-After"], refusal["RateLimit-Limit"], refusal.json()["status"]) == (
        "60",
        "2",
        429,
    )


@pytest.mark.parametrize("with_middleware", [False, True])
def test_rest_framework_keys_see_its_authentication(project, gate, with_middleware):
    class ByHeader(authentication.BaseAuthentication):
        def authenticate(self, request):
            if "user" not in request.headers:
                raise exceptions.AuthenticationFailed
            return request.headers["user"], None

    by_user = gate.limit("2/minute", key=lambda request: request.user)

    @gate.limit("7/minute")
    @by_user
    class Report(views.APIView):
        authentication_classes = (ByHeader,)

        def get(self, request):
            return Response("ok")

    class Items(viewsets.ViewSet):
        authentication_classes = (ByHeader,)

        @by_user
        def list(self, request):
            return Response("ok")

    @decorators.api_view(["GET"])
    @decorators.authentication_classes([ByHeader])
    @by_user
    def function(request):
        return Response("ok")

    found = {
        "report": Report.as_view(),
        "items": Items.as_view({"get": "list"}),
        "function": function,
    }
    call = project([path(*item) for item in found.items()], gate if with_middleware else None)
    for url in found:
        assert [admitted(call, f"/{url}", headers={"user": user}) for user in "ab"] == [2, 2]
    assert admitted(call, "/report") == 3


def test_the_middleware_brings_defaults_groups_and_a_project_limit(project, clock):
    gate = Gate(default="3/minute", clock=clock)
    gate.limit("12/minute")(gate.project)
    group = gate.limit("4/minute")(path("api/", include([path("a", view), path("b", view)])))
    free = gate.exempt(lambda request: HttpResponse("ok"))
    call = project([group, path("plain", view), path("free", free)], gate)
    urls = ["/api/a", "/api/b", "/plain", "/free", "/missing"]
    assert [admitted(call, url) for url in urls] == [3, 1, 3, 8, 5]


def test_a_default_without_the_middleware_is_an_error(project):
    gate = Gate(default="3/minute")
    try:
        with pytest.raises(ImproperlyConfigured, match="MIDDLEWARE"):
            project([path("", view)])("GET", "/")
    finally:
        gate.enabled = False


def test_slots_count_if_and_settling(gate):
    slot = gate.limit(
        "100/minute; 1 concurrent", cost=10, name="slot", count_if=lambda status: status != 204
    )

    @slot
    def stream(request):
        reservation = gate.reservation()

        def parts():
            yield "text"
            reservation.settle(80)

        return StreamingHttpResponse(parts())

    request = RequestFactory().get("/")
    free, crash = slot(lambda request: HttpResponse(status=204)), slot(lambda request: 1 / 0)
    response = stream(request)
    assert free(request).status_code == 429
    assert b"".join(response) == b"text"
    with pytest.raises(ZeroDivisionError):
        crash(request)
    assert [free(request)["RateLimit-Remaining"] for _ in range(3)] == ["0"] * 3


def test_an_async_stream_frees_its_slot(gate):
    async def parts():
        yield "text"

    @gate.limit("1 concurrent")
    async def stream(request):
        return StreamingHttpResponse(parts())

    async def statuses():
        request = RequestFactory().get("/")
        first, second = await stream(request), await stream(request)
        assert [part async for part in first] == [b"text"]
        third = await stream(request)
        assert [part async for part in third] == [b"text"]
        return second.status_code, third.status_code

    assert asyncio.run(statuses()) == (429, 200)


def test_waiting_and_live_changes(project, gate, clock):
    request = project([path("", gate.limit("1/second", max_wait=1, name="api")(view))], gate)
    assert ([request("GET", "/").status_code for _ in range(3)], clock()) == ([200] * 3, 2)
    gate.override("api", ip_address("127.0.0.1"), "0/second")
    assert request("GET", "/").status_code == 429
    assert '{limit="api",outcome="refused"} 1\n' in gate.metrics()


def test_a_refusal_is_an_ordinary_response_that_shares_nothing(caplog):
    limited = Gate(store="memory://").limit("1/hour")(lambda request: HttpResponse())
    _, first, second = (limited(RequestFactory().get("/")) for _ in range(3))
    ordinary = HttpResponse(first.content, "application/problem+json", 429)
    assert (
        first.serialize().endswith(ordinary.content) and first.reason_phrase == "Too Many Requests"
    )
    assert vars(first).keys() >= vars(ordinary).keys()
    shared = [it for name, it in vars(first).items() if it is vars(second)[name]]
    assert all(isinstance(it, int | None) for it in shared)

    cached = pickle.loads(pickle.dumps(first))
    assert b"sluicegate" not in pickle.dumps(first) and [*cached.items()] == [*first.items()]
