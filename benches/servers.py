"""Requests a second from wrk against four workers, and how many each limiter admits."""

import os
import re
import subprocess
import time
from pathlib import Path

from harness import print_header, print_row, redis_url, running

HERE = Path(__file__).parent
SECONDS = 4
ROUNDS = 3
COMMANDS = {
    "Flask on gunicorn": "gunicorn served:wsgi -w 4 -b 127.0.0.1:{port}",
    "FastAPI on uvicorn": "uvicorn served:asgi --workers 4 --port {port} --no-access-log",
}


def load(port: int, path: str, seconds: int) -> tuple[float, int]:
    """Requests a second, and how many were admitted."""
    command = ["wrk", "-t1", "-c32", f"-d{seconds}s", f"http://127.0.0.1:{port}{path}"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    patterns = [r"Requests/sec: +([\d.]+)", r"(\d+) requests in", r"Non-2xx.*: (\d+)"]
    rate, total, refused = (float(next(iter(re.findall(p, report)), 0)) for p in patterns)
    return rate, int(total - refused)


def main() -> None:
    print_header(["Server", "Under a wide limit", "Of no limiter", "Admitted at 100/minute"])
    with redis_url() as redis:
        for (name, command), peer in zip(
            COMMANDS.items(), ["Flask-Limiter", "slowapi"], strict=True
        ):
            limiters = {
                "none": "no limiter",
                "ours": "sluicegate",
                redis: f"{peer} on Redis",
                "memory://": f"{peer} by default",
            }
            best = dict.fromkeys(limiters, 0.0)
            admitted = {}
            for _ in range(ROUNDS):
                for limiter in limiters:
                    with running(command, cwd=HERE, env=os.environ | {"LIMITER": limiter}) as port:
                        time.sleep(3)  # For every worker to start.
                        best[limiter] = max(best[limiter], load(port, "/wide", SECONDS)[0])
                        if limiter not in admitted:
                            admitted[limiter] = load(port, "/narrow", 1)[1]
            for limiter, label in limiters.items():
                share = f"{best[limiter] / best['none']:.0%}"
                print_row(
                    [
                        f"{name}, {label}",
                        f"{best[limiter]:,.0f} a second",
                        share,
                        f"{admitted[limiter]:,}",
                    ]
                )
