"""Asking the kubelet's pod-resources socket.

A call raises OSError if the socket is missing or out of reach, and otherwise RpcError.
"""

import os
from pathlib import Path

from nodeplug._lib.wire import methods
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.messages import podresources_pb2 as pb
from nodeplug._lib.wire.methods import Request, Response, Unary

_MAX_REPLY_BYTES = 64 << 20


async def list_pods(socket: Path, timeout: float) -> pb.ListPodResourcesResponse:
    """It omits init containers, and has the kubelet forget pods that have ended.

    During an Allocate, the kubelet then also takes that call's devices for free, though their pod
    gets them (kubernetes#137534). So first see that the plugin directory is not `is_marked`.
    """
    return await _call(socket, methods.LIST_POD_RESOURCES, timeout)


async def resources_with_devices(socket: Path, timeout: float) -> set[str]:
    """Those that have a healthy device. Before 1.23 the call is behind a feature gate."""
    reply = await _call(socket, methods.GET_ALLOCATABLE_RESOURCES, timeout)
    return {devices.resource_name for devices in reply.devices}


def holders(reply: pb.ListPodResourcesResponse) -> dict[tuple[str, str], str]:
    """The pods, by resource and device ID."""
    return {
        (devices.resource_name, id_): f"{pod.namespace}/{pod.name}"
        for pod in reply.pod_resources
        for container in pod.containers
        for devices in container.devices
        for id_ in devices.device_ids
    }


async def _call(socket: Path, method: Unary[Request, Response], timeout: float) -> Response:
    os.stat(socket)  # grpc does not say why it cannot connect
    async with RpcClient(socket, max_receive=_MAX_REPLY_BYTES) as client:
        return await client.call(method, timeout=timeout)
