"""Pods on a node: prepare, sandbox, runtime and unprepare, and those whose cause is unknown."""

import io

from nodeplug.diagnosis import catalogue, explain
from nodeplug.doctor import distributions
from nodeplug.doctor.facts import Crash, Facts
from nodeplug.doctor.logs import read_log
from nodeplug.doctor.report import some
from nodeplug.doctor.rules import node, wording
from nodeplug.doctor.rules.rule import Symptom, pod_rule
from nodeplug.doctor.rules.way import Case, Step
from nodeplug.model.text import count

_SHOWN_LINES = 5
_NEXT: dict[Step, str] = {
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


def _workload(case: Case) -> str:
    pod = case.pod
    return f"{pod.name.partition('/')[0]}/{pod.owner}" if pod.owner else pod.name


@pod_rule("error", "A plugin's pod is crash-looping.", early=True)
def plugin_crashing(case: Case) -> Symptom | None:
    pod = case.pod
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
    return Symptom(f"The plugin {_workload(case)} keeps crashing", evidence, fix)


@pod_rule("error", "A plugin's pod does not start.", by_words=True)
def plugin_not_starting(case: Case) -> Symptom | None:
    pod = case.pod
    if not pod.plugin or pod.deleting or _at_work(case):
        return None
    said = [text for text in (pod.message, *case.messages) if text]
    known = next(filter(None, map(explain, said)), None)
    return Symptom(
        f"The plugin {_workload(case)} does not start",
        said + (known.explanation if known else ["No rule knows the cause beyond that."]),
        known.fix if known else "Correct what the messages name. Its devices are not on offer.",
    )


@pod_rule("error", "A pod's RuntimeClass names a handler that the runtime lacks.", early=True)
def runtime_handler_missing(case: Case) -> Symptom | None:
    if not (case.pod.wants_devices or case.pod.plugin or case.due):
        return None
    for message in case.messages:
        if found := wording.NO_HANDLER.search(message):
            return Symptom(
                f"The container runtime has no handler {found[1] or found[2]}",
                [message],
                f"Add that runtime to {distributions.runtime_file(case.facts)}, and "
                f"{distributions.restart_runtime(case.facts)}. Or correct the RuntimeClass, or "
                "keep its pods to the nodes that have the handler.",
                step="sandbox",
            )
    return None


@pod_rule(
    "error", "A pod cannot start or stop, with a message that the log reader knows.", early=True
)
def pod_held_up(case: Case) -> Symptom | None:
    for message in case.messages if case.pod.scheduled else ():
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
def unprepare_stuck(case: Case) -> Symptom | None:
    drivers = sorted({driver for claim in case.claims for driver in claim.drivers})
    pod, checkpoints = case.pod, case.facts.checkpoints
    if not (pod.ending and pod.scheduled and drivers):
        return None
    if checkpoints and not any(h.claim and h.pod_uid == pod.uid for h in checkpoints.holdings):
        return None
    if not checkpoints and pod.finished:  # the kubelet sets that phase after it has unprepared
        return None
    absent, proven = _absent_drivers(case.facts, drivers)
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
        [why, "The kubelet writes no event when that fails.", *case.messages],
        f"Read the driver's log for a failing or hanging unprepare. {_KUBELET_LOG}",
        inferred=True,
    )


@pod_rule("error", "A pod's image cannot be pulled.")
def image_not_pulled(case: Case) -> Symptom | None:
    said = list(filter(wording.NO_IMAGE.search, case.pod.problems))
    if case.pod.ending or not said:
        return None
    return Symptom(
        "A pod's image cannot be pulled",
        said,
        "Check the image's name and tag, the pod's imagePullSecrets and imagePullPolicy, and that "
        "the node reaches the registry.",
    )


def _at_work(case: Case) -> str:
    """What a Pending pod is doing, if that may rightly take long."""
    if case.pod.phase != "Pending" or case.pod.deleting or case.pod.crashes or case.messages:
        return ""
    if case.pod.running_since:
        return "An init container is running."
    return "".join(event.message for event in case.events[-1:] if event.reason == "Pulling")


@pod_rule("info", "A pod is slow to start, and is pulling an image or running an init container.")
def pod_starting(case: Case) -> Symptom | None:
    if not (work := _at_work(case)):
        return None
    return Symptom("A pod is still starting", [work], "Wait, and look again.", step="runtime")


@pod_rule("error", "A pod is stuck, and no rule knows why.", by_words=True)
def pod_unexplained(case: Case) -> Symptom | None:
    pod, step = case.pod, case.step
    evidence = [*map(_ending, pod.crashes), *filter(None, [pod.message]), *pod.problems]
    evidence += [f"Event {each.reason}: {each.message}" for each in case.events[-_SHOWN_LINES:]]
    if not case.events:
        evidence.append(
            "Its events were not read." if case.facts.events is None else "It has no event."
        )
    fix = _NEXT.get(step, "")
    if pod.deleting:
        evidence += [f"It has the finalizers {some(pod.finalizers)}."] if pod.finalizers else []
        fix = "Look at its finalizers, and for a process that cannot be killed."
    failing = pod.crashes or case.messages or pod.finished
    young = case.waited <= node.STUCK_SECONDS and not failing
    fate = "waits" if young else "has failed" if pod.finished and not pod.deleting else "is stuck"
    return Symptom(
        f"A pod {fate}, and no rule knows the cause",
        evidence,
        f"{'It may only need a moment. ' * young}{fix} {_KUBELET_LOG}",
        "warning" if young else "error",
    )
