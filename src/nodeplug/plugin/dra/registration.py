"""The registration service, through which a kubelet's plugin watcher finds the driver."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from nodeplug._lib.host.events import FileEvents
from nodeplug._lib.host.files import remove
from nodeplug._lib.kube.objects import at
from nodeplug._lib.kube.releases import DEFAULT_MINOR, KEEPS_SEVERAL_ENDPOINTS, minor_of
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.messages import registration_pb2 as registration
from nodeplug._lib.wire.server import Route, unary
from nodeplug.errors import NodeplugError, Reason, with_fix
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.cluster import Cluster
from nodeplug.plugin.observe.status import refusal
from nodeplug.plugin.sockets import remove_dead_sockets

log = logging.getLogger(__name__)

STATUS_KEY = "dra registration"

_PATIENCE_SECONDS = 15
_OVERLAP_SECONDS = 1  # a death makes no file event


class DriverRegistration:
    """The DRA service shares the registration socket.

    So GetInfo needs no endpoint, which would have to be a path as the host sees it.
    """

    def __init__(
        self,
        context: Context,
        path: Path,
        on_verdict: Callable[[bool], None],
        *,
        reports_health: bool = True,
    ) -> None:
        self._services = [*methods.PREPARE, *(methods.WATCH_HEALTH if reports_health else ())]
        self._context = context
        self._path = path
        self._on_verdict = on_verdict
        self._answered = asyncio.Event()
        self.wait_for_kubelet()

    def routes(self) -> list[Route]:
        return [
            unary(methods.GET_INFO, self._get_info),
            unary(methods.NOTIFY_REGISTRATION_STATUS, self._notified),
        ]

    def wait_for_kubelet(self) -> None:
        cause = f"waiting for the kubelet to register the driver from {self._path.parent}"
        self._context.status.set(STATUS_KEY, Reason("unregistered", cause))

    async def warn_if_unnoticed(self) -> None:
        if not await self._context.clock.wait(self._answered, _PATIENCE_SECONDS):
            fix = "see that the kubelet runs, and that --kubelet-root is its --root-dir"
            cause = f"no kubelet has called on {self._path}"
            log.warning(with_fix(cause, f"{fix}; `nodeplug doctor` finds out"))

    async def outlive_others(self, cluster: Cluster, node: str) -> NoReturn:
        """Stay reachable when another instance of the driver goes.

        Kubelet 1.33 calls the newest instance for as long as its socket exists, even a dead one.
        Kubelet 1.32 forgets a driver when any instance leaves, and tells none of the rest.
        """
        pattern = self._path.name[: -len("??????.sock")] + "??????.sock"
        changed, others = asyncio.Event(), set[Path]()
        with contextlib.closing(FileEvents(changed.set)) as events:
            await events.follow([self._path.with_name(pattern)])
            while True:
                changed.clear()
                before, others = others, await asyncio.to_thread(self._sweep_others, pattern)
                if before and not others and await _forgets_all_instances(cluster, node):
                    remove(self._path)  # we then listen again, which registers us anew
                await self._context.clock.wait(changed, _OVERLAP_SECONDS if others else None)

    def _sweep_others(self, pattern: str) -> set[Path]:
        """Returns those that there were, dead or alive."""
        remove_dead_sockets(others := {*self._path.parent.glob(pattern)} - {self._path})
        return others

    async def _get_info(self, request: registration.InfoRequest) -> registration.PluginInfo:
        return registration.PluginInfo(
            type="DRAPlugin",
            name=self._context.driver.name,
            supported_versions=self._services,
        )

    async def _notified(
        self, verdict: registration.RegistrationStatus
    ) -> registration.RegistrationStatusResponse:
        self._answered.set()
        if verdict.plugin_registered:
            self._context.status.set(STATUS_KEY, None)
            log.info("registered with the kubelet as DRA driver %s", self._context.driver.name)
        else:
            reason = refusal("the driver", verdict.error)
            if self._context.status.set(STATUS_KEY, reason):
                log.error("%s", reason)
        self._on_verdict(verdict.plugin_registered)
        return registration.RegistrationStatusResponse()


async def _forgets_all_instances(cluster: Cluster, node: str) -> bool:
    try:
        version = at(await cluster.node(node), "status", "nodeInfo", "kubeletVersion")
    except NodeplugError:
        return True  # registering again is harmless, and staying forgotten is not
    return (minor_of(str(version)) or DEFAULT_MINOR) not in KEEPS_SEVERAL_ENDPOINTS
