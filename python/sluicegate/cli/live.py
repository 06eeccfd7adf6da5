"""`usage`, `reset` and `override`: one client of one limit, in a running app's store."""

from __future__ import annotations

import argparse
import contextlib
import ipaddress
import json
import math
import os
from typing import Any

from sluicegate._host.apps import Notice, notices
from sluicegate._host.groups import fingerprint
from sluicegate._native import Budget, HttpOptions, Monitor, Rate, Registry, Store


def add_to(subparsers: Any) -> None:
    commands = {
        "usage": (_usage, "show what a client has left"),
        "reset": (_reset, "forget a client's usage"),
        "override": (_override, "give a client its own rate"),
    }
    for name, (run, about) in commands.items():
        parser = subparsers.add_parser(name, help=about, description=about.capitalize() + ".")
        parser.set_defaults(run=run)
        parser.add_argument("name", help="the limit's name")
        parser.add_argument("key", nargs="?", help="an address or a key; none for `everyone`")
        if name == "override":
            parser.add_argument("rate", help='such as "1000/minute", or "none" to end the override')
        if name == "usage":
            parser.add_argument("--rate", help="the limit's rate, if no app here can tell it")
            parser.add_argument("--algorithm", help="the algorithm that goes with --rate")
            parser.add_argument("--json", action="store_true", help="print JSON")
        parser.add_argument(
            "--store",
            default=os.environ.get("SLUICEGATE_STORE", "").strip() or None,
            help="the app's store (default: SLUICEGATE_STORE, or else a running app's own memory)",
        )
        parser.add_argument("--gate", help="the Gate's name, if it has one")
        parser.add_argument("--pid", type=int, help="the app's master process, if several run")
        parser.add_argument(
            "--text", action="store_true", help="the key only looks like an address"
        )


def _usage(arguments: argparse.Namespace) -> None:
    target = _Target(arguments)
    text, algorithm = arguments.rate or target.limit.rate, arguments.algorithm
    rate = Rate(text or "1/second", algorithm or target.limit.algorithm)
    decision = target.budget.usage(target.key, rate, text is None)
    if decision is None:
        raise LookupError(f"no app here tells the rate of {arguments.name!r}; pass --rate")
    fields = ["allowed", "rule", "limit", "remaining", "retry_after", "reset_after"]
    figures = {field: getattr(decision, field) for field in fields}
    if arguments.json:
        print(json.dumps({name: None if it == math.inf else it for name, it in figures.items()}))
        return
    print(f"{target}: {decision.remaining} of {decision.limit} left under {decision.rule!r}")
    if 0 < decision.retry_after < math.inf:
        print(f"Refused for {math.ceil(decision.retry_after)} more seconds.")


def _reset(arguments: argparse.Namespace) -> None:
    target = _Target(arguments)
    target.budget.reset(target.key)
    print(f"{target}: usage forgotten")


def _override(arguments: argparse.Namespace) -> None:
    rate = None if arguments.rate.strip().lower() == "none" else Rate(arguments.rate)
    target = _Target(arguments)
    if rate and rate.outlasts_deploys and not arguments.store:
        raise ValueError(f'the quota "{rate}" would be lost when the app restarts')
    target.budget.override(target.key, rate)
    print(f"{target}: {f'now has {str(rate)!r}' if rate else 'has no override'}")


class _Target:
    def __init__(self, arguments: argparse.Namespace) -> None:
        find = _in_named_store if arguments.store else _in_running_app
        url, self.limit = find(arguments)
        self.key: object = None if self.limit.is_global else arguments.key
        if not self.key and self.limit.is_global is False:
            raise ValueError(f"the limit {arguments.name!r} needs an address or a key")
        if self.key and not arguments.text:
            with contextlib.suppress(ValueError):
                self.key = ipaddress.ip_address(arguments.key)
        monitor = Monitor(Store(store=url, on_error="raise"), Registry(), "")
        self.budget = Budget(monitor, HttpOptions(None, ()), self.limit.identity, label="")

    def __str__(self) -> str:
        client = f"the key {self.key!r}" if isinstance(self.key, str) else self.key or "everyone"
        return f"{self.limit.name!r} for {client}"


def _announced(pid: int | None) -> list[tuple[frozenset[int], Notice]]:
    return [(masters, limit) for masters, limit in notices() if pid is None or pid in masters]


def _in_named_store(arguments: argparse.Namespace) -> tuple[str, Notice]:
    """The app may be on another machine, in which case only the limit's name is known."""
    name, url = arguments.name, arguments.store.strip()
    if url.lower().startswith("memory:"):
        raise ValueError("memory:// is private to the app's own process")
    here = [limit for _, limit in _announced(arguments.pid) if limit.store == fingerprint(url)]
    identity = ((arguments.gate,), name) if arguments.gate else name
    for limit in reversed(here):
        if limit.identity == identity:
            return url, limit
    if gates := [limit.identity for limit in here if limit.name == name != limit.identity]:
        gate: Any = gates[-1]
        raise LookupError(f"{name!r} belongs to a named Gate; pass --gate {gate[0][0]!r}")
    return url, Notice(name, identity, "", None, None, None)


def _in_running_app(arguments: argparse.Namespace) -> tuple[str, Notice]:
    name, announced = arguments.name, _announced(arguments.pid)
    announced = [found for found in announced if arguments.gate in (None, found[1].gate or "")]
    named = [found for found in announced if found[1].name == name]
    if not named:
        names = ", ".join(sorted({repr(limit.name) for _, limit in announced})) or "none"
        raise LookupError(
            f"no app that this user runs here has a limit named {name!r} (they have {names}); "
            "for any other, pass --store"
        )
    if len(apps := {masters for masters, _ in named}) > 1:
        pids = sorted(min(masters) for masters in apps if masters)
        raise LookupError(f"several apps have {name!r}; pass --pid with one of {pids}")
    if len(gates := sorted({limit.gate or "" for _, limit in named})) > 1:
        raise LookupError(f"several gates have {name!r}; pass --gate with one of {gates}")
    _, limit = named[-1]
    if limit.store:
        raise LookupError(f"the app keeps {name!r} in a store; pass its URL as --store")
    return limit.url, limit
