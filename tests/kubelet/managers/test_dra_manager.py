"""What no packaged kubelet can confirm, or would take minutes to."""

import asyncio
import json
import zlib

import pytest

from nodeplug import ConfigError
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.messages import dra_pb2 as dra
from nodeplug._lib.wire.messages import health_pb2 as health
from nodeplug._lib.wire.methods import LIST_POD_RESOURCES
from nodeplug.kubelet import PodError
from tests.fidelity.scripted import END, hang, prepared, unprepared


def report(name, status, **fields):
    device = health.DeviceIdentifier(pool_name="pool", device_name=name)
    return health.NodeWatchResourcesResponse(
        devices=[health.DeviceHealth(device=device, health=status, **fields)]
    )


async def pod_with_claim(node, **options):
    return await node.kubelet.run_pod(
        claims=[await node.kubelet.create_claim(node.driver, **options)]
    )


@pytest.mark.parametrize(
    ("node", "slow_one"), [("1.34", "Unknown"), ("1.35", "Unhealthy")], indirect=["node"]
)
async def test_health_expires_and_goes_with_its_stream(node, slow_one):
    kubelet, driver = node.kubelet, await node.serving_driver()
    await node.until(lambda: driver.streams)
    driver.send(report("a", health.HEALTHY))
    driver.send(report("b", health.UNHEALTHY, health_check_timeout_seconds=600))
    await kubelet.wait_until(lambda: len(kubelet.health(node.driver)) == 2)
    assert list(kubelet.health(node.driver).values()) == ["Healthy", "Unhealthy"]
    await kubelet.advance(31)
    assert kubelet.health(node.driver) == {("pool", "a"): "Unknown", ("pool", "b"): slow_one}
    driver.send(END)
    await kubelet.wait_until(lambda: not kubelet.health(node.driver))


@pytest.mark.parametrize("node", ["1.37"], indirect=True)
async def test_the_newest_kubelet_watches_only_advertised_health(node):
    quiet, loud = await node.serving_driver("a"), node.dra_driver("b")
    loud.info.supported_versions.append("v1.DRAResourceHealth")
    await node.register(loud)
    await node.until(lambda: loud.streams)
    assert not quiet.calls


async def test_prepare_has_a_deadline_blocks_no_other_pod_and_is_retried_a_minute_later(node):
    kubelet, driver = node.kubelet, await node.serving_driver(prepare=hang)
    pod = await kubelet.create_pod(claims=[await kubelet.create_claim(node.driver)])
    await node.until(lambda: driver.claims_in("prepare"))
    await kubelet.run_pod()
    await kubelet.advance(45)
    with pytest.raises(PodError, match="DeadlineExceeded desc = context deadline exceeded"):
        await kubelet.wait_for_pod(pod)
    driver.prepare = prepared
    await kubelet.advance(30)
    assert pod.reason
    await kubelet.advance(30)
    await kubelet.wait_for_pod(pod)


async def test_a_call_in_flight_outlives_a_driver_that_is_draining(node):
    may_answer = asyncio.Event()

    async def slow(request):
        await may_answer.wait()
        return prepared(request)

    driver = await node.serving_driver(prepare=slow)
    running = asyncio.create_task(pod_with_claim(node))
    await node.until(lambda: driver.claims_in("prepare"))
    mark = node.kubelet.mark()
    draining = asyncio.create_task(driver.die(grace=60))
    await node.kubelet.wait_for_event("disconnected", after=mark)
    may_answer.set()
    assert (await running).phase == "Running"
    driver.send(END)
    await draining


async def test_a_dropped_connection_is_reopened_and_costs_no_slice(node):
    kubelet = node.kubelet
    await node.serving_driver()
    await node.noticing(kubelet.drop_connections(), "wipe-cancelled")
    await kubelet.advance(60)
    assert (await pod_with_claim(node)).phase == "Running"


async def test_further_events_do_not_put_off_a_queued_wipe(node):
    driver = await node.serving_driver()
    await node.noticing(driver.die(), "wipe-queued")
    await node.kubelet.advance(15)
    await node.noticing(driver.exit(), "deregistered")
    await node.kubelet.advance(15)
    await node.kubelet.wait_for_slices(lambda slices: not slices, timeout=5)


async def test_a_wipe_spares_other_drivers_and_nodes_whatever_the_driver_is_called(node):
    kubelet = node.kubelet
    await node.publish()
    elsewhere = node.slice_body("node-2") | {"metadata": {"name": "elsewhere"}}
    await kubelet.api.create("ResourceSlice", elsewhere)
    sly = node.dra_driver()
    sly.info.name = f"{node.driver},spec.driver={node.driver}"
    await node.noticing(sly.announce(), "wipe-queued")
    await node.noticing(kubelet.advance(30), "wiped")
    assert len(await kubelet.api.list("ResourceSlice")) == 2
    await kubelet.restart()
    assert [s["metadata"]["name"] for s in await kubelet.api.list("ResourceSlice")] == ["elsewhere"]


async def test_the_wipe_at_start_waits_for_the_api_server(node):
    kubelet = node.kubelet
    await node.publish()
    await kubelet.api.stop()
    await kubelet.restart()
    await kubelet.api.start()
    await kubelet.advance(1)
    await kubelet.wait_for_slices(lambda slices: not slices)


async def test_a_pod_that_was_force_deleted_meanwhile_is_unprepared_within_a_minute(node):
    kubelet, driver = node.kubelet, await node.serving_driver()
    pod = await pod_with_claim(node, name="held")
    await kubelet.stop()
    await kubelet.delete_pod(pod, force=True)
    await node.noticing(kubelet.start(), "connected")
    assert not driver.claims_in("unprepare")
    await kubelet.advance(60)
    await node.until(lambda: driver.claims_in("unprepare") == [["held"]])


async def test_a_new_claim_under_the_name_of_one_still_held(node):
    kubelet = node.kubelet
    await node.serving_driver(unprepare=lambda request: unprepared(request, "stuck"))
    pod = await pod_with_claim(node, name="same")
    with pytest.raises(PodError, match="NodeUnprepareResources failed for ResourceClaim same: stu"):
        await kubelet.delete_pod(pod)
    await kubelet.delete_claim(pod.claims[0])
    with pytest.raises(PodError, match="old ResourceClaim with same name same and different UID"):
        await pod_with_claim(node, name="same")


async def test_a_reboot_prepares_again_and_a_lost_spec_is_the_runtimes_error(node):
    (name,) = node.write_cdi(x={"env": ["A=1"]})
    device = dra.Device(pool_name="pool", device_name="dev-0", cdi_device_ids=[name])
    kubelet = node.kubelet
    driver = await node.serving_driver(prepare=lambda request: prepared(request, device))
    pod = await pod_with_claim(node)
    assert (pod.env, pod.devices) == ({"A": "1"}, {node.driver: ["dev-0"]})
    async with RpcClient(node.root / "pod-resources/kubelet.sock") as client:
        (listed,) = (await client.call(LIST_POD_RESOURCES)).pod_resources
    assert listed.containers[0].dynamic_resources[0].claim_resources[0].cdi_devices[0].name == name
    await node.noticing(kubelet.reboot(), "connected")
    await kubelet.advance(1)
    with pytest.raises(PodError, match=f"unresolvable CDI devices {name}"):
        await kubelet.retry_pod(pod)  # on a slow machine the first attempt precedes the driver
    assert len(driver.claims_in("prepare")) == 2


async def test_the_checkpoint_has_the_real_shape_and_a_damaged_one_stops_the_start(node):
    kubelet = node.kubelet
    await node.serving_driver()
    pod = await pod_with_claim(node, name="held")
    path = kubelet.root / "dra_manager_state"
    file = json.loads(path.read_text())
    assert file["Checksum"] == zlib.crc32(file["Data"].encode())
    (record,) = json.loads(file["Data"])["ClaimInfoStateList"]
    assert (record["ClaimName"], record["PodUIDs"]) == ("held", {pod.uid: {}})
    await kubelet.stop()
    path.write_text(path.read_text().replace("held", "lost"))
    with pytest.raises(ConfigError, match="checkpoint is corrupted"):
        await kubelet.start()
    assert not kubelet.running


async def test_the_clock_can_move_right_after_a_kill_and_a_healthy_start_queues_no_wipe(node):
    driver = await node.serving_driver()
    assert not [event for event in node.kubelet.events if event.kind.startswith("wipe-")]
    await driver.die()
    await node.kubelet.advance(30)
    await node.kubelet.wait_for_slices(lambda slices: not slices, timeout=5)
