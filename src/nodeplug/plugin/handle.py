"""`Driver.plugin`: what a driver may know of the instance that runs it."""

import functools
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any, Protocol

from nodeplug._lib.host.files import ensure_writable
from nodeplug.model import Allocation
from nodeplug.plugin.observe.metrics import Metric, Metrics
from nodeplug.plugin.settings import Settings
from nodeplug.plugin.status_updates import StatusUpdates


class _Allocations(Protocol):
    serving: bool

    @property
    def unrecorded(self) -> Sized: ...

    def for_driver(self) -> list[Allocation]: ...


class Handle:
    """Implements `PluginHandle`, where its contract is."""

    def __init__(
        self,
        driver: str,
        settings: Settings,
        allocations: _Allocations,
        updates: StatusUpdates,
        metrics: Metrics,
    ) -> None:
        self.node_name = settings.node_name
        self.kubeconfig = settings.kubeconfig
        self.ready_without_devices = False
        self._dry_run = settings.dry_run or not allocations.serving
        self._cdi = settings.cdi_directory
        self._state = settings.driver_state(driver)
        self._allocations = allocations
        self._updates = updates
        self._metrics = metrics

    @property
    def dry_run(self) -> bool:
        return self._dry_run or bool(self._allocations.unrecorded)

    @functools.cached_property
    def state_directory(self) -> Path:
        directory, flag = self._state
        if not self._allocations.serving:
            return self._copy_of(directory, flag)
        ensure_writable(directory.parent, flag, mode=0o700)
        ensure_writable(directory, flag, mode=0o700)
        return directory

    @functools.cached_property
    def cdi_directory(self) -> Path:
        return (
            self._cdi if self._allocations.serving else self._copy_of(self._cdi, "--cdi-directory")
        )

    def allocations(self) -> list[Allocation]:
        return self._allocations.for_driver()

    def update_status(
        self, allocation: Allocation, statuses: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self._updates.add(allocation, statuses)

    def add_gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        self._metrics.sample(Metric(name, "gauge", description), read)

    def _copy_of(self, directory: Path, flag: str) -> Path:
        from nodeplug.plugin.lending import lend  # a node has no use for it

        return lend(directory, flag, self)
