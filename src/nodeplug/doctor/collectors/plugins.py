"""Plugins' sockets: who listens, and whether they answer.

A plugin gets GetInfo or GetDevicePluginOptions and nothing else. Any other call can change its
state: even a second ListAndWatch takes updates away from the kubelet in some plugins.
"""

import asyncio
import contextlib
import os
import re
import stat
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from nodeplug._lib.host import layout
from nodeplug._lib.wire import methods, sockets
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug.doctor.collectors.sources import HostFiles, Unavailable
from nodeplug.doctor.facts import DEVICE_PLUGIN, ProcessFact, Socket, SocketState

Kind = Literal["registration", "device-plugin"]

MOST_SOCKETS = 256
# Roots that a plugin's manifest may assume, rightly or not.
_USUAL_ROOTS = (
    str(layout.KUBELET_ROOT),
    "/var/lib/k0s/kubelet",
    "/var/snap/microk8s/common/var/lib/kubelet",
    "/var/lib/rancher/k3s/agent/kubelet",
    "/opt/rke/var/lib/kubelet",
)
_STATES: dict[sockets.State, SocketState] = {
    sockets.State.MISSING: "missing",
    sockets.State.DEAD: "stale",
    sockets.State.LISTENING: "listening",
    sockets.State.UNKNOWN: "denied",
}
_INTERPRETER = re.compile(r"python[\d.]*|node|java|ruby|perl|(?:ba|da)?sh")
_SCRIPT = re.compile(r"/[\w./-]+|[\w./-]+\.(?:py|[cm]?js|jar|rb|pl|sh)")


@contextlib.contextmanager
def dialable(host: HostFiles, path: str) -> Iterator[Path]:
    """A path to the socket that fits an address, even when the host root makes it too long."""
    local = host.local(path)
    if len(os.fsencode(local.absolute())) <= sockets.MAX_PATH_BYTES or not hasattr(os, "O_PATH"):
        yield local
        return
    descriptor = os.open(local, os.O_PATH)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def knock(host: HostFiles, path: str) -> tuple[SocketState, int | None, str]:
    """Connect and hang up. Gives the state, the listener's PID and the address that it bound."""
    try:
        with dialable(host, path) as local:
            os.stat(local)
            if (state := _STATES[sockets.probe(local)]) != "listening":
                return state, None, ""
            pid = sockets.listener_pid(local) if host.procfs.shares_our_pids() else None
            return state, pid, sockets.bound_address(local)
    except PermissionError:
        return "denied", None, ""
    except OSError:
        return "missing", None, ""


class SocketScan:
    """`connections` are the kubelet's, counted before the doctor opened any of its own."""

    def __init__(self, host: HostFiles, connections: Counter[str] | None, patience: float) -> None:
        self._host = host
        self._connections = connections
        self._patience = patience

    async def run(self, kind: Kind, directory: str, kubelet_root: str) -> list[Socket]:
        found = await asyncio.to_thread(self._find, kind, directory, kubelet_root)
        asked = (self._ask(each) for each in found if each.state == "listening")
        await asyncio.gather(*asked)
        return found

    def _find(self, kind: Kind, directory: str, kubelet_root: str) -> list[Socket]:
        depth = 8 if kind == "registration" else 0
        try:
            paths = dict.fromkeys(self._walk(directory, depth), True)
        except OSError as error:
            raise Unavailable(
                f"Cannot list {directory}: {error.strerror}. It needs root on the node, and in a "
                "container --host-root. --kubelet-root names a root that was not detected."
            ) from None
        if len(paths) > MOST_SOCKETS:
            raise Unavailable(f"{directory} has over {MOST_SOCKETS} sockets. Delete the dead ones.")
        seen = [directory]
        for root in (kubelet_root, *_USUAL_ROOTS):
            decoy = f"{root}/{layout.REGISTRY if depth else layout.DEVICE_PLUGINS}"
            if not any(self._host.same(decoy, other) for other in seen):
                seen.append(decoy)
                with contextlib.suppress(OSError):
                    paths |= dict.fromkeys(list(self._walk(decoy, depth))[:MOST_SOCKETS], False)
        found = [self._describe(path, kind, watched) for path, watched in paths.items()]
        return [each for each in found if each.state != "missing"]

    def _walk(self, directory: str, depth: int) -> Iterator[str]:
        for path in self._host.entries(directory):
            name = os.path.basename(path)
            if name.startswith(".") or name == layout.KUBELET_SOCKET:
                continue
            mode = info.st_mode if (info := self._host.stat(path)) else 0
            if stat.S_ISSOCK(mode):
                yield path
            elif (
                depth
                and stat.S_ISDIR(mode)
                and not (self._host.local(directory) / name).is_symlink()
            ):
                with contextlib.suppress(OSError):
                    yield from self._walk(path, depth - 1)

    def _describe(self, path: str, kind: Kind, watched: bool) -> Socket:
        state, pid, address = knock(self._host, path)
        info = self._host.stat(path)
        return Socket(
            path,
            kind,
            state,
            watched,
            age=round(time.time() - info.st_mtime, 1) if info else 0,
            process=self._process(pid) if pid else None,
            connected=self._connected(address) if kind == "device-plugin" else None,
        )

    def _connected(self, address: str) -> bool | None:
        return address in self._connections if address and self._connections is not None else None

    def _process(self, pid: int) -> ProcessFact | None:
        if not (process := self._host.procfs.process(pid)):
            return None
        return ProcessFact(pid, _program(process.command), process.state, process.pod_uid)

    async def _ask(self, found: Socket) -> None:
        try:
            with dialable(self._host, found.path) as path:
                async with RpcClient(path) as client:
                    if found.kind == "device-plugin":
                        await client.call(methods.GET_OPTIONS, timeout=self._patience)
                        found.state, found.type = "answering", DEVICE_PLUGIN
                        return
                    info = await client.call(methods.GET_INFO, timeout=self._patience)
        except OSError:
            found.state = "missing"
        except RpcError as error:
            found.state = "silent" if error.code is Code.DEADLINE_EXCEEDED else "failing"
            found.error = str(error)
        else:
            found.state, found.type, found.name = "answering", info.type, info.name
            found.versions = list(info.supported_versions[:32])
            found.endpoint = info.endpoint or found.path
            await asyncio.to_thread(self._follow_endpoint, found)

    def _follow_endpoint(self, found: Socket) -> None:
        found.endpoint_state, _, address = knock(self._host, found.endpoint)
        found.connected = self._connected(address)
        inside = found.process and self._host.procfs.root(found.process.pid)
        if found.endpoint_state == "missing" and inside:
            info = HostFiles(inside).stat(found.endpoint)
            found.endpoint_in_container = bool(info and stat.S_ISSOCK(info.st_mode))


def _program(command: list[str]) -> str:
    """Enough of a command line to recognize it. Its arguments may hold anything."""
    name = os.path.basename(command[0].partition(" ")[0])  # it may have set its own title
    if _INTERPRETER.fullmatch(name):
        if command[1:2] == ["-m"]:
            return " ".join([name, *command[2:3]])
        word = next((word for word in command[1:3] if not word.startswith("-")), "")
        if _SCRIPT.fullmatch(word):  # and not a program's text, or a flag's value
            return f"{name} {os.path.basename(word)}"
    return name
