"""From a cluster's facts to one view of its devices: who holds them, and who waits. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from nodeplug._lib.kube.objects import current_pools
from nodeplug.doctor.facts import Facts, PodFact, SkippedSource, Slice

# A driver has no word for "healthy": it offers a device, or it does not.
DeviceState = Literal["offered", "tainted", "unhealthy", "withdrawn"]


class DeviceStatus(Struct):
    name: str
    state: DeviceState
    holders: list[str]


class PodShare(Struct):
    pod: str
    count: int


class ResourceStatus(Struct, rename="camel"):
    node: str  # empty for devices that several nodes reach
    node_ready: bool | None
    name: str  # of the extended resource, or of the DRA driver
    api: Literal["device-plugin", "dra"]
    total: int
    healthy: int
    in_use: int | None  # None: not every pod or claim could be read
    holders: list[PodShare]
    devices: list[DeviceStatus]  # of a device plugin, only those that pods' statuses name


class WaitingPod(Struct):
    pod: str
    node: str
    wants: list[str]  # resources and classes
    seconds: int
    reason: str


class ClusterStatus(Struct):
    resources: list[ResourceStatus]
    waiting: list[WaitingPod]
    skipped: list[SkippedSource]


@dataclass(frozen=True)
class StatusFilter:
    """`node` and `resource` are globs."""

    node: str = "*"
    namespace: str = ""
    resource: str = "*"

    def has(self, pod: str) -> bool:
        return not self.namespace or pod.startswith(f"{self.namespace}/")


def status(facts: Facts, only: StatusFilter) -> ClusterStatus:
    # A driver's devices also go by their classes' names, and back.
    aliases: dict[str, set[str]] = defaultdict(set)
    for each in facts.classes or ():
        names = {each.name, each.extended_resource, *each.drivers} - {""}
        for name in names:
            aliases[name] |= names

    def is_wanted(name: str) -> bool:
        return any(fnmatchcase(each, only.resource) for each in aliases[name] | {name})

    rows = [
        row
        for row in (*_device_plugin_rows(facts), *_dra_rows(facts))
        if fnmatchcase(row.node, only.node) and is_wanted(row.name)
    ]
    on_offer = {name for row in rows for name in aliases[row.name] | {row.name}}
    waiting = [
        each
        for each in _waiting(facts)
        if only.has(each.pod) and (only.resource == "*" or any(map(is_wanted, each.wants)))
        if fnmatchcase(each.node, only.node) or not (each.node or on_offer.isdisjoint(each.wants))
    ]
    if only.namespace:
        awaited = {
            name for each in waiting for want in each.wants for name in aliases[want] | {want}
        }
        for row in rows:
            row.holders = [holder for holder in row.holders if only.has(holder.pod)]
            row.devices = [each for each in row.devices if any(map(only.has, each.holders))]
        rows = [row for row in rows if row.holders or row.name in awaited]
    return ClusterStatus(sorted(rows, key=lambda row: (row.node, row.name)), waiting, facts.skipped)


def _sees_all(facts: Facts, plural: str) -> bool:
    confined = any(skip.id == "other-namespaces" for skip in facts.skipped)
    return not confined and plural not in facts.unreadable


def _is_ready(facts: Facts, node: str) -> bool | None:
    found = (facts.nodes or {}).get(node)
    return found.ready if found else None


def _device_plugin_rows(facts: Facts) -> Iterator[ResourceStatus]:
    holders: dict[tuple[str, str], list[PodFact]] = defaultdict(list)
    for pod in facts.pods or ():
        for name in pod.resources if not pod.finished else ():
            holders[pod.node, name].append(pod)
    by_class = {each.extended_resource for each in facts.classes or ()}
    counted = facts.pods is not None and _sees_all(facts, "pods")
    for node_name, node in (facts.nodes or {}).items():
        for name, total in node.capacity.items():
            pods = holders[node_name, name]
            if not total and (not pods or name in by_class):  # a node keeps an old name at zero
                continue
            yield ResourceStatus(
                node_name,
                node.ready,
                name,
                "device-plugin",
                total,
                node.allocatable.get(name, 0),
                sum(pod.resources[name] for pod in pods) if counted else None,
                [PodShare(pod.name, pod.resources[name]) for pod in pods],
                [
                    DeviceStatus(
                        id, "unhealthy" if id in pod.unhealthy_devices else "offered", [pod.name]
                    )
                    for pod in pods
                    for id in pod.device_ids.get(name, ())
                ],
            )


def _dra_rows(facts: Facts) -> Iterator[ResourceStatus]:
    devices: dict[str, tuple[str, DeviceStatus]] = {}  # by driver/pool/name, with its node
    rows: dict[tuple[str, str], list[DeviceStatus]] = defaultdict(list)
    pool_nodes = {}
    for pool in current_pools(facts.slices or (), Slice.membership):
        for each in pool.slices:
            rows[each.node, each.driver] += []  # a driver without devices is worth a row
            pool_nodes[f"{each.driver}/{each.pool}"] = each.node
            for name in each.names or ():
                device = DeviceStatus(name, "tainted" if name in each.tainted else "offered", [])
                devices[f"{each.driver}/{each.pool}/{name}"] = each.node, device
    users = defaultdict(list)
    for pod in facts.pods or ():
        for name in pod.claims if not pod.finished else ():
            users[name].append(pod)
    for claim in facts.claims or () if facts.slices is not None else ():
        pods = users[claim.name]
        for key in claim.devices:
            pool_key, _, name = key.rpartition("/")
            if key not in devices:
                node = pool_nodes.get(pool_key, next((pod.node for pod in pods if pod.node), ""))
                devices[key] = (
                    node,
                    DeviceStatus(name, "offered" if claim.networked else "withdrawn", []),
                )
            device = devices[key][1]
            device.holders += [pod.name for pod in pods] or [f"{claim.name} (a claim)"]
            if device.state == "offered" and any(_reports_unhealthy(pod, key) for pod in pods):
                device.state = "unhealthy"
    for key, (node, device) in devices.items():
        rows[node, key.partition("/")[0]].append(device)
    counted = facts.claims is not None and _sees_all(facts, "resourceclaims")
    for (node, driver), own in rows.items():
        shares = Counter(holder for device in own for holder in device.holders)
        yield ResourceStatus(
            node,
            _is_ready(facts, node),
            driver,
            "dra",
            len(own),
            sum(device.state == "offered" for device in own),
            sum(bool(device.holders) for device in own) if counted else None,
            [PodShare(*share) for share in shares.items()],
            own,
        )


def _reports_unhealthy(pod: PodFact, key: str) -> bool:
    """The kubelet calls a device by its first CDI name if it has one, which often ends alike."""
    name = key.rpartition("/")[2]
    return any(id == key or id.endswith((f"={name}", f"-{name}")) for id in pod.unhealthy_devices)


def _waiting(facts: Facts) -> Iterator[WaitingPod]:
    classes = {
        claim.name: [name for choices in claim.requests for name in choices]
        for claim in facts.claims or ()
    }
    for pod in facts.pods or ():
        if pod.wants_devices and pod.phase == "Pending" and not pod.deleting:
            wants = [
                name for claim in pod.claims for name in classes.get(claim, [f"claim {claim}"])
            ]
            wants += [f"claim {name}" for name in pod.unmade_claims]
            starting = "Starting" if pod.scheduled else "Not yet scheduled"
            yield WaitingPod(
                pod.name,
                pod.node,
                list(dict.fromkeys([*pod.resources, *wants])),
                max(0, round(facts.time - pod.created)),
                next(filter(None, [*pod.problems, pod.message]), starting),
            )
