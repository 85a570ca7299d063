from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeplug import Device, DeviceNode, DriverError, Edits, Mount, Resource, Timeouts, Version
from nodeplug._names import dra_name, is_dns_label, resource_name_problem
from nodeplug._text import encodable, printable
from nodeplug.model import merge


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Device(3, resource="a"), "Device.id is of type int"),
        (lambda: Device("", resource="a"), "non-empty"),
        (lambda: Device("a\udcff", resource="a"), "valid Unicode"),
        (lambda: Device("a", resource="a", nodes=["/dev/null"]), "device 'a': an item of nodes"),
        (lambda: Device("a", resource="a", nodes=DeviceNode("/x")), "a list of DeviceNode"),
        (lambda: Device("a", resource="a", attributes={"x": 1.5}), "is of type float"),
        (lambda: Device("a", resource="a", numa=-1), "numa is -1"),
        (lambda: DeviceNode("dev/null"), "absolute path"),
        (lambda: DeviceNode("/dev/null", permissions="rx"), "r, w and m"),
        (lambda: DeviceNode("/dev/null", mode="0666"), "unsigned int"),
        (lambda: Mount("/a", "b"), "absolute path"),
        (lambda: Edits(env={"A=B": "c"}), "cannot be an environment variable"),
        (lambda: Edits(cdi_devices="a/b=c"), "a list of str"),
        (lambda: Version("v1.2.3"), "not a semantic version"),
        (lambda: Version("1.02.3"), "not a semantic version"),
        (lambda: Resource("a", api="csi"), "Resource.api"),
        (lambda: Timeouts(allocate=0), "positive number"),
    ],
)
def test_a_mistake_is_reported_where_it_is_made(make, message):
    with pytest.raises(DriverError, match=message) as caught:
        make()
    assert caught.value.fix


def test_environment_values_are_not_shown():
    with pytest.raises(DriverError) as caught:
        Edits(env={"TOKEN": b"hunter2"})
    assert "hunter2" not in f"{caught.value} {Edits(env={'TOKEN': 'hunter2'})!r}"


def test_a_device_keeps_its_own_copy():
    attributes, dra = {"a": 1}, {"taints": [{"key": "a"}]}
    device = Device("a", resource="a", attributes=attributes, dra=dra)
    attributes["a"], dra["taints"][0]["key"] = 2, "b"
    assert (device.attributes, device.dra) == ({"a": 1}, {"taints": [{"key": "a"}]})


def test_paths_become_text_and_default_to_the_host_path():
    assert DeviceNode(Path("/dev/null")) == DeviceNode("/dev/null", "/dev/null")


def test_merge_joins_variables_and_lets_edits_win():
    shared = DeviceNode("/dev/ctl")
    devices = [
        Device(id_, resource="r", env={"IDS": id_, "SAME": "x", "OVER": id_}, nodes=[shared, node])
        for id_, node in (("a", DeviceNode("/dev/a")), ("b", DeviceNode("/dev/b")))
    ]
    fresh = DeviceNode("/dev/new", "/dev/b")
    merged = merge(devices, Edits(env={"OVER": "mine"}, nodes=[fresh]))
    assert merged.env == {"IDS": "a,b", "SAME": "x", "OVER": "mine"}
    assert merged.nodes == (shared, DeviceNode("/dev/a"), fresh)


@pytest.mark.parametrize(
    ("device_id", "name"),
    [
        ("gpu-0", "gpu-0"),
        ("0000:3b:00.0", "0000-3b-00-0-b4cf818e6e627d6d"),
        ("日本", "cf2abf0c5be326cb"),
    ],
)
def test_dra_names_never_change(device_id, name):
    assert dra_name(device_id) == name


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_id_has_a_dra_name_of_its_own(first, second):
    assert is_dns_label(dra_name(first * 9))
    assert (dra_name(first) == dra_name(second)) == (first == second)


@pytest.mark.parametrize("name", ["a.io/b", "nvidia.com/GP102GL_TESLA_P40", "a/b.c-d"])
def test_valid_resource_names(name):
    assert resource_name_problem(name) is None


@pytest.mark.parametrize(
    "name",
    ["gpu", "kubernetes.io/a", "x.kubernetes.io/a", "requests.a/b", "A.io/b", "a.io/", "a.io/b/c"],
)
def test_invalid_resource_names(name):
    assert resource_name_problem(name)


def test_foreign_text_stays_text():
    assert printable("é \x1b[2J\n\u202e\udcff") == "é \\x1b[2J\\n\\u202e\\xff"
    assert encodable("é\n\udcff") == "é\n\\xff"


def test_printing_a_value_shows_no_environment():
    env = {"TOKEN": "secret"}
    assert "secret" not in repr([Device("a", resource="a", env=env), Edits(env=env)])
