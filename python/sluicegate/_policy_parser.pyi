from collections.abc import Callable

from sluicegate._native import KeySource

__all__ = ["MAX_BYTES", "parse"]
MAX_BYTES: int

def parse(
    file: bytes, key_source: Callable[..., KeySource], check: Callable[[str], object] | None
) -> list[tuple[str, str, KeySource | None, str | None]]: ...
