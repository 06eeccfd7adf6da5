"""A scripted server on loopback, and each kind of client behind one blocking interface."""

import contextlib
import os
import threading
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio.from_thread
import httpx
import httpx2
import pytest
import requests

from sluicegate import Limiter
from sluicegate.httpx import AsyncTransport, Transport
from sluicegate.requests import Adapter


@pytest.fixture(autouse=True)
def no_proxy_from_the_environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@dataclass
class Arrival:
    at: float
    path: str
    body: bytes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def answer(self):
        self.server.arrivals.append(Arrival(self.server.clock(), self.path, self.read_body()))
        status, fields = self.server.script.pop(0) if self.server.script else (200, [])
        self.send_response_only(status)
        for name, value in [*fields, ("Content-Length", "4")]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else b"body")

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer


class Upstream(ThreadingHTTPServer):
    """Gives the answers that it is told to, and then 200."""

    def __init__(self, clock):
        super().__init__(("127.0.0.1", 0), Handler)
        self.clock, self.script, self.arrivals = clock, [], []
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/"

    def will_answer(self, status, *fields, times=1):
        self.script += [(status, [field.split(": ", 1) for field in fields])] * times

    @property
    def times(self):
        return [arrival.at for arrival in self.arrivals]

    def handle_error(self, request, client_address):
        """A client may hang up on a response that it discards."""


@pytest.fixture
def upstream(clock):
    with Upstream(clock) as server:
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


class RequestsCaller:
    def __init__(self, stack, rate, **options):
        self.session = stack.enter_context(requests.Session())
        self.session.mount("http://", Adapter(rate, **options))
        self.read, self.close = (lambda response: response.content), requests.Response.close

    def __call__(self, url, method="GET", body=None, **options):
        return self.session.request(method, url, data=body, **options)


class HttpxCaller:
    def __init__(self, library, stack, rate, **options):
        client = library.Client(transport=Transport(rate, **options), follow_redirects=True)
        self.client = stack.enter_context(client)
        self.read, self.close = library.Response.read, library.Response.close

    def __call__(self, url, method="GET", body=None, stream=False, **options):
        request = self.client.build_request(method, url, content=body, **options)
        return self.client.send(request, stream=stream)


class AsyncCaller:
    def __init__(self, library, backend, stack, rate, **options):
        portal = stack.enter_context(anyio.from_thread.start_blocking_portal(backend))
        transport = AsyncTransport(rate, **options)
        client = library.AsyncClient(transport=transport, follow_redirects=True)
        self.client = stack.enter_context(portal.wrap_async_context_manager(client))
        self.run = portal.call
        self.read = partial(portal.call, library.Response.aread)
        self.close = partial(portal.call, library.Response.aclose)

    def __call__(self, url, method="GET", body=None, stream=False, **options):
        async def chunks():
            for chunk in body:
                yield chunk

        content = body if isinstance(body, bytes | None) else chunks()
        request = self.client.build_request(method, url, content=content, **options)
        return self.run(partial(self.client.send, request, stream=stream))


CALLERS = {
    "requests": RequestsCaller,
    "httpx": partial(HttpxCaller, httpx),
    "httpx2": partial(HttpxCaller, httpx2),
    "httpx-asyncio": partial(AsyncCaller, httpx, "asyncio"),
    "httpx2-trio": partial(AsyncCaller, httpx2, "trio"),
}


@pytest.fixture
def caller_of(clock):
    with contextlib.ExitStack() as stack:

        def make(kind, rate="1000/second", **options):
            limiter = Limiter(rate, clock=clock) if isinstance(rate, str) else rate
            return CALLERS[kind](stack, limiter, **options)

        yield make


@pytest.fixture(params=CALLERS)
def caller(request, caller_of):
    """Makes a client of each kind in turn. A rate's limiter is on the manual clock."""
    return partial(caller_of, request.param)
