"""Asking the container runtime, over CRI. Nothing here changes anything."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from nodeplug._lib.wire import methods, sockets
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import cri_pb2 as pb

POD_UID_LABEL = "io.kubernetes.pod.uid"  # the kubelet gives it to every container

_MAX_REPLY_BYTES = 16 * 1024 * 1024  # as the kubelet


class RuntimeSettings(NamedTuple):
    """None stands for what the runtime does not tell."""

    cdi_enabled: bool | None = None
    cdi_directories: list[str] | None = None
    devices_owned_by_pod: bool = False


class Sandbox(NamedTuple):
    id: str
    pod_uid: str
    ready: bool


class Container(NamedTuple):
    id: str
    pod_uid: str
    name: str
    state: pb.ContainerState
    created: float  # seconds of wall time


class _CrioConfig(msgspec.Struct, rename="pascal"):
    directories: list[str] | None = msgspec.field(name="CDISpecDirs", default=None)
    device_ownership_from_security_context: bool = False


class _Config(msgspec.Struct):
    """The little that is taken from a runtime's configuration, which holds registry passwords."""

    enabled: bool | None = msgspec.field(name="enableCDI", default=None)  # only containerd has it
    directories: list[str] | None = msgspec.field(name="cdiSpecDirs", default=None)
    device_ownership_from_security_context: bool = False
    crio: _CrioConfig | None = None


class RuntimeClient(RpcClient):
    """Each question raises RpcError if it has no answer within `seconds`."""

    def __init__(self, path: Path, seconds: float) -> None:
        super().__init__(path, max_receive=_MAX_REPLY_BYTES)
        self._seconds = seconds

    async def version(self) -> str:
        """As a Node has it: `containerd://1.7.24`."""
        reply = await self.call(methods.RUNTIME_VERSION, timeout=self._seconds)
        return f"{reply.runtime_name}://{reply.runtime_version.removeprefix('v')}"

    async def settings(self) -> RuntimeSettings:
        request = pb.StatusRequest(verbose=True)
        reply = await self.call(methods.RUNTIME_STATUS, request, timeout=self._seconds)
        try:
            told = msgspec.json.decode(reply.info.get("config", "{}"), type=_Config)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise RpcError(Code.INTERNAL, f"its configuration is unreadable: {error}") from None
        own = told.crio or told
        return RuntimeSettings(
            told.enabled, own.directories, own.device_ownership_from_security_context
        )

    async def sandboxes(self) -> list[Sandbox]:
        reply = await self.call(methods.LIST_SANDBOXES, timeout=self._seconds)
        return [Sandbox(s.id, s.metadata.uid, s.state == pb.SANDBOX_READY) for s in reply.items]

    async def containers(self, *, running: bool = False) -> list[Container]:
        """All that the runtime still knows, or only those that run."""
        request = pb.ListContainersRequest()
        if running:
            request.filter.state.state = pb.CONTAINER_RUNNING
        reply = await self.call(methods.LIST_CONTAINERS, request, timeout=self._seconds)
        return [
            Container(
                each.id,
                each.labels.get(POD_UID_LABEL, ""),
                each.metadata.name,
                each.state,
                each.created_at / 1e9,
            )
            for each in reply.containers
        ]


async def locate(places: Sequence[Path], seconds: float) -> tuple[Path | None, bool]:
    """The socket of the kubelet's runtime, and whether that is more than a guess.

    Docker brings a containerd of its own, with CRI off or with no pods. So of several, the one that
    runs pods counts, and failing that the first that speaks CRI.
    """
    present = [place for place in places if sockets.identity(place)]
    if not present or len(places) == 1:
        return next(iter(present), None), bool(present)

    async def runs_pods(path: Path) -> bool | None:
        try:
            async with RuntimeClient(path, seconds) as client:
                return any(sandbox.ready for sandbox in await client.sandboxes())
        except RpcError:
            return None

    answers = await asyncio.gather(*map(runs_pods, present))
    best = next((answers.index(each) for each in (True, False) if each in answers), 0)
    return present[best], bool(answers[best])
