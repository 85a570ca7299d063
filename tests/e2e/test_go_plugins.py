"""Plugins on the Kubernetes project's Go libraries, against the embedded kubelet."""

import re
import subprocess
from pathlib import Path

import pytest

from nodeplug.harness import Harness
from nodeplug.kubelet.apiserver.schema import GATES, KINDS, SUNDRY_KINDS, schema
from tests.e2e.needs import require
from tools import go_peers
from tools.go_peers import DRIVER, RESOURCE

pytestmark = pytest.mark.timeout(900)  # the first build is slow

GO_MODULES_MINOR = 36  # of k8s.io/api in go.mod
DRA_FLAGS = ["--kubelet-root={root}", "--cdi-directory={cdi_directory}"]


@pytest.fixture(autouse=True)
def go():
    require("go")


@pytest.mark.parametrize("kubernetes", ["1.21", "1.25", "1.34"])
async def test_the_device_plugin_serves_pods_across_a_restart(kubernetes):
    command = [go_peers.build("device-plugin"), "--plugin-directory={plugin_directory}"]
    async with Harness(kubernetes=kubernetes, timeout=60) as kubelet:
        await kubelet.spawn(command)
        first = await kubelet.run_pod({RESOURCE: 2})
        await kubelet.restart()
        await kubelet.wait_for_resource(RESOURCE, healthy=8)
        second = await kubelet.run_pod({RESOURCE: 6})
    given = [pod.env["FOO"].split(",") for pod in (first, second)]
    assert sorted(given[0] + given[1]) == [f"foo-{i}" for i in range(8)]
    assert {node.container_path for node in first.nodes} == {f"/dev/{id_}" for id_ in given[0]}


@pytest.mark.parametrize(
    ("kubernetes", "api_server"),
    [*((version, "embedded") for version in ("1.32", "1.33", "1.34", "1.36")), ("1.34", "real")],
)
async def test_the_dra_driver_publishes_and_serves_pods(kubernetes, api_server):
    command = [go_peers.build("dra-driver"), *DRA_FLAGS, "--devices=130"]
    async with Harness(kubernetes=kubernetes, api_server=api_server, timeout=60) as kubelet:
        await kubelet.spawn(command)
        await kubelet.wait_for_driver(DRIVER, devices=130)
        first, second = await kubelet.slices()
        assert (len(first["spec"]["devices"]), len(second["spec"]["devices"])) == (128, 2)
        assert first["spec"]["devices"][0] == {
            "name": "foo-0",
            "attributes": {
                "firmware": {"version": "1.2.3"},
                "index": {"int": 0},
                "model": {"string": "foo"},
                "spare": {"bool": False},
            },
            "capacity": {"memory": {"value": "80Gi"}},
        }
        node = await kubelet.api.get("Node", kubelet.node_name)
        assert first["metadata"]["ownerReferences"][0]["uid"] == node["metadata"]["uid"]

        pod = await kubelet.run_pod(
            claims=[await kubelet.create_claim(DRIVER, devices=["foo-129"])]
        )
        assert pod.env == {"FOO_129": "1"}
        assert [node.container_path for node in pod.nodes] == ["/dev/foo-129"]
        await kubelet.delete_pod(pod)
        assert list(kubelet.cdi_directory.iterdir()) == []


async def test_the_dra_driver_updates_and_deletes_the_slices_of_its_predecessor():
    command = [go_peers.build("dra-driver"), *DRA_FLAGS]
    async with Harness(timeout=60) as kubelet:
        before = await kubelet.spawn([*command, "--devices=130"])
        await kubelet.wait_for_driver(DRIVER, devices=130)
        await before.stop()
        after = await kubelet.spawn([*command, "--devices=3"])
        await kubelet.wait_for_slices(
            lambda found: [len(s["spec"]["devices"]) for s in found] == [3]
        )
        writes = {request.verb for request in kubelet.api.requests if request.is_write}
        assert writes == {"create", "update", "delete"}
        assert [request for request in kubelet.api.requests if request.code >= 400] == []
        assert "dropped" not in before.output + after.output


async def test_the_dra_driver_writes_device_status():
    """Only in v1: the Go library's UpdateStatus panics when it falls back to v1beta2."""
    command = [go_peers.build("dra-driver"), *DRA_FLAGS, "--report-status"]
    async with Harness(timeout=60) as kubelet:
        await kubelet.spawn(command)
        await kubelet.wait_for_driver(DRIVER)
        claim = await kubelet.create_claim(DRIVER)
        await kubelet.run_pod(claims=[claim])
        [status] = (await kubelet.api.get("ResourceClaim", claim.name))["status"]["devices"]
    assert (status["data"], status["networkData"]) == ({"speed": 100}, {"ips": ["192.0.2.1/24"]})
    assert status["conditions"][0]["reason"] == "Prepared"


def upstream_fields(version):
    """Number, type and whether it repeats, by message and field, from the Go modules' .proto."""
    listing = ["go", "list", "-m", "-f={{.Dir}}", "k8s.io/api", "k8s.io/apimachinery"]
    go_peers.build("dra-driver")  # which downloads them
    output = subprocess.check_output(listing, cwd=Path(go_peers.__file__).parent, text=True)
    api, machinery = map(Path, output.splitlines())
    messages = {}
    directories = [api / "events/v1", api / "core/v1", machinery / "pkg/apis/meta/v1"]
    for directory in (*directories, api / "resource" / version):
        text = re.sub(r"//.*", "", (directory / "generated.proto").read_text())
        for message, body in re.findall(r"message (\w+) \{(.*?)\}", text, re.DOTALL):
            fields = re.findall(r"(optional|repeated|map).*?(\w+)>? (\w+) = (\d+);", body)
            messages[message] = {name: (int(n), type_, how) for how, type_, name, n in fields}
        messages.setdefault("NewEvent", messages["Event"])  # the core group has that name too
    return messages


@pytest.mark.parametrize("version", ["v1", "v1beta2", "v1beta1"])
def test_the_field_table_agrees_with_the_go_modules(version):
    ours, theirs = schema(version, GO_MODULES_MINOR), upstream_fields(version)
    scalars = {"int": "int64", "quantity": "Quantity", "time": "Time", "raw": "RawExtension"}

    def compare(our_name, their_name):
        upstream = dict(theirs[their_name])
        if wrapper := upstream.pop("deviceConfiguration", None):
            upstream["opaque"] = (wrapper[0], "OpaqueDeviceConfiguration", "optional")
        if not our_name.startswith(("Node", "DeleteOptions")):
            assert upstream.keys() <= ours[our_name].keys(), their_name
        for field in (field for field in ours[our_name].values() if field.number):
            if field.gate and GATES[field.gate][0] > GO_MODULES_MINOR:
                assert field.name not in upstream, "raise GO_MODULES_MINOR"
                continue
            number, type_, how = upstream[field.name]
            assert (field.number, {"*": "repeated", "%": "map"}.get(field.mark, "optional")) == (
                number,
                how,
            ), field
            if field.type in ours:
                compare(field.type, type_)
            else:
                wire_type = "int64" if type_ == "int32" else type_  # both are varints
                assert scalars.get(field.type, field.type) == wire_type, field

    for name in (*KINDS, *(kind.message for kind in SUNDRY_KINDS), "DeleteOptions"):
        compare(name, name)
