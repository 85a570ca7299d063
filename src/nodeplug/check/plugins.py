"""One registered resource or driver, called as the kubelet calls it but without its guard rails.

The checks dial the program's socket themselves. So they can send what the kubelet sends only
rarely, such as a repeated or a concurrent call, and see each answer as it was given.
"""

import contextlib
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from nodeplug._lib.cdi import spec
from nodeplug._lib.cdi.registry import Registry
from nodeplug._lib.cdi.spec import CdiError, crashes_runtime
from nodeplug._lib.kube import releases
from nodeplug._lib.kube.objects import Object, current_pools, membership
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.messages import deviceplugin_pb2 as dp
from nodeplug._lib.wire.messages import dra_pb2 as dra
from nodeplug._text import count
from nodeplug.check import edits
from nodeplug.check.claim_file import like_the_manifests
from nodeplug.check.context import CheckContext
from nodeplug.check.edits import ContainerEdits
from nodeplug.check.errors import Fail, Skip, Verdict, Warn, some
from nodeplug.kubelet import Claim, Request, WaitTimeout
from nodeplug.kubelet.claims import published_devices
from nodeplug.kubelet.scheduler.manifest import Manifest, interpret

_SAMPLED_DEVICES = 16
REQUESTS = ("container-one", "container-two")

_Prepared = dra.NodePrepareResourceResponse
_Unprepared = dra.NodeUnprepareResourceResponse
_Answer = TypeVar("_Answer", _Prepared, _Unprepared)


class CheckedPlugin(ABC):
    def __init__(self, context: CheckContext, name: str) -> None:
        self.context = context
        self.name = name

    @property
    def endpoint(self) -> Path:
        return self.context.endpoint(self.name)

    def devices(self, needed: int = 1) -> list[str]:
        """The usable ones that were chosen. The check is skipped if there are too few."""
        usable = list(filter(self.context.is_chosen, self.context.record.usable(self.name)))
        if len(usable) < needed:
            raise Skip(f"it takes {count(needed, 'healthy device')}")
        return usable

    def sample(self, most: int = _SAMPLED_DEVICES) -> list[str]:
        """Devices from all over the list."""
        devices = self.devices()
        if len(devices) <= most:
            return devices
        return [devices[i * (len(devices) - 1) // (most - 1)] for i in range(most)]

    @abstractmethod
    async def pair(self) -> tuple[str, str]:
        """Two devices that one pod can have."""

    @abstractmethod
    async def trial(self, *containers: Sequence[str]) -> list[ContainerEdits]:
        """What a pod's containers get for these devices. The pod is gone afterwards."""

    async def usual(self, device: str) -> ContainerEdits:
        """What a container gets each time that it has this device alone."""
        return (await self.trial([device]))[0] & (await self.trial([device]))[0]

    def require_own(self, given: ContainerEdits, device: str) -> None:
        if others := edits.mistaken_for(given, device, self.context.record.usable(self.name)):
            raise Fail(f"the container for {device} gets {some(given)}, which names {some(others)}")

    def specs(self) -> Registry:
        return Registry.load(self.context.files.cdi_directories)

    def resolve(self, names: Iterable[str], *, on_host: bool = False) -> spec.ContainerEdits:
        """What the runtime makes of CDI names. `on_host`, it also looks for their device nodes."""
        specs, names = self.specs(), list(names)
        try:
            resolved = specs.resolve(names, host_root=Path("/") if on_host else None)
        except CdiError as error:
            rejected = "".join(f"; {path.name}: {why}" for path, why in specs.errors.items())
            raise Fail(error.cause + rejected) from None
        kinds = {name.partition("=")[0] for name in names}
        if short := some(kind for kind in kinds if crashes_runtime(kind)):
            raise Fail(
                f"the kind {short} has a vendor or class of one letter, on which the runtimes' "
                "CDI library panics: make it longer"
            )
        return resolved


class CheckedResource(CheckedPlugin):
    @property
    def options(self) -> Any:
        return self.context.kubelet.resources[self.name].options

    async def pair(self) -> tuple[str, str]:
        devices = self.devices(2)
        return devices[0], devices[-1]  # neighbours are often shares of one device

    async def trial(self, *containers: Sequence[str]) -> list[ContainerEdits]:
        responses = await self.allocate(*containers)
        if len(responses) < len(containers):
            raise Skip(f"Allocate gave {count(len(responses), 'response')}")
        return [self.edits_of(response) for response in responses[: len(containers)]]

    def edits_of(self, response: dp.ContainerAllocateResponse) -> ContainerEdits:
        return edits.combined(self.resolve(edits.cdi_names(response)), response)

    async def call(
        self, method: methods.Unary[methods.Request, methods.Response], request: methods.Request
    ) -> methods.Response:
        authority = self.context.kubelet.version.device_authority(self.endpoint)
        return await self.context.call(
            self.endpoint, authority, method, request, self.context.limits.call
        )

    async def allocate(self, *containers: Sequence[str]) -> Sequence[dp.ContainerAllocateResponse]:
        requests = [dp.ContainerAllocateRequest(devices_ids=ids) for ids in containers]
        response = await self.call(
            methods.ALLOCATE, dp.AllocateRequest(container_requests=requests)
        )
        return response.container_responses

    async def allocate_each(self) -> list[dp.ContainerAllocateResponse]:
        """The answers for one device at a time."""
        return [answer for device in self.sample() for answer in await self.allocate([device])]

    async def prefer(self, available: list[str], required: list[str], size: int) -> list[list[str]]:
        wish = dp.ContainerPreferredAllocationRequest(
            available_deviceIDs=available, must_include_deviceIDs=required, allocation_size=size
        )
        request = dp.PreferredAllocationRequest(container_requests=[wish])
        response = await self.call(methods.GET_PREFERRED_ALLOCATION, request)
        return [list(answer.deviceIDs) for answer in response.container_responses]

    async def pre_start(self, device: str) -> None:
        await self.call(
            methods.PRE_START_CONTAINER, dp.PreStartContainerRequest(devices_ids=[device])
        )


class CheckedDriver(CheckedPlugin):
    @cached_property
    def manifest(self) -> Manifest:
        """That of `--claim`."""
        return interpret(self.context.options.manifest, self.context.kubelet.features).for_trying()

    @property
    def services(self) -> list[str]:
        return list(self.context.record.infos[self.name].response.supported_versions)

    @property
    def service(self) -> str:
        """The one that the kubelet chooses."""
        known = callable_services(self.context)
        if chosen := next((service for service in self.services if service in known), None):
            return chosen
        raise Fail(f"it advertises no service that Kubernetes {self.context.kubelet.version} calls")

    async def call(
        self, method: methods.Unary[methods.Request, methods.Response], request: methods.Request
    ) -> methods.Response:
        authority = self.context.kubelet.version.dra_authority(self.endpoint)
        seconds = self.context.limits.prepare
        return await self.context.call(self.endpoint, authority, method, request, seconds)

    def request(self, name: str = "main") -> Request:
        """Every claim of the checks starts from this."""
        context = self.context
        plain = Request(
            self.name,
            name=name,
            config=context.options.claim,
            where=lambda device: context.is_chosen(device.name),
        )
        if context.options.claim is not None or not context.options.manifest:
            return plain
        devices = published_devices(context.record.slices(self.name), context.kubelet.version.minor)
        return like_the_manifests(plain, self.manifest, devices)

    def request_for(self, devices: Sequence[str], name: str = "main") -> Request:
        return replace(self.request(name), devices=devices, count=len(devices))

    def require_gate(self, gate: str) -> None:
        version = self.context.kubelet.version
        if not self.context.kubelet.features.gates.get(gate):
            raise Skip(f"{gate} is off in Kubernetes {version}")

    async def pair(self) -> tuple[str, str]:
        claim = await self.claim(replace(self.request(), count=2))
        await self.context.kubelet.delete_claim(claim)
        return claim.devices[0], claim.devices[1]

    async def trial(self, *containers: Sequence[str]) -> list[ContainerEdits]:
        names = REQUESTS[: len(containers)]
        claim = await self.claim(*map(self.request_for, containers, names))
        devices = await self.prepare(claim)
        received = [self.edits_of(claim, devices, name) for name in names]
        await self.release(claim)
        return received

    def edits_of(
        self, claim: Claim, devices: Iterable[dra.Device], request: str = ""
    ) -> ContainerEdits:
        """What a container gets now, if it asks for one request of a claim or for all."""
        own = [
            d for d in devices if not (request and d.request_names) or request in d.request_names
        ]
        resolved = self.resolve(name for device in own for name in device.cdi_device_ids)
        stand_ins = {claim.uid: "UID", claim.name: "CLAIM"}
        stand_ins |= dict.fromkeys(REQUESTS, "REQUEST")
        return edits.anonymous(edits.combined(resolved), stand_ins)

    async def claim(self, *requests: Request) -> Claim:
        """An allocated and reserved claim, which is unprepared and deleted after the check."""
        kubelet = self.context.kubelet
        try:
            claim = await kubelet.create_claim(
                *(requests or [self.request()]), timeout=self.context.limits.idle
            )
        except WaitTimeout:
            raise Skip(self._why_unallocated()) from None
        await kubelet.reserve(claim, f"{claim.name}-pod", str(uuid.uuid4()))
        reserved = await kubelet.api.get("ResourceClaim", claim.name, claim.namespace)
        return self._held(Claim(reserved or claim.body))

    async def rewritten(self, claim: Claim, body: Object) -> Claim:
        """Replace an unprepared claim by one that the embedded scheduler would not have made."""
        api = self.context.record.api
        await self.context.kubelet.delete_claim(claim)
        names = {key: body["metadata"][key] for key in ("name", "namespace")}
        created = await api.create("ResourceClaim", {"metadata": names, "spec": body["spec"]})
        status = {**created, "status": body["status"]}
        return self._held(Claim(await api.update_status("ResourceClaim", status)))

    def _held(self, claim: Claim) -> Claim:
        self.context.tidying.push_async_callback(self._tidy, claim)
        return claim

    def _why_unallocated(self) -> str:
        pools = current_pools(self.context.record.slices(self.name), membership)
        if incomplete := [pool.name for pool in pools if not pool.complete]:
            return f"the scheduler cannot use the incomplete pool {some(incomplete)}"
        return "too few devices can be allocated at once"

    async def claims(self, most: int) -> list[Claim]:
        """At least one claim, and as many more as there are devices for."""
        claims = [await self.claim()]
        with contextlib.suppress(Skip):
            for _ in self.context.record.published(self.name)[1:most]:
                claims.append(await self.claim())
        return claims

    async def release(self, claim: Claim, what: str = "unprepare") -> None:
        """As when its pod ends."""
        await self.unprepare(claim, what)
        await self.context.kubelet.delete_claim(claim)

    async def _tidy(self, claim: Claim) -> None:
        await self.forget(claim)
        await self.context.kubelet.delete_claim(claim)

    async def forget(self, claim: Claim | dra.Claim) -> None:
        """Unprepare if that is possible, since real hardware may have been set up."""
        if not self.context.hung and self.context.serving():
            with contextlib.suppress(Verdict):
                await self.unprepare(claim)

    def require_unchanged(
        self, claim: Claim, devices: Iterable[dra.Device], before: ContainerEdits, event: str
    ) -> None:
        """A container of the claim that restarts now gets what it got before."""
        try:
            after = self.edits_of(claim, devices)
        except Fail as problem:
            raise Fail(f"after {event}, a running pod has {problem}") from None
        if after != before:
            raise Fail(f"for a running pod, {event} {edits.change(before, after)}")

    def traces(self, claim: Claim) -> list[str]:
        """The files, or else the CDI devices, that are named after a claim."""
        specs = self.specs()
        files = {*specs.specs, *specs.errors, *self.context.files.state_files()}
        traces = [str(path) for path in files if claim.uid in str(path)]
        return traces or [name for name in specs.names if claim.uid in name]

    def require_no_trace(self, claim: Claim) -> None:
        if traces := self.traces(claim):
            raise Warn(f"unprepare left {some(traces)}")

    async def plant_slice(self, driver: str, node: str) -> Object:
        """Publish a device that is not the program's, until the check ends."""
        api, name = self.context.record.api, f"foreign-{uuid.uuid4().hex[:8]}"
        pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": [{"name": "foreign"}]}
        self.context.tidying.push_async_callback(api.delete, "ResourceSlice", name)
        return await api.create("ResourceSlice", {"metadata": {"name": name}, "spec": spec})

    async def try_prepare(self, *claims: Claim | dra.Claim) -> Mapping[str, _Prepared]:
        """The driver's answers by UID, whatever they are."""
        request = dra.NodePrepareResourcesRequest(claims=map(reference, claims))
        return (await self.call(methods.PREPARE[self.service], request)).claims

    async def try_unprepare(self, *claims: Claim | dra.Claim) -> Mapping[str, _Unprepared]:
        request = dra.NodeUnprepareResourcesRequest(claims=map(reference, claims))
        return (await self.call(methods.UNPREPARE[self.service], request)).claims

    async def prepare(self, claim: Claim | dra.Claim, what: str = "prepare") -> list[dra.Device]:
        return list(_succeeded(what, await self.try_prepare(claim), claim.uid).devices)

    async def unprepare(self, claim: Claim | dra.Claim, what: str = "unprepare") -> None:
        _succeeded(what, await self.try_unprepare(claim), claim.uid)


def checked_resources(context: CheckContext) -> list[CheckedResource]:
    return [CheckedResource(context, name) for name in context.resources]


def checked_drivers(context: CheckContext) -> list[CheckedDriver]:
    return [CheckedDriver(context, name) for name in context.drivers]


def checked_plugins(context: CheckContext) -> list[CheckedPlugin]:
    return [*checked_resources(context), *checked_drivers(context)]


def callable_services(context: CheckContext) -> list[str]:
    speaks_v1 = context.kubelet.version.has(releases.SPEAKS_DRA_V1)
    return list(methods.PREPARE) if speaks_v1 else ["v1beta1.DRAPlugin"]


def reference(claim: Claim | dra.Claim) -> dra.Claim:
    return dra.Claim(namespace=claim.namespace, name=claim.name, uid=claim.uid)


def unknown_claim(name: str = "never-created") -> dra.Claim:
    return dra.Claim(namespace="default", name=name, uid=str(uuid.uuid4()))


def cdi_names(devices: Iterable[dra.Device]) -> list[str]:
    return sorted({name for device in devices for name in device.cdi_device_ids})


def _succeeded(what: str, answers: Mapping[str, _Answer], uid: str) -> _Answer:
    if uid not in answers:
        raise Fail(f"{what} gave no answer for the claim")
    if error := answers[uid].error:
        raise Fail(f"{what} failed: {error}")
    return answers[uid]
