"""From facts to a report: the inventory of plugins, and the rules' findings."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from nodeplug._text import count
from nodeplug.doctor import rules
from nodeplug.doctor.facts import DEVICE_PLUGIN, DRA_PLUGIN, Facts, KubeletAnswers, PodFact, Socket
from nodeplug.doctor.report import DoctorReport, Finding, PluginRow
from nodeplug.doctor.rules import node

_APIS = {DEVICE_PLUGIN: "device-plugin", DRA_PLUGIN: "dra", "CSIPlugin": "csi"}
_STATES = {"stale": "no listener", "silent": "frozen", "denied": "no access"}
_REGISTRATION = {True: "registered", False: "not registered", None: "answering"}
# A pod that fails at one of these does not wait for any fault of a node or a plugin to be mended.
_OWN_STAGES = ("class", "selector", "holders", "scheduler", "topology")


def diagnose(facts: Facts) -> DoctorReport:
    found = _of_all_nodes(facts) if facts.all_nodes else rules.findings(facts)
    found = _asked_about(facts, found)
    return DoctorReport(
        _subject(facts), list(_inventory(facts)), found, facts.skipped, facts.examined
    )


def _subject(facts: Facts) -> str:
    about = [
        f"Node {facts.node_name or 'of unknown name'}",
        facts.kubelet_version and f"kubelet {facts.kubelet_version}",
        facts.runtime_version.replace("://", " "),
    ]
    if facts.pod:
        pod = next((pod for pod in facts.pods or () if pod.name == facts.pod), None)
        state = "" if not pod else "Terminating" if pod.deleting else pod.phase
        where = f"on node {facts.node_name}" if facts.node_name else ""
        about[0] = " ".join(filter(None, [f"Pod {facts.pod}", state and f"({state})", where]))
    elif facts.all_nodes:
        about = ["All nodes" if facts.nodes is None else count(len(facts.nodes), "node")]
        if facts.pods is not None:
            about.append(f"{count(sum(p.wants_devices for p in facts.pods), 'pod')} with devices")
    return ", ".join(filter(None, about))


def _asked_about(facts: Facts, findings: list[Finding]) -> list[Finding]:
    """Without those that are only about other tenants' pods."""
    if not (facts.pod or facts.namespace):
        return findings
    shown = {pod.name for pod in facts.pods or () if facts.is_asked_about(pod)}
    kept = [each for each in findings if not each.pods or not shown.isdisjoint(each.pods)]
    kept.sort(key=lambda each: not (facts.pod in each.pods and each.step in _OWN_STAGES))
    return kept


def _of_all_nodes(facts: Facts) -> list[Finding]:
    """Equal findings are folded into the first, which lends its evidence."""
    folded: dict[tuple[object, ...], Finding] = {}
    for part in _parts(facts):
        for finding in rules.findings(part):
            first = folded.setdefault(rules.likeness(finding), finding)
            if first is not finding:
                first.pods += finding.pods
            if part.node_name and first.nodes[-1:] != [part.node_name]:
                first.nodes.append(part.node_name)
    return rules.in_order(folded.values())


def _parts(facts: Facts) -> Iterator[Facts]:
    """The facts of the pods that have no node, and then those of each node."""
    pods, events, slices = defaultdict(list), defaultdict(list), defaultdict(list)
    for pod in facts.pods or ():
        pods[pod.node].append(pod)
    for event in facts.events or ():
        events[event.pod_uid].append(event)
    for each in facts.slices or ():
        slices[each.node].append(each)
    claims = {claim.name: claim for claim in facts.claims or ()}

    def with_pods(part: Facts, own: list[PodFact]) -> Facts:
        names = dict.fromkeys(name for pod in own for name in pod.claims if name in claims)
        part.events = facts.events and [event for pod in own for event in events[pod.uid]]
        part.claims = facts.claims and [claims[name] for name in names]
        return part

    shared = facts.slices and [replace(each, local=False) for each in facts.slices]
    unplaced = pods.pop("", [])
    yield with_pods(replace(facts, pods=facts.pods and unplaced, slices=shared), unplaced)
    nodes = facts.nodes or {}
    for name in dict.fromkeys([*pods, *nodes]):  # in the pods' order, as their logs were sampled
        answers = facts.kubelets.get(name, KubeletAnswers())
        part = Facts(
            facts.time,
            name,
            node=nodes.get(name),
            pods=pods[name],
            slices=facts.slices and slices[name] + slices[""],
            classes=facts.classes,
            metrics=answers.metrics,
            blocked_calls=answers.blocked_calls,
            unreadable=facts.unreadable,
            pod=facts.pod,
            namespace=facts.namespace,
        )
        yield with_pods(part, pods[name])


def _inventory(facts: Facts) -> Iterator[PluginRow]:
    for socket in facts.sockets:
        if socket.watched or socket.state != "stale":
            yield _plugin(facts, socket)
    # Which socket serves which resource cannot be asked, so resources get rows of their own.
    for name, capacity in facts.node.capacity.items() if facts.node else ():
        if facts.node and capacity:
            healthy = facts.node.allocatable.get(name, 0)
            yield PluginRow("resource", name, f"{healthy} of {capacity} healthy", "")


def _plugin(facts: Facts, socket: Socket) -> PluginRow:
    details = []
    if socket.type == DRA_PLUGIN and facts.slices is not None:
        own = [each for each in facts.slices if each.local and each.driver == socket.name]
        details.append(count(sum(each.devices for each in own), "device"))
    if socket.process:
        details.append(node.process_of(facts, socket))
    state = _STATES.get(socket.state, socket.state)
    if socket.state == "answering":
        state = _REGISTRATION[node.is_registered(facts, socket)]
    api = _APIS.get(socket.type, socket.kind)
    return PluginRow(api, socket.label, state, ", ".join(details))
