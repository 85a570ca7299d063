"""DRA: preparing and unpreparing claims."""

import asyncio

from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import dra_pb2 as dra
from tests.fidelity.scenario import RUNNING, Box, scenario
from tests.fidelity.scripted import prepared, unprepared


def failure(node, text):
    wrapper = "prepare dynamic resources: " if node.minor >= 34 else ""
    return "FailedPrepareDynamicResources", f"Failed to prepare dynamic resources: {wrapper}{text}"


def device(cdi_name, *requests):
    return dra.Device(
        pool_name="pool", device_name="dev-0", cdi_device_ids=[cdi_name], request_names=requests
    )


@scenario("1.32", "1.34")
async def a_claim_is_prepared_for_its_first_pod_and_unprepared_after_its_last(node):
    driver = await node.serving_driver()
    claim = await node.claim()
    first, _ = await node.run(claims=[claim])
    second, outcome = await node.run(claims=[claim])
    assert outcome == RUNNING
    await node.delete(first)
    assert (driver.claims_in("prepare"), driver.claims_in("unprepare")) == ([[claim]], [])
    await node.delete(second)
    assert driver.claims_in("unprepare") == [[claim]]
    version = "v1" if node.minor >= 34 else "v1beta1"
    ((asked,),) = [request.claims for request in driver.called(f"prepare {version}")]
    assert (asked.namespace, asked.name, len(asked.uid)) == ("default", claim, 36)
    assert driver.called(f"unprepare {version}")[0].claims[0] == asked


@scenario("1.34")
async def one_call_carries_all_claims_in_the_first_version_that_the_driver_lists(node):
    driver = node.dra_driver()
    driver.info.supported_versions.reverse()
    await node.register(driver)
    await node.publish()
    claims = [await node.claim(), await node.claim()]
    await node.run(claims=claims)
    assert driver.claims_in("prepare") == [sorted(claims)]
    assert driver.called("prepare v1beta1")


@scenario("1.32", "1.34")
async def one_socket_serves_both_services(node):
    driver = node.dra_driver()
    driver.info.endpoint = ""
    await driver.announce_at(driver.registration_socket, driver.routes())
    await node.until(lambda: driver.statuses)
    await node.publish()
    claim = await node.claim()
    _, outcome = await node.run(claims=[claim])
    assert (outcome, driver.claims_in("prepare")) == (RUNNING, [[claim]])


@scenario("1.32", "1.34")
async def a_container_gets_only_the_devices_of_its_request(node):
    left, right, common = node.write_cdi(
        left={"env": ["NP_LEFT=1"]},
        right={"env": ["NP_RIGHT=1"]},
        common={"mounts": [{"hostPath": "/etc", "containerPath": "/np-etc", "options": ["bind"]}]},
    )
    devices = device(left, "left"), device(right, "right"), device(common)
    await node.serving_driver(prepare=lambda request: prepared(request, *devices))
    claim = await node.claim("left", "right")
    pod, _ = await node.run(Box("one", claims=((claim, "left"),)), Box("both", claims=(claim,)))
    assert await node.inspect(pod, "one") == {"env": {"NP_LEFT": "1"}, "paths": ["/np-etc"]}
    assert (await node.inspect(pod, "both"))["env"] == {"NP_LEFT": "1", "NP_RIGHT": "1"}


@scenario("1.34")
async def a_cdi_name_that_does_not_resolve(node):
    name = f"{node.driver}/test=missing"
    await node.serving_driver(prepare=lambda request: prepared(request, device(name)))
    _, outcome = await node.run(claims=[await node.claim()])
    assert outcome == (
        "CreateContainerError",
        "failed to create containerd container: "
        f"CDI device injection failed: unresolvable CDI devices {name}",
    )


@scenario("1.32", "1.33", "1.34")
async def the_answer_to_prepare_is_checked(node):
    def refuse(request):
        results = {request.claims[0].uid: dra.NodePrepareResourceResponse(error="busy")}
        return dra.NodePrepareResourcesResponse(claims=results)

    driver = await node.serving_driver()
    claims = [await node.claim() for _ in range(4)]
    answers = [
        lambda request: RpcError(Code.INTERNAL, "broken"),
        refuse,
        lambda request: dra.NodePrepareResourcesResponse(claims={"other": {}}),
        lambda request: dra.NodePrepareResourcesResponse(),
    ]
    driver.prepare = lambda request: answers[claims.index(request.claims[0].name)](request)
    runs = await asyncio.gather(*(node.run(claims=[claim]) for claim in claims))
    new = node.minor >= 34
    assert [outcome for _, outcome in runs] == [
        failure(node, f"NodePrepareResources{text}")
        for text in (
            f"{'' if new else ' failed'}: rpc error: code = Internal desc = broken",
            f" failed for {'ResourceClaim ' if new else 'claim default/'}{claims[1]}: busy",
            " returned result for unknown claim UID other",
            " skipped 1 ResourceClaims" if new else " left out 1 claims",
        )
    ]
    await node.delete(runs[0][0])
    assert driver.claims_in("unprepare") == [[claims[0]]]  # though it was never prepared


@scenario("1.32", "1.34")
async def a_driver_that_comes_late_does_not_hasten_the_retry(node):
    await node.publish()
    pod, outcome = await node.run(claims=[await node.claim()])
    name = node.driver
    assert outcome == failure(
        node,
        f"DRA driver {name} is not registered"
        if node.minor >= 34
        else f"failed to get gRPC client for driver {name}: "
        f"plugin name {name} not found in the list of registered DRA plugins",
    )
    await node.pass_time(3)
    driver = node.dra_driver()
    await node.register(driver)
    await node.pass_time(3)
    assert not driver.claims_in("prepare")
    await node.retry(pod)
    await node.until_equal(lambda: node.outcome(pod), RUNNING)


@scenario("1.34")
async def a_pod_stays_until_its_claim_is_unprepared(node):
    driver = await node.serving_driver(unprepare=lambda request: unprepared(request, "stuck"))
    pod, _ = await node.run(claims=[await node.claim()])
    await node.noticing(node.delete(pod, wait=False), "pod")
    await node.until(lambda: driver.claims_in("unprepare"))
    await node.pass_time(1)
    assert await node.exists(pod)
    driver.unprepare = unprepared
    await node.pass_time(10)
    await node.until_equal(lambda: node.exists(pod), False)


@scenario("1.32", "1.34", alone=True)
async def a_restart_wipes_slices_registers_again_and_forgets_what_is_prepared(node):
    driver = await node.serving_driver()
    claim = await node.claim()
    first, _ = await node.run(claims=[claim])
    await node.restart()
    await node.until(lambda: driver.statuses == [(True, "")] * 2)
    await node.until_equal(node.has_slices, False)
    assert len(driver.claims_in("prepare")) == 1
    await node.publish()
    _, outcome = await node.run(claims=[claim])
    assert outcome == RUNNING
    assert driver.claims_in("prepare") == [[claim], [claim]]
    assert await node.outcome(first) == RUNNING
