"""`Driver.plugin`: what a driver may know of the instance that runs it."""

import functools
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any, Protocol, Self, overload

from nodeplug.host.files import ensure_writable
from nodeplug.model.allocation import Allocation
from nodeplug.plugin.observe.metrics import Metric, Metrics
from nodeplug.plugin.settings import Settings
from nodeplug.plugin.status_updates import StatusUpdates

_KEY = "_nodeplug_handle"


class _Allocations(Protocol):
    serving: bool

    @property
    def unrecorded(self) -> Sized: ...

    def for_driver(self) -> list[Allocation]: ...


class PluginHandle:
    """The running instance of a driver. Safe from any thread, from `start` on.

    node_name, kubeconfig: as given to `serve`, or None.
    ready_without_devices: set it if a node may rightly have no device and no resource.
    """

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
        """Destroy nothing. True under `scan` and `try`, which may run beside the real instance.

        Also while a claim's record is yet to be rebuilt, since `allocations()` then has only the
        DRA names of its devices.
        """
        return self._dry_run or bool(self._allocations.unrecorded)

    @functools.cached_property
    def state_directory(self) -> Path:
        """The driver's own directory on the node. It outlasts restarts and reboots.

        It is made on first use. Under `scan` it is a temporary copy.
        """
        directory, flag = self._state
        if not self._allocations.serving:
            return self._copy_of(directory, flag)
        ensure_writable(directory.parent, flag, mode=0o700)
        ensure_writable(directory, flag, mode=0o700)
        return directory

    @functools.cached_property
    def cdi_directory(self) -> Path:
        """Where the container runtime looks for CDI specs. Under `scan` it is a temporary copy."""
        return (
            self._cdi if self._allocations.serving else self._copy_of(self._cdi, "--cdi-directory")
        )

    def allocations(self) -> list[Allocation]:
        """What pods hold now, under both APIs. It errs towards "still held".

        It reads the disk, and raises TemporaryError if it cannot. Under the device plugin API a
        device has only its `id` and `resource`, and the paths and CDI names of its whole container.
        """
        return self._allocations.for_driver()

    def update_status(
        self, allocation: Allocation, statuses: Mapping[str, Mapping[str, Any]]
    ) -> None:
        """Merge `data`, `conditions` or `networkData`, by device ID, into the claim's status.

        It returns at once; the write follows, and outlasts an outage of the API server. An empty
        `data` or `networkData` removes that part. DRA only. Raises DriverError for a bad status.
        """
        self._updates.add(allocation, statuses)

    def add_gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        """Show a number on /metrics. `read` runs on the serving loop, so it must not wait."""
        self._metrics.sample(Metric(name, "gauge", description), read)

    def _copy_of(self, directory: Path, flag: str) -> Path:
        from nodeplug.plugin.hooks.lending import lend  # a node has no use for it

        return lend(directory, flag, self)


class HandleAttribute:
    """It has no `__set__`, so a driver that uses the name for itself keeps it."""

    @overload
    def __get__(self, driver: None, kind: Any = None) -> Self: ...

    @overload
    def __get__(self, driver: object, kind: Any = None) -> PluginHandle: ...

    def __get__(self, driver: object, kind: Any = None) -> "Self | PluginHandle":
        if driver is None:
            return self
        if (handle := handle_of(driver)) is None:
            raise AttributeError(
                f"{type(driver).__name__}.plugin exists only once the driver is served: "
                "use it from `start` on, and not in `__init__`"
            )
        return handle


def give_handle(driver: object, handle: PluginHandle) -> None:
    vars(driver)[_KEY] = handle


def handle_of(driver: object) -> PluginHandle | None:
    return vars(driver).get(_KEY)
