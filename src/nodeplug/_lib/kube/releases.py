"""How Kubernetes releases differ. Each range holds the minor versions that behave as it says.

Ask with `minor in FACT`, or `release.has(FACT)`. Every command imports this, so keep it light.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from nodeplug.errors import ConfigError

OLDEST, NEWEST = 21, 38  # that the embedded kubelet models
DEFAULT_MINOR = 34  # also what we assume of a cluster that does not say
DEFAULT = f"1.{DEFAULT_MINOR}"


def _since(minor: int) -> range:
    return range(minor, 10_000)  # a real cluster may be newer than any that we model


# The plugin watcher
ENCODES_AUTHORITY = _since(29)
RETRIES_FAILED_REGISTRATION = _since(36)

# The device manager
DIALS_BACK_BEFORE_ANSWERING = _since(25)
DIAL_BACK_ENDS_WITH_THE_CALL = _since(35)
ANY_STREAM_END_CLOSES_THE_NEWEST = range(25, 37)
TRACKS_PLUGINS_BY_SOCKET = _since(37)
CALLS_DEVICE_PLUGINS_LOCALHOST = _since(26)
SAYS_POD_WAS_REJECTED = _since(26)
CHECKS_HEALTH_AT_ADMISSION = _since(27)
PASSES_DEVICE_PLUGIN_CDI = _since(29)
RUNS_SIDECARS = _since(29)
SPARES_FILES_AT_START = _since(33)
KEEPS_RESERVATIONS = _since(38)  # which mends kubernetes#137534
PRINTS_EMPTY_MESSAGES = range(OLDEST, 34)

# The DRA manager
HAS_ALPHA_DRA = range(26, 32)
HAS_DRA = _since(32)
DRA_ON_BY_DEFAULT = _since(34)
DRA_LOCKED_ON = _since(35)
HAS_DRA_GATE = range(OLDEST, 38)  # after that, naming it prevents a start
KEEPS_SEVERAL_ENDPOINTS = _since(33)
DELAYS_THE_WIPE = _since(33)
MONITORS_CONNECTIONS = _since(34)
SPEAKS_DRA_V1 = _since(34)
LISTS_CLAIMS_IN_POD_RESOURCES = _since(34)
WATCHES_HEALTH = _since(34)
HONOURS_HEALTH_TIMEOUT = _since(35)
WATCHES_ONLY_ADVERTISED_HEALTH = _since(37)
KEEPS_SHARE_IDS = _since(35)

# The pod-resources service
KNOWS_POD_RESOURCES_GET = _since(27)
ANSWERS_POD_RESOURCES_GET = _since(34)  # before, its gate is off

# The API server
SKIPS_INCOMPLETE_POOLS = _since(35)  # the scheduler; before, only a request for all devices
HAS_POD_GROUPS = _since(36)
REPEATS_SHARED_DEVICES = range(34, 36)  # a count may be met with several shares of one device
GUARDS_ADMIN_ACCESS = _since(33)  # with a label on the namespace
SHORT_ADMIN_LABEL = range(33, 34)
SERVES_BOTH_DRA_BETAS = range(33, 34)
SERVES_DRA_V1 = _since(34)
SEPARATES_COUNTER_SETS = _since(35)  # from devices; the limits of a slice changed with that
HAS_LIST_ATTRIBUTES = _since(36)
MORE_TAINTS = _since(35)  # 16 instead of 4, and the effect None
MAPS_NODE_RESOURCES = range(36, 37)  # a device's nodeAllocatableResourceMappings
HAS_NODE_RESOURCES = _since(37)  # nodeAllocatableResources, which replaced them
AUTHORIZES_DEVICE_STATUS = _since(36)  # with verbs on resourceclaims/driver
SELECTS_SLICES_BY_POOL = _since(37)
VERSIONS_FIT_64_BITS = _since(38)  # each number of a `version` attribute


def dra_api_version(minor: int) -> str:
    """The version of resource.k8s.io that this release's kubelet asks the API server for."""
    if minor in HAS_DRA:
        return "v1" if minor in SERVES_DRA_V1 else "v1beta1"
    return "v1alpha3" if minor == 31 else "v1alpha2"


def parse_version(text: str) -> tuple[int, int, int] | None:
    """The first version in what a program says of itself, such as `Kubernetes v1.34.2-eks-1`."""
    found = re.search(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", text)
    return (int(found[1]), int(found[2]), int(found[3])) if found else None


def minor_of(text: str) -> int | None:
    found = parse_version(text)
    return found[1] if found else None


def server_minor(info: Mapping[str, object]) -> int:
    """The minor version whose rules an API server applies, from its answer to `/version`."""
    stated = str(info.get("emulationMinor") or info.get("minor")).rstrip("+")
    return minor_of(f"1.{stated}.0") or minor_of(str(info.get("gitVersion"))) or DEFAULT_MINOR


@dataclass(frozen=True)
class Release:
    minor: int

    @classmethod
    def parse(cls, text: str) -> "Release":
        """Takes `1.34`, `v1.34` or `1.34.3`. The patch number makes no difference."""
        if not isinstance(text, str):  # as a number, 1.30 is 1.3
            raise ConfigError(
                f"Kubernetes version {text!r} is not a string", f'quote it, as in "{DEFAULT}"'
            )
        match = re.fullmatch(r"v?1\.([0-9]{2})(\.[0-9]+)?", text)
        if not match or not OLDEST <= int(match[1]) <= NEWEST:
            raise ConfigError(
                f"Kubernetes version {text!r} is not modelled",
                f'choose one from "1.{OLDEST}" to "1.{NEWEST}"',
            )
        return cls(int(match[1]))

    def __str__(self) -> str:
        return f"1.{self.minor}"

    def has(self, behaviour: range) -> bool:
        return self.minor in behaviour

    def registration_authority(self, socket: Path) -> str:
        """The `:authority` header on a registration socket."""
        if self.has(ENCODES_AUTHORITY):
            return quote(bytes(socket), safe="!$&'()*+,;=:[]@")
        return quote(bytes(socket), safe="!$&'()*+,;=:[]@/")

    def device_authority(self, socket: Path) -> str:
        """The `:authority` header on a device plugin's service socket."""
        if self.has(CALLS_DEVICE_PLUGINS_LOCALHOST):
            return "localhost"
        return self.registration_authority(socket)

    def dra_authority(self, socket: Path) -> str:
        """The `:authority` header on a DRA driver's service socket."""
        return "localhost" if self.has(SPEAKS_DRA_V1) else self.registration_authority(socket)


def cdi_by_default(version: str) -> Literal["on", "off", "absent"] | None:
    """What a container runtime does, by the version that a Node shows: `containerd://2.1.4`.

    None where the version does not tell. cri-dockerd has long dropped CDI devices.
    """
    name, _, rest = version.partition("://")
    number = parse_version(rest)
    if name == "containerd" and number:
        return "on" if number >= (2, 0, 0) else "off" if number >= (1, 7, 2) else "absent"
    return "on" if name == "cri-o" else None
