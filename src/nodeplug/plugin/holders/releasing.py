"""Having the kubelet strike ended pods from its checkpoint.

It forgets them when it is asked for pod-resources, and writes that down when a device plugin next
sends its list. Neither alone will do.
"""

import logging
import math
import os
from collections.abc import Iterable

from nodeplug.host import layout
from nodeplug.host.locks import is_marked
from nodeplug.model.allocation import Allocation
from nodeplug.model.errors import with_fix
from nodeplug.model.names import full_name
from nodeplug.plugin.context import Context
from nodeplug.plugin.holders.ledger import Holdings
from nodeplug.wire import pod_resources
from nodeplug.wire.errors import RpcError

log = logging.getLogger(__name__)

_CALL_SECONDS = 5
_PATIENCE_SECONDS = 20  # a kubelet that starts opens this socket last
_RESEND_SECONDS = 60  # when nothing has changed: each list costs the kubelet a write to disk


def held_devices(allocations: Iterable[Allocation], domain: str) -> set[tuple[str, str]]:
    """The resources and IDs of those under the device plugin API."""
    return {
        (full_name(device.resource, domain), device.id)
        for allocation in allocations
        if allocation.api == "device-plugin"
        for device in allocation.devices
    }


class Releaser:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._ledger = context.ledger
        self._socket = context.settings.kubelet_root / layout.POD_RESOURCES_SOCKET
        self._asked_at = self._resent_at = -math.inf
        self._asked_about: set[str] = set()
        self._resent_for: object = None
        self._silent_since: float | None = None

    async def ask_if_due(self, holdings: Holdings, seconds: float) -> None:
        context, ledger, domain = self._context, self._ledger, self._context.driver.name
        offered = {offer.name for offer in context.inventory.current.offers("device-plugin")}
        foreign = {name for name, _ in held_devices(holdings.all, domain)} - offered
        foreign = foreign if ledger.in_use else set()
        if context.clock.now() < self._asked_at + seconds and foreign <= self._asked_about:
            return
        self._asked_at, self._asked_about = context.clock.now(), foreign
        held = held_devices([*holdings.ours, *ledger.findings.awaited], domain)
        served: set[str] = set()
        try:
            os.stat(self._socket)
            if held and not is_marked(context.settings.plugin_directory):
                await self._release(held)
            if foreign:
                served = foreign & await self._with_running_plugins()
            self._silent_since = None
        except OSError as error:
            self._unanswered(str(error.strerror))
        except RpcError as error:
            self._unanswered(error.code.name)
        if served != ledger.served_by_others:
            ledger.served_by_others = frozenset(served)
            context.driver.rescan()

    async def _release(self, held: set[tuple[str, str]]) -> None:
        reply = await pod_resources.list_pods(self._socket, _CALL_SECONDS)
        pods = {(pod.namespace, pod.name) for pod in reply.pod_resources}
        unlisted = held - pod_resources.holders(reply).keys()  # the checkpoint tells which ended
        now, state = self._context.clock.now(), (pods, unlisted, self._ledger.resends.copy())
        if unlisted and (state != self._resent_for or now > self._resent_at + _RESEND_SECONDS):
            self._resent_at = now
            for resend in self._ledger.resends:
                resend()
        self._resent_for = state

    async def _with_running_plugins(self) -> set[str]:
        try:
            return await pod_resources.resources_with_devices(self._socket, _CALL_SECONDS)
        except RpcError as error:
            log.debug("taking no other device plugin for running: %s", error)
            return set()

    def _unanswered(self, reason: str) -> None:
        now = self._context.clock.now()
        kubelet = self._context.settings.plugin_directory / layout.KUBELET_SOCKET
        if self._silent_since is None:
            self._silent_since = now
        elif now > self._silent_since + _PATIENCE_SECONDS and os.path.exists(kubelet):
            self._silent_since = math.inf
            log.log(
                logging.WARNING if self._ledger.in_use else logging.INFO,
                "%s",
                with_fix(
                    f"cannot ask the kubelet at {self._socket} ({reason}), so a pod that has ended "
                    "may go on counting as a holder, and claims may go unseen",
                    "mount the kubelet's pod-resources directory, and see that --kubelet-root is "
                    "its --root-dir. To release a device by hand, start any pod on this node that "
                    "gets a device from a device plugin",
                ),
            )
