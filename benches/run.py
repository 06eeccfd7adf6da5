"""Runs sluicegate beside its peers, and prints the table of docs/performance.md.

Name some parts to run only those: python benches/run.py web memory
"""

import importlib
import sys

from harness import print_row

PARTS = ["decisions", "web", "memory"]

if __name__ == "__main__":
    print_row(["Work", "sluicegate", "Peer", "Ratio", "Target"])
    print_row(["---"] * 5)
    for part in sys.argv[1:] or PARTS:
        for row in importlib.import_module(part).rows():
            print_row(row.cells())
