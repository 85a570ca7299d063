"""A pod's stages on its way to its devices and back: which pods are stuck, and where.

Each stuck pod is left to the first rule that accounts for it. One that is `due` gets a finding even
if no rule knows the cause, so a report without findings means that no pod is stuck.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from nodeplug.doctor.facts import ClaimFact, EventFact, Facts, PodFact
from nodeplug.doctor.rules import node

Stage = Literal[
    "class",
    "selector",
    "slices",
    "capacity",
    "holders",
    "scheduler",
    "admission",
    "topology",
    "prepare",
    "sandbox",
    "runtime",
    "unprepare",
]
_PREPARE_FAILED = "FailedPrepareDynamicResources"
_SANDBOX_FAILED = ("FailedCreatePodSandBox", "FailedMount", "NetworkNotReady")
# The kubelet gives these to pods that it did admit.
_ENDED = ("Evicted", "DeadlineExceeded", "Terminated", "Shutdown", "NodeShutdown", "Preempting")


@dataclass(frozen=True)
class StuckPod:
    """A pod that is not simply running, or finished."""

    facts: Facts
    pod: PodFact
    events: list[EventFact]  # since it last got a step further, oldest first
    claims: list[ClaimFact]

    @property
    def waited(self) -> float:
        pod = self.pod
        if pod.deleting:  # facts that were saved by 0.1.0 lack that time
            return self.facts.time - pod.grace_ends if pod.grace_ends else 0
        return self.facts.time - (pod.done_since or pod.waiting_since)

    @property
    def due(self) -> bool:
        """Whether it must get a finding, even if no rule knows the cause."""
        pod = self.pod
        if pod.name == self.facts.pod:
            return True
        at_once = not pod.deleting and (is_rejected(pod) or pod.reason == "Unschedulable")
        return (pod.wants_devices or pod.plugin) and (at_once or self.waited > node.STUCK_SECONDS)

    @property
    def messages(self) -> list[str]:
        """What Kubernetes says of it now."""
        warnings = [event.message for event in self.events if event.warning]
        return list(dict.fromkeys(filter(None, [*self.pod.problems, *warnings[-1:]])))

    @property
    def state(self) -> str:
        pod, waited = self.pod, node.duration(self.waited)
        if pod.deleting:
            return f"is Terminating, {waited} past its grace period"
        if pod.done_since:
            return f"is still {pod.phase}, {waited} after its containers ended"
        if is_rejected(pod):
            return f"was rejected with {pod.reason}"
        if pod.finished:
            return "has failed"
        if pod.crashes:
            return "keeps crashing"
        return f"has been {pod.phase} for {waited}" + ("" if pod.scheduled else ", without a node")

    @property
    def stage(self) -> Stage:
        """The first that it has not passed, going by its status alone."""
        pod = self.pod
        if pod.ending:
            return "unprepare" if pod.claims else "runtime"
        if not pod.scheduled:
            return "scheduler"
        if is_rejected(pod) or not pod.admitted:
            return "admission"
        if pod.has_sandbox or pod.problems or pod.crashes or pod.running_since or pod.finished:
            return "runtime"
        failed = [event.reason for event in self.events if event.warning][-1:]
        return "prepare" if pod.claims and failed in ([], [_PREPARE_FAILED]) else "sandbox"


def is_rejected(pod: PodFact) -> bool:
    return pod.phase == "Failed" and bool(pod.reason) and pod.reason not in _ENDED


def is_unsettled(pod: PodFact) -> bool:
    waits = pod.phase in ("Pending", "Unknown") or pod.ending
    return waits or is_rejected(pod) or bool(pod.crashes or pod.problems)


def stuck_pods(facts: Facts) -> list[StuckPod]:
    events = defaultdict(list)
    for event in facts.events or ():
        events[event.pod_uid].append(event)
    claims = {claim.name: claim for claim in facts.claims or ()}
    return [
        StuckPod(
            facts,
            pod,
            [event for event in events[pod.uid] if not _is_history(event, pod)],
            [claims[name] for name in pod.claims if name in claims],
        )
        for pod in facts.pods or ()
        if facts.is_asked_about(pod)
        if (is_unsettled(pod) or (pod.name == facts.pod and pod.phase == "Failed"))
        and not (pod.deleting and pod.grace_ends > facts.time)
    ]


def _is_history(event: EventFact, pod: PodFact) -> bool:
    if event.reason in ("FailedScheduling", "Scheduled", "BindingConditionsPending"):
        return pod.scheduled
    if pod.ending:
        return event.reason in (_PREPARE_FAILED, *_SANDBOX_FAILED) or not event.warning
    # A sandbox exists only once every claim is prepared.
    return pod.has_sandbox and event.reason in (_PREPARE_FAILED, *_SANDBOX_FAILED)
