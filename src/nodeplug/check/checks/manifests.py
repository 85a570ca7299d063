"""The user's own manifests: the claims of `--claim`, and the probes and roles of `--manifest`."""

import asyncio
import time
from collections.abc import Iterator, Sequence

from nodeplug._lib.kube import releases
from nodeplug._lib.kube.conversion import GROUP
from nodeplug._text import count
from nodeplug.check.context import CheckContext
from nodeplug.check.definition import check, driver_check
from nodeplug.check.errors import Fail, Skip, Warn, some
from nodeplug.check.manifest.rbac import Access, Permissions
from nodeplug.check.plugins import CheckedDriver, cdi_names
from nodeplug.errors import ConfigError
from nodeplug.kubelet.scheduler.manifest import PodPlan
from nodeplug.kubelet.scheduler.requests import Unallocatable


@driver_check(
    "dra.manifest",
    "The claims of the given manifest are met and prepared",
    severity="fail",
    expected="Each claim in the file of `--claim` can be allocated from the driver's slices. It is "
    "prepared with CDI names that resolve, and unprepared.",
    why="This is what the driver's users will ask for.",
    fix="Publish the attributes and capacities that the claims select by, and accept their "
    "configuration; or correct the manifest.",
    needs=("dra.pools-complete",),
)
async def given_manifest(driver: CheckedDriver) -> str:
    context, node = driver.context, driver.context.kubelet
    if not context.options.manifest:
        raise Skip(context.options.no_manifest)
    manifest = driver.manifest
    node.scheduler.is_usable = lambda device: context.is_chosen(device.name)
    try:
        await node.controllers.create(manifest)
        prepared = [await _run_together(driver, plans) for plans in manifest.rounds()]
    except (Unallocatable, ConfigError) as error:
        # A file with one set of parameters may be meant only to carry them.
        raise (Fail if context.options.claim is None else Warn)(error.cause) from None
    if not any(prepared):
        raise Skip("no claim of the manifest got one of its devices")
    return f"it prepared {count(sum(prepared), 'claim')}"


async def _run_together(driver: CheckedDriver, plans: Sequence[PodPlan]) -> int:
    node, pods = driver.context.kubelet, []
    for plan in plans:
        pods.append(pod := await node.controllers.place(plan))
        driver.context.tidying.push_async_callback(node.remove_pod, pod)
    claims = {
        claim.uid: claim
        for pod in pods
        for claim in pod.claims
        if any(result["driver"] == driver.name for result in claim.results)
    }
    for claim in claims.values():
        driver.context.tidying.push_async_callback(driver.forget, claim)
        driver.resolve(cdi_names(await driver.prepare(claim, f"prepare of {claim.name}")))
    for claim in claims.values():
        await driver.unprepare(claim, f"unprepare of {claim.name}")
    for pod in pods:
        await node.remove_pod(pod)
    return len(claims)


@check(
    "manifest.probes",
    "The manifest's probes succeed",
    severity="fail",
    expected="With --manifest, each probe succeeds once the program offers its devices, within "
    "the timeout and the probe's initial delay.",
    why="A wrong liveness or startup probe restarts the plugin for ever, and a wrong readiness "
    "probe halts each update at the first node.",
    fix="Give the probe the port and the path that the program serves.",
    needs_manifest=True,
)
async def probes(context: CheckContext) -> str:
    assert context.options.workload
    if not (given := context.options.workload.probes):
        raise Skip("the container has no probe that can run here")
    await context.ready()
    for probe in given:
        delay = min(probe.spec.initial_delay_seconds - context.program.age, context.limits.slices)
        deadline = time.monotonic() + max(delay, 0) + context.limits.start
        while failure := await context.probe(probe):
            if time.monotonic() > deadline:
                raise Fail(f"the {probe.role} probe fails: {failure}")
            await asyncio.sleep(context.limits.idle)
    return f"it passes {some(probe.role for probe in given)}"


@check(
    "manifest.rbac",
    "The manifest's roles allow each request",
    severity="fail",
    expected="With --manifest, the pod's service account may make every request that the program "
    "made of the API server during the checks.",
    why="A real API server answers 403. A rare request, such as deleting a slice, fails only long "
    "after the installation.",
    fix="Add the verb and the resource to the role, and name the role's file with --manifest.",
    needs_manifest=True,
)
async def rbac(context: CheckContext) -> str:
    assert context.options.workload
    permissions = context.options.workload.permissions
    if not (made := context.accesses()):
        raise Skip("the program asked the API server for nothing")
    refused = {str(access) for access in made if not permissions.allows(access)}
    if context.kubelet.version.has(releases.AUTHORIZES_DEVICE_STATUS):
        refused |= set(_refused_device_status(permissions, made, context.drivers))
    seen = f"{permissions.account} may not {', '.join(sorted(refused))}"
    if refused and permissions.unknown_roles:
        unknown = some(permissions.unknown_roles)
        raise Fail(f"{seen}, unless by {unknown}, whose rules are not in the manifest")
    if refused:
        raise Fail(seen)
    return f"it may make each request ({count(len(set(map(str, made))), 'kind')})"


def _refused_device_status(
    permissions: Permissions, made: set[Access], drivers: list[str]
) -> Iterator[str]:
    """A write of a claim's `status.devices` also takes a verb that names the driver."""
    for access in made:
        if access.resource == "resourceclaims/status" and access.verb in ("update", "patch"):
            either = [
                Access(f"{node}:{access.verb}", GROUP, "resourceclaims/driver", access.namespace, d)
                for node in ("associated-node", "arbitrary-node")
                for d in drivers
            ]
            if either and not any(map(permissions.allows, either)):
                yield str(either[0])
