"""The five calls of the device plugin API, for one resource."""

import asyncio
import functools
import logging
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from nodeplug._lib.host.files import fix_for
from nodeplug._lib.host.locks import marking
from nodeplug._lib.host.tasks import Broadcast, together
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from nodeplug._lib.wire.server import Route, stream, unary
from nodeplug.driver import defines
from nodeplug.errors import NodeplugError, PrepareError
from nodeplug.model import Allocation, Device, DeviceNode, Edits, merge, refuse_collisions
from nodeplug.plugin import replug
from nodeplug.plugin.advertised import AllocatedDevice, Conflict, Features, InUse, unenforced_taint
from nodeplug.plugin.context import Context
from nodeplug.plugin.deviceplugin import messages
from nodeplug.plugin.deviceplugin.kubelet_bugs import DoubleAllocationGuard, RemovalDelay
from nodeplug.plugin.deviceplugin.resets import Due, PendingResets
from nodeplug.plugin.holds import allocation_id, write_note
from nodeplug.plugin.hooks.operations import Kind, Operation, Superseded
from nodeplug.plugin.hooks.runner import HookTimeout
from nodeplug.plugin.observe.metrics import ALLOCATIONS
from nodeplug.plugin.snapshot import ResourceDevices

log = logging.getLogger(__name__)

T = TypeVar("T")

_READMISSION_SECONDS = 15
_WAIT_SECONDS = 3  # for a holder to end, while the node admits no other pod


class ResourceService:
    def __init__(self, context: Context, offer: ResourceDevices, state_directory: Path) -> None:
        self.name = offer.name
        self.options = pb.DevicePluginOptions(
            pre_start_required=offer.pre_start,
            get_preferred_allocation_available=defines(context.driver, "prefer"),
        )
        self._context = context
        self._log = logging.LoggerAdapter(log, {"resource": offer.name})
        self._resets = PendingResets(state_directory)
        self._state = state_directory
        # The directories that its pods need to be writable.
        self.written = {state_directory} if defines(context.driver, "reset") else set()
        self._allocations = context.allocations
        self._guard = DoubleAllocationGuard(context, offer.name)
        self._settling = RemovalDelay(context.clock, self._is_listed)
        self._operations = context.hooks.operations
        self._offer = offer
        self._readmits_until = -math.inf
        self._list = self._listing()
        self._news = Broadcast()
        self._ending = False
        self._calls = 0
        self._idle = asyncio.Event()
        self._idle.set()

    def routes(self, on_stream: Callable[[asyncio.Event], None]) -> list[Route]:
        """`on_stream` is given, for each ListAndWatch, an event that is set at its end."""
        return [
            unary(methods.GET_OPTIONS, self._get_options),
            stream(methods.LIST_AND_WATCH, lambda _: self._list_and_watch(on_stream)),
            unary(methods.GET_PREFERRED_ALLOCATION, self._get_preferred_allocation),
            self._guarded(methods.ALLOCATE, self._allocate),
            self._guarded(methods.PRE_START_CONTAINER, self._pre_start_container),
        ]

    def update(self, offer: ResourceDevices) -> None:
        if offer != self._offer:
            self._offer = offer
            self._relist()

    def expect_readmission(self) -> None:
        """A new kubelet fails for good each pod that is not running yet, unless its IDs are listed.

        So for a while those are whose hardware has moved. No longer, as the kubelet would hand
        them out once their holders end.
        """
        self._readmits_until = self._context.clock.now() + _READMISSION_SECONDS
        if self._offer.followed:
            self._relist()

    def _relist(self) -> None:
        if pause := self._settling.pause_before_listing():
            self._context.clock.call_later(pause, self._relist)
            return
        self._list = self._listing()
        self._news.notify()

    def _listing(self) -> bytes:
        shown = filter(self._shows, self._offer.devices.values())
        left = self._readmits_until - self._context.clock.now()
        followed = sorted(self._offer.followed)
        if followed and left > 0:
            self._context.clock.call_later(left, self._relist)
        elif followed and self._allocations.hears_of_ends:
            followed = []  # otherwise one refused Allocate is the only way to free their hardware
        return messages.device_list(shown, followed)

    def _shows(self, device: Device) -> bool:
        if not (reason := self._offer.withheld.get(device.id)) or not device.healthy:
            return True
        return reason.kind == "held" and self._settling.is_deciding(device.id)

    def _is_listed(self, id_: str) -> bool:
        return id_ in self._offer.devices and self._shows(self._offer.devices[id_])

    def after_its_operations(self, release: Callable[[], None]) -> None:
        """Begin no further hook, and let another instance in only when none runs."""
        operations = set(self._operations.about(self.name))

        def ended(operation: Operation[Any] | None) -> None:
            operations.discard(operation)
            if not operations:
                release()

        for operation in list(operations):
            operation.at_end.append(functools.partial(ended, operation))
            operation.abandon(Superseded(f"{self.name} is no longer served by this instance"))
        ended(None)

    async def end_streams(self) -> None:
        """Calls finish first, because the kubelet hangs up on them when its stream ends.

        A list that is held back is never sent: the stream's end makes every device unhealthy.
        """
        await self._context.clock.wait(self._idle, self._context.driver.timeouts.stop)
        self._ending = True
        self._news.notify()

    def _guarded(
        self, method: methods.Unary[Any, Any], handle: Callable[[Any], Awaitable[Any]]
    ) -> Route:
        async def answer(request: Any) -> Any:
            self._calls += 1
            self._idle.clear()
            try:
                return await handle(request)
            except NodeplugError as error:
                self._log.error("%s failed: %s", method.name, error)
                code = Code.DEADLINE_EXCEEDED if isinstance(error, HookTimeout) else Code.UNKNOWN
                raise RpcError(code, f"{self.name}: {error}") from None
            finally:
                self._calls -= 1
                if not self._calls:
                    self._idle.set()

        return unary(method, answer)

    async def _get_options(self, request: pb.Empty) -> pb.DevicePluginOptions:
        return self.options

    async def _list_and_watch(
        self, on_stream: Callable[[asyncio.Event], None]
    ) -> AsyncGenerator[bytes, None]:
        ended = asyncio.Event()
        on_stream(ended)
        sent = None

        def resend() -> None:
            nonlocal sent
            sent = None
            self._news.notify()

        self._allocations.resends.add(resend)
        try:
            while True:
                if self._list != sent:
                    yield (sent := self._list)
                elif self._ending:
                    return
                else:
                    await self._news.next.wait()
        finally:
            self._allocations.resends.discard(resend)
            ended.set()

    async def _get_preferred_allocation(
        self, request: pb.PreferredAllocationRequest
    ) -> pb.PreferredAllocationResponse:
        """An error here would reject the pod, so a failure is no preference."""
        response = pb.PreferredAllocationResponse()
        for wish in request.container_requests:
            available = self._known(wish.available_deviceIDs)
            required = self._known(wish.must_include_deviceIDs)
            offered, must = {d.id for d in available}, [d.id for d in required]
            count = wish.allocation_size
            try:
                # Listing pods now can make an older kubelet panic (kubernetes#119560).
                with marking(self._context.settings.plugin_directory):
                    chosen = await self._context.hooks.prefer(available, required, count)
            except NodeplugError as error:
                self._log.warning("stating no preference: %s", error)
                chosen = []
            valid = dict.fromkeys([*must, *(id_ for id_ in chosen if id_ in offered)])
            response.container_responses.add(deviceIDs=list(valid)[:count] if chosen else [])
        return response

    async def _allocate(self, request: pb.AllocateRequest) -> pb.AllocateResponse:
        ids = [id_ for container in request.container_requests for id_ in container.devices_ids]
        try:
            async with self._guard.allocating(ids), self._settling.allocating(ids):
                return await self._hand_out(request)
        except NodeplugError:
            self._allocations.resend()  # it may be listed only for a holder that has ended
            raise
        finally:
            if not self._offer.withheld.keys().isdisjoint(ids):
                self._relist()

    async def _hand_out(self, request: pb.AllocateRequest) -> pb.AllocateResponse:
        context = self._context
        response = pb.AllocateResponse()
        for container in request.container_requests:
            ids = list(dict.fromkeys(container.devices_ids))
            devices = self._usable(ids)
            await self._wait_until_free(devices)
            if resets := defines(context.driver, "reset"):
                self._supersede_resets(ids)
            edits = (
                await self._prepare(ids) if defines(context.driver, "prepare") else merge(devices)
            )
            refuse_collisions(devices, (*edits.nodes, *edits.mounts))
            if edits.cdi_devices:
                context.require_cdi()
            messages.add_container(response, await self._noted(devices, edits))
            if resets:
                await self._on_disk(self._resets.add, ids)
            context.metrics.add(ALLOCATIONS, self.name)
            self._log.debug("allocated %s", ids)
        return response

    async def _wait_until_free(self, devices: Sequence[Device]) -> None:
        """Allocate names no pod. So where PreStartContainer follows, that settles with all holders
        but those of names of the past."""
        wanted, later = {device.id for device in devices}, self.options.pre_start_required
        if not later and any(self._is_for(wanted, d) for d in self._allocations.current.devices):
            await self._context.runtime.running()

        def as_rival(held: AllocatedDevice) -> AllocatedDevice | None:
            if not self._is_for(wanted, held):
                return None if later and held.served and not held.strays else held
            # The kubelet has let it go, or it would not ask. This pod itself runs nothing yet.
            runs = not held.pods.isdisjoint(self._context.runtime.last_running or ())
            return replace(held, ended=True) if runs and not later else None

        def conflict() -> Conflict | None:
            if unknown := self._allocations.current.unknown:
                return Conflict(unknown)
            held = self._allocations.current.devices
            return self._conflict(devices, filter(None, map(as_rival, held)))

        await self._allocations.wait_out(conflict, _WAIT_SECONDS)

    async def _wait_for_rivals(self, ids: Sequence[str], deadline: float, *, wipes: bool) -> None:
        """The checkpoint names the pod by now. Of two that overlap, the earlier one starts."""
        await self._allocations.catch_up()
        wanted, held = set(ids), self._allocations.current.devices
        named = (each for each in held if self._is_for(wanted, each) and not each.ended)
        if not (own := max(named, key=lambda each: each.rank, default=None)):
            return
        self._allocations.note_start(own.holder)
        mine = [each for each in held if each.holder == own.holder and each.ours]
        _refuse_one_path([each for each in mine if each.container == own.container])
        names = {each.id: [*each.exclusive] for each in mine if self._is_for(wanted, each)}
        devices = [replace(d, exclusive=names.get(d.id, ())) for d in self._known(ids)]
        if self._conflict(devices, (each for each in held if each.holder != own.holder or wipes)):
            await self._context.runtime.running()

        def conflict() -> Conflict | None:
            holders, running = self._allocations.current, self._context.runtime.last_running or {}
            busy = {container.name for pod in own.pods for container in running.get(pod, ())}
            rivals = [
                # Its own pod's may overlap, but no wipe may reach a container that is running.
                replace(
                    each,
                    pods=frozenset() if wipes and each.container in busy else each.pods,
                    served=True,
                    strays=frozenset(),
                )
                for each in holders.devices
                if each.api == "dra" or each.rank <= own.rank or not each.pods.isdisjoint(running)
            ]
            if wipes and holders.unknown:
                return Conflict(holders.unknown)
            found = self._conflict(devices, rivals, own.pods)
            if found and wipes and {each.holder for each in found.rivals} == {own.holder}:
                raise PrepareError(
                    f"{found.reason.cause}. That is this pod, and a reset would reach its "
                    "running container",
                    "ask for both in one container, or use DRA",
                )
            return found

        await self._allocations.wait_out(conflict, deadline - self._context.clock.now())

    def _is_for(self, ids: set[str], held: AllocatedDevice) -> bool:
        return held.id in ids and held.is_named("device-plugin", self.name, held.id)

    def _conflict(
        self,
        devices: Sequence[Device],
        rivals: Iterable[AllocatedDevice],
        pods: frozenset[str] = frozenset(),
    ) -> Conflict | None:
        context = self._context
        holders, hooks = self._allocations.current, context.hooks.state()
        in_use = InUse(rivals, context.inventory.found, holders, hooks)
        for device in devices:
            if found := in_use.conflict(self._offer, device, pods=pods, beside=devices):
                cause = f"device {device.id!r} is not free: {found.reason.cause}"
                return found._replace(reason=found.reason._replace(cause=cause))
        return None

    async def _noted(self, devices: Sequence[Device], edits: Edits) -> Edits:
        """With links for the nodes that can move, and on disk what the checkpoint will not say."""
        root = self._context.settings.host_root
        if not any(d.id in self._offer.special or "bus" in d.attributes for d in devices) and (
            not any(replug.may_be_usb(root, node.host_path) for node in edits.nodes)
        ):
            return edits
        self.written |= {self._state, self._allocations.links.directory}
        return replace(edits, nodes=await self._on_disk(self._link, devices, edits.nodes))

    def _link(self, devices: Sequence[Device], nodes: Sequence[DeviceNode]) -> list[DeviceNode]:
        settings, links = self._context.settings, dict[str, str]()
        host = replug.HostPaths(settings.host_root, settings.cdi_directory)
        origins = host.pin(nodes)
        for device, own in replug.nodes_by_device(devices, nodes):
            moving = [n.host_path for n in own if n.host_path in origins or _is_on_bus(device, n)]
            pinned = {path: origins[path] for path in moving if path in origins}
            if moving or device.id in self._offer.special:
                write_note(self._state, device, pinned)
            if moving:
                first = next(iter(pinned.values()), None)
                hardware = first.hardware if first else replug.fingerprint(device.attributes)
                targets = {path: host.target(path, pinned.get(path)) for path in moving}
                mark = replug.device_mark(self.name, device.id)
                links |= self._allocations.links.make(mark, hardware, targets)
        return replug.with_links(nodes, links)

    def _supersede_resets(self, ids: list[str]) -> None:
        """The tenant that they were for has gone, and the new one will ask for its own."""
        for operation in self._operations.about(self.name):
            if operation.kind is Kind.RESET and not operation.ids.isdisjoint(ids):
                operation.abandon(Superseded("the device has been allocated anew", "try again"))

    async def _prepare(self, ids: list[str]) -> Edits:
        """The kubelet never repeats an Allocate, so the operation ends with its caller."""
        hooks, timeouts = self._context.hooks, self._context.driver.timeouts

        async def prepare(operation: Operation[Edits]) -> Edits:
            async with hooks.reserve(operation, self._usable(ids)) as run:
                name = allocation_id(self.name, ids)
                allocation = Allocation(name, "device-plugin", self._usable(ids))
                return merge(allocation.devices, await run.prepare(allocation))

        operation = self._operations.join(
            self.name, Kind.ALLOCATE, prepare, timeouts.allocate, urgent=True
        )
        return await operation.result_or_nothing(timeouts.pre_start)

    async def _pre_start_container(
        self, request: pb.PreStartContainerRequest
    ) -> pb.PreStartContainerResponse:
        ids, seconds = list(request.devices_ids), self._context.driver.timeouts.pre_start
        deadline, resets = (
            self._context.clock.now() + seconds,
            defines(self._context.driver, "reset"),
        )
        wipes = resets and bool(await self._on_disk(self._resets.marks, ids))
        await self._wait_for_rivals(ids, deadline, wipes=wipes)
        if not resets:
            return pb.PreStartContainerResponse()
        operation = self._operations.join(
            self.name,
            Kind.RESET,
            functools.partial(self._reset_all, ids),
            seconds,
            ids=ids,
            on_unheard=lambda error: self._log.error("cannot reset %s: %s", ", ".join(ids), error),
        )
        await operation.result(deadline)
        return pb.PreStartContainerResponse()

    async def _reset_all(self, ids: list[str], operation: Operation[None]) -> None:
        hooks, resets = self._context.hooks, self._resets
        then: Due | None = "prepare" if defines(self._context.driver, "prepare") else None

        async def reset(id_: str) -> None:
            await run.reset(devices[id_], "device-plugin")
            await self._on_disk(resets.done, id_, marks[id_], "reset", then)

        await operation.hold(*((self.name, id_) for id_ in ids))
        marks = await self._on_disk(resets.marks, ids)
        wiped = await self._on_disk(resets.marks, ids, then) if then else {}
        if not (needed := [id_ for id_ in ids if id_ in marks or (then and (marks or wiped))]):
            return
        async with hooks.reserve(operation, [*map(self._find, needed)]) as run:
            devices = {id_: self._find(id_) for id_ in needed}
            await together(map(reset, marks))
            if not then:
                return
            # The container keeps the edits that it was given at Allocate.
            name = allocation_id(self.name, ids)
            await run.prepare(Allocation(name, "device-plugin", (*devices.values(),)))
        for id_, mark in (wiped | marks).items():
            await self._on_disk(resets.done, id_, mark, then)

    async def _on_disk(self, action: Callable[..., T], *arguments: Any) -> T:
        try:
            async with self._context.clock.timeout(self._context.driver.timeouts.pre_start):
                return await asyncio.to_thread(action, *arguments)
        except OSError as error:
            await self._context.status.refresh(_WAIT_SECONDS)  # which keeps further pods away
            what = "which devices need a reset" if action != self._link else "the device's links"
            raise PrepareError(
                f"cannot record {what}: {error.strerror or 'timed out'}",
                fix_for(error, f"check the disk under {self._context.settings.plugin_directory}"),
            ) from None

    def _known(self, ids: Iterable[str]) -> list[Device]:
        return [self._offer.devices[id_] for id_ in sorted(ids) if id_ in self._offer.devices]

    def _find(self, id_: str) -> Device:
        if device := self._offer.devices.get(id_):
            return device
        raise PrepareError(
            f"unknown device {id_!r}: it was unplugged, or its ID has changed",
            "check the device, then create the pod again",
        )

    def _usable(self, ids: Iterable[str]) -> tuple[Device, ...]:
        devices = tuple(map(self._find, ids))
        for each in devices:
            reason = self._offer.unusable.get(each.id)
            if reason := reason or unenforced_taint(each, "device-plugin", Features()):
                raise PrepareError(f"device {each.id!r}: {reason.cause}", reason.fix)
        if device := next((device for device in devices if not device.healthy), None):
            raise PrepareError(
                f"device {device.id!r} is unhealthy: {device.reason or 'no reason given'}",
                "check the device, then create the pod again",
            )
        return devices


def _is_on_bus(device: Device, node: DeviceNode) -> bool:
    """Its driver knows it by its place on a bus, so that another boot may renumber its nodes."""
    return "bus" in device.attributes and not node.shared


def _refuse_one_path(held: Iterable[AllocatedDevice]) -> None:
    """Of two resources' nodes for one container path, the kubelet keeps either, without a word."""
    seen: dict[str, tuple[AllocatedDevice, list[str]]] = {}
    for each in {each.resource: each for each in held}.values():
        for path, *source in each.placed:
            first, theirs = seen.setdefault(path, (each, source))
            if theirs != source:
                raise PrepareError(
                    f"{first.id} of {first.resource} and {each.id} of {each.resource} both want "
                    f"the path {path} in one container, which would get only one of them",
                    "ask for them in two containers, or give each a path of its own",
                )
