import pytest

from nodeplug import DriverError, pci_attributes


def add_function(root, address, parent="pci0000:3a/0000:3a:00.0", numa="1\n"):
    """As the kernel lays it out. Returns the function's directory."""
    directory, listing = root / "sys/devices" / parent / address, root / "sys/bus/pci/devices"
    directory.mkdir(parents=True)
    listing.mkdir(parents=True, exist_ok=True)
    (listing / address).symlink_to(f"../../../devices/{parent}/{address}")
    if numa:
        (directory / "numa_node").write_text(numa)
    return directory


def short(attributes):
    assert all(name.startswith("resource.kubernetes.io/") for name in attributes)
    return {name.partition("/")[2]: value for name, value in attributes.items()}


@pytest.mark.parametrize("spelling", ["0000:3b:00.0", "3b:00.0", "00000000:3B:00.0\n"])
def test_all_three_for_each_usual_spelling(tmp_path, spelling):
    add_function(tmp_path, "0000:3b:00.0")
    expected = {"pciBusID": "0000:3b:00.0", "pcieRoot": "pci0000:3a", "numaNode": 1}
    assert short(pci_attributes(spelling, tmp_path)) == expected


@pytest.mark.parametrize("numa", ["-1\n", None])
def test_what_the_hardware_lacks_is_left_out(tmp_path, numa):
    add_function(tmp_path, "10000:01:00.0", "platform/pcie/pci10000:00", numa)
    assert short(pci_attributes("10000:01:00.0", tmp_path)) == {"pciBusID": "10000:01:00.0"}


@pytest.mark.parametrize(
    ("address", "complaint"), [("../..", "not a PCI address"), ("3b:00.1", "there is no /")]
)
def test_a_wrong_address_is_an_error(tmp_path, address, complaint):
    with pytest.raises(DriverError, match=complaint):
        pci_attributes(address, tmp_path)
