"""A driver's device status on a real API server, and its variables on a real runtime."""

import subprocess

import msgspec
import pytest
from msgspec import Raw

from nodeplug._lib.kube.conversion import from_v1
from tests.e2e.dra_support import least_privileged
from tests.kubelet.apiserver.objects import SPELLINGS, claim, request
from tools.cluster import Served, wait_for

NAME = "status.example.com"
THEN = "2026-01-01T00:00:00Z"

DRIVER = """
import pathlib, time
import nodeplug

class Reporting(nodeplug.Driver):
    name = "status.example.com"

    def discover(self):
        yield nodeplug.Device("a", resource="thing", nodes=[nodeplug.DeviceNode("/dev/null")])

    def prepare(self, allocation):
        print("preparing", flush=True)
        while not pathlib.Path(__file__).with_name("go").exists():
            time.sleep(0.02)
        ready = {"type": "Ready", "status": "True", "reason": "Prepared", "observedGeneration": 0}
        new = {"type": "Programmed", "status": "True", "reason": "Prepared"}
        return nodeplug.Edits(status={"a": {"data": {"x": 1}, "conditions": [ready, new]}})
"""


def test_status_is_merged_with_what_a_controller_wrote(cluster):
    (path := cluster.scratch / "reporting.py").write_text(DRIVER)
    cluster.device_class(NAME, NAME)
    served = Served(cluster, path, "--kubeconfig", least_privileged(cluster)).wait_ready()
    cluster.claim("shared", NAME)
    pod = cluster.start_pod(claims=["shared"])
    served.process.wait_log("preparing")

    common = {"status": "True", "reason": "Fabric", "message": "", "lastTransitionTime": THEN}
    attached, ready = ({"type": type_, **common} for type_ in ("Attached", "Ready"))
    theirs = {"driver": NAME, "pool": cluster.node, "device": "a"}
    theirs |= {"conditions": [attached, ready], "networkData": {"interfaceName": "net1"}}
    cluster.patch("ResourceClaim", "shared", {"status": {"devices": [theirs]}}, "status")
    (cluster.scratch / "go").touch()
    cluster.wait_pod(pod, "Running")

    def ours():
        [entry] = cluster.get("ResourceClaim", "shared")["status"]["devices"]
        return "data" in entry and entry

    entry = wait_for(ours, "the driver's status", explain=served.process.tail)
    assert (entry["data"], entry["networkData"]) == ({"x": 1}, {"interfaceName": "net1"})
    assert entry["conditions"][:2] == [attached, ready | {"reason": "Prepared"}]
    assert [c["type"] for c in entry["conditions"][2:]] == ["Programmed"]


VALUE = "a\x7f\x85\x9f\u2028\uffff\U0001f600z"
PLAIN_DRIVER = f"""
import nodeplug

class Reporting(nodeplug.Driver):
    name = "status.example.com"

    def discover(self):
        return [nodeplug.Device(f"d{{i}}", resource="thing") for i in range(8)]

    def prepare(self, allocation):
        ready = {{"type": "Ready", "status": "True", "reason": "Prepared", "message": "é"}}
        network = {{"interfaceName": "net1", "ips": ["192.0.2.1/24"], "hardwareAddress": "2:0"}}
        status = {{"data": {{"x": 1}}, "conditions": [ready], "networkData": network}}
        return nodeplug.Edits(env={{"X": {VALUE!a}}}, status={{allocation.devices[0].id: status}})
"""


def serve_plain(cluster):
    (path := cluster.scratch / "reporting.py").write_text(PLAIN_DRIVER)
    cluster.device_class(NAME, NAME)
    return Served(cluster, path, "--kubeconfig", least_privileged(cluster)).wait_ready()


@pytest.mark.cluster("1.32", "1.33", "1.34")
def test_status_is_written_however_the_parameters_are_spelt(cluster):
    served = serve_plain(cluster)
    path = cluster.path("ResourceClaim")
    for name, parameters in SPELLINGS.items():
        config = [{"opaque": {"driver": "other.example.com", "parameters": Raw(parameters)}}]
        body = claim({"name": name}, requests=[request(deviceClassName=NAME)], config=config)
        create = ["kubectl", "create", "--raw", path, "-f", "-"]
        sent = msgspec.json.encode(from_v1(body, path.split("/")[3]))
        subprocess.run(create, input=sent, check=True, stdout=subprocess.DEVNULL)
    cluster.wait_pod(cluster.start_pod(claims=list(SPELLINGS)))
    listed = [cluster.get("ResourceClaim", name) for name in SPELLINGS]
    assert "cannot write" not in served.process.log()
    for each in listed:
        [entry] = each["status"]["devices"]
        assert (entry["data"], entry["conditions"][0]["message"]) == ({"x": 1}, "é")
        assert entry["networkData"]["ips"] == ["192.0.2.1/24"]


def test_characters_that_yaml_forbids_reach_the_container(cluster):
    serve_plain(cluster)
    cluster.claim("odd", NAME)
    shown = cluster.run_pod('printf %s "$X" | od -An -tx1', claims=["odd"])
    assert bytes.fromhex(shown).decode() == VALUE
