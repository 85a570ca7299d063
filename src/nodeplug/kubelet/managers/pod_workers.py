"""A pod's way through the kubelet: one queue for admission, then a worker of its own.

Admission allocates device plugins' devices, one pod at a time, and a rejection is final. A worker
prepares claims and starts containers, and retries. At the pod's end it stops them, and only then
unprepares the claims.
"""

import asyncio

from nodeplug._lib.kube import releases
from nodeplug.kubelet.errors import Failure
from nodeplug.kubelet.managers.context import KubeletContext
from nodeplug.kubelet.managers.device_manager import DeviceManager
from nodeplug.kubelet.managers.dra_manager import DraManager
from nodeplug.kubelet.pods import Container, Pod
from nodeplug.kubelet.runtime.cri import create_container, inject_cdi_devices

_SYNC_SECONDS = 60
_BACKOFF_SECONDS = 10
UNPREPARE_FAILED = "FailedUnprepareDynamicResources"  # our name: the real kubelet only logs it


class PodWorkers:
    def __init__(
        self, context: KubeletContext, devices: DeviceManager, dra: DraManager | None
    ) -> None:
        self.admitted: set[str] = set()
        self._context = context
        self._devices = devices
        self._dra = dra
        self._queue: asyncio.Queue[Pod] = asyncio.Queue()
        self._wakers: dict[str, asyncio.Event] = {}
        # The node's pods are admitted again, after a pause unless all their containers run.
        waiting = [pod for pod in context.pods.values() if pod.active or pod.deleted]
        self._pauses = not all(c.running for pod in waiting for c in pod.containers.values())
        for pod in waiting:
            self.add(pod)

    def start(self) -> None:
        self._context.tasks.spawn(self._admit_all())

    def add(self, pod: Pod) -> None:
        self._queue.put_nowait(pod)

    def wake(self, pod: Pod) -> None:
        """Sync the pod now, as any update of it makes the kubelet do."""
        if waker := self._wakers.get(pod.uid):
            waker.set()
        elif not pod.active and pod.deleted:
            self._spawn_worker(pod)

    async def _admit_all(self) -> None:
        if self._pauses:
            await self._context.before_first_admission()
        while True:
            pod = await self._queue.get()
            # Even a rejected pod needs a worker to remove it, and admission may outlast a deletion.
            if pod.ending or await self._admit(pod) or pod.ending:
                self._spawn_worker(pod)

    async def _admit(self, pod: Pod) -> bool:
        try:
            await self._devices.admit(pod)
        except Failure as failure:
            message = f"Allocate failed due to {failure}, which is unexpected"
            return self._reject(pod, "UnexpectedAdmissionError", message)
        for name, count in pod.demand.items():
            if name in self._context.advertised and not self._devices.manages(name):
                figures = f"requested: {count}, used: 0, capacity: 0"
                message = f"Node didn't have enough resource: {name}, {figures}"
                return self._reject(pod, f"OutOf{name}", message)
        self.admitted.add(pod.uid)
        return True

    def _reject(self, pod: Pod, reason: str, message: str) -> bool:
        says_so = self._context.version.has(releases.SAYS_POD_WAS_REJECTED)
        pod.phase = "Failed"
        pod.stop_containers()
        self._report(pod, reason, f"Pod was rejected: {message}" if says_so else f"Pod {message}")
        return False

    def _spawn_worker(self, pod: Pod) -> None:
        if pod.uid not in self._wakers:
            self._wakers[pod.uid] = asyncio.Event()
            self._context.tasks.spawn(self._work(pod, self._wakers[pod.uid]))

    async def _work(self, pod: Pod, waker: asyncio.Event) -> None:
        clock = self._context.clock
        while not pod.ending:
            waker.clear()
            await clock.wait(waker, await self._sync(pod))
        while pod.uid in self._context.terminating:
            waker.clear()
            await waker.wait()
        pod.stop_containers()
        await self._context.nri.stop_sandbox(pod)
        waker.clear()
        while not await self._unprepare(pod):
            await clock.wait(waker, _BACKOFF_SECONDS)
            waker.clear()
        self.admitted.discard(pod.uid)
        await self._context.release_pod(pod)
        del self._wakers[pod.uid]

    async def _sync(self, pod: Pod) -> float | None:
        """Start what is not running. Returns the seconds to the next attempt, if one is needed."""
        pod.reason = pod.message = ""
        stopped = [
            container
            for container in pod.spec
            if not pod.containers[container.name].running and container.name not in pod.initialized
        ]
        if self._dra and pod.claims and not pod.has_sandbox:
            try:
                await self._dra.prepare(pod)
            except Failure as failure:
                message = f"Failed to prepare dynamic resources: {failure}"
                self._report(pod, "FailedPrepareDynamicResources", message)
                return _SYNC_SECONDS  # it does not count as a failed sync, so no early retry
        if not pod.has_sandbox:
            try:
                await self._context.nri.run_sandbox(pod)
            except Failure as failure:
                message = f"Failed to create pod sandbox: {failure}"
                self._report(pod, "FailedCreatePodSandBox", message)
                return _BACKOFF_SECONDS
        pod.has_sandbox = True
        for container in stopped:
            if pod.ending or not await self._start_container(pod, container):
                return _BACKOFF_SECONDS
        if stopped:
            pod.phase = "Running"
            self._report(pod)
        return None

    async def _start_container(self, pod: Pod, container: Container) -> bool:
        context, reason = self._context, "CreateContainerConfigError"
        try:
            prepared = self._dra.devices(container) if self._dra else {}
            await self._devices.pre_start(pod, container)
            reason = "CreateContainerError"
            held = self._devices.assignments(pod, container).values()
            state = create_container(held, prepared, context.version)
            if state.cdi_devices and context.runtime.cdi:
                inject_cdi_devices(state, context.cdi_directory, context.host_root)
        except Failure as failure:
            self._report(pod, reason, str(failure))
            return False
        state.running = not container.init
        pod.containers[container.name] = state
        if container.init:
            pod.initialized.add(container.name)
        return True

    async def _unprepare(self, pod: Pod) -> bool:
        if pod.phase != "Failed":
            pod.reason = pod.message = ""
        try:
            if self._dra and pod.claims:
                await self._dra.unprepare(pod.uid)
        except Failure as failure:
            self._report(pod, UNPREPARE_FAILED, str(failure))
            return False
        return True

    def _report(self, pod: Pod, reason: str = "", message: str = "") -> None:
        pod.reason, pod.message = reason, message
        self._context.journal.emit(
            "pod", message=f"{pod.name} {reason or pod.phase}", error=message
        )
