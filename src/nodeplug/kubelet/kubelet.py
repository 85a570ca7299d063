"""The embedded kubelet as a test sees it: plugins, claims and pods, and waiting for them.

Each method asks the node for a change, and then waits for the journal to show its outcome. So a
test needs no sleep, and a timeout can say what stood in the way.
"""

import functools
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self, TypeVar

from nodeplug._lib.kube.objects import Object
from nodeplug.errors import ConfigError
from nodeplug.kubelet.claims import Claim, Request, as_requests, published_devices
from nodeplug.kubelet.controllers import Controllers, Source, read
from nodeplug.kubelet.errors import PodError
from nodeplug.kubelet.journal import Condition, Event
from nodeplug.kubelet.managers.device_plugins import ResourceState
from nodeplug.kubelet.managers.dra_plugins import DriverState
from nodeplug.kubelet.managers.pod_workers import UNPREPARE_FAILED
from nodeplug.kubelet.node import Node
from nodeplug.kubelet.pods import ClaimUse, Container, Pod

T = TypeVar("T")


class Kubelet(Node):
    """A kubelet's plugin machinery with a private API server. Use it with `async with`.

    Without `root` it works in a temporary directory. `dra=False` turns the kubelet's feature gate
    off. Devices in CDI specs must exist under `host_root`, unless that is None. Every wait gives
    up with WaitTimeout after `timeout` real seconds, or after its own. `gates` are the API
    server's DRA feature gates, such as `{"DRADeviceTaints": True}`. `cdi=False` turns CDI off in
    the container runtime.
    """

    @functools.cached_property
    def controllers(self) -> Controllers:
        return Controllers(self)

    @property
    def node(self) -> Self:
        return self

    @property
    def events(self) -> list[Event]:
        """The latest 10,000, oldest first."""
        return self.journal.events

    @property
    def pending_calls(self) -> list[Event]:
        """The calls that plugins have not answered yet, streams aside."""
        return list(self.journal.pending_calls.values())

    def health(self, driver: str) -> dict[tuple[str, str], str]:
        """Healthy, Unhealthy or Unknown, by pool and device, as a DRA driver reported it."""
        dra = self.run and self.run.dra
        return dra.plugins.health.read(driver) if dra else {}

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call `callback` with each event as it happens. Returns a function that ends that."""
        return self.journal.subscribe(callback)

    def mark(self) -> int:
        """This moment, for `wait_for_event(after=...)`."""
        return self.journal.count

    async def wait_until(
        self, check: Condition[T], what: str = "a condition", *, timeout: float | None = None
    ) -> T:
        """The first true result of `check`, which is called again after every event."""
        return await self._wait(check, what, timeout)

    async def wait_for_event(
        self,
        kind: str,
        plugin: str | None = None,
        *,
        call: str | None = None,
        where: Callable[[Event], object] | None = None,
        after: Event | int | None = None,
        timeout: float | None = None,
    ) -> Event:
        """The first that matches. Past events count, from `after` on."""
        seen = after.number if isinstance(after, Event) else after or 0

        def find() -> Event | None:
            nonlocal seen
            for event in self.journal.since(seen):
                seen = event.number
                named = plugin in (None, event.plugin) and call in (None, event.call)
                if event.kind == kind and named and (where is None or where(event)):
                    return event
            return None

        what = " ".join(filter(None, (f"the event {kind!r}", call, plugin and f"of {plugin}")))
        return await self._wait(find, what, timeout)

    async def wait_for_resource(
        self, name: str | None = None, *, healthy: int = 1, timeout: float | None = None
    ) -> ResourceState:
        """Until its plugin is connected and has listed at least `healthy` healthy devices."""

        def find() -> ResourceState | None:
            for each in self.resources.values():
                serving = each.connected and each.listed
                if name in (None, each.name) and serving and each.allocatable >= healthy:
                    return each
            return None

        what = f"{name or 'a device plugin'} to list {healthy} healthy devices"
        return await self._wait_for_supply(find, what, timeout)

    async def wait_for_driver(
        self, name: str | None = None, *, devices: int = 1, timeout: float | None = None
    ) -> DriverState:
        """Until a DRA driver is connected and has published at least `devices` devices."""

        async def find() -> DriverState | None:
            published = Counter(d.driver for d in published_devices(await self.slices()))
            for each in self.drivers.values():
                if name in (None, each.name) and each.connected and published[each.name] >= devices:
                    return each
            return None

        what = f"{name or 'a DRA driver'} to connect and publish {devices} devices"
        return await self._wait_for_supply(find, what, timeout)

    async def wait_for_slices(
        self,
        check: Callable[[list[Object]], object] = bool,
        driver: str | None = None,
        *,
        timeout: float | None = None,
    ) -> list[Object]:
        """Until `check` accepts the slices; by default, until there is one."""

        async def find() -> tuple[list[Object]] | None:
            slices = await self.slices(driver)
            return (slices,) if check(slices) else None

        found: tuple[list[Object]] = await self._wait(find, "the slices", timeout)
        return found[0]

    async def create_claim(
        self,
        /,
        *requests: str | Request,
        name: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Claim:
        """Allocate a claim, once its devices are free. Give Requests, or the arguments of one."""
        wanted = as_requests(requests, options)
        what = " and ".join(f"{r.count} free, matching devices of {r.driver}" for r in wanted)
        attempt = functools.partial(
            self.scheduler.create_allocated, wanted, name or _fresh_name("claim")
        )
        return await self.wait_to_schedule(attempt, what, timeout)

    async def apply(
        self, *manifests: Source, wait: bool = True, timeout: float | None = None
    ) -> list[Pod]:
        """Create what `kubectl apply` would, and return its pods, running unless `wait` is false.

        Each manifest is a path, YAML of several lines, or one object as a dictionary.
        """
        manifest = read(manifests, self.features)
        await self.controllers.create(manifest)
        pods = [await self.controllers.schedule(plan, timeout) for plan in manifest.pods]
        return [await self.wait_for_pod(pod, timeout=timeout) if wait else pod for pod in pods]

    async def delete_claim(self, claim: Claim) -> None:
        """Free its devices for other claims: at once, as if its finalizer had been removed."""
        await self.api.delete("ResourceClaim", claim.name, claim.namespace)

    async def reserve(self, claim: Claim, pod_name: str, pod_uid: str) -> None:
        """Add to `reservedFor`, before calling a driver directly. Pods do this by themselves."""
        await self.scheduler.reserve(claim, pod_name, pod_uid)

    async def create_pod(
        self,
        resources: Mapping[str, int] | None = None,
        *,
        claims: Sequence[ClaimUse] = (),
        containers: Sequence[Container] = (),
        name: str | None = None,
        numa: Collection[int] = (),
        schedule: bool = True,
        host_network: bool = False,
        timeout: float | None = None,
    ) -> Pod:
        """Bind a pod to the node. `resources` and `claims` are those of a container named main.

        Like a scheduler it first waits until the pod fits, unless `schedule` is false. `numa` are
        the nodes that a topology manager would have chosen.
        """
        if resources or claims or not containers:
            containers = [*containers, Container("main", resources or {}, claims=claims)]
        if any(container.sidecar for container in containers):
            self.require_sidecars()
        pod = Pod(name or _fresh_name("pod"), containers, numa, host_network=host_network)
        self._refuse_a_namesake(pod)
        try:
            for claim in pod.claims:
                await self.reserve(claim, pod.name, pod.uid)
            if schedule and pod.demand:
                what = " and ".join(f"{count} free {name}" for name, count in pod.demand.items())
                await self._wait_for_supply(lambda: self.fits(pod), what, timeout)
            self._refuse_a_namesake(pod)  # one may have come meanwhile
        except BaseException:
            await self.remove_pod(pod)  # which frees its reservations
            raise
        self.add_pod(pod)
        return pod

    async def run_pod(
        self,
        resources: Mapping[str, int] | None = None,
        *,
        claims: Sequence[ClaimUse] = (),
        containers: Sequence[Container] = (),
        name: str | None = None,
        numa: Collection[int] = (),
        schedule: bool = True,
        host_network: bool = False,
        timeout: float | None = None,
    ) -> Pod:
        """`create_pod`, then `wait_for_pod`."""
        pod = await self.create_pod(
            resources,
            claims=claims,
            containers=containers,
            name=name,
            numa=numa,
            schedule=schedule,
            host_network=host_network,
            timeout=timeout,
        )
        return await self.wait_for_pod(pod, timeout=timeout)

    async def wait_for_pod(self, pod: Pod, *, timeout: float | None = None) -> Pod:
        """Until it runs. Raises PodError if it is rejected, or an attempt to start it fails."""
        if pod.ending:
            how = "been deleted" if pod.deleted else "finished"
            raise ConfigError(f"pod {pod.name} has {how}", "run another")
        staying = [container.name for container in pod.spec if not container.init]
        await self._wait(
            lambda: pod.reason or all(pod.containers[name].running for name in staying),
            f"pod {pod.name} to start",
            timeout,
        )
        if pod.reason:
            raise PodError(pod)
        return pod

    async def retry_pod(self, pod: Pod, *, timeout: float | None = None) -> Pod:
        """Try to start it again now, not at the kubelet's next sync. A rejection is final."""
        self._sync_pod(pod)
        return await self.wait_for_pod(pod, timeout=timeout)

    async def restart_container(
        self, pod: Pod, name: str | None = None, *, timeout: float | None = None
    ) -> Pod:
        """As after a crash. By default it is the pod's last container."""
        name = name or pod.spec[-1].name
        if name not in pod.containers:
            raise ConfigError(
                f"pod {pod.name} has no container {name!r}", f"use {' or '.join(pod.containers)}"
            )
        pod.containers[name].running = False
        return await self.retry_pod(pod, timeout=timeout)

    async def delete_pod(
        self, pod: Pod, *, force: bool = False, grace: float = 0, timeout: float | None = None
    ) -> None:
        """Wait until it is gone. Raises PodError if unpreparing a claim fails.

        By force it goes at once, while its containers run on for `grace` seconds of the clock.
        """
        if not 0 <= grace < math.inf or (grace and not force):
            raise ConfigError(
                f"the grace period is {grace} s", "give it 0 or more seconds, with force=True"
            )
        pod.deleted = True
        if pod.uid not in self.bound:
            return
        if grace and pod.has_sandbox:
            self._run_on(pod, grace)
        self._sync_pod(pod)
        if force or not pod.active:
            await self.remove_pod(pod)
        else:
            await self._wait_for_end(pod, lambda: pod.uid not in self.bound, "go", timeout)

    async def finish_pod(self, pod: Pod, *, timeout: float | None = None) -> None:
        """Its containers exit, as a Job's do. It stays, Succeeded, until it is deleted."""
        if pod.deleted or not (pod.finished or pod.phase == "Running"):
            raise ConfigError(f"pod {pod.name} is not running", "finish one that run_pod returned")
        pod.finished = True
        pod.stop_containers()
        self._sync_pod(pod)
        await self._wait_for_end(pod, lambda: not pod.active, "finish", timeout)

    async def _wait_for_end(
        self, pod: Pod, ended: Callable[[], bool], verb: str, timeout: float | None
    ) -> None:
        what = f"pod {pod.name} to {verb}"
        await self._wait(lambda: ended() or pod.reason == UNPREPARE_FAILED, what, timeout)
        if not ended():
            raise PodError(pod)


def _fresh_name(kind: str) -> str:
    return f"{kind}-{os.urandom(3).hex()}"
