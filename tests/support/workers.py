"""Commands for real web servers, and asking them what they admit."""

import http.client
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.servers import wait_for

APPS = Path(__file__).parent.parent / "apps"
GUNICORN = "gunicorn served:wsgi -b 127.0.0.1:{port} -w 4"
UVICORN = "uvicorn served:asgi --port {port} --no-access-log"
UWSGI = "uwsgi_python3 --http-socket 127.0.0.1:{port} -w served:wsgi -p 4 --need-app"
UWSGI += " --pythonpath {system}"
GRANIAN = "granian --port {port} --workers 4"


def get(port, path="/"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()
    except (OSError, http.client.HTTPException):
        return None, b""
    finally:
        connection.close()


def in_parallel(port, path, requests):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda _: get(port, path), range(requests)))


def statuses(port, requests, path="/"):
    return Counter(status for status, _ in in_parallel(port, path, requests))


def workers(port, at_least, besides=()):
    seen = set()

    def enough():
        seen.update(int(body) for status, body in in_parallel(port, "/worker", 16) if status == 200)
        return len(seen - set(besides)) >= at_least

    wait_for(enough)
    return seen - set(besides)
