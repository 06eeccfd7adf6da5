"""Reading log files in blocks, gzipped or not."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import select
import stat
import zlib
from collections.abc import Iterator

from sluicegate.cli.terminal import Progress, printable

_BLOCK_BYTES = 1 << 16
_GZIP_MARK = b"\x1f"  # One byte is all that a pipe is sure to have ready.


class Logs(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.damaged: list[str] = []
        """Gzipped files that could not be read to the end."""

    def open(self, paths: list[str]) -> list[tuple[str, Iterator[bytes]]]:
        """Each file's name and blocks. One that is named twice, by two patterns, counts once."""
        files = {}
        for path in {os.path.realpath(path): path for path in paths}.values():
            name, source = ("standard input", 0) if path == "-" else (printable(path), path)
            files[name] = self.enter_context(open(source, "rb"))  # noqa: SIM115
        sizes = [os.fstat(file.fileno()) for file in files.values()]
        is_known = all(stat.S_ISREG(size.st_mode) for size in sizes)
        progress = Progress(sum(size.st_size for size in sizes) if is_known else None)
        self.callback(progress.clear)
        return [(name, self._blocks(name, file, progress)) for name, file in files.items()]

    def _blocks(self, name: str, file: io.BufferedReader, progress: Progress) -> Iterator[bytes]:
        text = gzip.GzipFile(fileobj=file) if file.peek(1).startswith(_GZIP_MARK) else file
        position = 0
        try:
            while block := text.read1(_BLOCK_BYTES):
                size = file.tell() - position if file.seekable() else len(block)
                position += size
                progress.advance(size)
                yield block
                _wait_for_input(file)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            self.damaged.append(name)


def _wait_for_input(file: io.BufferedReader) -> None:
    """Waits on a pipe in steps, since a Ctrl-C that comes just before a read does not end it."""
    while os.name == "posix" and not file.seekable() and not select.select([file], [], [], 0.1)[0]:
        pass
