"""The metrics of single devices, and of those that pods hold."""

import heapq
from collections import Counter

from nodeplug.model.names import full_name
from nodeplug.plugin.context import Context
from nodeplug.plugin.holders.ledger import Holdings
from nodeplug.plugin.observe import metrics as names
from nodeplug.plugin.observe.serials import public_id

MAX_DEVICES = 256  # with series of their own, on one node


def set_gauges(context: Context, holdings: Holdings) -> None:
    snapshot, metrics, domain = context.inventory.found, context.metrics, context.driver.name
    # A claim keeps its device when the resource is renamed, as DRA knows only the ID.
    in_pool = {id_: offer.name for offer in snapshot.offers("dra") for id_ in offer.devices}
    held = {
        ((each.api == "dra" and in_pool.get(d.id)) or full_name(d.resource, domain), d.id)
        for each in holdings.ours
        for d in each.devices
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
    known = not holdings.unknown  # no series is better than a wrong 0
    metrics.replace(names.DEVICE_HELD, {labels[key]: key in held for key in shown} if known else {})
    metrics.replace(names.HELD, {**none, **Counter((name,) for name, _ in held)} if known else {})
    if (stale := context.ledger.findings.stale) is not None:
        counts = {(full_name(name, domain),): count for name, count in stale.items()}
        metrics.replace(names.STALE, {**none, **counts})
