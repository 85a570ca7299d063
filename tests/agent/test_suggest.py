"""What `scan --suggest` writes is safe to deploy as it is."""

import re

import pytest

from nodeplug import ConfigError
from nodeplug.agent.suggest import suggest
from tests.agent.support import agent_for, given, make, scan, touch


def plug(root, port, *nodes, code="ff", driver=""):
    directory = f"sys/bus/usb/devices/{port}"
    files = {"idVendor": "1234", "idProduct": "5678", "busnum": "1", "devnum": port[-1]}
    files |= {f"{port}:1.0/bInterfaceClass": code, f"{port}:1.0/uevent": f"DRIVER={driver}"}
    files |= {f"{port}:1.0/{node.rpartition('/')[2]}": None for node in nodes}
    make(root, {f"{directory}/{name}": value for name, value in files.items()})
    touch(root, "/dev/fuse", f"/dev/bus/usb/001/00{port[-1]}", *(f"/dev/{n}" for n in nodes))


def offered(root, text, name="c.yaml"):
    """The container paths of each device but FUSE."""
    (root / name).write_text(text)
    devices = scan(agent_for(root, config=root / name)).values()
    return [list(given(device)) for device in devices if device.resource != "devic.es/fuse"]


def test_two_alike_sticks_do_not_get_one_path(tmp_path):
    plug(tmp_path, "1-1", "ttyUSB0")
    assert offered(tmp_path, suggest(tmp_path, None, None)) == [["/dev/tty-1234-5678"]]
    plug(tmp_path, "1-2", "ttyUSB1")
    assert offered(tmp_path, suggest(tmp_path, None, None)) == [["/dev/ttyUSB0"], ["/dev/ttyUSB1"]]


@pytest.mark.parametrize(
    ("nodes", "keywords"),
    [
        (["sda"], {}),
        (["input/event0", "hidraw0"], {}),
        (["hidraw0"], {}),
        ([], {"code": "08"}),
        ([], {"code": "03"}),
        ([], {"driver": "r8152"}),
    ],
)
def test_what_the_host_may_depend_on_is_commented_out(tmp_path, nodes, keywords):
    plug(tmp_path, "1-1", *nodes, **keywords)
    text = suggest(tmp_path, None, None)
    assert offered(tmp_path, text) == []
    assert offered(tmp_path, suggest(tmp_path, None, None, as_json=True), "c.json") == []
    uncommented = re.sub(r"(?m)^  # (?=[- ] )", "  ", text)
    paths = [f"/dev/{node}" for node in nodes or ["bus/usb/001/001"]]
    assert offered(tmp_path, uncommented) == [paths]


def test_a_camera_comes_without_its_button_and_its_card_reader(tmp_path):
    plug(tmp_path, "1-1", "video0", "input/event0", "sda")
    text = suggest(tmp_path, None, None)
    assert offered(tmp_path, text) == [["/dev/video0"]]
    assert "# Left out: input, block. " in text


def test_a_raw_device_that_the_host_does_not_use_is_offered(tmp_path):
    plug(tmp_path, "1-1")
    assert offered(tmp_path, suggest(tmp_path, None, None)) == [["/dev/bus/usb/001/001"]]


def test_json_has_no_comments_to_hold_the_only_device(tmp_path):
    plug(tmp_path, "1-1", "sda")
    (tmp_path / "dev/fuse").unlink()
    with pytest.raises(ConfigError, match="leave out --json"):
        suggest(tmp_path, None, None, as_json=True)
