"""The release whose interface this module has."""

__version__ = "0.4.0"
