"""The one owner of what pods hold, under both APIs and for every driver.

`refresh` reads the sources in `holds`, compares them with the last scan, leads each holder's nodes
to its own hardware, and makes of all that one value, `current`. Everything else only reads that.

A holder has ended when the kubelet has let it go and none of its containers runs. Neither alone
will do. The kubelet frees a force-deleted pod's devices at once (`UpdateAllocatedDevices` goes by
the active pods), and a live pod may have no running container.

The kubelet strikes an ended pod from its checkpoint only when somebody lists pod resources, and a
device plugin then sends a list. But listing during any plugin's Allocate makes the kubelet give
that call's devices away a second time (kubernetes#137534). So pods are listed only while something
waits for a holder that has no ready sandbox, and once to find claims that have no record.

Unknown is never "none": while a source cannot be read its last answer stands, and no free device is
offered.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from nodeplug._lib.host import files, layout
from nodeplug._lib.host.backoff import Backoff
from nodeplug._lib.host.clock import Clock
from nodeplug._lib.host.events import FileEvents
from nodeplug._lib.host.locks import is_marked
from nodeplug._lib.wire import pod_resources, sockets
from nodeplug._lib.wire.errors import RpcError
from nodeplug._names import dra_name
from nodeplug.driver import Driver
from nodeplug.errors import NodeplugError, PrepareError, Reason, TemporaryError, with_fix
from nodeplug.model import Allocation, Device
from nodeplug.plugin import holds as sources
from nodeplug.plugin import replug
from nodeplug.plugin.advertised import (
    UNKNOWN_CLAIM,
    AllocatedDevice,
    Conflict,
    Holders,
    consumption,
    unshared_paths,
)
from nodeplug.plugin.container_runtime import ContainerRuntime
from nodeplug.plugin.holds import Hold
from nodeplug.plugin.settings import Settings
from nodeplug.plugin.snapshot import Snapshot
from nodeplug.plugin.sockets import sockets_of

if TYPE_CHECKING:
    from nodeplug.plugin.dra.claims.records import Record
    from nodeplug.plugin.dra.claims.recovery import Trace
    from nodeplug.plugin.dra.claims.store import ClaimStore

log = logging.getLogger(__name__)

_REST_SECONDS = 0.1  # between two file events, so that a burst of pods costs few readings
_AWAITING_SECONDS = 2  # while a device waits for its holder to end
_ROUND_SECONDS = 10
_ADMISSION_SECONDS = 10  # after which a pod that has not started has got all its devices
_CALL_SECONDS = 2
_RESEND_SECONDS = 60  # when nothing has changed: each list costs the kubelet a write to disk
_PATIENCE_SECONDS = 20  # a kubelet that starts opens the pod-resources socket last
_STAND_IN = "nodeplug-holders"


class Allocations:
    """serving: false under `scan`, which must change nothing.

    on_change: is told when `current` or `discovered` is another.
    resends: each has a ListAndWatch stream repeat its list.
    spec_updates: by a claim's UID and a container path, the host path that has taken its place.
    stale: by resource, how many held devices have a container with a node of the past.
    """

    def __init__(
        self,
        driver: Driver,
        settings: Settings,
        runtime: ContainerRuntime,
        clock: Clock,
        *,
        serving: bool = True,
    ) -> None:
        self.current = Holders()
        self.discovered: Snapshot | None = None
        self.serving = serving
        self.on_change: Callable[[], None] = lambda: None
        self.on_spec_updates: Callable[[], None] = lambda: None
        self.resends: set[Callable[[], None]] = set()
        self.spec_updates: Mapping[str, Mapping[str, str]] = {}
        self.stale: Mapping[str, int] = {}
        self.unrecorded: Sequence[Trace] = ()
        self.checkpoint = sources.Checkpoint(driver.name, settings)
        self.links = replug.Links(settings.plugin_directory, settings.host_plugin_directory)
        self._driver, self._settings, self._runtime, self._clock = driver, settings, runtime, clock
        self._socket = settings.kubelet_root / layout.POD_RESOURCES_SOCKET
        self._claims_directory = settings.dra_state(driver.name) / "claims"
        self._specs = sources.ClaimSpecs(driver.name, settings.cdi_directory)
        self._of_records: dict[str, tuple[Record, list[Hold]]] = {}
        self._reading = threading.Lock()
        self._refreshing = asyncio.Lock()
        self._changed = asyncio.Event()
        self._wake: Callable[[], object] = lambda: None  # from any thread
        self._revision: object = None
        self._holds: list[Hold] = []
        self._dropped: list[Hold] = []  # by the kubelet, while a container of theirs runs
        self._seen: dict[str, tuple[int, float]] = {}  # each holder's rank, and when it came
        self._ranks = itertools.count()
        self._settled: dict[Hold, AllocatedDevice] = {}  # those that only a scan can change
        self._histories: dict[Hold, replug.NodeHistory] = {}
        self._watched: list[str] = []
        self._running_plugins: dict[str, bool] = {}  # of the resources that we do not serve
        self._before_strays: Snapshot | None = None
        self._ever_served: set[str] = set()
        self._ever_theirs: set[str] = set()  # their program may only be restarting
        self._awaited: frozenset[str] = frozenset()
        self._driver_asks = False
        self._claims_unknown: Reason | None = None
        self._asks_for_claims = False
        self._said: dict[object, object] = {}
        self._resent: tuple[object, float] = None, -math.inf
        self._silent_since: float | None = None

    @functools.cached_property
    def claims(self) -> "ClaimStore":
        from nodeplug.plugin.dra.claims.store import ClaimStore  # a device plugin seldom needs it

        return ClaimStore(self._settings.dra_state(self._driver.name))

    def for_driver(self) -> list[Allocation]:
        """`plugin.allocations()`. It blocks, and makes the driver's own `Config`."""
        if not self._driver_asks:
            self._driver_asks = True
            self._wake()
        holds, records, unknown = self._read()
        if unknown:
            raise TemporaryError(unknown.cause, unknown.fix)
        of_pods = {id(h.allocation): h.allocation for h in [*holds, *self._dropped] if h.ours}
        found = [allocation for allocation in of_pods.values() if allocation]
        if records or self.unrecorded:
            from nodeplug.plugin.dra.claims.recovery import allocations_of

            found += allocations_of(self._driver, records, self.unrecorded)
        return found

    async def refresh(self, discovered: Snapshot | None = None) -> None:
        """With a new scan, every holder's nodes lead to its own before any device is offered."""
        async with self._refreshing:
            if (snapshot := discovered or self.discovered) is None:
                return
            revision = self.checkpoint.revision()
            holds, _, unknown = await asyncio.to_thread(self._read)
            await self._note_ends(holds)
            await self._ask_which_plugins_run(holds, snapshot, again=False)
            if snapshot is not self.discovered:
                self._settled = {}
            current, updates = Holders(unknown=unknown), dict[str, dict[str, str]]()
            if holds or self._holds:
                current, updates = await asyncio.to_thread(self._compare, holds, snapshot, unknown)
            is_news = current != self.current or snapshot is not self.discovered
            if self._driver_asks and {*self._holds} != {*holds, *self._dropped}:
                self._driver.rescan()
            self._revision, self._holds = revision, [*holds, *self._dropped]
            self.current, self.discovered = current, snapshot
            if updates != self.spec_updates:
                self.spec_updates = updates
                self.on_spec_updates()
            if is_news:
                self._changed.set()
                self.on_change()

    async def catch_up(self) -> None:
        """`refresh`, if the kubelet has written its checkpoint since."""
        if self.checkpoint.revision() != self._revision:
            await self.refresh()

    def await_ends(self, holders: frozenset[str]) -> None:
        """Those for which a device is kept back."""
        if holders != self._awaited:
            self._awaited = holders
            self._changed.set()

    def note_start(self, holder: str) -> None:
        """Its admission is over."""
        if holder in self._seen and self._seen[holder][1] > -math.inf:
            self._seen[holder] = self._seen[holder][0], -math.inf
            self._changed.set()

    @property
    def hears_of_ends(self) -> bool:
        """Otherwise the kubelet strikes an ended holder only at some plugin's next Allocate."""
        return os.path.lexists(self._socket)

    def wake(self) -> None:
        self._changed.set()

    async def wait_out(self, conflict: Callable[[], Conflict | None], seconds: float) -> None:
        """Raise PrepareError unless it passes in time, as it does if its holders have ended."""
        deadline, pauses = self._clock.now() + seconds, Backoff(0.01, 0.5, jitter=False)
        while found := conflict():
            if self._clock.now() >= deadline:
                self.resend()  # which strikes a deleted pod, so that no further pod is sent here
                raise PrepareError(found.reason.cause, found.reason.fix)
            await self._runtime.running()
            await self._release([rival for rival in found.rivals if not rival.ended])
            self.resend()
            await self._clock.sleep(pauses.pause())
            await self.refresh()

    def resend(self) -> None:
        """Have the kubelet write its checkpoint. One list will do."""
        for resend in itertools.islice(self.resends, 1):
            resend()

    async def find_claims(self, *, ask: bool) -> None:
        """Look for those without a record. `ask`: list pod resources if the files do not tell."""
        self._asks_for_claims |= ask
        if not (self._asks_for_claims or await asyncio.to_thread(self._has_traces)):
            return
        from nodeplug.plugin.dra.claims import recovery

        try:
            self.unrecorded = await recovery.find_unrecorded(
                self._driver.name,
                self._settings,
                self.claims,
                self._runtime if self._asks_for_claims or self.claims.damaged else None,
                serving=self.serving,
            )
            self._claims_unknown = None
        except NodeplugError as error:
            self._claims_unknown = _unknown(error.cause, error.fix)

    async def keep_looking_during(self, start: Awaitable[None]) -> None:
        """A driver's `start` is tried again for as long as its `allocations()` are unknown."""

        async def look() -> None:
            while self._claims_unknown:
                await self._clock.sleep(_AWAITING_SECONDS)
                await self.find_claims(ask=False)

        looking = asyncio.create_task(look())
        try:
            await start
        finally:
            looking.cancel()
            await asyncio.wait([looking])

    def beside(self, record: "Record", related: Iterable["Record"]) -> list[AllocatedDevice]:
        """All that a new claim can conflict with. `current` may be a moment behind the records."""
        assert self.discovered
        own = f"claim {record.uid}"
        fresh = [h for each in related for h in self._holds_of(each)]
        return [
            *(self._allocated(hold, self.discovered) for hold in fresh),
            *(
                each
                for each in self.current.devices
                if each.holder != own
                if not (each.api == "dra" and each.ours and not each.ended)
                or ((each.strays or not each.served) and each.holder[6:] in self.claims)
            ),
        ]

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._changed.set)

        self._wake, due = wake, 0.0
        with contextlib.closing(FileEvents(self._changed.set, rest=_REST_SECONDS)) as events:
            while True:
                await events.follow(self._files())
                self._changed.clear()
                await self.refresh()
                pace = self._pace() if self.discovered else None
                due = min(due, self._clock.now() + (pace or math.inf))
                if pace and self._clock.now() >= due:
                    await self._make_round()
                    due = self._clock.now() + pace
                if set(self._files()) <= events.patterns:
                    await self._clock.wait(self._changed, pace and due - self._clock.now())

    def _files(self) -> list[str]:
        root, settings = self._settings.host_root, self._settings
        return [
            str(self.checkpoint.path),
            str(self._claims_directory / "*.json"),
            str(settings.cdi_directory / "k8s.*-claim_*.json"),
            *(str(files.under(root, path)) for path in self._watched),
        ]

    def _pace(self) -> float | None:
        """The seconds between two rounds of asking. A plain driver's idle holders need none."""
        devices = self.current.devices
        if self._awaited or self.current.unknown or any(d.ended or d.admitting for d in devices):
            return _AWAITING_SECONDS
        if self.current.retired or any(d.ours and not d.served for d in devices):
            return _AWAITING_SECONDS
        is_odd = self._running_plugins or self._watched or self.unrecorded
        return _ROUND_SECONDS if is_odd or (self._driver_asks and devices) else None

    async def _make_round(self) -> None:
        assert self.discovered
        if self._claims_unknown or self.unrecorded or self._has_damage:
            await self.find_claims(ask=False)
        await self._ask_which_plugins_run(self._holds, self.discovered, again=True)
        devices = [each for each in self.current.devices if each.api == "device-plugin"]
        await self._release(
            each
            for each in devices
            if each.holder in self._awaited
            or (each.ours and (self._driver_asks or not each.served))
        )
        await self.refresh()

    @property
    def _has_damage(self) -> bool:
        return "claims" in vars(self) and bool(self.claims.damaged)

    def _read(self) -> tuple[list[Hold], list["Record"], Reason | None]:
        with self._reading:
            unknown, path = self._claims_unknown, self.checkpoint.path
            try:
                self.checkpoint.read()
            except OSError as error:
                unknown = _unreadable(path, error, "with the device plugin directory mounted")
            except ValueError as error:
                fix = "restart the kubelet, which writes it anew"
                unknown = _unknown(f"{path} is damaged: {error}", fix)
            records = [record for record, _ in self._of_records.values()]
            try:
                if "claims" in vars(self) or self._has_records():
                    records = self.claims.records()
            except OSError as error:
                mounted = "with the driver's directory under plugins mounted"
                unknown = _unreadable(error.filename, error, mounted)
            holds = [hold for record in records for hold in self._holds_of(record)]
            self._of_records = {r.uid: self._of_records[r.uid] for r in records}
            if self.unrecorded or self._has_damage:
                from nodeplug.plugin.dra.claims import recovery

                self.unrecorded = recovery.without_recorded(self.unrecorded, records)
                holds += (h for t in self.unrecorded for h in t.holds(self._driver.name))
                unknown = unknown or recovery.why_unknown(self.claims, self.unrecorded)
            holds += self._specs.read({trace.uid for trace in self.unrecorded})
            return [*self.checkpoint.holds, *holds], records, unknown

    def _holds_of(self, record: "Record") -> list[Hold]:
        known, holds = self._of_records.get(record.uid, (None, []))
        if known is not record:
            holds = sources.holds_of_record(record, self._driver.name)
            self._of_records[record.uid] = record, holds
        return holds

    def _has_records(self) -> bool:
        try:
            os.stat(self._claims_directory)  # which, unlike a listing, needs no free descriptor
            return any(name.endswith(".json") for name in os.listdir(self._claims_directory))
        except FileNotFoundError:
            return False

    def _has_traces(self) -> bool:
        """It spares a device plugin that never had a claim all that reads them."""
        specs = map(sources.CLAIM_SPEC.fullmatch, files.entries(self._settings.cdi_directory))
        with contextlib.suppress(OSError):
            if self._has_records() or any(f and f[1] == self._driver.name for f in specs):
                return True
            known = (self._settings.kubelet_root / layout.DRA_CHECKPOINT).read_bytes()
            return f'\\"{self._driver.name}\\":'.encode() in known
        return False

    async def _note_ends(self, holds: Sequence[Hold]) -> None:
        """A claim needs none of this, since it is not unprepared while its containers run."""
        present, holders = set(holds), {hold.holder for hold in holds}
        gone = [h for h in self._holds if h.ours and h.allocation and h not in present]
        gone = [hold for hold in gone if hold.holder not in holders]
        has_moved = any(len(history.changes) > 1 for history in self._histories.values())
        running = await self._runtime.running() if gone or has_moved else None
        self._dropped = [hold for hold in gone if running and not hold.pods.isdisjoint(running)]
        first, now = self.discovered is None, self._clock.now()
        in_order = sorted([*holds, *self._dropped], key=lambda h: (h.noted, h.holder))
        self._seen = {
            holder: self._seen.get(holder) or (next(self._ranks), -math.inf if first else now)
            for holder in dict.fromkeys(hold.holder for hold in in_order)
        }

    async def _ask_which_plugins_run(
        self, holds: Iterable[Hold], discovered: Snapshot, *, again: bool
    ) -> None:
        served = {offer.name for offer in discovered.offers("device-plugin")}
        names = {hold.resource for hold in holds if hold.allocation} - served
        if names and (again or not names <= self._running_plugins.keys()):
            running = {name for name, runs in self._running_plugins.items() if runs}
            try:  # unlike a list of pods, this call changes nothing in the kubelet
                running = await pod_resources.resources_with_devices(self._socket, _CALL_SECONDS)
            except (OSError, RpcError) as error:
                log.debug("cannot ask which device plugins run: %s", error)
            self._running_plugins = {name: name in running for name in names}
        self._running_plugins = {name: self._running_plugins[name] for name in names}

    def _compare(
        self, holds: Sequence[Hold], discovered: Snapshot, unknown: Reason | None
    ) -> tuple[Holders, dict[str, dict[str, str]]]:
        """It blocks. Also returns the `spec_updates`."""
        holds, dropped = [*holds, *self._dropped], set(self._dropped)
        host = replug.HostPaths(self._settings.host_root, self._settings.cdi_directory)
        taken: dict[str, set[str]] = {}
        for origin in (node.origin for hold in holds for node in hold.nodes if node.origin):
            taken.setdefault(origin.hardware, set()).add(origin.port)
        served: dict[tuple[str, str], list[Device]] = {}  # by container, as `plain` is
        for hold in holds:
            if hold.allocation and (device := _found(hold, discovered)):
                served.setdefault((hold.holder, hold.container), []).append(device)
        self._ever_served.update(discovered.resources)
        # A second program of this name has IDs of its own, so only its nodes say what it holds.
        unserved = {h.resource for h in holds if h.ours and h.allocation} - self._ever_served
        theirs = {name for name in unserved if sources.is_being_served(self._settings, name)}
        self._ever_theirs |= theirs
        updates: dict[str, dict[str, str]] = {}
        usb = any(h.links and not h.ours for h in holds) and _has_usb(discovered, host)
        settled: dict[Hold, AllocatedDevice] = {}
        histories, watched, devices = {}, set[str](), []
        for hold in holds:
            if hold in self._settled and hold not in dropped:
                devices.append(settled.setdefault(hold, self._settled[hold]))
                continue
            device = _found(hold, discovered)
            targets = replug.whereabouts(hold.nodes, device or _heir(hold, discovered), taken, host)
            nodes = frozenset(map(replug.node_behind, targets.values()))
            strays = {node for node in nodes if not node.startswith(replug.AWAY)}
            if not device:
                strays.update(host.real(hold.plain))
            for sibling in [device] if device else served.get((hold.holder, hold.container), ()):
                strays.difference_update(host.paths_of(sibling) if strays else ())
            guarded = not hold.ours and self._has_its_plugin(hold)
            if guarded:  # it may share a node by agreement, which no stick's driver allows
                strays = set(filter(host.is_usb, strays))
            each = replace(
                self._allocated(hold, discovered),
                ours=hold.ours and hold.resource not in theirs,
                strays=frozenset(strays),
                placed=frozenset((at, *host.real([path])) for at, path in hold.placed.items()),
                ended=hold in dropped or hold.holder == UNKNOWN_CLAIM,
                present=bool(hold.links and not device and strays >= nodes),
            )
            # A name that stands for a number now means other hardware.
            if guarded or (device and each.exclusive and not nodes <= {*host.paths_of(device)}):
                each = replace(each, exclusive=frozenset())
            if hold.ours or strays:
                devices.append(each)
            moves = any(
                node.origin or targets[node.host_path] != node.host_path for node in hold.nodes
            )
            if hold.ours and device and not (moves or each.admitting or each.ended):
                settled[hold] = each
            elif (
                hold.nodes
                and self.serving
                and hold not in dropped
                and self._follows(
                    hold, usb or not any(node.startswith(replug.AWAY) for node in nodes)
                )
            ):
                watched.update(n.host_path for n in hold.nodes)
                watched.update(replug.successors(n.host_path) for n in hold.nodes if n.origin)
                since = self._lead(hold, targets, updates)
                histories[hold] = self._history(hold, nodes, since, host)
        self._settled, self._histories, self._watched = settled, histories, sorted(watched)
        if self.serving:
            self._count_stale()
            self._remove_unused_links(holds, unknown)
        has_strays = any(each.strays for each in devices)
        self._before_strays = (self._before_strays or self.discovered) if has_strays else None
        paths = {}
        if has_strays:
            paths = unshared_paths(discovered, host.own_paths_of, self._before_strays)
        return Holders(tuple(devices), unknown, paths, self._retired(devices, discovered)), updates

    def _allocated(self, hold: Hold, discovered: Snapshot) -> AllocatedDevice:
        """All that needs no look at the host."""
        found = _found(hold, discovered)
        device, (rank, since) = found or hold.device, self._seen.get(hold.holder, (0, -math.inf))
        is_new = self._clock.now() < since + _ADMISSION_SECONDS
        return AllocatedDevice(
            holder=hold.holder,
            api=hold.api,
            resource=hold.resource,
            id=device.id,
            ours=hold.ours,
            served=found is not None,
            pods=hold.pods,
            container=hold.container,
            # The note of an earlier Allocate may outlast a device's need for one.
            exclusive=frozenset(
                [*device.exclusive, *(() if hold.allocation else hold.device.exclusive)]
            ),
            consumes=consumption(device),
            part_of=device.part_of,
            admitting=bool(hold.allocation and device.exclusive and is_new),
            rank=rank,
        )

    def _has_its_plugin(self, hold: Hold) -> bool:
        if hold.allocation:
            return self._running_plugins.get(hold.resource, False)
        if hold.resource == self._driver.name:
            return False
        registry = self._settings.kubelet_root / layout.REGISTRY
        paths = [*sockets_of(registry, hold.resource), *registry.glob(f"{hold.resource}*")]
        gone = (sockets.State.DEAD, sockets.State.MISSING)
        return any(sockets.probe(path) not in gone for path in paths)

    def _follows(self, hold: Hold, is_sure: bool) -> bool:
        """Two plugins that both point a link could undo each other's work with an older scan. And
        one without USB devices may not see the host's, and would take a stick for unplugged."""
        return hold.ours or (is_sure and not sources.is_being_served(self._settings, hold.resource))

    def _lead(
        self, hold: Hold, targets: Mapping[str, str], updates: dict[str, dict[str, str]]
    ) -> float:
        """Have the holder's next containers get those targets. Returns since when they do."""
        since = 0.0
        for link in hold.links:
            try:
                since = max(since, self.links.point(link, targets[link.original]))
            except OSError as error:
                self._say(
                    hold, logging.ERROR, f"the containers of {hold.title} cannot restart: {error}"
                )
        if hold.api == "dra":
            uid = hold.holder.removeprefix("claim ")
            for path, at, _ in hold.nodes:
                if targets[path] != hold.placed[at]:
                    updates.setdefault(uid, {})[at] = targets[path]
            since = time.time()
            if hold not in self._histories:
                spec = self._settings.cdi_directory / f"k8s.{self._driver.name}-claim_{uid}.json"
                with contextlib.suppress(OSError):
                    if all(os.fsencode(to) in spec.read_bytes() for to in targets.values()):
                        since = spec.stat().st_mtime
        return since

    def _history(
        self, hold: Hold, nodes: frozenset[str], since: float, host: replug.HostPaths
    ) -> replug.NodeHistory:
        if not (history := self._histories.get(hold)):
            first = [hold.placed[node.container_path] for node in hold.nodes]
            history = replug.NodeHistory([(0, frozenset(host.real(first)))])
        if history.note(nodes, since):
            self._driver.rescan()  # its own scan may not have seen that yet
            self._wake()
        return history

    def _count_stale(self) -> None:
        running, stale = self._runtime.last_running, []
        for hold, history in self._histories.items():
            started = running and [c.created for pod in hold.pods for c in running.get(pod, ())]
            if history.is_stale(None if running is None else started or ()):
                stale.append(hold)
                self._say(hold, logging.WARNING, history.warning(hold.title, hold.device.id))
        self._said = {key: said for key, said in self._said.items() if key in self._histories}
        self.stale = Counter(name for name, _ in {(h.resource, h.device.id) for h in stale})

    def _remove_unused_links(self, holds: Iterable[Hold], unknown: Reason | None) -> None:
        if not unknown:
            with contextlib.suppress(OSError):  # they harm nobody
                self.links.remove_all_but({link.directory for h in holds for link in h.links})

    def _retired(self, devices: Sequence[AllocatedDevice], discovered: Snapshot) -> frozenset[str]:
        """Without an endpoint the kubelet cannot restart a holder's containers, and without a list
        from some plugin it never strikes a holder from its checkpoint."""
        settings, driver = self._settings, self._driver.name
        served = {offer.name for offer in discovered.offers("device-plugin")}
        held = [each for each in devices if each.api == "device-plugin" and not each.ended]
        ours = [
            name
            for name in {each.resource for each in held if each.ours} - served - self._ever_theirs
            if sources.was_offered_by(driver, settings, name)
            # The first release left a directory, and did not sign it.
            or (
                settings.device_state(name).is_dir()
                and not sources.owner_file(settings, name).exists()
            )
        ]
        if not (served or ours) and any(each.holder in self._awaited for each in held):
            return frozenset([f"{driver}/{_STAND_IN}"])  # another plugin's name is not ours to take
        return frozenset(
            name
            for name in ours
            if self.serving and not self._running_plugins.get(name)
            if not sources.is_being_served(settings, name)
        )

    async def _release(self, devices: Iterable[AllocatedDevice]) -> None:
        """Have the kubelet strike from its checkpoint those of these holders that have ended."""
        if not (held := [each for each in devices if each.api == "device-plugin"]):
            return
        ready = await self._runtime.ready()
        suspects = {(d.resource, d.id) for d in held if not (ready and d.pods <= ready)}
        if not suspects or is_marked(self._settings.plugin_directory):
            return
        try:
            reply = await pod_resources.list_pods(self._socket, _CALL_SECONDS)
        except (OSError, RpcError) as error:
            self._unanswered(
                error.code.name if isinstance(error, RpcError) else str(error.strerror)
            )
            return
        self._silent_since = None
        pods = {(pod.namespace, pod.name) for pod in reply.pod_resources}
        unlisted = (
            suspects - pod_resources.holders(reply).keys()
        )  # the checkpoint tells which ended
        state, now = (pods, unlisted, self.resends.copy()), self._clock.now()
        if unlisted and (state != self._resent[0] or now > self._resent[1] + _RESEND_SECONDS):
            self._resent = state, now
            self.resend()

    def _unanswered(self, reason: str) -> None:
        now = self._clock.now()
        kubelet = self._settings.plugin_directory / layout.KUBELET_SOCKET
        if self._silent_since is None:
            self._silent_since = now
        elif now > self._silent_since + _PATIENCE_SECONDS and os.path.exists(kubelet):
            self._silent_since = math.inf
            cause = (
                f"cannot ask the kubelet at {self._socket} ({reason}), so a pod that has ended may "
                "go on counting as a holder"
            )
            fix = (
                "mount the kubelet's pod-resources directory, and see that --kubelet-root is its "
                "--root-dir. To release a device by hand, start any pod on this node that gets a "
                "device from a device plugin"
            )
            log.warning("%s", with_fix(cause, fix))

    def _say(self, hold: Hold, level: int, message: str) -> None:
        if self._said.get(hold) != message:
            self._said[hold] = message
            log.log(level, "%s", message, extra={"resource": hold.resource})


def _found(hold: Hold, discovered: Snapshot) -> Device | None:
    """The device that is served under the holder's name for it."""
    if not hold.ours:
        return None
    found = discovered.find(hold.api, hold.resource, hold.device.id)
    if found is None and hold.api == "dra" and not hold.title:  # of a claim without a record
        named = (d for offer in discovered.offers("dra") for d in offer.devices.values())
        return next((d for d in named if dra_name(d.id) == hold.device.id), None)
    return found


def _has_usb(discovered: Snapshot, host: replug.HostPaths) -> bool:
    return any(
        device.attributes.get("bus") == "usb" or any(map(host.is_usb, host.paths_of(device)))
        for offer in discovered.resources.values()
        for device in offer.devices.values()
    )


def _heir(hold: Hold, discovered: Snapshot) -> Device | None:
    """Hardware of the same ID under another name. A USB node is found by its origin instead."""
    found = (offer.devices.get(hold.device.id) for offer in discovered.resources.values())
    heirs = [d for d in found if d and d.attributes.get("bus") not in (None, "usb")]
    return heirs[0] if len(heirs) == 1 else None


def _unknown(cause: str, fix: str) -> Reason:
    return Reason("held", cause, fix, "no free device is offered, as pods may hold any")


def _unreadable(path: Path | str, error: OSError, mounted: str) -> Reason:
    fix = files.fix_for(error, f"run as root, {mounted}")
    return _unknown(f"cannot read {path}: {error.strerror}", fix)
