"""ResourceSlices, held against the drivers that run."""

from collections import defaultdict

from nodeplug.doctor.facts import Facts, Slice
from nodeplug.doctor.report import some
from nodeplug.doctor.rules import node
from nodeplug.doctor.rules.rule import Problems, Symptom, rule
from nodeplug.kube.objects import current_pools
from nodeplug.kube.releases import DEFAULT_MINOR, MONITORS_CONNECTIONS
from nodeplug.model.text import count


@rule("error", "ResourceSlices advertise the devices of a driver that is not running.")
def slices_of_dead_driver(facts: Facts) -> Problems:
    sockets = facts.registration_sockets
    # A socket that does not give its name could be the driver's.
    if sockets is None or any(each.state in ("silent", "failing", "denied") for each in sockets):
        return
    running = {each.name for each in sockets}
    orphans = defaultdict(list)
    for each in facts.slices or ():
        if each.local and each.driver not in running:
            orphans[each.driver].append(each)
    stale = [each.path for each in sockets if each.state == "stale" and each.watched]
    for driver, slices in orphans.items():
        own = [path for path in stale if driver in path] or stale
        yield Symptom(
            f"The DRA driver {driver} is dead, and its ResourceSlices still attract pods",
            [
                f"{count(sum(each.devices for each in slices), 'device')} on offer in "
                f"{some(each.name for each in slices)}.",
                f"No registration socket answers for {driver}."
                + (f" Without a listener: {some(own)}." if own else ""),
                "Before Kubernetes 1.34 the kubelet notices only when the socket file goes."
                if (node.minor(facts) or DEFAULT_MINOR) not in MONITORS_CONNECTIONS
                else "From Kubernetes 1.34 the kubelet removes the slices 30 s after it loses a "
                "registered driver.",
            ],
            "Start the driver again. If it has gone for good, "
            + (f"delete {some(own)}, and " if own else "")
            + "run `kubectl delete resourceslices --field-selector "
            f"spec.nodeName={facts.node_name},spec.driver={driver}`.",
        )


@rule("warning", "A registered DRA driver publishes no ResourceSlice.")
def driver_without_slices(facts: Facts) -> Problems:
    if facts.slices is None or node.lacks_slices(facts):
        return
    publishing = {each.driver for each in facts.slices}
    idle = [
        driver.name
        for driver in node.drivers(facts)
        if driver.name not in publishing
        and driver.age > node.STARTING_SECONDS
        and node.is_registered(facts, driver) is not False
    ]
    for name in dict.fromkeys(idle):
        yield Symptom(
            f"The DRA driver {name} publishes no devices",
            [
                f"It answers on this node, and no ResourceSlice of {facts.node_name} names it.",
                "The kubelet deletes all of a node's slices when it starts, and some drivers do "
                "not notice.",
            ],
            "If the node has such devices, restart the driver. Its log will show whether it found "
            "them, and whether it may create resourceslices.",
        )


@rule("warning", "A pool has more or fewer slices than it declares.")
def pool_incomplete(facts: Facts) -> Problems:
    local = (each for each in facts.slices or () if each.local)
    for pool in current_pools(local, Slice.membership):
        if not (pool.complete or node.lacks_slices(facts)):
            declared = count(max(pool.declared - {len(pool.slices)}), "slice")
            yield Symptom(
                f"The pool {pool.name} of {pool.driver} is incomplete",
                [
                    f"Generation {pool.generation} declares {declared}, and this node has "
                    f"{len(pool.slices)}: {some(each.name for each in pool.slices)}.",
                    "The scheduler cannot rely on such a pool, so claims may stay pending.",
                ],
                "Look again in a minute, in case the driver was publishing. If it lasts, restart "
                "the driver, and check its log for slices that the API server refused.",
            )
