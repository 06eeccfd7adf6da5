from collections.abc import Iterator

from sluicegate._native import Rate

__all__ = ["run_logs"]

def run_logs(logs: list[tuple[str, Iterator[bytes]]], rates: list[Rate]) -> str: ...
