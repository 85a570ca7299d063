"""`match` groups, on what a real kernel showed."""

import shutil

import pytest
from hypothesis import given as for_all
from hypothesis import settings
from hypothesis import strategies as st

from nodeplug import Device, DeviceNode, PrepareError, TemporaryError
from nodeplug._lib.host import sysfs
from tests.agent.support import STICK, ZIGBEE, agent_for, allocate, given, scan, scan_group, touch
from tests.agent.trees import Tree

FIRST = "/sys/bus/usb/devices/1-1"
GPU = (
    "{name: example.com/GPU_0, env: {PCI: '{address}'}, groups: [{match: %s, "
    "expose: [{subsystem: vfio}]}]}"
)
BY_SERIAL = f"match: {STICK}, identity: serial, expose: [{{subsystem: tty}}]"


@pytest.mark.parametrize(
    ("match", "ids"),
    [
        (STICK, ["1-1", "1-2.3"]),
        ("{bus: usb, vendor: 46F4}", ["1-5", "2-4"]),
        ("{bus: usb, serial: B2000002}", ["1-2.3"]),
        ("{bus: usb, port: 1-2}", ["1-2"]),
        ("{bus: usb, class: 8}", ["2-4"]),
        ("{bus: usb, class: '0102'}", ["1-5"]),  # of its second interface
        ("{bus: usb, class: 09}", ["1-2"]),  # not the root hubs
        ("{bus: usb, driver: usbhid}", ["1-3"]),
        ("{bus: usb, vendor: 0403, driver: usbhid}", []),
        (f"[{{bus: usb, port: 1-3}}, {{bus: usb, port: 1-1}}, {STICK}]", ["1-1", "1-2.3", "1-3"]),
    ],
)
def test_usb_selectors(booted, match, ids):
    assert list(scan_group(booted.root, f"match: {match}")) == ids


@pytest.mark.parametrize(
    ("match", "ids"),
    [
        ("class: 03", ["0000:00:02.0", "0000:81:00.0"]),
        ("vendor: 0x1234, product: 1111", ["0000:00:02.0"]),
        ("driver: bochs-drm", ["0000:00:02.0"]),
        ("address: '81:00.0'", ["0000:81:00.0"]),
    ],
)
def test_pci_selectors(booted, match, ids):
    group = f"match: {{bus: pci, {match}}}, expose: [{{subsystem: drm}}]"
    assert list(scan_group(booted.root, group)) == ids


@pytest.mark.parametrize(
    ("port", "expose", "nodes"),
    [
        ("1-1", "", {"/dev/bus/usb/001/002": "/dev/bus/usb/001/002"}),
        ("1-2.3", "{subsystem: tty, mountPath: /dev/z}", {"/dev/z": "/dev/ttyUSB1"}),
        ("1-3", "{subsystem: input, mountPath: /k}", {"/k": "/dev/input/event1"}),
        ("1-3", "{subsystem: hidraw, mountPath: /in/}", {"/in/hidraw0": "/dev/hidraw0"}),
        ("2-4", "{subsystem: block}, {subsystem: tty, optional: true}", {"/dev/sda": "/dev/sda"}),
        ("1-5", "{subsystem: sound, mountPath: /s}", {"/s": "/dev/snd/controlC0"}),
        ("1-5", "{subsystem: sound, index: 1, mountPath: /s}", {"/s": "/dev/snd/pcmC0D0p"}),
        (
            "1-5",
            "{subsystem: sound, mountPath: /}",
            {"/controlC0": "/dev/snd/controlC0", "/pcmC0D0p": "/dev/snd/pcmC0D0p"},
        ),
    ],
)
def test_exposed_nodes(booted, port, expose, nodes):
    expose = expose and f"expose: [{expose}]"
    device = scan_group(booted.root, f"match: {{bus: usb, port: {port}}}, {expose}")[port]
    assert (device.healthy, given(device)) == (True, nodes)


def test_a_hub_does_not_give_the_nodes_behind_it(booted):
    hub = scan_group(booted.root, "match: {bus: usb, port: 1-2}, expose: {subsystem: tty}")["1-2"]
    assert (hub.nodes, hub.reason) == ((), "it has no tty node; its driver is hub")


def test_a_node_that_dev_lacks_is_a_reason(tree):
    tree.path("/dev/ttyUSB0").unlink()
    assert "/dev/ttyUSB0 does not exist" in scan(agent_for(tree.root, ZIGBEE))["1-1"].reason


def test_facts_are_attributes_under_dra_and_nodes_have_an_owner(booted):
    expose = "{subsystem: tty, uid: 1000, gid: 20, mode: 0660}"
    devices = scan_group(booted.root, f"count: 2, match: {STICK}, expose: {expose}", "api: dra,")
    assert list(devices) == ["1-1", "1-1#1", "1-2.3", "1-2.3#1"]
    assert devices["1-1"].attributes == {
        "bus": "usb",
        "vendor": "0403",
        "product": "6001",
        "serial": "A1000001",
        "port": "1-1",
        "class": "ffffff",
        "driver": "ftdi_sio",
        "path": "/dev/ttyUSB0",
        "resource.kubernetes.io/pcieRoot": "pci0000:00",
        "copy": 0,
    }
    assert devices["1-1"].nodes == (
        DeviceNode("/dev/ttyUSB0", permissions="mrw", uid=1000, gid=20, mode=0o660),
    )


def test_a_drm_device_and_numa(tree):
    tree.path("/sys/bus/pci/devices/0000:00:04.0/numa_node").write_text("0\n")
    gpus = scan_group(tree.root, "match: {bus: pci, class: 03}, expose: {subsystem: drm}")
    assert given(gpus["0000:00:02.0"]) == {"/dev/dri/card0": "/dev/dri/card0"}
    assert [gpu.numa for gpu in gpus.values()] == [None, 1]
    assert scan(agent_for(tree.root, ZIGBEE))["1-1"].numa == 0  # its controller's


def test_unplugging_turns_a_device_unhealthy_until_it_is_back(tree):
    agent = agent_for(tree.root, ZIGBEE)
    assert given(scan(agent)["1-1"]) == {"/dev/zigbee": "/dev/ttyUSB0"}
    tree.become("unplugged")
    for _ in range(2):
        gone = scan(agent)["1-1"]
        assert (gone.healthy, gone.reason) == (False, "it was unplugged from port 1-1")
        assert gone.nodes == ()
    tree.become("replugged")
    back = scan(agent)["1-1"]
    assert (back.healthy, given(back)) == (True, {"/dev/zigbee": "/dev/ttyUSB2"})


@pytest.mark.parametrize(("api", "health"), [("device-plugin", [False, True]), ("dra", [True])])
def test_another_resources_stick_takes_the_port(tree, api, health):
    other = ZIGBEE.replace("name: zigbee", "name: other").replace("A1000001", "D4")
    agent = agent_for(tree.root, ZIGBEE, other, api=api)
    scan(agent)
    tree.path(f"{FIRST}/serial").write_text("D4\n")
    assert [item.healthy for item in agent.discover() if isinstance(item, Device)] == health


def test_a_change_of_driver_is_not_called_an_unplug(tree):
    agent = agent_for(tree.root, "{name: x, groups: [{match: {bus: usb, driver: ftdi_sio}}]}")
    scan(agent)
    tree.path(f"{FIRST}/1-1:1.0/driver").unlink()
    assert scan(agent)["1-1"].reason == "it no longer matches: its driver is none"


def test_nodes_are_looked_up_again_at_allocation(tree):
    agent = agent_for(tree.root, ZIGBEE)
    stale = scan(agent)["1-1"]
    tree.become("unplugged")
    with pytest.raises(TemporaryError, match="not plugged in"):
        allocate(agent, stale)
    tree.become("replugged")
    assert given(allocate(agent, stale)) == {"/dev/zigbee": "/dev/ttyUSB2"}


def test_an_old_path_never_leads_to_the_stick_that_took_it_over(tree):
    agent = agent_for(
        tree.root, f"{{name: x, env: {{TTY: '{{path}}'}}, groups: [{{{BY_SERIAL}}}]}}"
    )
    stale = scan(agent)["A1000001"]
    tree.become("replugged")
    edits = allocate(agent, stale)
    assert given(edits) == {"/dev/ttyUSB0": "/dev/ttyUSB2", "/dev/ttyUSB2": "/dev/ttyUSB2"}
    assert edits.env == {"TTY": "/dev/ttyUSB2"}


def test_a_claim_that_outlives_its_hardware_gets_no_old_node(tree):
    recorded = scan(agent_for(tree.root, ZIGBEE, api="dra"))["1-1"]
    tree.become("unplugged")
    restarted = agent_for(tree.root, ZIGBEE, api="dra")
    scan(restarted)
    with pytest.raises(TemporaryError):
        allocate(restarted, recorded)


def test_identity_by_serial_needs_serials_that_differ(tree, caplog):
    tree.path(f"{FIRST}/serial").write_text("B2000002\n")
    assert (
        "1-1 and 1-2.3 have the same serial" in scan_group(tree.root, BY_SERIAL)["B2000002"].reason
    )
    tree.path(f"{FIRST}/serial").write_text("B2000002#1\n")
    assert len(scan_group(tree.root, f"count: 2, {BY_SERIAL}")) == 4
    tree.path(f"{FIRST}/serial").unlink()
    assert list(scan_group(tree.root, BY_SERIAL)) == ["B2000002"]
    assert "has no serial number" in caplog.text


def test_a_devices_text_stays_text(tree):
    tree.path(f"{FIRST}/serial").write_bytes(b' a "b"\n{port}\xff' + "é".encode() * 40 + b"\n")
    group = "match: {bus: usb, port: 1-1}"
    device = scan_group(tree.root, group, "api: dra, env: {S: '{serial}'},")["1-1"]
    assert device.env["S"] == ' a "b"\n{port}\\xff' + "é" * 40
    assert device.attributes["serial"] == ' a "b"\n{port}\\xff' + "é" * 23


def test_an_iommu_group_is_one_device_and_healthy_once_viable(tree):
    both = "[{bus: pci, vendor: 1af4}, {bus: pci, class: 0403}]"
    agent = agent_for(tree.root, GPU % both)
    assert "0000:81:00.0 is bound to virtio-pci" in scan(agent)["0000:81:00.0"].reason
    tree.become("vfio-partial")
    reason = scan(agent)["0000:81:00.0"].reason
    assert "group 6 is not viable: 0000:81:00.1 is bound to snd_hda_intel" in reason
    tree.become("vfio")
    (gpu,) = scan(agent).values()
    assert (gpu.healthy, gpu.numa, gpu.resource) == (True, 1, "example.com/GPU_0")
    edits = allocate(agent, gpu)
    assert (list(given(edits)), edits.env) == (["/dev/vfio/6", "/dev/vfio/vfio"], {"PCI": gpu.id})


def test_a_group_keeps_its_id_in_whichever_order_its_functions_are_bound(scratch):
    tree = Tree(scratch, "vfio")
    tree.path("/sys/bus/pci/devices/0000:81:00.0/driver").unlink()
    devices = scan(agent_for(tree.root, GPU % "{bus: pci, driver: vfio-pci}"))
    assert list(devices) == ["0000:81:00.0"]
    assert "bound to no driver" in devices["0000:81:00.0"].reason


def test_without_an_iommu(tree):
    tree.path("/sys/bus/pci/devices/0000:81:00.0/iommu_group").unlink()
    (gpu,) = scan(agent_for(tree.root, GPU % "{bus: pci, vendor: 1af4}")).values()
    assert "intel_iommu=on" in gpu.reason


def test_iommufd_nodes_are_given_where_present(scratch):
    # Debian's kernels are built without iommufd, so its files are added to the captured tree.
    tree = Tree(scratch, "vfio")
    own = tree.path("/sys/bus/pci/devices/0000:81:00.0/vfio-dev/vfio0")
    (own / "dev").write_text("511:0\n")
    (own / "uevent").write_text("MAJOR=511\nMINOR=0\nDEVNAME=vfio/devices/vfio0\n")
    (own / "subsystem").symlink_to("../../../../../../class/vfio-dev")
    touch(tree.root, "/dev/iommu", "/dev/vfio/devices/vfio0")
    (gpu,) = scan(agent_for(tree.root, GPU % "{bus: pci, vendor: 1af4}")).values()
    assert list(given(gpu))[2:] == ["/dev/vfio/devices/vfio0", "/dev/iommu"]


def test_two_resources_cannot_split_an_iommu_group(scratch, caplog):
    audio = "{name: audio, groups: [{match: {bus: pci, class: 0403}, expose: {subsystem: vfio}}]}"
    agent = agent_for(Tree(scratch, "vfio").root, GPU % "{bus: pci, vendor: 1af4}", audio)
    assert list(scan(agent)) == ["0000:81:00.0"]
    assert "0000:81:00.1 is left out: example.com/GPU_0 offers it already" in caplog.text


@pytest.mark.parametrize(
    "group",
    [
        "paths: [{path: /dev/ttyUSB0}]",
        "paths: [{path: /dev/by-id}]",
        "paths: [{path: /dev/bus/usb}]",
        "usb: [{vendor: 0403, product: 6001, serial: A1000001}]",
        "match: {bus: usb, port: 1-1}",
    ],
)
def test_a_device_matched_under_both_apis_is_withheld(tree, caplog, group):
    tree.path("/dev/by-id").symlink_to("ttyUSB0")
    other = f"{{name: other, api: dra, groups: [{{{group}}}, {{paths: [{{path: /dev/fuse}}]}}]}}"
    devices = scan(agent_for(tree.root, ZIGBEE, other))
    assert [given(device) for device in devices.values()] == [{"/dev/fuse": "/dev/fuse"}]
    assert "devic.es/other offers it too, through the other API" in caplog.text


def test_under_dra_a_device_belongs_to_the_first_resource(booted):
    rest = f"{{name: rest, groups: [{{match: {STICK}}}]}}"
    devices = scan(agent_for(booted.root, ZIGBEE, rest, api="dra"))
    assert {i: d.resource for i, d in devices.items()} == {
        "1-1": "devic.es/zigbee",
        "1-2.3": "devic.es/rest",
    }


def test_a_device_that_leaves_in_mid_scan_is_absent(tree):
    (stick,) = (h for h in sysfs.devices(tree.root, "usb") if h.name == "1-1")
    shutil.rmtree(stick.directories[0])
    assert sysfs.nodes(tree.root, stick) == {}
    assert "1-1" not in [hardware.name for hardware in sysfs.devices(tree.root, "usb")]


def test_whatever_sysfs_holds_a_scan_succeeds(scratch):
    tree = Tree(scratch, "vfio")
    files = sorted(p for p in tree.path("/sys").rglob("*") if p.is_file() and not p.is_symlink())
    files = [path for path in files if "/1-1/" in str(path) or "81:00" in str(path)]
    sticks = f"{{name: s, env: {{S: '{{serial}}'}}, groups: [{{{BY_SERIAL}}}]}}"
    content = st.binary(max_size=9) | st.text(max_size=200).map(lambda t: f"DEVNAME={t}".encode())

    @settings(max_examples=40)
    @for_all(st.dictionaries(st.sampled_from(files), content, max_size=4))
    def check(damage):
        originals = {path: path.read_bytes() for path in damage}
        for path, data in damage.items():
            path.write_bytes(data)
        try:
            agent = agent_for(tree.root, sticks, GPU % "{bus: pci, driver: vfio-pci}", api="dra")
            assert scan(agent)["B2000002"].healthy
        finally:
            for path, data in originals.items():
                path.write_bytes(data)

    check()


def test_the_node_does_not_wait_for_ever_for_a_device_that_is_away(tree):
    agent = agent_for(tree.root, ZIGBEE)
    stale = scan(agent)["1-1"]
    tree.become("unplugged")
    errors = []
    for _ in range(10):
        with pytest.raises(PrepareError) as caught:
            allocate(agent, stale)
        errors.append(caught.type)
    assert errors == [*[TemporaryError] * 8, PrepareError, TemporaryError]
