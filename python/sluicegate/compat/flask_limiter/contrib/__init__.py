"""Helpers for particular hosts."""
