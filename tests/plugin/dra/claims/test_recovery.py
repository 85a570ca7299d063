"""Records through restarts, damage, a second instance and claims that vanish."""

import asyncio
import json
import os
import shutil
import sys
import threading

import nodeplug
from nodeplug._lib.cdi.registry import Registry
from nodeplug.plugin.dra.claims import records
from tests.plugin.dra.support import STORED, Lab, device, result


async def test_a_lost_spec_returns_at_start_and_while_serving(node):
    plugin = await node.serve_dra(Lab())
    await node.prepare(await node.allocate("a"))
    (spec,) = node.cdi_directory.iterdir()
    content = spec.read_bytes()
    await plugin.stop()
    spec.unlink()
    await plugin.start()
    await node.wait_until(spec.exists)
    if sys.platform == "linux":
        began = node.clock.now()
        spec.unlink()
        await node.wait_until(spec.exists)
        assert node.clock.now() - began < 9, "it waited for the next round"
    shutil.rmtree(node.cdi_directory)
    await node.pass_time_until(spec.exists)
    assert spec.read_bytes() == content


async def test_damaged_records_are_rebuilt_from_their_specs(node, caplog):
    lab = Lab(*map(device, "abcde"))
    plugin = await node.serve_dra(lab)
    claims = [await node.allocate(name) for name in "abcde"]
    await node.prepare(*claims)
    await plugin.stop()
    damages = [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: text.replace('"version":1', '"version":2'),
        lambda text: text.replace("/dev/null", "relative"),
        lambda text: text.replace('"version":1', '"version":1,"fromTheFuture":[]'),
    ]
    for claim, damage in zip(claims, damages, strict=True):
        path = node.records / f"{claim['metadata']['uid']}.json"
        path.write_text(damage(path.read_text()))
    (draft := node.records / ".0123456789ab.tmp").touch()
    os.utime(draft, (0, 0))
    await plugin.start()
    lab.calls.clear()
    assert (await node.prepare(claims[0])).error == ""
    assert [answer.error for answer in await node.unprepare(*claims)] == [""] * 5
    assert sorted(lab.calls) == ["prepare a", *(f"unprepare {name}" for name in "abcde")]
    assert [path.suffix for path in node.leftovers()] == [".damaged"] * 4
    assert caplog.text.count("was damaged") == 4


async def test_the_stored_record_of_version_1_is_still_understood(node):
    stored = json.loads(STORED.read_text())
    assert json.loads(records.encode(records.decode(STORED.read_bytes(), stored["uid"]))) == stored
    node.records.mkdir(parents=True)
    shutil.copy(STORED, node.records / f"{stored['uid']}.json")
    node.boot_id = stored["bootId"]
    lab = Lab()
    lab.Config = dict
    await node.serve_dra(lab)
    names = await node.wait_until(lambda: Registry.load([node.cdi_directory]).names)
    assert names == stored["requests"][0]["grants"][0]["cdiDevices"]
    assert (await node.unprepare(stored["claim"])).error == ""
    (allocation,) = lab.allocations
    assert allocation.id == f"{stored['uid']}-port"
    assert (allocation.config, allocation.class_config) == ({"baud": 115200}, {"baud": 9600})
    assert allocation.devices == (
        nodeplug.Device(
            "usb 1-2",
            resource="serial",
            nodes=[nodeplug.DeviceNode("/dev/ttyUSB0", "/dev/zigbee", uid=0, gid=20, mode=0o660)],
            mounts=[nodeplug.Mount("/opt/firmware", read_only=True)],
            env={"PORT": "1-2"},
            attributes={"vendor": "10c4", "n": 1, "hub": False, "v": nodeplug.Version("1.2.0")},
            capacity={"buffer": "4Ki"},
            numa=0,
            dra={"allowMultipleAllocations": True},
        ),
    )
    assert node.leftovers() == []


async def test_two_instances_share_records_and_take_turns(node):
    old, new, release = Lab(), Lab(), threading.Event()
    leaving = await node.serve_dra(old)
    await node.serve_dra(new)
    at_old, at_new = node.sockets()
    slices = await node.slices()
    first, second, rival = [await node.allocate(name) for name in "abb"]
    await node.prepare(first, socket=at_new)

    old.faults["prepare"] = [release.wait]
    slow = asyncio.create_task(node.prepare(second, socket=at_old))
    await node.wait_until(lambda: "prepare b" in old.calls)
    repeat = asyncio.create_task(node.prepare(second, socket=at_new))
    assert not (await asyncio.wait([repeat], timeout=0.05))[0]
    release.set()
    assert await slow == await repeat
    assert "is held by" in (await node.prepare(rival, socket=at_new)).error

    await node.unprepare(first, socket=at_old)
    await leaving.stop()
    await node.unprepare(second, socket=at_new)
    assert old.calls == ["reset b", "prepare b", "unprepare a"]
    assert new.calls == ["reset a", "prepare a", "unprepare b"]
    assert (node.leftovers(), node.sockets(), await node.slices()) == ([], [at_new], slices)


async def test_a_record_whose_claim_is_gone_is_cleaned_up_after_a_grace(node):
    lab = Lab()
    plugin = await node.serve_dra(lab)
    gone, alive = await node.allocate("a"), await node.allocate("b")
    await node.prepare(gone, alive)
    await node.api.delete("ResourceClaim", gone["metadata"]["name"])
    began = node.clock.now()
    await plugin.restart()
    await node.pass_time_until(lambda: len(node.leftovers()) == 2)
    assert node.clock.now() - began > 180
    assert [call for call in lab.calls if "unprepare" in call] == ["unprepare a"]


async def test_a_device_whose_holder_is_gone_is_waited_for(node):
    await node.serve_dra(Lab())
    gone, waiting = await node.allocate("a"), await node.allocate("a")
    await node.prepare(gone)
    await node.api.delete("ResourceClaim", gone["metadata"]["name"])
    call = asyncio.create_task(node.prepare(waiting))
    await node.wait_until(lambda: any(r.code == 404 for r in node.api.requests))
    assert not call.done()
    await node.unprepare(gone)
    assert (await call).error == ""


async def test_after_a_reboot_a_claim_that_is_gone_frees_its_device_at_once(node):
    lab = Lab()
    await node.serve_dra(lab)
    gone = await node.allocate("a")
    await node.prepare(gone)
    await node.api.delete("ResourceClaim", gone["metadata"]["name"])
    await node.reboot()
    assert (await node.prepare(await node.allocate("a"))).error == ""
    assert lab.calls[2:] == ["unprepare a", "reset a", "prepare a"]


async def test_a_prepare_reads_no_other_claims_record(node, monkeypatch):
    await node.serve_dra(Lab(*(device(f"d{i}") for i in range(10))))
    *others, last = [await node.allocate(f"d{i}") for i in range(10)]
    await node.prepare(*others)
    read, decode = [], records.decode
    monkeypatch.setattr(records, "decode", lambda data, uid: read.append(uid) or decode(data, uid))
    await node.prepare(last)
    await node.unprepare(last)
    assert read == []


async def test_a_stored_record_of_a_half_prepared_claim_is_resumed(node):
    stored = json.loads(STORED.with_name("claim-v1-half-prepared.json").read_text())
    claim = await node.allocate(result("a", "a"), result("b", "b"))
    uid = claim["metadata"]["uid"]
    node.records.mkdir(parents=True)
    (node.records / f"{uid}.json").write_text(json.dumps(stored).replace(stored["uid"], uid))
    node.boot_id = stored["bootId"]
    await node.serve_dra(lab := Lab())
    names = [name for d in (await node.prepare(claim)).devices for name in d.cdi_device_ids]
    edits = Registry.load([node.cdi_directory]).resolve(names, host_root=None)
    assert (edits.env, lab.calls) == (["GOT_a=/dev/null", "GOT=b"], ["prepare b"])
    await node.unprepare(claim)
    assert lab.allocations[-1].devices == (device("a", part_of="card"),)
