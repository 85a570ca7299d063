"""Preparing and unpreparing claims, what that gives containers, and what it leaves behind.

The kubelet's DRA manager repeats both calls, makes them at once for different pods, and unprepares
what it may never have prepared. The checks make those calls themselves, and resolve the CDI names
as the runtime would.
"""

import os
from dataclasses import replace

from nodeplug._lib.cdi.spec import VERSIONS, lowest_version
from nodeplug._lib.host.tasks import together
from nodeplug._lib.wire.messages import dra_pb2 as dra
from nodeplug._text import count
from nodeplug.check import edits
from nodeplug.check.context import Refused
from nodeplug.check.definition import driver_check
from nodeplug.check.errors import Fail, Skip, Warn, some
from nodeplug.check.plugins import CheckedDriver, cdi_names, unknown_claim
from nodeplug.kubelet import Request

_PREPARES = ("dra.prepare",)
_BOTH = ("dra.prepare", "dra.unprepare")
_CONCURRENT_CLAIMS = 4
_RESOLVES = ("dra.prepare", "dra.cdi-names")
_WIDELY_KNOWN = "0.8.0"  # the newest that containerd 1.7 and 2.0 read


@driver_check(
    "dra.prepare",
    "An allocated claim is prepared",
    severity="fail",
    expected="NodePrepareResources succeeds within twice the timeout for a claim with one device.",
    why="The pod stays in ContainerCreating, and the kubelet tries again only after a minute or "
    "more.",
    fix="Read the error. If the driver needs opaque configuration, pass it with --claim. If "
    "this device is not meant for pods, choose another with --device.",
    needs=("dra.endpoint",),
)
async def prepare(driver: CheckedDriver) -> str:
    claim = await driver.claim()
    try:
        await driver.prepare(claim)
    except Fail as problem:
        advice = driver.context.record.gate_advice()
        raise Fail(f"for {some(claim.devices)}, {problem}{advice}") from None
    return f"{some(claim.devices)} prepared"


@driver_check(
    "dra.cdi-names",
    "The CDI names of a prepared claim resolve",
    severity="fail",
    expected="Each name is defined by exactly one valid spec when the answer arrives. Its vendor "
    "and class have more than one letter.",
    why="The container fails with 'unresolvable CDI devices'. One mistake invalidates a whole "
    "file.",
    fix="Write the spec to /var/run/cdi before answering, with the claim's UID in each name.",
    needs=_PREPARES,
)
async def names_resolve(driver: CheckedDriver) -> str:
    names = [
        name for claim in await driver.claims(2) for name in cdi_names(await driver.prepare(claim))
    ]
    if not names:
        raise Skip("it returns no CDI names")
    driver.resolve(names)
    return f"{count(len(set(names)), 'name')} resolved"


@driver_check(
    "dra.unprepare",
    "A prepared claim is unprepared",
    severity="fail",
    expected="NodeUnprepareResources succeeds, and the device can then be prepared for another "
    "claim.",
    why="Until it succeeds the pod stays Terminating. A device that stays taken blocks its next "
    "pod.",
    fix="Undo the preparation, and forget the claim.",
    needs=_PREPARES,
)
async def unprepare(driver: CheckedDriver) -> str:
    first = await driver.claim()
    await driver.prepare(first)
    await driver.release(first)
    again = driver.request_for(first.devices)
    await driver.prepare(await driver.claim(again), "prepare for the device's next claim")
    return f"{some(first.devices)} released and prepared again"


@driver_check(
    "dra.answers-every-claim",
    "Every claim in a call gets an answer",
    severity="fail",
    expected="The response has one entry for each claim's UID, and no others.",
    why="The kubelet sends all of a pod's claims in one call, and fails the pod if one is left "
    "out.",
    fix="Loop over the claims, and add an entry for each, even an empty one.",
    needs=_PREPARES,
)
async def answers_every_claim(driver: CheckedDriver) -> str:
    claims = await driver.claims(2)
    asked = {claim.uid for claim in claims}
    for what, call in (("prepare", driver.try_prepare), ("unprepare", driver.try_unprepare)):
        if (answered := set(await call(*claims))) != asked:
            extra = f", and for {some(answered - asked)}" if answered - asked else ""
            raise Fail(f"{what} answered for {len(answered & asked)} of {len(asked)} claims{extra}")
    return f"{count(len(claims), 'claim')} in one call"


@driver_check(
    "dra.prepare-idempotent",
    "Preparing a claim twice gives the same answer",
    severity="fail",
    expected="A repeated NodePrepareResources succeeds with the same CDI names, and they still "
    "mean the same.",
    why="The kubelet repeats the call after its own restart, and when another of the pod's claims "
    "has failed. It keeps the names of both answers.",
    fix="Remember prepared claims by UID, and return the stored answer.",
    needs=_PREPARES,
)
async def prepare_idempotent(driver: CheckedDriver) -> str:
    claim = await driver.claim()
    first = cdi_names(devices := await driver.prepare(claim))
    resolves = set(first) <= set(driver.specs().names)  # if not, that has a check of its own
    before = driver.edits_of(claim, devices) if resolves else None
    second = cdi_names(await driver.prepare(claim, "the second prepare"))
    if first != second:
        kind = Fail if set(first) - set(driver.specs().names) or not second else Warn
        raise kind(f"first {some(first) or 'no names'}, then {some(second) or 'no names'}")
    if before is not None and before != (after := driver.edits_of(claim, devices)):
        raise Fail(f"the second prepare {edits.change(before, after)}")
    return "both answers agree"


@driver_check(
    "dra.unprepare-idempotent",
    "Unpreparing a claim twice succeeds",
    severity="fail",
    expected="A repeated NodeUnprepareResources succeeds.",
    why="The kubelet repeats the call if it missed the answer, and the pod stays Terminating until "
    "one succeeds.",
    fix="Treat what is already gone as done.",
    needs=_BOTH,
)
async def unprepare_idempotent(driver: CheckedDriver) -> str:
    claim = await driver.claim()
    await driver.prepare(claim)
    await driver.unprepare(claim)
    await driver.unprepare(claim, "the second unprepare")
    return "it succeeded twice"


@driver_check(
    "dra.unprepare-unknown",
    "Unpreparing a claim that was never prepared succeeds",
    severity="fail",
    expected="NodeUnprepareResources succeeds for a claim that the driver has never seen.",
    why="The kubelet also unprepares after a prepare that failed or never arrived. An error leaves "
    "that pod Terminating for ever.",
    fix="Return success for unknown UIDs.",
    needs=("dra.endpoint",),
)
async def unprepare_unknown(driver: CheckedDriver) -> str:
    await driver.unprepare(unknown_claim())
    return "it succeeded"


@driver_check(
    "dra.unprepare-deleted",
    "A claim is unprepared after its object is gone",
    severity="fail",
    expected="NodeUnprepareResources succeeds when the ResourceClaim no longer exists.",
    why="After a forced deletion of the pod, the claim goes first. The device is then never "
    "released.",
    fix="Store what unprepare needs on the node, and make no API call for it.",
    needs=_BOTH,
)
async def unprepare_deleted(driver: CheckedDriver) -> str:
    claim = await driver.claim()
    await driver.prepare(claim)
    await driver.context.kubelet.delete_claim(claim)
    await driver.unprepare(claim)
    return "it succeeded"


async def _require_refusal(driver: CheckedDriver, claim: dra.Claim, what: str) -> str:
    driver.context.tidying.push_async_callback(driver.forget, claim)
    try:
        answers = await driver.try_prepare(claim)
    except Refused as error:
        return str(error)
    if claim.uid in answers and not answers[claim.uid].error:
        raise Fail(f"it prepared {what}")
    return f"refused: {answers[claim.uid].error}" if claim.uid in answers else "it gave no result"


@driver_check(
    "dra.unknown-claim",
    "A claim that does not exist is refused",
    severity="warn",
    expected="NodePrepareResources returns an error for it.",
    why="Only the claim says which devices were allocated. A driver that guesses hands out a "
    "device that belongs to another pod.",
    fix="Get the ResourceClaim, and fail if that fails.",
    needs=_PREPARES,
)
async def unknown(driver: CheckedDriver) -> str:
    return await _require_refusal(driver, unknown_claim(), "a claim that does not exist")


@driver_check(
    "dra.replaced-claim",
    "A claim that was replaced under its name is refused",
    severity="warn",
    expected="NodePrepareResources returns an error when the UID differs from the object's.",
    why="The object is then another pod's claim, with that pod's devices.",
    fix="Compare metadata.uid with the UID in the request.",
    needs=_PREPARES,
)
async def replaced(driver: CheckedDriver) -> str:
    stale = unknown_claim((await driver.claim()).name)
    return await _require_refusal(driver, stale, "a claim whose object has another UID")


@driver_check(
    "dra.bad-configuration",
    "Nonsense in a claim's configuration does no harm",
    severity="fail",
    expected="The driver answers a claim with meaningless parameters, and goes on working.",
    why="Anyone who can create a claim can write them, and Kubernetes does not check them.",
    fix="Validate the parameters, and return the error for that claim.",
    needs=_BOTH,
)
async def bad_configuration(driver: CheckedDriver) -> str:
    nonsense = {"apiVersion": "nonsense.example.com/v1", "kind": "Nonsense", "spec": [None, -1]}
    claim = await driver.claim(replace(driver.request(), config=nonsense))
    try:
        await driver.prepare(claim)
        seen = "it ignored them"
    except Fail:
        seen = "it refused them"
    await driver.release(claim, "unprepare of that claim")
    await driver.prepare(await driver.claim(), "prepare of the next claim")
    return seen


@driver_check(
    "dra.concurrent",
    "Concurrent calls succeed",
    severity="fail",
    expected="Up to four claims, each prepared twice at the same moment, all get working answers.",
    why="Each pod calls from its own worker, and pods that share a claim call for the same one.",
    fix="Take a lock around the driver's state and spec files, and wait for it.",
    needs=(*_BOTH, "dra.prepare-idempotent", "dra.cdi-names"),
)
async def concurrent(driver: CheckedDriver) -> str:
    claims = await driver.claims(_CONCURRENT_CLAIMS)
    answers = await together(driver.prepare(c, "a concurrent prepare") for c in claims * 2)
    for claim, devices in zip(claims * 2, answers, strict=True):
        driver.require_own(driver.edits_of(claim, devices), claim.devices[0])
    await together(driver.unprepare(claim, "a concurrent unprepare") for claim in claims)
    return f"{len(answers)} calls at once"


@driver_check(
    "dra.spares-other-claims",
    "One claim's coming and going leaves another's devices alone",
    severity="fail",
    expected="A prepared claim's CDI names mean the same after another was prepared, and after "
    "that was unprepared.",
    why="The runtime reads the spec again whenever a container restarts. The pod then fails, or "
    "gets another pod's device.",
    fix="Write a spec file for each claim, with its UID in the file's and the devices' names.",
    needs=(*_BOTH, "dra.cdi-names"),
)
async def spares_other_claims(driver: CheckedDriver) -> str:
    first, second = await driver.claim(), await driver.claim()
    if not (before := driver.edits_of(first, devices := await driver.prepare(first))):
        raise Skip("it gives containers nothing through CDI")
    await driver.prepare(second)
    driver.require_unchanged(first, devices, before, "another claim's prepare")
    await driver.unprepare(second)
    driver.require_unchanged(first, devices, before, "another claim's unprepare")
    return "the first claim kept what it had"


@driver_check(
    "dra.failed-prepare",
    "A prepare that failed can be repeated",
    severity="fail",
    expected="While no CDI spec can be written, prepare returns an error. Afterwards it succeeds "
    "for the same claim, with names that resolve.",
    why="The kubelet repeats a failed prepare. If the first attempt has already recorded the claim "
    "or taken its device, the pod never starts.",
    fix="Record the claim last, and undo the earlier steps when one fails.",
    needs=(*_BOTH, "dra.cdi-names"),
    sources=("kubernetes-sigs/dra-driver-cpu#169",),
)
async def failed_prepare(driver: CheckedDriver) -> str:
    claim = await driver.claim()
    with driver.context.files.refusing_specs():
        try:
            names = cdi_names(await driver.prepare(claim))
        except Fail:
            names = None
    if names is None:
        driver.resolve(cdi_names(await driver.prepare(claim, "prepare after a failed one")))
        return "it failed, and then succeeded"
    try:
        driver.resolve(names)
    except Fail as problem:
        raise Fail(f"prepare succeeded although it could write no spec: {problem}") from None
    raise Skip("its prepare writes no CDI spec")


@driver_check(
    "dra.host-paths",
    "CDI specs name device nodes and mounts that exist",
    severity="fail",
    expected="Each node's host path is a device node and not a link to one, unless its type and "
    "numbers are given. Each mount's host path exists.",
    why="The container cannot be created. Unlike the device plugin API, CDI does not follow links "
    "such as those in /dev/serial/by-id.",
    fix="Resolve links when preparing, and write paths as the host sees them.",
    needs=_RESOLVES,
)
async def host_paths(driver: CheckedDriver) -> str:
    resolved = driver.resolve(cdi_names(await driver.prepare(await driver.claim())), on_host=True)
    binds = [m for m in resolved.mounts if m.type == "bind" or {"bind", "rbind"} & set(m.options)]
    if not resolved.device_nodes and not binds:
        raise Skip("it gives containers no device nodes or mounts")
    if missing := [mount.host_path for mount in binds if not os.path.exists(mount.host_path)]:
        raise Fail(f"the mount {some(missing)} does not exist")
    return f"{count(len(resolved.device_nodes), 'node')} and {count(len(resolved.mounts), 'mount')}"


@driver_check(
    "dra.cdi-version",
    "CDI specs ask for no newer version than they need",
    severity="warn",
    expected=f"A cdiVersion above {_WIDELY_KNOWN} only in a spec that uses its features.",
    why="A runtime ignores the whole file if it does not know the version, and containerd 1.7 and "
    f"2.0 know none above {_WIDELY_KNOWN}.",
    fix="Write the lowest version that has the fields in use.",
    needs=_RESOLVES,
)
async def cdi_version(driver: CheckedDriver) -> str:
    kinds = {
        name.partition("=")[0] for name in cdi_names(await driver.prepare(await driver.claim()))
    }
    specs = {path: spec for path, spec in driver.specs().specs.items() if spec.kind in kinds}
    if not specs:
        raise Skip("it returns no CDI names")
    for path, spec in specs.items():
        needed = lowest_version(spec)
        if VERSIONS.index(spec.cdi_version.removeprefix("v")) > max(
            map(VERSIONS.index, (needed, _WIDELY_KNOWN))
        ):
            raise Fail(f"{path.name} says {spec.cdi_version}, and {needed} would do")
    return some(spec.cdi_version for spec in specs.values())


@driver_check(
    "dra.request-names",
    "Each device is returned for its own request",
    severity="fail",
    expected="A device's request_names has the name of the request that it was allocated for.",
    why="A container that asks for one request of a claim gets only the devices that name it. With "
    "a wrong name it starts without its device; with none it also gets the other containers'.",
    fix="Copy `request` from the allocation result, without any '/subrequest'.",
    needs=_PREPARES,
)
async def request_names(driver: CheckedDriver) -> str:
    names = ["first", "second"][: len(driver.devices())]
    claim = await driver.claim(*map(driver.request, names))
    devices = [device for device in await driver.prepare(claim) if device.cdi_device_ids]
    if not devices:
        raise Skip("it returns no CDI names")
    for result in claim.results:
        for device in (d for d in devices if d.device_name == result["device"]):
            if device.request_names and result["request"] not in device.request_names:
                raise Fail(
                    f"{device.device_name} was allocated for {result['request']!r}, and is "
                    f"returned for {list(device.request_names)}"
                )
    if len(names) > 1 and (shared := [d.device_name for d in devices if not d.request_names]):
        raise Warn(f"no request is named for {some(shared)}")
    return f"{count(len(names), 'request')} in one claim"


@driver_check(
    "dra.allocated-devices",
    "The devices returned are the ones that were allocated",
    severity="warn",
    expected="Each device in the answer has the pool and name of an allocation result.",
    why="The kubelet does not compare them. Either the pod gets another pod's device, or health "
    "and monitoring are attributed to the wrong one.",
    fix="Prepare the devices in status.allocation.devices.results, and copy their pool and name.",
    needs=_PREPARES,
)
async def allocated_devices(driver: CheckedDriver) -> str:
    claim = (await driver.claims(2))[-1]  # not the first device, which a careless driver assumes
    allocated = {f"{result['pool']}/{result['device']}" for result in claim.results}
    returned = {f"{d.pool_name}/{d.device_name}" for d in await driver.prepare(claim)}
    if not returned:
        raise Skip("it returns no device")
    if returned - allocated:
        raise Fail(f"{some(allocated)} was allocated, and it returned {some(returned)}")
    return f"it returned {some(returned)}"


@driver_check(
    "dra.other-drivers",
    "Other drivers' devices in a claim are ignored",
    severity="fail",
    expected="A claim that also has another driver's device and configuration is prepared.",
    why="A claim for a GPU and a network card goes to both drivers whole. If one trips over the "
    "other's part, the pod never starts.",
    fix="Use only the results and opaque configuration whose `driver` is yours.",
    needs=_PREPARES,
)
async def other_drivers(driver: CheckedDriver) -> str:
    other = "other.example.com"
    await driver.plant_slice(other, driver.context.kubelet.node_name)
    foreign = Request(other, name="other", config={"kind": "SomethingElse"})
    devices = await driver.prepare(await driver.claim(foreign, driver.request()))
    if any(device.device_name == "foreign" for device in devices):
        raise Fail("it prepared the other driver's device")
    return "it prepared only its own"


@driver_check(
    "dra.nothing-left",
    "Unprepare leaves nothing behind",
    severity="warn",
    expected="No CDI device, spec or state file is named after the claim any more.",
    why="Files pile up with every pod, and the runtime reads each spec again whenever one changes.",
    fix="Remove the claim's spec and records in unprepare.",
    needs=("dra.prepare", "dra.unprepare"),
)
async def nothing_left(driver: CheckedDriver) -> str:
    claim = await driver.claim()
    await driver.prepare(claim)
    if not driver.traces(claim):
        raise Skip("it names no file or CDI device after the claim")
    await driver.unprepare(claim)
    driver.require_no_trace(claim)
    return "no file or CDI name has the claim's UID"
