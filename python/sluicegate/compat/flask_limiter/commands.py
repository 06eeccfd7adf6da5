"""The `flask limiter` command."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click
from flask import current_app
from flask.cli import with_appcontext
from werkzeug.exceptions import MethodNotAllowed, NotFound
from werkzeug.routing import RequestRedirect

from sluicegate.compat._native import identifiers_for

from .._web.declared import Check, checks_of
from ..limits.storage import MemoryStorage
from ._plans import Plan, is_static
from .constants import ConfigVars

if TYPE_CHECKING:
    from ._extension import Limiter

Describe = Callable[["Limiter", Check, list[Any]], str]

_NO_EXTENSION = "No Flask-Limiter extension installed"


@click.group("limiter")
def cli() -> None:
    """Inspect and clear the app's rate limits."""


def _filters(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--method", help="Only this HTTP method.")(command)
    command = click.option("--path", help="Only the route that serves this path.")(command)
    return click.option("--endpoint", help="Only this endpoint.")(command)


@cli.command()
@with_appcontext
def config() -> None:
    """Show the settings in force."""
    for limiter in _limiters():
        click.echo(f"Enabled ({ConfigVars.ENABLED}): {limiter.enabled}")
        for name, variable in vars(ConfigVars).items():
            value = limiter._setting(current_app, name) if name.isupper() else None
            # A URI and its options may hold a password.
            if value not in (None, "") and name not in (
                "ENABLED",
                "STORAGE_URI",
                "STORAGE_OPTIONS",
            ):
                click.echo(f"{variable}: {getattr(value, '__qualname__', value)}")
        click.echo("Storage")
        click.echo(f"├── Class     ├── {type(limiter.storage).__name__}")
        click.echo(f"├── Strategy  ├── {type(limiter.limiter).__name__}")
        click.echo(f"└── Status    └── {'OK' if _works(limiter) else 'Error'}")


@cli.command()
@_filters
@click.option("--key", help="Also show this key's usage.")
@click.option("--watch/--no-watch", help="Refresh until interrupted.")
@with_appcontext
def limits(key: str | None, watch: bool, **filters: str | None) -> None:
    """List each route's limits."""

    def usage(limiter: Limiter, check: Check, args: list[Any]) -> str:
        verdict = "Pass" if limiter.limiter.test(check.limit, *args) else "Fail"
        remaining = limiter.limiter.get_window_stats(check.limit, *args)[1]
        return f"{verdict} ({remaining} out of {check.limit.amount} remaining)"

    while True:
        _show(key, usage, **filters)
        if not watch:
            return
        time.sleep(1)
        click.clear()


@cli.command()
@_filters
@click.option("--key", required=True, help="The key whose usage to forget.")
@click.option("-y", "confirmed", is_flag=True, help="Do not ask first.")
@with_appcontext
def clear(key: str, confirmed: bool, **filters: str | None) -> None:
    """Forget one key's usage."""

    def forget(limiter: Limiter, check: Check, args: list[Any]) -> str:
        limiter.limiter.clear(check.limit, *args)
        return "Cleared"

    if _limiters() and (confirmed or click.confirm(f"Clear the usage of {key!r}?")):
        _show(key, forget, **filters)


def _limiters() -> list[Limiter]:
    limiters = list(current_app.extensions.get("limiter", ()))
    if not limiters:
        click.echo(_NO_EXTENSION)
    return limiters


def _works(limiter: Limiter) -> bool:
    try:
        return limiter.storage.check()
    except Exception:
        return False


def _show(
    key: str | None, act: Describe, endpoint: str | None, path: str | None, method: str | None
) -> None:
    method = method and method.upper()
    for limiter in _limiters():
        if key and not _works(limiter):
            raise click.ClickException("Storage not available")
        if key and isinstance(limiter.storage, MemoryStorage):
            click.echo(
                "With memory:// or no storage URI, a server's usage is out of reach.", err=True
            )
        for title, name, found in _sections(limiter, _endpoint(endpoint, path, method), method):
            lines = []
            for verb, check in found:
                line = f"{check.limit} ({verb})" if check.per_method else str(check.limit)
                if key:
                    args = identifiers_for(limiter, check, key, verb, name)
                    line += f": {act(limiter, check, args)}"
                lines.append(line)
            *firsts, last = dict.fromkeys(lines) or ["Exempt"]
            click.echo("\n".join([title, *(f"├── {line}" for line in firsts), f"└── {last}"]))


def _endpoint(endpoint: str | None, path: str | None, method: str | None) -> str | None:
    if path is not None:
        try:
            return str(current_app.url_map.bind("localhost").match(path, method)[0])
        except (MethodNotAllowed, NotFound, RequestRedirect):
            raise click.ClickException(f"{method or 'GET'}: {path} could not be matched") from None
    if endpoint is not None and endpoint not in current_app.view_functions:
        raise click.ClickException(f"{endpoint} not found")
    return endpoint


def _sections(
    limiter: Limiter, endpoint: str | None, method: str | None
) -> Iterator[tuple[str, str, list[tuple[str, Check]]]]:
    """A title, an endpoint, and its checks by method. Callables see a blank request."""
    rules = [rule for rule in current_app.url_map.iter_rules() if endpoint in (None, rule.endpoint)]
    all_verbs = sorted({verb for rule in rules for verb in rule.methods or ()})
    for title, shared in (
        ("Meta", limiter._meta_limits),
        ("Application", limiter._application_limits),
    ):
        with current_app.test_request_context():
            checks = checks_of(shared, None) if endpoint is None else []
            if found := [
                (verb, it) for it in checks for verb in all_verbs if method in (None, verb)
            ]:
                yield f"{title} Limits", "", found
    for rule in rules:
        found = []
        for verb in sorted(rule.methods or ["GET"]):
            if method in (None, verb) and not is_static(rule.endpoint):
                with current_app.test_request_context(rule.rule, method=verb):
                    plan = Plan(limiter, current_app, rule.endpoint, verb)
                    own = [limit for stack in plan.stacks for limit in stack.limits]
                    found += [(verb, it) for it in plan.checks_with(own) if it.covers(verb)]
        with current_app.test_request_context(rule.rule):
            yield f"{rule.endpoint}: {rule.rule}", rule.endpoint, found
