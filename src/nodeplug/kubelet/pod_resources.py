"""The pod-resources service, from which monitoring agents learn who holds which device."""

from collections.abc import Collection

from nodeplug.kube import releases
from nodeplug.kube.checkpoints import NO_NUMA_NODE
from nodeplug.kubelet.context import KubeletContext
from nodeplug.kubelet.device_manager import DeviceManager
from nodeplug.kubelet.dra_manager import DraManager
from nodeplug.kubelet.pods import Container, Pod
from nodeplug.wire import server
from nodeplug.wire.errors import Code, RpcError
from nodeplug.wire.messages import podresources_pb2 as pb
from nodeplug.wire.methods import GET_ALLOCATABLE_RESOURCES, GET_POD_RESOURCES, LIST_POD_RESOURCES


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
