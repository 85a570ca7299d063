"""Leading a restarted container to its own hardware, whatever number that has by now.

The kernel numbers a USB device's nodes anew at each plug, so two sticks can swap. The kubelet keeps
the host paths of an Allocate for the pod's life, and a claim's CDI spec names real nodes. So each
node's `Origin` is noted when it is handed out, and the runtime is given a path that can be changed:
a link under the device plugin API, and the spec itself under DRA. The runtime looks at it for each
container that it creates.

The plugin learns of an unplug a moment late, in which another device may take the number. So the
path first goes down to the node's directory in sysfs, which the kernel removes with the device, and
from there back up to /dev.

All of this blocks on the file system.
"""

import contextlib
import functools
import os
import re
import shutil
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nodeplug._lib.host import layout, sysfs
from nodeplug._lib.host.files import entries, exists, resolve, under
from nodeplug._lib.host.procfs import PROC
from nodeplug._names import digest
from nodeplug.errors import with_fix
from nodeplug.model import Device, DeviceNode, Mount

if TYPE_CHECKING:
    from nodeplug._lib.cdi.registry import Registry

AWAY = "/dev/nodeplug-unplugged"  # nothing is below it, so the runtime refuses the container

_NUMBERING = re.compile(r"[0-9]+|(?<=^/dev/sd)[a-z]+")
_LINK = re.compile(r".*/nodeplug/links/(([0-9a-f]{16})-([0-9a-f]{16})-[0-9a-f]{16})(/.+)")
_UNUSED_SECONDS = 600  # the kubelet writes an Allocate down only after it has returned


class Origin(NamedTuple):
    """Which node of which USB device. It is stored. An earlier release noted only `hardware`.

    hardware: the `fingerprint`. place: the interface, and which of its nodes of that name.
    """

    hardware: str
    port: str = ""
    place: str = ""


class GivenNode(NamedTuple):
    """A node of a holder. `host_path` is as the driver gave it, and may be a link."""

    host_path: str
    container_path: str
    origin: Origin | None = None


def fingerprint(facts: Mapping[str, object]) -> str:
    """It tells one piece of hardware from another at the same port, as far as anything can."""
    values = (str(facts.get(name, "")) for name in ("vendor", "product", "serial"))
    return digest("\0".join(v.encode()[:64].decode(errors="ignore") for v in values))


def real_path(root: Path, path: str) -> str:
    with contextlib.suppress(OSError):
        return resolve(root, path)
    return AWAY + path  # a loop of links


def may_be_usb(root: Path, path: str) -> bool:
    """It takes a few system calls and no walk, so that other nodes cost an Allocate nothing."""
    try:
        status = os.stat(under(root, real_path(root, path)))
        if entry := _sysfs_entry(status):
            return "/usb" in os.readlink(under(root, entry))
    except OSError:
        return os.path.isdir(under(root, "/sys/bus/usb")) and not _has_kernels_sysfs(root)
    return stat.S_ISREG(status.st_mode) and not _has_kernels_sysfs(root)


class HostPaths:
    """What paths lead to, at one moment. A USB device is walked only if it is asked about."""

    def __init__(self, root: Path, cdi_directory: Path) -> None:
        self.root = root
        self._cdi_directory = cdi_directory
        self._real: dict[str, Sequence[str]] = {}
        self._nodes: dict[str, dict[str, Origin]] = {}

    def real(self, names: Iterable[str]) -> Iterator[str]:
        """What each host path leads to, and the nodes of each CDI name."""
        for name in names:
            if name not in self._real:
                paths = [name] if name.startswith("/") else self._specs.nodes_of(name)
                self._real[name] = [real_path(self.root, path) for path in paths]
            yield from self._real[name]

    def paths_of(self, device: Device) -> Iterator[str]:
        items: list[DeviceNode | Mount] = [*device.nodes, *device.mounts]
        return self.real([*(item.host_path for item in items), *device.cdi_devices])

    def own_paths_of(self, device: Device) -> Iterator[str]:
        """A mount is taken for the device only if it has nothing else."""
        own = [*(node.host_path for node in device.nodes if not node.shared), *device.cdi_devices]
        return self.real(own or (mount.host_path for mount in device.mounts if not device.nodes))

    def is_usb(self, node: str) -> bool:
        return may_be_usb(self.root, node) and self.origin_of(node) is not None

    def pin(self, nodes: Iterable[DeviceNode]) -> dict[str, Origin]:
        """By host path, the origins of those that are on USB devices."""
        found = ((n.host_path, self.origin_of(*self.real([n.host_path]))) for n in nodes)
        return {path: origin for path, origin in found if origin}

    @functools.cached_property
    def _specs(self) -> "Registry":
        from nodeplug._lib.cdi.registry import Registry, host_directories  # few drivers name any

        return Registry.load(dict.fromkeys([*host_directories(self.root), self._cdi_directory]))

    def origin_of(self, node: str) -> Origin | None:
        """Of a real node."""
        directory = self._directory_of(node)
        if directory is not None:
            ports = directory.split("/")[::-1] if "/usb" in directory else ()
            suspects = [self._by_port[port] for port in ports if port in self._by_port]
            return self._nodes_of(suspects[0]).get(node) if suspects else None
        if _has_kernels_sysfs(self.root) or not exists(self.root, node):
            return None
        return self._all.get(node)

    def find(self, origin: Origin, given: str) -> list[str]:
        """The node now: at its own port, and then wherever its serial number is."""
        same = self._by_fingerprint.get(origin.hardware, ())
        here = [each for each in same if each.name == origin.port]
        elsewhere = list(same) if len(same) == 1 and same[0].serial else []
        found = []
        for hardware in here or elsewhere:
            nodes = self._nodes_of(hardware)
            if origin.place:
                found += [node for node, now in nodes.items() if now.place == origin.place]
            elif given in nodes:
                found.append(given)
            elif renamed := renumbered([given], list(nodes)):
                found += [node for node in renamed.values() if node in nodes]
        return found

    def target(self, path: str, origin: Origin | None) -> str:
        """What the runtime is given at first."""
        real = real_path(self.root, path)
        return self.guarded(real, origin) if origin else real

    def guarded(self, node: str, origin: Origin) -> str:
        """The node by way of sysfs, if it still is that of the device."""
        if not (directory := self._directory_of(node)):
            return node if exists(self.root, node) else AWAY + node
        if origin.port in directory.split("/"):
            return directory + "/.." * directory.count("/") + node
        return AWAY + node

    def _directory_of(self, node: str) -> str | None:
        """None if the kernel does not say, as in a tree that is made by hand."""
        with contextlib.suppress(OSError):
            if entry := _sysfs_entry(under(self.root, node).stat()):
                return directory if (directory := resolve(self.root, entry)) != entry else None
        return None

    @functools.cached_property
    def _by_port(self) -> dict[str, sysfs.BusDevice]:
        return {each.name: each for each in sysfs.devices(self.root, "usb")}

    @functools.cached_property
    def _by_fingerprint(self) -> dict[str, list[sysfs.BusDevice]]:
        found: dict[str, list[sysfs.BusDevice]] = {}
        for each in self._by_port.values():
            found.setdefault(_fingerprint_of(each), []).append(each)
        return found

    @functools.cached_property
    def _all(self) -> dict[str, Origin]:
        return {n: o for each in self._by_port.values() for n, o in self._nodes_of(each).items()}

    def _nodes_of(self, hardware: sysfs.BusDevice) -> dict[str, Origin]:
        if hardware.name not in self._nodes:
            mark, found, places = _fingerprint_of(hardware), {}, list[str]()
            raw = [("", hardware.usb_node)] if hardware.usb_node else []
            for interface, node in [*raw, *sysfs.nodes_by_interface(self.root, hardware)]:
                places.append(place := f"{interface} {_NUMBERING.sub('#', node)}")
                found[node] = Origin(mark, hardware.name, f"{place} {places.count(place) - 1}")
            self._nodes[hardware.name] = found
        return self._nodes[hardware.name]


def whereabouts(
    given: Sequence[GivenNode], device: Device | None, taken: Mapping[str, set[str]], usb: HostPaths
) -> dict[str, str]:
    """For each given host path, the path that the runtime should get now.

    device: as the driver discovers it now under the same ID.
    taken: by fingerprint, the ports at which holders got their hardware.
    """
    paths = list(dict.fromkeys(node.host_path for node in given))
    is_hardware = device is not None and "bus" in device.attributes
    if device and is_hardware and not device.nodes and not device.healthy:
        return {path: AWAY + path for path in paths}  # the driver says that it has left
    offered = _offered(given, device) if device else {}
    targets = {}
    for path, _, origin in given:
        real = real_path(usb.root, offered.get(path, path))
        if origin is None:
            targets[path] = real
            continue
        now = usb.origin_of(real)
        candidates = usb.find(origin, path)
        if now and _is_vouched_for(now, offered.get(path, path), real, device):
            candidates.insert(0, real)
        elif now and origin.place in ("", now.place):
            # Without a serial number nothing more is known of it, or of its replacement.
            candidates += (
                [real] if now.hardware == origin.hardware or now.port == origin.port else []
            )
        targets[path] = AWAY + path
        if not (now or candidates or origin.port) and exists(usb.root, real):
            targets[path] = real  # an earlier release did not note that it is no USB node
        for node in candidates:
            if (found := usb.origin_of(node)) and not _is_anothers(found, origin, taken):
                targets[path] = usb.guarded(node, found)
                break
    return targets


def _offered(given: Sequence[GivenNode], device: Device) -> dict[str, str]:
    """Which of the device's present nodes the driver means for each that was given."""
    present = [node.host_path for node in device.nodes]
    by_number = renumbered([node.host_path for node in given], present) or {}
    # A container path that is the host's own would lead to whatever has that number now.
    by_place = {
        n.container_path: n.host_path for n in device.nodes if n.container_path != n.host_path
    }
    found = {n.host_path: by_place.get(n.container_path, by_number.get(n.host_path)) for n in given}
    return {path: now for path, now in found.items() if now in present and now}


def _is_vouched_for(now: Origin, offered: str, real: str, device: Device | None) -> bool:
    """Whether more than a number says that this is the device. The scan may be a moment old."""
    if device and "bus" in device.attributes:
        port = device.attributes.get("port", now.port)
        named = any(node.host_path == offered for node in device.nodes)
        return named and (fingerprint(device.attributes), port) == (now.hardware, now.port)
    return offered != real  # a link, as in /dev/serial/by-id


def _is_anothers(found: Origin, own: Origin, taken: Mapping[str, set[str]]) -> bool:
    ports = taken.get(found.hardware, ())
    if found.hardware != own.hardware:
        return bool(ports)
    return bool(own.port) and found.port != own.port and found.port in ports


def renumbered(given: Sequence[str], present: Sequence[str]) -> dict[str, str] | None:
    """Which of a device's present nodes stands for each that was given; None if one has none.

    The kernel changes a node's number, but neither the rest of its name nor its place among the
    device's nodes of that name.
    """
    targets: dict[str, str] = {}
    for stem in {_NUMBERING.sub("#", path) for path in given}:
        old, new = (
            [path for path in dict.fromkeys(paths) if _NUMBERING.sub("#", path) == stem]
            for paths in (given, present)
        )
        if len(old) == len(new):
            targets.update(zip(old, new, strict=True))
        elif old == [stem] or set(old) <= set(new):
            targets.update(zip(old, old, strict=True))
        else:
            return None
    return targets


def node_behind(target: str) -> str:
    """Without the way through sysfs."""
    return "/" + target.rpartition("/../")[2] if "/../" in target else target


def guard_of(target: str) -> str | None:
    """The directory in sysfs that a target goes by way of."""
    return target.partition("/../")[0] if "/../" in target else None


def successors(path: str) -> str:
    """A glob for the node under any number."""
    return _NUMBERING.sub("*", path)


def _fingerprint_of(hardware: sysfs.BusDevice) -> str:
    facts = {"vendor": hardware.vendor, "product": hardware.product, "serial": hardware.serial}
    return fingerprint(facts)


def _sysfs_entry(status: os.stat_result) -> str | None:
    kind = {stat.S_IFCHR: "char", stat.S_IFBLK: "block"}.get(stat.S_IFMT(status.st_mode))
    return kind and f"/sys/dev/{kind}/{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"


def _has_kernels_sysfs(root: Path) -> bool:
    return os.path.ismount(under(root, "/sys"))


class Link(NamedTuple):
    """A link's path says what it stands for. It is a stored format.

    device: `device_mark` of the device. original: the node that it led to at first.
    """

    directory: str
    device: str
    fingerprint: str
    original: str

    @classmethod
    def at(cls, host_path: str) -> "Link | None":
        found = _LINK.fullmatch(host_path)
        return cls(*found.groups()) if found else None


def device_mark(resource: str, device_id: str) -> str:
    return digest(f"{resource}\0{device_id}")


class Links:
    """Those of all drivers lie together, so that they outlast a change of name. Raises OSError."""

    def __init__(self, plugin_directory: Path, on_host: Path | None) -> None:
        self._plugin_directory = plugin_directory
        self._given = on_host
        self.directory = plugin_directory / "nodeplug/links"

    @functools.cached_property
    def _on_host(self) -> Path:
        plugins = self._given or path_on_host(self._plugin_directory.resolve(), PROC.mount_roots())
        return plugins / "nodeplug/links"

    def make(self, device: str, hardware: str, targets: Mapping[str, str]) -> dict[str, str]:
        """The host's path of a link for each node."""
        name = f"{device}-{hardware}-{digest(' '.join(targets))}"
        for path, target in targets.items():
            self.point(Link(name, device, hardware, path), target)
        os.utime(self.directory / name)
        return {path: str(under(self._on_host / name, path)) for path in targets}

    def point(self, link: Link, target: str) -> float:
        """Returns since when it has led there."""
        path = under(self.directory / link.directory, os.path.normpath(link.original))
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path) == target:
                return path.lstat().st_mtime
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{os.urandom(6).hex()}.tmp")
        try:
            draft.symlink_to(target)
            draft.replace(path)
        except OSError:
            path.unlink(missing_ok=True)  # which a full disk allows. No node beats another's.
            raise
        return time.time()

    def remove_all_but(self, directories: Collection[str]) -> None:
        for name in set(entries(self.directory)).difference(directories):
            with contextlib.suppress(FileNotFoundError):  # another instance was quicker
                if (self.directory / name).lstat().st_mtime < time.time() - _UNUSED_SECONDS:
                    shutil.rmtree(self.directory / name)


def path_on_host(directory: Path, mounts: Iterable[tuple[str, str]]) -> Path:
    """The host's path of the device plugin directory, from each mount's root and mount point.

    A mount's root is a path within its file system, so it lacks where the host has mounted that.
    """
    above = [(root, point) for root, point in mounts if directory.is_relative_to(point)]
    root, point = max(reversed(above), key=lambda mount: len(mount[1]), default=("/", "/"))
    source = Path(root, directory.relative_to(point))
    if directory == layout.PLUGIN_DIRECTORY or source == Path("/"):
        return directory
    for known in (layout.PLUGIN_DIRECTORY, directory):
        if len(source.parts) > 2 and known.parts[1 - len(source.parts) :] == source.parts[1:]:
            return known
    return directory if root == "/" else source


def nodes_by_device(
    devices: Sequence[Device], nodes: Sequence[DeviceNode]
) -> list[tuple[Device, list[DeviceNode]]]:
    """A container's nodes. One that `prepare` added goes with a namesake, or the first device."""
    by_path = {node.container_path: d.id for d in reversed(devices) for node in d.nodes}
    owners = {n.host_path: by_path[n.container_path] for n in nodes if n.container_path in by_path}
    own: dict[str, list[DeviceNode]] = {device.id: [] for device in devices}
    for node in nodes:
        own[owners.get(node.host_path, devices[0].id)].append(node)
    return [(device, own[device.id]) for device in devices]


def with_links(nodes: Iterable[DeviceNode], links: Mapping[str, str]) -> list[DeviceNode]:
    return [replace(node, host_path=links.get(node.host_path, node.host_path)) for node in nodes]


@dataclass
class NodeHistory:
    """What one holder's nodes have led to, and since when. A container keeps those of its start."""

    changes: list[tuple[float, frozenset[str]]]

    def note(self, nodes: frozenset[str], since: float) -> bool:
        """Says whether that is news."""
        if is_news := self.changes[-1][1] != nodes:
            self.changes[1:-63] = []  # a device may flap for ever
            self.changes.append((since, nodes))
        return is_news

    def warning(self, holder: str, device: str) -> str:
        nodes = sorted(self.changes[-1][1])
        fix = f"restart the container, which then gets {', '.join(nodes)}"
        if any(node.startswith(AWAY) for node in nodes):
            fix = "plug it in as it was and restart the container, or create the pod again"
        cause = f"{holder} has a stale node of device {device}, which may lead to other hardware"
        return with_fix(cause, fix)

    def is_stale(self, started: Iterable[float] | None) -> bool:
        """`started`: when each running container was created, if the runtime can be asked."""
        now = self.changes[-1][1]
        for moment in [0.0] if started is None else started:
            then = [nodes for since, nodes in self.changes if since <= moment] or [now]
            if then[-1] != now:
                return True
        return False
