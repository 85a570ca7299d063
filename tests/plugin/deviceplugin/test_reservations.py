"""No device goes to two pods, though the kubelet loses track of it (kubernetes#137534).

tests/e2e/test_reservations.py shows the same on a real kubelet.
"""

import pytest

from nodeplug import DeviceNode, Timeouts
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.methods import LIST_POD_RESOURCES
from nodeplug.kubelet import Container, PodError
from tests.plugin.rig import NAME, Listed, devices

ONE = {NAME: 1}


class Preparing(Listed):
    timeouts = Timeouts(allocate=60)

    def __init__(self):
        super().__init__(*devices("a", "b", nodes=[DeviceNode("/dev/null")]))
        self.prepared, self.gate = [], None

    def prepare(self, allocation):
        self.prepared += [device.id for device in allocation.devices]
        if gate := self.gate:
            self.gate = None
            gate.block()


@pytest.fixture
async def driver(rig):
    await rig.serve(driver := Preparing())
    return driver


def socket_of(rig):
    return rig.root / "pod-resources" / "kubelet.sock"


async def begin_allocate_and_end_a_pod(rig, driver):
    """Returns the pod whose Allocate of b is under way, and the gate that lets it end."""
    leaver = await rig.run_pod(ONE)
    gate = driver.gate = rig.gate()
    holder = await rig.create_pod(ONE)
    await gate.reached.wait()
    await rig.delete_pod(leaver)
    return holder, gate


async def run_a_pod_whose_device_is_forgotten(rig, driver):
    holder, gate = await begin_allocate_and_end_a_pod(rig, driver)
    async with RpcClient(socket_of(rig)) as monitoring_agent:
        await monitoring_agent.call(LIST_POD_RESOURCES, timeout=30)
    gate.open()
    await rig.wait_for_pod(holder)
    assert holder.devices == {NAME: ["b"]}
    return holder


async def assert_refused(rig, driver, holder, why=""):
    """It asks for both and skips the scheduler, so that the kubelet picks the held one."""
    with pytest.raises(PodError, match=why or f"'b' belongs to pod {holder.uid}"):
        await rig.run_pod({NAME: 2}, schedule=False)
    assert driver.prepared == ["a", "b"]


async def test_a_held_device_is_refused_and_a_freed_one_is_not(rig, driver):
    holder = await run_a_pod_whose_device_is_forgotten(rig, driver)
    await assert_refused(rig, driver, holder)
    await rig.delete_pod(holder)
    assert (await rig.run_pod({NAME: 2})).devices == {NAME: ["a", "b"]}


async def test_a_held_device_is_refused_after_a_restart(rig, driver):
    holder = await run_a_pod_whose_device_is_forgotten(rig, driver)
    await rig.plugins[0].restart()
    await assert_refused(rig, driver, holder)


async def test_a_held_device_is_refused_though_the_checkpoint_is_damaged(rig, driver):
    holder = await run_a_pod_whose_device_is_forgotten(rig, driver)
    checkpoint = rig.plugin_directory / "kubelet_internal_checkpoint"

    def damage(_):  # anew after each list, at which the kubelet writes it
        checkpoint.write_text("{")

    rig.subscribe(damage)
    await assert_refused(rig, driver, holder, why="'b' belongs to|is damaged|no longer on offer")


async def test_handing_on_a_device_lists_no_pods_during_its_allocate(rig, driver):
    """That would make the kubelet lose track of it, if another pod had just ended."""
    holder = await rig.run_pod(ONE)
    await rig.plugins[0].restart()
    await rig.delete_pod(holder)
    mark = rig.mark()
    await rig.run_pod(ONE)
    call = await rig.wait_for_event("call", call="Allocate", after=mark)
    reply = await rig.wait_for_event("reply", call="Allocate", after=mark)
    between = [event.kind for event in rig.events if call.number < event.number < reply.number]
    assert "pod-resources" not in between
    assert driver.prepared == ["a", "a"]


async def test_no_plugin_makes_the_kubelet_lose_a_device(rig, driver):
    """Not even another one, which wants to know who holds its own devices."""
    await rig.serve(other := Listed(*devices("c", resource="bar", nodes=[DeviceNode("/dev/zero")])))
    await rig.run_pod({"example.ai/bar": 1})
    holder, gate = await begin_allocate_and_end_a_pod(rig, driver)
    mark = rig.mark()
    other.plugin.allocations()
    for _ in range(30):
        await rig.advance(1)
    assert [e for e in rig.events if e.number > mark and e.kind == "pod-resources"] == []
    gate.open()
    await rig.wait_for_pod(holder)
    with pytest.raises(PodError, match="Requested: 2, Available: 1"):
        await rig.run_pod({NAME: 2}, schedule=False)


async def test_without_pod_resources_pods_still_start(rig, driver):
    await rig.delete_pod(await rig.run_pod(ONE))
    socket_of(rig).unlink()
    await rig.run_pod(ONE)
    assert len(driver.prepared) == 2


@pytest.mark.parametrize("has_pod_resources", [True, False])
async def test_a_pod_gets_its_init_containers_device_again(rig, driver, has_pod_resources):
    if not has_pod_resources:
        socket_of(rig).unlink()
    containers = [Container("first", resources=ONE, init=True), Container("main", resources=ONE)]
    await rig.run_pod(containers=containers)
    assert driver.prepared == ["a", "a"]
