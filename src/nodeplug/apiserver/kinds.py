"""The kinds of object that are served, and what each Kubernetes version serves of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nodeplug.kube import releases
from nodeplug.kube.conversion import GROUP
from nodeplug.model.errors import ConfigError

PLAIN = "Plain"  # the schema of a kind whose fields are kept as they come


@dataclass(frozen=True)
class Kind:
    name: str
    plural: str
    group: str
    namespaced: bool = False
    has_status: bool = False
    counts_generations: bool = False
    selectable: tuple[str, ...] = ("metadata.name",)
    version: str = "v1"  # in which it is stored
    schema: str = ""  # its message in the table of fields, if that has another name

    @property
    def message(self) -> str:
        return self.schema or self.name

    @property
    def is_dra(self) -> bool:
        """Only these are served in several versions."""
        return self.group == GROUP and self.schema != PLAIN

    @property
    def has_opaque(self) -> bool:
        return self.is_dra and self.name != "ResourceSlice"

    def api_version(self, version: str = "") -> str:
        version = version or self.version
        return f"{self.group}/{version}" if self.group else version

    def describe(self, name: str) -> str:
        """How the API server's messages name an object."""
        return f'{self.plural}.{self.group} "{name}"' if self.group else f'{self.plural} "{name}"'


NODE = Kind("Node", "nodes", "", has_status=True)
CLASS = Kind("DeviceClass", "deviceclasses", GROUP, counts_generations=True)
CLAIM = Kind(
    "ResourceClaim",
    "resourceclaims",
    GROUP,
    namespaced=True,
    has_status=True,
    selectable=("metadata.name", "metadata.namespace"),
)
SLICE = Kind(
    "ResourceSlice",
    "resourceslices",
    GROUP,
    counts_generations=True,
    selectable=("metadata.name", "spec.nodeName", "spec.driver", "spec.pool.name"),
)
KINDS = {kind.name: kind for kind in (NODE, CLASS, CLAIM, SLICE)}

_NAMES = ("metadata.name", "metadata.namespace")
_SUBJECT = tuple(f"involvedObject.{name}" for name in ("kind", "name", "namespace", "uid"))
# What plugins use besides. A real server has them too, but they need not be followed there.
SUNDRY_KINDS = (
    Kind("ConfigMap", "configmaps", "", True, selectable=_NAMES),
    Kind("Event", "events", "", True, selectable=(*_NAMES, *_SUBJECT, "reason", "type")),
    Kind("Event", "events", "events.k8s.io", True, selectable=_NAMES, schema="NewEvent"),
)

# Feature gate: the minor version that has it first, and the first where it is on by default.
GATES = {
    "DRAAdminAccess": (32, 34),
    "DRAResourceClaimDeviceStatus": (32, 33),
    "DRAPrioritizedList": (33, 34),
    "DRADeviceTaints": (33, 36),
    "DRAPartitionableDevices": (33, 36),
    "DRAConsumableCapacity": (34, 36),
    "DRADeviceBindingConditions": (34, 36),
    "DRAExtendedResource": (34, 36),
    "DRAListTypeAttributes": (36, None),
    "DRANodeAllocatableResources": (36, None),
    "DRADeviceCompatibilityGroups": (37, None),
    "DRAOptionalNodeOperations": (37, None),
    "DRAPartitionableDevicesType": (37, None),
}


@dataclass(frozen=True)
class Features:
    """What one API server serves."""

    minor: int
    dra_versions: tuple[str, ...]  # the preferred one first
    gates: Mapping[str, bool]  # all that this version has
    added: list[Kind] = field(default_factory=list)

    @classmethod
    def of(cls, minor: int, dra: bool, overrides: Mapping[str, bool]) -> "Features":
        known = {gate: default for gate, (since, default) in GATES.items() if since <= minor}
        if unknown := sorted(overrides.keys() - known.keys()):
            raise ConfigError(
                f"Kubernetes 1.{minor} has no DRA feature gate {unknown[0]}",
                f"Use one of {', '.join(known)}." if known else "Use Kubernetes 1.32 or newer.",
            )
        for gate, on in overrides.items():
            if not isinstance(on, bool):
                raise ConfigError(f"the gate {gate} is {on!r}", "give it True or False")
        defaults = {gate: since is not None and since <= minor for gate, since in known.items()}
        gates = {**defaults, **overrides}
        if not dra or minor not in releases.HAS_DRA:
            return cls(minor, (), {})
        newer_beta = ("v1beta2",) if minor in releases.SERVES_BOTH_DRA_BETAS else ()
        return cls(minor, (*newer_beta, releases.dra_api_version(minor)), gates)

    @property
    def kinds(self) -> list[Kind]:
        own = [kind for kind in KINDS.values() if self.dra_versions or not kind.group]
        return own + self.added

    def versions(self, kind: Kind) -> tuple[str, ...]:
        return self.dra_versions if kind.is_dra else (kind.version,)
