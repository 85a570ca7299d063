"""Slow and stuck hooks under both APIs, over the wire."""

import asyncio
import json
from pathlib import Path

import pytest

import nodeplug
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.client import RpcClient
from nodeplug._names import digest
from tests.plugin.dra.support import NAME, device
from tests.plugin.hooks.lab import THING, Slow, both_apis
from tools.waiting import eventually


@both_apis
async def test_a_slow_hook_in_the_last_slot_withholds_the_offer_and_no_more(lab, api):
    driver = await lab.with_driver(Slow(held=["reset a"]), api)
    holder, hung, waiting = [await lab.admit(d) for d in "bac"]
    assert await lab.start_tenant(holder) == ""
    call = lab.start_tenant(hung)
    await driver.reaches("reset a")
    await lab.skip(lab.allowance)
    await call
    held = "ab" if api == "dra" else ""  # these calls are made by hand, and no checkpoint has them
    await lab.on_offer(held)
    assert "no device is offered: the reset hook has run for" in lab.served.status.reason
    assert lab.metric(f'nodeplug_withheld_devices{{resource="{THING}"}}') == 4 - len(held)
    assert lab.metric(f'nodeplug_unhealthy_devices{{resource="{THING}"}}') == 0
    if api == "dra":
        async with RpcClient(lab.sockets()[-1]) as client:
            stream = client.stream(next(iter(methods.WATCH_HEALTH.values())))
            reports = (await anext(stream)).devices
            assert {d.device.device_name: d.health for d in reports} == dict.fromkeys(held, 1)
            await stream.aclose()
    else:
        assert lab.resources[THING].devices == {}, "none is called unhealthy"
    call = lab.start_tenant(waiting)
    await lab.queued(1)
    driver.finish()
    assert await call == ""
    await lab.on_offer("abcd")
    assert lab.served.status.ready


@both_apis
async def test_with_slots_to_spare_a_slow_hook_withholds_only_its_hardware(lab, api):
    found = [device("a", part_of="card"), device("b", part_of="card"), device("c")]
    driver = await lab.with_driver(Slow(found, ["reset a"], 2), api)
    call = lab.start_tenant(await lab.admit("a"))
    await driver.reaches("reset a")
    await lab.skip(lab.allowance)
    await call
    await lab.on_offer("ac" if api == "dra" else "c")
    assert await lab.start_tenant(await lab.admit("c")) == ""
    assert lab.served.status.ready


@both_apis
async def test_a_restart_does_not_walk_into_a_device_that_hung(lab, api):
    driver = await lab.with_driver(Slow(held=["reset a"]), api)
    tenant = await lab.admit("a")
    call = lab.start_tenant(tenant)
    await driver.reaches("reset a")
    await lab.skip(120)
    await call
    with pytest.raises(nodeplug.ServeError, match=r"the reset hook has hung for 12\S* s on a"):
        await lab.wait_until(lambda: False)
    driver.finish()  # as the end of its process would

    driver = await lab.with_driver(Slow(), api)
    await lab.on_offer("abcd" if api == "dra" else "bcd")
    assert "because the reset hook hung on it" in await lab.start_tenant(tenant)
    assert await lab.start_tenant(await lab.admit("b")) == ""
    if api == "dra":
        assert (await lab.unprepare(tenant)).error == "", "it was never prepared"
    await lab.on_offer("bcd")
    assert not [call for call in driver.began if call.endswith(" a")]
    await lab.skip(600)
    await lab.on_offer("abcd")
    assert await lab.start_tenant(await lab.admit("a")) == ""
    assert list(lab.root.rglob("stuck/*")) == []


class Waits(Slow):
    """Its `reset` of device a awaits a reply that never comes."""

    stubborn = False

    async def reset(self, device):
        self.began.append(f"reset {device.id}")
        while device.id == "a":
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                self.ended.append("cancelled")
                if not self.stubborn or len(self.ended) > 1:
                    return


@both_apis
async def test_a_stuck_async_hook_is_cancelled_with_a_growing_back_off(lab, api):
    driver = await lab.with_driver(Waits(), api)
    tenant = await lab.admit("a")
    for tries, seconds in enumerate((600, 1200), 1):
        call = lab.start_tenant(tenant)
        await eventually(lambda tries=tries: driver.began.count("reset a") == tries)
        await lab.skip(120)
        assert await call
        await eventually(lambda tries=tries: driver.ended.count("cancelled") == tries)
        await eventually(lambda: lab.served.status.ready)
        assert "is withheld for another" in await lab.start_tenant(tenant), "half a wipe is none"
        if api == "dra":
            assert (await lab.unprepare(tenant)).error == ""
        await lab.on_offer("bcd")
        (mark,) = lab.root.rglob("stuck/*")
        assert json.loads(mark.read_text())["seconds"] == seconds
        await lab.skip(seconds)
        await lab.on_offer("abcd")
    assert await lab.start_tenant(await lab.admit("b")) == ""


async def test_an_async_hook_that_ignores_cancellation_ends_serving(lab):
    driver = await lab.with_driver(Waits(), "dra")
    driver.stubborn = True
    call = lab.start_tenant(await lab.admit("a"))
    await driver.reaches("reset a")
    await lab.skip(120)
    await eventually(lambda: driver.ended)
    await lab.skip(5)
    with pytest.raises(nodeplug.ServeError, match="the reset hook has hung"):
        await lab.wait_until(lambda: False)
    await call


@both_apis
@pytest.mark.parametrize("cure", ["delete", "reboot", "damage"])
async def test_the_stored_mark_of_a_stuck_device_is_honoured(lab, api, cure):
    stored = json.loads((Path(__file__).with_name("stored") / "stuck-v1.json").read_text())
    home = {"dra": lab.records.parent, "device-plugin": lab.plugin_directory / "nodeplug"}[api]
    home = home if api == "dra" else home / digest(NAME)
    mark = home / "stuck" / f"{digest(f'{THING}/a')}.json"
    mark.parent.mkdir(parents=True)
    mark.write_text(json.dumps(stored | {"since": lab.clock.now(), "bootId": lab.boot_id}))
    await lab.with_driver(Slow(), api)
    await lab.on_offer("bcd")
    if cure == "reboot":
        await lab.reboot()
    else:
        mark.unlink() if cure == "delete" else mark.write_text("{")
        await lab.skip(10)
    await lab.on_offer("abcd")


async def test_a_restarted_kubelet_admits_the_holder_of_a_withheld_device_again(lab):
    driver = await lab.with_driver(Slow("ab", held=["reset a"]), "device-plugin")
    pod = await lab.create_pod({THING: 1})
    await driver.reaches("reset a")
    await lab.skip(lab.allowance)
    await lab.on_offer("a")
    await lab.restart()
    before = len(lab.events)

    def starts_again():
        return any("PreStartContainer" in str(event) for event in lab.events[before:])

    await lab.wait_until(lambda: starts_again() or pod.phase == "Failed")
    assert (pod.phase, lab.resources[THING].healthy) == ("Pending", ["a"])
    driver.finish()
    await lab.on_offer("ab")
    await lab.skip(10)
    await lab.wait_until(lambda: pod.phase != "Pending")
    assert pod.phase == "Running"
