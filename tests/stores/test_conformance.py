"""The conformance suite that the package ships, on each of our own stores."""

from sluicegate.stores.conformance import *  # noqa: F403
