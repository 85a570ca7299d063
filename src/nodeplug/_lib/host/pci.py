"""The attributes by which Kubernetes relates the devices of different drivers."""

import os
import re
from pathlib import Path

from nodeplug._lib.host.files import resolve, under
from nodeplug.errors import DriverError

_STANDARD = "resource.kubernetes.io/"
# lspci leaves out a domain of zero, and NVML pads it to eight digits.
_ADDRESS = r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])"


def pci_attributes(address: str, host_root: str | os.PathLike[str] = "/") -> dict[str, str | int]:
    """The standard `pciBusID`, `pcieRoot` and `numaNode` of a PCI function, for `attributes`.

    Those that the hardware does not have are left out. In a driver, pass `self.host_root`.
    Raises DriverError if there is no such function.
    """
    if not (parts := re.fullmatch(_ADDRESS, str(address).strip().lower())):
        raise DriverError(f"{address!r} is not a PCI address", "write it like 0000:3b:00.0")
    address, root = f"{int(parts[1] or '0', 16):04x}:{parts[2]}", Path(host_root)
    listed = f"/sys/bus/pci/devices/{address}"
    directory = resolve(root, listed)
    if not under(root, directory).is_dir():
        raise DriverError(f"there is no {under(root, listed)}", "give an address that lspci lists")
    attributes: dict[str, str | int] = {f"{_STANDARD}pciBusID": address}
    if complex_ := re.match("/sys/devices/(pci[^/]+)/", directory):
        attributes[f"{_STANDARD}pcieRoot"] = complex_[1]
    try:
        numa = under(root, f"{directory}/numa_node").read_bytes().strip()
    except FileNotFoundError:  # a kernel without NUMA
        return attributes
    if numa.isdigit():  # not -1
        attributes[f"{_STANDARD}numaNode"] = int(numa)
    return attributes
