"""A held device never looks free, for any driver and under both APIs."""

import asyncio
import errno
import json
import os
import shutil
import threading
import uuid

import pytest

import nodeplug
from nodeplug import Device, DeviceNode
from nodeplug._lib.host import files
from nodeplug._lib.host.locks import FileLock
from nodeplug.harness import Harness
from nodeplug.kubelet import Container, PodError
from nodeplug.plugin.dra.claims import recovery
from nodeplug.plugin.observe import writable

NAME = "cards.example.com"
CARD = f"{NAME}/card"

on_both_apis = pytest.mark.parametrize("api", ["device-plugin", "dra"])


class Cards(nodeplug.Driver):
    name = NAME
    interval = None
    unprepare_optional = True

    def __init__(self, *found):
        self.found, self.calls = found or [card("a")], []

    def discover(self):
        return self.found


class Wiping(Cards):
    def reset(self, device):
        self.calls.append(f"reset {device.id}")

    def unprepare(self, allocation):
        self.calls += (f"unprepare {device.id}" for device in allocation.devices)


def card(id_, resource="card", path="/dev/zero", at=None, **fields):
    return Device(id_, resource=resource, nodes=[DeviceNode(path, at or f"/dev/{id_}")], **fields)


@pytest.fixture
async def kubelet(request):
    async with Harness(timeout=30, **getattr(request, "param", {})) as kubelet:
        yield kubelet


async def create_pod(kubelet, api, resource="card", device=None, **options):
    if api != "dra":
        return await kubelet.create_pod({f"{NAME}/{resource}": 1}, **options)
    claim = await kubelet.create_claim(NAME, **({"devices": [device]} if device else {}))
    return await kubelet.create_pod(claims=[claim], **options)


async def run_pod(kubelet, *arguments, **options):
    return await kubelet.wait_for_pod(await create_pod(kubelet, *arguments, **options))


async def end(kubelet, pod):
    await kubelet.delete_pod(pod)
    for claim in pod.claims:
        await kubelet.delete_claim(claim)


async def listed(kubelet):
    slices = await kubelet.slices()
    names = [device["name"] for each in slices for device in each["spec"].get("devices", ())]
    return sorted([*names, *(i for each in kubelet.resources.values() for i in each.healthy)])


async def until_listed(kubelet, ids, *, skipping=0):
    """A pod's end sends no event, so to hear of it the plugin needs time to pass."""

    async def reached():
        if not (done := await listed(kubelet) == ids.split()) and skipping:
            await kubelet.advance(skipping)
        return done

    await kubelet.wait_until(reached, f"{ids!r} to be listed")


def lists_of_pods(kubelet):
    return sum(event.kind == "pod-resources" for event in kubelet.events)


def using(amount):
    counters = {"memory": {"value": amount}}
    return {"consumesCounters": [{"counterSet": "gpu", "counters": counters}]}


PARTITIONS = [
    nodeplug.CounterSet("gpu", {"memory": "80Gi"}),
    card("half", "half", dra=using("40Gi")),
    card("tainted", "spare", dra={"taints": [{"key": "broken", "effect": "NoSchedule"}]}),
    card("whole", dra=using("80Gi")),
]


@on_both_apis
async def test_counters_and_taints_hold_where_kubernetes_ignores_them(kubelet, api):
    await kubelet.serve(Cards(*PARTITIONS), api=api)
    await until_listed(kubelet, "half whole")
    pod = await run_pod(kubelet, api, device="whole")
    await until_listed(kubelet, "whole")
    await end(kubelet, pod)
    await until_listed(kubelet, "half whole", skipping=1)


GATES = {"gates": {"DRAPartitionableDevices": True, "DRADeviceTaints": True}}


@pytest.mark.parametrize("kubelet", [GATES], indirect=True)
async def test_what_the_scheduler_enforces_is_left_to_it(kubelet):
    await kubelet.serve(Cards(*PARTITIONS), api="dra")
    await run_pod(kubelet, "dra", device="whole")
    assert await listed(kubelet) == ["half", "tainted", "whole"]


async def test_a_claim_from_a_scheduler_that_was_behind_is_refused(kubelet):
    await kubelet.serve(Cards(*PARTITIONS), api="dra")
    claims = [await kubelet.create_claim(NAME, devices=[name]) for name in ("whole", "half")]
    await kubelet.run_pod(claims=claims[:1])
    with pytest.raises(PodError, match="the counter memory of the counter set gpu is used up"):
        await kubelet.run_pod(claims=claims[1:])


OVERLAP = [card("a", "x", exclusive=["stick"]), card("b", "y", exclusive=["stick"])]


@on_both_apis
async def test_an_exclusive_name_has_one_holder(kubelet, api):
    await kubelet.serve(Cards(*OVERLAP), api=api)
    pod = await run_pod(kubelet, api, "x", "a")
    await until_listed(kubelet, "a")
    await end(kubelet, pod)
    await until_listed(kubelet, "a b", skipping=1)


async def test_one_pod_may_have_both_and_a_second_one_waits(kubelet):
    await kubelet.serve(Cards(*OVERLAP))
    await end(kubelet, await kubelet.run_pod({f"{NAME}/x": 1, f"{NAME}/y": 1}))
    first, second = [await create_pod(kubelet, "", name, schedule=False) for name in "xy"]
    await kubelet.wait_for_pod(first)

    async def has_timed_out():
        await kubelet.advance(1)
        return f"pod {first.uid} holds stick" in second.message

    await kubelet.wait_until(has_timed_out)
    assert second.phase == "Pending"
    await kubelet.restart_container(first)
    await kubelet.delete_pod(first)
    await kubelet.retry_pod(second)


async def test_the_earlier_pod_keeps_its_turn_when_the_plugin_restarts(kubelet, monkeypatch):
    uids = (uuid.UUID(int=n << 96) for n in range(2**31, 0, -1))  # later ones sort first
    monkeypatch.setattr(uuid, "uuid4", uids.__next__)
    served = await kubelet.serve(Cards(*OVERLAP))
    first, second = [await create_pod(kubelet, "", name, schedule=False) for name in "xy"]
    await kubelet.wait_for_pod(first)

    async def has_timed_out():
        await kubelet.advance(1)
        return f"pod {first.uid} holds stick" in second.message

    await kubelet.wait_until(has_timed_out)
    await served.restart()
    await kubelet.restart_container(first, timeout=10)
    assert second.phase == "Pending"


async def test_a_pod_is_told_at_once_that_a_reset_would_reach_its_other_container(kubelet):
    await kubelet.serve(driver := Wiping(*OVERLAP))
    containers = [Container(name, {f"{NAME}/{name}": 1}) for name in "xy"]
    with pytest.raises(PodError, match="That is this pod"):
        await kubelet.run_pod(containers=containers, timeout=10)
    assert driver.calls == ["reset a"]


@pytest.mark.parametrize(("path", "free"), [("/dev/full", "a a"), ("/dev/zero", "a")])
async def test_two_programs_of_one_name_may_each_have_a_resource(kubelet, path, free):
    await kubelet.serve(Cards(card("a", "x")))
    await run_pod(kubelet, "", "x")
    await kubelet.serve(Cards(card("a", "y", path)))
    assert await listed(kubelet) == free.split()


@on_both_apis
async def test_a_control_node_stays_shared_when_all_other_cards_have_gone(kubelet, api):
    def gpu(id_, own):
        return Device(id_, resource="card", nodes=[DeviceNode(own), DeviceNode("/dev/null")])

    served = await kubelet.serve(
        driver := Cards(gpu("a", "/dev/zero"), gpu("b", "/dev/full")), api=api
    )
    pod = await run_pod(kubelet, api)
    (left,) = (each for each in driver.found if each.nodes[0].host_path not in str(pod.nodes))
    driver.found = [left]
    driver.rescan()
    await kubelet.wait_until(lambda: len(served.snapshot.resources[CARD].devices) == 1)
    assert not served.snapshot.resources[CARD].withheld


async def test_an_exclusive_name_that_comes_later_is_heeded(kubelet):
    await kubelet.serve(driver := Cards(card("a", "x")))
    driver.found = OVERLAP
    driver.rescan()
    resources = kubelet.resources
    await kubelet.wait_until(lambda: resources[f"{NAME}/x"].options.pre_start_required)


async def test_an_exclusive_name_outlasts_its_device_and_a_restart(kubelet):
    served = await kubelet.serve(Cards(Device("a", resource="x", exclusive=["stick"])))
    await run_pod(kubelet, "", "x")
    await served.stop()
    await kubelet.serve(Cards(Device("b", resource="y", exclusive=["stick"])))
    assert await listed(kubelet) == []


async def test_two_resources_for_one_container_path_do_not_start_it(kubelet):
    found = [card("a", "x", at="/dev/c"), card("b", "y", "/dev/null", at="/dev/c")]
    await kubelet.serve(Cards(*found))
    apart = [Container(name, {f"{NAME}/{name}": 1}) for name in "xy"]
    await end(kubelet, await kubelet.run_pod(containers=apart))
    with pytest.raises(PodError, match=r"a of \S+/x and b of \S+/y both want the path /dev/c"):
        await kubelet.run_pod({f"{NAME}/x": 1, f"{NAME}/y": 1})


async def test_a_plain_resource_needs_no_plugin_to_restart_a_container(kubelet):
    await kubelet.serve(Cards())
    assert not kubelet.resources[CARD].options.pre_start_required


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("device-plugin", "a"), ("dra", "a")),
        (("dra", "a"), ("device-plugin", "a")),
        (("dra", "a"), ("dra", "b")),
        (("device-plugin", "a"), ("device-plugin", "b")),
    ],
)
async def test_a_change_of_api_or_id_frees_nothing(kubelet, before, after):
    served = await kubelet.serve(Wiping(card(before[1])), api=before[0])
    pod = await run_pod(kubelet, before[0])
    await served.stop()
    await kubelet.serve(driver := Wiping(card(after[1])), api=after[0])
    await until_listed(kubelet, "")
    await end(kubelet, pod)
    await until_listed(kubelet, after[1], skipping=1)
    assert f"reset {after[1]}" not in driver.calls


async def test_a_claim_of_another_name_holds_its_node_once_its_driver_has_gone(kubelet):
    served = await kubelet.serve(Cards(), api="dra", domain="old.example.com")
    await kubelet.run_pod(claims=[await kubelet.create_claim("old.example.com")])
    new = await kubelet.serve(Cards(), api="dra")
    assert not new.snapshot.resources[CARD].withheld
    await served.stop()
    await new.restart()
    assert "still holds /dev/zero" in new.snapshot.resources[CARD].withheld["a"].cause


async def test_records_that_cannot_be_read_free_nothing(kubelet):
    served = await kubelet.serve(Cards(), api="dra")
    await run_pod(kubelet, "dra")
    await served.stop()
    claims = kubelet.root / "plugins" / NAME / "claims"
    claims.rename(claims.with_name("away"))
    claims.touch()
    served = await kubelet.serve(Cards(), wait=False)
    await kubelet.wait_until(lambda: CARD in kubelet.resources and kubelet.resources[CARD].listed)
    assert kubelet.resources[CARD].healthy == []
    assert f"as pods may hold any: cannot read {claims}" in served.status.reason


async def test_no_wipe_runs_under_a_force_deleted_pod(kubelet):
    await kubelet.serve(driver := Wiping())
    first = await run_pod(kubelet, "device-plugin")
    await kubelet.delete_pod(first, force=True, grace=20)
    mark = kubelet.mark()
    second = await create_pod(kubelet, "device-plugin", schedule=False)
    await kubelet.wait_for_event("call", call="PreStartContainer", after=mark)
    await kubelet.advance(10)
    assert (second.phase, driver.calls) == ("Pending", ["reset a"])
    await kubelet.advance(11)
    await kubelet.wait_for_pod(second)
    assert driver.calls == ["reset a"] * 2


@pytest.mark.parametrize("grace", [1, 60])
async def test_an_allocate_waits_a_little_for_a_force_deleted_pod(kubelet, grace):
    await kubelet.serve(Cards())
    first = await run_pod(kubelet, "device-plugin")
    await kubelet.delete_pod(first, force=True, grace=grace)
    second = await create_pod(kubelet, "device-plugin", schedule=False)

    async def settled():
        await kubelet.advance(0.1)
        return second.phase != "Pending"

    await kubelet.wait_until(settled)
    if grace == 1:
        assert (second.phase, first.containers["main"].running) == ("Running", False)
    else:
        assert "has been deleted, but its container still runs" in second.message
        await until_listed(kubelet, "")
        await until_listed(kubelet, "a", skipping=5)


async def test_a_claim_is_not_unprepared_while_its_container_runs(kubelet):
    await kubelet.serve(driver := Wiping(), api="dra")
    pod = await run_pod(kubelet, "dra")
    await kubelet.delete_pod(pod, force=True, grace=600)
    await kubelet.delete_claim(pod.claims[0])

    async def unprepared():
        await kubelet.advance(10)
        return "unprepare a" in driver.calls

    await kubelet.wait_until(unprepared)
    assert not pod.containers["main"].running


async def test_a_full_disk_attracts_no_further_pods(kubelet, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    await kubelet.serve(Wiping(card("a"), card("b")))
    await run_pod(kubelet, "device-plugin")
    with monkeypatch.context() as patch:
        patch.setattr(writable, "_try_writing", full)
        await until_listed(kubelet, "a", skipping=5)
    await until_listed(kubelet, "a b", skipping=5)


async def test_idle_holders_have_no_pods_listed(kubelet):
    """That makes the kubelet give another vendor's device to two pods."""

    class Asking(Cards):
        def discover(self):
            self.plugin.allocations()
            return self.found

    await kubelet.serve(Asking(*OVERLAP), listen="127.0.0.1:0")
    await run_pod(kubelet, "device-plugin", "x")
    await until_listed(kubelet, "a")
    before = lists_of_pods(kubelet)
    for _ in range(60):
        await kubelet.advance(2)
        await asyncio.to_thread(kubelet.plugins[0].driver.plugin.allocations)
    assert lists_of_pods(kubelet) == before


@on_both_apis
async def test_jobs_turn_over_without_a_refusal(kubelet, api):
    await kubelet.serve(Wiping(card("a"), card("b")), api=api)

    async def worker():
        for _ in range(12):
            await kubelet.finish_pod(pod := await run_pod(kubelet, api))
            for claim in pod.claims:
                await kubelet.delete_claim(claim)

    await asyncio.gather(worker(), worker())
    assert len([call for call in kubelet.plugins[0].driver.calls if "reset" in call]) == 24


class Reconciling(Wiping):
    """The manual's recipe: what no claim has is destroyed at the start."""

    def start(self):
        self.at_start = [d.id for each in self.plugin.allocations() for d in each.devices]


LOSSES = {
    "damaged": lambda record: record.write_text("{"),
    "of a later version": lambda record: record.write_text('{"version": 2}'),
    "missing": lambda record: shutil.rmtree(record.parent),
}


@pytest.fixture(params=["the checkpoint", "pod resources"])
def source(request, monkeypatch):
    """A plugin's pod has only parts of the kubelet's root."""
    if request.param == "pod resources":
        monkeypatch.setattr(recovery, "_in_checkpoint", lambda *_: None)


@pytest.mark.parametrize("edits", [True, False], ids=["with a spec", "without"])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kubelet", [{"gates": {"DRAConsumableCapacity": True}}], indirect=True)
async def test_a_lost_record_is_rebuilt(kubelet, source, loss, edits):
    shared = {"capacity": {"memory": "8"}, "dra": {"allowMultipleAllocations": True}}
    found = card("a", **shared) if edits else Device("a", resource="card", **shared)
    served = await kubelet.serve(Wiping(found), api="dra")
    first = await kubelet.run_pod(
        claims=[await kubelet.create_claim(NAME, capacity={"memory": "1"})]
    )
    await served.stop()
    LOSSES[loss](kubelet.root / "plugins" / NAME / "claims" / f"{first.claims[0].uid}.json")
    await kubelet.serve(driver := Reconciling(found), api="dra")
    assert driver.at_start == ["a"]
    await kubelet.run_pod(claims=[await kubelet.create_claim(NAME, capacity={"memory": "1"})])
    await kubelet.restart_container(first)
    await kubelet.delete_pod(first)
    assert driver.calls == ["unprepare a"]
    assert not driver.plugin.dry_run


async def test_a_record_that_is_damaged_under_a_running_driver_loses_nothing(kubelet):
    await kubelet.serve(driver := Wiping(), api="dra")
    pod = await run_pod(kubelet, "dra")
    next((kubelet.root / "plugins" / NAME / "claims").iterdir()).write_text("")
    assert [each.devices[0].id for each in driver.plugin.allocations()] == ["a"]
    await kubelet.delete_pod(pod)
    assert driver.calls == ["reset a", "unprepare a"]


@pytest.mark.parametrize("suffix", [".json", ".yaml"])
async def test_another_implementations_claim_is_taken_over(kubelet, source, suffix):
    class Foreign(Cards):
        """It has CDI names and a spec of its own, and leaves no record."""

        def prepare(self, allocation):
            self.uid = allocation.claim["metadata"]["uid"]
            entry = {"name": f"{self.uid}-a", "containerEdits": {"env": ["THEIRS=1"]}}
            self.spec = {"cdiVersion": "0.5.0", "kind": f"k8s.{NAME}/claim", "devices": [entry]}
            (self.plugin.cdi_directory / "draft.json").write_text(json.dumps(self.spec))
            return nodeplug.Edits(cdi_devices=[f"k8s.{NAME}/claim={self.uid}-a"])

    served = await kubelet.serve(old := Foreign(Device("a", resource="card")), api="dra")
    pod = await run_pod(kubelet, "dra")
    await served.stop()
    shutil.rmtree(kubelet.root / "plugins" / NAME)
    spec = kubelet.cdi_directory / f"k8s.{NAME}-claim_{old.uid}{suffix}"
    (kubelet.cdi_directory / "draft.json").rename(spec)
    await kubelet.serve(driver := Wiping(), api="dra")
    await kubelet.wait_until(lambda: not driver.plugin.dry_run)
    assert (await kubelet.restart_container(pod)).env == {"THEIRS": "1"}
    await kubelet.reboot()
    await kubelet.wait_for_pod(pod)
    assert (pod.env, pod.nodes[0].container_path) == ({"THEIRS": "1"}, "/dev/a")
    await kubelet.delete_pod(pod)
    assert (driver.calls, files.entries(kubelet.cdi_directory)) == (["unprepare a"], [])


async def test_a_slow_hook_of_one_instance_holds_up_only_its_own_device(kubelet):
    release, began = threading.Event(), threading.Event()

    class Slow(Cards):
        def reset(self, device):
            if device.id == "a":
                began.set()
                release.wait()

    found = card("a"), card("b")
    await kubelet.serve(Slow(*found), api="dra")
    try:
        slow = await create_pod(kubelet, "dra", device="a")
        await asyncio.to_thread(began.wait)
        await kubelet.serve(new := Wiping(*found), api="dra")
        await run_pod(kubelet, "dra", device="b")
        assert new.calls == ["reset b"]
        whole_file = FileLock(kubelet.root / "plugins" / NAME / "claims.lock")
        assert not whole_file.try_acquire(), "as an earlier release locks it"
    finally:
        release.set()
    await kubelet.wait_for_pod(slow)
