"""How pods end, as the device manager, the DRA manager and CRI show it."""

import asyncio
import time

import pytest

from nodeplug import ConfigError
from nodeplug._lib.wire.cri import RuntimeClient
from nodeplug._lib.wire.messages import cri_pb2
from nodeplug._lib.wire.messages.deviceplugin_pb2 import AllocateResponse
from nodeplug._lib.wire.methods import LIST_POD_RESOURCES
from nodeplug.kubelet import PodError
from tests.fidelity.scripted import allocated
from tests.kubelet.managers.test_dra_manager import pod_with_claim
from tests.kubelet.managers.test_pod_resources import call


@pytest.fixture
async def cri(node):
    async with RuntimeClient(node.kubelet.runtime.socket, 30) as client:
        yield client


async def running(cri):
    return {container.pod_uid for container in await cri.containers(running=True)}


@pytest.mark.parametrize(
    ("node", "ends", "lists", "lost"),
    [
        ("1.34", True, True, True),
        ("1.34", True, False, False),
        ("1.34", False, True, False),
        ("1.38", True, True, False),
    ],
    indirect=["node"],
)
async def test_a_list_after_a_pods_end_loses_the_device_being_allocated(node, ends, lists, lost):
    kubelet, plugin, one = node.kubelet, await node.serving_plugin(), {node.resource: 1}
    leaver = await kubelet.run_pod(one)
    plugin.allocate = answer = asyncio.get_running_loop().create_future()
    mark = kubelet.mark()
    holder = await kubelet.create_pod(one)
    await kubelet.wait_for_event("call", call="Allocate", after=mark)
    if ends:
        await kubelet.delete_pod(leaver)
    if lists:
        await call(node, LIST_POD_RESOURCES)
    answer.set_result(allocated())
    await kubelet.wait_for_pod(holder)
    late = await kubelet.run_pod({node.resource: 1 + ends}, schedule=False)
    assert holder.devices[node.resource] == ["b"]
    assert ("b" in late.devices[node.resource]) is lost
    assert sum(event.kind == "pod-resources" for event in kubelet.events) == lists


async def test_a_failed_allocate_gives_its_devices_back(node):
    plugin = await node.serving_plugin()
    working, plugin.allocate = plugin.allocate, AllocateResponse()
    with pytest.raises(PodError, match="no containers"):
        await node.kubelet.run_pod({node.resource: 3})
    plugin.allocate = working
    await node.kubelet.run_pod({node.resource: 3})


async def test_a_force_deleted_pod_runs_on_while_its_devices_go_to_the_next(node, cri):
    kubelet = node.kubelet
    await node.serving_plugin()
    old = await kubelet.run_pod({node.resource: 3})
    await kubelet.delete_pod(old, force=True, grace=30)
    assert (kubelet.pods, list(await call(node, LIST_POD_RESOURCES))) == ([], [])
    new = await kubelet.run_pod({node.resource: 3})
    await kubelet.advance(15)
    assert await running(cri) == {old.uid, new.uid}
    assert [sandbox.ready for sandbox in await cri.sandboxes()] == [True, True]
    await kubelet.advance(15)
    assert await running(cri) == {new.uid}


async def test_a_force_deleted_pods_claim_is_unprepared_while_it_runs_on(node, cri):
    driver = await node.serving_driver()
    pod = await pod_with_claim(node, name="held")
    await node.kubelet.delete_pod(pod, force=True, grace=300)
    assert await running(cri) == {pod.uid}
    assert not driver.claims_in("unprepare")
    await node.kubelet.advance(60)
    await node.until(lambda: driver.claims_in("unprepare") == [["held"]])
    assert await running(cri) == {pod.uid}
    await node.kubelet.reboot()
    assert await running(cri) == set()


async def test_a_grace_period_needs_force(node):
    with pytest.raises(ConfigError, match="force=True"):
        await node.kubelet.delete_pod(await node.kubelet.run_pod(), grace=5)


async def test_a_finished_pod_stays_and_holds_nothing(node, cri):
    kubelet, driver = node.kubelet, await node.serving_driver()
    await node.serving_plugin()
    claimant = await pod_with_claim(node, name="held")
    job = await kubelet.run_pod({node.resource: 3})
    for pod in (claimant, job):
        await kubelet.finish_pod(pod)
    assert driver.claims_in("unprepare") == [["held"]]
    assert [c.state for c in await cri.containers()] == [cri_pb2.CONTAINER_EXITED] * 2
    assert [sandbox.ready for sandbox in await cri.sandboxes()] == [False, False]
    await kubelet.delete_pod(await kubelet.run_pod({node.resource: 3}))
    await kubelet.reboot()
    await kubelet.delete_pod(await kubelet.run_pod())
    assert ([pod.phase for pod in kubelet.pods], await running(cri)) == (["Succeeded"] * 2, set())
    await kubelet.delete_pod(job)
    assert kubelet.pods == [claimant]


async def test_a_restarted_container_is_a_new_one(node, cri):
    before = time.time()
    pod = await node.kubelet.run_pod()
    [first] = await cri.containers()
    await node.kubelet.restart_container(pod)
    [second] = await cri.containers()
    assert before <= first.created < second.created <= time.time()
    assert first.id != second.id
