"""A gate's counters as metric families, and those as Prometheus text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from sluicegate._native import Monitor

_OUTCOMES = ("allowed", "refused", "shadowed")
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Family(NamedTuple):
    name: str
    kind: str
    about: str
    samples: list[tuple[str, dict[str, str], float]]
    """Each one's suffix to the name, its labels and its value."""


def families(monitors: list[Monitor]) -> Iterator[Family]:
    """The sum over a gate's apps. The last of them speaks for its store and its scale."""
    readings = [dict(monitor.read()) for monitor in monitors]
    totals = Counter[str]()
    for reading in readings:
        totals.update(reading)

    named = ((*name.partition(" ")[::2], count) for name, count in totals.items())
    decisions = sorted((limit, kind, count) for kind, limit, count in named if kind in _OUTCOMES)
    yield Family(
        "sluicegate_decisions",
        "counter",
        "Requests that each limit allowed, refused, or in shadow mode would have refused.",
        [("_total", {"limit": limit, "outcome": kind}, count) for limit, kind, count in decisions],
    )
    about = "Calls that the store failed, and that on_error decided."
    yield Family("sluicegate_store_errors", "counter", about, [("_total", {}, totals["errors"])])

    bounds = [*(f"{bound / 1e6:g}" for bound in Monitor.LATENCY_BOUNDS), "+Inf"]
    counts = list(accumulate(totals[f"latency {nth}"] for nth in range(len(bounds))))
    yield Family(
        "sluicegate_store_latency_seconds",
        "histogram",
        "The time of each call that a remote store answered.",
        [
            *(("_bucket", {"le": le}, count) for le, count in zip(bounds, counts, strict=True)),
            ("_sum", {}, totals["latency sum"] / 1e6),
            ("_count", {}, counts[-1]),
        ],
    )
    if monitors and (stats := monitors[-1].stats()):
        keys, coarsened, dropped = stats
        about = "Keys in a local store, once for each rule."
        yield Family("sluicegate_store_keys", "gauge", about, [("", {}, keys)])
        about = "Exact logs that a full local store has made coarser."
        yield Family(
            "sluicegate_store_logs_coarsened", "counter", about, [("_total", {}, coarsened)]
        )
        about = "Live keys that a full local store has dropped."
        yield Family("sluicegate_store_keys_dropped", "counter", about, [("_total", {}, dropped)])
    if readings and (cut := readings[-1].get("adaptive cut")) is not None:
        about = "The share of each rate that is in force."
        yield Family("sluicegate_adaptive_scale", "gauge", about, [("", {}, (10**6 - cut) / 1e6)])


def text(monitors: list[Monitor]) -> str:
    lines = []
    for name, kind, about, samples in families(monitors):
        title = f"{name}_total" if kind == "counter" else name
        lines += [f"# HELP {title} {about}", f"# TYPE {title} {kind}"]
        for suffix, labels, value in samples:
            pairs = ",".join(f'{label}="{labels[label].translate(_ESCAPES)}"' for label in labels)
            lines.append(f"{name}{suffix}{pairs and f'{{{pairs}}}'} {value}")
    return "\n".join(lines) + "\n"
