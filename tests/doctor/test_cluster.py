"""What is collected from the API server, and that no credential comes along."""

import json

import pytest

from nodeplug._lib.wire.messages import cri_pb2 as cri
from nodeplug.doctor import facts as f
from nodeplug.doctor.collectors import objects
from nodeplug.doctor.rules import findings
from tests.doctor.fake_cluster import DRA
from tests.doctor.fake_node import PLUGINS, TOKEN, doctor, skipped

NODE = "/api/v1/nodes/node-1"
OWN_PODS = "/api/v1/pods?spec.nodeName=node-1"
METRICS = """\
kubernetes_build_info{compiler="gc",git_version="v1.34.3",minor="34"} 1
kubernetes_feature_enabled{name="DynamicResourceAllocation",stage=""} 1
plugin_manager_total_plugins{socket_path="/a.sock",state="actual_state_of_world"} 1
plugin_manager_total_plugins{socket_path="/b.sock",state="desired_state_of_world"} 1
"""


def dump(number, state="select"):
    call = "k8s.io/kubernetes/pkg/kubelet/cm/devicemanager.(*endpointImpl).allocate(0x1)"
    return f"goroutine 1 [running]:\nmain.main()\n\ngoroutine {number} [{state}]:\n{call}\n"


def pod(**spec):
    container = {"name": "main", "resources": {"limits": {"cpu": "1", "a.io/b": "1k"}}}
    return {
        "metadata": {"namespace": "n", "name": "p", "uid": "u"},
        "spec": {"nodeName": "node-1", "containers": [container]} | spec,
    }


def answers(more=()):
    status = {"capacity": {"cpu": "2", "a.io/b": "2"}, "nodeInfo": {"bootID": "one"}}
    return {
        DRA: {"versions": [{"version": "v1"}]},
        NODE: {"status": status | {"allocatable": status["capacity"]}},
        f"{NODE}/proxy/metrics": METRICS,
        f"{NODE}/proxy/debug/pprof/goroutine": "",
        "/api/v1/pods": [],
        f"{DRA}/v1/resourceslices": [],
        f"{DRA}/v1/deviceclasses": [],
    } | dict(more)


def test_a_quiet_cluster_is_spared_the_large_lists(node):
    node.api(answers())
    facts = node.collect()
    assert facts.metrics == f.MetricsFact("v1.34.3", True, ["/a.sock"])
    assert facts.node.capacity == {"a.io/b": 2}
    assert facts.claims == facts.events == facts.blocked_calls == []
    assert set(node.requests) == set(answers())


def test_a_pod_is_reduced_to_what_the_rules_need():
    claims = [{"name": "a", "resourceClaimName": "own"}, {"name": "b"}, {"name": "later"}]
    body = pod(resourceClaims=claims, securityContext={"runAsUser": 5, "fsGroup": 6})
    body["status"] = {"resourceClaimStatuses": [{"name": "b", "resourceClaimName": "made"}]}
    assert objects.pod(body, 0) == f.PodFact(
        "n/p",
        "u",
        admitted=False,
        resources={"a.io/b": 1000},
        claims=["n/own", "n/made"],
        users=[f.User("main", 5, [6], ["a.io/b"])],
        node="node-1",
        unmade_claims=["later"],
    )


def test_what_is_forbidden_is_skipped_with_the_access_that_it_needs(node):
    refused = {f"{NODE}/proxy/metrics": 403, f"{DRA}/v1/resourceslices": 403}
    node.api(answers(refused | {f"{DRA}/v1/deviceclasses": [{"metadata": 7}]}))
    facts = node.collect()
    assert "get nodes/proxy" in skipped(facts)["kubelet-metrics"]
    assert "list resourceslices" in skipped(facts)["slices"]
    assert "makes no sense" in skipped(facts)["object"]
    assert (facts.slices, facts.classes, facts.pods) == (None, [], [])


def test_a_wrong_node_name_is_not_taken_for_an_empty_node(node):
    node.api(answers())
    facts = node.collect(node_name="nope")
    assert "--node-name" in skipped(facts)["node"]
    assert facts.pods is facts.slices is None


def test_this_machines_files_are_not_held_against_another_node(node):
    node.write("/proc/sys/kernel/hostname", "laptop")
    node.write("/proc/sys/kernel/random/boot_id", "two")
    node.socket(f"{PLUGINS}/dead.sock", listening=False)
    node.api(answers())
    facts = node.collect(node_name="node-1")
    assert findings(facts) == []
    assert "kubectl debug node" in skipped(facts)["node-files"]


@pytest.mark.parametrize(
    ("second", "expected"),
    [(dump(7, "select, 12 minutes"), [f.BlockedCall("Allocate", 12)]), (dump(8), []), ("", [])],
)
def test_a_call_counts_as_blocked_only_if_a_second_dump_shows_it(
    node, monkeypatch, second, expected
):
    monkeypatch.setattr("nodeplug.doctor.collectors.cluster._CONFIRM_SECONDS", 0)
    node.api(answers({f"{NODE}/proxy/debug/pprof/goroutine": iter([dump(7), second]).__next__}))
    assert node.collect().blocked_calls == expected


def test_no_credential_and_no_control_character_reaches_any_output(node):
    secrets = [TOKEN, *(f"s3cret{number}" for number in range(9))]
    node.kubelet("--config=/k.yaml", "--odd", secrets[1], f"--node-labels=a={secrets[2]}")
    node.write("/k.yaml", {"staticPodURLHeader": {"X": [secrets[3]]}})
    config = {"enableCDI": True, "registry": {"auths": {"r": {"password": secrets[4]}}}}
    status = cri.StatusResponse(info={"config": json.dumps(config)})
    node.serve("/run/containerd/containerd.sock", Status=status)
    edits = {"env": [secrets[5]]}  # invalid, since it lacks a name
    devices = [{"name": "c", "containerEdits": edits}]
    node.write("/etc/cdi/a.json", {"cdiVersion": "0.3.0", "kind": "a.io/b", "devices": devices})
    node.write("/etc/cdi/b.yaml", f"env: [A={secrets[6]}\n: :")
    node.socket(f"{PLUGINS}/\x1b[2J\udcff.sock", listening=False)
    body = pod()
    body["spec"]["containers"][0] |= {"env": [{"value": secrets[7]}], "args": [secrets[8]]}
    message = f"NodePrepareResources failed: \x1b]0;x\x07\x9b token={secrets[9]}"
    event = {"metadata": {"namespace": "n"}, "involvedObject": {"uid": "u"}, "message": message}
    node.api(answers({OWN_PODS: [body], "/api/v1/events": [event]}))

    saved = node.root / "saved.json"
    live = ("--host-root", node.root, "--kubeconfig", node.kubeconfig)
    outputs = [doctor(*live, "--save", saved, "--with-text").output, doctor(*live, "--json").output]
    outputs += [saved.read_text(), doctor("--from", saved).output]

    for output in outputs:
        assert all(part in output for part in ("token=[redacted]", "a.json", "b.yaml", "x1b[2J"))
        assert not [secret for secret in secrets if secret in output]
        assert output.replace("\n", "").isprintable()
    assert saved.stat().st_mode & 0o077 == 0
