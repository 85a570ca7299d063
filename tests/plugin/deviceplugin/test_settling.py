"""Kubelet 1.34 panics if an Allocate succeeds for a device that is not in the list that it has."""

import asyncio

import pytest

from nodeplug import Timeouts
from nodeplug.kubelet.errors import PodError
from nodeplug.plugin.deviceplugin import kubelet_bugs
from tests.plugin.rig import NAME, Listed, devices
from tools.waiting import eventually

LONG = 3600
WITHOUT_A = devices("other", healthy=False)
WITH_A = [*WITHOUT_A, *devices("a")]


class Gated(Listed):
    timeouts = Timeouts(allocate=LONG, pre_start=LONG, stuck=2 * LONG)

    def __init__(self, gate):
        super().__init__(*WITH_A)
        self.gate = gate

    def prepare(self, allocation):
        self.gate.block()


@pytest.fixture
async def driver(rig):
    await rig.serve(driver := Gated(rig.gate()))
    return driver


async def listed_are(rig, found):
    ids = {device.id for device in found}
    await rig.wait_until(lambda: set(rig.resources[NAME].devices) == ids, "the new list")


async def start_pod_and_change(rig, driver, *lists):
    pod = asyncio.create_task(rig.run_pod({NAME: 1}))
    await driver.gate.reached.wait()
    for found in lists:
        driver.change(found)
        await listed_are(rig, found)
    return pod


async def test_an_allocate_fails_if_its_device_goes_meanwhile(rig, driver):
    pod = await start_pod_and_change(rig, driver, WITHOUT_A)
    driver.gate.open()
    with pytest.raises(PodError, match="'a' is no longer on offer"):
        await pod


async def test_the_reply_does_not_overtake_the_list_that_brings_its_device_back(
    rig, driver, monkeypatch
):
    monkeypatch.setattr(kubelet_bugs, "_SETTLING_SECONDS", 20)
    pod = await start_pod_and_change(rig, driver, WITHOUT_A, WITH_A)
    began = rig.clock.now()
    driver.gate.open()

    async def has_ended():
        await rig.advance(1)
        return pod.done()

    await eventually(has_ended, pause=0.05)
    await pod
    assert rig.clock.now() - began >= 20


async def test_a_list_without_the_device_does_not_overtake_the_reply(rig, driver, monkeypatch):
    monkeypatch.setattr(kubelet_bugs, "_SETTLING_SECONDS", LONG)
    [served] = rig.plugins
    driver.gate.open()
    pod = await rig.run_pod({NAME: 1})
    driver.change(WITHOUT_A)
    await eventually(lambda: "a" not in next(iter(served.snapshot.offers("device-plugin"))).devices)
    await rig.delete_pod(pod)
    with pytest.raises(PodError, match="unknown device 'a'"):  # so the kubelet still has it
        await rig.run_pod({NAME: 1})
    await rig.advance(LONG)
    await listed_are(rig, WITHOUT_A)
