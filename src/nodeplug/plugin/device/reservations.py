"""Guards against a fault of the kubelet that gives one device to two pods.

It needs a pod to end during an Allocate, and somebody to call `pod_resources.list_pods`. So
nodeplug lists no pods meanwhile. Other programs do, so later Allocates are checked too.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence

from nodeplug.host import layout
from nodeplug.host.locks import marking
from nodeplug.model.errors import PrepareError
from nodeplug.plugin.context import Context
from nodeplug.plugin.holders.releasing import held_devices
from nodeplug.plugin.hooks.driver import defines
from nodeplug.wire import pod_resources
from nodeplug.wire.errors import RpcError

log = logging.getLogger(__name__)

_QUICK_SECONDS = 0.05  # too short for both to happen but by rare chance, so it earns no check
_CALL_SECONDS = 2


class Reservations:
    def __init__(self, context: Context, resource: str) -> None:
        self._context = context
        self._resource = resource
        self._doubtful: set[str] = set()
        self._knows_the_past = not defines(context.driver, "prepare")

    @contextlib.asynccontextmanager
    async def allocating(self, ids: Sequence[str]) -> AsyncIterator[None]:
        clock = self._context.clock
        with marking(self._context.settings.plugin_directory):
            began = clock.now()
            if not self._knows_the_past:
                await self._doubt_held(ids)
            if not self._doubtful.isdisjoint(ids):
                await self._refuse_held(ids)
            yield
            if clock.now() - began > _QUICK_SECONDS:
                self._doubtful.update(ids)

    async def _doubt_held(self, asked_for: Sequence[str]) -> None:
        """An earlier instance may have been slow with any device in the kubelet's checkpoint."""
        context = self._context
        with contextlib.suppress(TimeoutError):
            async with context.clock.timeout(_CALL_SECONDS):
                holdings = await asyncio.to_thread(context.ledger.read)
            held = held_devices(holdings.all, context.driver.name)
            self._doubtful.update(id_ for name, id_ in held if name == self._resource)
            self._knows_the_past = not holdings.unknown
        if not self._knows_the_past:
            self._doubtful.update(asked_for)

    async def _refuse_held(self, ids: Sequence[str]) -> None:
        """A failed Allocate also has the kubelet count its devices anew.

        The list omits init containers, whose devices their own pod may rightly get again.
        """
        socket = self._context.settings.kubelet_root / layout.POD_RESOURCES_SOCKET
        self._doubtful.update(ids)  # for good, since this listing can set the fault off too
        try:
            holders = pod_resources.holders(await pod_resources.list_pods(socket, _CALL_SECONDS))
        except (OSError, RpcError) as error:
            log.warning("trusting the kubelet that %s is free: %s", ", ".join(ids), error)
            if isinstance(error, OSError):  # so nothing was listed
                self._doubtful.difference_update(ids)
            return
        for id_ in ids:
            if pod := holders.get((self._resource, id_)):
                raise PrepareError(
                    f"device {id_!r} belongs to the pod {pod}, which the kubelet has missed",
                    "create this pod again",
                )
