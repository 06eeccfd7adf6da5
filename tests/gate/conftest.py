import pytest
from support import web as frameworks


@pytest.fixture(params=[frameworks.Flask, frameworks.FastAPI])
def web(request):
    return request.param()


@pytest.fixture
def app(web):
    return web.app()


@pytest.fixture
def gate(web, app, clock):
    return web.Gate(app, clock=clock)


@pytest.fixture
def limited(web, clock):
    """Makes an app whose "/" has one limit."""

    def make(rate, methods=("GET",), limit=None, **gate_options):
        app = web.app()
        gate = web.Gate(app, **{"clock": clock, **gate_options})
        web.route(app, "/", methods)(gate.limit(rate, **limit or {})(frameworks.view()))
        return app

    return make
