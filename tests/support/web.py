"""One way to build and call an app in either framework."""

import asyncio

import fastapi
import flask
import httpx

import sluicegate.fastapi
import sluicegate.flask
import sluicegate.wsgi


def send(app, path="/", method="GET", address="203.0.113.1", **options):
    if isinstance(app, (flask.Flask, sluicegate.wsgi.Gate)):
        transport = httpx.WSGITransport(app, remote_addr=address)
        with httpx.Client(transport=transport, base_url="http://test") as client:
            return client.request(method, path, **options)

    async def over_asgi():
        transport = httpx.ASGITransport(app, client=(address, 1) if address else None)
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            return await client.request(method, path, **options)

    return asyncio.run(over_asgi())


def admitted(app, path="/", tries=8, **options):
    statuses = [send(app, path, **options).status_code for _ in range(tries)]
    assert 500 not in statuses
    return tries - statuses.count(429)


def view():
    """A new view each time, since limits mark the views that they are put on."""

    def answer():
        return {"ok": True}

    return answer


class Flask:
    Gate = sluicegate.flask.Gate
    made = 0

    def app(self):
        app = flask.Flask(__name__)
        app.testing = True
        return app

    def group(self):
        self.made += 1
        return flask.Blueprint(f"group{self.made}", __name__)

    def include(self, parent, group, prefix):
        self.made += 1
        parent.register_blueprint(group, url_prefix=prefix, name=f"{group.name}_{self.made}")

    def route(self, parent, path, methods=("GET",)):
        self.made += 1
        path = path.replace("{", "<").replace("}", ">")
        register = parent.route(path, methods=methods, endpoint=f"view{self.made}")
        if "<" in path:
            return lambda view: register(lambda **_: view())
        return register

    def response(self, text, status):
        return flask.Response(text, status)

    def stream(self, parts):
        return flask.Response(parts)

    def on_429(self, app, respond):
        app.register_error_handler(429, lambda error: respond(error.description))


class FastAPI:
    Gate = sluicegate.fastapi.Gate
    app = fastapi.FastAPI
    group = fastapi.APIRouter
    response = fastapi.Response
    stream = fastapi.responses.StreamingResponse

    def include(self, parent, group, prefix):
        parent.include_router(group, prefix=prefix)

    def route(self, parent, path, methods=("GET",)):
        return parent.api_route(path, methods=list(methods))

    def on_429(self, app, respond):
        app.add_exception_handler(429, lambda request, error: respond(error.detail))
