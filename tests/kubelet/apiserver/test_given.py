"""Events, and objects of kinds that the server is given."""

import pytest

from nodeplug._lib.kube.manifests import parse_manifest
from nodeplug.errors import ConfigError
from nodeplug.kubelet.apiserver import EmbeddedApiServer

OBJECTS = """
{apiVersion: example.com/v1alpha1, kind: Mouse, metadata: {name: jerry}, spec: {tail: 3}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: mice.example.com}
spec:
  {group: example.com, scope: Namespaced, names: {kind: Mouse, plural: mice},
   versions: [{name: v1alpha1}]}
---
{apiVersion: example.org/v2, kind: Policy, metadata: {name: "a:b"}, rules: [1]}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings, namespace: x}, data: {a: b}}
---
{apiVersion: v1, kind: Secret, metadata: {name: key}, stringData: {a: b}}
---
{apiVersion: v1, kind: Pod, metadata: {name: own, resourceVersion: "7"}, spec: {nodeName: a}}
---
{apiVersion: v1, kind: Node, metadata: {name: a, labels: {rack: "7"}}}
"""
MICE = "/apis/example.com/v1alpha1/namespaces/default/mice"
POLICY = {"default": "1", "validRange": {"min": "1"}}
SHARED = {
    "name": "d",
    "allowMultipleAllocations": True,
    "capacity": {"cores": {"value": "8", "requestPolicy": POLICY}},
}
POOL = {"name": "p", "generation": 1, "resourceSliceCount": 1}
SLICE = {
    "metadata": {"name": "s"},
    "spec": {"driver": "example.com", "nodeName": "a", "pool": POOL, "devices": [SHARED]},
}


async def test_given_objects_are_served_where_clients_look(api, http):
    node = await api.create("Node", {"metadata": {"name": "a", "labels": {"zone": "1"}}})
    api.load(parse_manifest(OBJECTS))

    async def get(path):
        return (await http.get(path)).json()

    assert (await get(f"{MICE}/jerry"))["spec"] == {"tail": 3}
    assert (await get("/apis/example.org/v2/policies/a:b"))["rules"] == [1]
    assert (await get("/api/v1/namespaces/x/configmaps/settings"))["data"] == {"a": "b"}
    assert (await get("/api/v1/namespaces/default/secrets/key"))["data"] == {"a": "Yg=="}
    assert len((await get("/api/v1/pods?fieldSelector=spec.nodeName%3Da"))["items"]) == 1
    assert "example.com" in [group["name"] for group in (await get("/apis"))["groups"]]
    patched = (await api.get("Node", "a"))["metadata"]
    assert patched["labels"] == {"zone": "1", "rack": "7"}
    assert patched["uid"] == node["metadata"]["uid"]


async def test_a_custom_object_can_be_written(api, http):
    api.load(parse_manifest(OBJECTS))
    mouse = (await http.get(f"{MICE}/jerry")).json()
    await http.request("PUT", f"{MICE}/jerry/status", json=mouse | {"status": {"fed": True}})
    await http.request(
        "PUT", f"{MICE}/jerry", json={"metadata": {"name": "jerry"}, "spec": {"tail": 4}}
    )
    stored = await api.get("Mouse", "jerry")
    assert (stored["spec"], stored["status"]) == ({"tail": 4}, {"fed": True})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{kind: Foo, metadata: {name: a}}", "Foo a: the apiVersion is None"),
        ("{apiVersion: v1, kind: ConfigMap, metadata: {name: a}, data: {a: 1}}", "a string"),
        ("{apiVersion: resource.k8s.io/v9, kind: DeviceClass, metadata: {name: a}}", "not find"),
        ("{apiVersion: a/v1, kind: CustomResourceDefinition, metadata: {name: a}}", "a group"),
    ],
)
async def test_a_bad_object_is_named(api, text, cause):
    with pytest.raises(ConfigError, match=cause):
        api.load(parse_manifest(text))


async def test_events_of_both_groups_are_kept_apart(http):
    old, new = "/api/v1", "/apis/events.k8s.io/v1"
    for root, text in ((old, "message"), (new, "note")):
        event = {"metadata": {"name": "node-1.17a"}, "reason": "Up", text: "it is up"}
        reply = await http.request("POST", f"{root}/namespaces/default/events", json=event)
        assert reply.status_code == 201
        (listed,) = (await http.get(f"{root}/events")).json()["items"]
        assert listed[text] == "it is up"


@pytest.mark.parametrize(("minor", "dropped"), [(34, []), (36, ["allowMultipleAllocations"])])
async def test_the_fields_of_a_feature_are_dropped_together(tmp_path, minor, dropped):
    async with EmbeddedApiServer(tmp_path, minor=minor) as api:
        api.dropped_device_fields.update(dropped)
        (device,) = (await api.create("ResourceSlice", SLICE))["spec"]["devices"]
        assert device == {"name": "d", "capacity": {"cores": {"value": "8"}}}
        fields = ("allowMultipleAllocations", "requestPolicy")
        assert api.gated_fields == dict.fromkeys(fields, "DRAConsumableCapacity")
