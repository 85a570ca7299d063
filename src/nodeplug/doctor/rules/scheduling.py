"""Pods without a node: class, selector, slices or capacity, holders, and the scheduler itself."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from nodeplug._lib.kube.objects import CLASS_PREFIX
from nodeplug._text import count, first_few
from nodeplug.doctor.facts import Facts, RequestFit, Supply
from nodeplug.doctor.messages import explain
from nodeplug.doctor.report import some
from nodeplug.doctor.rules import node, wording
from nodeplug.doctor.rules.lifecycle import StuckPod
from nodeplug.doctor.rules.rule import Symptom, Symptoms, pod_rule, rule

_MOST_NAMES = 20  # for each namespace; each is compared with everything on offer


def _first_names(waiting: dict[str, list[str]]) -> Iterator[tuple[str, list[str]]]:
    """Names, with the pods or claims that ask for them. No namespace crowds out another's."""
    taken: Counter[str] = Counter()
    for name, askers in sorted(waiting.items()):
        namespaces = {asker.partition("/")[0] for asker in askers}
        if any(taken[each] < _MOST_NAMES for each in namespaces):
            taken.update(namespaces)
            yield name, askers


def _instead(wanted: str, offered: list[str]) -> str:
    close = difflib.get_close_matches(wanted, offered[:1000], n=1)
    return f"Did you mean {close[0]}? " if close else ""


@rule("error", "A pod asks for an extended resource that no node offers.")
def resource_not_offered(facts: Facts) -> Symptoms:
    if not facts.node and facts.offered is None:
        return
    here = facts.node.capacity if facts.node else {}
    offered = [name for name, amount in here.items() if amount]
    offered += [each.extended_resource for each in facts.classes or () if each.extended_resource]
    offered += facts.offered or []
    known = {*offered, *here, *(CLASS_PREFIX + each.name for each in facts.classes or ())}
    waiting = defaultdict(list)
    for pod in node.unscheduled_pods(facts):
        for name in pod.resources.keys() - known:
            waiting[name].append(pod.name)
    everywhere = facts.offered is not None
    drivers = {each.driver for each in facts.slices or ()}
    for name, pods in _first_names(waiting):
        evidence = [f"Unschedulable: {some(pods)}.", f"On offer instead: {some(offered, 10)}."]
        fix = (
            f"{_instead(name, offered)}Correct the name in the pod, or run the device plugin for "
            f"{name} on a node that has the device."
        )
        if (domain := name.partition("/")[0]) in drivers:
            evidence.append(f"The DRA driver {domain} has devices, and no class gives that name.")
            fix = (
                f"Set `extendedResourceName: {name}` in the DeviceClass, which needs the gate "
                "DRAExtendedResource before Kubernetes 1.36. Or give the pod a claim instead."
            )
        elif name in (facts.supply or {}):
            evidence.append("Nodes list it at 0: its plugin has found no device, or has gone.")
            fix = (
                "Check that the plugin runs on a node that has the device, and read its log. For "
                "nodeplug's agent, `nodeplug scan` on that node says why nothing matches."
            )
        yield Symptom(
            f"Pods ask for {name}, which {'no node offers' if everywhere else 'this node lacks'}",
            evidence,
            fix,
            "error" if everywhere else "warning",
            inferred=not everywhere,
            stage="capacity",
            pods=pods,
        )


@rule("error", "A pod's claim asks for a DeviceClass that does not exist.")
def class_not_offered(facts: Facts) -> Symptoms:
    if facts.classes is None:
        return
    classes = [each.name for each in facts.classes]
    known = {*classes, *facts.unreadable.get("deviceclasses", ())}
    waiting = defaultdict(list)
    for claim in facts.claims or ():
        for choices in () if claim.drivers else claim.requests:
            for name in set(choices) - known:  # one missing alternative fails the whole claim
                waiting[name].append(claim.name)
    for name, claims in _first_names(waiting):
        unallocated = set(claims)
        pods = [pod.name for pod in facts.pods or () if not unallocated.isdisjoint(pod.claims)]
        yield Symptom(
            f"Claims ask for the DeviceClass {name}, which does not exist",
            [
                f"Unallocated: {some(claims)}, for {some(pods)}.",
                f"On offer instead: {some(classes, 10)}.",
            ],
            f"{_instead(name, classes)}Create the DeviceClass, or re-create the claim with the "
            "right name.",
            stage="class",
            pods=pods,
        )


@pod_rule("error", "A pod's claim does not exist, or was never made from its template.")
def claim_missing(stuck: StuckPod) -> Symptom | None:
    pod, found = stuck.pod, {claim.name for claim in stuck.claims}
    found.update(stuck.facts.unreadable.get("resourceclaims", ()))
    if pod.phase != "Pending" or pod.deleting:
        return None
    if pod.unmade_claims:
        return Symptom(
            "A pod's claim has not been made from its template",
            [f"It has no ResourceClaim for {some(pod.unmade_claims)}.", *stuck.messages],
            "Check that the ResourceClaimTemplate is in the pod's namespace, and that the "
            "controller manager runs with DRA on.",
            stage="class",
        )
    if stuck.facts.claims is None or not (missing := [n for n in pod.claims if n not in found]):
        return None
    return Symptom(
        "A pod names a ResourceClaim that does not exist",
        [f"There is no claim {some(missing)}."],
        "Create the claim in the pod's namespace, or re-create the pod with the right name.",
        stage="class",
    )


def _unmet(stuck: StuckPod, fails: Callable[[RequestFit], bool]) -> RequestFit | None:
    """A request's alternative that `fails`, if none of its alternatives can be met."""
    requests = defaultdict(list)
    for fit in stuck.pod.fits:
        supply = None if fit.claim else (stuck.facts.supply or {}).get(fit.request)
        if not (supply and supply.healthy):  # a device plugin's devices come before a class's
            requests[fit.claim, fit.request].append(fit)
    for choices in requests.values():
        if all(not fit.unknown and fit.most_free < fit.wanted for fit in choices):
            # The one that came furthest is the one that the user can most easily have.
            best = max(choices, key=lambda fit: (fit.most_usable, fit.selected, fit.in_class))
            if fails(best):
                return best
    return None


def _asker(fit: RequestFit) -> str:
    if not fit.request:
        return f"The claim {fit.claim}"
    return f"Request {fit.request} of the claim {fit.claim}" if fit.claim else fit.request


def _clause_lines(fit: RequestFit) -> Iterator[str]:
    guilty = [each for each in fit.clauses if each.error or not each.met]
    if not guilty:
        yield "Each clause is met by some device, but no device meets them all."
    for clause in guilty or fit.clauses:
        verdict = f"is met by {count(clause.met, 'device') if clause.met else 'no device'}"
        verdict = f"fails with {clause.error}" if clause.error else verdict
        yield f"`{clause.text}` {verdict}: {'; '.join(clause.values)}."


def _lacks_driver(fit: RequestFit) -> bool:
    unmet = [each.text for each in fit.clauses if not each.met and not each.error]
    return not fit.in_class and (
        not fit.published or any(text.startswith("device.driver") for text in unmet)
    )


@pod_rule("error", "A selector fails on a device, or no device meets it.", early=True)
def selector_unmet(stuck: StuckPod) -> Symptom | None:
    # One device on which a selector fails stops the scheduler, however many others would do.
    said = wording.SELECTOR_FAILED.search(stuck.pod.message)
    aborted = [fit for fit in stuck.pod.fits if fit.error and said]
    fit = next(iter(aborted), None) or _unmet(stuck, lambda fit: not fit.selected)
    if not fit or _lacks_driver(fit) or not (aborted or stuck.due):
        return None
    owner = "a claim" if fit.in_class else f"the DeviceClass {fit.device_class}"
    among = f"{count(fit.in_class, 'device')} of the class {fit.device_class}"
    among = among if fit.in_class else count(fit.published, "published device")
    text = next((each.text for each in fit.clauses if each.error or not each.met), "")
    return Symptom(
        f"The selector of {owner} {'fails' if fit.error else 'matches no device'}"
        + (f" at `{text}`" if text else ""),
        [f"{_asker(fit)} was held against {among}.", *_clause_lines(fit)],
        (
            "Correct the attribute's name or domain, or guard it with has(). "
            if fit.error
            else "Ask for a value that exists, or add such a device. "
        )
        + "A claim cannot be changed, so re-create it and its pod.",
        stage="selector",
    )


@pod_rule("error", "No driver publishes a device for a pod's DeviceClass.")
def devices_not_published(stuck: StuckPod) -> Symptom | None:
    if not (fit := _unmet(stuck, _lacks_driver)):
        return None
    return Symptom(
        f"No driver publishes devices for the DeviceClass {fit.device_class}",
        [f"{_asker(fit)} needs one."]
        + (list(_clause_lines(fit)) if fit.published else ["No ResourceSlice has a device."]),
        "Check that the DRA driver runs on a node with such devices, and that the class spells its "
        "name. If it runs, its log says what it found.",
        stage="slices",
    )


def _supplies(stuck: StuckPod) -> Iterator[tuple[str, int, Supply]]:
    """Of what an unscheduled pod wants from device plugins alone."""
    known, from_classes = (
        stuck.facts.supply or {},
        {f.request for f in stuck.pod.fits if not f.claim},
    )
    by_class = from_classes | {each.extended_resource for each in stuck.facts.classes or ()}
    for name, wanted in () if stuck.pod.scheduled else stuck.pod.resources.items():
        if name in known and name not in by_class:
            yield name, wanted, known[name]


@pod_rule("error", "No node has as many usable devices as a pod asks for.")
def devices_too_few(stuck: StuckPod) -> Symptom | None:
    for name, wanted, supply in _supplies(stuck):
        if supply.most_healthy < wanted:
            unhealthy = supply.healthy < supply.capacity
            return Symptom(
                f"No node has {wanted} healthy of {name}",
                [
                    f"The most on one node is {supply.most_healthy}. The cluster has "
                    f"{supply.capacity}, of which {supply.healthy} are healthy."
                ],
                "Read the plugin's log for why devices are unhealthy, and check that it runs."
                if unhealthy
                else "Ask for fewer: all of a pod's devices must be on one node.",
                stage="capacity",
            )
    if not (fit := _unmet(stuck, lambda fit: fit.most_usable < fit.wanted)):
        return None
    return Symptom(
        f"No node has {count(fit.wanted, 'usable device')} of the class {fit.device_class}",
        [
            f"{_asker(fit)} selects {count(fit.selected, 'device')}, and the most that one node "
            f"can give is {fit.most_usable}.",
            *(f"{line}." for line in fit.obstacles[:5]),
        ],
        "Remove the taint's cause or tolerate it, or ask for less."
        if fit.obstacles
        else "Ask for fewer: all of a pod's devices must be on one node. Drivers often leave "
        "unhealthy devices out of their slices.",
        stage="slices",
    )


@pod_rule("warning", "A pod waits because other pods hold the devices.")
def devices_held(stuck: StuckPod) -> Symptom | None:
    fix = "Wait for a holder to end, or end one, or add devices. `nodeplug status` shows them all."
    for name, wanted, supply in _supplies(stuck):
        if supply.most_free is not None and supply.most_free < wanted:
            shown = supply.holders[:5]
            more = f" and {supply.holder_count - 5} more" if supply.holder_count > 5 else ""
            return Symptom(
                f"Pods wait for {name}, which other pods hold",
                [
                    f"It asks for {wanted}, and the most that is free on a node is "
                    f"{supply.most_free}.",
                    f"Held by {first_few(shown, 5)}{more}.",
                ],
                fix,
                stage="holders",
            )
    if not (fit := _unmet(stuck, lambda fit: bool(fit.holders))):
        return None
    return Symptom(
        f"Pods wait for devices of the class {fit.device_class}, which are held",
        [
            f"{_asker(fit)} needs {fit.wanted}, and the most that is free on a node is "
            f"{fit.most_free}.",
            *(f"Held: {line}." for line in fit.holders[:5]),
        ],
        fix,
        stage="holders",
    )


@pod_rule("error", "The scheduler waits for a device's binding conditions.")
def binding_conditions_pending(stuck: StuckPod) -> Symptom | None:
    awaited = [line for claim in stuck.claims for line in claim.awaited_conditions]
    if stuck.pod.scheduled or not awaited:
        return None
    return Symptom(
        "The scheduler waits for binding conditions that nothing has set",
        [
            f"Not yet true: {some(awaited)}.",
            "The kubelet prepares a claim only after binding, so the node's driver is never asked. "
            "After ten minutes the scheduler starts again.",
        ],
        "Run the controller that sets these conditions in the claim's status.devices, or publish "
        "the devices without bindingConditions.",
        stage="scheduler",
    )


@pod_rule("error", "A node keeps a device plugin's name, which stops DRA from serving it.")
def resource_left_over(stuck: StuckPod) -> Symptom | None:
    lacking = wording.INSUFFICIENT.findall(stuck.pod.message)
    for fit in stuck.pod.fits:
        supply = None if fit.claim or fit.unknown else (stuck.facts.supply or {}).get(fit.request)
        if supply and not supply.healthy and fit.request in lacking:
            return Symptom(
                f"Nodes still list {fit.request} from a device plugin, so DRA does not serve it",
                [f"The class {fit.device_class} has free devices.", stuck.pod.message],
                "Give the pod a claim, or the class another extendedResourceName. A node that has "
                "not had the device plugin also works.",
                inferred=True,
                stage="capacity",
            )
    return None


@pod_rule(
    "error",
    "The scheduler does not place a pod, for a reason other than those above.",
    by_words=True,
)
def pod_unscheduled(stuck: StuckPod) -> Symptom | None:
    pod = stuck.pod
    if pod.scheduled or pod.deleting:
        return None
    if pod.reason == "SchedulingGated":
        return Symptom(
            "A scheduling gate holds a pod back",
            [pod.message],
            "Ask the controller that set spec.schedulingGates, often a queue, why it waits.",
            "warning",
        )
    said = pod.message or "".join(stuck.messages[-1:])
    if not said:
        return Symptom(
            "No scheduler has given a verdict on a pod",
            ["It has no PodScheduled condition, and no warning."],
            "Check that the scheduler named in spec.schedulerName runs, and read its log.",
            inferred=True,
        )
    evidence = [f"The scheduler says: {said}"]
    evidence += [
        f"{_asker(fit)} was not examined: {fit.unknown}." for fit in pod.fits if fit.unknown
    ]
    if unchecked := [name for fit in pod.fits for name in fit.unchecked]:
        alone = "" if any(fit.unknown for fit in pod.fits) else "Each request can be met alone. "
        evidence.append(f"{alone}Not examined: {some(unchecked)}.")
    if not pod.fits and any(not claim.drivers for claim in stuck.claims):
        evidence.append("Its claims were not held against the devices: see what was skipped.")
    if known := explain(said):
        evidence += known.explanation
    return Symptom(
        "The scheduler refuses a pod, and no rule knows the cause",
        evidence,
        "Each count in the scheduler's message is a number of nodes with their first reason: start "
        "with that of the nodes that have the device." + (f" {known.fix}" if known else ""),
    )
