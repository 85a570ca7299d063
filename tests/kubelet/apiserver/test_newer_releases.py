"""What Kubernetes 1.37 added. No real server of that release has confirmed these."""

import pytest

from nodeplug.kubelet.apiserver import ApiError, EmbeddedApiServer
from nodeplug.kubelet.apiserver.codec import MEDIA_TYPE
from tests.kubelet.apiserver.http import Http
from tests.kubelet.apiserver.objects import allocated, claim, device, pool, resource_slice, result
from tests.kubelet.apiserver.protobuf import envelope, message

NODE_RESOURCES = {"DRANodeAllocatableResources": True}
GATES = NODE_RESOURCES | dict.fromkeys(
    ["DRADeviceCompatibilityGroups", "DRAOptionalNodeOperations", "DRAPartitionableDevicesType"],
    True,
)


def skipping(*operations):
    return resource_slice(device(), skipNodeOperations=list(operations))


def partition(attributes=None, **consumption):
    use = {"counterSet": "set", "counters": {"a": {"value": "1"}}, **consumption}
    return device(consumesCounters=[use], attributes=attributes or {"size": {"string": "half"}})


def grouped(*groups):
    return resource_slice(partition(compatibilityGroups=list(groups)))


def typed(*devices, by="example.ai/size"):
    return resource_slice(*devices, partitionTypeAttribute=by)


def using(name="cpu", **resource):
    capacity = {"cores": {"value": "8"}}
    return resource_slice(device(capacity=capacity, nodeAllocatableResources={name: resource}))


VALID = [
    skipping("NodePrepareResources", "*"),
    grouped("a", "b"),
    typed(partition(), device("whole")),
    typed(partition({"example.ai/size": {"string": ""}})),
    using(mapping={"capacityKey": "cores", "capacityMultiplier": "2"}),
    using("hugepages-2Mi", mapping={"deviceMultiplier": "2Mi"}, overhead={"perPod": "0"}),
]
INVALID = {
    "skipNodeOperations": [skipping("NodePrepareResources"), skipping("*", "*"), skipping("All")],
    "compatibilityGroups": [grouped("a", "b", "c"), grouped("a", "a"), grouped("A")],
    "partitionTypeAttribute": [typed(device()), typed(partition(), by="size")],
    "example.ai/size": [typed(partition({k: {"int": 1}})) for k in ("size", "other")],
    "nodeAllocatableResources": [
        using(),
        using(overhead={}),
        using(overhead={"perContainer": "-1"}),
        using("example.ai/gpu", overhead={"perPod": "1"}),
        using(mapping={"deviceMultiplier": "0"}),
        using(mapping={"capacityKey": "cores"}),
        using(mapping={"capacityKey": "other", "capacityMultiplier": "1"}),
    ],
}


async def test_new_fields_are_kept_only_behind_their_gates(tmp_path):
    for gates in (GATES, {}):
        async with EmbeddedApiServer(tmp_path, minor=37, gates=gates) as api:
            for body in VALID:
                stored = await api.create("ResourceSlice", body)
                assert (stored["spec"] == body["spec"]) == bool(gates), body


async def test_new_fields_are_validated(tmp_path):
    async with EmbeddedApiServer(tmp_path, minor=37, gates=GATES) as api:
        for field, bodies in INVALID.items():
            for body in bodies:
                with pytest.raises(ApiError, match=f"is invalid: .*{field}"):
                    await api.create("ResourceSlice", body)


async def test_a_result_names_the_skipped_operations(tmp_path):
    async with EmbeddedApiServer(tmp_path, minor=37, gates=GATES) as api:
        created = await api.create("ResourceClaim", claim())
        bad, good = (allocated(result(skipNodeOperations=[name])) for name in ("All", "*"))
        with pytest.raises(ApiError, match="skipNodeOperations"):
            await api.update_status("ResourceClaim", created | {"status": bad})
        stored = await api.update_status("ResourceClaim", created | {"status": good})
    assert stored["status"] == good


@pytest.mark.parametrize("minor", [36, 37])
async def test_node_resources_changed_their_shape(tmp_path, minor):
    shapes = {
        36: {"nodeAllocatableResourceMappings": {"cpu": {"allocationMultiplier": "2"}}},
        37: {"nodeAllocatableResources": {"cpu": {"mapping": {"deviceMultiplier": "2"}}}},
    }
    async with EmbeddedApiServer(tmp_path, minor=minor, gates=NODE_RESOURCES) as api:
        stored = await api.create(
            "ResourceSlice", resource_slice(device(**shapes[36], **shapes[37]))
        )
    assert stored["spec"]["devices"] == [device(**shapes[minor])]


async def test_node_resources_arrive_in_protobuf(tmp_path):
    overhead = message((4, message((1, message((1, "1Gi"))))))
    entry = message((1, "foo-0"), (14, message((1, "memory"), (2, overhead))))
    spec = message((1, "example.ai"), (2, message((1, "p"), (3, 1))), (3, "node-1"), (6, entry))
    body = envelope("ResourceSlice", message((1, message((1, "a"))), (2, spec)))
    async with EmbeddedApiServer(tmp_path, minor=37, gates=GATES) as api, Http(api) as http:
        headers = {"Content-Type": MEDIA_TYPE}
        reply = await http.request("POST", http.slices, content=body, headers=headers)
    resources = {"memory": {"overhead": {"perPod": "1Gi"}}}
    assert reply.json()["spec"]["devices"] == [device(nodeAllocatableResources=resources)]


async def test_slices_can_be_selected_by_pool_from_1_37(tmp_path):
    async with EmbeddedApiServer(tmp_path, minor=36) as api, Http(api) as http:
        reply = await http.get(http.slices, params={"fieldSelector": "spec.pool.name=a"})
        assert reply.status_code == 400
    async with EmbeddedApiServer(tmp_path, minor=37) as api, Http(api) as http:
        for name in "ab":
            await http.create(resource_slice(metadata={"name": name}, pool=pool(name=name)))
        assert await http.names(fieldSelector="spec.pool.name=a") == ["a"]
        await api.delete_collection("ResourceSlice", fields="spec.pool.name!=b")
        assert await http.names() == ["b"]
