"""The device manager: which container gets which devices, and the calls that go with that.

As upstream's ManagerImpl, it keeps two accounts: the pods' entries (`podDevices`), written once
Allocate has answered, and the devices in use (`allocatedDevices`), reserved when they are picked.
Rebuilding the second from the first during an Allocate loses that reservation, and the device can
then go to a second pod (kubernetes#137534).
"""

import contextlib
from collections.abc import Callable, Collection, Iterator

from nodeplug._lib.host import layout
from nodeplug._lib.kube import releases
from nodeplug._lib.kube.checkpoints import NO_NUMA_NODE, Assignment, DeviceData
from nodeplug._lib.wire.errors import RpcError
from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from nodeplug._lib.wire.methods import ALLOCATE, GET_PREFERRED_ALLOCATION, PRE_START_CONTAINER
from nodeplug.kubelet.errors import Failure
from nodeplug.kubelet.managers import checkpoints
from nodeplug.kubelet.managers.context import KubeletContext
from nodeplug.kubelet.managers.device_plugins import DevicePlugins, ResourceState
from nodeplug.kubelet.pods import Container, Pod

_PRE_START_SECONDS = 30


class DeviceManager:
    def __init__(self, context: KubeletContext, on_change: Callable[[], object]) -> None:
        self.plugins = DevicePlugins(context, self._capacity_changed)
        self._version = context.version
        self._active_pods = context.active_pods
        self._on_change = on_change
        self._checkpoint = context.plugin_directory / layout.DEVICE_CHECKPOINT
        saved = checkpoints.load_devices(self._checkpoint)
        self._assignments = saved.pod_device_entries
        self._reserved: set[tuple[str, str]] = set()  # for the Allocate that is under way
        self._allocated = self._count_allocated()
        for name in saved.registered_devices:
            self.plugins.restore(name)

    def assignments(self, pod: Pod, container: Container) -> dict[str, Assignment]:
        return {
            held.resource_name: held
            for held in self._assignments
            if (held.pod_uid, held.container_name) == (pod.uid, container.name)
        }

    def manages(self, name: str) -> bool:
        """The kubelet leaves a resource that it never heard of to others, and admits the pod."""
        return name in self.plugins.counted or any(
            held.resource_name == name for held in self._assignments
        )

    def update_allocated_devices(self) -> None:
        """Free the devices of pods that have ended. No call tells a plugin of that."""
        active = self._active_pods()
        if any(held.pod_uid not in active for held in self._assignments):
            self._assignments = [held for held in self._assignments if held.pod_uid in active]
            self._allocated = self._count_allocated()

    async def admit(self, pod: Pod) -> None:
        """No call here has a deadline, so a plugin that hangs stops all admission."""
        reusable: dict[str, set[str]] = {}  # what finished init containers leave behind
        for container in pod.spec:
            for name, count in container.resources.items():
                if not self.manages(name):
                    continue
                self.update_allocated_devices()
                spare = reusable.setdefault(name, set())
                if self._needs_allocation(pod, container, name):
                    ids = await self._pick(self.plugins.resources[name], count, spare, pod.numa)
                    with self._reserving(name, ids):
                        await self._allocate(pod, container, name, ids)
                held = self.assignments(pod, container).get(name)
                change = spare.update if container.init else spare.difference_update
                change(held.ids if held else ())

    async def pre_start(self, pod: Pod, container: Container) -> None:
        for name, held in self.assignments(pod, container).items():
            if not (resource := self.plugins.resources.get(name)):
                raise Failure(f"endpoint not found in cache for a registered resource: {name}")
            if resource.options.pre_start_required:
                request = pb.PreStartContainerRequest(devices_ids=held.ids)
                try:
                    connection = self.plugins.connection(name)
                    await connection.call(PRE_START_CONTAINER, request, _PRE_START_SECONDS)
                except (Failure, RpcError) as error:
                    raise Failure(
                        f"device plugin PreStartContainer rpc failed with err: {error}"
                    ) from None

    def _count_allocated(self) -> set[tuple[str, str]]:
        """By resource and ID."""
        held = {(each.resource_name, id) for each in self._assignments for id in each.ids}
        return held | self._reserved

    @contextlib.contextmanager
    def _reserving(self, name: str, ids: list[str]) -> Iterator[None]:
        picked = {(name, id) for id in ids}
        self._allocated |= picked
        if self._version.has(releases.KEEPS_RESERVATIONS):
            self._reserved = picked
        try:
            yield
        except Failure:
            self._reserved = set()
            self._allocated = self._count_allocated()
            raise
        self._reserved = set()

    def _needs_allocation(self, pod: Pod, container: Container, name: str) -> bool:
        held = self.assignments(pod, container).get(name)
        strict = self._version.has(releases.CHECKS_HEALTH_AT_ADMISSION)
        # An init container that has ended does not count as running, in the real kubelet either.
        if pod.containers[container.name].running if strict else held:
            return False
        if name not in self.plugins.counted:
            raise Failure(f"cannot allocate unregistered device {name}")
        healthy = self.plugins.resources[name].healthy
        if strict and not healthy:
            raise Failure(f"no healthy devices present; cannot allocate unhealthy devices {name}")
        if held and not set(held.ids) <= set(healthy):
            raise Failure(
                "previously allocated devices are no longer healthy; "
                f"cannot allocate unhealthy devices {name}"
            )
        return held is None

    async def _pick(
        self, resource: ResourceState, count: int, reusable: set[str], numa: Collection[int]
    ) -> list[str]:
        """Devices left by init containers, then those on the pod's NUMA nodes, then any."""
        chosen = sorted(reusable)[:count]
        needed = count - len(chosen)
        if not needed:
            return chosen
        free = [id for id in resource.healthy if (resource.name, id) not in self._allocated]
        if len(free) < needed:
            raise Failure(
                f"requested number of devices unavailable for {resource.name}. "
                f"Requested: {needed}, Available: {len(free)}"
            )
        aligned = [id for id in free if any(node in numa for node in resource.devices[id].numa)]
        if len(aligned) > needed:
            free = aligned
        else:
            chosen += aligned
            free = sorted(set(free).difference(aligned))
            if numa:  # devices on another node go before those on none
                free.sort(key=lambda id: not resource.devices[id].numa)
        if len(chosen) == count:
            return chosen
        preferred = await self._preference(resource, free, chosen, count)
        free.sort(key=lambda id: id not in preferred)
        return (chosen + free)[:count]

    async def _preference(
        self, resource: ResourceState, free: list[str], chosen: list[str], count: int
    ) -> set[str]:
        if not resource.options.get_preferred_allocation_available:
            return set()
        request = pb.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=chosen + free, must_include_deviceIDs=chosen, allocation_size=count
        )
        try:
            connection = self.plugins.connection(resource.name)
            response = await connection.call(GET_PREFERRED_ALLOCATION, request)
        except (Failure, RpcError) as error:
            raise Failure(
                f"device plugin GetPreferredAllocation rpc failed with err: {error}"
            ) from None
        return {id for answer in response.container_responses[:1] for id in answer.deviceIDs}

    async def _allocate(self, pod: Pod, container: Container, name: str, ids: list[str]) -> None:
        if not (resource := self.plugins.resources.get(name)):
            raise Failure(f"unknown Device Plugin {name}")
        request = pb.AllocateRequest()
        request.container_requests.add(devices_ids=ids)
        try:
            response = await self.plugins.connection(name).call(ALLOCATE, request)
        except RpcError as error:
            raise Failure(str(error)) from None
        if not response.container_responses:
            shown = self._version.has(releases.PRINTS_EMPTY_MESSAGES)
            empty = "&AllocateResponse{ContainerResponses:[]*ContainerAllocateResponse{},}"
            raise Failure(f"no containers return in allocation response {empty if shown else ''}")
        by_node: dict[int, list[str]] = {}
        for id in ids:
            device = resource.devices.get(id)
            for node in device.numa if device and device.numa else [NO_NUMA_NODE]:
                by_node.setdefault(node, []).append(id)
        answer = response.container_responses[0].SerializeToString()
        self._assignments.append(
            Assignment(
                pod_uid=pod.uid,
                container_name=container.name,
                resource_name=name,
                by_numa_node=by_node,
                response=answer,
            )
        )
        self._save()

    def _capacity_changed(self) -> None:
        self._save()
        self._on_change()

    def _save(self) -> None:
        registered = {name: self.plugins.resources[name].healthy for name in self.plugins.counted}
        data = DeviceData(self._assignments, registered)
        checkpoints.save_devices(self._checkpoint, data)
