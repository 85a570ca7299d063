"""Accelerators, virtual functions and mediated devices."""

import json
from pathlib import Path

import pytest

from nodeplug import ConfigError
from nodeplug.harness import Harness
from tests.agent.server import MDEV
from tests.agent.support import STICK, ZIGBEE, agent_for, allocate, given, scan, scan_group, touch

CASES = Path(__file__).parents[1] / "cases"
AMD = "match: {bus: pci, driver: amdgpu}"
STANDARD = "resource.kubernetes.io/"


def nodes_by_id(devices):
    assert all(device.healthy for device in devices.values())
    return {id_: list(given(device).values()) for id_, device in devices.items()}


@pytest.mark.parametrize(
    ("match", "subsystem", "node"),
    [
        ("driver: intel_vpu", "accel", "/dev/accel/accel0"),
        ("vendor: 1ac1", "apex", "/dev/apex_0"),
        ("driver: hailo", "Hailo_Chardev", "/dev/hailo0"),
        ("address: '3b:01.2'", "infiniband_verbs", "/dev/infiniband/uverbs2"),
    ],
)
def test_any_subsystem_can_be_exposed(server, caplog, match, subsystem, node):
    group = f"match: {{bus: pci, {match}}}, expose: {{subsystem: {subsystem}}}"
    assert list(nodes_by_id(scan_group(server, group)).values()) == [[node]]
    assert not caplog.text


def test_a_wrong_subsystem_or_name_says_what_there_is(server, caplog):
    def reason(expose):
        return scan_group(server, f"{AMD}, expose: {expose}")["0000:03:00.0"].reason

    assert "no acel node, only those of drm" in reason("{subsystem: acel}")
    assert "did you mean 'accel'" in caplog.text
    assert "named render, only card0, renderD128" in reason("{subsystem: drm, name: render}")
    assert "/dev/kdf does not exist" in reason("{path: /dev/kdf}")


def test_a_name_chooses_among_the_nodes(server, caplog):
    named = scan_group(server, f"{AMD}, expose: {{subsystem: drm, name: renderD*}}")
    assert given(named["0000:04:00.0"]) == {"/dev/dri/renderD129": "/dev/dri/renderD129"}
    assert not caplog.text


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_each_amd_gpu_comes_with_the_shared_node(server, api):
    assert nodes_by_id(scan(agent_for(server, config=CASES / "amd-kfd.yaml", api=api))) == {
        "0000:03:00.0": ["/dev/dri/card0", "/dev/dri/renderD128", "/dev/kfd"],
        "0000:04:00.0": ["/dev/dri/card1", "/dev/dri/renderD129", "/dev/kfd"],
    }


def test_a_card_on_uio(server):
    devices = scan(agent_for(server, config=CASES / "uio.yaml"))
    assert nodes_by_id(devices) == {"0000:06:00.0": ["/dev/uio0"]}


def test_paths_as_strings_are_refused_with_their_right_form(server):
    with pytest.raises(ConfigError) as refusal:
        agent_for(server, config=CASES / "paths-as-strings.yaml")
    assert "write it as '{path: /dev/null}'" in str(refusal.value)
    assert "write it as '{path: /dev/zero}'" in str(refusal.value)


def test_a_gpu_and_its_audio_go_together(server, scratch, caplog):
    assert list(scan(agent_for(server, config=CASES / "gpu-audio.yaml"))) == ["0000:0a:00.0"]
    assert "expose vfio in one resource only" in caplog.text
    assert "{otherAddresses}" in caplog.text
    group = "match: {bus: pci, product: 1aef}, expose: {subsystem: vfio}"
    (audio,) = scan_group(server, group, "env: {A: '{addresses}', B: '{otherAddresses}'},").values()
    assert audio.env == {"A": "0000:0a:00.1,0000:0a:00.0", "B": "0000:0a:00.0"}


def test_vfio_without_an_iommu(server):
    (server / "dev/vfio/9").rename(server / "dev/vfio/noiommu-9")
    devices = scan_group(
        server, "match: {bus: pci, product: 2204}, expose: {subsystem: vfio}, noIommu: true"
    )
    assert nodes_by_id(devices) == {"0000:0a:00.0": ["/dev/vfio/noiommu-9", "/dev/vfio/vfio"]}


@pytest.mark.parametrize(
    ("match", "ends"),
    [
        ("parent: '3b:00.1'", ["2.0", "2.1", "2.2"]),
        ("parentInterface: ens1f0", ["1.0", "1.1", "1.2"]),
        ("parentInterface: ens1f*, vf: 1", ["1.1", "2.1"]),
        ("parent: '3b:00.0', vf: '0,2-7'", ["1.0", "1.2"]),
        ("parentInterface: eth0", []),
    ],
)
def test_virtual_functions_by_their_parent(server, caplog, match, ends):
    devices = scan_group(server, f"match: {{bus: pci, {match}}}")
    assert list(devices) == [f"0000:3b:0{end}" for end in ends]  # which Multus passes on
    assert "WARNING" not in caplog.text


def test_a_virtual_functions_attributes(server):
    (device,) = scan_group(server, "match: {bus: pci, address: '3b:02.1'}", "api: dra,").values()
    wanted = {"parent": "0000:3b:00.1", "parentInterface": "ens1f1", "vf": 1}
    standard = {"pciBusID": "0000:3b:02.1", "pcieRoot": "pci0000:3b", "numaNode": 1}
    wanted |= {STANDARD + name: value for name, value in standard.items()}
    assert wanted.items() <= device.attributes.items()


def test_a_sysfs_without_the_hosts_interfaces_is_explained(server, caplog):
    for interface in server.glob("sys/devices/*/*/net/*"):
        interface.rmdir()
    assert scan_group(server, "match: {bus: pci, parentInterface: ens1f0}") == {}
    assert "mount the host's /sys" in caplog.text


@pytest.mark.parametrize("match", ["type: nvidia-222", "type: GRID T4-1B", "parent: 'af:00.0'"])
def test_a_mediated_device(server, match):
    entry = f"{{name: x, env: {{M: '{{uuid}}'}}, groups: [{{match: {{bus: mdev, {match}}}}}]}}"
    devices = scan(agent := agent_for(server, entry, api="dra"))
    assert nodes_by_id(devices) == {MDEV: ["/dev/vfio/40", "/dev/vfio/vfio"]}
    assert (allocate(agent, devices[MDEV]).env, devices[MDEV].numa) == ({"M": MDEV}, 1)
    attributes = devices[MDEV].attributes
    assert (attributes["mdevUUID"], attributes[f"{STANDARD}pcieRoot"]) == (MDEV, "pci0000:af")
    assert f"{STANDARD}pciBusID" not in attributes  # KubeVirt would pass the whole card through
    assert scan_group(server, "match: {bus: mdev, type: nvidia-223}") == {}


def test_usb_numbers_as_kubevirt_wants_them(booted):
    devices = scan_group(booted.root, f"match: {STICK}", "env: {U: '{busnum}:{devnum}'},")
    assert devices["1-1"].env == {"U": "1:2"}


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
@pytest.mark.parametrize(
    "group", [f"{AMD}, expose: {{subsystem: drm, name: card*}}", "paths: {path: /dev/dri/card*}"]
)
async def test_copies_spread_over_the_hardware(server, api, group):
    entry = f"{{name: x, groups: [{{count: 8, {group}}}]}}"
    async with Harness(timeout=60, host_root=server) as kubelet:
        await kubelet.serve(agent_for(server, entry, api=api), api=api)

        async def cards(count):
            if api == "dra":
                claim = await kubelet.create_claim("devic.es", count=count)
                return set(given(await kubelet.run_pod(claims=[claim])))
            return set(given(await kubelet.run_pod({"devic.es/x": count})))

        both = {"/dev/dri/card0", "/dev/dri/card1"}
        assert await cards(2) == both
        for _ in range(7):
            assert await cards(1) | await cards(1) == both


@pytest.mark.parametrize(
    "group",
    [
        "paths: [{path: /dev/ttyUSB0}]",
        "count: 2, paths: [{path: /dev/by-id}]",
        "paths: [{path: /dev/bus/usb}]",
        "match: {bus: usb, port: 1-1}, identity: serial",
    ],
)
def test_under_dra_a_node_is_offered_once(tree, caplog, group):
    tree.path("/dev/by-id").symlink_to("ttyUSB0")
    other = f"{{name: other, groups: [{{{group}}}]}}"
    assert list(scan(agent_for(tree.root, ZIGBEE, other, api="dra"))) == ["1-1"]
    assert "devic.es/zigbee offers /dev/" in caplog.text


@pytest.mark.parametrize(
    ("groups", "count"),
    [
        ("{paths: [{path: /dev/ttyUSB*}, {path: /dev/fuse, limit: 2}]}", 2),
        ("{paths: [{path: /dev/ttyUSB*}, {path: /dev/snd/*, all: true}]}", 2),
        ("{count: 2, paths: {path: /dev/snd}}, {count: 2, paths: {path: /dev/snd/timer}}", 4),
    ],
)
def test_under_dra_nodes_can_be_shared_on_purpose(tree, groups, count):
    touch(tree.root, "/dev/snd/timer")
    assert len(scan(agent_for(tree.root, f"{{name: x, groups: [{groups}]}}", api="dra"))) == count


def test_under_dra_a_resources_groups_may_each_name_a_companion(server, caplog):
    groups = [{"paths": [{"path": f"/dev/dri/card{n}"}, {"path": "/dev/kfd"}]} for n in range(2)]
    entry = json.dumps({"name": "x", "groups": groups})
    assert len(scan(agent_for(server, entry, api="dra"))) == 2
    assert not caplog.text
    entries = [json.dumps({"name": f"x{n}", "groups": [group]}) for n, group in enumerate(groups)]
    assert len(scan(agent_for(server, *entries, api="dra"))) == 1
    assert "limit" in caplog.text


def test_hardware_without_nodes_is_not_offered_through_both_apis(server, caplog):
    groups = "groups: [{match: {bus: pci, parentInterface: ens1f0}}]"
    assert (
        scan(agent_for(server, f"{{name: a, {groups}}}", f"{{name: b, api: dra, {groups}}}")) == {}
    )
    assert "through the other API" in caplog.text
