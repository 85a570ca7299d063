"""A configuration for what is plugged in now."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from nodeplug import ConfigError
from nodeplug._lib.host.files import exists
from nodeplug._lib.host.sysfs import BusDevice
from nodeplug._text import first_few, printable
from nodeplug.agent.config.readers import read
from nodeplug.agent.config.sources import DEFAULT_DOMAIN
from nodeplug.agent.config.tree import ConfigProblems, Location, Scalar
from nodeplug.agent.config.value_readers import DOMAIN, SUBSYSTEMS
from nodeplug.agent.discovery import vfio
from nodeplug.agent.discovery.explain import describe, is_a_vendors
from nodeplug.agent.discovery.hardware import is_root_hub
from nodeplug.agent.discovery.units import Host
from nodeplug.agent.usual import Entry, usual_entries
from nodeplug.model import Api

_HUB = "09"
# A PCI function's disks, sound and input are the host's own.
_OF_PCI = ("drm", "accel", "apex", "uio", "infiniband_verbs")
# Nodes without which those of a driver or a subsystem are of little use.
_COMPANIONS = {"amdgpu": "/dev/kfd", "infiniband_verbs": "/dev/infiniband/rdma_cm"}
_DISK = "A disk: offer it only if the host does not use it."
_INPUT = "An input device: a pod with it can read what is typed."
# What the host may depend on, by subsystem. A raw USB node gives the same, by the device's class.
_RISKS = {"block": _DISK, "input": _INPUT, "hidraw": _INPUT}
_RISKS_OF_CLASSES = {"08": _DISK, "03": _INPUT}


@dataclass
class _Suggestion:
    entry: Entry
    hardware: list[str] = field(default_factory=list)
    caution: str = ""
    commented_out: bool = False


def suggest(root: Path, domain: str | None, api: Api | None, *, as_json: bool = False) -> str:
    """The text of a configuration with a resource for each model of hardware that is there."""
    problems = ConfigProblems()
    read(
        DOMAIN, Scalar(Location("--domain"), domain := domain or DEFAULT_DOMAIN), "domain", problems
    )
    problems.check()
    if not (suggestions := _suggestions(Host(root), domain, api)):
        raise ConfigError(
            f"there is no device to suggest under {root}",
            "plug one in, or give --host-root the directory that holds the host's /sys and /dev",
        )
    settings = {"domain": domain, **({"api": api} if api else {})}
    if not as_json:
        return _render(settings, suggestions)
    if not (entries := [each.entry for each in suggestions if not each.commented_out]):
        raise ConfigError(
            "the host may depend on every device that is there",
            "leave out --json to see them, commented out",
        )
    return json.dumps({**settings, "devices": entries}, indent=2)


def _suggestions(host: Host, domain: str, api: Api | None) -> list[_Suggestion]:
    covered: set[str] = set()
    found = {entry["name"]: _Suggestion(entry, [about]) for about, entry in _cdi(host, covered)}
    in_specs = set(covered)
    usb = list(_usb(host))
    # Different products often share the IDs of one chip, and only their ports tell them apart.
    products = {(h.vendor, h.product, h.title, *subsystems) for h, subsystems in usb}
    sharing = Counter(product[:2] for product in products)
    for hardware, subsystems in (*usb, *_pci(host), *((h, ["vfio"]) for h in host.devices("mdev"))):
        nodes = {path for paths in host.nodes(hardware).values() for path in paths}
        if not in_specs.isdisjoint(nodes):
            continue
        risks = _risks(hardware, subsystems)
        safe = [subsystem for subsystem in subsystems if subsystem not in risks]
        entry = _entry(host, hardware, safe or subsystems, domain, api)
        if hardware.bus == "usb" and sharing[hardware.vendor, hardware.product] > 1:
            entry["name"] += f"-at-{hardware.name}"
            entry["groups"][0]["match"]["port"] = hardware.name
        caution = " ".join(dict.fromkeys(risks.values()))
        if risks and safe:
            caution = f"Left out: {', '.join(risks)}. {caution}"
        first = found.setdefault(entry["name"], _Suggestion(entry))
        first.hardware.append(describe(hardware) + _rest_of_group(host, hardware))
        first.caution = first.caution or caution
        first.commented_out |= bool(risks) and not safe
        if first.entry is not entry:  # a container may ask for both
            for expose in first.entry["groups"][0].get("expose", ()):
                expose.pop("mountPath", None)
        covered |= nodes
    return [*found.values(), *map(_Suggestion, usual_entries(host, skip=covered))]


def _risks(hardware: BusDevice, subsystems: list[str]) -> dict[str, str]:
    """Why some of the subsystems are not offered until the operator has thought about it."""
    if subsystems != ["usb"]:
        return {name: _RISKS[name] for name in subsystems if name in _RISKS}
    risks = [_RISKS_OF_CLASSES[c[:2]] for c in hardware.classes if c[:2] in _RISKS_OF_CLASSES]
    risks += (
        f"The host's driver {driver} uses it, and a pod could take it away."
        for driver in hardware.drivers
        if driver != "usbfs"  # which stands for a program that has the raw node open
    )
    return {"usb": risks[0]} if risks else {}


def _rest_of_group(host: Host, hardware: BusDevice) -> str:
    members = vfio.group_of(hardware, host.devices("pci")) if vfio.is_bound(hardware) else []
    others = vfio.addresses(hardware, members)["otherAddresses"]
    return f", with {others}, which env can name as {{otherAddresses}}" if others else ""


def _render(settings: Entry, suggestions: list[_Suggestion]) -> str:
    lines = [*_dump(settings, flow=False).splitlines(), "devices:"]
    for each in suggestions:
        lines += (f"  # {printable(text)}" for text in (each.caution, *each.hardware) if text)
        start = "  # " if each.commented_out else "  "
        lines += (start + line for line in _dump([each.entry], flow=None).splitlines())
    return "\n".join(lines)


def _cdi(host: Host, covered: set[str]) -> Iterator[tuple[str, Entry]]:
    """A vendor may describe its hardware under several kinds, of which the shortest will do."""
    for kind in sorted(filter(is_a_vendors, host.specs.kinds), key=lambda k: (len(k), k)):
        devices = host.specs.choose([pattern := f"{kind}=*"])
        if covered.isdisjoint(nodes := [node for device in devices for node in device.nodes]):
            covered.update(nodes)
            about = f"CDI: {first_few([device.name for device in devices], 4)}"
            yield about, {"name": _words(kind, 60), "groups": [{"cdi": pattern}]}


def _usb(host: Host) -> Iterator[tuple[BusDevice, list[str]]]:
    for hardware in host.devices("usb"):
        if not is_root_hub(hardware) and not any(c.startswith(_HUB) for c in hardware.classes):
            own = host.nodes(hardware).keys() - {"usb"}
            yield hardware, [name for name in SUBSYSTEMS if name in own] or ["usb"]


def _pci(host: Host) -> Iterator[tuple[BusDevice, list[str]]]:
    groups = set()
    for hardware in host.devices("pci"):
        if vfio.is_bound(hardware) and hardware.iommu_group not in groups:
            groups.add(hardware.iommu_group)
            yield hardware, ["vfio"]
        elif not vfio.is_bound(hardware):
            own = host.nodes(hardware)
            subsystems = [name for name in _OF_PCI if name in own]
            if subsystems or (hardware.parent and hardware.drivers):
                yield hardware, subsystems


def _words(text: str, most: int) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower())[:most].strip("-")


def _entry(
    host: Host, hardware: BusDevice, subsystems: list[str], domain: str, api: Api | None
) -> Entry:
    name, match = _selector(hardware, subsystems)
    expose: list[Entry] = [{"subsystem": subsystem} for subsystem in subsystems]
    if subsystems[:1] == ["tty"] and len(host.nodes(hardware).get("tty", ())) == 1:
        expose[0]["mountPath"] = f"/dev/{name}"
    companions = [_COMPANIONS.get(key) for key in (*hardware.drivers, *subsystems)]
    if "vfio" not in subsystems:
        expose += ({"path": path} for path in companions if path and exists(host.root, path))
    entry: Entry = {"name": name}
    if api != "dra" and (reader := _reader_of_address(hardware, subsystems)):
        name = entry["name"] = name.replace("-", "_")  # shells drop variables with a hyphen
        variable = re.sub("[/.]", "_", f"{reader}_{domain}/{name}".upper())
        entry["env"] = {variable: "{uuid}" if hardware.bus == "mdev" else "{address}"}
    return {**entry, "groups": [{"match": match, **({"expose": expose} if expose else {})}]}


def _selector(hardware: BusDevice, subsystems: list[str]) -> tuple[str, Entry]:
    """A name for the hardware's kind, and what matches it."""
    if hardware.bus == "mdev":
        return f"mdev-{_words(hardware.title, 50)}", {"bus": "mdev", "type": hardware.types[0]}
    match = {"bus": hardware.bus, "vendor": hardware.vendor, "product": hardware.product}
    if hardware.bus == "pci" and hardware.drivers:
        match["driver"] = hardware.drivers[0]  # the same model may be on the host's and on VFIO
    if hardware.parent:  # each parent may be on a network of its own
        match["parent"] = hardware.parent
        driver = _words(hardware.drivers[0], 28)
        return f"vf-{_words(hardware.parent, 20)}-{driver}", match
    words = _words(hardware.title, 28) or subsystems[0]
    return f"{words}-{hardware.vendor}-{hardware.product}", match


def _reader_of_address(hardware: BusDevice, subsystems: list[str]) -> str:
    """The start of the variable in which KubeVirt, or a user of SR-IOV, looks for the address."""
    if hardware.bus == "mdev":
        return "MDEV_PCI_RESOURCE"
    if hardware.parent and any(code.startswith("02") for code in hardware.classes):
        return "PCIDEVICE"
    return "PCI_RESOURCE" if subsystems == ["vfio"] else ""


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        """Quote IDs, so that other tools do not take them for numbers."""
        style = '"' if re.fullmatch("[0-9a-f]{4}(:[0-9a-f:.]+)?", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _dump(value: object, *, flow: bool | None) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, default_flow_style=flow, width=200)
