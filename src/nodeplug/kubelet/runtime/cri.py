"""The container runtime: what a container sees, and what CRI tells of it.

No container runs. Creating one merges the plugins' answers as the kubelet does, and then injects
CDI devices as containerd does. The kubelet calls that directly, so the socket is only for plugins.
"""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import cast

from nodeplug._lib.cdi.registry import Registry, host_directories
from nodeplug._lib.cdi.spec import ContainerEdits
from nodeplug._lib.host import layout
from nodeplug._lib.kube import releases
from nodeplug._lib.kube.checkpoints import Assignment, PreparedDevice
from nodeplug._lib.wire import methods, server
from nodeplug._lib.wire.cri import POD_UID_LABEL
from nodeplug._lib.wire.messages import cri_pb2 as pb
from nodeplug._lib.wire.messages import deviceplugin_pb2
from nodeplug.errors import NodeplugError
from nodeplug.kubelet.errors import Failure
from nodeplug.kubelet.pods import ContainerState, Pod
from nodeplug.model import DeviceNode, Hook, Mount, Stage

_CDI_FAILED = "failed to create containerd container: CDI device injection failed"
_OF_EVERY_MOUNT = ("", "bind", "rbind", "rprivate", "ro", "rw")


class CriRuntime:
    """Plugins learn of a change to its settings when it restarts.

    cdi: while false, containers start without their CDI devices, and without an error.
    cdi_directories: what it says that it reads, or None to say nothing.
    """

    def __init__(self, root: Path, pods: Mapping[str, Pod]) -> None:
        self.socket = root / layout.EMBEDDED_RUNTIME_SOCKET
        self.version = "containerd://2.0.0"
        self.cdi = True
        self.cdi_directories: list[str] | None = None
        self._pods = pods
        self._server: server.Server | None = None

    async def start(self) -> None:
        """Listen again after `stop`."""
        if not self._server:
            routes = [
                server.unary(methods.RUNTIME_VERSION, self._version),
                server.unary(methods.RUNTIME_STATUS, self._status),
                server.unary(methods.LIST_SANDBOXES, self._sandboxes),
                server.unary(methods.LIST_CONTAINERS, self._containers),
            ]
            self._server = await server.Server.start(self.socket, routes)

    async def stop(self) -> None:
        """Stop answering. Pods still start and stop."""
        if running := self._server:
            self._server = None
            await running.stop()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    async def _version(self, request: pb.VersionRequest) -> pb.VersionResponse:
        name, _, number = self.version.partition("://")
        return pb.VersionResponse(runtime_name=name, runtime_version=number)

    async def _status(self, request: pb.StatusRequest) -> pb.StatusResponse:
        config = json.dumps({"enableCDI": self.cdi, "cdiSpecDirs": self.cdi_directories})
        return pb.StatusResponse(info={"config": config} if request.verbose else {})

    async def _sandboxes(self, request: pb.ListPodSandboxRequest) -> pb.ListPodSandboxResponse:
        reply = pb.ListPodSandboxResponse()
        for pod in self._pods.values():
            if pod.has_sandbox or any(state.created_at for state in pod.containers.values()):
                reply.items.add(
                    id=pod.uid,
                    metadata={"name": pod.name, "uid": pod.uid, "namespace": pod.namespace},
                    state=pb.SANDBOX_READY if pod.has_sandbox else pb.SANDBOX_NOTREADY,
                )
        return reply

    async def _containers(self, request: pb.ListContainersRequest) -> pb.ListContainersResponse:
        reply = pb.ListContainersResponse()
        for pod in self._pods.values():
            for name, state in pod.containers.items():
                now = pb.CONTAINER_RUNNING if state.running else pb.CONTAINER_EXITED
                wanted = not request.filter.HasField("state") or request.filter.state.state == now
                if state.created_at and wanted:
                    reply.containers.add(
                        id=f"{pod.uid}-{name}-{state.created_at}",
                        pod_sandbox_id=pod.uid,
                        metadata={"name": name},
                        state=now,
                        created_at=state.created_at,
                        labels={POD_UID_LABEL: pod.uid},
                    )
        return reply


def create_container(
    assignments: Iterable[Assignment],
    prepared: Mapping[str, Sequence[PreparedDevice]],
    version: releases.Release,
) -> ContainerState:
    """What the kubelet asks for. `prepared` holds the container's DRA devices, by driver."""
    container = ContainerState()
    container.created_at = time.time_ns()
    for driver, devices in prepared.items():
        container.devices[driver] = list(dict.fromkeys(device.device_name for device in devices))
        container.cdi_devices += [name for device in devices for name in device.cdi_device_ids]
    for held in assignments:
        container.devices[held.resource_name] = held.ids
        response = deviceplugin_pb2.ContainerAllocateResponse.FromString(held.response)
        try:
            _add_response(container, response)
        except NodeplugError as error:
            raise Failure(f"{held.resource_name} answered Allocate badly: {error.cause}") from None
        if version.has(releases.PASSES_DEVICE_PLUGIN_CDI):
            container.cdi_devices += [device.name for device in response.cdi_devices]
    container.cdi_devices = list(dict.fromkeys(container.cdi_devices))
    return container


def inject_cdi_devices(container: ContainerState, directory: Path, host_root: Path | None) -> None:
    try:
        registry = Registry.load([*(host_directories(host_root) if host_root else []), directory])
        _add_cdi(container, registry.resolve(container.cdi_devices, host_root=host_root))
    except NodeplugError as error:
        raise Failure(f"{_CDI_FAILED}: {error.cause}") from None


def _add_response(
    container: ContainerState, response: deviceplugin_pb2.ContainerAllocateResponse
) -> None:
    """Where two answers set the same key or path, the first wins."""
    container.env = {**dict(sorted(response.envs.items())), **container.env}
    container.annotations = {**dict(sorted(response.annotations.items())), **container.annotations}
    nodes = {node.container_path: node for node in container.nodes}
    for node in response.devices:
        made = DeviceNode(node.host_path, node.container_path, permissions=node.permissions)
        nodes.setdefault(made.container_path, made)
    mounts = {mount.container_path: mount for mount in container.mounts}
    for mount in response.mounts:
        bound = Mount(mount.host_path, mount.container_path, read_only=mount.read_only)
        mounts.setdefault(bound.container_path, bound)
    container.nodes, container.mounts = list(nodes.values()), list(mounts.values())


def _add_cdi(container: ContainerState, edits: ContainerEdits) -> None:
    """CDI edits replace what is there."""
    container.env |= _variables(edits.env)
    container.groups = [group for group in edits.additional_gids if group]
    container.hooks = [
        Hook(cast(Stage, hook.hook_name), hook.path, args=hook.args, env=_variables(hook.env))
        for hook in edits.hooks
    ]
    nodes = {node.container_path: node for node in container.nodes}
    for node in edits.device_nodes:
        nodes[node.path] = DeviceNode(
            node.host_path or node.path,
            node.path,
            permissions={"": "rwm", "none": ""}.get(node.permissions, node.permissions),
            uid=node.uid,
            gid=node.gid,
            mode=node.file_mode,
        )
    mounts = {mount.container_path: mount for mount in container.mounts}
    for mount in edits.mounts:
        # A file system such as tmpfs has a name where a bind mount has a path.
        source = mount.host_path if mount.host_path.startswith("/") else f"/{mount.host_path}"
        mounts[mount.container_path] = Mount(
            source,
            mount.container_path,
            read_only="ro" in mount.options,
            options=[option for option in mount.options if option not in _OF_EVERY_MOUNT],
        )
    container.nodes, container.mounts = list(nodes.values()), list(mounts.values())


def _variables(entries: Iterable[str]) -> dict[str, str]:
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
