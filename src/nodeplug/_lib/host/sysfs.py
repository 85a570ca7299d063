"""USB, PCI and mediated devices, as sysfs shows them.

Hardware can leave between any two reads, so whatever cannot be read counts as absent. A tree
made by hand for a test may leave out what the kernel says twice, such as a node's `uevent`.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nodeplug._lib.host.files import entries, resolve, under
from nodeplug._text import encodable

_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_USB_DEVICE = re.compile(r"usb[0-9]+|[0-9]+-[0-9.]+")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PAGE = 4096  # the most that an attribute holds

# By subsystem: the kernel's names for its nodes, and their directory in /dev.
_NODES = {
    "tty": ("tty(USB|ACM)[0-9]+", ""),
    "video4linux": ("video[0-9]+", ""),
    "input": ("(event|mouse|js)[0-9]+", "input/"),
    "hidraw": ("hidraw[0-9]+", ""),
    "sound": ("(control|pcm|midi|hw)C[0-9]+(D[0-9]+[cp]?)?", "snd/"),
    "block": ("sd[a-z]+[0-9]*|sr[0-9]+", ""),
    "drm": ("(card|renderD)[0-9]+", "dri/"),
    "accel": ("accel[0-9]+", "accel/"),
    "apex": ("apex_[0-9]+", ""),
    "uio": ("uio[0-9]+", ""),
    "infiniband_verbs": ("uverbs[0-9]+", "infiniband/"),
    "vfio-dev": ("vfio[0-9]+", "vfio/devices/"),
}


@dataclass(frozen=True, slots=True)
class BusDevice:
    """A USB device, a PCI function or a mediated device.

    name: the USB port, the PCI address or the UUID.
    classes, drivers: for USB, those of the interfaces, in order. A class is six hex digits.
    directories: its own, and those of interfaces that are beside it instead of in it.
    usb_node: the raw node under /dev/bus/usb.
    parent: what a virtual function or a mediated device is a part of.
    vf: a virtual function's number in its parent.
    types: a mediated device's type: its ID, and then its name.
    """

    bus: str
    name: str
    directories: tuple[str, ...]
    vendor: str
    product: str
    classes: tuple[str, ...]
    drivers: tuple[str, ...]
    numa: int | None
    serial: str = ""
    title: str = ""
    usb_node: str = ""
    iommu_group: str = ""
    parent: str = ""
    parent_interfaces: tuple[str, ...] = ()
    vf: int | None = None
    types: tuple[str, ...] = ()

    @property
    def pci_function(self) -> str:
        """Its own address, or that of its controller or parent; empty if it has none."""
        path = self.name if self.bus == "pci" else self.directories[0]
        return next((part for part in path.split("/")[::-1] if _PCI_ADDRESS.fullmatch(part)), "")


def devices(root: Path, bus: str) -> list[BusDevice]:
    """Every device on the bus "usb", "pci" or "mdev", in natural order."""
    listing = f"/sys/bus/{bus}/devices"
    names = [name for name in entries(_follow(root, listing)) if encodable(name) == name]
    names.sort(key=_natural if bus == "usb" else str)
    found = {name: _follow(root, f"{listing}/{name}") for name in names}
    if bus == "pci":
        functions = [hardware for name in names if (hardware := _pci(name, found[name]))]
        return _with_parents(functions, found)
    if bus == "mdev":
        return [hardware for name in names if (hardware := _mdev(name, found[name]))]
    interfaces: dict[str, list[str]] = {}
    for name in names:
        if ":" in name:
            interfaces.setdefault(name.partition(":")[0], []).append(found[name])
    return [
        hardware
        for name in names
        if ":" not in name and (hardware := _usb(name, found[name], interfaces.get(name, ())))
    ]


def nodes(root: Path, hardware: BusDevice) -> dict[str, list[str]]:
    """The device's nodes under /dev by subsystem, in the order of its interfaces."""
    return {name: list(paths) for name, paths in _nodes(root, hardware).items()}


def nodes_by_interface(root: Path, hardware: BusDevice) -> Iterator[tuple[str, str]]:
    """Each node of a USB device, after the number of its configuration and interface."""
    for paths in _nodes(root, hardware).values():
        for path, directory in paths.items():
            found = re.search(rf"/{re.escape(hardware.name)}:([0-9.]+)", directory)
            yield found[1] if found else "", path


def _nodes(root: Path, hardware: BusDevice) -> dict[str, dict[str, str]]:
    """By subsystem and node, its directory."""
    own = list(_own_directories(hardware))
    declared: dict[str, dict[str, str]] = {}
    implied: dict[str, dict[str, str]] = {}
    for directory in (*own, *_in_class(root, own)):
        parent, name = directory.split("/")[-2:]
        usual = _usual_subsystem(parent, name)
        if not usual and not os.path.exists(f"{directory}/dev"):
            continue
        subsystem = _link(directory, "subsystem") or usual or parent
        if devname := _uevent(directory, "DEVNAME").removeprefix("/dev/"):
            declared.setdefault(subsystem, {}).setdefault(f"/dev/{devname}", directory)
        elif subsystem == usual:
            implied.setdefault(subsystem, {}).setdefault(
                f"/dev/{_NODES[usual][1]}{name}", directory
            )
    return implied | declared


def _usb(name: str, directory: str, listed_interfaces: Sequence[str]) -> BusDevice | None:
    vendor, product = _hex(directory, "idVendor", 4), _hex(directory, "idProduct", 4)
    if not vendor or not product:
        return None
    bus, number = _number(directory, "busnum"), _number(directory, "devnum")
    children = sorted(entries(directory), key=_natural)
    beside = [path for path in listed_interfaces if not path.startswith(f"{directory}/")]
    interfaces = [*(f"{directory}/{child}" for child in children if ":" in child), *beside]
    classes = [_usb_class(interface, "bInterface") for interface in interfaces]
    if not (own := _usb_class(directory, "bDevice")).startswith("00"):  # 00: "see the interfaces"
        classes.append(own)
    # A USB device has no NUMA node of its own, but its controller has.
    controllers = (path for path in Path(directory).parents if _PCI_ADDRESS.fullmatch(path.name))
    controller = next(controllers, None)
    return BusDevice(
        "usb",
        name,
        (directory, *beside),
        vendor,
        product,
        classes=_distinct(classes),
        drivers=_distinct([_driver(interface) for interface in interfaces]),
        numa=_number(str(controller), "numa_node") if controller else None,
        serial=_read(directory, "serial"),
        title=_read(directory, "product"),
        usb_node="" if bus is None or number is None else f"/dev/bus/usb/{bus:03}/{number:03}",
    )


def _usb_class(directory: str, prefix: str) -> str:
    return "".join(_hex(directory, prefix + part, 2) for part in ("Class", "SubClass", "Protocol"))


def _pci(name: str, directory: str) -> BusDevice | None:
    vendor, product = _hex(directory, "vendor", 4), _hex(directory, "device", 4)
    if not vendor or not product:
        return None
    return BusDevice(
        "pci",
        name,
        (directory,),
        vendor,
        product,
        classes=_distinct([_pci_class(directory)]),
        drivers=_distinct([_driver(directory)]),
        numa=_number(directory, "numa_node"),
        iommu_group=_iommu_group(directory),
        parent=_link(directory, "physfn"),
    )


def _with_parents(functions: list[BusDevice], directories: Mapping[str, str]) -> list[BusDevice]:
    """Add to each virtual function what only its parent shows."""
    numbers: dict[str, int] = {}
    interfaces: dict[str, tuple[str, ...]] = {}
    for parent in {function.parent for function in functions} & directories.keys():
        directory = directories[parent]
        interfaces[parent] = tuple(map(encodable, _subdirectories(f"{directory}/net")))
        for name in entries(directory):
            if found := re.fullmatch("virtfn([0-9]{1,9})", name):
                numbers[_link(directory, name)] = int(found[1])
    return [
        replace(f, parent_interfaces=interfaces[f.parent], vf=numbers.get(f.name))
        if f.parent in interfaces
        else f
        for f in functions
    ]


def _mdev(name: str, directory: str) -> BusDevice | None:
    if not (kind := _link(directory, "mdev_type")):
        return None
    parent = os.path.dirname(directory)
    title = _read(directory, "mdev_type/name").strip()
    return BusDevice(
        "mdev",
        name,
        (directory,),
        _hex(parent, "vendor", 4),
        _hex(parent, "device", 4),
        classes=(),
        drivers=_distinct([_driver(directory)]),
        numa=_number(parent, "numa_node"),
        title=title or kind,
        iommu_group=_iommu_group(directory),
        parent=encodable(os.path.basename(parent)),
        types=_distinct([kind, title]),
    )


def _iommu_group(directory: str) -> str:
    group = _link(directory, "iommu_group")
    return group if re.fullmatch("[0-9]{1,9}", group) else ""


def _pci_class(directory: str) -> str:
    """It may lack its last byte, as lspci -n shows it, so it is not padded to six digits."""
    found = re.fullmatch("(?:0x)?([0-9a-f]{1,6})", _read(directory, "class").strip().lower())
    return "0" * (len(found[1]) % 2) + found[1] if found else ""


def _driver(directory: str) -> str:
    return _link(directory, "driver") or _uevent(directory, "DRIVER")


def _own_directories(hardware: BusDevice) -> Iterator[str]:
    """Not those of the devices behind a hub or a bridge, nor of mediated ones."""
    pending = list(reversed(hardware.directories))
    while pending:
        yield (directory := pending.pop())
        pending += (
            f"{directory}/{name}"
            for name in reversed(_subdirectories(directory))
            if not any(form.fullmatch(name) for form in (_USB_DEVICE, _PCI_ADDRESS, _UUID))
        )


def _in_class(root: Path, own: Sequence[str]) -> Iterator[str]:
    """Nodes that only /sys/class lists. The kernel has nothing but links there."""
    for listing in (f"/sys/class/{subsystem}" for subsystem in _NODES):
        for name in _subdirectories(str(under(root, listing))):
            if _follow(root, f"{listing}/{name}/device") in own:
                yield str(under(root, f"{listing}/{name}"))


def _usual_subsystem(parent: str, name: str) -> str:
    usual = next((kind for kind, (form, _) in _NODES.items() if re.fullmatch(form, name)), "")
    return "" if usual == "drm" and parent == "sound" else usual  # each has a card0


def _follow(root: Path, host_path: str) -> str:
    """Where links lead. An absolute one may be written with or without the root."""
    with contextlib.suppress(OSError):
        if os.path.isdir(path := under(root, resolve(root, host_path))):
            return str(path)
    return os.path.realpath(under(root, host_path))


def _uevent(directory: str, key: str) -> str:
    found = re.search(f"^{key}=(.+)$", _read(directory, "uevent"), re.MULTILINE)
    return found[1] if found else ""


def _read(directory: str, name: str) -> str:
    try:
        with open(f"{directory}/{name}", "rb", buffering=0) as file:
            data = file.read(_PAGE)
    except OSError:
        return ""
    return data.removesuffix(b"\n").replace(b"\0", b"\\x00").decode(errors="backslashreplace")


def _hex(directory: str, name: str, digits: int) -> str:
    text = _read(directory, name).strip().lower().removeprefix("0x")
    return text.zfill(digits) if re.fullmatch(f"[0-9a-f]{{1,{digits}}}", text) else ""


def _number(directory: str, name: str) -> int | None:
    text = _read(directory, name).strip()
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else None


def _link(directory: str, name: str) -> str:
    try:
        return encodable(os.path.basename(os.readlink(f"{directory}/{name}")))
    except OSError:
        return ""


def _subdirectories(directory: str) -> list[str]:
    """In natural order, and without links."""
    try:
        with os.scandir(directory) as scan:
            return sorted((e.name for e in scan if e.is_dir(follow_symlinks=False)), key=_natural)
    except OSError:
        return []


def _distinct(values: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, values)))


def _natural(name: str) -> str:
    """A sort key that puts ttyUSB2 before ttyUSB10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(10), name)
