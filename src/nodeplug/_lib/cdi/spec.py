"""The CDI spec format, and the rules by which a container runtime accepts or rejects a file."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, get_args, get_origin

import msgspec

from nodeplug._lib.host.text import encoding_of
from nodeplug._names import CDI_DEVICE, CDI_KIND, is_cdi_name
from nodeplug.errors import NodeplugError
from nodeplug.model import STAGES

VERSIONS = ("0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0")
# JSON has these raw in a string. YAML forbids them there, or takes them for line breaks.
_NOT_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_SURROGATE = re.compile(r"\\u[dD][89abAB]")


class CdiError(NodeplugError):
    """A spec, or a device name, that a container runtime would refuse."""


class _Part(
    msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True
):
    """Runtimes reject a whole file for one unknown field."""


class CdiNode(_Part, frozen=True):
    path: str = ""
    host_path: str = ""
    type: str = ""
    major: int = 0
    minor: int = 0
    file_mode: int | None = None
    permissions: str = ""
    uid: int | None = None
    gid: int | None = None


class CdiMount(_Part, frozen=True):
    host_path: str = ""
    container_path: str = ""
    options: list[str] = []
    type: str = ""


class CdiHook(_Part, frozen=True):
    hook_name: str = ""
    path: str = ""
    args: list[str] = []
    env: list[str] = []
    timeout: int | None = None


class NetDevice(_Part, frozen=True):
    host_interface_name: str = ""
    name: str = ""


class ContainerEdits(_Part, frozen=True):
    env: list[str] = []
    device_nodes: list[CdiNode] = []
    mounts: list[CdiMount] = []
    hooks: list[CdiHook] = []
    additional_gids: list[int] = []
    intel_rdt: dict[str, Any] | None = None
    net_devices: list[NetDevice] = []

    def __bool__(self) -> bool:
        return self != ContainerEdits()


class SpecDevice(_Part, frozen=True):
    name: str = ""
    annotations: dict[str, str] = {}
    container_edits: ContainerEdits = ContainerEdits()


class Spec(_Part, frozen=True):
    cdi_version: str = ""
    kind: str = ""
    annotations: dict[str, str] = {}
    devices: list[SpecDevice] = []
    container_edits: ContainerEdits = ContainerEdits()


def parse_name(name: str) -> tuple[str, str, str]:
    """Split `vendor/class=device` into its three parts."""
    kind, _, device = name.partition("=")
    if not is_cdi_name(name):
        raise CdiError(
            f"invalid CDI device name {name!r}",
            "write it as vendor/class=name, such as example.com/gpu=gpu0",
        )
    vendor, _, device_class = kind.partition("/")
    return vendor, device_class, device


def crashes_runtime(kind: str) -> bool:
    """The runtimes' CDI library panics on a vendor or class of one letter, which is legal."""
    return any(len(part) == 1 for part in kind.split("/"))


def parse_spec(data: bytes, *, highest: str = VERSIONS[-1]) -> Spec:
    """Read a spec as a runtime would that knows the versions up to `highest`."""
    try:
        spec = msgspec.convert(_as_go_reads(_load(data), Spec), Spec)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise CdiError(
            f"failed to parse CDI Spec: {error}", "correct the file, or remove it"
        ) from None
    validate(spec, highest)
    return spec


def encode(spec: object) -> bytes:
    """JSON that means the same to a runtime, which reads it as YAML."""
    text = msgspec.json.encode(spec).decode()
    return _NOT_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def build_spec(kind: str, devices: dict[str, ContainerEdits]) -> Spec:
    """Make a valid spec of the lowest version that fits, which the most runtimes can read."""
    listed = [SpecDevice(name, container_edits=edits) for name, edits in devices.items()]
    spec = Spec(lowest_version(Spec(kind=kind, devices=listed)), kind, devices=listed)
    validate(spec)
    return spec


def lowest_version(spec: Spec) -> str:
    edits = _all_edits(spec)
    if any(
        e.net_devices or {"schemata", "enableMonitoring"} & set(e.intel_rdt or ()) for e in edits
    ):
        return "1.1.0"
    if any(e.intel_rdt is not None or e.additional_gids for e in edits):
        return "0.7.0"
    annotated = spec.annotations or any(device.annotations for device in spec.devices)
    if annotated or "." in spec.kind.partition("/")[2]:
        return "0.6.0"
    has_host_path = any(node.host_path for e in edits for node in e.device_nodes)
    if has_host_path or any(device.name[:1].isdigit() for device in spec.devices):
        return "0.5.0"
    if any(mount.type for e in edits for mount in e.mounts):
        return "0.4.0"
    return "0.3.0"


def validate(spec: Spec, highest: str = VERSIONS[-1]) -> None:
    if fault := next(_faults(spec, highest), None):
        raise CdiError(
            f"invalid CDI Spec: {fault}", "correct it: a runtime ignores the whole spec otherwise"
        )


def _faults(spec: Spec, highest: str) -> Iterator[str]:
    version = spec.cdi_version.removeprefix("v")
    if version not in VERSIONS[: VERSIONS.index(highest) + 1]:
        yield f"invalid version {spec.cdi_version!r}"
    elif VERSIONS.index(version) < VERSIONS.index(lowest_version(spec)):
        yield f"the spec version must be at least v{lowest_version(spec)}"
    if not CDI_KIND.fullmatch(spec.kind):
        yield f"invalid kind {spec.kind!r}, which must be vendor/class"
    if not spec.devices:
        yield "no devices"
    seen = set()
    for device in spec.devices:
        if not CDI_DEVICE.fullmatch(device.name):
            yield f"invalid device name {device.name!r}"
        if device.name in seen:
            yield f"multiple device {device.name!r}"
        if not device.container_edits:
            yield f"device {device.name!r} has empty device edits"
        seen.add(device.name)
    for edits in _all_edits(spec):
        yield from _edit_faults(edits)


def _edit_faults(edits: ContainerEdits) -> Iterator[str]:
    for entry in (*edits.env, *(entry for hook in edits.hooks for entry in hook.env)):
        if entry.find("=") < 1:
            yield "invalid environment variable, which must be NAME=value"
    for node in edits.device_nodes:
        if not node.path:
            yield "invalid (empty) device path"
        if node.type not in ("", "b", "c", "u", "p"):
            yield f"device {node.path!r}: invalid type {node.type!r}"
        if node.permissions != "none" and set(node.permissions) - set("rwm"):
            yield f"device {node.path!r}: invalid permissions {node.permissions!r}"
    for mount in edits.mounts:
        if not (mount.host_path and mount.container_path):
            yield "invalid mount, empty host or container path"
    for hook in edits.hooks:
        if hook.hook_name not in STAGES:
            yield f"invalid hook name {hook.hook_name!r}"
        if not hook.path:
            yield f"invalid hook {hook.hook_name!r} with empty path"
    for interface in edits.net_devices:
        if not (interface.host_interface_name and interface.name):
            yield "invalid net device, empty name or host interface name"


def _all_edits(spec: Spec) -> list[ContainerEdits]:
    return [spec.container_edits, *(device.container_edits for device in spec.devices)]


def _load(data: bytes) -> object:
    """A runtime reads every spec as YAML, whatever its suffix. JSON is only a short cut."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        document, text = msgspec.json.decode(data), data.decode()
        if _SURROGATE.search(text.replace("\\\\", "")):
            raise ValueError("a runtime does not read a character escaped as a surrogate pair")
        if not _NOT_YAML.search(text):
            return document
    from nodeplug._lib.host.yaml_loader import load  # a driver only ever writes JSON

    if encoding_of(data) not in ("utf-8", "utf-8-sig", "utf-16"):
        raise ValueError("a runtime does not read its encoding")
    return load(data)


def _as_go_reads(value: Any, kind: Any) -> Any:
    """Go ignores the case of keys, reads null as absent, and makes text of a bare scalar."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e21:
        value = int(value)
    if kind is str and isinstance(value, int | float | None):
        return "" if value is None else str(value).lower()
    if isinstance(value, list) and get_origin(kind) is list:
        return [_as_go_reads(item, get_args(kind)[0]) for item in value]
    if isinstance(value, dict) and kind == dict[str, str]:
        return {_as_go_reads(key, str): _as_go_reads(item, str) for key, item in value.items()}
    if isinstance(value, dict):
        pairs = ((_fields(kind).get(str(k).lower(), (k, Any)), v) for k, v in value.items())
        return {key: _as_go_reads(item, of) for (key, of), item in pairs if item is not None}
    return value


@functools.cache
def _fields(kind: Any) -> dict[str, tuple[str, Any]]:
    fields = msgspec.structs.fields(kind) if kind in _Part.__subclasses__() else ()
    return {field.encode_name.lower(): (field.encode_name, field.type) for field in fields}
