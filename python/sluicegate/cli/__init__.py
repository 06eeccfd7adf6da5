"""The `sluicegate` command.

Each subcommand's module has `add_to(subparsers)`, which sets `run` as a default on its parsers.
`run` takes the parsed arguments, and fails by raising `OSError`, `ValueError` or `LookupError`.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from sluicegate import __version__
from sluicegate.cli import live, replay, serve
from sluicegate.cli.terminal import complain

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # What a shell reports for those signals.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message}; see {self.prog} --help")
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="sluicegate", description="Choose, serve and change rate limits.")
    parser.add_argument("--version", action="version", version=f"sluicegate {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (replay, serve, live):
        module.add_to(subparsers)
    try:
        arguments = parser.parse_args(argv)
        status: int | None = arguments.run(arguments)
        print(end="", flush=True)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (OSError, ValueError, LookupError) as error:
        _drop_unwritable_output()
        if isinstance(error, BrokenPipeError):
            return _BROKEN_PIPE
        file = getattr(error, "filename", None)
        complain(f"{file}: {error.args[1]}" if file else str(error))
        return 1
    return status or 0


def _drop_unwritable_output() -> None:
    """Python would try it again on exit, and print a second error."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
