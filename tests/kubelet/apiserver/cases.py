"""Objects on both sides of each limit, with the status that Kubernetes 1.34 gives them.

The end-to-end tests send the same ones to real API servers.
"""

from tests.kubelet.apiserver.objects import (
    DRIVER,
    allocated,
    claim,
    condition,
    device,
    device_status,
    pool,
    request,
    resource_slice,
    result,
)

GATES_OF_1_33 = [
    "DRAAdminAccess",
    "DRAPrioritizedList",
    "DRADeviceTaints",
    "DRAPartitionableDevices",
]
ALL_GATES = dict.fromkeys(
    [*GATES_OF_1_33, "DRAConsumableCapacity", "DRADeviceBindingConditions"], True
)


def one(**fields):
    return resource_slice(device(**fields))


def attribute(name="a", **value):
    return one(attributes={name: value})


def memory(value):
    return one(capacity={"memory": {"value": value}})


def policy(shared=True, **fields):
    capacity = {"memory": {"value": "100", "requestPolicy": fields}}
    return one(allowMultipleAllocations=shared, capacity=capacity)


def many(count):
    return resource_slice(*(device(f"foo-{i}") for i in range(count)))


def numbered(count, value, prefix="a"):
    return {f"{prefix}{i}": value for i in range(count)}


def taints(count=1, **fields):
    taint = {"effect": "NoSchedule", "timeAdded": "2025-01-02T03:04:05+01:00", **fields}
    return one(taints=[{"key": f"example.ai/t{i}", **taint} for i in range(count)])


def counters(shared, *consumed, counter_set="set"):
    devices = [
        device(
            f"foo-{i}", consumesCounters=[{"counterSet": counter_set, "counters": numbered(n, ONE)}]
        )
        for i, n in enumerate(consumed)
    ]
    return resource_slice(
        *devices, sharedCounters=[{"name": "set", "counters": numbered(shared, ONE)}]
    )


def selected(*terms):
    return resource_slice(nodeName=None, nodeSelector={"nodeSelectorTerms": list(terms)})


def term(operator, *values):
    return {"matchExpressions": [{"key": "rack", "operator": operator, "values": list(values)}]}


def named(**metadata):
    return resource_slice(metadata={"generateName": "slice-", **metadata})


def configured(parameters, **fields):
    return claim(config=[{"opaque": {"driver": DRIVER, "parameters": parameters}, **fields}])


def reported(**fields):
    return allocated(devices=[device_status(**fields)])


ONE = {"value": "1"}
OWNER = {"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "1", "controller": True}
POD = {"resource": "pods", "name": "pod", "uid": "1"}
QUANTITIES = [
    "1024Mi",
    "1.5Gi",
    "0.5Ki",
    "1000",
    1500,
    0.5,
    "12e6",
    "1e-3",
    "0",
    "-5",
    "1000m",
    "0.1n",
]

SLICES = {
    201: {
        "no devices": resource_slice(),
        "128 devices": many(128),
        "upper-case driver": resource_slice(driver="Example.AI"),
        "driver of 63": resource_slice(driver="a" * 60 + ".ai"),
        "pool with slashes": resource_slice(pool=pool(name="a.b/c")),
        "generation 0": resource_slice(pool=pool(generation=0)),
        "all nodes": resource_slice(nodeName=None, allNodes=True),
        "node selector": selected(term("In", "a")),
        "per-device nodes": resource_slice(
            device(allNodes=True), nodeName=None, perDeviceNodeSelection=True
        ),
        "device name of 63": one(name="a" * 63),
        "32 attributes": one(attributes=numbered(32, {"int": 0})),
        "attribute name of 32": attribute("a" * 32, bool=False),
        "attribute with domain": attribute("Example.ai/_a", string=""),
        "string of 64 bytes": attribute(string="é" * 32),
        "largest int": attribute(int=2**63 - 1),
        "full version": attribute(version="1.2.3-rc.1+build.007"),
        **{f"quantity {value}": memory(value) for value in QUANTITIES},
        "4 taints": taints(4),
        "counters": counters(32, 32),
        "1024 consumed counters": counters(32, *[32] * 32),
        "binding conditions": one(bindingConditions=["Up"], bindingFailureConditions=["Down"]),
        "policy with values": policy(default="10", validValues=["10", "20"]),
        "policy with range": policy(
            default="10", validRange={"min": "0", "max": "50", "step": "5"}
        ),
        "unknown field": one(colour="red"),
        "null fields": one(attributes=None, taints=[]),
        "long generateName": named(generateName="a" * 100 + "-"),
        "owner and labels": named(ownerReferences=[OWNER], labels={"a.b/c": ""}),
    },
    422: {
        "129 devices": many(129),
        "repeated device": resource_slice(device(), device()),
        "no driver": resource_slice(driver=None),
        "driver of 64": resource_slice(driver="a" * 61 + ".ai"),
        "driver with underscore": resource_slice(driver="a_b.ai"),
        "no pool": resource_slice(pool=None),
        "upper-case pool": resource_slice(pool=pool(name="Node")),
        "pool with empty part": resource_slice(pool=pool(name="a//b")),
        "pool of 254": resource_slice(pool=pool(name="a/" * 126 + "aa")),
        "negative generation": resource_slice(pool=pool(generation=-1)),
        "slice count 0": resource_slice(pool=pool(resourceSliceCount=0)),
        "no node": resource_slice(nodeName=None),
        "empty node": resource_slice(nodeName=""),
        "bad node": resource_slice(nodeName="Node_1"),
        "node and all nodes": resource_slice(allNodes=True),
        "allNodes false": resource_slice(allNodes=False),
        "no selector term": selected(),
        "two selector terms": selected(term("Exists"), term("Exists")),
        "In without values": selected(term("In")),
        "unknown operator": selected(term("Near", "a")),
        "device node unasked": one(nodeName="node-1"),
        "device node missing": resource_slice(device(), nodeName=None, perDeviceNodeSelection=True),
        "device name of 64": one(name="a" * 64),
        "upper-case device": one(name="Foo"),
        "device with dot": one(name="a.b"),
        "device with newline": one(name="foo\n"),
        "unnamed device": one(name=""),
        "33 attributes and capacities": one(
            attributes=numbered(32, {"int": 0}), capacity={"c": ONE}
        ),
        "attribute name of 33": attribute("a" * 33, int=1),
        "attribute with dash": attribute("a-b", int=1),
        "attribute with empty domain": attribute("/a", int=1),
        "attribute starting with digit": attribute("1a", int=1),
        "capacity with dot": one(capacity={"a.b": ONE}),
        "attribute without value": attribute(),
        "attribute with two values": attribute(int=1, bool=True),
        "string of 65 bytes": attribute(string="é" * 32 + "a"),
        **{f"version {v}": attribute(version=v) for v in ("v1.2.3", "1.2", "1.02.3", "1.2.3-01")},
        "version of 65 bytes": attribute(version="1.2.3+" + "a" * 59),
        "5 taints": taints(5),
        "taint effect": taints(effect="PreferNoSchedule"),
        "taint effect None": taints(effect="None"),
        "taint value": taints(value="a b"),
        "33 shared counters": counters(33),
        "empty counter set": counters(0),
        "unknown counter": counters(1, 2),
        "unknown counter set": counters(1, 1, counter_set="other"),
        "1056 consumed counters": counters(32, *[32] * 33),
        "binding conditions alone": one(bindingConditions=["Up"]),
        "overlapping conditions": one(bindingConditions=["Up"], bindingFailureConditions=["Up"]),
        "policy on an exclusive device": policy(shared=False, default="1"),
        "policy without default": policy(validValues=["10"]),
        "policy with unsorted values": policy(default="10", validValues=["20", "10"]),
        "policy beyond capacity": policy(default="10", validRange={"min": "1", "max": "101"}),
        "policy off its step": policy(default="7", validRange={"min": "0", "step": "5"}),
        "no name": resource_slice(metadata={}),
        "upper-case generateName": named(generateName="Slice-"),
        "label value": named(labels={"a": "b c"}),
        "large annotations": named(annotations={"a": "b" * 2**18}),
        "owner without UID": named(ownerReferences=[{**OWNER, "uid": ""}]),
        "two controllers": named(ownerReferences=[OWNER, {**OWNER, "uid": "2"}]),
    },
    400: {
        "int too large": attribute(int=2**63),
        "int as string": attribute(int="1"),
        "int as float": attribute(int=1.5),
        "string as int": attribute(string=1),
        "bare capacity": one(capacity={"memory": "1Gi"}),
        "bad quantity": memory("1GB"),
        "bad time": taints(timeAdded="yesterday"),
        "devices as object": resource_slice(devices={"name": "foo-0"}),
    },
}

CLAIMS = {
    201: {
        "defaults": claim(),
        "all devices": claim(requests=[request(allocationMode="All")]),
        "32 requests": claim(requests=[request(f"r{i}") for i in range(32)]),
        "alternatives": claim(
            requests=[{"name": "main", "firstAvailable": [{"name": "a", "deviceClassName": "foo"}]}]
        ),
        "admin access": claim(requests=[request(adminAccess=True)]),
        "toleration": claim(requests=[request(tolerations=[{"key": "a", "value": "b"}])]),
        "constraint": claim(constraints=[{"matchAttribute": "example.ai/numa"}]),
        "configuration": configured({"a": [1, None, {}]}, requests=["main"]),
        "configuration of 10 KiB": configured({"a": "b" * (10240 - 8)}),
    },
    422: {
        "33 requests": claim(requests=[request(f"r{i}") for i in range(33)]),
        "repeated request": claim(requests=[request(), request()]),
        "empty request": claim(requests=[{"name": "main"}]),
        "no class": claim(requests=[request(deviceClassName="")]),
        "count with All": claim(requests=[request(allocationMode="All", count=2)]),
        "negative count": claim(requests=[request(count=-1)]),
        "constraint without domain": claim(constraints=[{"matchAttribute": "numa"}]),
        "configuration over 10 KiB": configured({"a": "b" * (10240 - 7)}),
        "configuration as list": configured([1]),
        "configuration for no request": configured({}, requests=["other"]),
    },
}

STATUSES = {
    200: {
        "allocated": allocated(),
        "256 consumers": allocated(reservedFor=[{**POD, "uid": str(i)} for i in range(256)]),
        "device status": reported(
            conditions=[condition()], data={"a": 1}, networkData={"ips": ["192.0.2.1/24"]}
        ),
    },
    422: {
        "reserved only": {"reservedFor": [POD]},
        "257 consumers": allocated(reservedFor=[{**POD, "uid": str(i)} for i in range(257)]),
        "repeated consumer": allocated(reservedFor=[POD, POD]),
        "33 results": allocated(*(result(device=f"foo-{i}") for i in range(33))),
        "result for no request": allocated(result(request="other")),
        "status of another device": reported(device="foo-1"),
        "9 conditions": reported(conditions=[condition(type=f"T{i}") for i in range(9)]),
        "condition without reason": reported(conditions=[condition(reason="")]),
        "condition without time": reported(conditions=[condition(lastTransitionTime=None)]),
        "data over 10 KiB": reported(data={"a": "b" * 10240}),
        "data as text": reported(data="text"),
        "address without prefix": reported(networkData={"ips": ["192.0.2.1"]}),
        "long interface name": reported(networkData={"interfaceName": "a" * 257}),
    },
}

CASES = {
    f"{group}: {name}": (body, status)
    for group, table in (("slice", SLICES), ("claim", CLAIMS), ("status", STATUSES))
    for status, bodies in table.items()
    for name, body in bodies.items()
}


async def verdict(http, name):
    """The status that a case gets, and what the server kept of it."""
    body, _ = CASES[name]
    if name.startswith("status"):
        created = await http.create(claim())
        reply = await http.put({**created, "status": body}, "/status")
    else:
        reply = await http.post(body)
    kept = reply.json() if reply.is_success else {}
    return reply.status_code, without_blanks({key: kept.get(key) for key in ("spec", "status")})


def without_blanks(value):
    """Go writes some empty fields as null or "", which no client can tell from absence."""
    if isinstance(value, dict):
        return {k: without_blanks(v) for k, v in value.items() if v not in (None, "")}
    return [without_blanks(item) for item in value] if isinstance(value, list) else value
