"""`sluicegate serve`, asked directly and through the gateways' shipped configurations."""

import http.client
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.programs import files_of, groups_kept_by
from support.servers import free_port, program, wait_for

from sluicegate.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")

EXAMPLES = Path(__file__).parents[2] / "examples" / "gateways"
POLICY = """
limits.api = { rate = "3/hour" }
limits.keyed = { rate = "2/hour", key = "header:X-API-Key" }
limits.health = { rate = "1/hour", key = "everyone" }
limits."v1/a+b" = { rate = "1/hour" }
limits.wide = { rate = "50/hour" }
"""
PREFLIGHT = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
HANDSHAKE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


def ask(server, path, headers=None, method="GET", body=None, source="127.0.0.1"):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, 20, (source, 0))
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
    finally:
        connection.close()


def statuses(times, *request, **options):
    return [ask(*request, **options).status for _ in range(times)]


def via(*addresses):
    return {"X-Forwarded-For": ", ".join(addresses)}


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "limits.toml").write_text(POLICY)
    return tmp_path / "limits.toml"


@pytest.fixture
def start(serve, policy):
    return lambda options="": serve(
        f"python -m sluicegate serve limits.toml --port {{port}} {options}", cwd=policy.parent
    )


def test_it_admits_and_then_refuses_with_the_headers(start):
    service = start()
    first, *_, refusal = (ask(service, "/api?page=2") for _ in range(4))
    assert (first.status, first.headers["RateLimit-Remaining"], first.text) == (200, "2", "")
    assert (refusal.status, refusal.headers["X-RateLimit-Remaining"]) == (429, "0")
    assert 3590 < int(refusal.headers["Retry-After"]) <= 3600
    assert json.loads(refusal.text)["violated-policies"] == ["api"]
    metrics = ask(service, "/-/metrics").text
    assert 'sluicegate_decisions_total{limit="api",outcome="allowed"} 3' in metrics
    assert 'sluicegate_decisions_total{limit="api",outcome="refused"} 1' in metrics
    assert "ERROR" not in service.log.read_text()
    with pytest.raises(ConnectionRefusedError):
        http.client.HTTPConnection("127.0.0.2", service.port).connect()


def test_no_kind_of_request_is_free(start):
    service = start()
    kinds = [(method, {}, None) for method in ["HEAD", "OPTIONS", "TRACE", "PROPFIND"]]
    kinds += [("OPTIONS", PREFLIGHT, None), ("GET", HANDSHAKE, None), ("POST", {}, b"x" * 1000)]
    for nth, (method, headers, body) in enumerate(kinds):
        found = statuses(4, service, "/api", headers | via(f"192.0.2.{nth}"), method, body)
        assert found == [200, 200, 200, 429], method
    assert "WebSocket" not in service.log.read_text()


def test_a_connection_serves_on_after_a_handshake_or_an_unread_body(start):
    connection = http.client.HTTPConnection("127.0.0.1", start().port, 20)
    for nth, (body, headers) in enumerate([(None, HANDSHAKE), (b"x" * 200_000, {}), (None, {})]):
        connection.request("GET", "/api", body, headers)
        with connection.getresponse() as response:
            assert response.headers["RateLimit-Remaining"] == str(2 - nth)
    connection.close()


def test_paths(start):
    service = start()
    for path in ["/", "/nope", "/API", "//api", "/api+", "/api+nope", "/-", "/metrics", "*"]:
        assert ask(service, path).status == 404, path
    assert statuses(2, service, "/health") == statuses(2, service, "/v1/a+b") == [200, 429]
    assert statuses(2, service, "/-/health") == [200, 200]
    paths = ["/api/", "/api/../-/health", "/api+api/any/thing", "/api"]
    assert [ask(service, path).status for path in paths] == [200, 200, 200, 429]


def test_joined_limits_are_spent_together_or_not_at_all(start):
    service = start("--refuse-with 403")
    assert statuses(4, service, "/keyed+api", {"X-API-Key": "a"}) == [200, 200, 403, 403]
    assert statuses(2, service, "/keyed+api", {"X-API-Key": "b"}) == [200, 403]
    assert statuses(2, service, "/keyed", {"X-API-Key": "b"}) == [200, 403]


@pytest.mark.parametrize(
    ("options", "proxies"),
    [
        ("", []),
        ("--trusted-proxies 2", ["10.0.0.1"]),
        ("--trusted-proxies 127.0.0.1,10.0.0.0/8", ["10.0.0.1", "10.0.0.2"]),
    ],
)
def test_each_real_client_has_one_budget(start, options, proxies):
    service = start(options)
    for client in ["192.0.2.1", "172.16.0.1"]:
        forged = [via(f"203.0.113.{nth}", client, *proxies) for nth in range(4)]
        assert [ask(service, "/api", headers).status for headers in forged] == [200, 200, 200, 429]


def test_workers_share_their_counts_and_follow_edits(start, policy):
    service = start("--workers 2")
    wait_for(lambda: service.log.read_text().count("Started server process") == 2)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: ask(service, "/wide").status, range(120))).count(200) == 50
    assert statuses(4, service, "/api") == [200, 200, 200, 429]

    policy.write_text('limits.api.rate = "5/hour"\nlimits.new.rate = "1/hour"')
    time.sleep(2)
    assert statuses(2, service, "/new") == [200, 429]
    assert statuses(3, service, "/api") == [200, 200, 429]
    assert statuses(10, service, "/wide") == [404] * 10

    policy.write_text('limits.api.rate = "9 concurrent"')
    wait_for(lambda: ask(service, "/api").status != 429 or "line 1" in service.log.read_text())
    assert statuses(10, service, "/api") == [429] * 10


def test_the_command_reaches_a_limit_that_no_request_has_met(start):
    service = start()
    pid = str(service.process.pid)
    assert main(["override", "api", "192.0.2.1", "1/hour", "--pid", pid]) == 0
    assert statuses(2, service, "/api", via("192.0.2.1")) == [200, 429]


@pytest.mark.parametrize("store", ["shared", "redis"], indirect=True)
def test_a_store_outlasts_the_service(start, store):
    for expected in [[200, 200], [200, 429]]:
        service = start(f"--store {store}")
        assert statuses(2, service, "/api") == expected
        service.kill()


@pytest.mark.parametrize("workers", [1, 2])
def test_it_stops_cleanly(start, workers):
    service = start(f"--workers {workers}")
    ask(service, "/api")

    kept = groups_kept_by(service.process.pid)
    assert files_of(kept)
    service.process.terminate()
    assert (service.process.wait(), files_of(kept)) == (0, [])
    assert "Traceback" not in service.log.read_text()


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (None, "", "limits.toml: No such file"),
        ('\nlimits.a.rate = "1/fortnight"', "--workers 2", "limits.toml, line 2: invalid rate"),
        ('limits.a.rate = "2 Concurrent"', "", "does not say when a request ends"),
        ('limits.a.rate = "9/month"', "", "--store shared://"),
        (POLICY, "--store floppy://a", "floppy"),
        (POLICY, "--trusted-proxies all", "list of networks"),
        (POLICY, "--workers 0", "1 or more"),
        (POLICY, "--port 70000", "cannot listen"),
        (POLICY, "--port {taken}", "already in use"),
    ],
    ids=lambda value: "" if value is POLICY else None,
)
def test_an_error_at_the_start_is_one_line(policy, app, text, options, cause):
    policy.unlink() if text is None else policy.write_text(text)
    options = f"--port {free_port()} {options.format(taken=app.server_port)}".split()
    command = [program("sluicegate"), "serve", policy, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert cause in done.stderr


class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.seen.append(self.headers)
        self.send_response(403 if self.path == "/forbidden" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_OPTIONS = do_GET


@pytest.fixture
def app():
    with http.server.HTTPServer(("127.0.0.1", 0), Echo) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log access.log; client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    types { text/html html; }
    deny 127.0.0.9;
    include nginx.conf;
}
"""
GATEWAYS = {
    "nginx": "nginx -e stderr -p . -c main.conf",
    "caddy": "caddy run",
    "traefik": "traefik --configFile=traefik.yml",
}


@pytest.mark.parametrize("name", GATEWAYS)
def test_a_shipped_configuration(name, serve, start, app, tmp_path):
    shutil.copy(EXAMPLES / "limits.toml", tmp_path)
    service = start("--refuse-with 403" if name == "nginx" else "")
    port = free_port()
    for file in EXAMPLES.iterdir():
        text = file.read_text()
        for shipped, free in {8080: port, 8429: service.port, 8000: app.server_port}.items():
            text = text.replace(f":{shipped}", f":{free}")
        (tmp_path / file.name).write_text(text)
    (tmp_path / "main.conf").write_text(NGINX)
    home = dict.fromkeys(["HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"], str(tmp_path))
    gateway = serve(GATEWAYS[name], port=port, cwd=tmp_path, env=os.environ | home)
    wait_for(lambda: ask(gateway, "/", source="127.0.0.2").status == 200)

    key = {"X-API-Key": "a"}
    # Small enough for Caddy to buffer: Go can cut off a reply that starts before its upload ends.
    first = ask(gateway, "/", key | {"RateLimit-Remaining": "7"}, "POST", b"x" * 1000)
    assert (first.status, first.text, first.headers["Retry-After"]) == (200, "x" * 1000, None)
    told = app.seen[-1] if name == "traefik" else first.headers
    assert told.get_all("RateLimit-Remaining") == ["99"]
    assert ask(gateway, "/forbidden", key).status == 403
    assert statuses(98, gateway, "/", key) == [200] * 98

    app.seen.clear()
    refusal = ask(gateway, "/index.html", key, "POST", b"x")
    assert (refusal.status, refusal.headers["RateLimit-Remaining"]) == (429, "0")
    assert 0 < int(refusal.headers["Retry-After"]) <= 60
    assert refusal.headers["Content-Type"] == "application/problem+json"
    assert json.loads(refusal.text)["status"] == 429
    assert ask(gateway, "/", key | PREFLIGHT, "OPTIONS").status == 429
    assert ask(gateway, "/", key | HANDSHAKE).status == 429
    assert ask(gateway, "/-/health", key).status == 429
    assert app.seen == []

    # Neither invented keys nor invented addresses get past the limit by address.
    invented = [{"X-API-Key": str(nth)} | via(f"2001:db8:{nth}::1") for nth in range(201)]
    assert [ask(gateway, "/", headers).status for headers in invented] == [200] * 200 + [429]
    assert ask(gateway, "/", {"X-API-Key": "b", "Connection": "X-Forwarded-For"}).status == 429
    assert ask(gateway, "/", {"X-API-Key": "b"}, source="127.0.0.3").status == 200

    service.kill()
    assert ask(gateway, "/", source="127.0.0.4").status >= 500
    if name == "nginx":
        assert ask(gateway, "/", source="127.0.0.9").status == 403
        command = [program("sluicegate"), "replay", tmp_path / "access.log", "--json"]
        report = json.loads(subprocess.check_output(command))
        assert (report["clients"], report["unread_lines"]) == (5, 0)
        assert report["busiest"][0]["requests"] == 306
