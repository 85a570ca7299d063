"""Counts kept in plain dicts, so that a plugin without a listener pays for no library."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, eq=False)
class Metric:
    """`{prefix}` in a name stands for the driver's `metrics_prefix`."""

    name: str
    kind: Literal["counter", "gauge"]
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
REPAIRS = Metric("nodeplug_socket_repairs_total", "counter", "Lost or dead sockets replaced.")


class Metrics:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._values: dict[Metric, dict[tuple[str, ...], float]] = {}

    def add(self, metric: Metric, *labels: str, amount: float = 1) -> None:
        series = self._values.setdefault(metric, {})
        series[labels] = series.get(labels, 0) + amount

    def set(self, metric: Metric, *labels: str, value: float) -> None:
        self._values.setdefault(metric, {})[labels] = value

    def forget(self, metric: Metric, *labels: str) -> None:
        self._values.get(metric, {}).pop(labels, None)

    def render(self) -> bytes:
        """As Prometheus text."""
        from prometheus_client import generate_latest

        return generate_latest(self)

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        for metric, series in self._values.items():
            kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
            name = metric.name.format(prefix=self._prefix)
            family = kind(name, metric.help, labels=metric.labels)
            for labels, value in series.items():
                family.add_metric(labels, value)
            yield family


def render_registered() -> bytes:
    """The process's metrics and the author's. This runs the author's collectors."""
    from prometheus_client import REGISTRY, generate_latest

    return generate_latest(REGISTRY)
