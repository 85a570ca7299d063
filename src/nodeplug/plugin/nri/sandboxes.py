"""What follows when a sandbox starts or stops, and catching up with what was missed."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from nodeplug._lib.host.backoff import Backoff
from nodeplug._lib.host.tasks import together
from nodeplug._lib.wire import nri
from nodeplug._lib.wire.messages import nri_pb2 as pb
from nodeplug.errors import NodeplugError, PrepareError, with_fix
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.cluster import Cluster
from nodeplug.plugin.hooks.operations import Superseded
from nodeplug.plugin.hooks.runner import HookTimeout
from nodeplug.plugin.nri.attacher import Attacher
from nodeplug.plugin.nri.attachments import AttachmentStore, ClaimLookup, Uses
from nodeplug.plugin.nri.driver import Sandbox
from nodeplug.plugin.observe.metrics import LATE_ATTACHMENTS

log = logging.getLogger(__name__)


_SHARE_OF_TIME_FOR_THE_API = 1 / 3
_API_SECONDS_WHEN_LATE = 5
_REQUIRE_THE_PLUGIN = "have the container runtime require this plugin, so that such pods wait"


class Sandboxes:
    """The runtime tells of every pod on the node. One without our claims is never failed."""

    def __init__(
        self,
        context: Context,
        cluster: Cluster,
        attacher: Attacher,
        lookup: ClaimLookup,
        attachments: AttachmentStore,
    ) -> None:
        self._context = context
        self._clock = context.clock
        self._cluster = cluster
        self._attacher = attacher
        self._lookup = lookup
        self._attachments = attachments
        self._running: dict[str, pb.PodSandbox] = {}  # by ID: those that may lack an `attach`
        self._ended: set[str] = set()  # the IDs of those that may be owed a `detach`
        self._heard: set[str] | None = None  # the IDs since connecting, until the second list
        self._news = asyncio.Event()
        context.metrics.add(LATE_ATTACHMENTS, amount=0)

    async def started(self, pod: pb.PodSandbox, deadline: float) -> None:
        self._hear(pod)
        uses = await self._uses([pod], _SHARE_OF_TIME_FOR_THE_API * (deadline - self._clock.now()))
        if uids := uses.claims[pod.uid]:
            try:
                sandbox = _sandbox(pod)
                await together(self._attacher.attach(uid, sandbox, deadline) for uid in uids)
            except NodeplugError as error:
                failure = _too_late(error) if isinstance(error, HookTimeout) else error
                log.warning("the sandbox of pod %s fails: %s", _title(pod), failure)
                await self.stopped(pod, deadline)
                raise failure from None
        if pod.uid in uses.doubts:
            self._running[pod.id] = pod
            self._news.set()

    async def stopped(self, pod: pb.PodSandbox, deadline: float) -> None:
        """The namespace goes once this returns. The runtime cannot be made to wait."""
        self._hear(pod)
        self._running.pop(pod.id, None)
        self._attacher.call_off(pod.id)
        try:
            async with self._clock.timeout(deadline - self._clock.now()):
                await self._detach(pod.id, deadline, urgent=True)
        except (NodeplugError, OSError, TimeoutError) as error:
            why = str(error) or "it takes too long"
            log.warning("pod %s is detached after its sandbox has stopped: %s", _title(pod), why)
            self._ended.add(pod.id)
            self._news.set()

    async def removed(self, pod: pb.PodSandbox, deadline: float) -> None:
        """Its namespace is gone, so the node's other pods need not wait for it a second time."""
        if pod.id not in self._ended:
            await self.stopped(pod, deadline)

    async def before_listing(self) -> Callable[[Sequence[pb.PodSandbox]], None]:
        # Read first: another instance may attach a sandbox that is newer than the list.
        attached = {a.sandbox.id for a in await asyncio.to_thread(self._attachments.read_all)}

        def on_listed(pods: Sequence[pb.PodSandbox]) -> None:
            # containerd lists a stopped sandbox too, without any namespace.
            self._running = {pod.id: pod for pod in pods if pod.linux.namespaces}
            self._ended = (self._ended | attached) - self._running.keys()
            self._heard = {pod.id for pod in pods}
            self._news.set()

        return on_listed

    async def may_have_missed(self) -> bool:
        return await asyncio.to_thread(self._lookup.has_unattached)

    def listed_again(self, pods: Sequence[pb.PodSandbox]) -> None:
        """Only those count of which nothing was heard, as an event may be newer than this list."""
        heard, self._heard = self._heard or (), None
        if missed := {pod.id: pod for pod in pods if pod.linux.namespaces and pod.id not in heard}:
            self._running |= missed
            self._ended -= missed.keys()
            self._news.set()

    def _hear(self, pod: pb.PodSandbox) -> None:
        if self._heard is not None:
            self._heard.add(pod.id)

    async def catch_up(self) -> NoReturn:
        backoff = Backoff(first=0.5, last=60)
        while True:
            behind = self._running or self._ended
            if await self._clock.wait(self._news, backoff.pause() if behind else None):
                backoff.reset()
            self._news.clear()
            # In this order, since a pod may be waiting for the link that another has left.
            await asyncio.gather(*map(self._detach_late, self._ended))
            if pods := list(self._running.values()):
                uses = await self._uses(pods, _API_SECONDS_WHEN_LATE)
                for why in set(uses.doubts.values()):
                    log.warning("pods may be running without a claim that they share: %s", why)
                await asyncio.gather(*(self._attach_late(pod, uses) for pod in pods))

    async def _attach_late(self, pod: pb.PodSandbox, uses: Uses) -> None:
        async def attach(uid: str) -> None:
            if pod.id not in self._running:
                return
            if await self._attacher.attach(uid, _sandbox(pod), self._context.dra_deadline()):
                self._context.metrics.add(LATE_ATTACHMENTS)
                cause = f"pod {_title(pod)} started without its network devices, and has them now"
                log.warning(with_fix(cause, _REQUIRE_THE_PLUGIN))

        try:
            await together(map(attach, uses.claims[pod.uid]))
        except Superseded:
            return
        except NodeplugError as error:
            log.error("pod %s runs without its network devices: %s", _title(pod), error)
            if _network_namespace(pod):
                return
        if pod.uid not in uses.doubts and self._running.get(pod.id) is pod:
            del self._running[pod.id]

    async def _detach_late(self, sandbox_id: str) -> None:
        try:
            await self._detach(sandbox_id, self._context.dra_deadline(), urgent=False)
        except (NodeplugError, OSError) as error:
            log.warning("cannot detach the sandbox %s yet: %s", sandbox_id, error)
        else:
            self._ended.discard(sandbox_id)

    async def _detach(self, sandbox_id: str, deadline: float, *, urgent: bool) -> None:
        await together(
            self._attacher.detach(attachment.claim, sandbox_id, deadline, urgent=urgent)
            for attachment in await asyncio.to_thread(self._attachments.read_all)
            if attachment.sandbox.id == sandbox_id
        )

    async def _uses(self, pods: Iterable[pb.PodSandbox], seconds: float) -> Uses:
        namespaces = {pod.uid: pod.namespace for pod in pods}
        return await self._lookup.uses(namespaces, self._cluster, self._clock, seconds)


def _sandbox(pod: pb.PodSandbox) -> Sandbox:
    if not (path := _network_namespace(pod)):
        raise PrepareError(
            "the pod is on the host's network, so it has no namespace to put a network device in",
            "remove hostNetwork from the pod, or remove its claim",
        )
    if not os.path.exists(path):
        raise PrepareError(
            f"the driver cannot see the pod's network namespace at {path}",
            f"mount {os.path.dirname(path)} there in the driver's container, "
            "with mountPropagation: HostToContainer",
        )
    return Sandbox(
        id=pod.id,
        network_namespace=path,
        pod_name=pod.name,
        pod_namespace=pod.namespace,
        pod_uid=pod.uid,
    )


def _network_namespace(pod: pb.PodSandbox) -> str:
    return next((each.path for each in pod.linux.namespaces if each.type == nri.NETWORK), "")


def _too_late(error: HookTimeout) -> HookTimeout:
    fix = (
        "wait for the kubelet's next sandbox; if this repeats, move slow work from attach to "
        "prepare, or raise Driver.parallel_hooks"
    )
    return HookTimeout(error.cause, fix)


def _title(pod: pb.PodSandbox) -> str:
    return f"{pod.namespace}/{pod.name}"
