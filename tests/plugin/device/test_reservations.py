"""tests/e2e/test_reservations.py shows the kubelet's fault that these guard against."""

import asyncio

import pytest

from nodeplug import DeviceNode, NodeplugError
from nodeplug.host.locks import is_marked, marking
from nodeplug.kubelet import Container
from nodeplug.kubelet.device_manager import DeviceManager
from nodeplug.kubelet.errors import PodError
from nodeplug.plugin.device import reservations
from nodeplug.plugin.holders import releasing
from nodeplug.plugin.holders.ledger import Holdings, Ledger
from nodeplug.wire import pod_resources
from tests.plugin.rig import NAME, Listed, devices
from tools.waiting import eventually

ONE = {NAME: 1}


class Preparing(Listed):
    def __init__(self, directory):
        super().__init__(*devices("a", "b", nodes=[DeviceNode("/dev/null")]))
        self.directory, self.prepared, self.marked = directory, 0, []

    def prefer(self, available, required, count):
        self.marked.append(is_marked(self.directory))
        return available[:count]

    def prepare(self, allocation):
        self.prepared += 1
        self.marked.append(is_marked(self.directory))


@pytest.fixture
async def driver(rig):
    await rig.serve(driver := Preparing(rig.plugin_directory))
    return driver


def lose_track_of_a(monkeypatch):
    async def pick_as_if_free(*_):
        return ["a"]

    monkeypatch.setattr(DeviceManager, "_pick", pick_as_if_free)


async def assert_refused(rig, holder):
    with pytest.raises(PodError, match=f"'a' belongs to the pod default/{holder.name}"):
        await rig.run_pod(ONE)


async def test_a_held_device_is_refused_and_a_freed_one_is_not(rig, driver, monkeypatch):
    holder = await rig.run_pod(ONE)
    lose_track_of_a(monkeypatch)
    await assert_refused(rig, holder)
    assert driver.prepared == 1
    await rig.delete_pod(holder)
    await rig.run_pod(ONE)
    assert driver.prepared == 2


async def test_a_held_device_is_refused_after_a_restart(rig, driver, monkeypatch):
    holder = await rig.run_pod(ONE)
    await rig.plugins[0].restart()
    lose_track_of_a(monkeypatch)
    await assert_refused(rig, holder)


async def test_a_held_device_is_refused_though_the_checkpoint_is_damaged(rig, driver, monkeypatch):
    holder = await rig.run_pod(ONE)
    monkeypatch.setattr(Ledger, "read", lambda _: Holdings(unknown=[NodeplugError("damaged")]))
    lose_track_of_a(monkeypatch)
    await assert_refused(rig, holder)


async def test_handing_on_a_device_lists_no_pods(rig, driver, monkeypatch):
    """That would make the kubelet lose track of it, if another pod had just ended."""
    during_allocate, list_pods = [], pod_resources.list_pods

    async def watched(*arguments):
        during_allocate.append(is_marked(rig.plugin_directory))
        return await list_pods(*arguments)

    monkeypatch.setattr(pod_resources, "list_pods", watched)
    monkeypatch.setattr(reservations, "_CALL_SECONDS", 30)
    holder = await rig.run_pod(ONE)
    await rig.plugins[0].restart()
    await rig.delete_pod(holder)
    await rig.run_pod(ONE)
    assert (driver.prepared, any(during_allocate)) == (2, False)


async def test_without_pod_resources_pods_still_start(rig, driver):
    await rig.delete_pod(await rig.run_pod(ONE))
    (rig.root / "pod-resources" / "kubelet.sock").unlink()
    await rig.run_pod(ONE)
    assert driver.prepared == 2


@pytest.mark.parametrize("has_pod_resources", [True, False])
async def test_a_pod_gets_its_init_containers_device_again(rig, driver, has_pod_resources):
    if not has_pod_resources:
        (rig.root / "pod-resources" / "kubelet.sock").unlink()
    containers = [Container("first", resources=ONE, init=True), Container("main", resources=ONE)]
    await rig.run_pod(containers=containers)
    assert driver.prepared == 2


async def test_other_processes_can_tell_that_an_allocate_is_under_way(rig, driver):
    await rig.run_pod(ONE)
    assert driver.marked == [True, True]
    assert not is_marked(rig.plugin_directory)


async def test_pods_are_not_listed_while_any_plugin_allocates(rig, driver, monkeypatch):
    looked, listed = asyncio.Event(), []
    ask = releasing.Releaser.ask_if_due

    async def ask_at_once(self, holdings, seconds):
        await ask(self, holdings, 0)
        if holdings.ours:
            looked.set()

    async def release(*_):
        listed.append(True)

    monkeypatch.setattr(releasing.Releaser, "ask_if_due", ask_at_once)
    monkeypatch.setattr(releasing.Releaser, "_release", release)
    with marking(rig.plugin_directory):
        await rig.run_pod(ONE)
        driver.plugin.allocations()
        await looked.wait()
        assert listed == []
    (rig.plugin_directory / "kubelet_internal_checkpoint").touch()
    await eventually(lambda: listed)
