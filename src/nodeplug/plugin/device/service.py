"""The five calls of the device plugin API, for one resource."""

import asyncio
import functools
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from nodeplug.host.files import fix_for
from nodeplug.host.locks import marking
from nodeplug.model.allocation import Allocation, Edits, merge
from nodeplug.model.devices import Device
from nodeplug.model.errors import NodeplugError, PrepareError
from nodeplug.plugin.collisions import refuse_collisions
from nodeplug.plugin.context import Context
from nodeplug.plugin.device import messages
from nodeplug.plugin.device.held import allocation_id
from nodeplug.plugin.device.reservations import Reservations
from nodeplug.plugin.device.resets import Due, PendingResets
from nodeplug.plugin.device.settling import Settling
from nodeplug.plugin.hooks.driver import defines
from nodeplug.plugin.hooks.jobs import Job, Overtaken
from nodeplug.plugin.hooks.timing import HookTimeout
from nodeplug.plugin.observe.metrics import ALLOCATIONS
from nodeplug.plugin.snapshot import Offer
from nodeplug.wire import methods
from nodeplug.wire.errors import Code, RpcError
from nodeplug.wire.messages import deviceplugin_pb2 as pb
from nodeplug.wire.server import Route, stream, unary

log = logging.getLogger(__name__)

T = TypeVar("T")

_READMISSION_SECONDS = 15


class ResourceService:
    def __init__(self, context: Context, offer: Offer, state_directory: Path) -> None:
        self.name = offer.name
        self.options = pb.DevicePluginOptions(
            pre_start_required=defines(context.driver, "reset"),
            get_preferred_allocation_available=defines(context.driver, "prefer"),
        )
        self._context = context
        self._log = logging.LoggerAdapter(log, {"resource": offer.name})
        self._resets = PendingResets(state_directory)
        self._reservations = Reservations(context, offer.name)
        self._settling = Settling(context.clock, self._is_listed)
        self._jobs = context.hooks.jobs
        self._take(offer)
        self._readmitted: frozenset[str] = frozenset()
        self._list = self._listing()
        self._news = asyncio.Event()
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

    def update(self, offer: Offer) -> None:
        if offer != self._offer:
            self._take(offer)
            self._relist()

    def _take(self, offer: Offer) -> None:
        self._offer, self._devices = offer, offer.devices
        self._withheld = offer.withheld.union(offer.unusable)

    async def expect_readmission(self) -> None:
        """A new kubelet fails for good each pod that is not running yet, unless its devices are
        listed. So for a while they are, even if withheld."""
        if not self._withheld:
            return
        holdings = await asyncio.to_thread(self._context.ledger.read)
        held = (device for each in holdings.ours for device in each.devices)
        identities = map(self._jobs.kinship.identity, held)
        self._readmitted = ids = frozenset(id_ for name, id_ in identities if name == self.name)
        self._relist()

        def end() -> None:
            if self._readmitted is ids:
                self._readmitted = frozenset()
                self._relist()

        self._context.clock.call_later(_READMISSION_SECONDS, end)

    def _relist(self) -> None:
        if pause := self._settling.pause_before_listing():
            self._context.clock.call_later(pause, self._relist)
            return
        self._list = self._listing()
        self._wake_streams()

    def _listing(self) -> bytes:
        return messages.device_list(filter(self._shows, self._devices.values()))

    def _shows(self, device: Device) -> bool:
        """A withheld device is left out: as unhealthy, it would show so in its holder's status."""
        id_ = device.id
        return id_ not in self._withheld or id_ in self._readmitted or not device.healthy

    def _is_listed(self, id_: str) -> bool:
        return id_ in self._devices and self._shows(self._devices[id_])

    def after_its_jobs(self, release: Callable[[], None]) -> None:
        """Begin no further hook, and let another instance in only when none runs."""
        jobs = set(self._jobs.about(self.name))

        def ended(job: Job[Any] | None) -> None:
            jobs.discard(job)
            if not jobs:
                release()

        for job in list(jobs):
            job.at_end.append(functools.partial(ended, job))
            job.abandon(Overtaken(f"{self.name} is no longer served by this instance"))
        ended(None)

    async def end_streams(self) -> None:
        """Calls finish first, because the kubelet hangs up on them when its stream ends.

        A list that is held back is never sent: the stream's end makes every device unhealthy.
        """
        await self._context.clock.wait(self._idle, self._context.driver.timeouts.stop)
        self._ending = True
        self._wake_streams()

    def _wake_streams(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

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
            self._wake_streams()

        self._context.ledger.resends.add(resend)
        try:
            while True:
                if self._list != sent:
                    yield (sent := self._list)
                elif self._ending:
                    return
                else:
                    await self._news.wait()
        finally:
            self._context.ledger.resends.discard(resend)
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
        async with self._reservations.allocating(ids), self._settling.allocating(ids):
            return await self._hand_out(request)

    async def _hand_out(self, request: pb.AllocateRequest) -> pb.AllocateResponse:
        context = self._context
        response = pb.AllocateResponse()
        for container in request.container_requests:
            ids = list(dict.fromkeys(container.devices_ids))
            devices = self._usable(ids)
            if self.options.pre_start_required:
                self._overtake_resets(ids)
            edits = (
                await self._prepare(ids) if defines(context.driver, "prepare") else merge(devices)
            )
            refuse_collisions(devices, (*edits.nodes, *edits.mounts))
            if edits.cdi_devices:
                context.require_cdi()
            messages.add_container(response, edits)
            if self.options.pre_start_required:
                await self._on_disk(self._resets.add, ids)
            context.metrics.add(ALLOCATIONS, self.name)
            self._log.debug("allocated %s", ids)
        return response

    def _overtake_resets(self, ids: list[str]) -> None:
        """The tenant that they were for has gone, and the new one will ask for its own."""
        for job in self._jobs.about(self.name):
            if isinstance(job.step, frozenset) and not job.step.isdisjoint(ids):
                job.abandon(Overtaken("the device has been allocated anew", "try again"))

    async def _prepare(self, ids: list[str]) -> Edits:
        """The kubelet never repeats an Allocate, so the job ends with its caller."""
        hooks, timeouts = self._context.hooks, self._context.driver.timeouts

        async def prepare(job: Job[Edits]) -> Edits:
            await self._take_turn(job, self._usable(ids))
            allocation = Allocation(
                allocation_id(self.name, ids), "device-plugin", self._usable(ids)
            )
            return merge(allocation.devices, await hooks.prepare(job, allocation))

        job = self._jobs.submit(prepare, timeouts.allocate, subject=self.name, urgent=True)
        return await job.result_or_nothing(timeouts.pre_start)

    async def _pre_start_container(
        self, request: pb.PreStartContainerRequest
    ) -> pb.PreStartContainerResponse:
        ids, seconds = list(request.devices_ids), self._context.driver.timeouts.pre_start
        step = frozenset(ids)
        jobs = [job for job in self._jobs.about(self.name) if not job.abandoned]
        job = next((job for job in jobs if job.step == step), None) or self._jobs.submit(
            functools.partial(self._reset_all, ids),
            seconds,
            subject=self.name,
            step=step,
            on_unheard=lambda error: self._log.error("cannot reset %s: %s", ", ".join(ids), error),
        )
        await job.result(self._context.clock.now() + seconds)
        return pb.PreStartContainerResponse()

    async def _reset_all(self, ids: list[str], job: Job[None]) -> None:
        hooks, resets = self._context.hooks, self._resets
        then: Due | None = "prepare" if defines(self._context.driver, "prepare") else None

        async def reset(id_: str) -> None:
            await hooks.reset(job, devices[id_], "device-plugin")
            await self._on_disk(resets.done, id_, marks[id_], "reset", then)

        await job.hold(*((self.name, id_) for id_ in ids))
        marks = await self._on_disk(resets.marks, ids)
        wiped = await self._on_disk(resets.marks, ids, then) if then else {}
        if not (needed := [id_ for id_ in ids if id_ in marks or (then and (marks or wiped))]):
            return
        await self._take_turn(job, [*map(self._find, needed)])
        devices = {id_: self._find(id_) for id_ in needed}
        await job.side_by_side(reset, list(marks))
        if then:  # the container keeps the edits that it was given at Allocate
            name = allocation_id(self.name, ids)
            await hooks.prepare(job, Allocation(name, "device-plugin", (*devices.values(),)))
            job.step_aside()
            for id_, mark in (wiped | marks).items():
                await self._on_disk(resets.done, id_, mark, then)

    async def _take_turn(self, job: Job[Any], devices: Sequence[Device]) -> None:
        await job.hold(devices=devices)
        job.line_up(devices)
        await self._context.hooks.refuse_stuck(devices)
        await job.reach_the_front()

    async def _on_disk(self, action: Callable[..., T], *arguments: Any) -> T:
        try:
            async with self._context.clock.timeout(self._context.driver.timeouts.pre_start):
                return await asyncio.to_thread(action, *arguments)
        except OSError as error:
            raise PrepareError(
                f"cannot record which devices need a reset: {error.strerror or 'timed out'}",
                fix_for(error, f"check the disk under {self._context.settings.plugin_directory}"),
            ) from None

    def _known(self, ids: Iterable[str]) -> list[Device]:
        return [self._devices[id_] for id_ in sorted(ids) if id_ in self._devices]

    def _find(self, id_: str) -> Device:
        if device := self._devices.get(id_):
            return device
        raise PrepareError(
            f"unknown device {id_!r}: it was unplugged, or its ID has changed",
            "check the device, then create the pod again",
        )

    def _usable(self, ids: Iterable[str]) -> tuple[Device, ...]:
        devices = tuple(map(self._find, ids))
        for id_ in (device.id for device in devices if device.id in self._offer.unusable):
            reason = self._offer.unusable[id_]
            raise PrepareError(f"device {id_!r}: {reason.cause}", reason.fix)
        if device := next((device for device in devices if not device.healthy), None):
            raise PrepareError(
                f"device {device.id!r} is unhealthy: {device.reason or 'no reason given'}",
                "check the device, then create the pod again",
            )
        return devices
