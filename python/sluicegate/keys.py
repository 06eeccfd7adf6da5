"""Keys that a gate reads by itself, before any of the app's code runs.

Each can also be called on a request inside a key function of your own.
"""

from sluicegate._native import KeySource

__all__ = ["client_address", "everyone", "header"]

client_address = KeySource.client_address()
"""The client's address, through the gate's trusted proxies. This is the default."""

everyone = KeySource.everyone()
"""One budget for all clients."""


def header(name: str) -> KeySource:
    """A request header's value, or the client's address where it is missing.

    Anyone can invent a value, so pair it with a limit by address.
    """
    return KeySource.header(name)
