"""The fields of every served object: one table for protobuf, for JSON and for feature gates.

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
from dataclasses import dataclass
from functools import cache

from nodeplug.apiserver.kinds import GATES
from nodeplug.kube import releases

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
