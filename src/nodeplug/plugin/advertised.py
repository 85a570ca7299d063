"""The one rule for which devices are listed, to the kubelet and in ResourceSlices. No I/O.

The kubelet and the scheduler each keep a device from a second pod only by its name: a resource and
an ID, or a name in the pool. Neither knows of the other, of a name that has changed, of two names
for one piece of hardware, or of a container that outlives its pod. So a free device is kept back
for as long as a pod that got it would get hardware that is shared, dirty or missing.

A device that was last known as held stays listed whatever is wrong with it. A restarted kubelet
fails each pod whose devices are not listed (`devicesToAllocate`), and the scheduler counts the
counters only of devices that it can see.

Both may be behind, so Allocate, PreStartContainer and NodePrepareResources ask `InUse` again.
"""

import contextlib
import posixpath
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from nodeplug.errors import Reason
from nodeplug.model import Api, Device
from nodeplug.plugin.snapshot import ResourceDevices, Snapshot

if TYPE_CHECKING:
    from fractions import Fraction

Name: TypeAlias = tuple[str, str]  # a resource's full name, and a device's ID
Counters: TypeAlias = Mapping[tuple[str, str], "Fraction"]  # by counter set and counter

_APIS = {"dra": "DRA", "device-plugin": "the device plugin API"}
UNKNOWN_CLAIM = "claim of an unknown UID"  # the scheduler may have forgotten it
_WAIT = "wait until that holder has ended"


@dataclass(frozen=True, slots=True, kw_only=True)
class AllocatedDevice:
    """One device of one holder, seen in the light of the last scan.

    holder: "pod <UID>" or "claim <UID>". Tenants read the reasons, so they name no other's pod.
    served: it is still discovered under this name, by which the kubelet or the scheduler guards it.
    strays: the real host paths that it has, and that no served name accounts for.
    placed: each container path of its container, with the real host path.
    ended: the kubelet has let it go, but a container of its pod still runs.
    admitting: the kubelet may be about to ask for its pod's next device.
    present: it is no longer discovered, but its hardware has been followed and is there.
    rank: lower for those that were seen earlier.
    """

    holder: str
    api: Api
    resource: str
    id: str
    ours: bool = True
    served: bool = True
    pods: frozenset[str] = frozenset()
    container: str = ""
    strays: frozenset[str] = frozenset()
    placed: frozenset[tuple[str, ...]] = frozenset()
    exclusive: frozenset[str] = frozenset()
    consumes: Counters = field(default_factory=dict, hash=False)
    part_of: str | None = None
    ended: bool = False
    admitting: bool = False
    present: bool = False
    rank: int = 0

    def is_named(self, api: Api, resource: str, id_: str) -> bool:
        """Under DRA all resources share one pool."""
        same = self.ours and (self.api, self.id) == (api, id_)
        return same and (api == "dra" or self.resource == resource)


@dataclass(frozen=True)
class Holders:
    """What pods hold.

    unknown: why some may be missing. What was last known of those is still in `devices`.
    paths: those real host paths of each discovered device that are not shared on purpose. They
        are looked up only while some holder has strays.
    retired: device plugin resources that are held, and that neither we nor others serve.
    """

    devices: tuple[AllocatedDevice, ...] = ()
    unknown: Reason | None = None
    paths: Mapping[Name, tuple[str, ...]] = field(default_factory=dict)
    retired: frozenset[str] = frozenset()


class HookState(NamedTuple):
    """resets: the driver has `reset`. blocked: why a device's hooks could not run, if any can't."""

    resets: bool = False
    blocked: Callable[[Device], Reason | None] | None = None


class Features(NamedTuple):
    """What the cluster keeps of a ResourceSlice. None until it has been asked."""

    taints: bool | None = None
    counters: bool | None = None


class Conflict(NamedTuple):
    reason: Reason
    rivals: tuple[AllocatedDevice, ...] = ()


def advertised(
    discovered: Snapshot,
    holders: Holders,
    hooks: HookState,
    features: Features,
    unwritable: Mapping[str, Reason],
) -> Snapshot:
    """`discovered`, with the reason for each device that is not listed.

    unwritable: by resource, why its state cannot be written.
    """
    # A pod may ask for two resources that overlap, and the second must still be there for it.
    lenient = (replace(d, exclusive=frozenset()) if d.admitting else d for d in holders.devices)
    in_use = InUse(lenient, discovered, holders, hooks)
    held = {_name(d.api, d.resource, d.id): d for d in holders.devices if d.ours and not d.ended}
    awaited: set[AllocatedDevice] = set()

    def why(offer: ResourceDevices, device: Device) -> Reason | None:
        if reason := offer.unusable.get(device.id) or unwritable.get(offer.name) or holders.unknown:
            return reason
        if reason := unenforced_taint(device, offer.api, features):
            return reason
        counted = offer.api == "dra" and bool(features.counters)
        if conflict := in_use.conflict(offer, device, scheduler_counts=counted):
            awaited.update(conflict.rivals)
            return conflict.reason
        return hooks.blocked(device) if hooks.blocked else None

    offers = {}
    for name, offer in discovered.resources.items():
        is_calm = not (in_use.touches_any or hooks.blocked or holders.unknown or name in unwritable)
        doubtful = {*offer.special, *offer.unusable, *in_use.ids} if is_calm else offer.devices
        withheld = {}
        for id_ in doubtful:
            if id_ in offer.devices and (reason := why(offer, offer.devices[id_])):
                if holder := held.get(_name(offer.api, name, id_)):
                    awaited.add(holder)  # once it has ended, the device must leave the list
                else:
                    withheld[id_] = reason
        kept = (d for d in held.values() if d.present and d.is_named("device-plugin", name, d.id))
        followed = frozenset(d.id for d in kept)
        offers[name] = replace(offer, withheld=withheld, followed=followed)
    retired = holders.retired - {offer.name for offer in discovered.offers("device-plugin")}
    claims = any(d.api == "dra" and d.ours for d in holders.devices)
    return replace(
        discovered,
        resources=offers,
        retired=retired,
        dra_retired=claims and not discovered.offers("dra"),
        awaited=frozenset(d.holder for d in awaited),
    )


def unenforced_taint(device: Device, api: Api, features: Features) -> Reason | None:
    if api == "dra" and features.taints:
        return None
    for taint in _entries(device, "taints"):
        if taint.get("effect") != "None":
            if api == "dra" and features.taints is None:
                return Reason("held", "it has a taint, which this cluster may not enforce", "wait")
            who = "this cluster" if api == "dra" else "the device plugin API"
            cause = f"it has the taint {taint.get('key')}, which {who} does not enforce"
            return Reason("held", cause, "cure it, or use DRA with the gate DRADeviceTaints")
    return None


class InUse:
    """Some holders, indexed so that asking about a device costs the same however many they are."""

    def __init__(
        self,
        devices: Iterable[AllocatedDevice],
        discovered: Snapshot,
        holders: Holders,
        hooks: HookState,
    ) -> None:
        self._discovered = discovered
        self._paths = holders.paths
        self._resets = hooks.resets
        self._index: dict[Hashable, list[AllocatedDevice]] = defaultdict(list)
        self.ids: set[str] = set()  # those that a plain device can conflict by
        self.touches_any = False
        for each in devices:
            keys: list[Hashable] = [("exclusive", name) for name in each.exclusive]
            keys += (("counter", key) for key in each.consumes)
            keys += (("path", path) for path in each.strays)
            keys += (("within", above) for path in each.strays for above in _upwards(path))
            self.touches_any |= bool(each.strays)
            if each.ours:
                keys += [("id", each.id), ("part of", each.part_of)]
                self.ids.update([each.id] if each.ended or not each.served else [])
                self.ids.update([each.part_of] if each.part_of and hooks.resets else [])
            for key in keys:
                self._index[key].append(each)

    def conflict(
        self,
        offer: ResourceDevices,
        device: Device,
        *,
        pods: frozenset[str] = frozenset(),
        beside: Iterable[Device] = (),
        scheduler_counts: bool = False,
    ) -> Conflict | None:
        """Why the device cannot go to a further holder.

        pods: those that it is for. Their own devices may overlap it, but not exceed a counter.
        beside: the others that they ask for at the same time.
        scheduler_counts: only what the scheduler cannot see is ours to count.
        """
        for rival, has in self._rivals(offer, device):
            if not (pods and rival.pods == pods and not rival.ended):
                return Conflict(Reason("held", f"{rival.holder} {has}", _WAIT), (rival,))
        return self._overdrawn(offer, device, beside, scheduler_counts)

    def _rivals(
        self, offer: ResourceDevices, device: Device
    ) -> Iterator[tuple[AllocatedDevice, str]]:
        def find(*keys: Hashable) -> Iterator[AllocatedDevice]:
            found = (rival for key in keys for rival in self._index.get(key, ()))
            return (r for r in found if r.ended or not r.is_named(offer.api, offer.name, device.id))

        def former(rival: AllocatedDevice) -> str:
            return f"as {rival.id} of {rival.resource} through {_APIS[rival.api]}"

        for rival in find(("id", device.id)):
            if rival.is_named(offer.api, offer.name, device.id):
                ended = "has been deleted, but its container still runs with it"
                yield rival, "holds it" if rival.holder == UNKNOWN_CLAIM else ended
            elif not rival.served:
                yield rival, f"still holds it, {former(rival)}"
        for path in self._paths.get((offer.name, device.id), ()):
            for rival in find(("within", path), *(("path", above) for above in _upwards(path))):
                yield rival, f"still holds {path}, {former(rival)}"
        for name in device.exclusive:
            for rival in find(("exclusive", name)):
                yield rival, f"holds {name}, {former(rival)}"
        if self._resets:  # wiping either would wipe the other under its holder
            for rival in find(("part of", device.id), ("id", device.part_of)):
                yield rival, f"holds {rival.id}, and one is a part of the other"

    def _overdrawn(
        self,
        offer: ResourceDevices,
        device: Device,
        beside: Iterable[Device],
        scheduler_counts: bool,
    ) -> Conflict | None:
        if not (wanted := consumption(device)):
            return None
        others = [consumption(each) for each in beside if each.id != device.id]
        for key, amount in wanted.items():
            users = {
                _name(each.api, each.resource, each.id): each  # a shared device counts once
                for each in self._index.get(("counter", key), ())
            }
            users.pop(_name(offer.api, offer.name, device.id), None)
            if scheduler_counts and all(map(self._is_in_a_slice, users.values())):
                continue
            uses = [*(each.consumes for each in users.values()), *others]
            if amount + sum(use.get(key, 0) for use in uses) > self._budget(*key):
                cause = f"the counter {key[1]} of the counter set {key[0]} is used up"
                fix = "wait until a holder of that set has ended, or ask for less of it"
                return Conflict(Reason("held", cause, fix), tuple(users.values()))
        return None

    def _is_in_a_slice(self, held: AllocatedDevice) -> bool:
        offers = self._discovered.offers("dra") if held.api == "dra" else ()
        return any(
            held.id in o.devices and o.devices[held.id].healthy and held.id not in o.unusable
            for o in offers
        )

    def _budget(self, counter_set: str, counter: str) -> "Fraction | int":
        from nodeplug._lib.kube.quantity import parse_quantity  # few drivers have counters

        with contextlib.suppress(KeyError, ValueError):
            return parse_quantity(self._discovered.budgets[counter_set][counter])
        return 0


def consumption(device: Device) -> Counters:
    """Only DRA has checked it. What cannot be read is more than any counter set has."""
    if not device.dra.get("consumesCounters"):
        return {}
    from nodeplug._lib.kube.quantity import parse_quantity

    try:
        return {
            (str(use["counterSet"]), str(name)): parse_quantity(amount["value"])
            for use in device.dra["consumesCounters"]
            for name, amount in use["counters"].items()
        }
    except (LookupError, TypeError, AttributeError, ValueError):
        return {("(unreadable)", "(unreadable)"): parse_quantity(1)}


def unshared_paths(
    discovered: Snapshot,
    real_paths: Callable[[Device], Iterable[str]],
    before: Snapshot | None = None,
) -> dict[Name, tuple[str, ...]]:
    """Less those that several devices have with no `exclusive` name in common.

    before: an earlier scan. The last GPU's control node is still shared when the others have gone.
    """
    paths = {
        (offer.name, device.id): (device, set(real_paths(device)))
        for offer in discovered.resources.values()
        for device in offer.devices.values()
    }
    common: dict[str, set[str]] = {}
    shared = set()
    for device, own in paths.values():
        for path in own:
            if path not in common:
                common[path] = set(device.exclusive)
            else:
                common[path].intersection_update(device.exclusive)
                if not common[path]:
                    shared.add(path)
    if before and before is not discovered:
        earlier = unshared_paths(before, real_paths)
        for offer in before.resources.values():
            for was in offer.devices.values():
                now, own = paths.get(name := (offer.name, was.id), (was, set()))
                if (now.nodes, now.exclusive) == (was.nodes, was.exclusive):
                    own.intersection_update(earlier.get(name, ()))
    return {name: tuple(sorted(own - shared)) for name, (_, own) in paths.items() if own - shared}


def _entries(device: Device, name: str) -> Iterator[Mapping[str, object]]:
    given = device.dra.get(name) or ()
    for entry in given if isinstance(given, list | tuple) else [given]:
        yield entry if isinstance(entry, Mapping) else {"key": entry}


def _name(api: Api, resource: str, id_: str) -> Name:
    return ("" if api == "dra" else resource), id_


def _upwards(path: str) -> Iterator[str]:
    """The path and its directories, since a directory stands for the nodes in it."""
    while path not in ("/", ""):
        yield path
        path = posixpath.dirname(path)
