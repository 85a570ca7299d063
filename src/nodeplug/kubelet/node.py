"""The machine around the kubelet: all that is still there when the kubelet has stopped.

Each start makes a new `KubeletRun`, which learns of the past only what a real kubelet would: its
checkpoints, the pods that are bound to the node, and the containers that still run.
"""

import asyncio
import contextlib
import math
import os
import shutil
import tempfile
import uuid
from collections import ChainMap
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Literal, Self, TypeVar

from nodeplug._lib.host import layout
from nodeplug._lib.host.clock import SkippingClock
from nodeplug._lib.host.files import ensure_writable, remove
from nodeplug._lib.kube import releases
from nodeplug._lib.kube.objects import Object, metadata, slice_spec
from nodeplug._lib.wire import sockets
from nodeplug._names import is_dns_subdomain
from nodeplug._text import printable
from nodeplug.errors import ConfigError
from nodeplug.kubelet import apiserver
from nodeplug.kubelet.apiserver import ApiError, ApiServer, Change
from nodeplug.kubelet.apiserver.base import reusable_identity
from nodeplug.kubelet.apiserver.schema import Features
from nodeplug.kubelet.errors import WaitTimeout
from nodeplug.kubelet.journal import Condition, Journal
from nodeplug.kubelet.managers.context import KubeletContext, Tasks
from nodeplug.kubelet.managers.device_plugins import ResourceState
from nodeplug.kubelet.managers.dra_plugins import DriverState
from nodeplug.kubelet.managers.process import KubeletRun
from nodeplug.kubelet.pods import Pod
from nodeplug.kubelet.runtime.cri import CriRuntime
from nodeplug.kubelet.runtime.nri import NriRuntime
from nodeplug.kubelet.scheduler.requests import Unallocatable
from nodeplug.kubelet.scheduler.scheduler import Scheduler

T = TypeVar("T")

_IDENTITY_FILE = "api-server-identity.json"
_FIRST_ADMISSION_SECONDS = 1  # after a start: all the time that a plugin has to come back
_SETTLING_TURNS = 20  # of the event loop: enough for a timer to wake a task, and that one another


class Node:
    """The base of `Kubelet`, which explains its arguments. `run` is the kubelet, while it runs."""

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        *,
        kubernetes: str = releases.DEFAULT,
        dra: bool | None = None,
        api_server: Literal["embedded", "real"] | None = "embedded",
        wiping_delay: float = 30,
        node_name: str = "node-1",
        host_root: str | os.PathLike[str] | None = "/",
        clock: SkippingClock | None = None,
        timeout: float = 10,
        gates: Mapping[str, bool] | None = None,
        cdi: bool = True,
    ) -> None:
        self.timeout = timeout
        self.version = releases.Release.parse(kubernetes)
        self.dra = _dra_gate(dra, self.version, api_server)
        if api_server not in ("embedded", "real", None):
            raise ConfigError(f"there is no API server {api_server!r}", "use embedded or real")
        if gates and api_server is None:
            raise ConfigError("the gates are an API server's", "do not pass api_server=None")
        self._gates = dict(gates or {})
        self.features = Features.of(self.version.minor, True, self._gates)
        if not is_dns_subdomain(node_name):
            raise ConfigError(f"{node_name!r} is not a node name", "use a lower-case DNS name")
        if not 0 <= wiping_delay < math.inf:
            raise ConfigError(f"the wiping delay is {wiping_delay}", "give it 0 or more seconds")
        self._private = root is None
        self.root = Path(root).absolute() if root is not None else _private_root()
        self.plugin_directory = self.root / layout.DEVICE_PLUGINS
        self.registry_directory = self.root / layout.REGISTRY
        self.cdi_directory = self.root / "cdi"
        self.kubeconfig = self.root / "kubeconfig"
        self.node_name = node_name
        self.host_root = None if host_root is None else Path(host_root)
        self.clock = clock or SkippingClock()
        self.boot_id = str(uuid.uuid4())
        self.journal = Journal(self.clock)
        self.journal.hindrances.append(lambda: "" if self.run else "the kubelet is stopped")
        self.nri = NriRuntime(self.root, self.clock, self.journal)
        self.bound: dict[str, Pod] = {}  # by UID
        self._terminating: dict[str, Pod] = {}  # force-deleted, and still running
        self._grace_periods = Tasks(self.journal.fail)
        self.runtime = CriRuntime(self.root, ChainMap(self.bound, self._terminating))
        self.runtime.cdi = cdi
        self.run: KubeletRun | None = None
        self.cleanup = contextlib.AsyncExitStack()
        self._plugins_are_back: asyncio.Event | None = None  # if given, a start's pods wait for it
        self._wiping_delay = wiping_delay
        self._api_kind = api_server
        self._api: ApiServer | None = None
        self._scheduler: Scheduler | None = None
        self._advertised: set[str] = set()
        self._switching = asyncio.Lock()

    @property
    def api(self) -> ApiServer:
        if self._api is None:
            raise ConfigError(
                "this kubelet has no API server",
                "enter it with `async with`, and do not pass api_server=None",
            )
        return self._api

    @property
    def scheduler(self) -> Scheduler:
        if self._scheduler is None:
            raise ConfigError(
                "the API server has no ResourceClaims",
                "choose Kubernetes 1.32 or newer, with an API server",
            )
        return self._scheduler

    @property
    def running(self) -> bool:
        return self.run is not None

    @property
    def resources(self) -> dict[str, ResourceState]:
        """The extended resources of device plugins, by name."""
        return dict(self.run.devices.plugins.resources) if self.run else {}

    @property
    def drivers(self) -> dict[str, DriverState]:
        """The registered DRA drivers, by name."""
        dra = self.run and self.run.dra
        return dict(dra.plugins.drivers) if dra else {}

    @property
    def pods(self) -> list[Pod]:
        return list(self.bound.values())

    async def __aenter__(self) -> Self:
        try:
            self._refuse_a_live_kubelet()
            if self._private:
                self.root.mkdir(mode=0o700)
                self.cleanup.callback(shutil.rmtree, self.root, ignore_errors=True)
            self._make_directories()
            await self._start_runtime()
            await self._start_api_server()
            self.cleanup.push_async_callback(self._shut_down)
            await self.nri.start()
            await self.start()
        except BaseException:
            await self.cleanup.aclose()
            raise
        return self

    async def __aexit__(self, kind: object, *exception: object) -> None:
        await self.cleanup.aclose()
        if kind is None:
            self.journal.raise_failure()

    async def start(self) -> None:
        """Start the kubelet after `stop`. It deletes device plugins' sockets and wipes slices."""
        async with self._switching:
            if self.run:
                return
            self._refuse_a_live_kubelet()
            self._make_directories()
            run = self.run = KubeletRun(self._context())
            try:
                await run.start()
            except BaseException:
                self.run = None
                await run.stop()
                raise
            self.journal.emit("started", message=f"Kubernetes {self.version}")

    async def stop(self) -> None:
        """Stop the kubelet alone. The API server and the containers run on."""
        async with self._switching:
            if run := self.run:
                self.run = None
                await run.stop()
                self.journal.emit("stopped")

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    async def reboot(self) -> None:
        """Restart, losing all containers and CDI specs and taking a new boot ID."""
        await self.stop()
        self.boot_id = str(uuid.uuid4())
        self.nri.lose_sandboxes()
        for spec in self.cdi_directory.glob("*"):
            remove(spec)
        while self._terminating:
            self._terminating.popitem()[1].stop_containers()
        for pod in self.bound.values():
            pod.stop_containers()
            if pod.active:
                pod.phase, pod.reason, pod.message = "Pending", "", ""
        await self.start()

    async def drop_connections(self) -> None:
        """Close every connection to a plugin, and touch no file."""
        if self.run:
            await self.run.drop_connections()
            await _settle()

    async def slices(self, driver: str | None = None) -> list[Object]:
        """The node's ResourceSlices, in their v1 form."""
        return await self._scheduler.slices(driver) if self._scheduler else []

    async def advance(self, seconds: float) -> None:
        """Move the clock. Each timer that is then due fires once; wait for what follows from it."""
        if not 0 <= seconds < math.inf:
            raise ConfigError(f"the clock cannot move by {seconds} s", "give it 0 or more seconds")
        if self.run:
            await self.run.catch_up()
        await _settle()
        self.clock.advance(seconds)
        await _settle()
        self.journal.wake()

    def _refuse_a_namesake(self, pod: Pod) -> None:
        if any((p.namespace, p.name) == (pod.namespace, pod.name) for p in self.bound.values()):
            raise ConfigError(f"pod {pod.name} exists already", "delete it, or use another name")

    def require_sidecars(self) -> None:
        if not self.version.has(releases.RUNS_SIDECARS):
            raise ConfigError(f"Kubernetes {self.version} has no sidecars", "choose 1.29 or newer")

    def fits(self, pod: Pod) -> bool:
        others = (other.demand for other in self.bound.values() if other.active)
        total = sum(others, pod.demand)
        resources = self.resources
        return all(
            name in resources and resources[name].allocatable >= total[name] for name in pod.demand
        )

    async def _wait_for_supply(self, check: Condition[T], what: str, timeout: float | None) -> T:
        """A timeout also says what is on offer, since the cause is often a misspelt name."""
        try:
            return await self._wait(check, what, timeout)
        except WaitTimeout as error:
            offers = [f"{r.name} ({r.allocatable} healthy)" for r in self.resources.values()]
            offers += [f"DRA driver {name}" for name in self.drivers]
            known = printable(", ".join(offers)) or "no plugin"
            raise WaitTimeout(f"{error.cause}; the kubelet knows {known}") from None

    async def wait_to_schedule(
        self, attempt: Callable[[], Awaitable[T]], what: str, timeout: float | None
    ) -> T:
        """Until `attempt` raises no Unallocatable. A timeout says why the last one did."""
        last: Unallocatable | None = None

        async def once() -> T | None:
            nonlocal last
            try:
                return await attempt()
            except Unallocatable as error:
                last = error
                return None

        try:
            return await self._wait_for_supply(once, what, timeout)
        except WaitTimeout as error:
            if last is None:
                raise
            raise WaitTimeout(f"{error.cause}; {printable(last.cause)}", last.fix) from last

    def add_pod(self, pod: Pod) -> None:
        self.bound[pod.uid] = pod
        self.journal.emit("pod", message=f"{pod.name} Pending")
        if self.run:
            self.run.workers.add(pod)

    def _sync_pod(self, pod: Pod) -> None:
        if pod.phase != "Failed":
            pod.reason = pod.message = ""
        if self.run:
            self.run.workers.wake(pod)

    def _run_on(self, pod: Pod, seconds: float) -> None:
        """The runtime keeps a force-deleted pod's containers, whatever becomes of the kubelet."""

        async def stop_later() -> None:
            await self.clock.sleep(seconds)
            pod.stop_containers()
            await self.nri.stop_sandbox(pod)
            if self._terminating.pop(pod.uid, None):
                self.journal.emit("pod", message=f"{pod.name} stopped")
                self._sync_pod(pod)

        self._terminating[pod.uid] = pod
        self._grace_periods.spawn(stop_later())

    async def remove_pod(self, pod: Pod) -> None:
        await self._release_claims(pod)
        self._forget(pod)

    async def _release_pod(self, pod: Pod) -> None:
        """The kubelet is done with it. One that has only finished stays until it is deleted."""
        await self._release_claims(pod)
        if pod.active:
            pod.phase = "Succeeded"
        if pod.deleted:
            self._forget(pod)
        else:
            self.journal.emit("pod", message=f"{pod.name} {pod.phase}")

    async def _release_claims(self, pod: Pod) -> None:
        if self._scheduler:
            for claim in pod.claims:
                with contextlib.suppress(ApiError):  # a stale reservation hinders no other pod
                    await self._scheduler.release(claim, pod.uid)

    def _forget(self, pod: Pod) -> None:
        if self.bound.pop(pod.uid, None):
            self.journal.emit("pod", message=f"{pod.name} deleted")

    async def _wait(
        self, check: Condition[T], what: str, timeout: float | None, poll: float | None = None
    ) -> T:
        seconds = self.timeout if timeout is None else timeout
        return await self.journal.wait(check, what, seconds, poll)

    async def _before_first_admission(self) -> None:
        back = self._plugins_are_back
        await (back.wait() if back else self.clock.sleep(_FIRST_ADMISSION_SECONDS))

    async def _shut_down(self) -> None:
        await self.stop()
        await self._grace_periods.close()
        await self.nri.stop()
        self.nri.lose_sandboxes()
        for socket in self._own_sockets():
            if sockets.probe(socket) is sockets.State.DEAD:
                remove(socket)

    def _own_sockets(self) -> list[Path]:
        kubelet_socket = self.plugin_directory / layout.KUBELET_SOCKET
        return [kubelet_socket, self.root / layout.POD_RESOURCES_SOCKET]

    def _refuse_a_live_kubelet(self) -> None:
        for socket in self._own_sockets():
            sockets.check_path(socket)
            if sockets.probe(socket) in (sockets.State.LISTENING, sockets.State.UNKNOWN):
                raise ConfigError(
                    f"a kubelet is listening on {socket}",
                    "give the embedded kubelet a directory of its own",
                )

    def _make_directories(self) -> None:
        directories = [self.registry_directory, self.cdi_directory, self.root / layout.PLUGINS]
        directories.append(self.nri.socket.parent)
        for directory in directories + [socket.parent for socket in self._own_sockets()]:
            ensure_writable(directory, "--kubelet-root")

    async def _start_runtime(self) -> None:
        """Behind a link, so that whoever walks the root for plugins' sockets does not find it.

        The link stays, and keeps a plugin that outlives this kubelet off the host's own runtime.
        """
        directory, link = _private_root(), self.runtime.socket.parent
        directory.mkdir(mode=0o700)
        self.cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
        remove(link)
        link.symlink_to(directory)
        self.cleanup.push_async_callback(self.runtime.stop)
        await self.runtime.start()

    async def _start_api_server(self) -> None:
        if self._api_kind is None:
            return
        _refuse_a_foreign_kubeconfig(self.kubeconfig)
        real = self._api_kind == "real"
        make = apiserver.RealApiServer if real else apiserver.EmbeddedApiServer
        directory = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="np-api")))
        # With the last run's port and credentials, a driver that has outlived that run works on.
        saved = self.root / _IDENTITY_FILE
        known = reusable_identity(saved)
        api = self._api = make(
            directory, minor=self.version.minor, gates=self._gates, identity=known
        )
        self.cleanup.push_async_callback(api.stop)
        await api.start()
        if not known:
            api.identity.save(saved)
        status = {"nodeInfo": {"containerRuntimeVersion": self.runtime.version}}
        await api.create("Node", {"metadata": {"name": self.node_name}, "status": status})
        api.write_kubeconfig(self.kubeconfig)
        self.cleanup.callback(remove, self.kubeconfig)
        self.cleanup.callback(api.subscribe(self._object_changed))
        if api.dra_versions:
            self._scheduler = Scheduler(api, self.node_name, self.version.minor)

    def _object_changed(self, change: Change) -> None:
        if change.kind == "ResourceSlice":
            message = f"{metadata(change.object)['name']} {change.type.lower()}"
            self.journal.emit("slices", slice_spec(change.object)["driver"], message=message)
        else:
            self.journal.wake()

    def _context(self) -> KubeletContext:
        return KubeletContext(
            root=self.root,
            cdi_directory=self.cdi_directory,
            host_root=self.host_root,
            node_name=self.node_name,
            version=self.version,
            dra=self.dra,
            wiping_delay=self._wiping_delay,
            api=self._api,
            clock=self.clock,
            journal=self.journal,
            nri=self.nri,
            runtime=self.runtime,
            tasks=Tasks(self.journal.fail),
            pods=self.bound,
            advertised=self._advertised,
            terminating=self._terminating,
            release_pod=self._release_pod,
            before_first_admission=self._before_first_admission,
        )


def _dra_gate(wanted: bool | None, version: releases.Release, api_server: str | None) -> bool:
    modelled = version.has(releases.HAS_DRA)
    if wanted and not modelled:
        raise ConfigError(
            f"Kubernetes {version} has no DRA or only its alpha, which is not modelled",
            "choose 1.32 or newer",
        )
    if wanted is False and not version.has(releases.HAS_DRA_GATE):
        raise ConfigError(
            f"Kubernetes {version} has no DynamicResourceAllocation gate: DRA is always on",
            f"leave DRA on, or choose 1.{releases.HAS_DRA_GATE[-1]} or older",
        )
    if wanted and api_server is None:
        raise ConfigError("DRA needs an API server", "do not pass api_server=None")
    return modelled and api_server is not None if wanted is None else wanted


def _refuse_a_foreign_kubeconfig(path: Path) -> None:
    """One of ours may be left from a run that was killed. Any other holds someone's credentials."""
    with contextlib.suppress(OSError):
        if path.is_file() and b'"current-context": "nodeplug"' in path.read_bytes():
            return
    if os.path.lexists(path):
        raise ConfigError(
            f"{path} would be overwritten", "give the embedded kubelet a directory of its own"
        )


def _private_root() -> Path:
    """Socket paths are short, and the usual temporary directory of macOS is not."""
    usual = tempfile.gettempdir()
    parent = usual if len(usual) <= 16 else "/tmp"
    return Path(parent).resolve() / f"np{os.urandom(4).hex()}"


async def _settle() -> None:
    for _ in range(_SETTLING_TURNS):
        await asyncio.sleep(0)
