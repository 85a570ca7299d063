import json
import zlib

import msgspec
import pytest

from nodeplug._lib.kube import checkpoints


def claim_file(claims, damage=0):
    data = json.dumps({"kind": "DRACheckpoint", "ClaimInfoStateList": claims})
    return json.dumps({"Data": data, "Checksum": zlib.crc32(data.encode()) + damage}).encode()


def test_a_device_on_two_numa_nodes_is_held_once():
    entry = {
        "PodUID": "p",
        "ContainerName": "main",
        "ResourceName": "a.io/b",
        "DeviceIDs": {"-1": ["y"], "0": ["x"], "1": ["x"]},
        "AllocResp": "YWI=",
    }
    file = json.dumps({"Data": {"PodDeviceEntries": [entry]}, "Checksum": 7}).encode()
    (held,) = checkpoints.decode_devices(file).data.pod_device_entries
    assert (held.pod_uid, held.ids, held.response) == ("p", ["x", "y"], b"ab")
    assert held.by_numa_node[checkpoints.NO_NUMA_NODE] == ["y"]


def test_what_go_writes_as_null_is_empty():
    file = b'{"Data":{"PodDeviceEntries":null,"RegisteredDevices":{}},"Checksum":1}'
    assert checkpoints.decode_devices(file).data.pod_device_entries == []
    assert checkpoints.decode_claims(claim_file(None)) == []
    drivers = {"a.io": {"Devices": None}, "b.io": {"Devices": [{"CDIDeviceIDs": None}]}}
    claim = {"ClaimName": "c", "Namespace": "n", "PodUIDs": None, "DriverState": drivers}
    (held,) = checkpoints.decode_claims(claim_file([claim]))
    assert (held.pods, held.drivers["a.io"].devices) == ({}, [])
    assert held.drivers["b.io"].devices[0].cdi_device_ids == []


def test_a_file_that_is_not_understood_is_not_taken_for_an_empty_one():
    assert checkpoints.decode_claims(b'{"version":"v1","entries":[],"checksum":1}') is None
    with pytest.raises(checkpoints.ChecksumError):
        checkpoints.decode_claims(claim_file([], damage=1))
    with pytest.raises(msgspec.ValidationError, match="Data"):
        checkpoints.decode_devices(b"{}")
    with pytest.raises(json.JSONDecodeError):
        checkpoints.decode_devices(b'{"Data": {"Pod')
