"""A gate's metrics for prometheus_client."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from prometheus_client import Metric, registry

from sluicegate._gate import metrics
from sluicegate._gate.base import BaseGate

__all__ = ["Collector"]


class Collector(registry.Collector):
    """Register it in any one worker's registry: it reports for all of them."""

    def __init__(self, gate: BaseGate[Any]) -> None:
        self._gate = gate

    def collect(self) -> Iterator[Metric]:
        for name, kind, about, samples in metrics.families(self._gate._monitors()):
            metric = Metric(name, about, kind)
            for suffix, labels, value in samples:
                metric.add_sample(name + suffix, labels, value)
            yield metric
