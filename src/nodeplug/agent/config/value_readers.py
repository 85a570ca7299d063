"""The configuration's own kinds of value: IDs, paths, names and templates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from nodeplug._names import full_name, resource_name_problem
from nodeplug.agent import globs
from nodeplug.agent.config.readers import Invalid, Value, text
from nodeplug.agent.config.tree import Scalar

SUBSYSTEMS = (
    *("tty", "video4linux", "input", "hidraw", "sound", "block", "usb"),
    *("drm", "vfio", "accel", "apex", "uio", "infiniband_verbs"),
)
"""The usual ones. Any other will do as well."""

# What people take for a subsystem, such as a node's name, and the subsystem that they mean.
_NO_SUBSYSTEMS = {
    "tty(usb|acm|s)[0-9]*|serial|usb-serial": "tty",
    "video[0-9]*|v4l2?": "video4linux",
    "event[0-9]*": "input",
    "snd|audio|alsa": "sound",
    "disk|sd[a-z]": "block",
    "dri|card[0-9]*|render(d[0-9]*)?": "drm",
    "vfio[-_]pci": "vfio",
    "infiniband|uverbs[0-9]*": "infiniband_verbs",
}
_SUBSYSTEM = "[A-Za-z][A-Za-z0-9_-]*"
_CDI = r"[A-Za-z][A-Za-z0-9_.-]*/[A-Za-z][A-Za-z0-9_.-]*=[^/=]+"
_NUMBERS = "[0-9]{1,5}(-[0-9]{1,5})?(, ?[0-9]{1,5}(-[0-9]{1,5})?)*"
_MAX_PATH = 4096
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w+)\}")


@dataclass(frozen=True)
class HardwareId:
    """A vendor or product ID as four hex digits.

    `as_decimal` is the other reading of bare digits, which generic-device-plugin takes in a file.
    """

    hex: str
    as_decimal: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.hex


def _hardware_id(scalar: Scalar) -> HardwareId:
    written = scalar.text.strip().lower()
    decimal = None
    if not scalar.quoted and re.fullmatch("[1-9][0-9]{0,4}", written) and int(written) <= 0xFFFF:
        decimal = f"{int(written):04x}"
    if found := re.fullmatch("(?:0x)?([0-9a-f]{1,4})", written):
        return HardwareId(found[1].zfill(4), decimal)
    if decimal:  # five digits cannot be hex
        return HardwareId(decimal)
    raise Invalid(
        "is not an ID of four hex digits",
        'for a device that lsusb or lspci -n shows as 10c4:ea60, vendor is "10c4", product "ea60"',
    )


def _class(scalar: Scalar) -> str:
    if not (found := re.fullmatch("(?:0x)?([0-9a-f]{1,6})", scalar.text.strip().lower())):
        raise Invalid("is not a class code", 'write hex digits, as in "03" or "0302"')
    return "0" * (len(found[1]) % 2) + found[1]


def _address(scalar: Scalar) -> str:
    form = r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])"
    if not (found := re.fullmatch(form, scalar.text.strip().lower())):
        raise Invalid("is not a PCI address", 'write it as lspci -D does: "0000:01:00.0"')
    return f"{found[1] or '0000'}:{found[2]}"


def _mode(scalar: Scalar) -> int:
    if not (found := re.fullmatch("(?:0o?)?([0-7]{3})", scalar.text.strip())):
        raise Invalid("is not a file mode", 'write it in octal, as for chmod: "0660"')
    return int(found[1], 8)


def _path(scalar: Scalar) -> str:
    path = scalar.text.strip()
    if not path.startswith("/"):
        raise Invalid("is not an absolute path", "start it with '/'")
    if len(path) > _MAX_PATH:
        raise Invalid("is too long", f"keep it within {_MAX_PATH} characters")
    return path


def _fixed_path(scalar: Scalar) -> str:
    if not globs.is_literal(path := globs.clean(_path(scalar))):
        raise Invalid("is a glob", "name one node; 'subsystem' and 'name' choose the device's own")
    return path


def _name_glob(scalar: Scalar) -> str:
    if not (pattern := scalar.text.strip()) or "/" in pattern:
        raise Invalid("is not a name", "write a name or a glob without '/', such as 'a*'")
    return _glob(pattern)


def _node_glob(scalar: Scalar) -> str:
    if re.search("[,= ]", scalar.text.strip()):
        raise Invalid("is not a node's name", "write a list of names or globs: [edge-*, lab]")
    return _name_glob(scalar)


def _interface_glob(scalar: Scalar) -> str:
    if "#" in scalar.text:
        raise Invalid("is not an interface's name", "give what follows the '#' as vf")
    return _name_glob(scalar)


def _cdi(scalar: Scalar) -> str:
    if not re.fullmatch(_CDI, pattern := scalar.text.strip()):
        fix = 'write vendor/class=name, with a glob only in the name: "nvidia.com/gpu=*"'
        raise Invalid("does not name CDI devices", fix)
    return _glob(pattern)


def _subsystem(scalar: Scalar) -> str:
    if not re.fullmatch(_SUBSYSTEM, name := scalar.text.strip().lower()):
        raise Invalid("is not a subsystem", "use a name in /sys/class, such as tty or drm")
    for form, meant in _NO_SUBSYSTEMS.items():
        if re.fullmatch(form, name):
            raise Invalid("is not the subsystem of any node", f"did you mean {meant!r}?")
    return name


def _numbers(scalar: Scalar) -> str:
    written = scalar.text.strip()
    if not re.fullmatch(_NUMBERS, written) or not all(ranges(written)):
        raise Invalid("is not a list of numbers", 'write rising ranges and numbers: "0-3,7"')
    return written


def ranges(numbers: str) -> list[range]:
    """Those of a text such as "0-3,7"."""
    bounds = (part.split("-") for part in numbers.split(","))
    return [range(int(ends[0]), int(ends[-1]) + 1) for ends in bounds]


def _glob(pattern: str) -> str:
    if len(pattern) > _MAX_PATH:
        raise Invalid("is too long", f"keep it within {_MAX_PATH} characters")
    try:
        globs.check(pattern)
    except ValueError as error:
        fix = r"write a set as in [a-c] or [^0], and a literal [, ], - or \ after a backslash"
        raise Invalid(f"is not a valid glob: {error}", fix) from None
    return pattern


def _permissions(scalar: Scalar) -> str:
    if (letters := scalar.text.strip().lower()).strip("rwm"):
        raise Invalid("has letters other than r, w and m", "use read, write and mknod, as in 'rw'")
    return letters


def _domain(scalar: Scalar) -> str:
    domain = scalar.text.strip()
    if "/" in domain or resource_name_problem(f"{domain}/name"):
        fix = "use a lower-case DNS name outside kubernetes.io, such as devic.es"
        raise Invalid("cannot be the domain of a resource", fix)
    return domain


def _name(scalar: Scalar) -> str:
    name = scalar.text.strip()
    if problem := resource_name_problem(full_name(name, "domain")):
        fix = "use a name such as serial, or one with its own domain such as example.com/GPU_0"
        raise Invalid(f"is not a resource name: {problem}", fix)
    return name


def placeholders(template: str) -> list[str]:
    return [name for name in _PLACEHOLDER.findall(template) if name]


def fill(template: str, facts: Mapping[str, object]) -> str:
    """Replace each `{fact}`, with nothing where the device lacks it. `{{` and `}}` are braces."""
    return _PLACEHOLDER.sub(lambda m: str(facts.get(m[1], "")) if m[1] else m[0][0], template)


def _hex(digits: str) -> dict[str, object]:
    return {"type": ["string", "integer"], "pattern": f"^(0x)?[0-9A-Fa-f]{digits}$"}


def _in_any_case(pattern: str) -> str:
    """JSON Schema's patterns have no flags."""
    pattern = re.sub(r"(\[.*?\])|[a-z]", lambda m: m[1] or f"[{m[0]}{m[0].upper()}]", pattern)
    return pattern.replace("[a-z]", "[a-zA-Z]")


_ABSOLUTE = {"type": "string", "pattern": "^/", "maxLength": _MAX_PATH}

TEXT = Value(lambda scalar: scalar.text, {"type": ["string", "number", "boolean"]})
HARDWARE_ID = Value(_hardware_id, _hex("{1,4}"))
CLASS = Value(_class, _hex("{1,6}"))
ADDRESS = Value(_address, {"type": "string"})
MODE = Value(_mode, {"type": ["string", "integer"], "pattern": "^(0o?)?[0-7]{3}$"})
MOUNT_PATH = Value(_path, _ABSOLUTE)
GLOB = Value(lambda scalar: _glob(globs.clean(_path(scalar))), _ABSOLUTE)
FIXED_PATH = Value(_fixed_path, {**_ABSOLUTE, "pattern": r"^/[^*?\[\\]*$"})
NAME_GLOB = Value(_name_glob, {"type": ["string", "number"], "pattern": "^[^/]+$"})
NODE_GLOB = Value(_node_glob, {"type": ["string", "number"], "pattern": "^[^/,= ]+$"})
INTERFACE_GLOB = Value(_interface_glob, {"type": ["string", "number"], "pattern": "^[^/#]+$"})
CDI = Value(_cdi, {"type": "string", "pattern": f"^{_CDI}$"})
NUMBERS = Value(_numbers, {"type": ["string", "integer"], "pattern": f"^{_NUMBERS}$", "minimum": 0})
SUBSYSTEM = Value(
    _subsystem,
    {
        "anyOf": [{"enum": list(SUBSYSTEMS)}, {"type": "string", "pattern": f"^{_SUBSYSTEM}$"}],
        "not": {"type": "string", "pattern": f"^({_in_any_case('|'.join(_NO_SUBSYSTEMS))})$"},
    },
)
PERMISSIONS = Value(_permissions, {"type": "string", "pattern": "^[rwm]+$"})
DOMAIN = Value(_domain, {"type": "string", "format": "hostname"})
NAME = Value(_name, {"type": "string", "minLength": 1})
PORT = text(
    r"[0-9]+-[0-9]+(\.[0-9]+)*", "is not a USB port", "write it as sysfs does, such as 1-2.3"
)
DRIVER = text(r"[^/]+", "is not a driver's name", "write it as lsusb -t or lspci -k shows it")
VARIABLE = text(r"[^=]+", "cannot name a variable", "use a name without '='")
