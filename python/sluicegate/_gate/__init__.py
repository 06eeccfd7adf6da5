"""The part of a gate that knows no framework and does no I/O."""
