"""Devices that would give a pod more than was written, or something that it cannot use."""

import json

import pytest

from nodeplug import TemporaryError
from tests.agent.support import agent_for, allocate, given, make, scan, scan_group, touch

AMD = "match: {bus: pci, driver: amdgpu}"
VFIO = "match: {bus: pci, product: 2204}, expose: {subsystem: vfio}"


def reasons(devices):
    assert all(device.healthy == (not device.reason) for device in devices.values())
    return [device.reason for device in devices.values()]


@pytest.mark.parametrize("group", [VFIO, "paths: {path: /dev/vfio/n*}", "paths: {path: /dev/vfio}"])
def test_vfio_without_an_iommu_must_be_asked_for(server, group):
    (server / "dev/vfio/9").rename(server / "dev/vfio/noiommu-9")
    (reason,) = reasons(scan_group(server, group))
    assert "all of the host's memory" in reason
    assert "'noIommu: true' to the group at --device:1" in reason
    assert reasons(scan_group(server, f"{group}, noIommu: true")) == [""]


def test_an_iommu_that_is_lost_after_the_scan_is_noticed_at_allocation(server):
    agent = agent_for(server, f"{{name: x, groups: [{{{VFIO}}}]}}")
    (device,) = scan(agent).values()
    (server / "dev/vfio/9").rename(server / "dev/vfio/noiommu-9")
    with pytest.raises(TemporaryError, match="all of the host's memory"):
        allocate(agent, device)


@pytest.mark.parametrize(
    "group",
    [
        AMD + ", expose: {subsystem: drm, name: renderD*, mountPath: /dev/dri/renderD128}",
        "paths: {path: '/dev/dri/renderD12?', mountPath: /dev/dri/renderD128}",
        "paths: {path: /dev/dri/by-path/*, mountPath: /dev/dri/renderD128}",
    ],
)
def test_a_drm_node_keeps_its_number(server, group):
    make(server, {f"dev/dri/by-path/{n}-render": f"-> ../renderD{n}" for n in (128, 129)})
    same, other = reasons(scan_group(server, group))
    assert same == ""
    assert "gets /dev/dri/renderD129 as /dev/dri/renderD128" in other
    assert "remove the mountPath at --device:1" in other


def test_a_drm_node_may_have_a_second_name(server):
    node = "path: /dev/dri/renderD129"
    group = f"paths: [{{{node}}}, {{{node}, mountPath: /dev/dri/renderD128}}]"
    assert reasons(scan_group(server, group)) == [""]


def test_a_node_under_the_name_of_another_kind(server):
    group = AMD + ", expose: {subsystem: drm, mountPath: /gpu/renderD128}"
    reason, _ = reasons(scan_group(server, group))
    assert "gets /dev/dri/card0 under the name /gpu/renderD128" in reason
    assert "add name: 'renderD*'" in reason


def test_a_card_that_gives_a_container_nothing(server):
    for match in AMD, "match: {bus: pci, product: 2204}":
        assert "a container would get nothing" in reasons(scan_group(server, match))[0]
    assert not any(reasons(scan_group(server, AMD, "env: {A: '{address}'},")))
    assert reasons(scan_group(server, "match: {bus: pci, driver: mlx5_core}")) == [""] * 8


def offered(root, counts):
    entries = [
        {"name": name, "groups": [{"count": count, "paths": [{"path": f"/{name}*"}]}]}
        for name, count in counts.items()
    ]
    found = [d for d in agent_for(root, json.dumps(entries)).discover() if hasattr(d, "nodes")]
    return {name: sum(next(iter(given(d)))[1] == name for d in found) for name in counts}


def test_the_largest_resource_gives_way_to_the_limit_on_all_devices(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("nodeplug.agent.discovery.scan.MAX_NODE_DEVICES", 20)
    touch(tmp_path, "/a1", "/a2", "/a3", "/b1", "/b2", "/c1")
    assert offered(tmp_path, {"a": 6, "b": 5, "c": 1}) == {"a": 6, "b": 10, "c": 1}
    assert caplog.text.count("the node has more than 20 devices") == 1


def test_the_search_stops_at_the_limit_on_all_devices(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("nodeplug.agent.discovery.scan.MAX_NODE_DEVICES", 4)
    touch(tmp_path, "/a1", "/a2", "/a3", "/b1", "/b2", "/c1")
    assert offered(tmp_path, {"a": 1, "b": 1, "c": 1}) == {"a": 3, "b": 1, "c": 0}
    assert caplog.text.count("the node has more than 4 devices") == 2
