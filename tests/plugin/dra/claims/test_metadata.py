"""The device metadata file."""

import json
import os
from pathlib import Path

import pytest

import nodeplug
from nodeplug._lib.cdi.registry import Registry
from tests.plugin.dra.support import NAME, Lab, device, result

TOP = "/var/run/kubernetes.io/dra-device-attributes"
ANNOTATION = "resource.kubernetes.io/pod-claim-name"


async def mounts_of(node, claim):
    answer = await node.prepare(claim)
    assert answer.error == ""
    names = [name for each in answer.devices for name in each.cdi_device_ids]
    return Registry.load([node.cdi_directory]).resolve(names).mounts


def documents(mount):
    return [json.loads(line) for line in Path(mount.host_path).read_text().strip().splitlines()]


async def annotated(node, name):
    claim = await node.allocate("a")
    claim["metadata"]["annotations"] = {ANNOTATION: name}
    return await node.api.update("ResourceClaim", claim)


async def test_each_request_has_a_file_in_both_versions_until_unprepare(node):
    first = device("a", attributes={"fw": nodeplug.Version("1.2.3")}, capacity={"memory": 1})
    await node.serve_dra(Lab(first, device("b")), device_metadata=True)
    claim = await node.allocate(result("a", "gpu/big"), result("b", "watch", adminAccess=True))
    name, before = claim["metadata"]["name"], os.umask(0o077)
    try:
        mounts = await mounts_of(node, claim)
    finally:
        os.umask(before)
    assert [(m.container_path, "ro" in m.options) for m in mounts] == [
        (f"{TOP}/resourceclaims/{name}/{request}/{NAME}-metadata.json", True)
        for request in ("gpu", "watch")
    ]
    attributes = {
        "fw": {"version": "1.2.3"},
        "id": {"string": "a"},
        "resource": {"string": "thing"},
    }
    listed = {"driver": NAME, "pool": "node-1", "name": "a", "attributes": attributes}
    identity = {"name": name, "namespace": "default", "uid": claim["metadata"]["uid"]}
    assert documents(mounts[0]) == [
        {
            "apiVersion": f"metadata.resource.k8s.io/{version}",
            "kind": "DeviceMetadata",
            "metadata": identity | {"generation": 1},
            "requests": [{"name": "gpu/big", "devices": [listed]}],
        }
        for version in ("v1beta1", "v1alpha1")
    ]
    assert os.stat(mounts[0].host_path).st_mode & 0o777 == 0o644
    await node.unprepare(claim)
    assert list((node.records.parent / "metadata").iterdir()) == []


async def test_it_is_off_by_default(node):
    await node.serve_dra(Lab())
    assert await mounts_of(node, await node.allocate("a")) == []


async def test_a_claim_from_a_template_goes_by_the_pods_name_for_it(node):
    await node.serve_dra(Lab(), device_metadata=True)
    [mount] = await mounts_of(node, await annotated(node, "mine"))
    assert mount.container_path == f"{TOP}/resourceclaimtemplates/mine/r/{NAME}-metadata.json"
    assert documents(mount)[0]["podClaimName"] == "mine"


@pytest.mark.parametrize("name", ["../../etc", "a/b", "A B"])
async def test_an_annotation_cannot_choose_the_path(node, name):
    await node.serve_dra(Lab(), device_metadata=True)
    assert "is no DNS label" in (await node.prepare(await annotated(node, name))).error


async def test_a_lost_file_is_restored_even_by_an_instance_without_the_flag(node):
    plugin = await node.serve_dra(Lab(), device_metadata=True)
    [mount] = await mounts_of(node, await node.allocate("a"))
    before = documents(mount)
    await plugin.stop()
    os.unlink(mount.host_path)
    await node.serve_dra(Lab())
    await node.wait_until(Path(mount.host_path).exists)
    assert documents(mount) == before


async def test_later_network_data_reaches_the_file_that_a_container_has_mounted(node):
    lab = Lab()
    await node.serve_dra(lab, device_metadata=True)
    [mount] = await mounts_of(node, await node.allocate("a"))
    inode = os.stat(mount.host_path).st_ino
    for generation, data in enumerate([{"ips": ["10.0.0.1/24"]}, {}], start=2):
        lab.plugin.update_status(lab.allocations[0], {"a": {"networkData": data}})
        await node.wait_until(
            lambda g=generation: documents(mount)[1]["metadata"]["generation"] == g
        )
        assert documents(mount)[0]["requests"][0]["devices"][0].get("networkData", {}) == data
        assert os.stat(mount.host_path).st_ino == inode


async def test_a_stored_record_brings_back_its_hook_groups_and_file(node):
    text = (Path(__file__).with_name("stored") / "claim-v1-hooks-and-metadata.json").read_text()
    stored = json.loads(text)
    node.records.mkdir(parents=True)
    (node.records / f"{stored['uid']}.json").write_text(text)
    node.boot_id = stored["bootId"]
    await node.serve_dra(lab := Lab())
    names = await node.wait_until(lambda: Registry.load([node.cdi_directory]).names)
    edits = Registry.load([node.cdi_directory]).resolve(names)
    assert ([hook.path for hook in edits.hooks], edits.additional_gids) == (["/usr/bin/ctk"], [44])
    [file] = node.records.parent.glob(f"metadata/{stored['uid']}/*.json")
    assert file.read_text().count('"links":{"ints":[0,1]}') == 2
    assert (await node.unprepare(stored["claim"])).error == ""
    [held] = lab.allocations[0].devices
    assert (held.cdi_devices, held.mounts[0].options) == (("vendor.com/libs=all",), ("nosuid",))
