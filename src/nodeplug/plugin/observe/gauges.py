"""The metrics of single devices, and of those that pods hold."""

import heapq
import re
from collections import Counter
from collections.abc import Iterable, Set

from nodeplug._names import digest
from nodeplug.model import Device
from nodeplug.plugin.advertised import Holders
from nodeplug.plugin.observe import metrics as names
from nodeplug.plugin.observe.metrics import Metrics
from nodeplug.plugin.snapshot import Snapshot

_WORD = r"(?:[a-z]+[A-Z]*[0-9]{0,3}|[0-9]{1,3})"
_PLAIN = re.compile(rf"(?!(?:[^0-9]*[0-9]){{8}}){_WORD}(?:[-_.#/]{_WORD})*")  # gpu-0, 1-1.2#3
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7](?:#[0-9]+)?")
_HASH_DIGITS = 8  # too few to find the serial number again by trying them all


def public_id(device: Device) -> str:
    serials = (str(value) for name, value in device.attributes.items() if "serial" in name.lower())
    is_plain = _PLAIN.fullmatch(device.id) or _PCI_ADDRESS.fullmatch(device.id)
    if is_plain and not any(serial and serial in device.id for serial in serials):
        return device.id
    return f"sha256:{digest(device.id)[:_HASH_DIGITS]}"


def with_public_ids(text: str, devices: Iterable[Device]) -> str:
    if not (hidden := {device.id: public_id(device) for device in devices if device.id in text}):
        return text
    longest_first = "|".join(map(re.escape, sorted(hidden, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{longest_first})(?!\w)", lambda found: hidden[found[0]], text)


MAX_DEVICES = 256  # with series of their own, on one node


def set_gauges(
    metrics: Metrics, snapshot: Snapshot, holders: Holders, ready: Set[str] | None
) -> None:
    """`ready`: the pods with a ready sandbox. The checkpoint goes on naming ended ones."""
    # A claim keeps its device when the resource is renamed, as DRA knows only the ID.
    in_pool = {id_: offer.name for offer in snapshot.offers("dra") for id_ in offer.devices}
    held = {
        ((each.api == "dra" and in_pool.get(each.id)) or each.resource, each.id)
        for each in holders.devices
        if each.ours and (each.api == "dra" or ready is None or each.pods <= ready)
    }
    # Each resource gets its turn, so that one with a large `count` crowds out no other.
    ranked = (
        (place, offer.name, id_, healthy)
        for offer in snapshot.resources.values()
        for place, (healthy, _, id_) in enumerate(
            heapq.nsmallest(
                MAX_DEVICES,
                ((d.healthy, (offer.name, d.id) not in held, d.id) for d in offer.devices.values()),
            )
        )
    )
    shown = {(name, id_): healthy for _, name, id_, healthy in heapq.nsmallest(MAX_DEVICES, ranked)}
    labels = {(n, id_): (n, public_id(snapshot.resources[n].devices[id_])) for n, id_ in shown}
    metrics.replace(names.DEVICE_HEALTHY, {labels[key]: shown[key] for key in shown})
    none = {(name,): 0 for name in snapshot.resources}
    known = not holders.unknown  # no series is better than a wrong 0
    metrics.replace(names.DEVICE_HELD, {labels[key]: key in held for key in shown} if known else {})
    metrics.replace(names.HELD, {**none, **Counter((name,) for name, _ in held)} if known else {})
