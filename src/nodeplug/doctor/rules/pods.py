"""Pods on a node: prepare, sandbox, runtime and unprepare, and those whose cause is unknown."""

import io

from nodeplug._text import count
from nodeplug.doctor import distributions
from nodeplug.doctor.facts import Crash, Facts
from nodeplug.doctor.logs import read_log
from nodeplug.doctor.messages import catalogue, explain
from nodeplug.doctor.report import some
from nodeplug.doctor.rules import node, wording
from nodeplug.doctor.rules.lifecycle import Stage, StuckPod
from nodeplug.doctor.rules.rule import Symptom, pod_rule

_SHOWN_LINES = 5
_NEXT: dict[Stage, str] = {
    "admission": "The kubelet has not accepted it. Run the doctor on the node, as root.",
    "prepare": "Read the DRA driver's log: the kubelet gives it 45 s before it writes an event.",
    "sandbox": "Look at the pod's volumes, its network and the container runtime's log.",
    "runtime": "Look at the pod's image, and at its own log with `kubectl logs`.",
}
_KUBELET_LOG = "On the node, `journalctl -u kubelet | nodeplug doctor --log -` may say more."


def _ending(crash: Crash) -> str:
    return (
        f"Its container {crash.container} has restarted {count(crash.restarts, 'time')}, and last "
        f"ended with status {crash.exit_code}{f' ({crash.reason})' if crash.reason else ''}."
    )


def _workload(stuck: StuckPod) -> str:
    pod = stuck.pod
    return f"{pod.name.partition('/')[0]}/{pod.owner}" if pod.owner else pod.name


@pod_rule("error", "A plugin's pod is crash-looping.", early=True)
def plugin_crashing(stuck: StuckPod) -> Symptom | None:
    pod = stuck.pod
    if not (pod.plugin and pod.crashes):
        return None
    crash, (namespace, _, name) = pod.crashes[0], pod.name.partition("/")
    lines = [*(crash.log or ()), *pod.problems]
    ids = {known.id for known in catalogue()}
    found = read_log(io.BytesIO("\n".join(lines).encode(errors="replace")), name).findings
    evidence = [_ending(crash)]
    fix = (
        f"Read the whole log: `kubectl logs -n {namespace} {name} -c {crash.container} --previous`."
    )
    if crash.reason == "OOMKilled":  # then nothing that it logged has ended it
        fix = "Raise the container's memory limit."
    elif known := next((finding for finding in found if finding.id in ids), None):
        evidence += [f"Its log says: {known.title}.", *known.evidence]
        fix = known.fix
    elif crash.log is None:
        evidence.append("Its log was not read.")
    else:
        evidence.append("No rule knows the cause" + (" in its log." if lines else ": no log."))
    evidence += [f"Log: {line}" for line in lines[-_SHOWN_LINES:]]
    return Symptom(f"The plugin {_workload(stuck)} keeps crashing", evidence, fix)


@pod_rule("error", "A plugin's pod does not start.", by_words=True)
def plugin_not_starting(stuck: StuckPod) -> Symptom | None:
    pod = stuck.pod
    if not pod.plugin or pod.deleting or _at_work(stuck):
        return None
    said = [text for text in (pod.message, *stuck.messages) if text]
    known = next(filter(None, map(explain, said)), None)
    return Symptom(
        f"The plugin {_workload(stuck)} does not start",
        said + (known.explanation if known else ["No rule knows the cause beyond that."]),
        known.fix if known else "Correct what the messages name. Its devices are not on offer.",
    )


@pod_rule("error", "A pod's RuntimeClass names a handler that the runtime lacks.", early=True)
def runtime_handler_missing(stuck: StuckPod) -> Symptom | None:
    if not (stuck.pod.wants_devices or stuck.pod.plugin or stuck.due):
        return None
    for message in stuck.messages:
        if found := wording.NO_HANDLER.search(message):
            return Symptom(
                f"The container runtime has no handler {found[1] or found[2]}",
                [message],
                f"Add that runtime to {distributions.runtime_file(stuck.facts)}, and "
                f"{distributions.restart_runtime(stuck.facts)}. Or correct the RuntimeClass, or "
                "keep its pods to the nodes that have the handler.",
                stage="sandbox",
            )
    return None


@pod_rule(
    "error", "A pod cannot start or stop, with a message that the log reader knows.", early=True
)
def pod_held_up(stuck: StuckPod) -> Symptom | None:
    for message in stuck.messages if stuck.pod.scheduled else ():
        if known := explain(message):
            return Symptom(known.title, [message, *known.explanation], known.fix, known.severity)
    return None


def _absent_drivers(facts: Facts, drivers: list[str]) -> tuple[list[str], bool]:
    """And whether that is proven, by the node's sockets, or only suggested by its slices."""
    sockets = facts.registration_sockets
    if sockets is not None and all(each.state in ("answering", "stale") for each in sockets):
        running = {each.name for each in node.drivers(facts)}
        return [name for name in drivers if name not in running], True
    publishing = {each.driver for each in facts.slices or ()}
    return [name for name in drivers if facts.slices is not None and name not in publishing], False


@pod_rule("error", "A pod cannot end, because its claims are not unprepared.")
def unprepare_stuck(stuck: StuckPod) -> Symptom | None:
    drivers = sorted({driver for claim in stuck.claims for driver in claim.drivers})
    pod, checkpoints = stuck.pod, stuck.facts.checkpoints
    if not (pod.ending and pod.scheduled and drivers):
        return None
    if checkpoints and not any(h.claim and h.pod_uid == pod.uid for h in checkpoints.holdings):
        return None
    if not checkpoints and pod.finished:  # the kubelet sets that phase after it has unprepared
        return None
    absent, proven = _absent_drivers(stuck.facts, drivers)
    why = f"The kubelet ends a pod only once its claims are unprepared: {some(pod.claims)}."
    if absent:
        return Symptom(
            f"Pods cannot end, because the DRA driver {some(absent)} is gone from the node",
            [why, "No socket answers for it." if proven else "It has no ResourceSlice there."],
            "Run the driver on the node again until these pods have gone. Deleting them with "
            "--force leaves their devices set up.",
            inferred=not proven,
        )
    return Symptom(
        f"Pods do not end, and seem to wait for the DRA driver {some(drivers)}",
        [why, "The kubelet writes no event when that fails.", *stuck.messages],
        f"Read the driver's log for a failing or hanging unprepare. {_KUBELET_LOG}",
        inferred=True,
    )


@pod_rule("error", "A pod's image cannot be pulled.")
def image_not_pulled(stuck: StuckPod) -> Symptom | None:
    said = list(filter(wording.NO_IMAGE.search, stuck.pod.problems))
    if stuck.pod.ending or not said:
        return None
    return Symptom(
        "A pod's image cannot be pulled",
        said,
        "Check the image's name and tag, the pod's imagePullSecrets and imagePullPolicy, and that "
        "the node reaches the registry.",
    )


def _at_work(stuck: StuckPod) -> str:
    """What a Pending pod is doing, if that may rightly take long."""
    if stuck.pod.phase != "Pending" or stuck.pod.deleting or stuck.pod.crashes or stuck.messages:
        return ""
    if stuck.pod.running_since:
        return "An init container is running."
    return "".join(event.message for event in stuck.events[-1:] if event.reason == "Pulling")


@pod_rule("info", "A pod is slow to start, and is pulling an image or running an init container.")
def pod_starting(stuck: StuckPod) -> Symptom | None:
    if not (work := _at_work(stuck)):
        return None
    return Symptom("A pod is still starting", [work], "Wait, and look again.", stage="runtime")


@pod_rule("error", "A pod is stuck, and no rule knows why.", by_words=True)
def pod_unexplained(stuck: StuckPod) -> Symptom | None:
    pod, stage = stuck.pod, stuck.stage
    evidence = [*map(_ending, pod.crashes), *filter(None, [pod.message]), *pod.problems]
    evidence += [f"Event {each.reason}: {each.message}" for each in stuck.events[-_SHOWN_LINES:]]
    if not stuck.events:
        evidence.append(
            "Its events were not read." if stuck.facts.events is None else "It has no event."
        )
    fix = _NEXT.get(stage, "")
    if pod.deleting:
        evidence += [f"It has the finalizers {some(pod.finalizers)}."] if pod.finalizers else []
        fix = "Look at its finalizers, and for a process that cannot be killed."
    failing = pod.crashes or stuck.messages or pod.finished
    young = stuck.waited <= node.STUCK_SECONDS and not failing
    fate = "waits" if young else "has failed" if pod.finished and not pod.deleting else "is stuck"
    return Symptom(
        f"A pod {fate}, and no rule knows the cause",
        evidence,
        f"{'It may only need a moment. ' * young}{fix} {_KUBELET_LOG}",
        "warning" if young else "error",
    )
