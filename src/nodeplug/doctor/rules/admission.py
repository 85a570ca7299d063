"""The kubelet admits one pod at a time, and waits for a device plugin without a deadline."""

import re

from nodeplug._text import count
from nodeplug.doctor import distributions
from nodeplug.doctor.facts import DEVICE_PLUGIN, Facts, PodFact, Socket
from nodeplug.doctor.messages import explain
from nodeplug.doctor.report import some
from nodeplug.doctor.rules import node, wording
from nodeplug.doctor.rules.lifecycle import StuckPod, is_rejected
from nodeplug.doctor.rules.rule import Symptom, Symptoms, pod_rule, rule

_UNADMITTED_SECONDS = 5


@rule("error", "Admission waits for a device plugin, so no new pod starts on the node.")
def admission_stuck(facts: Facts) -> Symptoms:
    queue = [p for p in node.active_pods(facts).values() if p.phase == "Pending" and not p.admitted]
    queue.sort(key=lambda pod: pod.waiting_since)
    # The kubelet lists the pod that it is admitting, and none of those behind it.
    listed = [pod for pod in queue if pod.name in (facts.pod_resources or {})]
    asking = [pod for pod in listed if pod.resources] or [pod for pod in queue if pod.resources]
    head = next(iter(asking), None)
    waited = facts.time - head.waiting_since if head else 0
    if facts.blocked_calls:
        method = facts.blocked_calls[0].method
        waited = max(waited, facts.blocked_calls[0].minutes * 60)
        evidence = [f"Two goroutine dumps in a row show the kubelet waiting in one {method} call."]
    elif facts.blocked_calls is None and waited > _UNADMITTED_SECONDS and _kubelet_is_up(facts):
        method = "Allocate"
        evidence = ["The kubelet is up, and yet does not admit a pod that asks for devices."]
    else:
        return
    # Times are in whole seconds, so any pod of the first second may be the one.
    first = [pod for pod in asking if pod.waiting_since == asking[0].waiting_since]
    resources = list(dict.fromkeys(name for pod in first for name in _awaited(facts, pod)))
    sure = head in listed or (facts.blocked_calls and len(asking) == 1)
    if head:
        evidence.append(
            f"Pod {head.name} {'is' if sure else 'seems to be'} at the head of the "
            f"queue, and has waited {node.duration(waited)} for {some(resources)}."
        )
    if behind := [pod.name for pod in queue if pod is not head]:
        evidence.append(f"Waiting behind it, with no event: {some(behind)}.")
    suspects, why = _suspects(facts, resources)
    evidence += [
        f"{each.path} is served by {node.process_of(facts, each)}: {why}." for each in suspects
    ]
    culprit = node.process_of(facts, suspects[0]) if len(suspects) == 1 else ""
    yield Symptom(
        f"No new pod can start: the device plugin{f' for {some(resources)}' if resources else ''} "
        f"does not answer {method}",
        evidence,
        f"Stop {culprit if culprit and suspects[0].process else 'that plugin'}. That fails the pod "
        f"at the head of the queue, and frees the rest. Then make {method} return promptly: in "
        "Python, a blocking call or loop in any handler, often ListAndWatch, starves the others.",
        inferred=not facts.blocked_calls,
        stage="admission",
        pods=[pod.name for pod in queue],
    )


def _kubelet_is_up(facts: Facts) -> bool:
    return bool(facts.node and facts.node.ready) and facts.kubelet_socket != "stale"


def _awaited(facts: Facts, pod: PodFact) -> list[str]:
    given = (facts.pod_resources or {}).get(pod.name, [])
    return [name for name in pod.resources if name not in given] or list(pod.resources)


def _suspects(facts: Facts, resources: list[str]) -> tuple[list[Socket], str]:
    """No call that the doctor may make tells which socket serves a resource, so it has to guess."""
    plugins = [
        each
        for each in facts.sockets
        if each.watched
        and each.state in ("answering", "silent", "failing")
        and (each.kind == "device-plugin" or each.type == DEVICE_PLUGIN)
        and each.connected is not False
    ]
    if named := [each for each in plugins if each.name in resources]:
        return named, "it registered that resource"
    plugins = [each for each in plugins if not each.name]
    if len(plugins) == 1:
        return plugins, "it is the only device plugin"
    wanted = _words(" ".join(resources))

    def likeness(socket: Socket) -> tuple[bool, int]:
        return socket.state == "silent", len(wanted & _words(socket.path.rpartition("/")[2]))

    best = max(map(likeness, plugins), default=(False, 0))
    why = "its name resembles the resource's" if best[1] else "nothing rules it out"
    why = "it answers nothing at all" if best[0] else why
    return [each for each in plugins if likeness(each) == best], f"a suspect, since {why}"


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower())) - {"com", "io", "sock"}


def _rejected(facts: Facts) -> list[PodFact]:
    return [
        pod
        for pod in node.pods_here(facts)
        if pod.phase == "Failed"
        and pod.resources
        and (
            pod.reason == "UnexpectedAdmissionError"
            or pod.reason.removeprefix("OutOf") in pod.resources
        )
    ]


def _lost_in_reboot(facts: Facts, pod: PodFact) -> bool:
    known = explain(pod.message)
    lacked_devices = pod.reason.startswith("OutOf") or (known and known.id == "no-healthy-devices")
    return bool(lacked_devices and facts.boot_time and pod.created < facts.boot_time)


@rule("error", "After a reboot the kubelet rejected pods, because their plugin was not yet back.")
def rejected_after_reboot(facts: Facts) -> Symptoms:
    if not (pods := [pod for pod in _rejected(facts) if _lost_in_reboot(facts, pod)]):
        return
    bare = [pod.name for pod in pods if not pod.has_controller]
    yield Symptom(
        f"The kubelet rejected {count(len(pods), 'pod')} after the node rebooted",
        [
            f"{some(pod.name for pod in pods)}: created before the reboot "
            f"{node.duration(facts.time - (facts.boot_time or 0))} ago, and now Failed.",
            f"The kubelet says: {pods[0].message}",
            "After a reboot the kubelet admits its pods at once, the plugin's own among them. So "
            "the plugin registers too late for the others, and a rejection is final.",
            *([f"No controller will replace {some(bare)}."] if bare else []),
        ],
        "Delete the failed pods, and re-create those without a controller. No device plugin can "
        "prevent this: drain the node before a reboot, or use DRA, which retries.",
        "error" if bare else "warning",
        inferred=True,
        stage="admission",
        pods=[pod.name for pod in pods],
    )


@pod_rule("warning", "The kubelet rejected a pod, because other pods hold the devices.")
def rejected_devices_held(stuck: StuckPod) -> Symptom | None:
    pod, facts = stuck.pod, stuck.facts
    if not (is_rejected(pod) and facts.node):
        return None
    unavailable = wording.UNAVAILABLE.findall(pod.message)
    for name, wanted in pod.resources.items():
        if pod.reason != f"OutOf{name}" and name not in unavailable:
            continue
        holders = [p for p in node.pods_here(facts) if name in p.resources and not p.finished]
        healthy, held = facts.node.allocatable.get(name, 0), sum(p.resources[name] for p in holders)
        if wanted <= healthy < held + wanted:
            return Symptom(
                f"The kubelet rejected pods, because other pods hold {name}",
                [
                    f"The kubelet says: {pod.message}",
                    f"{held} of {healthy} are held by {some(p.name for p in holders)}.",
                    "A pod with spec.nodeName bypasses the scheduler, so it cannot wait its turn.",
                ],
                "Delete the failed pod. Choose the node with a nodeSelector or an affinity instead "
                "of nodeName, and the pod waits until a device is free.",
                inferred=True,  # these are today's holders
                stage="holders",
            )
    return None


@pod_rule("error", "The topology manager rejected a pod.")
def topology_mismatch(stuck: StuckPod) -> Symptom | None:
    if stuck.pod.reason != "TopologyAffinityError":
        return None
    found, kubelet = distributions.detect(stuck.facts), stuck.facts.kubelet
    place = found.kubelet if found else kubelet and kubelet.config_file
    return Symptom(
        "The kubelet cannot give a pod its devices, CPUs and memory from the same NUMA nodes",
        [
            f"The kubelet says: {stuck.pod.message}",
            "The scheduler knows nothing of NUMA, so it may send the next pod there too.",
        ],
        "Ask for no more than one NUMA node has free, or check the plugin's NUMA nodes. "
        "Or set topologyManagerPolicy to best-effort in "
        + (place or "the kubelet's configuration")
        + ". Then re-create the pod.",
        stage="topology",
    )


@pod_rule("warning", "The kubelet rejected a pod that asks for devices.", by_words=True)
def pod_rejected(stuck: StuckPod) -> Symptom | None:
    if not is_rejected(stuck.pod):
        return None
    said = f"The kubelet says: {stuck.pod.message}"
    if known := explain(stuck.pod.message):
        return Symptom(known.title, [said, *known.explanation], known.fix)
    return Symptom(
        f"A pod was rejected with {stuck.pod.reason}, and no rule knows the cause",
        [said],
        "Correct what the message names, and re-create the pod.",
    )
