"""What is served: the kinds, what each Kubernetes version has of them, and the refusals.

One table holds the fields of every served object, for protobuf, for JSON and for feature gates.
A field is written `name=NUMBER:TYPE`, then `@Gate` if a feature gate guards it, or `~Gate` if it
came with that gate but is kept when the gate is off. NUMBER is the protobuf field number, or 0 if
only JSON carries the field here. TYPE may start with a mark:

    *  a list               ?  kept when zero (a pointer in Go)
    %  a map from strings   !  present even when it was not sent

An unmarked field is left out when it is zero or empty.
The type `raw` is JSON that is kept as bytes.
"""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cache

from nodeplug._lib.kube import releases
from nodeplug._lib.kube.conversion import GROUP
from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.objects import Object
from nodeplug.errors import ConfigError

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


_REASONS = {
    0: "",
    400: "BadRequest",
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    405: "MethodNotAllowed",
    406: "NotAcceptable",
    409: "Conflict",
    410: "Expired",
    413: "RequestEntityTooLarge",
    415: "UnsupportedMediaType",
    422: "Invalid",
    500: "InternalError",
}
_PROBLEMS_SHOWN = 20


def refusal(status: int, message: str, reason: str = "") -> ApiError:
    return ApiError(status, message, request="the API server", reason=reason or _REASONS[status])


def not_served() -> ApiError:
    return refusal(404, "the server could not find the requested resource")


def conflict(kind: Kind, name: str, why: str) -> ApiError:
    return refusal(409, f"Operation cannot be fulfilled on {kind.describe(name)}: {why}")


def invalid(kind: Kind, name: str, problems: list[str]) -> ApiError:
    subject = f"{kind.name}.{kind.group}" if kind.group else kind.name
    text = problems[0] if len(problems) == 1 else f"[{', '.join(problems[:_PROBLEMS_SHOWN])}]"
    return refusal(422, f'{subject} "{name}" is invalid: {text}')


def status_object(error: ApiError) -> Object:
    """A refusal as clients expect it in a reply."""
    return {
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Failure",
        "message": error.message,
        "reason": error.reason,
        "code": error.status,
    }


_REQUEST = """deviceClassName={}:!string selectors={}:*Selector allocationMode={}:string
    count={}:int tolerations={}:*Toleration~DRADeviceTaints
    capacity={}:?CapacityRequest@DRAConsumableCapacity"""
_DEVICE = """attributes={}:%Attribute capacity={}:%Capacity
    consumesCounters={}:*Consumption@DRAPartitionableDevices
    nodeName={}:?string@DRAPartitionableDevices
    nodeSelector={}:?NodeSelector@DRAPartitionableDevices
    allNodes={}:?bool@DRAPartitionableDevices taints={}:*Taint@DRADeviceTaints
    bindsToNode={}:?bool@DRADeviceBindingConditions
    bindingConditions={}:*string@DRADeviceBindingConditions
    bindingFailureConditions={}:*string@DRADeviceBindingConditions
    allowMultipleAllocations={}:?bool@DRAConsumableCapacity
    nodeAllocatableResourceMappings={}:%Mapping@DRANodeAllocatableResources
    nodeAllocatableResources=14:%NodeResource@DRANodeAllocatableResources"""
_SLICE_SPEC = """driver=1:!string pool=2:!Pool nodeSelector=4:?NodeSelector devices=6:*Device
    perDeviceNodeSelection=7:?bool@DRAPartitionableDevices
    sharedCounters=8:*CounterSet@DRAPartitionableDevices
    partitionTypeAttribute=9:?string@DRAPartitionableDevicesType
    skipNodeOperations=10:*string@DRAOptionalNodeOperations"""
_OBJECT = "apiVersion=0:string kind=0:string metadata=1:!Metadata"

_V1 = {
    "Metadata": """name=1:string generateName=2:string namespace=3:string selfLink=4:string
        uid=5:string resourceVersion=6:string generation=7:int creationTimestamp=8:time
        deletionTimestamp=9:time deletionGracePeriodSeconds=10:?int labels=11:%string
        annotations=12:%string ownerReferences=13:*Owner finalizers=14:*string
        managedFields=0:*json""",
    "Owner": """apiVersion=5:!string kind=1:!string name=3:!string uid=4:!string controller=6:?bool
        blockOwnerDeletion=7:?bool""",
    "DeleteOptions": "preconditions=2:!Preconditions dryRun=5:*string",
    "Status": "status=2:string message=3:string reason=4:string code=6:int",
    "Preconditions": "uid=1:?string resourceVersion=2:?string",
    "Taint": "key=1:!string value=2:string effect=3:!string timeAdded=4:time",
    "NodeSelector": "nodeSelectorTerms=1:*Term",
    "Term": "matchExpressions=1:*Requirement matchFields=2:*Requirement",
    "Requirement": "key=1:!string operator=2:!string values=3:*string",
    "Plain": _OBJECT,
    "ConfigMap": f"{_OBJECT} data=2:%string binaryData=0:%string immutable=4:?bool",
    # Events. Protobuf's times in microseconds are left out.
    "Event": f"""{_OBJECT} involvedObject=2:!Reference reason=3:string message=4:string
        source=5:!Source firstTimestamp=6:time lastTimestamp=7:time count=8:int type=9:string
        eventTime=0:string series=0:json action=12:string related=13:?Reference
        reportingComponent=14:!string reportingInstance=15:!string""",
    "NewEvent": f"""{_OBJECT} eventTime=0:string series=0:json reportingController=4:string
        reportingInstance=5:string action=6:string reason=7:string regarding=8:!Reference
        related=9:?Reference note=10:string type=11:string deprecatedSource=12:!Source
        deprecatedFirstTimestamp=13:time deprecatedLastTimestamp=14:time deprecatedCount=15:int""",
    "Reference": """kind=1:string namespace=2:string name=3:string uid=4:string apiVersion=5:string
        resourceVersion=6:string fieldPath=7:string""",
    "Source": "component=1:string host=2:string",
    # Nodes
    "Node": f"{_OBJECT} spec=2:!NodeSpec status=3:!NodeStatus",
    "NodeSpec": """podCIDR=1:string providerID=3:string unschedulable=4:bool taints=5:*Taint
        podCIDRs=7:*string""",
    "NodeStatus": """capacity=1:%quantity allocatable=2:%quantity phase=3:string
        conditions=4:*NodeCondition addresses=5:*NodeAddress nodeInfo=7:NodeInfo
        daemonEndpoints=0:json images=0:json runtimeHandlers=0:json features=0:json""",
    "NodeCondition": """type=1:!string status=2:!string lastHeartbeatTime=3:time
        lastTransitionTime=4:time reason=5:string message=6:string""",
    "NodeAddress": "type=1:!string address=2:!string",
    "NodeInfo": """machineID=1:string systemUUID=2:string bootID=3:string kernelVersion=4:string
        osImage=5:string containerRuntimeVersion=6:string kubeletVersion=7:string
        kubeProxyVersion=8:string operatingSystem=9:string architecture=10:string""",
    # Slices
    "ResourceSlice": f"{_OBJECT} spec=2:!SliceSpec",
    "SliceSpec": f"{_SLICE_SPEC} nodeName=3:?string allNodes=5:?bool",
    "Pool": "name=1:!string generation=2:!int resourceSliceCount=3:!int",
    "Device": "name=1:!string " + _DEVICE.format(*range(2, 14)),
    "Attribute": """int=2:?int bool=3:?bool string=4:?string version=5:?string
        ints=6:*int@DRAListTypeAttributes bools=7:*bool@DRAListTypeAttributes
        strings=8:*string@DRAListTypeAttributes versions=9:*string@DRAListTypeAttributes""",
    "Capacity": "value=1:!quantity requestPolicy=2:?Policy@DRAConsumableCapacity",
    "Policy": "default=1:?quantity validValues=3:*quantity validRange=4:?Range",
    "Range": "min=1:?quantity max=2:?quantity step=3:?quantity",
    "CounterSet": "name=1:!string counters=2:%Counter",
    "Consumption": """counterSet=1:!string counters=2:%Counter
        compatibilityGroups=3:*string@DRADeviceCompatibilityGroups""",
    "Counter": "value=1:!quantity",
    "Mapping": "capacityKey=1:?string allocationMultiplier=2:?quantity",
    "NodeResource": "mapping=3:?NodeMapping overhead=4:?Overhead",
    "NodeMapping": """capacityKey=1:?string capacityMultiplier=2:?quantity
        deviceMultiplier=3:?quantity""",
    "Overhead": "perPod=1:?quantity perContainer=2:?quantity",
    # Classes
    "DeviceClass": f"{_OBJECT} spec=2:!ClassSpec",
    "ClassSpec": """selectors=1:*Selector config=2:*ClassConfig
        extendedResourceName=4:?string@DRAExtendedResource""",
    "ClassConfig": "opaque=1:?Opaque",
    "Opaque": "driver=1:!string parameters=2:raw",
    "Selector": "cel=1:?Cel",
    "Cel": "expression=1:!string",
    # Claims
    "ResourceClaim": f"{_OBJECT} spec=2:!ClaimSpec status=3:!ClaimStatus",
    "ClaimSpec": "devices=1:!Devices",
    "Devices": "requests=1:*Request constraints=2:*Constraint config=3:*ClaimConfig",
    "Request": "name=1:!string exactly=2:?Exactly firstAvailable=3:*Subrequest@DRAPrioritizedList",
    "Exactly": _REQUEST.format(1, 2, 3, 4, 6, 7) + " adminAccess=5:?bool@DRAAdminAccess",
    "Subrequest": "name=1:!string " + _REQUEST.format(2, 3, 4, 5, 6, 7),
    "Toleration": """key=1:string operator=2:string value=3:string effect=4:string
        tolerationSeconds=5:?int""",
    "CapacityRequest": "requests=1:%quantity",
    "Constraint": """requests=1:*string matchAttribute=2:?string
        distinctAttribute=3:?string@DRAConsumableCapacity""",
    "ClaimConfig": "requests=1:*string opaque=2:?Opaque",
    "ClaimStatus": """allocation=1:?Allocation reservedFor=2:*Consumer
        devices=4:*DeviceStatus@DRAResourceClaimDeviceStatus""",
    "Allocation": """devices=1:!Allocated nodeSelector=3:?NodeSelector
        allocationTimestamp=5:time@DRADeviceBindingConditions""",
    "Allocated": "results=1:*Result config=2:*AllocatedConfig",
    "AllocatedConfig": "source=1:!string requests=2:*string opaque=3:?Opaque",
    "Result": """request=1:!string driver=2:!string pool=3:!string device=4:!string
        adminAccess=5:?bool@DRAAdminAccess tolerations=6:*Toleration~DRADeviceTaints
        bindingConditions=7:*string@DRADeviceBindingConditions
        bindingFailureConditions=8:*string@DRADeviceBindingConditions
        shareID=9:?string@DRAConsumableCapacity
        consumedCapacity=10:%quantity@DRAConsumableCapacity
        skipNodeOperations=11:*string@DRAOptionalNodeOperations""",
    "Consumer": "apiGroup=1:string resource=3:!string name=4:!string uid=5:!string",
    "DeviceStatus": """driver=1:!string pool=2:!string device=3:!string conditions=4:*Condition
        data=5:raw networkData=6:?Network shareID=7:?string@DRAConsumableCapacity""",
    "Condition": """type=1:!string status=2:!string observedGeneration=3:int
        lastTransitionTime=4:time reason=5:!string message=6:!string""",
    "Network": "interfaceName=1:string ips=2:*string hardwareAddress=3:string",
}

# v1beta2 has the fields of v1.
_V1BETA1 = _V1 | {
    "SliceSpec": f"{_SLICE_SPEC} nodeName=3:string allNodes=5:bool",
    "Device": "name=1:!string basic=2:?Basic",
    "Basic": _DEVICE.format(*range(1, 13)),
    "Request": """name=1:!string adminAccess=6:?bool@DRAAdminAccess
        firstAvailable=7:*Subrequest@DRAPrioritizedList """
    + _REQUEST.replace("!", "").format(2, 3, 4, 5, 8, 9),
    "Subrequest": "name=1:!string " + _REQUEST.format(2, 3, 4, 5, 7, 8),
}
# The fields that did not come and stay with their gate.
_RELEASES = {
    "nodeAllocatableResourceMappings": releases.MAPS_NODE_RESOURCES,
    "nodeAllocatableResources": releases.HAS_NODE_RESOURCES,
}
_NOTATION = re.compile(r"(\w+)=(\d+):([*%?!]?)(\w+)(?:([@~])(\w+))?")
_SCALARS = ("string", "int", "bool", "quantity", "time", "json", "raw")


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    number: int
    mark: str
    type: str
    gate: str
    guarded: bool


Schema = Mapping[str, Mapping[str, Field]]


@cache
def schema(version: str, minor: int = releases.DEFAULT_MINOR) -> Schema:
    """Each message's fields by name."""
    table = _V1BETA1 if version == "v1beta1" else _V1
    return {
        message: {
            field.name: field
            for field in parse_fields(text, table)
            if minor in _RELEASES.get(field.name, [minor])
        }
        for message, text in table.items()
    }


def parse_fields(text: str, messages: Container[str]) -> list[Field]:
    fields: list[Field] = []
    for word in text.split():
        if not (match := _NOTATION.fullmatch(word)):
            raise ValueError(f"{word} is not written name=NUMBER:TYPE")
        name, number, mark, type_, sign, gate = match.groups("")
        if not (type_ in _SCALARS or type_ in messages) or (gate and gate not in GATES):
            raise ValueError(f"{word} names an unknown type or gate")
        if any(name == other.name or 0 != int(number) == other.number for other in fields):
            raise ValueError(f"{word} repeats a name or a number")
        fields.append(Field(name, int(number), mark, type_, gate, guarded=sign == "@"))
    return fields
