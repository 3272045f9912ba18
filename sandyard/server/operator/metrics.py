"""Writes the server's Prometheus metrics. No label names a sandbox, so the number of series stays small."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector

from sandyard import __version__
from sandyard.server.activity import Kind
from sandyard.server.context import Context
from sandyard.server.operator.key_use import KeyUse, quotas

MEDIA_TYPE = "text/plain; version=0.0.4"

# The kind of each metric, its name, its field of `KeyUse`, and its description.
_BY_KEY = (
    (GaugeMetricFamily, "sandboxes_paused", "paused", "Sandboxes that are paused."),
    (GaugeMetricFamily, "stored", "stored", "What counts against server.snapshots_per_key."),
    (GaugeMetricFamily, "memory_bytes", "memory", "Memory of the running sandboxes, at their last samples."),
    (GaugeMetricFamily, "requests_in_progress", "requests_in_progress", "Requests and streams that are open."),
    (CounterMetricFamily, "cpu_seconds", "cpu_time", "CPU time of the sandboxes, up to their last samples."),
    (CounterMetricFamily, "requests", "requests", "Requests that were accepted."),
    (CounterMetricFamily, "refusals", "refusals", "Refusals for too many running sandboxes or open requests."),
)


class _Measured(Collector):
    """Holds metrics that were read on the event loop, so that a thread can write them."""

    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


async def render(context: Context, uses: list[KeyUse]) -> bytes:
    return await asyncio.to_thread(_as_text, _Measured(list(_metrics(context, uses))))


def _as_text(measured: _Measured) -> bytes:
    registry = CollectorRegistry()
    registry.register(measured)
    ProcessCollector(registry=registry)
    return generate_latest(registry)


def _metrics(context: Context, uses: list[KeyUse]) -> Iterator[Metric]:
    yield InfoMetricFamily("sandyard", "The server's version.", {"version": __version__})

    counts = Counter((slot.key, slot.kind) for slot in context.activity.slots.values())
    running = GaugeMetricFamily("sandyard_sandboxes_running", "Sandboxes that are running.", labels=["key", "kind"])
    starts = CounterMetricFamily("sandyard_sandbox_starts", "Starts, including failed ones.", labels=["key", "kind"])
    for labels in ((use.name, kind) for use in uses for kind in get_args(Kind)):
        running.add_metric(labels, counts[labels])
        starts.add_metric(labels, context.activity.starts[labels])
    yield from (running, starts)

    for family, name, field, description in _BY_KEY:
        metric = family(f"sandyard_{name}", description, labels=["key"])
        for use in uses:
            metric.add_metric([use.name], getattr(use, field))
        yield metric

    limits = GaugeMetricFamily("sandyard_quota", "The value of a setting in [server].", labels=["setting"])
    for setting, value in quotas(context.settings).items():
        limits.add_metric([setting], value)
    yield limits
