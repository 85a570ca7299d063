"""Keep this node's ResourceSlices equal to the inventory: list, watch, and write what differs."""

import asyncio
import contextlib
import functools
import logging
import random
import re
from collections import deque
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn, TypeAlias, assert_never

from nodeplug._lib.host.backoff import Backoff, Budget
from nodeplug._lib.host.locks import FileLock
from nodeplug._lib.host.tasks import together
from nodeplug._lib.kube.client import Collection
from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.objects import Object, at, list_at, metadata
from nodeplug.errors import NodeplugError, Reason, with_fix
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.cluster import Cluster
from nodeplug.plugin.dra.slices.compare import dropped_fields, has_lists, keep_taint_times
from nodeplug.plugin.dra.slices.plan import Owner, Plan, is_complete, plan_slices
from nodeplug.plugin.dra.slices.pool import Pool, pool_of
from nodeplug.plugin.observe.metrics import SLICE_WRITES
from nodeplug.plugin.snapshot import Snapshot

log = logging.getLogger(__name__)


PublisherEvent: TypeAlias = Literal[
    "accepted", "refused", "changed", "listing", "watching", "comparing", "complete", "incomplete"
]


class PublisherState(NamedTuple):
    refused: bool = False  # the kubelet would start pods without their devices, so attract none
    must_list: bool = False  # our view of the slices cannot be trusted
    must_compare: bool = False  # the slices may differ from the inventory
    watching: bool = False
    complete: bool = False  # the last comparison left a whole pool, ours or another instance's

    @property
    def ready(self) -> bool:
        return self.complete and self.watching  # without a watch, a wipe would go unseen


def advance(state: PublisherState, event: PublisherEvent) -> PublisherState:
    match event:
        case "accepted":  # by a kubelet that may just have started, and so wiped the slices
            return state._replace(refused=False, must_list=True, must_compare=True)
        case "refused":  # a kubelet repeats that for ever
            return state if state.refused else state._replace(refused=True, must_compare=True)
        case "changed" | "comparing":  # cleared first, so that a change meanwhile is not lost
            return state._replace(must_compare=event == "changed")
        case "listing":
            return PublisherState(refused=state.refused, must_compare=True)
        case "watching":
            return state._replace(watching=True)
        case "complete" | "incomplete":
            return state._replace(complete=event == "complete")
    assert_never(event)


class SliceView:
    """A watch lags behind our writes, so a slice's events are skipped until our write comes back.

    Events are in order, so this hides no later change: not even a deletion right after a create.
    A slice that we wrote is remembered as it was sent. Whatever the server then dropped or changed
    would otherwise be written again, for ever.
    """

    def __init__(self) -> None:
        self.slices: dict[str, Object] = {}
        self._echoes: dict[str, tuple[str, str | None]] = {}

    def listed(self, items: list[Object]) -> None:
        known = {_revision(body): body for body in self.slices.values()}
        self.slices = {metadata(i)["name"]: known.get(_revision(i), i) for i in items}
        self._echoes.clear()

    def observed(self, kind: str, body: Object) -> bool:
        """Take in a watch event, and say whether it is news."""
        if kind == "BOOKMARK":
            return False
        name, (uid, version) = metadata(body)["name"], _revision(body)
        if name in self._echoes:
            if self._echoes[name] == (uid, None if kind == "DELETED" else version):
                del self._echoes[name]
            return False
        if kind == "DELETED":
            self.slices.pop(name, None)
        else:
            self.slices[name] = body
        return True

    def wrote(self, sent: Object, stored: Object) -> None:
        name, spec = metadata(stored)["name"], sent["spec"]
        if metadata(stored)["resourceVersion"] != sent["metadata"].get("resourceVersion"):
            self._echoes[name] = _revision(stored)  # a write that changes nothing has no event
        if "devices" in spec:
            by_name = {device["name"]: device for device in list_at(stored, "spec", "devices")}
            spec = {**spec, "devices": keep_taint_times(spec["devices"], by_name)}
        meta = {k: v for k, v in stored["metadata"].items() if k != "managedFields"}
        meta["ownerReferences"] = sent["metadata"]["ownerReferences"]
        self.slices[name] = {**sent, "metadata": meta, "spec": spec}

    def deleted(self, body: Object) -> None:
        name = metadata(body)["name"]
        del self.slices[name]
        self._echoes[name] = (metadata(body)["uid"], None)


def _revision(body: Object) -> tuple[str, str]:
    return metadata(body)["uid"], metadata(body)["resourceVersion"]


STATUS_KEY = "slices"

_RELIST_SECONDS = (900, 1800)
_HEALTHY_WATCH_SECONDS = 10
_TAKEOVER_SECONDS = 0.25  # only while another instance publishes something else than we would
_REGISTRATION_SECONDS = 3  # a kubelet looks for new sockets once a second
_WRITES_AT_ONCE = 4
_LIST_FIX = "give no list, or turn on the feature gate DRAListTypeAttributes and restart the driver"
_PROBES: dict[str, tuple[str, str, Object]] = {
    "taints": (
        "taints",
        "DRADeviceTaints",
        {"devices": [{"name": "a", "taints": [{"key": "a", "effect": "NoSchedule"}]}]},
    ),
    "counters": (
        "sharedCounters",
        "DRAPartitionableDevices",
        {"sharedCounters": [{"name": "a", "counters": {"a": {"value": "1"}}}]},
    ),
}
_STALE = (404, 409, 410)  # our view is out of date, which a list cures


class Publisher:
    """Of several instances, the one that holds the lock writes. The others watch, to take over."""

    def __init__(self, context: Context, cluster: Cluster, node: str, state: Path) -> None:
        self._context = context
        self._clock = context.clock
        self._inventory = context.inventory
        self._cluster = cluster
        self._node = node
        self._node_uid = ""
        self._fields = f"spec.driver={context.driver.name},spec.nodeName={node}"
        self._lock = FileLock(state / "slices.lock")
        self._view = SliceView()
        self._pool: tuple[Snapshot, Pool] | None = None
        self._probed: set[str] = set()
        self._refused: dict[str, Object] = {}  # the entries that the API server will not take
        self._backoff = Backoff(first=0.1, last=20)
        self._budget = Budget(self._clock, burst=100)  # bounds a fight with another writer
        self._wake = asyncio.Event()
        self._answered = asyncio.Event()
        self._patient_until = self._clock.now() + _REGISTRATION_SECONDS
        self._state = PublisherState()
        self._reported: set[str] = set()

    def registered(self, accepted: bool) -> None:
        self._answered.set()
        if accepted or not self._state.refused:
            self._wake_for("accepted" if accepted else "refused")

    async def run(self) -> NoReturn:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._inventory.follow(lambda _: self._wake_for("changed")))
                self._try_lock()
                await self._publish_for_ever()
        finally:
            self._lock.release()

    def _note(self, event: PublisherEvent) -> None:
        self._state = advance(self._state, event)

    def _wake_for(self, event: PublisherEvent) -> None:
        self._note(event)
        self._wake.set()

    async def _publish_for_ever(self) -> NoReturn:
        failures = 0
        while True:
            try:
                await self._list_and_watch()
                failures = 0
            except NodeplugError as error:
                self._failed(error, failures := failures + 1)
                if isinstance(error, ApiError) and error.retry_after:  # no change cuts this short
                    await self._clock.sleep(self._backoff.pause(error.retry_after))
                    continue
            if not self._state.must_list:
                self._wake.clear()
                await self._clock.wait(self._wake, self._backoff.pause())

    def _failed(self, error: NodeplugError, failures: int) -> None:
        status = error.status if isinstance(error, ApiError) else None
        if status in (400, 404, 422):
            self._cluster.forget()  # the server may have been upgraded
        reason = Reason("slices", error.cause, error.fix, "cannot publish ResourceSlices")
        if status in _STALE and failures <= 3:
            log.debug("listing the slices again: %s", error)
        elif self._context.status.set(STATUS_KEY, reason):
            log.error("%s", reason)

    async def _list_and_watch(self) -> None:
        """Returns when the watch has ended, or a new list is due."""
        self._note("listing")
        slices = await self._cluster.slices()
        listing = await slices.list(fields=self._fields)
        self._view.listed(listing.items)
        began, seconds = self._clock.now(), random.randint(*_RELIST_SECONDS)
        events: deque[tuple[str, Object]] = deque()
        watch = asyncio.create_task(self._watch(slices, listing.version, seconds, events))
        del listing
        try:
            while not self._state.must_list and self._clock.now() < began + seconds:
                self._wake.clear()
                while events:
                    if self._view.observed(*events.popleft()):
                        self._note("changed")
                if self._state.must_compare:
                    self._note("complete" if await self._publish(slices) else "incomplete")
                if watch.done():
                    return watch.result()
                if self._state.ready:
                    self._context.status.set(STATUS_KEY, None)
                left = began + seconds - self._clock.now()
                pause = _TAKEOVER_SECONDS if self._state.must_compare else left
                await self._clock.wait(self._wake, pause)
        finally:
            if self._clock.now() - began > _HEALTHY_WATCH_SECONDS and self._state.watching:
                self._backoff.reset()
            watch.cancel()
            await asyncio.gather(watch, return_exceptions=True)

    async def _watch(
        self, slices: Collection, version: str, seconds: int, events: deque[tuple[str, Object]]
    ) -> None:
        opened = functools.partial(self._wake_for, "watching")
        stream = slices.watch(version, fields=self._fields, seconds=seconds, on_open=opened)
        try:
            async with contextlib.aclosing(stream):
                async for event in stream:
                    events.append(event)
                    self._wake.set()
        except ApiError as error:
            if not self._state.watching or error.retry_after:
                raise
            log.debug("the watch of the slices ended: %s", error)  # the next list tells more
        finally:
            self._wake.set()

    async def _publish(self, slices: Collection) -> bool:
        """Bring the slices up to date, and say whether a complete pool is published."""
        self._note("comparing")
        if self._state.refused:
            if self._try_lock():
                await self._write(slices, Plan(delete=list(self._view.slices.values())))
                self._lock.release()
            return True  # the refusal itself is the reason for not being ready
        owner_is_fresh = not self._node_uid and await self._owner_changed()
        plan = await self._plan()
        if plan and not self._try_lock():
            self._note("changed")  # so look again, until the writer has gone
            return is_complete(self._view.slices.values())
        if plan.create and not self._answered.is_set():
            # A pod that is scheduled before we are registered waits a minute for its second try.
            await self._clock.wait(self._answered, self._patient_until - self._clock.now())
            if self._state.refused:
                return True
        if plan:
            await self._budget.spend()
            # The garbage collector deletes the slices of a Node that has been created anew.
            if not owner_is_fresh and await self._owner_changed():
                plan = await self._plan()
            refused = dict(self._refused)
            try:
                await self._write(slices, plan)
            finally:
                if refused != self._refused:
                    self._pool = None
            self._backoff.reset()
            if not self._pool:  # devices were refused, so plan again without them
                self._wake_for("changed")
                return False
        return True

    async def _owner_changed(self) -> bool:
        node = await self._cluster.node(self._node)
        before, self._node_uid = self._node_uid, metadata(node)["uid"]
        runtime = at(node, "status", "nodeInfo", "containerRuntimeVersion")
        self._context.runtime.shown_by_node(str(runtime or ""))
        return self._node_uid != before

    async def _learn_features(self) -> None:
        """An API server drops the fields whose gates are off without a word, also in a dry run."""
        found = self._inventory.found
        special = (offer.devices[id_] for offer in found.offers("dra") for id_ in offer.special)
        used = {"counters"} if found.counter_sets else set()
        used |= {"taints"} if any(device.dra.get("taints") for device in special) else set()
        for feature in sorted(used - self._probed):
            field, gate, sample = _PROBES[feature]
            pool = {"name": self._node, "generation": 1, "resourceSliceCount": 1}
            spec = {"driver": self._context.driver.name, "nodeName": self._node, "pool": pool}
            body = {"metadata": {"generateName": "probe-"}, "spec": {**spec, **sample}}
            slices = await self._cluster.slices()
            stored = await slices.create({"kind": "ResourceSlice", **body}, dry_run=True)
            is_kept = field not in dict(dropped_fields(body["spec"], stored["spec"]))
            self._probed.add(feature)
            self._inventory.learn(self._inventory.features._replace(**{feature: is_kept}))
            if not is_kept:
                cause = f"this cluster ignores {feature}, so the driver keeps such devices back"
                fix = f"turn on the feature gate {gate}, and then restart the driver"
                self._report_once(with_fix(cause, fix), about=gate)

    async def _plan(self) -> Plan:
        driver, minor = self._context.driver.name, await self._cluster.minor()
        await self._learn_features()
        snapshot = self._inventory.current
        if not (self._pool and self._pool[0] is snapshot and self._pool[1].minor == minor):
            pool = await asyncio.to_thread(pool_of, driver, snapshot, minor, self._refused)
            self._pool = snapshot, pool
            for error in self._pool[1].withheld:
                self._report_once(
                    f"not published on Kubernetes 1.{minor}: {error}", about=error.cause
                )
        owner = Owner(driver, self._node, self._node_uid)
        existing = list(self._view.slices.values())
        return await asyncio.to_thread(plan_slices, owner, self._pool[1], existing)

    async def _write(self, slices: Collection, plan: Plan) -> None:
        writes = [(v, body) for v in ("update", "create", "delete") for body in getattr(plan, v)]
        for start in range(0, len(writes), _WRITES_AT_ONCE):
            batch = (self._write_one(slices, *w) for w in writes[start : start + _WRITES_AT_ONCE])
            await together(batch)
        if writes:
            counts = (len(plan.create), len(plan.update), len(plan.delete))
            log.info("ResourceSlices: %d created, %d updated, %d deleted", *counts)

    async def _write_one(self, slices: Collection, verb: str, body: Object) -> None:
        self._context.metrics.add(SLICE_WRITES, verb)
        if verb == "delete":
            await slices.delete(metadata(body)["name"], uid=metadata(body)["uid"])
            self._view.deleted(body)
            return
        try:
            stored = await (slices.create(body) if verb == "create" else slices.update(body))
        except ApiError as error:
            if not self._leave_out(culprits := _refused_devices(error, body)):
                raise (culprits[0][1] if culprits else error) from None
            return
        self._view.wrote(body, stored)
        for field, gate in dropped_fields(body["spec"], stored["spec"]):
            fix = f"turn on the feature gate {gate}" if gate else "run a Kubernetes that has it"
            cause = f"the API server dropped the field {field} from our ResourceSlices"
            message = with_fix(cause, f"{fix}, and then restart the driver")
            self._report_once(message, about=gate or field)

    def _leave_out(self, culprits: list[tuple[Object, ApiError]]) -> bool:
        """Until their descriptions change. Says whether that will alter the next write."""
        if self._context.settings.dry_run or not self._pool:
            return False
        entries = {entry["name"]: entry for unit in self._pool[1].units for entry in unit.devices}
        for device, error in culprits:
            self._refused[device["name"]] = entries[device["name"]]
            self._report_once(f"kept back, as the API server refuses {error}", about=error.cause)
        return bool(culprits)

    def _try_lock(self) -> bool:
        if not self._lock.held:
            self._lock.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._lock.held or self._lock.try_acquire()

    def _report_once(self, message: str, *, about: str) -> None:
        if about not in self._reported:
            self._reported.add(about)
            log.warning("%s", message)


def _refused_devices(error: ApiError, body: Object) -> list[tuple[Object, ApiError]]:
    """The API server names a device that it refuses only by its place in the slice."""
    devices = list_at(body, "spec", "devices")
    found: dict[int, tuple[Object, ApiError]] = {}
    for part in re.split(r"(?:, )?(?=spec\.devices\[)", error.message):
        place = re.match(r"spec\.devices\[(\d+)\]", part)
        if error.status == 422 and place and (index := int(place[1])) < len(devices):
            # Without its gate a list is dropped, and the attribute is then refused for being empty.
            emptied = has_lists(devices[index]) and "exactly one value" in part
            fix = _LIST_FIX if emptied else ""
            request = f"device {devices[index]['name']}"
            named = ApiError(error.status, part, request=request, reason=error.reason, fix=fix)
            found.setdefault(index, (devices[index], named))
    return list(found.values())
