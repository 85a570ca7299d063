"""What the container runtime says: whether it will apply CDI, and which pods still run.

A runtime with CDI off starts pods without their devices, and without a word. And only the runtime
knows of a container that has outlived its pod.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

from nodeplug._lib.host import layout
from nodeplug._lib.host.backoff import Backoff
from nodeplug._lib.host.clock import Clock
from nodeplug._lib.host.files import under
from nodeplug._lib.kube.releases import cdi_by_default
from nodeplug._lib.wire.cri import Container, RuntimeClient, locate
from nodeplug._lib.wire.errors import RpcError
from nodeplug.driver import Driver, defines, is_network_driver
from nodeplug.errors import PrepareError, Reason
from nodeplug.model import Api
from nodeplug.plugin.settings import Settings
from nodeplug.plugin.snapshot import ResourceDevices, Snapshot

log = logging.getLogger(__name__)

T = TypeVar("T")

_ANSWER_SECONDS = 5
_QUESTION_SECONDS = 2  # a pod may be waiting
_RETRY_SECONDS = (0.05, 1)  # a runtime that is back starts containers within seconds
_SEARCH_SECONDS = 10
_GUESS_SECONDS = 60
_EFFECT = "devices that need CDI are not offered"
_UNREAD_NODE = Reason("starting", "waiting to learn the container runtime from the Node")


class Knowledge(NamedTuple):
    """All that is known of the runtime."""

    version: str = ""
    enabled: bool | None = None  # as it said
    unread: str = ""  # why it will not find our own specs
    silence: str = ""  # why it cannot be asked


def cdi_obstacle(known: Knowledge, *, assume: bool, own_specs: bool) -> Reason | None:
    """Why a container would not get its CDI devices. What the runtime says beats `assume`."""
    default, runtime = cdi_by_default(known.version), known.version or "the container runtime"
    if default == "absent":
        cause, fix = f"{runtime} has no CDI", "upgrade to containerd 2"
    elif known.enabled is False:
        cause = f"CDI is off in {runtime}"
        fix = "set `enable_cdi = true` in its configuration, and restart it; see docs/cdi.md"
    elif own_specs and known.unread:
        cause = f"{runtime} {known.unread}"
        fix = "name one of those with --cdi-directory, mounted at the path that the host has"
    elif known.enabled or assume or default == "on":
        return None
    elif known.silence:
        subject = f"{runtime}, which has CDI off by default," if default else runtime
        cause = f"{subject} cannot be asked whether CDI is on: {known.silence}"
        fix = "mount its socket's directory and pass --runtime-socket, or pass --assume-cdi"
    else:
        cause = f"{runtime} does not say whether it applies CDI devices"
        fix = "use containerd or CRI-O, or pass --assume-cdi if it does apply them"
    return Reason("cdi", cause, fix, _EFFECT)


def needing_cdi(offer: ResourceDevices, *, all_get_edits: bool) -> list[str]:
    """The IDs of those devices. Under DRA every edit travels in a CDI spec."""
    devices = offer.devices.values()
    if offer.api != "dra":
        return [device.id for device in devices if device.cdi_devices]
    return [d.id for d in devices if all_get_edits or d.nodes or d.mounts or d.env or d.cdi_devices]


class ContainerRuntime:
    """It is left alone until it matters. While it is down, its last answer stands."""

    def __init__(self, driver: Driver, settings: Settings, clock: Clock) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.socket: Path | None = None  # where it last answered
        self.last_running: dict[str, list[Container]] | None = None
        self.last_ready: set[str] | None = None
        self._client: RuntimeClient | None = None
        self._driver = driver
        self._settings = settings
        self._clock = clock
        self._known = Knowledge(silence="it has not answered yet")
        self._on_node: str | None = None
        self._refused: set[Api] = set()  # under which a hook's result has needed CDI in vain
        self._wanted = asyncio.Event()
        self._tried = asyncio.Event()

    async def running(self) -> Mapping[str, Sequence[Container]] | None:
        """The running containers, by their pod's UID. None if it has never answered."""
        if (containers := await self._ask(lambda c: c.containers(running=True))) is not None:
            running: dict[str, list[Container]] = {}
            for each in containers:
                running.setdefault(each.pod_uid, []).append(each)
            self.last_running = running
        return self.last_running

    async def ready(self) -> Set[str] | None:
        """The UIDs of the pods that have a ready sandbox. None if it has never answered."""
        if (sandboxes := await self._ask(RuntimeClient.sandboxes)) is not None:
            self.last_ready = {each.pod_uid for each in sandboxes if each.ready}
        return self.last_ready

    async def _ask(self, question: Callable[[RuntimeClient], Awaitable[T]]) -> T | None:
        try:
            if self._client:
                return await question(self._client)
            if path := self.socket or (await locate(_places(self._settings), _QUESTION_SECONDS))[0]:
                async with RuntimeClient(path, _QUESTION_SECONDS) as client:
                    return await question(client)
        except RpcError as error:
            log.debug("the container runtime's last answer stands: %s", error)
        return None

    async def ask_about(self, snapshot: Snapshot) -> None:
        """If CDI can matter, follow the runtime from now on, and wait for the first attempt."""
        offers = snapshot.resources.values()
        if defines(self._driver, "prepare") or any(
            offer.api == "dra" or needing_cdi(offer, all_get_edits=False) for offer in offers
        ):
            self._wanted.set()
            await self._tried.wait()

    def lacking(self, offer: ResourceDevices) -> dict[str, Reason]:
        """By ID, the devices that a container would not get."""
        if not (obstacle := self._obstacle(offer.api)):
            return {}
        # What `prepare` gives is known too late for the scheduler. A link seldom gets edits.
        prepares = defines(self._driver, "prepare") and not is_network_driver(self._driver)
        edited = prepares or self._settings.device_metadata
        return dict.fromkeys(needing_cdi(offer, all_get_edits=edited), obstacle)

    def require_cdi(self, api: Api) -> None:
        """For edits that need it. Raises PrepareError if the runtime would drop them."""
        if obstacle := self._obstacle(api):
            self._wanted.set()
            if api not in self._refused:
                self._refused.add(api)
                self.on_change()
            raise PrepareError(obstacle.cause, obstacle.fix)

    def refusals(self) -> list[Reason]:
        """Why `require_cdi` has refused, for as long as it would again."""
        return [reason for api in sorted(self._refused) if (reason := self._obstacle(api))]

    def shown_by_node(self, version: str) -> None:
        if version != self._on_node:
            self._on_node = version
            self.on_change()

    def _obstacle(self, api: Api) -> Reason | None:
        """Only under DRA are there specs of our own, and a Node to read."""
        known, assume, dra = self._known, self._settings.assume_cdi, api == "dra"
        if dra and known.silence:
            if self._on_node is None and not assume:
                return _UNREAD_NODE
            known = known._replace(version=self._on_node or "")
        return cdi_obstacle(known, assume=assume, own_specs=dra)

    async def run(self) -> NoReturn:
        await self._wanted.wait()
        backoff, places = Backoff(*_RETRY_SECONDS, jitter=False), _places(self._settings)
        while True:
            places = places if self.socket else _places(self._settings)
            path, is_sure = await locate(places, _ANSWER_SECONDS)
            # While the kubelet's runtime is down, an idle one beside it must not speak for it.
            if path := path if is_sure else self.socket or path:
                try:
                    await self._listen_to(path, None if is_sure else _GUESS_SECONDS)
                    backoff.reset()
                except RpcError as error:
                    self._hear_nothing(f"{path} does not answer ({error.code.name})")
            else:
                where = places[0] if len(places) == 1 else "any of the usual places"
                self._hear_nothing(f"there is no socket at {where}")
            await self._clock.sleep(backoff.pause() if path else _SEARCH_SECONDS)

    async def _listen_to(self, path: Path, seconds: float | None) -> None:
        """Its settings last as long as the connection, since only a restart changes them."""
        async with RuntimeClient(path, _ANSWER_SECONDS) as client:
            version, told = await client.version(), await client.settings()
            ours, read = self._settings.cdi_directory, told.cdi_directories
            unread = ""
            if read and not _is_among(ours, read, _roots(self._settings)):
                unread = f"reads CDI specs only in {', '.join(read)}, and ours go to {ours}"
            self.socket = path
            self._learn(Knowledge(version, told.cdi_enabled, unread))
            try:
                self._client = client
                with contextlib.suppress(TimeoutError):
                    async with self._clock.timeout(seconds):
                        await client.disconnected()
            finally:
                self._client = None

    def _hear_nothing(self, why: str) -> None:
        if not self.socket:
            self._learn(Knowledge(silence=why))

    def _learn(self, known: Knowledge) -> None:
        self._tried.set()
        if known != self._known:
            self._known = known
            self.on_change()


def _roots(settings: Settings) -> list[Path]:
    return list(dict.fromkeys([settings.host_root, layout.HOST_MOUNT, Path("/")]))


def _places(settings: Settings) -> list[Path]:
    if settings.runtime_socket:
        return [settings.runtime_socket]
    for root in (settings.kubelet_root, settings.plugin_directory.parent):
        if os.path.lexists((embedded := root / layout.EMBEDDED_RUNTIME_SOCKET).parent):
            return [embedded]  # the host's own runtime has no part in that kubelet's pods
    return [under(root, path) for root in _roots(settings) for path in layout.RUNTIME_SOCKETS]


def _is_among(ours: Path, directories: Iterable[str], roots: list[Path]) -> bool:
    """By its name on the host, where /var/run is /run, or by being the same directory."""

    def plain(path: str | Path) -> str:
        text = os.path.normpath(path)
        return text.removeprefix("/var") if text.startswith("/var/run/") else text

    for directory in map(plain, directories):
        if directory == plain(ours):
            return True
        for root in roots:
            with contextlib.suppress(OSError):
                if (seen := under(root, directory)) == ours or seen.samefile(ours):
                    return True
    return False
