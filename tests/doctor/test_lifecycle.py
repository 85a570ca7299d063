"""A pod's way is broken at a random step, in the API server's objects."""

import random
import sys

import msgspec
import pytest

from nodeplug._lib.kube.selectors import compile_selector
from nodeplug.doctor import storage
from nodeplug.doctor.diagnose import diagnose
from tests.doctor.fake_cluster import answers, busy, document, find, run
from tests.doctor.fake_node import PLUGINS
from tools.synthetic_cluster import DRIVER, WIDGET, ago, condition

POD = "training/victim"
MODEL = f'device.attributes["{DRIVER}"].model'
MODES = ["--all-nodes", f"--pod={POD}", "--node-name=node-0"]
GIBBERISH = "the flux capacitor declines"


def unscheduled(cluster, *expressions, **request):
    cluster.claim("victim", *expressions, **request)
    return cluster.pod("victim", claim="victim")


def placed(cluster, rng, *, claim=None, passed=(), **status):
    """On node-0, and past these conditions."""
    if claim := rng.random() < 0.5 if claim is None else claim:
        cluster.allocate(cluster.claim("victim"), "node-0", "gpu-7")
    pod = cluster.pod("victim", "node-0", claim="victim" * claim, widgets=int(not claim))
    seconds = rng.choice([32, 600, 10**7])
    conditions = [condition(kind, seconds=seconds) for kind in ("PodScheduled", *passed)]
    pod["status"] = {"phase": "Pending", "conditions": conditions} | status
    return pod


def at_class(cluster, rng):
    if rng.random() < 0.5:
        return unscheduled(cluster, device_class="gpus")
    return cluster.pod("victim", claim="no-such-claim")


def at_selector(cluster, rng):
    return unscheduled(cluster, rng.choice([f'{MODEL} == "h100"', f'{MODEL}s == "l4"', "false"]))


def at_slices(cluster, rng):
    for each in cluster.objects["resourceslices"] if (tainted := rng.random() < 0.5) else ():
        for device in each["spec"]["devices"]:
            device["taints"] = [{"key": "broken", "effect": "NoSchedule"}]
    return unscheduled(cluster, count=1 if tainted else 9)


def at_capacity(cluster, rng):
    pod = cluster.pod("victim", widgets=5)
    if rng.random() < 0.5:
        pod["spec"]["containers"][0]["resources"]["limits"] = {"example.com/gadget": "1"}
    return pod


def at_holders(cluster, rng):
    if rng.random() < 0.5:
        return cluster.pod("victim", widgets=1)
    return unscheduled(cluster, f'{MODEL} == "a100"')


def at_scheduler(cluster, rng):
    pod = unscheduled(cluster)
    if rng.random() < 0.5:
        pod["status"]["conditions"] = []
    return pod


def at_admission(cluster, rng):
    rejection = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": GIBBERISH}
    return placed(cluster, rng, **rng.choice([{}, rejection]))


def at_topology(cluster, rng):
    return placed(cluster, rng, phase="Failed", reason="TopologyAffinityError")


def at_prepare(cluster, rng):
    pod = placed(cluster, rng, claim=True, startTime=ago(32))
    if message := rng.choice(["", GIBBERISH, f"DRA driver {DRIVER} is not registered"]):
        cluster.event(pod, "FailedPrepareDynamicResources", message)
    return pod


def at_sandbox(cluster, rng):
    pod = placed(cluster, rng, startTime=ago(32))
    message = rng.choice([GIBBERISH, 'no runtime for "kata" is configured'])
    cluster.event(pod, "FailedCreatePodSandBox", message)
    return pod


def at_runtime(cluster, rng):
    phase, waiting = rng.choice(
        [
            ("Pending", {"reason": "ContainerCreating"}),
            ("Pending", {"reason": "CreateContainerError", "message": GIBBERISH}),
            ("Running", {"reason": "CrashLoopBackOff", "message": "back-off 5m0s"}),
        ]
    )
    status = {
        "phase": phase,
        "containerStatuses": [{"name": "main", "state": {"waiting": waiting}}],
    }
    return placed(cluster, rng, passed=["PodReadyToStartContainers"], startTime=ago(32), **status)


def at_unprepare(cluster, rng):
    pod = placed(cluster, rng, claim=True, phase="Running", startTime=ago(600))
    pod["metadata"]["deletionTimestamp"] = ago(rng.choice([32, 600]))
    return pod


BREAKS = [value for name, value in globals().items() if name.startswith("at_")]


def without_cel(monkeypatch):
    monkeypatch.setitem(sys.modules, "nodeplug._lib.kube.cel", None)
    compile_selector.cache_clear()


@pytest.mark.parametrize("seed", range(120))
def test_a_broken_way_never_passes_for_healthy(node, monkeypatch, seed):
    rng = random.Random(seed)
    cluster, at_step = busy(rng.randint(1, 3)), rng.choice(BREAKS)
    at_step(cluster, rng)
    sources = ["events", "resourceclaims", "resourceslices", "deviceclasses", "nodes", "cel"]
    missing = rng.sample(sources, rng.choice([0, 0, 1, 3]))
    if "cel" in missing:
        without_cel(monkeypatch)
    node.api(answers(cluster, missing))

    saved = node.root / "facts"
    findings = document(node, "doctor", rng.choice(MODES), "--save", saved)["findings"]

    assert GIBBERISH not in saved.read_text()
    again = msgspec.to_builtins(diagnose(storage.load(saved)).findings)
    assert [each | {"evidence": []} for each in again] == [f | {"evidence": []} for f in findings]
    (finding,) = [each for each in findings if POD in each["pods"]]
    assert finding["severity"] in ("error", "warning")
    if not missing:
        assert findings == [finding]
        assert finding["step"] == at_step.__name__.removeprefix("at_")


@pytest.mark.parametrize("mode", ["--all-nodes", "--pod=training/gpu-node-0-3", MODES[2]])
def test_a_busy_cluster_gives_no_finding(node, mode):
    cluster = busy()
    starting = placed(cluster, random.Random(0), startTime=ago(1))
    starting["status"]["conditions"] = [condition("PodScheduled", seconds=1)]
    find(cluster, "pods", "gpu-node-0-0")["metadata"]["deletionTimestamp"] = ago(-30)
    find(cluster, "pods", "gpu-node-0-1")["status"]["phase"] = "Succeeded"
    cluster.event(find(cluster, "pods", "gpu-node-0-2"), "FailedScheduling", "1 Insufficient a/b")
    node.api(answers(cluster))
    report = document(node, "doctor", mode)
    assert (report["findings"], report["examined"]) == ([], True)


def test_a_selector_shows_the_clause_that_fails_beside_the_values(node):
    unscheduled(cluster := busy(), f'{MODEL} == "h100" && device.attributes["{DRIVER}"].index < 3')
    node.api(answers(cluster))
    output = run(node, "doctor", "--pod=victim", "-n", "training").output
    assert f'`{MODEL} == "h100"` is met by no device: {DRIVER}/model is "a100", "l4".' in output
    assert "index" not in output


def test_without_cel_the_doctor_says_what_it_skipped(node, monkeypatch):
    without_cel(monkeypatch)
    unscheduled(cluster := busy(), "false")
    node.api(answers(cluster))
    result = run(node, "doctor", "--all-nodes")
    assert result.exit_code == 1
    assert "pip install 'nodeplug[cel]'" in result.output


def test_equal_findings_fold_across_nodes_and_survive_saving(node):
    cluster = busy(3)
    for index in range(3):
        status = find(cluster, "pods", f"plugin-node-{index}")["status"]["containerStatuses"][0]
        status["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
    log = "/api/v1/namespaces/kube-system/pods/plugin-node-0/log"
    node.api(answers(cluster) | {log: "dial unix /a/kubelet.sock: odd\npassword=hunter2\n"})
    saved = node.root / "facts"
    report = document(node, "doctor", "--all-nodes", "--save", saved, "--with-text")
    (finding,) = report["findings"]
    assert finding["title"] == "The plugin kube-system/plugin keeps crashing"
    assert finding["nodes"] == ["node-0", "node-1", "node-2"]
    assert "Log: password=[redacted]" in finding["evidence"]
    assert [path for path in node.requests if path.endswith("/log")] == [log]
    assert msgspec.to_builtins(diagnose(storage.load(saved))) == report


def test_other_tenants_are_left_out_by_namespace_and_by_pod(node):
    cluster = busy()
    cluster.pod("victim", widgets=1)
    cluster.pod("greedy", widgets=5, namespace="default")
    node.api(answers(cluster))

    def pods(*arguments):
        return [each["pods"] for each in document(node, "doctor", *arguments)["findings"]]

    assert pods("--all-nodes") == [["default/greedy"], [POD]]
    assert pods("--all-nodes", "--namespace=training") == pods("--pod", POD) == [[POD]]
    assert pods("--pod=greedy") == [["default/greedy"]]
    assert "has no pod default/victim" in run(node, "doctor", "--pod=victim").stderr


@pytest.mark.parametrize(("phase", "found"), [("Running", True), ("Succeeded", False)])
def test_a_pod_that_is_just_ending_is_not_taken_for_forgotten(node, monkeypatch, phase, found):
    monkeypatch.setattr("nodeplug.doctor.collectors.cluster._STATUS_SECONDS", 0)
    cluster = busy()
    pod = find(cluster, "pods", "widget-node-1-0")
    later = pod | {"status": pod["status"] | {"phase": phase}}
    checkpoint = {"Data": {"RegisteredDevices": {WIDGET: ["a"]}}}
    node.write(f"{PLUGINS}/kubelet_internal_checkpoint", checkpoint)
    node.api(
        answers(cluster) | {"/api/v1/pods?spec.nodeName=node-1": iter([[pod], [later]]).__next__}
    )
    ids = [each["id"] for each in document(node, "doctor")["findings"]]
    assert ("allocation-forgotten" in ids) == found


def test_unknown_causes_fold_only_if_their_words_are_alike(node):
    cluster = busy()
    messages = {
        "node-0": ["disk 1 is odd", "fan is loud"],
        "node-1": ["lamp is dim", "disk 2 is odd"],
    }
    for name, own in messages.items():
        for index, message in enumerate(own):
            status = find(cluster, "pods", f"widget-{name}-{index}")["status"]
            status["containerStatuses"][0]["state"] = {"waiting": {"message": message}}
    node.api(answers(cluster))
    findings = document(node, "doctor", "--all-nodes")["findings"]
    assert [(each["evidence"][1], len(each["pods"])) for each in findings] == [
        ("disk 1 is odd", 2),
        ("fan is loud", 1),
        ("lamp is dim", 1),
    ]


def test_the_evidence_is_that_of_the_pod_that_was_named(node):
    cluster = busy()
    cluster.pod("other", widgets=2)
    cluster.pod("victim", widgets=1)
    node.api(answers(cluster))
    output = run(node, "doctor", "--pod", POD).output
    assert "It asks for 1," in output
    assert "training/other" not in output


def plugin_status(cluster):
    return find(cluster, "pods", "plugin-node-0")["status"]["containerStatuses"][0]


def ended(code, reason):
    times = {"startedAt": ago(20), "finishedAt": ago(19)}
    return {"terminated": {"exitCode": code, "reason": reason, **times}}


@pytest.mark.parametrize(("policy", "found"), [("Always", ["plugin-crashing"]), ("OnFailure", [])])
def test_a_plugin_that_keeps_ending_with_status_0_is_in_a_loop(node, policy, found):
    plugin_status(cluster := busy()).update(state=ended(0, "Completed"), restartCount=4)
    find(cluster, "pods", "plugin-node-0")["spec"]["restartPolicy"] = policy
    node.api(answers(cluster))
    assert [each["id"] for each in document(node, "doctor", "--all-nodes")["findings"]] == found


def test_an_init_container_that_succeeded_at_last_is_in_no_loop(node):
    status = {"name": "setup", "state": ended(0, "Completed"), "restartCount": 4}
    find(cluster := busy(), "pods", "plugin-node-0")["status"]["initContainerStatuses"] = [status]
    node.api(answers(cluster))
    assert document(node, "doctor", "--all-nodes")["findings"] == []


def test_what_a_plugin_logged_is_not_blamed_when_it_ran_out_of_memory(node):
    plugin_status(cluster := busy()).update(state=ended(137, "OOMKilled"), restartCount=4)
    log = "/api/v1/namespaces/kube-system/pods/plugin-node-0/log"
    node.api(answers(cluster) | {log: "Failed to initialize NVML: Unknown Error\n"})
    (finding,) = document(node, "doctor", "--all-nodes")["findings"]
    assert "memory limit" in finding["fix"]


def test_a_request_that_was_not_examined_is_not_said_to_be_met(node):
    unscheduled(cluster := busy(), "notInOurLibrary(device)")
    constraints = [{"matchAttribute": f"{DRIVER}/model"}]
    find(cluster, "resourceclaims", "victim")["spec"]["devices"]["constraints"] = constraints
    node.api(answers(cluster))
    output = run(node, "doctor", "--pod", POD).output
    assert "was not examined" in output
    assert "can be met alone" not in output


def test_a_pod_cannot_be_in_two_namespaces(node):
    node.api(answers(busy()))
    result = run(node, "doctor", "--pod=training/gpu-node-0-3", "-n", "default")
    assert (result.exit_code, "two namespaces" in result.stderr) == (2, True)
    assert run(node, "doctor", "--pod=training/gpu-node-0-3", "-n", "training").exit_code == 0
