"""USB and PCI devices, as sysfs shows them.

Hardware can leave between any two reads, so whatever cannot be read counts as absent.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nodeplug.model.text import encodable

_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_USB_DEVICE = re.compile(r"usb[0-9]+|[0-9]+-[0-9.]+")
_PAGE = 4096  # the most that an attribute holds


@dataclass(frozen=True, slots=True)
class Hardware:
    """A USB device or a PCI function.

    name: the USB port or the PCI address.
    classes, drivers: for USB, those of the interfaces, in order. A class is six hex digits.
    usb_node: the raw node under /dev/bus/usb.
    """

    bus: str
    name: str
    directory: str
    vendor: str
    product: str
    classes: tuple[str, ...]
    drivers: tuple[str, ...]
    numa: int | None
    serial: str = ""
    title: str = ""
    usb_node: str = ""
    iommu_group: str = ""


def devices(root: Path, bus: str) -> list[Hardware]:
    """Every device on the bus "usb" or "pci", in natural order."""
    names = sorted(_list(f"{root}/sys/bus/{bus}/devices"), key=_natural if bus == "usb" else str)
    return [hardware for name in names if (hardware := device(root, bus, name))]


def device(root: Path, bus: str, name: str) -> Hardware | None:
    """The device that is at a USB port or a PCI address now."""
    if not (_USB_DEVICE if bus == "usb" else _PCI_ADDRESS).fullmatch(name):
        return None
    directory = os.path.realpath(f"{root}/sys/bus/{bus}/devices/{name}")
    return _usb(name, directory) if bus == "usb" else _pci(name, directory)


def nodes(hardware: Hardware) -> dict[str, list[str]]:
    """The device's nodes under /dev by subsystem, in the order of its interfaces."""
    found: dict[str, list[str]] = {}
    for directory in _own_directories(hardware):
        if name := re.search(r"^DEVNAME=(.+)$", _read(directory, "uevent"), re.MULTILINE):
            found.setdefault(_link(directory, "subsystem"), []).append(f"/dev/{name[1]}")
    return found


def iommu_group(root: Path, number: str) -> list[Hardware]:
    """The PCI functions that the IOMMU cannot isolate from each other."""
    names = sorted(_list(f"{root}/sys/kernel/iommu_groups/{number}/devices"))
    return [hardware for name in names if (hardware := device(root, "pci", name))]


def _usb(name: str, directory: str) -> Hardware | None:
    vendor, product = _hex(directory, "idVendor", 4), _hex(directory, "idProduct", 4)
    bus_number, number = _number(directory, "busnum"), _number(directory, "devnum")
    if not vendor or not product or bus_number is None or number is None:
        return None
    children = sorted(_list(directory), key=_natural)
    interfaces = [f"{directory}/{child}" for child in children if ":" in child]
    classes = [_usb_class(interface, "bInterface") for interface in interfaces]
    if not (own := _usb_class(directory, "bDevice")).startswith("00"):  # 00: "see the interfaces"
        classes.append(own)
    # A USB device has no NUMA node of its own, but its controller has.
    controllers = (path for path in Path(directory).parents if _PCI_ADDRESS.fullmatch(path.name))
    controller = next(controllers, None)
    return Hardware(
        "usb",
        name,
        directory,
        vendor,
        product,
        classes=_distinct(classes),
        drivers=_distinct([_link(interface, "driver") for interface in interfaces]),
        numa=_number(str(controller), "numa_node") if controller else None,
        serial=_read(directory, "serial"),
        title=_read(directory, "product"),
        usb_node=f"/dev/bus/usb/{bus_number:03}/{number:03}",
    )


def _usb_class(directory: str, prefix: str) -> str:
    return "".join(_hex(directory, prefix + part, 2) for part in ("Class", "SubClass", "Protocol"))


def _pci(name: str, directory: str) -> Hardware | None:
    vendor, product = _hex(directory, "vendor", 4), _hex(directory, "device", 4)
    if not vendor or not product:
        return None
    group = _link(directory, "iommu_group")
    return Hardware(
        "pci",
        name,
        directory,
        vendor,
        product,
        classes=_distinct([_hex(directory, "class", 6)]),
        drivers=_distinct([_link(directory, "driver")]),
        numa=_number(directory, "numa_node"),
        iommu_group=group if re.fullmatch("[0-9]{1,9}", group) else "",
    )


def _own_directories(hardware: Hardware) -> Iterator[str]:
    """Those with a node, but not of the devices behind a hub or a bridge."""
    pending = [hardware.directory]
    while pending:
        directory = pending.pop()
        try:
            with os.scandir(directory) as scan:
                entries = {entry.name: entry.is_dir(follow_symlinks=False) for entry in scan}
        except OSError:
            continue
        if "dev" in entries:
            yield directory
        children = [
            name
            for name, is_directory in entries.items()
            if is_directory and not _USB_DEVICE.fullmatch(name) and not _PCI_ADDRESS.fullmatch(name)
        ]
        pending += (f"{directory}/{name}" for name in sorted(children, key=_natural, reverse=True))


def _read(directory: str, name: str) -> str:
    try:
        with open(f"{directory}/{name}", "rb", buffering=0) as file:
            data = file.read(_PAGE)
    except OSError:
        return ""
    return data.removesuffix(b"\n").replace(b"\0", b"\\x00").decode(errors="backslashreplace")


def _hex(directory: str, name: str, digits: int) -> str:
    text = _read(directory, name).strip().lower().removeprefix("0x")
    return text if re.fullmatch(f"[0-9a-f]{{{digits}}}", text) else ""


def _number(directory: str, name: str) -> int | None:
    text = _read(directory, name).strip()
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else None


def _link(directory: str, name: str) -> str:
    try:
        return encodable(os.path.basename(os.readlink(f"{directory}/{name}")))
    except OSError:
        return ""


def _list(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def _distinct(values: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, values)))


def _natural(name: str) -> str:
    """A sort key that puts ttyUSB2 before ttyUSB10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(10), name)
