"""The configuration: every setting, and the rules between them.

The reader and the JSON Schema both come from these classes.
"""

# ruff: noqa: RUF009 (`setting` is `dataclasses.field`)

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType

from nodeplug.agent import globs
from nodeplug.agent.config import value_readers
from nodeplug.agent.config.readers import (
    FLAG,
    ListOf,
    MapOf,
    Section,
    SectionReader,
    choice,
    number,
    setting,
)
from nodeplug.agent.config.tree import ConfigProblems, Location, resembling, suggest
from nodeplug.agent.config.value_readers import SUBSYSTEMS, HardwareId
from nodeplug.model import APIS, Api

_COMMON = ("bus", "vendor", "product", "driver", "numa")
FACTS = {
    "usb": (*_COMMON, "serial", "port", "class", "busnum", "devnum"),
    "pci": (
        *(*_COMMON, "address", "class", "iommuGroup", "addresses", "otherAddresses"),
        *("parent", "parentInterface", "vf"),
    ),
    "mdev": (*_COMMON, "uuid", "type", "parent", "iommuGroup"),
}


@dataclass(frozen=True, kw_only=True)
class Selector(Section):
    vendor: HardwareId | None = setting(value_readers.HARDWARE_ID, "The vendor ID, in hex.", None)
    product: HardwareId | None = setting(value_readers.HARDWARE_ID, "The product ID, in hex.", None)
    serial: str = setting(value_readers.TEXT, "The USB serial number, exactly.", "")

    misplaced = MappingProxyType(
        {
            "idvendor": "call it vendor",
            **dict.fromkeys(("idproduct", "device"), "call it product"),
            **dict.fromkeys(
                ("count", "expose", "identity", "noiommu"), "move it out, into the group"
            ),
            # The SR-IOV network device plugin's selectors.
            "pfnames": "use parentInterface, and vf for what follows a '#'",
            "rootdevices": "use parent, and vf for what follows a '#'",
            "pciaddresses": "use address",
            "devices": "use product",
        }
    )

    def wanted(self) -> dict[str, str]:
        """The facts that a device must have."""
        facts = {"vendor": self.vendor, "product": self.product, "serial": self.serial}
        return {name: str(value) for name, value in facts.items() if value}

    def _describe(self, prefix: str) -> str:
        return " ".join([prefix, *(f"{name}={value}" for name, value in self.wanted().items())])


@dataclass(frozen=True, kw_only=True)
class UsbEntry(Selector):
    def wanted(self) -> dict[str, str]:
        return {"vendor": "0000", "product": "0000", **super().wanted()}

    def check(self, problems: ConfigProblems) -> None:
        if not (self.vendor and self.product):
            cause = "a usb entry has no wildcard, so a missing vendor or product means 0000"
            problems.warn(self.place, cause, "give both, or use match")

    def __str__(self) -> str:
        return self._describe("usb")


@dataclass(frozen=True, kw_only=True)
class Match(Selector):
    bus: str = setting(choice(*FACTS), "Where to look.")
    port: str = setting(value_readers.PORT, "The USB port, as in sysfs: 1-2.3.", "")
    address: str = setting(value_readers.ADDRESS, "The PCI address: 0000:01:00.0.", "")
    class_: str = setting(
        value_readers.CLASS,
        "The start of the class code, or of a USB interface's.",
        "",
        keys="class",
    )
    driver: str = setting(
        value_readers.DRIVER, "The bound kernel driver, or a USB interface's.", ""
    )
    parent: str = setting(
        value_readers.ADDRESS, "The PCI address of a virtual or mediated device's parent.", ""
    )
    parent_interface: str = setting(
        value_readers.INTERFACE_GLOB,
        "A glob for the network interface of a virtual function's parent.",
        "",
        keys="parentInterface",
    )
    vf: str = setting(value_readers.NUMBERS, "Virtual functions by number: 0-3,7.", "")
    type: str = setting(value_readers.TEXT, "A mediated device's type: its ID or its name.", "")

    @property
    def is_of_vfs(self) -> bool:
        return bool(self.parent or self.parent_interface or self.vf)

    def wanted(self) -> dict[str, str]:
        own = {
            "port": self.port,
            "address": self.address,
            "class": self.class_,
            "driver": self.driver,
            "parent": self.parent,
            "parentInterface": self.parent_interface,
            "vf": self.vf,
            "type": self.type,
        }
        return super().wanted() | {name: value for name, value in own.items() if value}

    def check(self, problems: ConfigProblems) -> None:
        if not self.wanted():
            cause = f"this would match every {self.bus.upper()} device"
            keys = "type or parent" if self.bus == "mdev" else "vendor, product, class or driver"
            problems.error(self.place, cause, f"add a {keys}")
        for name in self.wanted().keys() - FACTS[self.bus]:
            problems.error(self.place, f"a {self.bus.upper()} device has no {name}", "remove it")

    def __str__(self) -> str:
        return self._describe(f"match {self.bus}")


MAX_DEVICES = 75_000  # of one resource; their list must fit in the kubelet's 4 MiB
MAX_NODE_DEVICES = 100_000  # of all resources together

# Keys that a resource may have to no effect. generic-device-plugin's help puts a count there.
IDLE_KEYS = ("count", "description", "comment")

API = choice(*APIS)
LOG_LEVEL = choice("all", "debug", "info", "warn", "warning", "error", "none")
_OWNER = number(2**32 - 2)


@dataclass(frozen=True, kw_only=True)
class MountOptions(Section):
    """How host paths appear in a container."""

    mount_path: str = setting(
        value_readers.MOUNT_PATH,
        "The path in the container; by default the host's. After a final '/' comes the base name.",
        "",
        keys="mountPath",
        if_empty="warning",
    )
    permissions: str = setting(
        value_readers.PERMISSIONS, "Of r (read), w (write) and m (mknod).", "mrw"
    )
    optional: bool = setting(
        FLAG, "Offer the device even when this finds nothing.", False, if_empty="warning"
    )
    uid: int | None = setting(_OWNER, "The node's owner in the container. DRA only.", None)
    gid: int | None = setting(_OWNER, "The node's group in the container. DRA only.", None)
    mode: int | None = setting(value_readers.MODE, "The node's mode, in octal. DRA only.", None)

    @property
    def sets_owner(self) -> bool:
        return (self.uid, self.gid, self.mode) != (None, None, None)

    @property
    def names_one_file(self) -> bool:
        return bool(self.mount_path) and not self.mount_path.endswith("/")

    def container_path(self, host_path: str) -> str:
        if self.mount_path.endswith("/"):
            return self.mount_path + host_path.rpartition("/")[2]
        return self.mount_path or host_path


@dataclass(frozen=True, kw_only=True)
class PathEntry(MountOptions):
    path: str = setting(
        value_readers.GLOB, "A host path, or a glob that gives one device per match."
    )
    type: str = setting(
        choice("Device", "Mount"), "A device node, or a bind mount.", "Device", if_empty="warning"
    )
    read_only: bool = setting(FLAG, "For a Mount.", False, keys="readOnly")
    limit: int = setting(
        number(2**64 - 1),
        "How often a match may pair with those of other paths.",
        1,
        if_empty="warning",
    )
    all: bool = setting(FLAG, "Put all matches in one device.", False)

    misplaced = MappingProxyType({"count": "move it out, beside paths"})

    def check(self, problems: ConfigProblems) -> None:
        if self.all and self.names_one_file:
            fix = "end mountPath with '/', or leave it out"
            problems.error(self.place, "with all, the matches would share one mountPath", fix)
        if self.type == "Mount" and self.sets_owner:
            problems.error(self.place, "a Mount has no uid, gid or mode", "remove them")
        if self.type == "Device" and self.read_only and "w" in self.permissions:
            cause = "readOnly is for a Mount, so this Device would be writable"
            problems.error(self.place, cause, "write 'permissions: r', or remove readOnly")
        if self.type == "Mount" and not self.read_only and "w" not in self.permissions:
            cause = "permissions are for a Device, so this Mount would be writable"
            problems.error(self.place, cause, "write 'readOnly: true', or remove permissions")
        _refuse_all_nodes(self.path, self.place, problems)

    def __str__(self) -> str:
        return f"path {self.path}"


@dataclass(frozen=True, kw_only=True)
class Expose(MountOptions):
    subsystem: str = setting(value_readers.SUBSYSTEM, "Which of the device's nodes to give.", "")
    name: str = setting(value_readers.NAME_GLOB, "Only the nodes whose name has this glob.", "")
    index: int | None = setting(number(9999), "Only this one of those nodes, from 0.", None)
    path: str = setting(
        value_readers.FIXED_PATH, "Instead, a node that all the devices share: /dev/kfd.", ""
    )

    one_of = ("subsystem", "path")

    def check(self, problems: ConfigProblems) -> None:
        chooses = self.name or self.index is not None
        if self.subsystem == "vfio" and (chooses or self.names_one_file):
            fix = "remove name, index and mountPath"
            problems.error(self.place, "a VFIO device needs all of its nodes", fix)
        if self.path and chooses:
            problems.error(self.place, "a path is one node", "remove name and index")
        if self.path:
            _refuse_all_nodes(self.path, self.place, problems)
        is_unusual = self.subsystem and self.subsystem not in SUBSYSTEMS
        if is_unusual and (meant := resembling(self.subsystem, SUBSYSTEMS, closely=True)):
            cause = f"the subsystem {self.subsystem!r} looks misspelt"
            problems.warn(self.place, cause, f"did you mean {meant!r}?")


def _refuse_all_nodes(path: str, place: Location, problems: ConfigProblems) -> None:
    top, _, rest = path[1:].partition("/")
    is_everything = not rest or ("*" in rest and re.fullmatch("[*?]+", rest))
    if is_everything and globs.matches(top or "*", "dev"):
        cause = f"the path {path} gives pods every node of the host, its disks too"
        problems.error(place, cause, "name the nodes, and check that the file is whole")


_DEFAULT_EXPOSE = {
    "usb": (Expose(subsystem="usb"),),
    "pci": (),
    "mdev": (Expose(subsystem="vfio"),),
}


@dataclass(frozen=True, kw_only=True)
class Group(Section):
    paths: tuple[PathEntry, ...] = setting(
        ListOf(SectionReader(PathEntry)),
        "Paths that together make a device, paired by position.",
        (),
        if_empty="warning",
    )
    usb: tuple[UsbEntry, ...] = setting(
        ListOf(SectionReader(UsbEntry)),
        "USB devices whose raw nodes together make one device.",
        (),
        if_empty="warning",
    )
    match: tuple[Match, ...] = setting(
        ListOf(SectionReader(Match), usually_one=True),
        "Alternatives; one device per physical match.",
        (),
    )
    cdi: tuple[str, ...] = setting(
        ListOf(value_readers.CDI, usually_one=True),
        "Devices in the node's CDI specs, such as nvidia.com/gpu=*.",
        (),
    )
    expose: tuple[Expose, ...] = setting(
        ListOf(SectionReader(Expose)),
        "The nodes of a match to give; by default the raw USB node.",
        (),
    )
    identity: str = setting(choice("port", "serial"), "What a USB match is known by.", "port")
    count: int = setting(
        number(MAX_DEVICES, lowest=1), "How many containers may share each device.", 1
    )
    no_iommu: bool = setting(
        FLAG, "Offer VFIO without an IOMMU, which reaches all host memory.", False, keys="noIommu"
    )

    misplaced = MappingProxyType(
        {"path": "write 'paths: [{path: ...}]'"}
        | dict.fromkeys(("nodes", "env", "api"), "move it out, beside groups")
    )

    @property
    def is_vfio(self) -> bool:
        exposed = (each for match in self.match for each in self.exposed_on(match.bus))
        return any(expose.subsystem == "vfio" for expose in exposed)

    def exposed_on(self, bus: str) -> tuple[Expose, ...]:
        return self.expose or _DEFAULT_EXPOSE[bus]

    def check(self, problems: ConfigProblems) -> None:
        kinds = [name for name in ("paths", "usb", "match", "cdi") if getattr(self, name)]
        if len(kinds) > 1:
            cause = f"a group has both {kinds[0]} and {kinds[1]}"
            problems.error(self.place, cause, "give each a group of its own")
        elif self.match:
            self._check_match(problems)
        elif self.expose or self.identity == "serial":
            problems.error(self.place, "expose and identity need a match", "add one to the group")
        elif not kinds:
            problems.warn(self.place, "a group offers nothing", "give it paths, usb, match or cdi")

    def _check_match(self, problems: ConfigProblems) -> None:
        for bus in {match.bus for match in self.match}:
            if bus != "usb" and self.identity == "serial":
                cause = f"a {bus.upper()} device has no serial"
                problems.error(self.place, cause, "remove identity")
            for expose in self.expose:
                if expose.subsystem == ("vfio" if bus == "usb" else "usb"):
                    cause = f"{expose.subsystem} cannot be exposed on the {bus.upper()} bus"
                    problems.error(expose.place, cause, "expose another subsystem")
        if self.is_vfio and self.count > 1:
            problems.error(self.place, "an IOMMU group cannot be shared", "remove count")


@dataclass(frozen=True, kw_only=True)
class ResourceEntry(Section):
    name: str = setting(
        value_readers.NAME, "The resource is <domain>/<name>, or the name if it has a /."
    )
    groups: tuple[Group, ...] = setting(
        ListOf(SectionReader(Group), skips_nulls=True),
        "Sources of interchangeable devices.",
        (),
        if_empty="default",
    )
    api: Api | None = setting(API, "The API that offers this resource.", None, if_empty="default")
    nodes: tuple[str, ...] = setting(
        ListOf(value_readers.NODE_GLOB), "Globs for the nodes that offer it; by default all.", ()
    )
    env: Mapping[str, str] | None = setting(
        MapOf(value_readers.VARIABLE, value_readers.TEXT),
        "Variables for the container. {fact} is a fact of each device, joined by commas.",
        None,
        if_empty="default",
    )

    misplaced = MappingProxyType(
        dict.fromkeys(
            ("count", "paths", "usb", "match", "cdi", "expose"), "move it into an item of groups"
        )
        | dict.fromkeys(("nodeselector", "nodename"), "use nodes, a list of names or globs")
        | dict.fromkeys(("description", "comment"), "make it a comment, or start it with 'x-'")
    )

    @classmethod
    def can_ignore(cls, key: str) -> bool:
        return key in IDLE_KEYS

    def placements(self) -> Iterator[MountOptions]:
        for group in self.groups:
            yield from (*group.paths, *group.expose)

    def check(self, problems: ConfigProblems) -> None:
        known = ["id", "path", "containerPath"]
        for bus in sorted({match.bus for group in self.groups for match in group.match}):
            known += [fact for fact in FACTS[bus] if fact not in known]
        known += ["kind", "name"] if any(group.cdi for group in self.groups) else []
        understood = all(group.complete for group in self.groups)
        for variable, template in self.env.items() if self.env and understood else ():
            for name in value_readers.placeholders(template):
                if name not in known:
                    cause = f"{variable} uses {{{name}}}, which is no fact of these devices"
                    problems.error(self.place, cause, suggest(name, known))
        for group in self.groups if understood and not self.env else ():
            # Multus needs nothing of a virtual function but its ID.
            needy = (m.bus == "pci" and m.complete and not m.is_of_vfs for m in group.match)
            if not group.expose and any(needy):
                fix = "expose a subsystem, such as drm or vfio, or set env"
                problems.warn(group.place, "this PCI match gives a container nothing", fix)
        if sum(group.count for group in self.groups) > MAX_DEVICES:
            cause = f"the counts of {self.name} add up to more than {MAX_DEVICES}"
            problems.error(self.place, cause, "lower them")


RESOURCES = ListOf(SectionReader(ResourceEntry), skips_nulls=True)
_INNER_KEYS = {
    key.lower()
    for section in (ResourceEntry, Group, PathEntry, Expose, Match)
    for key in section.fields()
}
_at_the_top = partial(setting, if_empty="default")


@dataclass(frozen=True, kw_only=True)
class File(Section):
    devices: tuple[ResourceEntry, ...] = _at_the_top(
        RESOURCES, "The resources to offer.", (), keys="devices device"
    )
    domain: str | None = _at_the_top(
        value_readers.DOMAIN, "The resources' domain; devic.es by default.", None
    )
    api: Api | None = _at_the_top(API, "The API of resources that name none.", None)
    plugin_directory: str | None = _at_the_top(
        value_readers.TEXT, "Where the kubelet's socket is.", None, keys="plugin-directory"
    )
    listen: str | None = _at_the_top(
        value_readers.TEXT, "The address of /health, /ready, /metrics.", None
    )
    log_level: str | None = _at_the_top(
        LOG_LEVEL, "The least that is logged.", None, keys="log-level"
    )

    misplaced = MappingProxyType(
        dict.fromkeys(_INNER_KEYS, "move it into an item of a list called devices")
    )

    @classmethod
    def can_ignore(cls, key: str) -> bool:
        """A line that has lost its indentation lands here."""
        return key in IDLE_KEYS or not (key in _INNER_KEYS or key.startswith("node"))
