import json

import pytest
from click.testing import CliRunner

from nodeplug.cli.main import main
from tests.agent.server import MDEV, UUIDS
from tests.agent.support import STICK, ZIGBEE, make
from tests.agent.trees import Tree


def run(root, *arguments, status=0):
    result = CliRunner().invoke(main, ["scan", "--host-root", root, *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result


def resources(root, *arguments):
    document = json.loads(run(root, "--json", *arguments).stdout)
    return {resource["name"]: resource for resource in document["resources"]}


def test_json_and_table(booted):
    resource = resources(booted.root, "--device", ZIGBEE, "--api", "dra")["devic.es/zigbee"]
    (device,) = resource["devices"]
    assert (resource["api"], device["id"], device["healthy"]) == ("dra", "1-1", True)
    assert device["nodes"] == [
        {"hostPath": "/dev/ttyUSB0", "containerPath": "/dev/zigbee", "permissions": "mrw"}
    ]
    assert (
        "1-1  healthy  /dev/ttyUSB0 as /dev/zigbee" in run(booted.root, "--device", ZIGBEE).stdout
    )


@pytest.mark.parametrize(
    ("group", "reason", "nearest"),
    [
        ("paths: {path: /dev/ttyUSB7}", "/dev/ttyUSB7 does not exist", "/dev/ttyUSB0"),
        ("paths: {path: /dev/ttyusb*}", "nothing in /dev matches ttyusb*", "/dev/ttyUSB0"),
        ("paths: {path: /dev/inputs/event*}", "/dev/inputs does not exist", "/dev/input"),
        (
            "match: {bus: usb, vendor: 46f4, product: 1, driver: uas}",
            "none of the 6 USB devices matches",
            "46f4:0001 at 2-4 (QEMU USB HARDDRIVE): driver is usb-storage",
        ),
    ],
)
def test_a_miss_says_why_and_what_is_near(booted, group, reason, nearest):
    arguments = ("--device", f"{{name: x, groups: [{{{group}}}]}}")
    (selector,) = resources(booted.root, *arguments)["devic.es/x"]["selectors"]
    assert (selector["matches"], selector["reason"], selector["nearest"][0]) == (
        [],
        reason,
        nearest,
    )
    assert f"{reason}\n    nearest: {nearest}\n" in run(booted.root, *arguments).stdout


def test_a_miss_of_the_manuals_one_stick(scratch):
    stick = "sys/bus/usb/devices/1-1"
    root = make(scratch, {f"{stick}/idVendor": "10c4", f"{stick}/idProduct": "ea60"})
    entry = "{name: x, groups: [{match: {bus: usb, product: ea61}}]}"
    (selector,) = resources(root, "--device", entry)["devic.es/x"]["selectors"]
    assert selector["reason"] == "the only USB device does not match"


def test_a_devices_text_cannot_drive_the_terminal(tree):
    for name in "serial", "product":
        tree.path(f"/sys/bus/usb/devices/1-1/{name}").write_bytes(b"[/red]\x1b[2J\n: \xff\n")
    entry = f"{{name: x, groups: [{{match: {STICK}, identity: serial}}]}}"
    for arguments in ("--device", entry), ("--suggest",):
        output = run(tree.root, *arguments).stdout
        assert "\x1b" not in output
        assert r"[/red]\x1b[2J\n: \xff" in output


@pytest.mark.parametrize(
    ("name", "flags"), [("c.yaml", []), ("c.yaml", ["--api", "dra"]), ("c.json", ["--json"])]
)
def test_a_suggestion_is_a_working_configuration(scratch, name, flags):
    root = Tree(scratch / "host", "vfio").root
    (scratch / name).write_text(run(root, "--suggest", "--domain", "a.test", *flags).stdout)
    assert run(root, "--config", scratch / name).stderr == ""
    found = resources(root, "--config", scratch / name)
    devices = [device for resource in found.values() for device in resource["devices"]]
    assert all(device["healthy"] for device in devices)
    assert {device["nodes"][0]["hostPath"] for device in devices} == {
        *("/dev/ttyUSB0", "/dev/ttyUSB1", "/dev/ttyUSB2"),
        *("/dev/snd/controlC0", "/dev/dri/card0", "/dev/vfio/6", "/dev/fuse"),
    }
    if "dra" not in flags:
        (gpu,) = found["a.test/vfio_1af4_1050"]["devices"]
        assert gpu["env"] == {"PCI_RESOURCE_A_TEST_VFIO_1AF4_1050": "0000:81:00.0"}


def test_products_that_share_a_chip_are_suggested_apart(tree, scratch):
    tree.path("/sys/bus/usb/devices/1-1/product").write_text("Zigbee stick\n")
    (scratch / "c.yaml").write_text(run(tree.root, "--suggest").stdout)
    found = resources(tree.root, "--config", scratch / "c.yaml")
    sticks = {n: [d["id"] for d in r["devices"]] for n, r in found.items() if "0403" in n}
    assert sticks == {
        "devic.es/zigbee-stick-0403-6001-at-1-1": ["1-1"],
        "devic.es/qemu-usb-serial-0403-6001-at-1-2.3": ["1-2.3"],
    }


def test_an_authors_driver_that_prints(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import nodeplug\n"
        "class Noisy(nodeplug.Driver):\n"
        "    name = 'a.test'\n"
        "    def discover(self):\n"
        "        print('looking')\n"
        "        facts = {'v': nodeplug.Version('1.0.0')}\n"
        "        yield nodeplug.Device('d', resource='r', attributes=facts)"
    )
    (device,) = resources(tmp_path, tmp_path / "noisy.py")["a.test/r"]["devices"]
    assert device["attributes"] == {"v": "1.0.0"}


def test_failures(tmp_path):
    bad = run(tmp_path, "--json", "--device", "{name: x, api: no}", status=1)
    assert (bad.stdout, "--device:1: api 'no'" in bad.stderr) == ("", True)
    assert "no device to suggest" in run(tmp_path, "--suggest", status=1).stderr
    assert "leave out" in run(tmp_path, "--suggest", "--device", ZIGBEE, status=2).stderr


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_a_suggestion_knows_a_servers_hardware(server, scratch, api):
    (path := scratch / "c.yaml").write_text(run(server, "--suggest", "--api", api).stdout)
    assert run(server, "--config", path).stderr == ""
    assert "0000:0a:00.0, with 0000:0a:00.1, which env can name" in path.read_text()
    found = {n.removeprefix("devic.es/"): r for n, r in resources(server, "--config", path).items()}
    assert not any(resource["notes"] for resource in found.values())
    assert all(d["healthy"] for resource in found.values() for d in resource["devices"])
    gives = {
        name.replace("_", "-"): [
            [*(node["hostPath"] for node in device["nodes"]), *device["cdiDevices"]][-1]
            for device in resource["devices"]
        ]
        for name, resource in found.items()
    }
    assert gives == {
        "nvidia-com-gpu": [f"nvidia.com/gpu={uuid}" for uuid in UUIDS],
        "drm-1002-744c": ["/dev/kfd"] * 2,
        "drm-8086-7d55": ["/dev/dri/renderD130"],
        "accel-8086-7d1d": ["/dev/accel/accel0"],
        "apex-1ac1-089a": ["/dev/apex_0"],
        "uio-8086-1533": ["/dev/uio0"],
        "vfio-10de-2204": ["/dev/vfio/vfio"],
        "vf-0000-3b-00-0-mlx5-core": ["/dev/infiniband/rdma_cm"] * 3,
        "vf-0000-3b-00-1-mlx5-core": ["/dev/infiniband/rdma_cm"] * 3,
        "mdev-grid-t4-1b": ["/dev/vfio/vfio"],
    }
    if api == "device-plugin":
        (mediated,) = found["mdev_grid_t4_1b"]["devices"]
        assert mediated["env"] == {"MDEV_PCI_RESOURCE_DEVIC_ES_MDEV_GRID_T4_1B": MDEV}


def test_cdi_aliases_and_misses_are_explained(server):
    entry = "{name: x, groups: [{cdi: ['nvidia.com/gpu=[0a]*', nvidia.com/gpus=*]}]}"
    hit, miss = resources(server, "--device", entry)["devic.es/x"]["selectors"]
    assert hit["matches"] == ["0", "all (left out: it overlaps 0)"]
    assert miss["nearest"] == ["nvidia.com/gpu=*"]
    assert run(server, "--device", entry).stdout.count("nvidia.com/gpu=0 (CDI)") == 1


def test_a_missed_parent_shows_the_virtual_functions_that_there_are(server):
    entry = "{name: x, groups: [{match: {bus: pci, parentInterface: eth0}}]}"
    (miss,) = resources(server, "--device", entry)["devic.es/x"]["selectors"]
    assert miss["nearest"][0].endswith("parentInterface is ens1f0")


def test_copies_share_a_row_under_dra(server):
    entry = "{name: x, api: dra, groups: [{count: 9, paths: [{path: /dev/kfd}]}]}"
    assert "and 8 alike" in run(server, "--device", entry).stdout
