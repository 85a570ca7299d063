"""The metrics of single devices."""

import pytest

from nodeplug.plugin.observe.gauges import MAX_DEVICES
from tests.agent.holders.support import paths, sticks


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
async def test_health_and_holding_follow_the_device(rig, api):
    async def until(name, values):
        async def reached():
            return sorted((await rig.metric(name)).values()) == values

        await rig.until(reached, f"{name}: {values}")

    await rig.start(resource := sticks(api=api))
    await until("nodeplug_device_held", [0, 0])
    pod = await rig.hold(resource)
    await until("nodeplug_device_held", [0, 1])
    await until("nodeplug_held_devices", [1])
    rig.tree.become("unplugged")
    await until("nodeplug_device_healthy", [0, 1])
    assert (await rig.metric("nodeplug_device_healthy"))["1-1", "devic.es/serial"] == 0
    await rig.release(pod)
    await until("nodeplug_held_devices", [0])
    rig.configure(paths("x", "/dev/a", api=api))
    await until("nodeplug_device_healthy", [1])


async def test_many_copies_crowd_out_neither_a_held_device_nor_another_resource(rig):
    await rig.start(many := paths("many", "/dev/a", count=2000), sticks())
    await rig.hold(many)
    await rig.metric_is("nodeplug_held_devices", {("devic.es/many",): 1, ("devic.es/serial",): 0})
    assert 1 in (held := await rig.metric("nodeplug_device_held")).values()
    shown = await rig.metric("nodeplug_device_healthy")
    assert len(shown) == len(held) == MAX_DEVICES
    assert sum("devic.es/serial" in labels for labels in shown) == 2
