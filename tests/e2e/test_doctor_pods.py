"""A pod's way is broken at each step on a real cluster, and the first finding is the cause."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.doctor_support import (
    DRIVER,
    WIDGET,
    doctor,
    first,
    forget_earlier_resources,
    ids,
    start,
    start_driver,
)
from tools.cluster import wait_for
from tools.cluster.cluster import NODEPLUG

pytestmark = pytest.mark.cluster("1.34")

MODEL = f'device.attributes["{DRIVER}"].model'


@pytest.fixture(autouse=True)
def fresh_node(cluster):
    forget_earlier_resources(cluster)


def wait_event(cluster, pod, reason):
    wait_for(lambda: reason in "".join(cluster.events(pod)), reason, explain=cluster.events)
    return pod


def refused(cluster, **options):
    pod = cluster.start_pod(**options)
    wait_for(lambda: cluster.get("Pod", pod)["status"].get("conditions"), "the scheduler's verdict")
    return pod


def start_widgets(cluster, *arguments):
    plugin = start(cluster, WIDGET, *arguments)
    cluster.wait_allocatable(WIDGET, 2)
    return plugin


def serve_agent(cluster, name, path, api, count=1):
    device = {"name": name, "groups": [{"count": count, "paths": [{"path": str(path)}]}]}
    cluster.serve("--listen", "127.0.0.1:0", "--api", api, "--device", json.dumps(device))
    if api == "dra":
        wait_for(lambda: cluster.slices("devic.es"), "slices")
        cluster.device_class(name, "devic.es")
    else:
        cluster.wait_allocatable(f"devic.es/{name}", count)


def test_a_selector_that_matches_nothing_and_one_that_fails(cluster):
    start_driver(cluster, attributes={"model": {"string": "l4"}})
    for name, expression, words in [
        ("picky", f'{MODEL} == "h100"', f'met by no device: {DRIVER}/model is "l4"'),
        ("typo", f'{MODEL}l == "l4"', f"the devices have {DRIVER}/model"),
    ]:
        cluster.claim(name, "things", selectors=[{"cel": {"expression": expression}}])
        pod = refused(cluster, claims=[name])
        assert words in first(doctor(cluster), "selector-unmet")
        cluster.delete("Pod", pod)


def test_pods_that_wait_for_held_devices_or_are_rejected_for_them(cluster, monkeypatch):
    start_widgets(cluster), start_driver(cluster)
    cluster.wait_pod(cluster.start_pod(name="holder", resources={WIDGET: 2}, claims=["thing"]))
    cluster.wait_pod(cluster.start_pod(nodeName=cluster.node, resources={WIDGET: 1}), "Failed")
    text = first(doctor(cluster), "rejected-devices-held", "warning")
    assert "held by default/holder" in text
    assert "reboot" not in text

    cluster.claim("second", "things")
    waiting = [refused(cluster, resources={WIDGET: 1}), refused(cluster, claims=["second"])]
    report = doctor(cluster)
    assert ids(report) == ["devices-held", "devices-held", "rejected-devices-held"]
    assert all("default/holder" in str(each["evidence"]) for each in report["findings"])
    assert ids(doctor(cluster, "--all-nodes")) == ids(report)
    assert ids(doctor(cluster, "--pod", waiting[1])) == ["devices-held"]

    monkeypatch.setenv("PATH", str(NODEPLUG.parent), prepend=os.pathsep)
    found = json.loads(cluster.kubectl("nodeplug", "status", "--context=test", "--json"))
    assert [(row["name"], row["total"], row["holders"]) for row in found["resources"]] == [
        (WIDGET, 2, [{"pod": "default/holder", "count": 2}]),
        (DRIVER, 1, [{"pod": "default/holder", "count": 1}]),
    ]
    assert {each["pod"] for each in found["waiting"]} == {f"default/{pod}" for pod in waiting}


def test_a_runtime_class_without_a_handler(cluster):
    start_widgets(cluster)
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    cluster.apply(kind | {"metadata": {"name": "vendor"}, "handler": "vendor"})
    pod = cluster.start_pod(resources={WIDGET: 1}, runtimeClassName="vendor")
    wait_event(cluster, pod, "FailedCreatePodSandBox")
    assert "no handler vendor" in first(doctor(cluster), "runtime-handler-missing")


def test_a_rejection_by_the_topology_manager(cluster):
    def restart_with(config):
        cluster.kubelet.stop(signal.SIGKILL)
        cluster.kubelet_config.write_text(json.dumps(config))
        cluster.kubelet.start()
        cluster.wait_schedulable()

    usual = json.loads(cluster.kubelet_config.read_text())
    try:
        restart_with(usual | {"topologyManagerPolicy": "single-numa-node"})
        start_widgets(cluster, "--fault", "two-numa-nodes")
        cluster.wait_pod(cluster.start_pod(resources={WIDGET: 2}), "Failed")
        assert str(cluster.kubelet_config) in first(doctor(cluster), "topology-mismatch")
    finally:
        restart_with(usual)


def test_a_crashing_plugin_comes_before_the_pod_that_lacks_it(cluster):
    last_words = "failed to create FS watcher: too many open files"
    volume = {"name": "plugins", "hostPath": {"path": str(cluster.plugin_directory)}}
    script = f"echo starting; echo {last_words}; exit 1"
    cluster.start_pod(script, "plugin", volumes=[volume], restartPolicy="Always")
    tenant = refused(cluster, resources={"example.com/never": 1})
    wait_event(cluster, "plugin", "BackOff")
    wait_for(lambda: "'restartCount': 0" not in cluster.describe_pod("plugin"), "a restart")
    for arguments in [], ["--pod", tenant]:
        text = first(report := doctor(cluster, *arguments), "plugin-crashing")
        assert "default/plugin keeps crashing" in text
        assert f"Log: {last_words}" in text
        assert "inotify" in text
        assert ids(report)[1:] == ["resource-not-offered"]


def test_a_lost_checkpoint(cluster):
    plugin = start_widgets(cluster)
    cluster.wait_pod(pod := cluster.start_pod(resources={WIDGET: 1}))
    cluster.kubelet.stop(signal.SIGKILL)
    plugin.stop()
    (checkpoint := cluster.plugin_directory / "kubelet_internal_checkpoint").unlink()
    cluster.kubelet.start()
    start_widgets(cluster)
    wait_for(lambda: checkpoint.exists() and WIDGET in checkpoint.read_text(), "a new checkpoint")
    assert f"Pod default/{pod} runs with {WIDGET}" in first(doctor(cluster), "allocation-forgotten")


def test_a_stick_that_is_unplugged_from_a_dra_pod(cluster):
    serve_agent(cluster, "stick", stick := cluster.make_device("stick"), "dra")
    cluster.claim("stick", "stick")
    cluster.wait_pod(pod := cluster.start_pod(claims=["stick"]))
    stick.unlink()
    assert f"Pod default/{pod} was given {stick}" in first(doctor(cluster), "device-node-gone")


def test_a_stick_that_comes_back_as_another_device(cluster):
    start_widgets(cluster, "--node", stick := cluster.make_device("stick"))
    cluster.wait_pod(pod := cluster.start_pod(resources={WIDGET: 1}))
    stick.unlink()
    time.sleep(1.1)  # a pod's status has whole seconds
    cluster.make_device("stick", like="/dev/full")
    assert f"default/{pod} was replugged" in first(doctor(cluster), "device-replugged", "warning")


def test_a_node_that_is_too_slow(cluster):
    cluster.apiserver.signal(signal.SIGSTOP)
    cluster.kubelet.signal(signal.SIGSTOP)
    assert "api-server" in first(doctor(cluster, "--timeout=2"), "too-slow")


def test_a_cdi_class_of_one_letter(cluster):
    device = {"name": "a", "containerEdits": {"env": ["A=1"]}}
    spec = {"cdiVersion": "0.3.0", "kind": "v.com/g", "devices": [device]}
    cluster.containerd.signal(signal.SIGSTOP)  # so that it outlives the test
    (path := cluster.cdi_directory / "short.json").write_text(json.dumps(spec))
    try:
        assert "v.com/g" in first(doctor(cluster), "cdi-spec-crashes-runtime")
    finally:
        path.unlink()


def test_what_only_time_tells_a_gone_driver_and_unset_binding_conditions(cluster, tmp_path):
    driver = start_driver(cluster)
    cluster.wait_pod(ending := cluster.start_pod(claims=["thing"]))
    late = "late.example.com"
    device = {"name": "a", "bindingConditions": ["Attached"], "bindingFailureConditions": ["Lost"]}
    pool = {"name": "fabric", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": late, "allNodes": True, "pool": pool, "devices": [device]}
    kind = {"apiVersion": cluster.dra_api, "kind": "ResourceSlice"}
    cluster.apply(kind | {"metadata": {"name": "late"}, "spec": spec})
    cluster.device_class("late", late)
    cluster.claim("late", "late")
    unbound = wait_event(cluster, cluster.start_pod(claims=["late"]), "BindingConditionsPending")
    driver.stop(signal.SIGKILL)
    (cluster.kubelet_root / f"plugins_registry/{DRIVER}-reg.sock").unlink()
    cluster.delete("ResourceSlice", "things")
    cluster.delete("Pod", ending, wait=False)
    assert "Attached of" in first(doctor(cluster, "--pod", unbound), "binding-conditions-pending")

    def a_minute_later():
        doctor(cluster, "--save", saved := tmp_path / "facts.json")
        document = json.loads(saved.read_text())
        document["facts"]["time"] += 60
        saved.write_text(json.dumps(document))
        return doctor(cluster, "--from", saved)

    expected = {"binding-conditions-pending", "unprepare-stuck"}
    wait_for(lambda: set(ids(a_minute_later())) == expected, "both to be found", 60)
    cluster.delete("Pod", unbound)
    assert f"{DRIVER} is gone from the node" in first(a_minute_later(), "unprepare-stuck")
    cluster.delete("Pod", ending, force=True)


def test_a_busy_healthy_node_gives_no_warning(cluster):
    serve_agent(cluster, "zero", "/dev/zero", "device-plugin", 16)
    serve_agent(cluster, "full", "/dev/full", "dra", 16)

    def tenant(name):
        for round in range(3):
            cluster.claim(claim := f"{name}-{round}", "full")
            cluster.run_pod("sleep 1", claim, {"devic.es/zero": 1}, [claim])

    with ThreadPoolExecutor() as pool:
        tenants = [pool.submit(tenant, name) for name in "abc"]
        while not all(each.done() for each in tenants):
            assert doctor(cluster)["findings"] == doctor(cluster, "--all-nodes")["findings"] == []
    for each in tenants:
        each.result()
