"""Serves api.py on four workers, sends it a burst, and prints what comes back."""

import http.client
import json
import socket
import subprocess
import sys
import time
from pathlib import Path


def get(port: int, path: str) -> tuple[http.client.HTTPResponse, bytes]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response, response.read()
    finally:
        connection.close()


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"-m uvicorn api:app --port {port} --workers 4 --log-level warning"
    server = subprocess.Popen([sys.executable, *command.split()], cwd=Path(__file__).parent)
    try:
        while server.poll() is None:
            try:
                get(port, "/health")
                break
            except ConnectionError:
                time.sleep(0.1)
        print('\nFour workers serve /search at "5/minute". Eight requests:\n')
        for number in range(1, 9):
            response, body = get(port, "/search")
            header = "RateLimit-Remaining" if response.status == 200 else "Retry-After"
            status = f"{response.status} {response.reason}"
            print(f"  {number}. {status:22} {header}: {response.headers[header]}")
        print("\nThe last one's body:\n", json.dumps(json.loads(body), indent=2), sep="\n")
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    main()
