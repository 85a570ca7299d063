"""The plugin watcher: it registers whatever listens in `plugins_registry`.

As upstream's plugin manager does, it compares a desired state, the sockets that were seen, with an
actual one, the registrations. Each path has one operation at a time and a back-off of its own.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from nodeplug._lib.host import layout
from nodeplug._lib.host.events import FileEvents
from nodeplug._lib.kube import releases
from nodeplug._lib.wire import sockets
from nodeplug._lib.wire.errors import RpcError
from nodeplug._lib.wire.messages import registration_pb2 as pb
from nodeplug._lib.wire.methods import GET_INFO, NOTIFY_REGISTRATION_STATUS
from nodeplug._text import encodable
from nodeplug.kubelet.errors import Failure
from nodeplug.kubelet.managers.context import KubeletContext, PluginConnection

_GET_INFO_SECONDS = 1
_NOTIFY_SECONDS = 5
_FIRST_BACKOFF, _LAST_BACKOFF = 0.5, 122
_PREFIX = "RegisterPlugin error -- "


class Sighting:
    """One creation of a socket. A socket made again at the same path is another sighting."""

    def __init__(self, path: Path, identity: tuple[int, int]) -> None:
        self.identity = identity
        self._moved = False
        # A handle on the file tells a deletion, which deregisters, from a rename, which does not.
        self._handle: int | None = None
        with contextlib.suppress(OSError, AttributeError):  # only Linux has O_PATH
            self._handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)

    def was_renamed(self) -> bool:
        if self._handle is not None and os.fstat(self._handle).st_nlink:
            self._moved = True
        return self._moved

    def close(self) -> None:
        if self._handle is not None:
            os.close(self._handle)
            self._handle = None


class RegistrySockets:
    """Calls `on_change(path)` when a socket is created, replaced or deleted, deletions first."""

    def __init__(self, directory: Path, on_change: Callable[[Path], object]) -> None:
        self.known: dict[Path, Sighting] = {}
        self._directory = directory
        self._on_change = on_change
        # Dot directories count only if they were there at the start.
        self._hidden_directories = {Path(parent) for parent, _, _ in os.walk(directory)}
        self._events = FileEvents(self.scan)

    def scan(self) -> None:
        directories, files = self._walk()
        while self._events.watch(directories):
            directories, files = self._walk()
        for path, sighting in list(self.known.items()):
            if files.get(path) != sighting.identity and (
                path in files or not sighting.was_renamed()
            ):
                self.known.pop(path).close()
                self._on_change(path)
        for path, identity in files.items():
            if path not in self.known and sockets.identity(path):
                self.known[path] = Sighting(path, identity)
                self._on_change(path)

    def close(self) -> None:
        self._events.close()
        for sighting in self.known.values():
            sighting.close()

    def _walk(self) -> tuple[list[Path], dict[Path, tuple[int, int]]]:
        directories = [self._directory]
        files = {}
        for parent, children, names in os.walk(self._directory):
            children[:] = [
                child
                for child in children
                if not child.startswith(".") or Path(parent, child) in self._hidden_directories
            ]
            directories += [Path(parent, child) for child in children]
            for name in sorted(names):
                if not name.startswith("."):
                    with contextlib.suppress(OSError):
                        info = os.lstat(Path(parent, name))
                        files[Path(parent, name)] = (info.st_ino, info.st_mtime_ns)
        return directories, files


class Handler(Protocol):
    """Takes the plugins of one type. A refusal is a Failure."""

    def validate(self, name: str, endpoint: Path, supported: Sequence[str]) -> None: ...

    async def register(self, name: str, endpoint: Path, supported: Sequence[str]) -> None: ...

    async def deregister(self, name: str, endpoint: Path) -> None: ...


@dataclass(frozen=True)
class _Registration:
    sighting: Sighting
    handler: Handler
    name: str
    endpoint: Path


@dataclass
class _Slot:
    """One path, through all the sockets that come and go there."""

    path: Path
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    registration: _Registration | None = None
    name: str = ""


class PluginWatcher:
    def __init__(self, context: KubeletContext, handlers: Mapping[str, Handler]) -> None:
        self._context = context
        self._handlers = handlers
        self._slots: dict[Path, _Slot] = {}
        self._sockets = RegistrySockets(context.root / layout.REGISTRY, self._changed)
        self._sockets.scan()

    def look(self) -> None:
        """Look at the directory now, ahead of its file events."""
        self._sockets.scan()

    def close(self) -> None:
        self._sockets.close()

    def _changed(self, path: Path) -> None:
        kind = "socket" if path in self._sockets.known else "socket-removed"
        self._context.journal.emit(kind, endpoint=path)
        if path not in self._slots:
            self._slots[path] = _Slot(path)
            self._context.tasks.spawn(self._reconcile(self._slots[path]))
        self._slots[path].changed.set()

    async def _reconcile(self, slot: _Slot) -> None:
        """One operation at a time. Only success resets the back-off: a new socket does not."""
        backoff = 0.0
        while True:
            slot.changed.clear()
            sighting = self._sockets.known.get(slot.path)
            if slot.registration and slot.registration.sighting is not sighting:
                await self._deregister(slot)
                backoff = 0
            elif sighting and not slot.registration:
                try:
                    await self._register(slot, sighting)
                    backoff = 0
                except Failure as failure:
                    self._context.journal.emit("refused", slot.name, slot.path, error=str(failure))
                    backoff = min(backoff * 2, _LAST_BACKOFF) or _FIRST_BACKOFF
                    await self._context.clock.sleep(backoff)
            elif sighting or backoff:
                await slot.changed.wait()
            else:
                del self._slots[slot.path]
                return

    async def _deregister(self, slot: _Slot) -> None:
        if old := slot.registration:
            slot.registration = None
            await old.handler.deregister(old.name, old.endpoint)
            self._context.journal.emit("deregistered", old.name, old.endpoint)

    async def _register(self, slot: _Slot, sighting: Sighting) -> None:
        authority = self._context.version.registration_authority(slot.path)
        connection = PluginConnection(self._context, slot.path, authority)
        slot.name = ""
        try:
            info = await _get_info(connection)
            slot.name = connection.plugin = info.name
            endpoint = Path(info.endpoint or slot.path)
            handler = await self._validate(connection, info, endpoint)
            slot.registration = _Registration(sighting, handler, info.name, endpoint)
            await self._hand_over(slot, slot.registration, connection, info)
        finally:
            await connection.close()

    async def _validate(self, to: PluginConnection, info: pb.PluginInfo, endpoint: Path) -> Handler:
        if not (handler := self._handlers.get(info.type)):
            problem = f"no handler registered for plugin type: {info.type} at socket {to.path}"
            raise await _refuse(to, problem)
        try:
            handler.validate(info.name, endpoint, info.supported_versions)
        except Failure as failure:
            raise await _refuse(to, f"plugin validation failed with err: {failure}") from None
        return handler

    async def _hand_over(
        self, slot: _Slot, new: _Registration, to: PluginConnection, info: pb.PluginInfo
    ) -> None:
        """Older kubelets keep a registration that fails here, and so never try it again."""
        rolls_back = self._context.version.has(releases.RETRIES_FAILED_REGISTRATION)
        try:
            await new.handler.register(new.name, new.endpoint, info.supported_versions)
        except Failure as failure:
            if rolls_back:
                slot.registration = None
            raise await _refuse(to, f"plugin registration failed with err: {failure}") from None
        self._context.journal.emit("registered", new.name, new.endpoint, response=info)
        try:
            status = pb.RegistrationStatus(plugin_registered=True)
            await to.call(NOTIFY_REGISTRATION_STATUS, status, _NOTIFY_SECONDS)
        except RpcError as error:
            if rolls_back:
                await self._deregister(slot)
            raise Failure(
                f"{_PREFIX}failed to send registration status at socket {to.path}, err: : {error}"
            ) from None


async def _get_info(connection: PluginConnection) -> pb.PluginInfo:
    path = connection.path
    try:
        await connection.dial()
        return await connection.call(GET_INFO, pb.InfoRequest(), _GET_INFO_SECONDS)
    except Failure as failure:
        problem = f"dial failed at socket {path}, err: failed to dial socket {path}, err: {failure}"
    except RpcError as error:
        problem = f"failed to get plugin info using RPC GetInfo at socket {path}, err: {error}"
    raise Failure(_PREFIX + problem)


async def _refuse(to: PluginConnection, problem: str) -> Failure:
    """Tell the plugin why it is refused. Returns the failure to raise."""
    text = _PREFIX + problem
    try:
        status = pb.RegistrationStatus(error=encodable(text))
        await to.call(NOTIFY_REGISTRATION_STATUS, status, _NOTIFY_SECONDS)
    except RpcError as error:
        return Failure(f"{_PREFIX}failed to send error at socket {to.path}, err: {text}: {error}")
    return Failure(text)
