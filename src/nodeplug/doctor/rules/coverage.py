"""The run itself: what could not be examined must not pass for healthy."""

from nodeplug.doctor.facts import TOO_SLOW, Facts
from nodeplug.doctor.report import some
from nodeplug.doctor.rules.rule import Symptom, Symptoms, rule

# Without one of these, a stuck pod or a dead plugin may go unseen.
_ESSENTIAL = (
    "api-server",
    "node",
    "nodes",
    "pods",
    "unscheduled-pods",
    "kubelet",
    "device-plugins",
    "plugins-registry",
)


def _slow(facts: Facts) -> list[str]:
    return [skip.id for skip in facts.skipped if skip.reason == TOO_SLOW]


@rule("error", "Sources did not answer before the timeout.")
def too_slow(facts: Facts) -> Symptoms:
    if slow := _slow(facts):
        yield Symptom(
            "The node or the API server is too slow to be examined",
            [f"No answer in time from: {some(slow, 20)}."],
            "Pass a longer --timeout. Whatever slows these down, such as load or a dead mount, may "
            "also be what holds up the pods.",
            "error" if any(name in _ESSENTIAL for name in slow) else "warning",
        )


@rule("error", "Neither pods nor plugins could be read.")
def nothing_examined(facts: Facts) -> Symptoms:
    if not facts.examined:
        yield Symptom(
            "Nothing could be examined",
            ["Neither the cluster's pods nor the node's plugin sockets were read."],
            "Grant what the skipped sources need. Run on the node as root, or give a kubeconfig "
            "with --node-name, --pod or --all-nodes.",
        )
