"""Runs sluicegate beside its peers, and prints the figures in docs/performance.md.

Name some parts to run only those. "servers" needs wrk, and runs only when it is named.
"""

import importlib
import sys

from harness import print_header, print_row

PARTS = ["decisions", "shared", "remote", "web", "plans", "memory", "compat"]

if __name__ == "__main__":
    if sys.argv[1:] == ["servers"]:
        sys.exit(importlib.import_module("servers").main())
    print_header(["Work", "sluicegate", "Peer", "Ratio", "Target"])
    for part in sys.argv[1:] or PARTS:
        for row in importlib.import_module(part).rows():
            print_row(row.cells())
