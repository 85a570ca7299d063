"""The kubelet and the API server themselves: gates, versions and known bugs."""

import re

from nodeplug._lib.host.layout import KUBELET_SOCKET
from nodeplug._lib.kube import releases
from nodeplug.doctor import distributions
from nodeplug.doctor.facts import DRA_GATE, Facts, KubeletFact, Socket
from nodeplug.doctor.report import some
from nodeplug.doctor.rules import lifecycle, node
from nodeplug.doctor.rules.rule import Symptom, Symptoms, rule

_ISSUES = "https://github.com/kubernetes/kubernetes/issues"


@rule("error", "Nothing listens on the kubelet's own socket.")
def kubelet_down(facts: Facts) -> Symptoms:
    if facts.kubelet_socket == "stale":
        yield Symptom(
            "The kubelet is not serving",
            [f"{facts.plugin_directory}/{KUBELET_SOCKET} exists, and refuses connections."],
            "Start the kubelet. If it keeps exiting, run "
            "`journalctl -u kubelet | nodeplug doctor --log -`.",
            pods=_stuck_here(facts),
        )


def _stuck_here(facts: Facts) -> list[str]:
    here = (stuck for stuck in lifecycle.stuck_pods(facts) if stuck.pod.scheduled and stuck.due)
    return [stuck.pod.name for stuck in here if not lifecycle.is_rejected(stuck.pod)]


@rule("error", "A node with devices is not ready.")
def node_not_ready(facts: Facts) -> Symptoms:
    if not facts.node or facts.node.ready or facts.kubelet_socket == "stale":
        return
    stuck = _stuck_here(facts)
    if stuck or any(facts.node.capacity.values()) or any(s.local for s in facts.slices or ()):
        yield Symptom(
            "A node with devices is not ready",
            [facts.node.not_ready_because or "It gives no reason."]
            + ([f"Stuck on it: {some(stuck)}."] if stuck else []),
            "Check the machine, its kubelet and its container runtime.",
            "error" if stuck else "warning",
            pods=stuck,
        )


@rule("error", "DRA is off in the running kubelet, though a driver, a pod or a file expects it.")
def dra_gate_off(facts: Facts) -> Symptoms:
    if node.dra_gate(facts) is not False:
        return
    kubelet = facts.kubelet
    drivers = [driver.name for driver in node.drivers(facts)]
    drivers += [each.driver for each in facts.slices or () if each.local]
    pods = [pod.name for pod in node.pods_here(facts) if pod.claims]
    ignored = _ignored_settings(kubelet) if kubelet else []
    if not (drivers or pods or ignored):
        return
    reported = facts.metrics is not None and facts.metrics.dra_gate is not None
    evidence = [f"The kubelet's metrics report {DRA_GATE} as off."] if reported else []
    if kubelet and kubelet.gate_settings is not None:
        evidence.append(_what_it_reads(kubelet, facts.kubelet_version))
    evidence += ignored
    if drivers:
        evidence.append(f"The kubelet refuses every DRA driver: {some(drivers)}.")
    if pods:
        evidence.append(f"Pods start without their claims being prepared: {some(pods)}.")
    yield Symptom(
        f"The {DRA_GATE} gate is off in the running kubelet",
        evidence,
        _gate_fix(facts),
        "error" if drivers or pods else "warning",
        inferred=not reported,
    )


def _what_it_reads(kubelet: KubeletFact, version: str) -> str:
    files = [*filter(None, [kubelet.config_file]), *kubelet.drop_ins]
    reads = f"The kubelet (process {kubelet.pid}) reads {some([*files, 'its command line'])}"
    if not kubelet.gate_settings:
        return f"{reads}. None of them sets the gate, which is off by default in {version}."
    last = kubelet.gate_settings[-1]
    return f"{reads}. The last word has {last.source}, which says {str(last.value).lower()}."


def _ignored_settings(kubelet: KubeletFact) -> list[str]:
    lines = []
    settings = kubelet.gate_settings or []
    for setting in settings:
        if setting.value and setting is not settings[-1]:
            lines.append(f"{setting.source} switches it on in vain: {settings[-1].source} wins.")
        elif setting.value and setting.changed_since_start:
            lines.append(f"{setting.source} switches it on, but changed after the kubelet started.")
    for path in kubelet.gate_elsewhere:
        if path in (kubelet.config_file, *kubelet.drop_ins):
            why = "the kubelet looks only under the top-level key featureGates"
        elif "/manifests/" in path:
            why = "that is for another component, and each has gates of its own"
        else:
            why = "the running kubelet did not take its settings from that file"
        lines.append(f"{path} switches it on in vain: {why}.")
    return lines


def _gate_fix(facts: Facts) -> str:
    kubelet = facts.kubelet
    flag = f"--feature-gates={DRA_GATE}=true"
    entry = f"`{DRA_GATE}: true` under featureGates"
    if found := distributions.detect(facts):
        return f"Set the feature gate {DRA_GATE}=true through {found.kubelet}, and {found.restart}."
    if not kubelet:
        return f"Set {entry} in the file that the kubelet's --config flag names, and restart it."
    last = kubelet.gate_settings[-1] if kubelet.gate_settings else None
    if last and last.value and last.changed_since_start:
        return f"Restart the kubelet, so that it reads {last.source} again."
    source = last.source if last else kubelet.config_file
    if not source or source.startswith("--"):
        return f"Put {flag} on the kubelet's command line, and restart the kubelet."
    return f"Set {entry} in {source}, and restart the kubelet."


@rule("warning", "A setting still names the DRA gate, which Kubernetes 1.38 has removed.")
def dra_gate_leftover(facts: Facts) -> Symptoms:
    minor, kubelet = node.minor(facts) or 0, facts.kubelet
    if not kubelet or minor not in releases.DRA_LOCKED_ON:
        return
    manifests = [path for path in kubelet.gate_elsewhere if "/manifests/" in path]
    if places := dict.fromkeys(kubelet.gate_named_in + manifests):
        gone = releases.HAS_DRA_GATE.stop
        when = f"you upgrade to 1.{gone}" if minor < gone else "the next restart"
        yield Symptom(
            f"From Kubernetes 1.{gone}, naming the {DRA_GATE} gate prevents a start",
            [
                f"The kubelet is {facts.kubelet_version}, in which DRA is always on.",
                *(f"{place} names it." for place in places),
            ],
            f"Remove the setting before {when}, also from the control plane's components.",
            "warning" if minor + 1 >= gone else "info",
        )


def speaks_with(driver: Socket, minor: int) -> bool:
    """Whether a kubelet of this minor version can call the driver."""
    numbered = any(re.match(r"v?1\.\d", version) for version in driver.versions)
    if minor not in releases.HAS_DRA:
        return numbered and minor in releases.HAS_ALPHA_DRA
    if minor not in releases.SPEAKS_DRA_V1:  # these fall back on the last alpha API without asking
        return bool(driver.versions) and (
            numbered
            or not {"v1beta1.DRAPlugin", "v1alpha3.NodeService"}.isdisjoint(driver.versions)
        )
    return not {"v1.DRAPlugin", "v1beta1.DRAPlugin"}.isdisjoint(driver.versions)


@rule("error", "Kubernetes is too old for a DRA driver, or the driver for Kubernetes.")
def dra_version_mismatch(facts: Facts) -> Symptoms:
    if (minor := node.minor(facts)) is None:
        return
    for driver in node.drivers(facts):
        if speaks_with(driver, minor):
            continue
        needs = next((n for n in range(minor, releases.NEWEST + 1) if speaks_with(driver, n)), None)
        yield Symptom(
            f"Kubernetes is too old for the DRA driver {driver.name}"
            if needs
            else f"The DRA driver {driver.name} speaks no API that this kubelet calls",
            [
                f"The driver supports {some(driver.versions)}.",
                f"The kubelet is {facts.kubelet_version}.",
            ],
            f"Upgrade to Kubernetes 1.{needs} or newer, or use a driver made for 1.{minor}."
            if needs
            else "Upgrade the driver to one that serves v1.DRAPlugin and v1beta1.DRAPlugin.",
        )


@rule("error", "A DRA driver runs, and the API server does not serve resource.k8s.io.")
def dra_api_not_served(facts: Facts) -> Symptoms:
    drivers, served = node.drivers(facts), facts.dra_versions
    if served is None or not drivers:
        return
    minor = node.minor(facts) or releases.DEFAULT_MINOR
    api = releases.dra_api_version(minor)
    if api in served or (served and minor not in releases.HAS_DRA):
        return
    gate = (
        f" and --feature-gates={DRA_GATE}=true. The scheduler and the controller manager need that "
        "gate too"
        if minor not in releases.DRA_LOCKED_ON
        else ""
    )
    found = distributions.detect(facts)
    lasting = f" On {found.name} that belongs under {found.api_server}." if found else ""
    yield Symptom(
        f"The API server does not serve resource.k8s.io/{api}",
        [
            f"Versions of resource.k8s.io that it serves: {some(served)}.",
            f"DRA drivers on this node: {some(driver.name for driver in drivers)}.",
        ],
        f"Start kube-apiserver with --runtime-config=resource.k8s.io/{api}=true{gate}.{lasting}",
    )


@rule("error", "Kubelets 1.34.0 and 1.34.1 lose a DRA driver after 30 idle minutes.")
def kubelet_idle_deadlock(facts: Facts) -> Symptoms:
    drivers = node.drivers(facts)
    if node.version(facts) not in ((1, 34, 0), (1, 34, 1)) or not drivers:
        return
    stuck = [
        pod.name
        for pod in node.pods_here(facts)
        if pod.claims
        and (pod.deleting or (pod.phase == "Pending" and not pod.has_sandbox))
        and facts.time - pod.waiting_since > node.STUCK_SECONDS
    ]
    evidence = [
        f"The kubelet is {facts.kubelet_version}, which deadlocks once its connection to a driver "
        f"has been idle for 30 minutes ({_ISSUES}/133920).",
        f"These drivers answer, so the fault is not theirs: {some(d.name for d in drivers)}.",
    ]
    yield Symptom(
        f"A kubelet bug {'holds up' if stuck else 'will hold up'} pods that use DRA",
        evidence + ([f"Stuck starting or stopping: {some(stuck)}."] if stuck else []),
        "Restart the kubelet to free the pods, and upgrade it to 1.34.2 or newer.",
        "error" if stuck else "warning",
        inferred=bool(stuck),
        pods=stuck,
    )


@rule("error", "Kubelets before 1.34.4, and 1.35.0, skip a pod's claims after a shared one.")
def kubelet_skips_claims(facts: Facts) -> Symptoms:
    version = node.version(facts) or (0, 0, 0)
    if not ((1, 34, 0) <= version < (1, 34, 4) or version == (1, 35, 0)):
        return
    shared = {claim.name for claim in facts.claims or () if claim.consumers > 1}
    pods = [pod for pod in node.active_pods(facts).values() if len(pod.claims) > 1]
    hit = [p.name for p in pods if p.phase == "Pending" and not shared.isdisjoint(p.claims[:-1])]
    if pods:
        yield Symptom(
            f"A kubelet bug {'holds up' if hit else 'can hold up'} pods with several claims",
            [
                f"The kubelet is {facts.kubelet_version}, which skips a pod's later claims when an "
                f"earlier one is already prepared ({_ISSUES}/135901).",
                f"Waiting, with a shared claim before another: {some(hit)}."
                if hit
                else f"Pods with several claims: {some(pod.name for pod in pods)}.",
            ],
            "Upgrade the kubelet to 1.34.4, 1.35.1 or newer. Until then, list a shared claim last "
            "in the pod's resourceClaims.",
            "error" if hit else "info",
            inferred=bool(hit),
            pods=hit,
        )


@rule("error", "A checkpoint of the kubelet or of a driver cannot be read.")
def checkpoint_corrupt(facts: Facts) -> Symptoms:
    for path, fault in facts.checkpoints.damaged.items() if facts.checkpoints else ():
        if path.startswith(f"{facts.plugin_directory}/"):
            effect = "The kubelet ignores it, and so forgets which devices running pods hold."
            fix = "Drain the node before the kubelet restarts. The next allocation rewrites it."
        elif "/plugins/" in path.removeprefix(facts.kubelet_root):
            effect = "Many drivers refuse to start on a checkpoint that they cannot read."
            fix = "Drain the node, move the file aside, and restart the driver."
        else:
            effect = "The kubelet does not start while this file is damaged."
            fix = "Drain the node, move the file aside, and restart the kubelet."
        yield Symptom(
            f"The checkpoint {path} is damaged",
            [f"{fault}.", effect],
            fix,
            "error" if path.endswith("dra_manager_state") else "warning",
        )
