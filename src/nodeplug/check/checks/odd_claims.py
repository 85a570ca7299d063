"""Claims that are rare but legal, and claims that meet on one device."""

import asyncio
import copy
import uuid
from dataclasses import replace

from nodeplug.check.definition import driver_check
from nodeplug.check.errors import Fail, Skip, Warn, some
from nodeplug.check.plugins import REQUESTS, CheckedDriver, cdi_names
from nodeplug.kubelet import Claim

_NEEDS = ("dra.prepare", "dra.unprepare", "dra.cdi-names")
_LONGEST_NAME = ".".join(["n" * 63] * 4)[:253]
_LONGEST_LABEL = "r" * 63


async def _require_usable(driver: CheckedDriver, claim: Claim, what: str) -> None:
    names = cdi_names(await driver.prepare(claim, f"prepare of {what}"))
    try:
        driver.resolve(names)
    except Fail as problem:
        raise Fail(f"{what} has {problem}") from None
    await driver.release(claim, f"unprepare of {what}")


async def _renamed(driver: CheckedDriver, claim: Claim, name: str, namespace: str) -> Claim:
    names = {"name": name, "namespace": namespace}
    return await driver.rewritten(claim, {**claim.body, "metadata": names})


@driver_check(
    "dra.odd-names",
    "Any legal name and UID of a claim will do",
    severity="fail",
    expected="A claim is prepared if its name has 253 characters, its namespace and request 63, "
    "and its UID begins with a digit. So is one that has another's name in another namespace.",
    why="Users choose the names. A file name has at most 255 bytes, and a CDI device may begin "
    "with a digit only from cdiVersion 0.5.0.",
    fix="Name files, CDI devices and records after the claim's UID, and write cdiVersion 0.5.0 or "
    "newer.",
    needs=_NEEDS,
    sources=("kubernetes/kubernetes#138136",),
)
async def odd_names(driver: CheckedDriver) -> str:
    claim = await driver.claim(driver.request(_LONGEST_LABEL))
    while not (claim.name == _LONGEST_NAME and claim.uid[0].isdigit()):
        claim = await _renamed(driver, claim, _LONGEST_NAME, _LONGEST_LABEL)
    await _require_usable(driver, claim, "a claim with long names and a UID like 1234...")
    first = await driver.claim()
    try:
        second = await _renamed(driver, await driver.claim(), first.name, "another")
    except Skip:
        return "it took the longest names"
    before = driver.edits_of(first, devices := await driver.prepare(first))
    await _require_usable(driver, second, "a namesake in another namespace")
    driver.require_unchanged(first, devices, before, "a namesake in another namespace")
    return "it took the longest names, and a namesake"


@driver_check(
    "dra.shared-claim",
    "A claim that two pods share is prepared",
    severity="warn",
    expected="NodePrepareResources succeeds for a claim that is reserved for two pods.",
    why="Pods may name the same ResourceClaim. If they start together, neither gets the device.",
    fix="Prepare for the claim, not for a pod. A driver whose devices cannot be shared may refuse, "
    "and accept this warning.",
    needs=_NEEDS,
    sources=("kubernetes-sigs/dranet#214",),
)
async def shared_claim(driver: CheckedDriver) -> str:
    claim = await driver.claim()
    await driver.context.kubelet.reserve(claim, "second-pod", str(uuid.uuid4()))
    await _require_usable(driver, claim, "a claim of two pods")
    return "it was prepared"


@driver_check(
    "dra.subrequests",
    "A device from a prioritized list is prepared like any other",
    severity="fail",
    expected="With `firstAvailable`, the result's request is 'main/second'. A container that asks "
    "for 'main' gets the same as without it, with the configuration for 'main' applied.",
    why="The container otherwise starts without its device, or with the wrong settings.",
    fix="Match configuration against the part before the slash too, and return that part in "
    "request_names.",
    needs=(*_NEEDS, "dra.request-names"),
    sources=(
        "kubernetes-sigs/dra-driver-cpu#278",
        "kubernetes-sigs/dra-driver-nvidia-gpu#1356",
        "kubernetes-sigs/dra-example-driver#257",
    ),
)
async def subrequests(driver: CheckedDriver) -> str:
    driver.require_gate("DRAPrioritizedList")
    plain = await driver.claim()
    await driver.context.kubelet.delete_claim(plain)
    usual = await driver.usual(plain.devices[0])
    plain = await driver.claim(driver.request_for(plain.devices[:1], REQUESTS[0]))
    body = copy.deepcopy(plain.body)
    request = body["spec"]["devices"]["requests"][0]
    wanted = request.pop("exactly")
    request["firstAvailable"] = [{"name": name, **wanted} for name in ("first", "second")]
    for result in body["status"]["allocation"]["devices"]["results"]:
        result["request"] += "/second"
    claim = await driver.rewritten(plain, body)
    devices = await driver.prepare(claim, "prepare of a claim with subrequests")
    for device in devices:
        named = list(device.request_names)
        if device.cdi_device_ids and named and request["name"] not in named:
            raise Fail(f"a container asks for {request['name']!r}, and it returns {named}")
    given = driver.edits_of(claim, devices, request["name"])
    # A driver may well tell the container which subrequest it got.
    if lost := [fact for fact in usual - given if "REQUEST" not in str(fact)]:
        raise Fail(f"with subrequests, a container lacks {some(lost)}")
    return "it got the same" + ("" if driver.context.options.claim else ", without configuration")


@driver_check(
    "dra.admin-access",
    "Admin access does not disturb the device's pod",
    severity="fail",
    expected="A claim with adminAccess is prepared for a device in use, and unprepared. The pod's "
    "CDI names mean the same all along, and the admin claim does not keep the next pod out.",
    why="Monitoring pods come and go while workloads run on the same device.",
    fix="Leave results with adminAccess out when checking who has a device, and when resetting it.",
    needs=_NEEDS,
    sources=(
        "kubernetes-sigs/dra-driver-nvidia-gpu#1280",
        "kubernetes-sigs/dra-driver-nvidia-gpu#1335",
    ),
)
async def admin_access(driver: CheckedDriver) -> str:
    driver.require_gate("DRAAdminAccess")
    pod = await driver.claim()
    before = driver.edits_of(pod, devices := await driver.prepare(pod))
    watching = replace(driver.request_for(pod.devices), admin_access=True)
    admin = await driver.claim(watching)
    try:
        await driver.prepare(admin, "prepare with admin access")
    except Fail as problem:
        raise Warn(str(problem)) from None
    driver.require_unchanged(pod, devices, before, "an admin claim's prepare")
    await driver.release(admin)
    driver.require_unchanged(pod, devices, before, "an admin claim's unprepare")
    await driver.prepare(await driver.claim(watching), "prepare with admin access")
    await driver.release(pod)
    following = await driver.claim(driver.request_for(pod.devices))
    await driver.prepare(following, "prepare beside an admin claim")
    return "pods and admin claims left each other alone"


@driver_check(
    "dra.force-deleted",
    "A force-deleted pod's device is not handed out while it is still prepared",
    severity="fail",
    expected="Prepare for the device's next claim fails or waits until the first is unprepared. "
    "After that unprepare, the next claim is prepared, and its CDI names resolve.",
    why="A forced deletion frees the device in the API server while its container still runs. Only "
    "the driver can keep two pods apart then, and its late unprepare must not undo the new one's "
    "device.",
    fix="Record which claim holds each device, refuse others until it is unprepared, and undo only "
    "what that claim has set up.",
    needs=(*_NEEDS, "dra.unprepare-deleted"),
    sources=(
        "kubernetes-sigs/dra-example-driver#263",
        "kubernetes-sigs/dra-driver-nvidia-gpu#641",
        "kubernetes-sigs/dra-driver-nvidia-gpu#817",
    ),
)
async def force_deleted(driver: CheckedDriver) -> str:
    holder = await driver.claim()
    if any("shareID" in result for result in holder.results):
        raise Skip(f"{some(holder.devices)} may be allocated several times")
    await driver.prepare(holder)
    await driver.context.kubelet.delete_claim(holder)
    claim = await driver.claim(driver.request_for(holder.devices))
    early = asyncio.create_task(driver.try_prepare(claim))
    await asyncio.wait([early], timeout=driver.context.limits.call)
    answer = early.result().get(claim.uid) if early.done() and not early.exception() else None
    if answer is not None and not answer.error:
        before = driver.edits_of(claim, answer.devices)
        await driver.unprepare(holder)
        driver.require_unchanged(claim, answer.devices, before, "the first claim's late unprepare")
        raise Warn(f"it prepared {some(claim.devices)} for a second claim while the first had it")
    try:
        await driver.unprepare(holder)
    finally:
        await asyncio.gather(early, return_exceptions=True)
    await _require_usable(driver, claim, "the device's next claim")
    return "the next claim had to wait"
