"""Decide which slices to write, given the pool that should exist and the slices that do."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from nodeplug._lib.kube.conversion import GROUP
from nodeplug._lib.kube.objects import Object, list_at, membership, metadata
from nodeplug._names import digest
from nodeplug.plugin.dra.slices.compare import keep_taint_times, same
from nodeplug.plugin.dra.slices.pool import Bundle, Load, Pool, natural_order


@dataclass(frozen=True)
class Owner:
    """Whose slices these are. The pool is named after the node."""

    driver: str
    node: str
    node_uid: str


@dataclass
class Plan:
    """Whole v1 slices. Deleting comes last, so that the old pool lasts until the new one starts."""

    update: list[Object] = field(default_factory=list)
    create: list[Object] = field(default_factory=list)
    delete: list[Object] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.update or self.create or self.delete)


@dataclass
class _Bin:
    """The future content of one slice."""

    name: str
    units: list[Bundle] = field(default_factory=list)
    load: Load = field(default_factory=Load)

    def add(self, unit: Bundle, load: Load, minor: int) -> bool:
        total = self.load.plus(load)
        if fits := total.fits(minor):
            self.units.append(unit)
            self.load = total
        return fits


def plan_slices(owner: Owner, pool: Pool, existing: Collection[Object]) -> Plan:
    ours = {_name(s): s for s in existing if membership(s).pool == owner.node}
    newest_first = sorted(ours.values(), key=lambda s: (-_generation(s), _name(s)))
    taken = {_name(s) for s in existing}
    bins = _pack(pool, newest_first, _names(owner, taken))
    stored = {d["name"]: d for s in reversed(newest_first) for d in list_at(s, "spec", "devices")}
    wanted = {b.name: _slice(owner, b, len(bins), ours.get(b.name), stored) for b in bins}
    generation = _next_generation(wanted, ours)
    plan = Plan(delete=[s for s in existing if _name(s) not in wanted])
    for name, body in wanted.items():
        body["spec"]["pool"]["generation"] = generation
        if name not in ours:
            plan.create.append(body)
        elif not _matches(body, ours[name]):
            plan.update.append(body)
    return plan


def is_complete(slices: Collection[Object]) -> bool:
    """Whether the scheduler would allocate from these slices."""
    newest = max(map(_generation, slices), default=0)
    counts = [membership(s).slice_count for s in slices if _generation(s) == newest]
    return set(counts) == {len(counts)}


def _pack(pool: Pool, slices: list[Object], new_names: Iterator[str]) -> list[_Bin]:
    """Leave each entry in the slice where it is, unless that takes more slices than needed."""
    loaded = [(unit, unit.load) for unit in pool.units]
    homes = {key: _name(s) for s in reversed(slices) for key in _keys(s["spec"])}
    kept = {_name(s): _Bin(_name(s)) for s in slices}
    homeless = []
    for unit, load in loaded:
        home = homes.get(
            next(_keys({"devices": unit.devices, "sharedCounters": unit.counter_sets}))
        )
        if home is None or not kept[home].add(unit, load, pool.minor):
            homeless.append((unit, load))
    occupied = [b for b in kept.values() if b.units]
    fresh = _first_fit([], loaded, pool.minor)
    # From the fewest writes to the most: add slices, top up those that exist, start again.
    bins = occupied + _first_fit([], homeless, pool.minor)
    if len(bins) > len(fresh):
        bins = min(_first_fit(occupied, homeless, pool.minor), fresh, key=len)
    # A pool without devices keeps one empty slice, which shows that the driver runs.
    bins = bins or [_Bin("")]
    spare = itertools.chain(sorted(kept.keys() - {b.name for b in bins}), new_names)
    for each in bins:
        each.name = each.name or next(spare)
    return bins


def _first_fit(bins: list[_Bin], loaded: list[tuple[Bundle, Load]], minor: int) -> list[_Bin]:
    first_with_room: dict[Load, int] = {}  # bins only fill, so no search needs to start again
    for unit, load in loaded:
        index = first_with_room.get(load, 0)
        while index < len(bins) and not bins[index].add(unit, load, minor):
            index += 1
        if index == len(bins):
            bins.append(_Bin("", [unit], load))
        first_with_room[load] = index
    return bins


def _keys(spec: Object) -> Iterator[tuple[str, str]]:
    for section in ("sharedCounters", "devices"):
        for entry in spec.get(section) or ():
            yield section, entry["name"]


def _names(owner: Owner, taken: set[str]) -> Iterator[str]:
    """Fixed names, so that a create whose answer was lost cannot leave a duplicate."""
    readable = f"{owner.driver}-{owner.node}"[:200].rstrip("-.")
    unique = digest(f"{owner.driver}/{owner.node}")[:8]
    names = (f"{index:05x}-{readable}-{unique}" for index in itertools.count())
    return (name for name in names if name not in taken)


def _slice(
    owner: Owner, content: _Bin, count: int, old: Object | None, stored: dict[str, Object]
) -> Object:
    devices = sorted((d for unit in content.units for d in unit.devices), key=natural_order)
    sets = sorted((s for unit in content.units for s in unit.counter_sets), key=natural_order)
    spec: Object = {
        "driver": owner.driver,
        "nodeName": owner.node,
        "pool": {"name": owner.node, "resourceSliceCount": count},
    }
    if devices:
        spec["devices"] = keep_taint_times(devices, stored)
    if sets:
        spec["sharedCounters"] = sets
    node = {"apiVersion": "v1", "kind": "Node", "name": owner.node, "uid": owner.node_uid}
    meta = {
        **(old["metadata"] if old else {}),
        "name": content.name,
        "ownerReferences": [{**node, "controller": True}],
    }
    return {"apiVersion": f"{GROUP}/v1", "kind": "ResourceSlice", "metadata": meta, "spec": spec}


def _next_generation(wanted: dict[str, Object], ours: dict[str, Object]) -> int:
    """The generation rises only if the scheduler could otherwise see a mixed pool as complete."""
    generation = max(map(_generation, ours.values()), default=1)
    current = {name: s for name, s in ours.items() if _generation(s) == generation}
    for body in wanted.values():
        body["spec"]["pool"]["generation"] = generation
    changed = [n for n, s in current.items() if n not in wanted or not _matches(wanted[n], s)]
    one_write = len(changed) == 1 and current.keys() == wanted.keys()
    return generation if not changed or one_write else generation + 1


def _matches(ours: Object, theirs: Object) -> bool:
    owners = [reference.get("uid") for reference in list_at(theirs, "metadata", "ownerReferences")]
    node_uid = ours["metadata"]["ownerReferences"][0]["uid"]
    return node_uid in owners and same(ours["spec"], theirs["spec"])


def _name(body: Object) -> str:
    return metadata(body)["name"]


def _generation(body: Object) -> int:
    return membership(body).generation
