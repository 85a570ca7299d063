"""What released versions left on a node still counts. Never change the directories beside this.

Each is the `nodeplug` directory of a device plugin whose `reset` of card/0 had not yet succeeded.
"""

import contextlib
import fcntl
import shutil
import struct
import sys
from pathlib import Path

import pytest

from nodeplug import Device, Driver, Resource
from nodeplug.kubelet import PodError
from tools.waiting import eventually

FOO = "example.ai/foo"
FOO_DIRECTORY = "126d599df6593133"
RELEASES = ["without-owner", "with-owner"]

pytestmark = pytest.mark.kubelet(timeout=60)


class Cards(Driver):
    name = "example.ai"

    def __init__(self, resource="foo"):
        self.resource, self.wiped = resource, []

    def discover(self):
        yield Resource(self.resource)
        yield Device("card/0", resource=self.resource)

    def reset(self, device):
        self.wiped.append(device.id)


def restore(kubelet, release):
    state = kubelet.plugin_directory / "nodeplug"
    shutil.rmtree(state, ignore_errors=True)
    shutil.copytree(Path(__file__).with_name(release), state)
    return state / FOO_DIRECTORY


async def pod_of_a_stopped_plugin(kubelet):
    served = await kubelet.serve(Cards())
    pod = await kubelet.run_pod({FOO: 1})
    await served.stop()
    return pod


@contextlib.contextmanager
def locked(path):
    """As every release has locked: the whole file, by its open file description."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        if sys.platform == "linux":
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
        else:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


@pytest.mark.parametrize("release", RELEASES)
async def test_a_reset_that_was_owed_runs_once(async_kubelet, release):
    pod = await pod_of_a_stopped_plugin(async_kubelet)
    directory = restore(async_kubelet, release)
    await async_kubelet.serve(driver := Cards())
    for _ in range(2):
        await async_kubelet.restart_container(pod)
        assert driver.wiped == ["card/0"]
    assert list(directory.glob("*.reset")) == []


@pytest.mark.parametrize("release", RELEASES)
async def test_a_held_resource_of_this_driver_stays_registered_after_a_rename(
    async_kubelet, release
):
    await pod_of_a_stopped_plugin(async_kubelet)
    await async_kubelet.wait_until(lambda: not async_kubelet.resources[FOO].connected)
    restore(async_kubelet, release)
    await async_kubelet.serve(driver := Cards("bar"))
    driver.plugin.allocations()
    await async_kubelet.wait_until(lambda: async_kubelet.resources[FOO].connected)


async def test_the_owner_is_written_as_before(async_kubelet):
    await async_kubelet.serve(Cards())
    owner = async_kubelet.plugin_directory / "nodeplug" / FOO_DIRECTORY / "owner"
    stored = Path(__file__).with_name("with-owner") / FOO_DIRECTORY / "owner"
    await eventually(owner.exists)
    assert owner.read_bytes() == stored.read_bytes()


async def test_a_resource_waits_for_the_holder_of_its_lock(async_kubelet):
    with locked(restore(async_kubelet, "without-owner") / "lock"):
        served = await async_kubelet.serve(Cards(), wait=False)
        await eventually(lambda: "another instance" in served.status.reason)
        assert FOO not in async_kubelet.resources
    await async_kubelet.wait_for_resource(FOO)


async def test_a_claim_waits_for_the_holder_of_claims_lock(async_kubelet):
    await async_kubelet.serve(driver := Cards(), api="dra")
    claim = await async_kubelet.create_claim(Cards.name)
    with locked(async_kubelet.root / "plugins/example.ai/claims.lock"):
        pod = await async_kubelet.create_pod(claims=[claim])
        await async_kubelet.wait_for_event("call", call="NodePrepareResources")
        while not pod.message:  # until the call has given up
            await async_kubelet.advance(10)
        with pytest.raises(PodError):
            await async_kubelet.wait_for_pod(pod)
        assert driver.wiped == []
    await async_kubelet.retry_pod(pod)
    assert driver.wiped == ["card/0"]


async def test_the_instance_that_publishes_holds_slices_lock(async_kubelet):
    served = await async_kubelet.serve(Cards(), api="dra")
    await async_kubelet.wait_for_driver(Cards.name)
    path = async_kubelet.root / "plugins/example.ai/slices.lock"
    with pytest.raises(BlockingIOError), locked(path):
        pass
    await served.stop()
    with locked(path):
        pass
