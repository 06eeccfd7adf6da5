"""Runs sluicegate beside its peers, and prints the figures in docs/performance.md.

Name some parts to run only those. With none, it runs QUICK and redraws the README's chart.
"""

import importlib
import sys

import chart
from harness import print_header, print_row

# Some peers start threads, which makes releasing the GIL dearer for all the parts that follow.
QUICK = ["shared", "decisions", "web", "plans", "routes", "remote", "waiting", "threads", "compat"]
LONG = ["scale", "full", "operations", "clients", "command", "databases", "interfaces", "servers"]
LONG += ["program"]

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {*QUICK, *LONG}:
        sys.exit(f"unknown part {unknown.pop()!r}; use any of {', '.join(QUICK + LONG)}")
    rows = []
    for name in sys.argv[1:] or QUICK:
        part = importlib.import_module(name)
        print(f"\n{name}\n")
        if hasattr(part, "rows"):
            print_header(["Work", "sluicegate", "Peer", "Ratio", "Target"])
            for row in part.rows():
                rows.append(row)
                print_row(row.cells())
        else:
            part.main()  # It has a table of its own.
    if not sys.argv[1:]:
        chart.draw(rows)
