"""The devices themselves: their health, their nodes and their IOMMU groups."""

import stat
from collections.abc import Iterator

from nodeplug._lib.kube import releases
from nodeplug.doctor import distributions
from nodeplug.doctor.facts import DeviceFile, Facts, Holding, PodFact, User
from nodeplug.doctor.report import some
from nodeplug.doctor.rules import node
from nodeplug.doctor.rules.rule import Symptom, Symptoms, rule

_HARMLESS_DRIVERS = ("", "pci-stub", "pcieport")  # these do no DMA, so VFIO accepts them
_AGENTS_REPLUG = "For a `match` device of nodeplug's agent, a restart of the container is enough."


def _holders(facts: Facts) -> dict[str, PodFact]:
    """By UID. The state of one pod's device explains nothing about another pod."""
    return {uid: pod for uid, pod in node.active_pods(facts).items() if facts.is_asked_about(pod)}


@rule("error", "The node has a resource, and none of its devices can be allocated.")
def resource_unavailable(facts: Facts) -> Symptoms:
    if not facts.node:
        return
    for name, capacity in facts.node.capacity.items():
        waiting = [pod.name for pod in node.unscheduled_pods(facts) if name in pod.resources]
        if name in (facts.offered or ()) and not capacity:
            waiting = []  # other nodes have it, so this one's past is beside the point
        if any(name == each.extended_resource for each in facts.classes or ()):
            waiting = []  # DRA may serve them
        if facts.node.allocatable.get(name) or not (capacity or waiting):
            continue
        yield Symptom(
            f"No device of {name} can be allocated",
            [
                f"The node has {capacity} of them, and none is healthy. The kubelet marks all "
                "unhealthy when it loses their plugin."
                if capacity
                else "The node lists it at 0: its plugin has found no device, or has gone.",
                *([f"Waiting for it: {some(waiting)}."] if waiting else []),
            ],
            "Check that the plugin runs, and read its log. If the devices are fine, restart it: "
            "the kubelet never reconnects by itself.",
            "error" if waiting else "warning",
            stage="capacity" if waiting else None,
            pods=waiting,
        )


@rule("warning", "A plugin reports devices as unhealthy.")
def devices_unhealthy(facts: Facts) -> Symptoms:
    evidence = []
    for name, capacity in facts.node.capacity.items() if facts.node else ():
        if facts.node and 0 < (healthy := facts.node.allocatable.get(name, 0)) < capacity:
            evidence.append(f"{name}: {capacity - healthy} of {capacity} unhealthy.")
    for pod in _holders(facts).values():
        if pod.unhealthy_devices:
            evidence.append(f"Pod {pod.name} holds the unhealthy {some(pod.unhealthy_devices)}.")
    if evidence:
        yield Symptom(
            "Some devices are unhealthy",
            evidence,
            "The plugin's log says why. If the hardware has recovered, restart the plugin, as some "
            "never report a recovery. Pods are not moved off an unhealthy device.",
        )


def _held_files(facts: Facts) -> Iterator[tuple[PodFact, Holding, str, DeviceFile]]:
    """Pod, holding, path and file, for each device node that a live pod has from a plugin."""
    pods, files = _holders(facts), facts.device_files or {}
    for holding in facts.checkpoints.holdings if facts.checkpoints else ():
        for path in (*holding.host_paths, *holding.cdi_paths):
            if holding.pod_uid in pods and path in files:
                yield pods[holding.pod_uid], holding, path, files[path]


@rule("error", "A pod holds a device node that no longer exists on the host.")
def device_node_gone(facts: Facts) -> Symptoms:
    gone = [held for held in _held_files(facts) if not held[3].exists]
    if gone:
        yield Symptom(
            f"The device of {some(pod.name for pod, *_ in gone)} has gone, or changed its path",
            [f"Pod {pod.name} was given {path} by {held.owner}." for pod, held, path, _ in gone],
            "Check that the device is plugged in, then delete and re-create the pod. Most plugins' "
            f"pods keep the path that they were first given. {_AGENTS_REPLUG}",
            pods=[pod.name for pod, *_ in gone if pod.phase == "Running" and not pod.problems],
        )


def _given_at(facts: Facts, pod: PodFact, holding: Holding, file: DeviceFile) -> float:
    """When the number that the pod's container has was last looked up for its own device."""
    if file.through_link or not pod.restarted or pod.sandbox_since <= (facts.boot_time or 0):
        return pod.running_since
    # A restart reuses the path from the pod's start, unless the driver has written its spec anew.
    return min(pod.running_since, max(pod.sandbox_since, holding.spec_written))


@rule("warning", "A pod's device node was made anew, and may now be another device.")
def device_replugged(facts: Facts) -> Symptoms:
    replaced = [
        (pod, path, file)
        for pod, holding, path, file in _held_files(facts)
        if pod.running_since
        and file.born > _given_at(facts, pod, holding, file) + 1  # rounded down
    ]
    if replaced:
        yield Symptom(
            f"The device of {some(pod.name for pod, *_ in replaced)} was replugged, and the pod "
            "may now reach another one",
            [
                f"{path} was made {node.duration(facts.time - file.born)} ago, after pod "
                f"{pod.name} had been given it."
                for pod, path, file in replaced
            ]
            + ["A container keeps a device's number, and numbers go in plugging order."],
            f"Delete and re-create the pod. {_AGENTS_REPLUG}",
            inferred=True,
            pods=[pod.name for pod, *_ in replaced if not (pod.crashes or pod.problems)],
        )


@rule("warning", "A pod holds a DRA device that its driver no longer publishes.")
def device_withdrawn(facts: Facts) -> Symptoms:
    slices = [each for each in facts.slices or () if each.local and each.names is not None]
    pools = {f"{each.driver}/{each.pool}" for each in slices}
    published = {
        f"{each.driver}/{each.pool}/{name}" for each in slices for name in each.names or ()
    }
    claims = {claim.name: claim.devices for claim in facts.claims or () if not claim.networked}
    gone = {pod.name for pod, *_, file in _held_files(facts) if not file.exists}
    missing = [
        f"Pod {pod.name} holds {device}."
        for pod in _holders(facts).values()
        for claim in (pod.claims if pod.name not in gone else ())
        for device in claims.get(claim, ())
        if device.rpartition("/")[0] in pools and device not in published
    ]
    if missing and not node.lacks_slices(facts):
        yield Symptom(
            "Pods hold devices that their driver no longer publishes",
            missing,
            "The driver's log says whether the device is unplugged or unhealthy. Once it is back, "
            "re-create the pod.",
            inferred=True,
        )


@rule("error", "The kubelet has no record of a running pod's devices.")
def allocation_forgotten(facts: Facts) -> Symptoms:
    checkpoints = facts.checkpoints
    if not checkpoints or checkpoints.resources is None or checkpoints.damaged:
        return
    recorded = {(each.pod_uid, each.claim or each.owner) for each in checkpoints.holdings}
    has_dra = node.dra_gate(facts) and (node.minor(facts) or 0) in releases.HAS_DRA
    claims = {claim.name for claim in facts.claims or () if claim.drivers and has_dra}
    forgotten = {}
    for pod in node.active_pods(facts).values():
        # One that started since may be missing only because the files were read first.
        if 0 < pod.running_since < facts.time - 1:
            from_dra = len(pod.claims) > 0 and any(c.extended_resource for c in facts.classes or ())
            held = [
                name for name in pod.resources if name in checkpoints.resources and not from_dra
            ]
            held += [name for name in pod.claims if name in claims]
            if lost := [name for name in held if (pod.uid, name) not in recorded]:
                forgotten[pod.name] = lost
    if forgotten:
        yield Symptom(
            "The kubelet has forgotten which devices running pods hold",
            [
                *(f"Pod {pod} runs with {some(lost)}." for pod, lost in forgotten.items()),
                "The kubelet's checkpoints do not say so. A device plugin's device can now go to a "
                "second pod, a restarted container gets none, and a claim is never unprepared.",
            ],
            "Delete and re-create these pods. Then find what removed the checkpoint: clearing "
            f"{facts.plugin_directory} or {facts.kubelet_root} does.",
            pods=list(forgotten),
        )


def _may_open(user: User, file: DeviceFile) -> bool:
    if user.uid == file.uid:
        return bool(file.mode & stat.S_IRUSR)
    # Without a group of its own, a container runs in group 0.
    if file.gid in (user.groups or [0]):
        return bool(file.mode & stat.S_IRGRP)
    return bool(file.mode & stat.S_IROTH)


@rule("warning", "A container that is not root cannot open its device.")
def device_unreadable(facts: Facts) -> Symptoms:
    if facts.runtime and facts.runtime.devices_owned_by_pod:
        return
    denied = [
        (pod, user, path, file)
        for pod, held, path, file in _held_files(facts)
        for user in pod.users
        if path in held.host_paths and held.owner in user.resources  # CDI may set another owner
        if file.exists and not _may_open(user, file)
    ]
    if denied:
        groups = [str(file.gid) for *_, file in denied if file.mode & stat.S_IRGRP]
        by_group = f"Add {some(groups)} to the pod's securityContext.supplementalGroups. "
        yield Symptom(
            f"{some(pod.name for pod, *_ in denied)} may not open the device that it was given",
            [
                f"Container {user.container} of {pod.name} runs as user {user.uid}, and {path} "
                f"has mode {file.mode:04o} and owner {file.uid}:{file.gid}."
                for pod, user, path, file in denied
            ],
            f"{by_group if groups else ''}To have devices belong to the pod's user, set "
            "`device_ownership_from_security_context = true` in "
            f"{distributions.runtime_file(facts)}.",
            inferred=True,  # the image may put its user in further groups
        )


@rule("warning", "An IOMMU group is only partly bound to VFIO.")
def iommu_group_not_viable(facts: Facts) -> Symptoms:
    for group, drivers in (facts.iommu_groups or {}).items():
        bound = [address for address, driver in drivers.items() if "vfio" in driver]
        others = {a: d for a, d in drivers.items() if a not in bound and d not in _HARMLESS_DRIVERS}
        if others:
            yield Symptom(
                f"IOMMU group {group} cannot be passed through",
                [
                    f"Bound to VFIO: {some(bound)}.",
                    *(f"{address} is still on {driver}." for address, driver in others.items()),
                ],
                f"Bind {some(others)} to vfio-pci too: a group is only passed through whole.",
            )
