"""`sluicegate replay`: what candidate rates would have done to logged traffic."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterator
from typing import Any

from sluicegate._native import Rate
from sluicegate.cli._native import run_logs
from sluicegate.cli.logs import Logs
from sluicegate.cli.terminal import complain

Report = dict[str, Any]

_CHART_WIDTH = 40
_WANTED = "nginx's or Apache's common or combined format, as plain text or gzipped"


def add_to(subparsers: argparse._SubParsersAction[Any]) -> None:
    summary = "run nginx or Apache access logs through candidate rates"
    parser = subparsers.add_parser("replay", help=summary, description=summary)
    parser.add_argument(
        "logs", nargs="+", metavar="LOG", help="gzipped or not, in any order; - is standard input"
    )
    parser.add_argument(
        "--rate",
        action="append",
        default=[],
        help="a rate for each client, such as 100/minute; repeat it to compare several",
    )
    parser.add_argument("--algorithm", help="what a plain rule means (default: sliding-log)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    if arguments.algorithm and not arguments.rate:
        raise ValueError("--algorithm needs a --rate to apply to")
    rates = [Rate(rate, arguments.algorithm) for rate in arguments.rate]
    with Logs() as logs:
        report = json.loads(run_logs(logs.open(arguments.logs), rates))
    report["damaged_files"] = logs.damaged
    warnings = list(_warnings(report))
    if not report["requests"]:
        cause = f"{warnings[0]}; expected {_WANTED}" if warnings else "the log is empty"
        raise ValueError(f"found no requests: {cause}")
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_text(report)), flush=True)
    for warning in warnings:
        complain(warning)


def _warnings(report: Report) -> Iterator[str]:
    for file in report["damaged_files"]:
        yield f"{file} is cut short or damaged, so only its start was read"
    for unread in report["unread"]:
        yield (
            f"could not read {_count(unread['lines'], 'line')} of {unread['file']}, "
            f"starting with line {unread['first_line']}: {unread['first_text']!a}"
        )
    if steps := report["out_of_order_lines"]:
        yield (
            f"the time jumps back at {_count(steps, 'line')}, so the counts are approximate; "
            "if logs were joined, name each file instead"
        )


def _text(report: Report) -> Iterator[str]:
    requests, clients, span = report["requests"], report["clients"], report["peak_span"]
    start, end = (time.strftime("%Y-%m-%d %H:%M", time.gmtime(report[x])) for x in ("start", "end"))
    yield f"{_count(requests, 'request')} from {_count(clients, 'client')}, {start} to {end} UTC"
    yield f"{_count(report['unread_lines'], 'line')} could not be read"
    yield from _table(
        ["Rate", "Requests refused", "Clients refused"],
        [
            [
                r["rate"],
                _part(r["refused_requests"], requests),
                _part(r["refused_clients"], clients),
            ]
            for r in report["rates"]
        ],
    )
    yield from _chart(span, report["peaks"])
    yield from _table(
        ["Busiest clients", f"Peak per {span}", "Requests"],
        [[c["client"], f"{c['peak']:,}", f"{c['requests']:,}"] for c in report["busiest"]],
    )
    rate, refused = report["suggestion"]["rate"], report["suggestion"]["refused_clients"]
    yield f"\nSuggested limit: {rate}, which refuses {_part(refused, clients)} of the clients"


def _chart(span: str, bands: list[dict[str, int]]) -> Iterator[str]:
    rows, bars = [], ["", ""]
    most = max(band["clients"] for band in bands)
    for band in bands:
        ends = dict.fromkeys([f"{band['from']:,}", f"{band['to']:,}"])
        rows.append([" to ".join(ends), f"{band['clients']:,}"])
        bars.append("#" * -(-band["clients"] * _CHART_WIDTH // most))  # Up, so that one shows.
    for line, bar in zip(_table([f"Peak per {span}", "Clients"], rows), bars, strict=True):
        yield f"{line}  {bar}".rstrip()


def _table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    """After a blank line, with the first column to the left and the others to the right."""
    if rows:
        yield ""
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for label, *figures in [header, *rows]:
            yield "   ".join([label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _part(part: int, whole: int) -> str:
    return f"{part:,} ({'<0.01%' if 0 < part * 10_000 < whole else f'{part / whole:.2%}'})"
