"""One run of the kubelet, from start to stop, and the pod-resources service that it offers.

That service tells monitoring agents who holds which device. Its List is no mere read: it calls the
device manager's UpdateAllocatedDevices, which forgets the pods that have ended.
"""

import asyncio
import contextlib
from collections.abc import Collection
from pathlib import Path

from nodeplug._lib.host import layout
from nodeplug._lib.host.files import remove
from nodeplug._lib.kube import releases
from nodeplug._lib.kube.checkpoints import NO_NUMA_NODE
from nodeplug._lib.wire import server, sockets
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import podresources_pb2 as pb
from nodeplug._lib.wire.methods import (
    GET_ALLOCATABLE_RESOURCES,
    GET_POD_RESOURCES,
    LIST_POD_RESOURCES,
    REGISTER,
)
from nodeplug.kubelet.apiserver import ApiError, ApiServer
from nodeplug.kubelet.managers.context import KubeletContext
from nodeplug.kubelet.managers.device_manager import DeviceManager
from nodeplug.kubelet.managers.dra_manager import DraManager
from nodeplug.kubelet.managers.plugin_watcher import Handler, PluginWatcher
from nodeplug.kubelet.managers.pod_workers import PodWorkers
from nodeplug.kubelet.pods import Container, Pod

_STATUS_RETRY_SECONDS = 10
_NOTICE_SECONDS = 1


class PodResources:
    def __init__(
        self,
        context: KubeletContext,
        devices: DeviceManager,
        dra: DraManager | None,
        admitted: Collection[str],
    ) -> None:
        self._version = version = context.version
        self._journal = context.journal
        self._devices = devices
        self._dra = dra if version.has(releases.LISTS_CLAIMS_IN_POD_RESOURCES) else None
        self._pods = context.pods.values()
        self._admitted = admitted
        self.routes = [
            server.unary(LIST_POD_RESOURCES, self._list),
            server.unary(GET_ALLOCATABLE_RESOURCES, self._allocatable),
        ]
        if version.has(releases.KNOWS_POD_RESOURCES_GET):
            self.routes.append(server.unary(GET_POD_RESOURCES, self._get))

    async def _list(self, request: pb.ListPodResourcesRequest) -> pb.ListPodResourcesResponse:
        self._devices.update_allocated_devices()
        self._journal.emit("pod-resources", call=LIST_POD_RESOURCES.name)
        listed = [self._pod(pod) for pod in self._pods if pod.uid in self._admitted]
        return pb.ListPodResourcesResponse(pod_resources=listed)

    async def _get(self, request: pb.GetPodResourcesRequest) -> pb.GetPodResourcesResponse:
        if not self._version.has(releases.ANSWERS_POD_RESOURCES_GET):
            raise RpcError(Code.UNKNOWN, "PodResources API Get method disabled")
        name, namespace = request.pod_name, request.pod_namespace
        for pod in self._pods:  # unlike List, also a pod that was rejected
            if (pod.name, pod.namespace) == (name, namespace):
                return pb.GetPodResourcesResponse(pod_resources=self._pod(pod))
        raise RpcError(Code.UNKNOWN, f"pod {name} in namespace {namespace} not found")

    async def _allocatable(
        self, request: pb.AllocatableResourcesRequest
    ) -> pb.AllocatableResourcesResponse:
        return pb.AllocatableResourcesResponse(
            devices=[
                _devices(resource.name, id, node)
                for resource in self._devices.plugins.resources.values()
                for id in resource.healthy
                for node in resource.devices[id].numa or [NO_NUMA_NODE]
            ]
        )

    def _pod(self, pod: Pod) -> pb.PodResources:
        """Ordinary init containers are left out, even while they hold a device."""
        containers = [self._container(pod, each) for each in pod.spec if not each.init]
        return pb.PodResources(name=pod.name, namespace=pod.namespace, containers=containers)

    def _container(self, pod: Pod, container: Container) -> pb.ContainerResources:
        entry = pb.ContainerResources(name=container.name)
        for name, held in self._devices.assignments(pod, container).items():
            for node, ids in held.by_numa_node.items():
                entry.devices.extend(_devices(name, id, node) for id in ids)
        for claim, _ in container.uses:
            if self._dra and (record := self._dra.record(claim)):
                listed = entry.dynamic_resources.add(
                    claim_name=claim.name, claim_namespace=claim.namespace
                )
                listed.claim_resources.extend(
                    pb.ClaimResource(
                        cdi_devices=[pb.CDIDevice(name=name) for name in device.cdi_device_ids],
                        driver_name=driver,
                        pool_name=device.pool_name,
                        device_name=device.device_name,
                        share_id=device.share_id,
                    )
                    for driver, state in record.drivers.items()
                    for device in state.devices
                )
        return entry


def _devices(resource: str, id: str, node: int) -> pb.ContainerDevices:
    topology = None if node == NO_NUMA_NODE else pb.TopologyInfo(nodes=[pb.NUMANode(ID=node)])
    return pb.ContainerDevices(resource_name=resource, device_ids=[id], topology=topology)


class KubeletRun:
    def __init__(self, context: KubeletContext) -> None:
        self._context = context
        self._capacity_changed = asyncio.Event()
        self._servers: list[server.Server] = []
        self._watcher: PluginWatcher | None = None
        self.dra = DraManager(context, context.api) if context.dra and context.api else None
        self.devices = DeviceManager(context, self._capacity_changed.set)
        self.workers = PodWorkers(context, self.devices, self.dra)

    async def start(self) -> None:
        context = self._context
        handlers: dict[str, Handler] = {"DevicePlugin": self.devices.plugins}
        if self.dra:
            handlers["DRAPlugin"] = self.dra.plugins
            await self.dra.plugins.wiper.wipe_all()
            context.tasks.spawn(self.dra.reconcile())
        context.tasks.spawn(self._publish_capacity())
        listing = PodResources(context, self.devices, self.dra, self.workers.admitted)
        pod_resources = context.root / layout.POD_RESOURCES_SOCKET
        self._servers.append(await server.Server.start(pod_resources, listing.routes))
        self._clear_plugin_directory()
        register = server.unary(REGISTER, self.devices.plugins.handle_register)
        socket = context.plugin_directory / layout.KUBELET_SOCKET
        self._servers.append(await server.Server.start(socket, [register]))
        self._watcher = PluginWatcher(context, handlers)
        self.workers.start()

    async def stop(self) -> None:
        """As abrupt as the real one's exit: calls are cut off, and its sockets stay behind."""
        if self._watcher:
            self._watcher.close()
        for each in self._servers:
            await each.stop(unlink=False)
        await self._context.tasks.close()
        await self.devices.plugins.close()
        if self.dra:
            await self.dra.plugins.close()

    async def drop_connections(self) -> None:
        await self.devices.plugins.drop_connections()
        if self.dra:
            await self.dra.plugins.drop_connections()

    async def catch_up(self) -> None:
        """Notice plugins that have just gone, so that their timers start before the clock moves."""
        if self._watcher:
            self._watcher.look()
        gone = {
            path
            for path in self._connected_sockets()
            if sockets.probe(path) is not sockets.State.LISTENING
        }
        with contextlib.suppress(TimeoutError):  # a connection can outlive its socket
            async with asyncio.timeout(_NOTICE_SECONDS):
                while gone & self._connected_sockets():
                    await asyncio.sleep(0.001)

    def _connected_sockets(self) -> set[Path]:
        resources = self.devices.plugins.resources.values()
        paths = {each.endpoint for each in resources if each.connected and each.endpoint}
        if self.dra and self._context.version.has(releases.MONITORS_CONNECTIONS):
            for driver in self.dra.plugins.drivers.values():
                paths |= {each.path for each in driver.endpoints if each.connected}
        return paths

    def _clear_plugin_directory(self) -> None:
        """A device plugin learns of a new kubelet by losing its socket."""
        spares_files = self._context.version.has(releases.SPARES_FILES_AT_START)
        for path in self._context.plugin_directory.iterdir():
            doomed = path.is_socket() if spares_files else not path.is_dir()
            if doomed and path.name != layout.DEVICE_CHECKPOINT:
                remove(path)

    async def _publish_capacity(self) -> None:
        """A resource that is dropped stays on the Node, at zero."""
        api, written = self._context.api, None
        while True:
            self._capacity_changed.clear()
            plugins = self.devices.plugins
            self._context.advertised.update(plugins.counted)
            counts = dict.fromkeys(self._context.advertised, (0, 0))
            counts |= {
                name: (plugins.resources[name].capacity, plugins.resources[name].allocatable)
                for name in plugins.counted
            }
            if api and counts != written:
                with contextlib.suppress(ApiError):
                    await self._write_node_status(api, counts)
                    written = counts
            retry = _STATUS_RETRY_SECONDS if api and counts != written else None
            await self._context.clock.wait(self._capacity_changed, retry)

    async def _write_node_status(self, api: ApiServer, counts: dict[str, tuple[int, int]]) -> None:
        if node := await api.get("Node", self._context.node_name):
            status = {
                **(node.get("status") or {}),
                "capacity": {name: str(capacity) for name, (capacity, _) in counts.items()},
                "allocatable": {name: str(healthy) for name, (_, healthy) in counts.items()},
            }
            await api.update_status("Node", {**node, "status": status})
