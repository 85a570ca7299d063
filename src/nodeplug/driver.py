"""The class that authors subclass, and what it may know of the instance that runs it."""

import math
import os
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias, overload

from nodeplug._names import is_dns_subdomain
from nodeplug.errors import DriverError
from nodeplug.model import Allocation, CounterSet, Device, Edits, Resource

Discovered: TypeAlias = Device | CounterSet | Resource

_HANDLE = "_nodeplug_handle"
_HOOKS = ("discover", "start", "stop", "prepare", "unprepare", "reset", "prefer")


def _check_seconds(setting: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise DriverError(f"{setting} is {value!r}", "give it a positive number of seconds")


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """Seconds after which a hook is slow. Time in the queue is not a hook's own.

    A slow hook is not broken: it runs on, and if it succeeds the kubelet's next try gets its
    result. But while slow hooks have every slot, no device is offered.

    allocate: `prepare` or `prefer` under the device plugin API. The kubelet admits no other pod
        meanwhile and never tries again, so a slow `prepare` fails its pod.
    pre_start: `reset` under the device plugin API. It is also how long the kubelet's call waits
        (the kubelet gives up after 30 s), and how long an Allocate waits for its turn.
    dra: each hook under DRA, and how long the kubelet's call waits (it gives up after 45 s).
    discover: one `discover`. A slow one counts as failed.
    stop: the `stop` hook, and before it the calls and then the hooks that are running.
    stuck: `start`, and any slow hook. An async hook is then cancelled, and a plain one ends
        serving with `ServeError`. Its devices are withheld for five times as long, and for twice
        that after each further hang.
    """

    allocate: float = 10
    pre_start: float = 25
    dra: float = 40
    discover: float = 60
    stop: float = 5
    stuck: float = 120

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            _check_seconds(f"Timeouts.{name}", value)


class PluginHandle(Protocol):
    """The running instance of a driver. Safe from any thread, from `start` on.

    node_name, kubeconfig: as given to `serve`, or None.
    ready_without_devices: set it if a node may rightly have no device and no resource.
    """

    node_name: str | None
    kubeconfig: Path | None
    ready_without_devices: bool

    @property
    def dry_run(self) -> bool:
        """Destroy nothing. True under `scan` and `try`, which may run beside the real instance.

        Also while a claim's record is yet to be rebuilt, since `allocations()` then has only the
        DRA names of its devices.
        """

    @property
    def state_directory(self) -> Path:
        """The driver's own directory on the node. It outlasts restarts and reboots.

        It is made on first use. Under `scan` it is a temporary copy.
        """

    @property
    def cdi_directory(self) -> Path:
        """Where the container runtime looks for CDI specs. Under `scan` it is a temporary copy."""

    def allocations(self) -> list[Allocation]:
        """What pods hold now, under both APIs. It errs towards "still held".

        It reads the disk, and raises TemporaryError if it cannot. Under the device plugin API a
        device has only its `id` and `resource`, and the paths and CDI names of its whole container.
        """

    def update_status(
        self, allocation: Allocation, statuses: Mapping[str, Mapping[str, Any]]
    ) -> None:
        """Merge `data`, `conditions` or `networkData`, by device ID, into the claim's status.

        It returns at once; the write follows, and outlasts an outage of the API server. An empty
        `data` or `networkData` removes that part. DRA only. Raises DriverError for a bad status.
        """

    def add_gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        """Show a number on /metrics. `read` runs on the serving loop, so it must not wait."""


class HandleAttribute:
    """It has no `__set__`, so a driver that uses the name for itself keeps it."""

    @overload
    def __get__(self, driver: None, kind: Any = None) -> Self: ...

    @overload
    def __get__(self, driver: object, kind: Any = None) -> PluginHandle: ...

    def __get__(self, driver: object, kind: Any = None) -> "Self | PluginHandle":
        if driver is None:
            return self
        handle: PluginHandle | None = vars(driver).get(_HANDLE)
        if handle is None:
            raise AttributeError(
                f"{type(driver).__name__}.plugin exists only once the driver is served: "
                "use it from `start` on, and not in `__init__`"
            )
        return handle


def give_handle(driver: object, handle: PluginHandle) -> None:
    vars(driver)[_HANDLE] = handle


class Driver:
    """A kind of hardware, offered to pods through the device plugin API or DRA.

    Set `name` and write `discover`; the rest is optional. Each hook may be plain or `async`. Plain
    hooks run on daemon threads and async ones share an event loop of their own, so neither can
    stall serving. `discover` may run beside any other hook; the others overlap only as far as
    `parallel_hooks` allows.
    """

    name: str = ""
    """The DRA driver's name, and the domain of its resources, such as "gpu.example.com"."""

    interval: float | None = 30
    """Seconds between two `discover` calls when nothing else causes one. None means never."""

    timeouts: Timeouts = Timeouts()

    parallel_hooks: int = 1
    """How many of `prepare`, `unprepare`, `reset` and `prefer` may run at once. Those that do have
    no device, counter set or `Device.part_of` in common."""

    Config: Any = None
    """A dataclass or msgspec Struct that validates a claim's opaque configuration; `dict` takes
    any, and a union of tagged Structs several kinds. Without it, a configured claim fails."""

    unprepare_optional: bool = False
    """Allow the device plugin API, which never calls `unprepare`, for a driver that defines it."""

    metrics_prefix: str = "nodeplug"
    """Names the metrics `<prefix>_devices`, `_allocations_total` and `_restarts_total`."""

    host_root: Path = Path("/")
    """Where this process sees the host's `/dev` and `/sys`. It is set before `start`."""

    plugin = HandleAttribute()
    """The running instance, from `start` on: its node, its directories and `allocations()`."""

    _on_rescan: Callable[[], None] | None = None
    _attaches_to_sandboxes = False

    if TYPE_CHECKING:  # read-only, so that a subclass may use an attribute or a property

        @property
        def watch(self) -> Sequence[str | os.PathLike[str]]: ...

    else:
        watch = ()
        """Paths or globs whose change causes a `discover`. They need not exist yet, and the
        attribute is read again after each `discover`."""

    def discover(
        self,
    ) -> Iterable[Discovered] | AsyncIterable[Discovered] | Awaitable[Iterable[Discovered]]:
        """Yield every device that exists now, with its health worked out afresh.

        It runs after `start`, then when a `watch` path changes, on `rescan()` and every
        `interval`, one call at a time and possibly beside another hook. Nothing is offered before
        the first call succeeds. If one raises or times out, the last good result stays on offer,
        and turns unhealthy after three failures in a row. Nothing of it survives a crash.
        """
        raise NotImplementedError

    def start(self) -> Awaitable[None] | None:
        """Open what the other hooks need.

        It runs once per process, alone and before every other hook. If it raises, serving ends
        with `ServeError`. During a rolling update the old process is still running.
        """
        return None

    def stop(self) -> Awaitable[None] | None:
        """Close what `start` opened. Leave prepared devices alone: their pods run on.

        It runs once when serving ends, after the last call of the kubelet, if `start` succeeded.
        A `discover` may still be finishing. It runs neither after a crash nor beside a slow hook.
        """
        return None

    def prepare(self, allocation: Allocation) -> Awaitable[Edits | None] | Edits | None:
        """Make devices ready, and return what the container needs beyond their own fields.

        Device plugin API: it runs per container, while the pod is admitted, and may repeat for
        devices that are in use. An error fails the pod for good. It runs once more after `reset`,
        to load again what that erased; the container keeps the first call's edits.

        DRA: it runs once per request of a claim, however many pods share the claim. It runs again,
        with the same `allocation.id`, after an error, a crash in mid-call or a reboot, possibly
        in another process, but never because it was slow. An error leaves the pod waiting.

        So it must be safe to repeat. No other hook works on its devices meanwhile. Raise
        `PrepareError` to refuse, or `TemporaryError` to be called again while there is time.
        """
        return None

    def unprepare(self, allocation: Allocation) -> Awaitable[None] | None:
        """Undo `prepare`. DRA only: the device plugin API never says that a pod has ended.

        It runs once per request when the claim's last pod has stopped, also after a failed
        `prepare` and for devices that are gone. It repeats after an error or a crash in mid-call.
        `allocation` comes from disk, so another process may have prepared it. No other hook works
        on its devices meanwhile.
        """
        return None

    def reset(self, device: Device) -> Awaitable[None] | None:
        """Wipe what the last tenant left on a device.

        Device plugin API: it runs before the container first starts, once per allocation, and
        not when the container restarts. DRA: it runs before `prepare`, if no other claim holds
        the device. An error keeps the container from starting; after one, or after a crash in
        mid-call, it runs again. One that succeeds counts, however late. No other hook works on
        the device meanwhile.
        """
        return None

    def prefer(
        self, available: Sequence[Device], required: Sequence[Device], count: int
    ) -> Awaitable[Iterable[Device]] | Iterable[Device]:
        """Choose `count` of the `available` devices, among them all that are `required`.

        Device plugin API only: it runs before `prepare` when the kubelet has a choice. It is
        advice, and must change nothing. An error, a timeout or a crash means no preference, and
        it is skipped while `parallel_hooks` others run.
        """
        return ()

    def rescan(self) -> None:
        """Have `discover` run soon. Safe from any thread; calls in a burst fold into one."""
        if notify := self._on_rescan:
            notify()


def defines(driver: Driver, hook: str) -> bool:
    """Whether the author wrote this hook."""
    method = getattr(getattr(driver, hook), "__func__", None)
    return method is not getattr(Driver, hook, NotImplemented)


def is_network_driver(driver: Driver) -> bool:
    """Without importing NetworkDriver, which a plain driver never loads."""
    return driver._attaches_to_sandboxes


def check_driver(driver: object) -> None:
    """Raise DriverError unless this is a driver with usable settings."""
    if not isinstance(driver, Driver):
        raise DriverError(
            f"{driver!r} is not a driver", "pass an instance of a subclass of nodeplug.Driver"
        )
    kind = type(driver).__name__
    if not isinstance(driver.name, str) or not is_dns_subdomain(driver.name):
        raise DriverError(
            f"{kind}.name is {driver.name!r}",
            "set it to a lower-case DNS name, such as 'gpu.example.com'",
        )
    for hook in _HOOKS:
        if not callable(value := getattr(driver, hook)):
            raise DriverError(
                f"{kind}.{hook} is of type {type(value).__name__}, but {hook} is a hook's name",
                "make it a method, or give the attribute another name",
            )
    if not defines(driver, "discover"):
        raise DriverError(f"{kind} has no discover hook", "write one that yields nodeplug.Device")
    if not isinstance(driver.timeouts, Timeouts):
        raise DriverError(f"{kind}.timeouts is {driver.timeouts!r}", "use nodeplug.Timeouts(...)")
    if type(driver.parallel_hooks) is not int or driver.parallel_hooks < 1:
        raise DriverError(
            f"{kind}.parallel_hooks is {driver.parallel_hooks!r}", "give it a whole number from 1"
        )
    if driver.interval is not None:
        _check_seconds(f"{kind}.interval", driver.interval)
