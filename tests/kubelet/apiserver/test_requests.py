"""Request bodies of every format, well-formed and not, without the network in between."""

import json
import os

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodeplug._lib.kube.conversion import from_v1
from nodeplug.kubelet.apiserver import codec
from nodeplug.kubelet.apiserver.codec import MEDIA_TYPE
from nodeplug.kubelet.apiserver.http import HttpRequest
from nodeplug.kubelet.apiserver.registry import ObjectRegistry, Store
from nodeplug.kubelet.apiserver.router import Router, Watches
from nodeplug.kubelet.apiserver.schema import Features, parse_fields, schema
from tests.kubelet.apiserver import cases
from tests.kubelet.apiserver.objects import allocated, claim, device, resource_slice
from tests.kubelet.apiserver.protobuf import envelope, message

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "100")))
PATCHES = ["merge-patch+json", "strategic-merge-patch+json", "json-patch+json", "apply-patch+yaml"]


class Server:
    """Holds a slice and a claim, both named `a`."""

    def __init__(self, version="v1"):
        store = Store(lambda write: None)
        release = Features(34, (version,), Features.of(34, True, cases.ALL_GATES).gates)
        self.router = Router(ObjectRegistry(store, release), Watches(store), "token")
        self.slices = f"/apis/resource.k8s.io/{version}/resourceslices"
        self.claims = f"/apis/resource.k8s.io/{version}/namespaces/default/resourceclaims"
        for path, body in (
            (self.slices, resource_slice(device(), metadata={"name": "a"})),
            (self.claims, claim({"name": "a"})),
        ):
            assert self.send("POST", path, from_v1(body, version))[0] == 201

    def send(self, method, target, body=b"", media_type="application/json"):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"authorization": "Bearer token", "content-type": media_type}
        response = self.router.respond(HttpRequest(method, target, headers, body))
        reply = json.loads(response.body) if isinstance(response.body, bytes) else {}
        assert all(warning.isascii() and warning.isprintable() for warning in response.warnings)
        return response.status, reply

    def survives(self, *request):
        """The answer is success or a Status, and what is stored can be written back as it is."""
        status, reply = self.send(*request)
        assert status < 300 or (reply["kind"], reply["code"]) == ("Status", status)
        for path in (self.slices, self.claims):
            for item in self.send("GET", path)[1]["items"]:
                assert self.send("PUT", f"{path}/{item['metadata']['name']}", item) == (200, item)


ATTRIBUTES = [
    (2, message((1, "a"), (2, message((2, -1))))),
    (2, message((1, "b"), (2, message((3, 0))))),
]
CAPACITY = (3, message((1, "memory"), (2, message((1, message((1, "1024Mi")))))))
TAINT = (8, message((1, "hot"), (2, ""), (3, "NoSchedule"), (4, message((1, 86400), (2, 0)))))
SPEC = message(
    (1, "example.ai"),
    (2, message((1, "pool"), (2, 0), (3, 1))),
    (3, "node-1"),
    (6, message((1, "foo-0"), *ATTRIBUTES, CAPACITY, TAINT, (99, "from a newer client"))),
)
SLICE_IN_PROTOBUF = envelope(
    "ResourceSlice", message((1, message((1, "b"), (2, ""), (6, ""), (7, 0), (8, b""))), (2, SPEC))
)


def test_protobuf_is_read():
    server = Server()
    status, created = server.send("POST", server.slices, SLICE_IN_PROTOBUF, MEDIA_TYPE)
    assert status == 201
    assert created["spec"]["devices"] == [
        device(
            attributes={"a": {"int": -1}, "b": {"bool": False}},
            capacity={"memory": {"value": "1Gi"}},
            taints=[{"key": "hot", "effect": "NoSchedule", "timeAdded": "1970-01-02T00:00:00Z"}],
        )
    ]
    options = envelope("DeleteOptions", message((2, message((1, "another UID")))))
    assert server.send("DELETE", f"{server.slices}/b", options, MEDIA_TYPE)[0] == 409


@pytest.mark.parametrize(
    ("media_type", "body", "status"),
    [
        ("merge-patch+json", b'{"a":' * 100_000, 400),
        ("merge-patch+json", b'{"a":' * 900 + b"1" + b"}" * 900, 200),
        ("apply-patch+yaml", b"a: &a [1, 1]\nb: [*a, *a]", 400),
        ("apply-patch+yaml", b"a: " + b"[" * 600, 400),
        ("apply-patch+yaml", b"a: !!timestamp never", 400),
        ("apply-patch+yaml", b"metadata: {labels: {a: b}}", 200),
        ("json-patch+json", [{"op": "copy", "from": "", "path": f"/{i}"} for i in range(99)], 413),
    ],
    ids=["deep", "deep and unknown", "alias", "deep YAML", "bad tag", "YAML", "doubling"],
)
def test_bodies_that_would_take_long(media_type, body, status):
    server = Server()
    target = f"{server.slices}/a?fieldManager=m"
    assert server.send("PATCH", target, body, f"application/{media_type}")[0] == status


WORDS = sorted({name for fields in schema("v1beta1").values() for name in fields} | {"exactly"})
texts = st.sampled_from([*WORDS, "", "a", "1Gi", "$patch", "delete", "9999-12-31T23:59:59-23:00"])
texts |= st.text(max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
BODIES = [
    body if "kind" in body else {**claim({"name": "a"}), "status": body}
    for body, _ in cases.CASES.values()
    if len(json.dumps(body)) < 1000
]


def paths(value, prefix=()):
    yield prefix
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths(value[key], (*prefix, key))


def mutated(data, body):
    root = [json.loads(json.dumps(body))]
    for _ in range(data.draw(st.integers(0, 2))):
        *steps, last = data.draw(st.sampled_from(list(paths(root[0], (0,)))[::-1]))
        parent = root
        for step in steps:
            parent = parent[step]
        parent[last] = data.draw(values)
    return root[0]


@fuzz
@given(st.data(), st.sampled_from(["v1", "v1beta1"]), st.sampled_from(BODIES))
def test_damaged_objects(data, version, body):
    server = Server(version)
    collection = server.slices if body["kind"] == "ResourceSlice" else server.claims
    server.survives("POST", collection, mutated(data, from_v1(body, version)))
    body = from_v1(body, version) | {"metadata": {"name": "a"}}
    target = f"{collection}/a{'/status' * ('status' in body)}?fieldManager=m"
    server.survives("PUT", target, mutated(data, body))
    for media_type in data.draw(st.lists(st.sampled_from(PATCHES), max_size=2)):
        server.survives("PATCH", target, mutated(data, body), f"application/{media_type}")


@fuzz
@given(st.data(), st.sampled_from(["add", "remove", "replace", "move", "copy", "test"]), values)
def test_damaged_json_patches(data, verb, value):
    server = Server()
    target = f"{server.claims}/a/status"
    _, stored = server.send("PUT", target, claim({"name": "a"}) | {"status": allocated()})
    pointers = st.sampled_from(["".join(f"/{step}" for step in path) for path in paths(stored)])
    operation = {
        "op": verb,
        "path": data.draw(pointers),
        "from": data.draw(pointers),
        "value": value,
    }
    server.survives("PATCH", target, mutated(data, [operation]), "application/json-patch+json")


@fuzz
@given(st.integers(0, len(SLICE_IN_PROTOBUF)), st.integers(0, 3), st.binary(max_size=3))
def test_damaged_protobuf(position, removed, inserted):
    server = Server()
    body = SLICE_IN_PROTOBUF[:position] + inserted + SLICE_IN_PROTOBUF[position + removed :]
    server.survives("POST", server.slices, body, MEDIA_TYPE)
    server.survives("DELETE", f"{server.slices}/a", body, MEDIA_TYPE)


@fuzz
@given(values, st.data())
def test_opaque_bytes_are_taken_if_and_only_if_they_are_json(value, data):
    text = msgspec.json.encode([value]).decode()
    position = data.draw(st.integers(0, len(text)))
    inserted = data.draw(st.sampled_from(["", *'[]{},:"\\ 0e-.\n']))
    text = text[:position] + inserted + text[position + data.draw(st.integers(0, 1)) :]
    try:
        json.loads(text)
    except ValueError:
        with pytest.raises(ValueError, match="not JSON"):
            codec.stored(msgspec.Raw(text))
    else:
        shown = codec.as_json(codec.stored(msgspec.Raw(text)))
        assert json.loads(bytes(shown)) == json.loads(text)


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_a_claim_is_the_same_in_protobuf_as_in_json(version):
    server, compared = Server(version), 0
    accept = {"authorization": "Bearer token", "accept": MEDIA_TYPE}
    for name, (body, status) in cases.CASES.items():
        if name.startswith("slice") or status > 201:
            continue
        sent = msgspec.json.encode(from_v1(body if "kind" in body else claim(), version))
        code, stored = server.send("POST", server.claims, sent)
        assert code == 201, (name, stored)
        path = f"{server.claims}/{stored['metadata']['name']}"
        if "kind" not in body:
            stored = server.send("PUT", f"{path}/status", stored | {"status": body})[1]
        read = server.router.respond(HttpRequest("GET", path, accept)).body
        for target in (path, f"{path}/status"):
            assert server.send("PUT", target, read, MEDIA_TYPE) == (200, stored), name
        compared += 1
    assert compared > 10


PARAMETERS = ["watch", "fieldSelector", "labelSelector", "resourceVersion", "timeoutSeconds"]
scraps = st.text("a1/=!,() %-:&*[]{}\n'\"é", max_size=12)


@fuzz
@given(
    st.sampled_from(["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD"]),
    st.sampled_from(["", "/a", "/a/status"]) | scraps,
    st.dictionaries(st.sampled_from([*PARAMETERS, "fieldManager"]), scraps),
    st.binary(max_size=12) | scraps.map(str.encode) | values,
    st.sampled_from(["json", "yaml", "cbor", *PATCHES]),
)
def test_arbitrary_requests(method, suffix, query, body, media_type):
    server = Server()
    target = f"{server.claims}{suffix}?{'&'.join(map('='.join, query.items()))}"
    server.survives(method, target, body, f"application/{media_type}")


def test_discovery_has_the_fields_that_generated_clients_require():
    send = Server().send
    build = {"buildDate", "compiler", "gitCommit", "gitTreeState", "goVersion", "platform"}
    assert send("GET", "/version")[1].keys() == {"major", "minor", "gitVersion", *build}
    assert send("GET", "/api")[1]["serverAddressByClientCIDRs"] == []
    for path in ("/api/v1", "/apis/resource.k8s.io/v1"):
        for resource in send("GET", path)[1]["resources"]:
            assert resource.keys() >= {"name", "singularName", "namespaced", "kind", "verbs"}


def test_the_list_of_pods_is_forbidden_which_kubectl_describe_node_tolerates():
    status, reply = Server().send("GET", "/api/v1/pods?fieldSelector=spec.nodeName%3Da")
    assert (status, reply["reason"]) == (403, "Forbidden")


@pytest.mark.parametrize(
    "text",
    [
        "a=1string",
        "a=:int",
        "a=1:int,",
        "a=1:strnig",
        "a=1:int@",
        "a=1:int@DRANo",
        "b=2:int b=3:int",
        "a=1:int b=1:int",
    ],
)
def test_a_mistyped_field_of_the_schema_is_an_error(text):
    with pytest.raises(ValueError, match=text.split()[-1]):
        parse_fields(f"fine=9:?Taint@DRADeviceTaints {text}", ["Taint"])


@pytest.mark.parametrize(
    "operation",
    [
        {"op": "append", "path": "/spec/devices/0/name", "value": "x"},
        {"op": "remove", "path": "/spec/devices/1"},
        {"op": "copy", "from": "/spec/nothing", "path": "/spec/a"},
        {"op": "copy", "from": 1, "path": "/spec/a"},
        {"op": "add", "path": "spec", "value": 1},
        {"op": "add", "path": "/spec/a"},
        "add",
    ],
)
def test_a_json_patch_that_does_not_apply_changes_nothing(operation):
    server = Server()
    target = f"{server.slices}/a"
    before = server.send("GET", target)
    patch = [{"op": "replace", "path": "/spec/devices/0/name", "value": "b"}, operation]
    status, reply = server.send("PATCH", target, patch, "application/json-patch+json")
    assert (status, reply["message"]) == (422, "operation 1 of the JSON patch does not apply")
    assert server.send("GET", target) == before
