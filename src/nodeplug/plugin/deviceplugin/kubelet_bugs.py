"""One guard for each fault of the kubelet's device manager that a plugin can keep from harm."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from nodeplug._lib.host import layout
from nodeplug._lib.host.clock import Clock
from nodeplug._lib.host.locks import marking
from nodeplug._lib.wire import pod_resources
from nodeplug._lib.wire.errors import RpcError
from nodeplug.driver import defines
from nodeplug.errors import PrepareError
from nodeplug.plugin.advertised import AllocatedDevice
from nodeplug.plugin.context import Context

_CALL_SECONDS = 2
_POLL_SECONDS = 0.002
_QUICK_SECONDS = 1  # an Allocate in which a pod is unlikely to end, and somebody to list pods
_SETTLING_SECONDS = 0.5


class DoubleAllocationGuard:
    """kubernetes#137534: the kubelet gives one device to two pods.

    If a pod ends during an Allocate, and somebody then lists pod resources, the kubelet's
    `UpdateAllocatedDevices` forgets that call's reservation, though its pod gets the devices. So
    nodeplug marks the plugin directory, and lists no pods meanwhile. Other programs do, so a driver
    whose Allocate takes time checks that each device is free.
    """

    def __init__(self, context: Context, resource: str) -> None:
        self._context = context
        self._allocations = context.allocations
        self._resource = resource
        self._slow: set[str] = set()  # the IDs whose last Allocate could have been forgotten

    @contextlib.asynccontextmanager
    async def allocating(self, ids: Sequence[str]) -> AsyncIterator[None]:
        driver, clock = self._context.driver, self._context.clock
        with marking(self._context.settings.plugin_directory):
            await self._allocations.catch_up()
            began = clock.now()
            if (
                defines(driver, "prepare")
                or defines(driver, "reset")
                or self._slow.intersection(ids)
            ):
                await self._refuse_held(ids)
            yield
            is_slow = clock.now() > began + _QUICK_SECONDS
            (self._slow.update if is_slow else self._slow.difference_update)(ids)

    def _holders(self, ids: Sequence[str]) -> list[AllocatedDevice]:
        wanted, held = set(ids), self._allocations.current.devices
        named = (each for each in held if each.api != "dra" and each.resource == self._resource)
        return [each for each in named if each.id in wanted and not each.ended]

    async def _refuse_held(self, ids: Sequence[str]) -> None:
        """A failed Allocate has the kubelet count anew."""
        if self._holders(ids):  # the checkpoint names ended pods until it is written again
            await self._have_the_checkpoint_written()
        if not (held := self._holders(ids)):
            return
        # It may be this very pod, whose init container had the device. That has no sandbox yet.
        ready = await self._context.runtime.ready() or ()
        lost = [each for each in held if each.pods.intersection(ready)]
        socket = self._context.settings.kubelet_root / layout.POD_RESOURCES_SOCKET
        try:
            reply = None if lost else await pod_resources.list_pods(socket, _CALL_SECONDS)
        except (OSError, RpcError) as error:
            for each in (each for each in held if each.id in self._slow):
                raise PrepareError(
                    f"device {each.id!r} may belong to {each.holder}, and the kubelet cannot be "
                    f"asked: {error}",
                    "mount the kubelet's pod-resources directory in the plugin's pod",
                ) from None
            return
        if reply:  # it omits init containers
            listed = pod_resources.holders(reply)
            lost = [each for each in held if (each.resource, each.id) in listed]
        for each in lost:
            raise PrepareError(
                f"device {each.id!r} belongs to {each.holder}, which the kubelet has missed",
                "create this pod again",
            )

    async def _have_the_checkpoint_written(self) -> None:
        checkpoint, clock = self._allocations.checkpoint, self._context.clock
        stale = checkpoint.revision()
        self._allocations.resend()
        with contextlib.suppress(TimeoutError):
            async with clock.timeout(_CALL_SECONDS):
                while checkpoint.revision() == stale:
                    await clock.sleep(_POLL_SECONDS)
        await self._allocations.catch_up()


@dataclass(eq=False)
class _Call:
    ids: Sequence[str]
    was_unlisted: bool


class RemovalDelay:
    """Kubelet 1.34 panics if an Allocate succeeds for a device that is not in its latest list.

    `allocateContainerResources` looks the device up after the call, for its NUMA nodes. The kubelet
    reads replies and lists side by side and confirms neither, so only time can order them.
    """

    def __init__(self, clock: Clock, is_listed: Callable[[str], bool]) -> None:
        self._clock = clock
        self._is_listed = is_listed
        self._calls: set[_Call] = set()
        self._settled_at: dict[str, float] = {}

    @contextlib.asynccontextmanager
    async def allocating(self, ids: Sequence[str]) -> AsyncIterator[None]:
        call = _Call(ids, not all(map(self._is_listed, ids)))
        self._calls.add(call)
        try:
            yield
            while call.was_unlisted:
                self._refuse_unlisted(ids)
                call.was_unlisted = False
                await self._clock.sleep(_SETTLING_SECONDS)
            self._settled_at |= dict.fromkeys(ids, self._clock.now() + _SETTLING_SECONDS)
        finally:
            self._calls.discard(call)

    def is_deciding(self, id_: str) -> bool:
        """An Allocate was sent for it in good faith, and will itself wait for its last holder."""
        return any(id_ in call.ids and not call.was_unlisted for call in self._calls)

    def pause_before_listing(self) -> float:
        """To be called at each change of the list. The seconds for which it must be held back."""
        for call in self._calls:
            call.was_unlisted |= not all(map(self._is_listed, call.ids))
        now = self._clock.now()
        self._settled_at = {id_: at for id_, at in self._settled_at.items() if at > now}
        pauses = (at - now for id_, at in self._settled_at.items() if not self._is_listed(id_))
        return max(pauses, default=0)

    def _refuse_unlisted(self, ids: Sequence[str]) -> None:
        for id_ in ids:
            if not self._is_listed(id_):
                raise PrepareError(
                    f"device {id_!r} is no longer on offer: it was unplugged, or is withheld",
                    "check the device, then create the pod again",
                )
