"""Counts kept in plain dicts, so that a plugin without a listener pays for no library."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, eq=False)
class Metric:
    """`{prefix}` in a name stands for the driver's `metrics_prefix`."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    labels: tuple[str, ...] = ()


_RESOURCE = ("resource",)
DEVICES = Metric("{prefix}_devices", "gauge", "Devices found by the last scan.", _RESOURCE)
ALLOCATIONS = Metric(
    "{prefix}_allocations_total", "counter", "Containers or requests given devices.", _RESOURCE
)
RESTARTS = Metric("{prefix}_restarts_total", "counter", "Registrations after the first.", _RESOURCE)
UNHEALTHY = Metric("nodeplug_unhealthy_devices", "gauge", "Devices that are unhealthy.", _RESOURCE)
READY = Metric("nodeplug_ready", "gauge", "1 while /ready answers 200.")
HOOK_CALLS = Metric(
    "nodeplug_hook_calls_total", "counter", "Hook calls: ok, error or timeout.", ("hook", "outcome")
)
HOOK_SECONDS = Metric(
    "nodeplug_hook_seconds_total", "counter", "Time spent waiting for hooks.", ("hook",)
)
HOOK_DURATION = Metric(
    "nodeplug_hook_duration_seconds", "histogram", "How long hooks ran, without waiting.", ("hook",)
)
RUNNING_HOOKS = Metric("nodeplug_running_hooks", "gauge", "Hooks that are running.", ("hook",))
QUEUED_JOBS = Metric("nodeplug_queued_jobs", "gauge", "Jobs that wait for another job.")
WITHHELD = Metric(
    "nodeplug_withheld_devices", "gauge", "Free devices that a fault keeps back.", _RESOURCE
)
_DEVICE = ("resource", "device")
DEVICE_HEALTHY = Metric("nodeplug_device_healthy", "gauge", "1 if the device is healthy.", _DEVICE)
DEVICE_HELD = Metric("nodeplug_device_held", "gauge", "1 if a pod holds the device.", _DEVICE)
HELD = Metric("nodeplug_held_devices", "gauge", "Devices that pods hold.", _RESOURCE)
STALE = Metric(
    "nodeplug_stale_devices", "gauge", "Held devices whose container has an old node.", _RESOURCE
)
REPAIRS = Metric("nodeplug_socket_repairs_total", "counter", "Lost or dead sockets replaced.")
CLAIM_CALLS = Metric(
    "nodeplug_claims_total",
    "counter",
    "Claims that the kubelet asked to prepare or unprepare: ok or error.",
    ("call", "outcome"),
)
LATE_ATTACHMENTS = Metric(
    "nodeplug_late_attachments_total", "counter", "Claims attached after their pod had started."
)
SLICE_WRITES = Metric(
    "nodeplug_slice_writes_total", "counter", "Requests that write a ResourceSlice.", ("verb",)
)

_BUCKETS = (0.001, 0.01, 0.1, 0.5, 1, 2.5, 5, 10, 25, 40, 60, 120)  # with the default timeouts


class Metrics:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._values: dict[Metric, dict[tuple[str, ...], float]] = {}
        self._counts: dict[tuple[Metric, tuple[str, ...]], list[int]] = {}
        self._sampled: dict[Metric, Callable[[], float]] = {}

    def add(self, metric: Metric, *labels: str, amount: float = 1) -> None:
        series = self._values.setdefault(metric, {})
        series[labels] = series.get(labels, 0) + amount

    def set(self, metric: Metric, *labels: str, value: float) -> None:
        self._values.setdefault(metric, {})[labels] = value

    def replace(self, metric: Metric, series: Mapping[Any, float]) -> None:
        """All its values, by their tuples of labels."""
        self._values[metric] = dict(series)

    def observe(self, metric: Metric, *labels: str, value: float) -> None:
        self.add(metric, *labels, amount=value)
        counts = self._counts.setdefault((metric, labels), [0] * (len(_BUCKETS) + 1))
        counts[bisect_left(_BUCKETS, value)] += 1

    def sample(self, metric: Metric, read: Callable[[], float]) -> None:
        """Have each scrape ask for the value."""
        self._sampled[metric] = read

    def forget(self, metric: Metric, *labels: str) -> None:
        self._values.get(metric, {}).pop(labels, None)

    def render(self) -> bytes:
        """As Prometheus text."""
        from prometheus_client import generate_latest

        return generate_latest(self)

    def collect(self) -> Iterator[Any]:
        from prometheus_client import core

        for metric, read in self._sampled.items():
            self.set(metric, value=read())
        for metric, series in self._values.items():
            name = metric.name.format(prefix=self._prefix)
            kind = getattr(core, f"{metric.kind.title()}MetricFamily")
            family = kind(name, metric.help, labels=metric.labels)
            for labels, value in series.items():
                if counts := self._counts.get((metric, labels)):
                    bounds = [*(str(float(bound)) for bound in _BUCKETS), "+Inf"]
                    buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
                    family.add_metric(labels, buckets, value)
                else:
                    family.add_metric(labels, value)
            yield family


def render_registered() -> bytes:
    """The process's metrics and the author's. This runs the author's collectors."""
    from prometheus_client import REGISTRY, generate_latest

    return generate_latest(REGISTRY)
