"""What a release has noted of held devices still counts. Never change the files in `holders`.

Each was written by a real run, in which a pod held card/0 of example.ai/foo.
"""

import asyncio
import fcntl
import json
import struct
import sys
from pathlib import Path

import pytest

from nodeplug import CounterSet, Device, DeviceNode, Driver, Edits
from nodeplug._lib.host.files import resolve
from nodeplug.harness import Harness
from tests.stored.test_node_state import FOO, FOO_DIRECTORY, Cards, pod_of_a_stopped_plugin
from tools.usb import Usb

STORED = Path(__file__).with_name("holders")
CARD = "d6a01ae541225d1f"
USES = {"consumesCounters": [{"counterSet": "power", "counters": {"watts": {"value": "5"}}}]}
OVERLAPS = {"exclusive": ["stick"], "part_of": "hub", "dra": USES}
NODES = [DeviceNode("/dev/ttyUSB0", "/dev/stick"), DeviceNode("/dev/a", "/dev/control")]


class Sticks(Driver):
    name = "example.ai"

    def __init__(self, id_="card/0", **fields):
        self.device = Device(id_, resource="foo", **fields)

    def discover(self):
        return [CounterSet("power", {"watts": "5"}), self.device]


class Wiping(Sticks):
    def reset(self, device):
        pass


class Replacing(Sticks):
    def prepare(self, allocation):
        return Edits(nodes=[DeviceNode("/dev/b", "/dev/control")])


@pytest.fixture
def usb(scratch):
    (scratch / "dev").mkdir()
    for name in "ab":
        (scratch / "dev" / name).touch()
    (usb := Usb(scratch)).plug("A", "1-1")
    return usb


@pytest.fixture
async def kubelet(scratch, usb):
    async with Harness(timeout=60, host_root=scratch) as kubelet:
        yield kubelet


def state(kubelet):
    return kubelet.plugin_directory / "nodeplug" / FOO_DIRECTORY


def restore(kubelet, name):
    state(kubelet).mkdir(parents=True, exist_ok=True)
    (state(kubelet) / name).write_bytes((STORED / name).read_bytes())


def record_of(kubelet, pod):
    return kubelet.root / "plugins/example.ai/claims" / f"{pod.claims[0].uid}.json"


def restore_record(kubelet, pod, name):
    """As if it were of this pod's claim, in this boot."""
    text, live = (STORED / name).read_text(), json.loads(record_of(kubelet, pod).read_text())
    stored = json.loads(text)
    for key in ("uid", "name", "bootId"):
        text = text.replace(stored[key], live[key]) if stored[key] else text
    record_of(kubelet, pod).write_text(text)


async def hold(kubelet, driver, api="device-plugin"):
    """A pod that has card/0, of a plugin that has stopped since."""
    served = await kubelet.serve(driver, api=api)
    if api == "dra":
        claim = await kubelet.create_claim(driver.name)
        pod = await kubelet.run_pod(claims=[claim])
    else:
        pod = await kubelet.run_pod({FOO: 1})
    await served.stop()
    return pod


async def nodes_after_a_restart(kubelet, pod, host):
    nodes = (await kubelet.restart_container(pod)).nodes
    return {n.container_path: resolve(host, resolve(Path("/"), n.host_path)) for n in nodes}


async def test_a_note_is_written_as_before(kubelet):
    await hold(kubelet, Sticks(nodes=NODES, **OVERLAPS))
    written, stored = (each / f"{CARD}.json" for each in (state(kubelet), STORED))
    assert json.loads(stored.read_text()).items() <= json.loads(written.read_text()).items()


@pytest.mark.parametrize(
    ("rival", "cause"),
    [
        (Sticks("new", exclusive=["stick"]), "holds stick"),
        (Wiping("hub"), "one is a part of the other"),
        (Sticks("new", dra=USES), "the counter watts of the counter set power is used up"),
    ],
)
async def test_a_note_keeps_back_what_overlaps_its_device(kubelet, rival, cause):
    await hold(kubelet, Sticks())
    restore(kubelet, f"{CARD}.json")
    served = await kubelet.serve(rival)
    assert cause in served.snapshot.resources[FOO].withheld[rival.device.id].cause


async def test_a_note_knows_the_port_that_takes_a_replacement(kubelet, usb, scratch):
    pod = await hold(kubelet, Sticks(nodes=NODES))
    restore(kubelet, f"{CARD}.json")
    usb.unplug("A")
    usb.plug("C", "1-1")
    await kubelet.serve(Sticks(nodes=NODES))
    assert (await nodes_after_a_restart(kubelet, pod, scratch))["/dev/stick"] == "/dev/ttyUSB0"


async def test_a_prepare_that_was_owed_runs_once_and_without_a_reset(kubelet):
    class Loading(Cards):
        def prepare(self, allocation):
            self.wiped.append("prepare")

    pod = await pod_of_a_stopped_plugin(kubelet)
    restore(kubelet, f"{CARD}.prepare")
    await kubelet.serve(driver := Loading())
    for _ in range(2):
        await kubelet.restart_container(pod)
        assert driver.wiped == ["prepare"]


async def test_a_record_leads_to_its_stick_and_to_the_node_that_prepare_gave(kubelet, usb, scratch):
    pod = await hold(kubelet, Replacing(nodes=NODES), "dra")
    restore_record(kubelet, pod, "claim-with-origins.json")
    usb.unplug("A")
    usb.plug("B", "1-2")
    usb.plug("A", "1-3")
    await kubelet.serve(Replacing(nodes=NODES), api="dra")
    spec = kubelet.cdi_directory / f"k8s.example.ai-claim_{pod.claims[0].uid}.json"
    await kubelet.wait_until(lambda: "ttyUSB1" in spec.read_text())
    nodes = await nodes_after_a_restart(kubelet, pod, scratch)
    assert nodes == {"/dev/stick": "/dev/ttyUSB1", "/dev/control": "/dev/b"}


async def test_a_record_keeps_back_a_device_of_its_exclusive_name(kubelet):
    pod = await hold(kubelet, Sticks(), "dra")
    restore_record(kubelet, pod, "claim-with-origins.json")
    served = await kubelet.serve(Sticks("new", exclusive=["stick"]), api="dra")
    assert "holds stick" in served.snapshot.resources[FOO].withheld["new"].cause


async def test_a_record_that_was_taken_over_restores_its_spec_and_needs_no_reset(kubelet):
    pod = await hold(kubelet, Sticks(), "dra")
    restore_record(kubelet, pod, "claim-taken-over.json")
    await kubelet.serve(driver := Cards(), api="dra")
    await kubelet.reboot()
    await kubelet.wait_for_pod(pod)
    spec = kubelet.cdi_directory / f"theirs_{pod.claims[0].uid}.json"
    assert ("THEIRS=1" in spec.read_text(), driver.wiped) == (True, [])
    assert "guessed" not in json.loads(record_of(kubelet, pod).read_text())
    await kubelet.delete_pod(pod)
    assert not spec.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these locks")
async def test_a_claim_waits_only_for_the_byte_of_its_device(kubelet):
    byte = int((STORED / "byte-of-card.txt").read_text())
    await kubelet.serve(driver := Cards(), api="dra")
    path = kubelet.root / "plugins/example.ai/claims.lock"

    def lock(file, start):
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, start, 1, 0))

    claim = await kubelet.create_claim(Cards.name)
    with await asyncio.to_thread(path.open, "a") as other:
        lock(other, byte + 1)
        with await asyncio.to_thread(path.open, "a") as own:
            lock(own, byte)
            pod = await kubelet.create_pod(claims=[claim])
            await kubelet.wait_for_event("call", call="NodePrepareResources")
            while not pod.message:  # until the call has given up
                await kubelet.advance(10)
            assert driver.wiped == []
        await kubelet.retry_pod(pod)
    assert driver.wiped == ["card/0"]
