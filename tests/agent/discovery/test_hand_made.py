"""Host trees as people make them for a test, with only what seems essential."""

import pytest

from tests.agent.support import given, make, scan_group, touch

STICK = "sys/bus/usb/devices/1-1"
PORT = f"{STICK}/1-1:1.0/ttyUSB0"
TTY = "match: {bus: usb, vendor: 0403}, expose: {subsystem: tty}"
USB = "usb: {vendor: 0403, product: 6001}"


def stick(directory=STICK, **more):
    files = {"idVendor": "0403", "idProduct": "6001", **more}
    return {f"{directory}/{name}": value for name, value in files.items()}


def function(address, driver, code="0x030200"):
    files = {
        "vendor": "0x10de",
        "device": "0x1b38",
        "class": code,
        "driver": f"-> ../../drivers/{driver}",
        "iommu_group": "-> ../../../../kernel/iommu_groups/7",
    }
    return {f"sys/bus/pci/devices/{address}/{name}": value for name, value in files.items()}


@pytest.mark.parametrize(
    "node",
    [
        {PORT: None},
        {f"{PORT}/tty/ttyUSB0": None},
        {f"{PORT}/tty/ttyUSB0/uevent": "DEVNAME=ttyUSB0"},
        {f"{PORT}/tty/ttyUSB0/dev": "188:0", f"{PORT}/tty/ttyUSB0/subsystem": "-> /sys/class/tty"},
        {f"{STICK}/tty/x/dev": "188:0", f"{STICK}/tty/x/uevent": "DEVNAME=/dev/ttyUSB0"},
        {f"{STICK}:1.0/ttyUSB0": None},
        {f"{STICK}/1-1:1.0": None, "sys/class/tty/ttyUSB0/device": f"-> /{STICK}/1-1:1.0"},
    ],
)
def test_a_node_is_found_however_it_is_shown(tmp_path, node):
    elsewhere = {f"{STICK}0:1.0/ttyUSB1": None, "sys/class/tty/ttyUSB2/device": "-> /sys"}
    touch(make(tmp_path, stick() | node | elsewhere), *(f"/dev/ttyUSB{n}" for n in range(3)))
    (device,) = scan_group(tmp_path, TTY).values()
    assert (device.healthy, given(device)) == (True, {"/dev/ttyUSB0": "/dev/ttyUSB0"})


@pytest.mark.parametrize(
    ("subsystem", "directory", "node"),
    [
        ("tty", "tty/ttyACM0", "/dev/ttyACM0"),
        ("video4linux", "video4linux/video2", "/dev/video2"),
        ("input", "input/input3/event5", "/dev/input/event5"),
        ("hidraw", "0003:0403:6001.0001/hidraw/hidraw1", "/dev/hidraw1"),
        ("sound", "sound/card1/pcmC1D0c", "/dev/snd/pcmC1D0c"),
        ("block", "host0/block/sdb", "/dev/sdb"),
    ],
)
def test_a_name_alone_gives_the_node(tmp_path, subsystem, directory, node):
    touch(make(tmp_path, stick() | {f"{STICK}/1-1:1.0/{directory}": None}), node)
    (device,) = scan_group(tmp_path, TTY.replace("tty", subsystem)).values()
    assert (device.healthy, given(device)) == (True, {node: node})


@pytest.mark.parametrize("start", ["../../..", "/sys", "{root}/sys"])
def test_links_may_be_relative_or_absolute(tmp_path, start):
    link = {"sys/bus/usb/devices/any-name": f"-> {start}/devices/a"}
    make(tmp_path, stick("sys/devices/a", busnum="3", devnum="14") | link)
    assert list(scan_group(tmp_path, USB)) == ["b2ec54a5efda0370096e2d20258d35c2319b5634"]


def test_only_the_raw_node_needs_the_devices_numbers(tmp_path, caplog):
    make(tmp_path, stick())
    assert scan_group(tmp_path, USB) == {}
    assert "is not offered" in caplog.text
    assert (
        "no busnum and devnum" in scan_group(tmp_path, "match: {bus: usb, port: 1-1}")["1-1"].reason
    )


def test_an_interface_beside_its_device_gives_class_and_driver(tmp_path):
    interface = {f"{STICK}:1.0/bInterfaceClass": "3", f"{STICK}:1.0/uevent": "DRIVER=usbhid"}
    make(tmp_path, stick() | interface)
    assert list(scan_group(tmp_path, "match: {bus: usb, class: 03, driver: usbhid}")) == ["1-1"]


def test_the_links_alone_show_that_an_iommu_group_is_not_viable(tmp_path):
    make(tmp_path, function("0000:01:00.0", "vfio-pci") | function("0000:01:00.1", "snd_hda_intel"))
    group = "match: {bus: pci, driver: vfio-pci}, expose: {subsystem: vfio}"
    assert (
        "0000:01:00.1 is bound to snd_hda_intel"
        in scan_group(tmp_path, group)["0000:01:00.0"].reason
    )


@pytest.mark.parametrize("code", ["0x030200", "0x30200", "0302"])
def test_a_gpu_gives_its_drm_nodes_and_not_its_sound_card(tmp_path, code):
    own = {
        f"sys/bus/pci/devices/0000:01:00.0/{name}": None for name in ("drm/card0", "sound/card1")
    }
    make(tmp_path, function("0000:01:00.0", "nouveau", code) | own)
    touch(tmp_path, "/dev/dri/card0", "/dev/dri/card1")
    (gpu,) = scan_group(
        tmp_path, "match: {bus: pci, class: 0302}, expose: {subsystem: drm}"
    ).values()
    assert (gpu.healthy, list(given(gpu))) == (True, ["/dev/dri/card0"])


def test_a_pci_match_may_give_only_variables(tmp_path, caplog):
    make(tmp_path, function("0000:01:00.0", "mlx5_core"))
    group = "match: {bus: pci, vendor: 10de}"
    (device,) = scan_group(tmp_path, group, "env: {AT: '{address}'},").values()
    assert (device.healthy, device.nodes, device.env) == (True, (), {"AT": "0000:01:00.0"})
    assert not caplog.text
    (device,) = scan_group(tmp_path, group).values()
    assert not device.healthy
    assert "gives a container nothing" in caplog.text
