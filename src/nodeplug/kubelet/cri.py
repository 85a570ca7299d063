"""The container runtime's end of CRI, for plugins that ask it. The kubelet needs no socket."""

import json
from collections.abc import Mapping
from pathlib import Path

from nodeplug.host import layout
from nodeplug.kubelet.pods import Pod
from nodeplug.wire import methods, server
from nodeplug.wire.cri import POD_UID_LABEL
from nodeplug.wire.messages import cri_pb2 as pb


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
