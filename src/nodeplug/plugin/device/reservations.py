"""Guards against a fault of the kubelet that gives one device to two pods.

It needs a pod to end during an Allocate, and somebody to call `pod_resources.list_pods`. So
nodeplug lists no pods meanwhile. Other programs do, so a driver whose Allocate takes time checks
that each device is free.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence

from nodeplug.host import layout
from nodeplug.host.locks import marking
from nodeplug.model.errors import PrepareError
from nodeplug.plugin.context import Context
from nodeplug.plugin.device.held import checkpoint_revision
from nodeplug.plugin.holders.releasing import held_devices
from nodeplug.plugin.hooks.driver import defines
from nodeplug.wire import pod_resources
from nodeplug.wire.errors import RpcError

log = logging.getLogger(__name__)

_CALL_SECONDS = 2
_POLL_SECONDS = 0.002


class Reservations:
    def __init__(self, context: Context, resource: str) -> None:
        self._context = context
        self._resource = resource

    @contextlib.asynccontextmanager
    async def allocating(self, ids: Sequence[str]) -> AsyncIterator[None]:
        driver = self._context.driver
        with marking(self._context.settings.plugin_directory):
            takes_time = defines(driver, "prepare") or defines(driver, "reset")
            if takes_time and not await self._are_free_in_fresh_checkpoint(ids):
                await self._refuse_held(ids)
            yield

    async def _are_free_in_fresh_checkpoint(self, ids: Sequence[str]) -> bool:
        """It names pods that have ended, until a list from us has the kubelet write it again."""
        context = self._context
        with contextlib.suppress(TimeoutError, OSError):
            async with context.clock.timeout(_CALL_SECONDS):
                if await self._are_free_in_checkpoint(ids):
                    return True
                stale = checkpoint_revision(context.settings)
                for resend in context.ledger.resends:
                    resend()
                while checkpoint_revision(context.settings) == stale:
                    await context.clock.sleep(_POLL_SECONDS)
                return await self._are_free_in_checkpoint(ids)
        return False

    async def _are_free_in_checkpoint(self, ids: Sequence[str]) -> bool:
        holdings = await asyncio.to_thread(self._context.ledger.read)
        held = held_devices(holdings.all, self._context.driver.name)
        return not holdings.unknown and held.isdisjoint((self._resource, id_) for id_ in ids)

    async def _refuse_held(self, ids: Sequence[str]) -> None:
        """The last resort, as it lists pods. A failed Allocate has the kubelet count anew.

        The list omits init containers, whose devices their own pod may rightly get again.
        """
        socket = self._context.settings.kubelet_root / layout.POD_RESOURCES_SOCKET
        try:
            holders = pod_resources.holders(await pod_resources.list_pods(socket, _CALL_SECONDS))
        except (OSError, RpcError) as error:
            log.warning("trusting the kubelet that %s is free: %s", ", ".join(ids), error)
            return
        for id_ in ids:
            if pod := holders.get((self._resource, id_)):
                raise PrepareError(
                    f"device {id_!r} belongs to the pod {pod}, which the kubelet has missed",
                    "create this pod again",
                )
