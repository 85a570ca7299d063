"""`paths` and `usb` groups must behave as in generic-device-plugin."""

import json
import os

import pytest

from nodeplug import DeviceNode, Mount, Resource
from tests.agent.support import SHIPPED, agent_for, allocate, given, scan, scan_group, touch


def host_paths(devices):
    return [[node.host_path for node in device.nodes] for device in devices.values()]


def test_shipped_resources_have_the_same_ids(tmp_path):
    touch(tmp_path, "/dev/fuse", "/dev/snd/controlC0", "/dev/snd/pcmC0D0c", "/dev/snd/controlC1")
    agent = agent_for(tmp_path, *map(json.dumps, SHIPPED))
    devices = scan(agent)
    assert devices["a68db766f638034740111848aafee2d2dcd6b642"].nodes == (
        DeviceNode("/dev/fuse", permissions="mrw"),
    )
    assert devices["bd6ee27a4355ad16a10fab1ffbeb436b0d07000f"].resource == "devic.es/fuse"
    assert devices["8e312365c4c43caed695c0e3bad2b52cb3dd6fa4"].resource == "devic.es/capture"
    assert len(devices) == 10 + 10 + 1
    assert Resource("devic.es/video", api="device-plugin") in list(agent.discover())


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("{path: /a*}", [["/a1"], ["/a10"], ["/a2"]]),
        ("{path: /a*}, {path: /b*}", [["/a1", "/b1"], ["/a10", "/b2"]]),
        ("{path: /a*}, {path: /c}", [["/a1", "/c"]]),
        ("{path: /a*}, {path: /c, limit: 0}", [["/a1", "/c"]]),
        ("{path: /a*}, {path: /c, limit: 2}", [["/a1", "/c"], ["/a10", "/c"]]),
        ("{path: /a*}, {path: /b*, limit: 9}", [["/a1", "/b1"], ["/a10", "/b2"], ["/a2", "/b1"]]),
        ("{path: /c, limit: 9}", [["/c"]]),
        ("{path: /c}, {path: /none}", []),
        ("{path: /c}, {path: /none, optional: true}", [["/c"]]),
        ("{path: /none, optional: true}", []),
        ("{path: ' //c/ '}", [["/c"]]),
        ("{path: /c, type: '', mountPath: ''}", [["/c"]]),
        ("{path: /a*, all: true}", [["/a1", "/a10", "/a2"]]),
        ("{path: /c*, all: true}, {path: /b*}", [["/c", "/b1"], ["/c", "/b2"]]),
        ("{path: /none*, all: true}", []),
    ],
)
def test_pairing(tmp_path, paths, expected):
    touch(tmp_path, "/a1", "/a2", "/a10", "/b1", "/b2", "/c")
    assert host_paths(scan_group(tmp_path, f"paths: [{paths}]")) == expected


def test_a_rescan_that_finds_the_same_paths_builds_nothing_again(tmp_path, monkeypatch):
    touch(tmp_path, "/a1", "/a2")
    agent = agent_for(tmp_path, "{name: x, groups: [{paths: [{path: /a*}]}]}")
    before = scan(agent)
    with monkeypatch.context() as patch:
        patch.delattr("nodeplug.agent.discovery.paths.place_node")
        assert scan(agent) == scan(agent) == before
    (tmp_path / "a2").rename(tmp_path / "a3")
    assert host_paths(scan(agent)) == [["/a1"], ["/a3"]]


def test_a_device_of_all_matches_keeps_its_id(tmp_path):
    touch(tmp_path, "/a1")
    before = scan_group(tmp_path, "paths: [{path: /a*, all: true}]")
    touch(tmp_path, "/a0")
    after = scan_group(tmp_path, "paths: [{path: /a*, all: true}]")
    assert before.keys() == after.keys()
    assert host_paths(after) == [["/a0", "/a1"]]


def test_placement_and_env(tmp_path):
    touch(tmp_path, "/dev/a", "/lib/b")
    (device,) = scan_group(
        tmp_path,
        "paths: [{path: /dev/?, mountPath: /in/, permissions: r},"
        " {path: /lib/b, type: Mount, mountPath: /c, readOnly: true}]",
        "env: {AT: '{{{containerPath}}} {path} {a.b}'},",
    ).values()
    assert device.nodes == (DeviceNode("/dev/a", "/in/a", permissions="r"),)
    assert device.mounts == (Mount("/lib/b", "/c", read_only=True),)
    assert device.env == {"AT": "{/in/a} /dev/a {a.b}"}


def test_of_overlapping_groups_the_later_wins_each_id(tmp_path):
    touch(tmp_path, "/a")
    devices = scan_group(
        tmp_path, "count: 3, paths: [{path: /a}]}, {count: 2, paths: [{path: /a, mountPath: /b}]"
    )
    assert sorted(next(iter(given(device))) for device in devices.values()) == ["/a", "/b", "/b"]


def test_a_name_that_is_not_utf8_costs_only_itself(tmp_path, caplog):
    touch(tmp_path, "/a1", os.fsdecode(b"/a\xff"))
    assert host_paths(scan_group(tmp_path, "paths: [{path: /a*}]")) == [["/a1"]]
    assert r"/a\xff is left out" in caplog.text


def test_devices_past_the_limit_are_left_out_and_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("nodeplug.agent.discovery.scan.MAX_DEVICES", 10)
    touch(tmp_path, "/a1", "/a2", "/a3")
    assert len(scan_group(tmp_path, "count: 4, paths: [{path: /a*}]")) == 8
    assert "more than 10 devices" in caplog.text


def test_a_usb_group_is_one_device_of_all_matches(booted):
    usb = "usb: [{vendor: 0403, product: 6001}, {vendor: dead, product: beef}], count: 2"
    devices = scan_group(booted.root, usb)
    assert host_paths(devices) == [["/dev/bus/usb/001/002", "/dev/bus/usb/001/005"]] * 2
    assert {node.permissions for device in devices.values() for node in device.nodes} == {"rw"}


def test_a_usb_device_has_the_same_id(tree):
    tree.path("/sys/bus/usb/devices/1-1/busnum").write_text("3\n")
    tree.path("/sys/bus/usb/devices/1-1/devnum").write_text("14\n")
    agent = agent_for(
        tree.root, "{name: x, groups: [{usb: [{vendor: 0403, product: 6001, serial: A1000001}]}]}"
    )
    device = scan(agent)["b2ec54a5efda0370096e2d20258d35c2319b5634"]
    assert given(allocate(agent, device)) == {"/dev/bus/usb/003/014": "/dev/bus/usb/003/014"}
    tree.become("unplugged")
    assert scan(agent) == {}


def test_the_usual_devices_or_else_a_stand_in(booted, tmp_path):
    resources = {device.resource for device in scan(agent_for(booted.root, usual=True)).values()}
    assert resources == {"devic.es/fuse", "devic.es/serial"}
    touch(tmp_path, "/dev/zero")
    assert host_paths(scan(agent_for(tmp_path, usual=True)))[0] == ["/dev/zero"]
