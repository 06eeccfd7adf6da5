"""`sluicegate serve`: running the forward-auth service on uvicorn."""

from __future__ import annotations

import argparse
import json
import logging
import os
import signal
import socket
import sys
from typing import Any

from sluicegate.cli.service import HEALTH_PATH, METRICS_PATH, Service

_OPTIONS = "SLUICEGATE_SERVE_OPTIONS"
"""uvicorn starts each worker afresh, so the options reach it through this variable."""

_SERVER: dict[str, Any] = {
    "access_log": False,
    "date_header": False,
    "server_header": False,
    "lifespan": "off",
    # The gate reads X-Forwarded-For itself.
    "proxy_headers": False,
    # A gateway passes on a WebSocket's handshake as it came, and wants a plain answer.
    "ws": "none",
    # Gateways keep an idle connection for up to two minutes. Closing first races with its reuse.
    "timeout_keep_alive": 180,
}
_HANDSHAKE_WARNINGS = ("Unsupported upgrade request", "No supported WebSocket library")
"""uvicorn logs these for each handshake that it answers plainly."""


def add_to(subparsers: argparse._SubParsersAction[Any]) -> None:
    summary = "answer a gateway's forward-auth requests from a policy file"
    paths = f"/NAME spends from that limit. {HEALTH_PATH} and {METRICS_PATH} are for monitoring."
    parser = subparsers.add_parser("serve", help=summary, description=summary, epilog=paths)
    parser.add_argument("policy", metavar="LIMITS.toml", help="edits apply with no restart")
    parser.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    parser.add_argument("--port", type=int, default=8429, help="(default: %(default)s)")
    parser.add_argument(
        "--workers", type=int, default=1, help="processes, which share their counts (default: 1)"
    )
    parser.add_argument(
        "--store", metavar="URL", help="(default: $SLUICEGATE_STORE, or else the service's memory)"
    )
    parser.add_argument(
        "--trusted-proxies",
        type=_proxies,
        default=1,
        metavar="HOPS|NETWORKS",
        help="a number of hops, or networks joined by commas (default: 1, the gateway)",
    )
    parser.add_argument(
        "--refuse-with",
        type=int,
        choices=[429, 403],
        default=429,
        help="the status of a refusal; nginx needs 403 (default: 429)",
    )
    parser.set_defaults(run=_run)


def _proxies(text: str) -> int | list[str]:
    return int(text) if text.strip().isdecimal() else text.split(",")


def _run(arguments: argparse.Namespace) -> None:
    try:
        import uvicorn.config
    except ImportError:
        raise LookupError("serve needs uvicorn: pip install 'sluicegate[serve]'") from None
    if arguments.workers < 1:
        raise ValueError(f"--workers must be 1 or more, not {arguments.workers}")
    _check_address(arguments.host, arguments.port)
    options = {name: vars(arguments)[name] for name in ("store", "trusted_proxies", "refuse_with")}
    os.environ[_OPTIONS] = json.dumps({"config": arguments.policy, **options})
    service = make_service()  # Here, an error is one line and not a traceback from each worker.
    logs = uvicorn.config.LOGGING_CONFIG
    ours = {"sluicegate": {"handlers": ["default"], "level": "INFO"}}
    # uvicorn ends by raising the signal again, which would leave the shared memory behind.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    uvicorn.run(
        service if arguments.workers == 1 else f"{__name__}:{make_service.__name__}",
        factory=arguments.workers > 1,
        host=arguments.host,
        port=arguments.port,
        workers=arguments.workers,
        log_config={**logs, "loggers": logs["loggers"] | ours},
        **_SERVER,
    )


def make_service() -> Service:
    logging.getLogger("uvicorn.error").addFilter(
        lambda record: not str(record.msg).startswith(_HANDSHAKE_WARNINGS)
    )
    return Service(**json.loads(os.environ[_OPTIONS]))


def _check_address(host: str, port: int) -> None:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except (OSError, OverflowError) as error:
            raise OSError(f"cannot listen on {host} port {port}: {error.args[-1]}") from None
