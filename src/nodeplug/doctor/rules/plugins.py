"""Plugins as their sockets show them, and ResourceSlices held against the drivers that run."""

import re
from collections import defaultdict

from nodeplug._lib.host.layout import REGISTRY
from nodeplug._lib.kube.objects import current_pools
from nodeplug._lib.kube.releases import DEFAULT_MINOR, MONITORS_CONNECTIONS
from nodeplug._text import count
from nodeplug.doctor.facts import DRA_PLUGIN, PLUGIN_TYPES, Facts, Slice, Socket
from nodeplug.doctor.messages import explain
from nodeplug.doctor.report import some
from nodeplug.doctor.rules import node
from nodeplug.doctor.rules.rule import Symptom, Symptoms, rule
from nodeplug.doctor.rules.versions import speaks_with

_PROCESS_STATES = {
    "T": "It is stopped by a signal; `kill -CONT` resumes it.",
    "t": "It is stopped by a debugger.",
    "D": "It is blocked in the kernel, often by a device or its driver.",
}


def _call(socket: Socket) -> str:
    return "GetInfo" if socket.kind == "registration" else "GetDevicePluginOptions"


@rule("error", "A plugin accepts connections and does not answer.")
def plugin_frozen(facts: Facts) -> Symptoms:
    for socket in facts.sockets:
        if socket.state != "silent" or not socket.watched:
            continue
        state = _PROCESS_STATES.get(socket.process.state) if socket.process else None
        yield Symptom(
            f"The plugin at {socket.label} accepts connections but does not answer",
            [
                f"{_call(socket)} on {socket.path} timed out.",
                f"The listener is {node.process_of(facts, socket)}. {state or ''}".strip(),
                "The kubelet does not notice. One pod that asks for this plugin's devices stops "
                "every new pod on the node."
                if socket.kind == "device-plugin"
                else "The kubelet does not notice, so pods that need this plugin will not start.",
            ],
            "Restart the plugin, and give it a liveness probe that makes a real call. In Python, "
            "look for a blocking call or a loop without await in a handler, often ListAndWatch.",
        )


@rule("error", "A plugin listens in a directory that the kubelet does not use.")
def socket_not_watched(facts: Facts) -> Symptoms:
    registry = f"{facts.kubelet_root}/{REGISTRY}"
    served = {
        (each.kind, each.label) for each in facts.sockets if each.watched and each.state != "stale"
    }
    for socket in facts.sockets:
        if socket.watched or socket.state in ("stale", "denied"):
            continue
        if (socket.kind, socket.label) in served:  # it listens in both, to be safe
            continue
        if socket.kind == "registration":
            fact = f"The kubelet's root is {facts.kubelet_root}, so it watches only {registry}."
            fix = (
                f"Have the plugin create its sockets under {facts.kubelet_root}, and mount that at "
                "the same path in its container. For nodeplug, pass --kubelet-root."
            )
        else:
            fact = f"Device plugins belong in {facts.plugin_directory}, whatever --root-dir says."
            fix = f"Mount the host's {facts.plugin_directory} as the plugin's directory."
        yield Symptom(
            f"The kubelet cannot see {socket.label}: its socket is in the wrong directory",
            [f"{socket.path} is served by {node.process_of(facts, socket)}.", fact],
            fix,
            inferred=facts.kubelet is None,
        )


@rule("error", "The service socket that GetInfo names is missing on the host, or dead.")
def endpoint_unreachable(facts: Facts) -> Symptoms:
    for socket in facts.sockets:
        if not socket.watched or socket.endpoint_state not in ("missing", "stale"):
            continue
        evidence = [f"{socket.path} names {socket.endpoint} as its service socket."]
        process = node.process_of(facts, socket)
        if socket.endpoint_state == "stale":
            yield Symptom(
                f"Nothing listens on the service socket of {socket.name}",
                [*evidence, f"It refuses connections, though {process} still answers GetInfo."],
                "Restart the plugin. It should exit when one of its servers fails.",
            )
            continue
        inside = socket.endpoint_in_container
        yield Symptom(
            f"The service socket of {socket.name} "
            + ("exists only inside its container" if inside else "does not exist on the host"),
            [
                *evidence,
                "The kubelet dials that path on the host, where there is no such socket.",
                *([f"It does exist for {process}."] if inside else []),
            ],
            f"Put the socket under {facts.kubelet_root}/plugins, mount that directory at the same "
            "path in the container, and return the full path from GetInfo.",
        )


@rule("error", "A plugin serves, and the kubelet has not registered it.")
def plugin_not_registered(facts: Facts) -> Symptoms:
    if facts.kubelet_socket == "stale":
        return
    for socket in facts.sockets:
        settled = socket.watched and socket.age > node.STARTING_SECONDS
        if not settled or socket.state not in ("answering", "failing"):
            continue
        if node.is_registered(facts, socket) is not False or _has_known_cause(facts, socket):
            continue
        evidence, fix = _why_unregistered(socket)
        yield Symptom(
            f"{socket.label} is serving, but is not registered with the kubelet",
            [f"{socket.path} is served by {node.process_of(facts, socket)}.", evidence],
            fix,
            "warning" if _has_registered_twin(facts, socket) else "error",
            inferred=socket.kind == "device-plugin",
        )


def _has_known_cause(facts: Facts, socket: Socket) -> bool:
    if socket.endpoint_state in ("missing", "stale"):
        return True
    minor = node.minor(facts)
    mismatch = minor is not None and not speaks_with(socket, minor)
    return socket.type == DRA_PLUGIN and (node.dra_gate(facts) is False or mismatch)


def _has_registered_twin(facts: Facts, socket: Socket) -> bool:
    """During a rolling update, a second instance may wait for the first to leave."""
    return any(
        other.kind == socket.kind
        and _stem(other) == _stem(socket)
        and node.is_registered(facts, other)
        for other in facts.sockets
    )


def _stem(socket: Socket) -> str:
    """A plugin's name, without the random part that tells its instances' sockets apart."""
    return socket.name or re.sub(r"[-_.][0-9a-f-]{4,40}\.sock$", ".sock", socket.label)


def _why_unregistered(socket: Socket) -> tuple[str, str]:
    see_log = "`journalctl -u kubelet | nodeplug doctor --log -` explains a refusal."
    if socket.state == "failing":
        known = explain(f"{socket.path}: {socket.error}")
        return (
            f"{_call(socket)} fails: {socket.error}",
            known.fix if known else f"Implement {_call(socket)}, or move this socket elsewhere.",
        )
    if socket.kind == "device-plugin":
        return (
            "The kubelet holds no connection to it, and never dials a device plugin unasked.",
            "Restart the plugin. It must call Register after every kubelet restart, and whenever "
            f"its ListAndWatch stream ends. {see_log}",
        )
    if socket.type not in PLUGIN_TYPES:
        return (
            f"The kubelet has no handler for its type, {socket.type!r}.",
            "Return exactly DRAPlugin, DevicePlugin or CSIPlugin as the type.",
        )
    return (
        "It answers GetInfo, and the kubelet does not count it among its plugins.",
        f"Restart the plugin, since a failed registration may not be retried. {see_log}",
    )


@rule("warning", "A socket file has no listener.")
def socket_stale(facts: Facts) -> Symptoms:
    if stale := [each for each in facts.sockets if each.state == "stale" and each.watched]:
        yield Symptom(
            f"{count(len(stale), 'plugin socket')} without a listener",
            [f"{each.path} refuses connections: its plugin died or was killed." for each in stale],
            "Start the plugin again. If it has gone for good, delete the file. On Kubernetes 1.32 "
            "do that before a DRA driver starts, or the live driver is deregistered too.",
        )


@rule("error", "ResourceSlices advertise the devices of a driver that is not running.")
def slices_of_dead_driver(facts: Facts) -> Symptoms:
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
def driver_without_slices(facts: Facts) -> Symptoms:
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
def pool_incomplete(facts: Facts) -> Symptoms:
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
