"""The GPU simulator with the real scheduler, under the documented permissions alone."""

import subprocess

import pytest

from tests.e2e.dra_support import (
    ROOT,
    documented,
    least_privileged,
    leftovers,
    start_pod_without_health,
)
from tools.cluster import Served, wait_for
from tools.cluster.workloads import devices_in

DRIVER = "gpu.example.com"
GPU = f'device.attributes["{DRIVER}"]'


def serve(cluster, *args):
    options = ("--kubeconfig", least_privileged(cluster), *args)
    env = {"GPU_FAULTS": cluster.scratch / "faults"}
    cluster.device_class("any", DRIVER)
    return Served(cluster, ROOT / "examples/gpu_simulator.py", *options, env=env).wait_ready()


@pytest.fixture
def simulator(cluster):
    served = serve(cluster)
    yield served
    assert "forbidden" not in served.process.log()


def where(expression):
    return {"deviceClassName": "any", "selectors": [{"cel": {"expression": expression}}]}


def claim(cluster, name, device, config=None, **fields):
    selectors = where(f'{GPU}.id == "{device}"')["selectors"]
    cluster.claim(name, "any", config=config, driver=DRIVER, selectors=selectors, **fields)
    return name


def wait_unschedulable(cluster, pod):
    wait_for(lambda: "cannot allocate" in str(cluster.events(pod)), f"{pod} to find no device")


def output(cluster, pod, container="main"):
    cluster.wait_pod(pod, "Succeeded")
    return cluster.pod_logs(pod, container).split()


@pytest.mark.cluster("1.32", "1.33", "1.34")
def test_a_container_gets_its_device_and_nothing_is_left(cluster, simulator):
    pod = cluster.start_pod(claims=[claim(cluster, "mine", "gpu-1", {"interval": "Short"})])
    cluster.wait_pod(pod)
    script = "echo $GPU_DEVICES $GPU_INTERVAL /dev/gpu*; head -c3 /dev/gpu-1 | wc -c"
    assert cluster.exec(pod, script).split() == ["gpu-1", "Short", "/dev/gpu-1", "3"]
    assert len(leftovers(cluster, DRIVER)) == 2
    (status,) = cluster.get("ResourceClaim", "mine")["status"]["devices"]
    assert (status["device"], status["data"]) == ("gpu-1", {"strategy": "TimeSlicing"})
    assert status["conditions"][0]["reason"] == "Configured"
    cluster.delete("Pod", pod)
    assert leftovers(cluster, DRIVER) == []
    wait_for(lambda: not cluster.get("ResourceClaim", "mine")["status"], "deallocation")
    log = simulator.process.log()
    assert log.count("ResourceSlices: ") == 1
    assert log.count("gate DRAConsumableCapacity") == (cluster.profile.minor < 34)
    assert log.count("turn on the feature gate DRADeviceTaints") == (cluster.profile.minor < 33)
    assert ("does not enforce" in log) == (cluster.profile.minor < 33)


@pytest.mark.cluster("1.34-moved-root")
def test_a_moved_root_may_be_seen_at_another_path(cluster):
    mount = cluster.scratch / "root"
    mount.mkdir()
    subprocess.run(["mount", "--bind", cluster.kubelet_root, mount], check=True)
    try:
        served = serve(cluster, "--kubelet-root", mount)
        mine = claim(cluster, "mine", "gpu-0")
        assert cluster.run_pod("echo $GPU_DEVICES", claims=[mine]) == "gpu-0\n"
        assert served.process.stop() == 0
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)


def test_selectors_and_the_manual(cluster, simulator):
    cluster.apply(documented("DeviceClass"))
    cluster.apply(documented("ResourceClaimTemplate"))
    manifest = documented("Pod")
    manifest["spec"]["containers"][0]["image"] = cluster.pod_manifest()["spec"]["containers"][0][
        "image"
    ]
    cluster.apply(manifest)
    expression = (
        f'{GPU}.driverVersion.isGreaterThan(semver("2.0.0")) && {GPU}.index >= 1 && {GPU}.numa == 0'
        f' && device.capacity["{DRIVER}"].memory.compareTo(quantity("50Gi")) > 0'
    )
    cluster.claim("all", "any", allocationMode="All", selectors=where(expression)["selectors"])
    pod = cluster.start_pod("echo $GPU_DEVICES /dev/gpu*", claims=["all"])
    assert output(cluster, "gpu-user") == ["gpu-3", "Long"]
    assert output(cluster, pod) == ["gpu-1,gpu-2", "/dev/gpu-1", "/dev/gpu-2"]


def test_configuration_requests_and_subrequests(cluster, simulator):
    def opaque(**parameters):
        return {"opaque": {"driver": DRIVER, "parameters": parameters}}

    tuned = documented("DeviceClass")
    tuned["spec"]["config"] = [opaque(strategy="SpacePartitioning")]
    cluster.apply(tuned)
    choices = [{"name": "none", **where("false")}, {"name": "old", **where(f"{GPU}.index == 3")}]
    requests = [
        {"name": "a", "exactly": {"deviceClassName": tuned["metadata"]["name"]}},
        {"name": "b", "firstAvailable": choices},
    ]
    config = [{"requests": ["b/old"], **opaque(interval="Long")}]
    cluster.claim("two", devices={"requests": requests, "config": config})
    manifest = cluster.pod_manifest("echo /dev/gpu* $GPU_STRATEGY $GPU_INTERVAL", claims=["two"])
    (main,) = manifest["spec"]["containers"]
    manifest["spec"]["containers"] = [
        {**main, "name": name, "resources": {"claims": [{"name": "two", "request": name}]}}
        for name in "ab"
    ]
    pod = cluster.apply(manifest)["metadata"]["name"]
    assert output(cluster, pod, "a")[1:] == ["SpacePartitioning", "Default"]
    assert output(cluster, pod, "b") == ["/dev/gpu-3", "TimeSlicing", "Long"]

    refused = cluster.start_pod(claims=[claim(cluster, "bad", "gpu-2", {"speed": "hunter2"})])
    wait_for(lambda: "unknown field 'speed'" in str(cluster.events(refused)), "a refusal")
    assert "hunter2" not in simulator.process.log()


def test_a_shared_claim_and_admin_access(cluster, simulator):
    label = {"resource.kubernetes.io/admin-access": "true"}
    cluster.patch("Namespace", "default", {"metadata": {"labels": label}})
    shared = claim(cluster, "shared", "gpu-0")
    first, second = (start_pod_without_health(cluster, shared) for _ in range(2))
    for pod in (first, second):
        cluster.wait_pod(pod)
    admin = claim(cluster, "admin", "gpu-0", adminAccess=True)
    seen = cluster.run_pod("echo /dev/gpu* ${GPU_STRATEGY-no-hook}", claims=[admin])
    assert seen == "/dev/gpu-0 no-hook\n"
    cluster.delete("Pod", first)
    assert cluster.exec(second, "echo $GPU_DEVICES") == "gpu-0\n"
    assert len(leftovers(cluster, DRIVER)) == 2
    assert simulator.process.log().count('"prepared claim default/shared') == 1


def test_partitions_exclude_their_whole(cluster, simulator):
    halves = [
        cluster.start_pod(claims=[claim(cluster, f"h{i}", f"gpu-4-half-{i}")]) for i in (0, 1)
    ]
    for pod in halves:
        cluster.wait_pod(pod)
    assert cluster.exec(halves[1], "echo /dev/gpu*") == "/dev/gpu-4-half-1\n"
    wait_unschedulable(cluster, cluster.start_pod(claims=[claim(cluster, "whole", "gpu-4")]))


def test_a_taint_needs_a_toleration(cluster, simulator):
    wait_unschedulable(cluster, cluster.start_pod(claims=[claim(cluster, "plain", "gpu-7")]))
    tolerations = [{"key": f"{DRIVER}/maintenance", "operator": "Exists"}]
    tolerant = claim(cluster, "tolerant", "gpu-7", tolerations=tolerations)
    assert cluster.run_pod("echo $GPU_DEVICES", claims=[tolerant]) == "gpu-7\n"


def test_claims_consume_capacity_of_one_device(cluster, simulator):
    def start(name, memory):
        fields = {"capacity": {"requests": {"memory": memory}}} if memory else {}
        return cluster.start_pod(claims=[claim(cluster, name, "gpu-6", **fields)])

    for pod, memory in [(start("large", "60Gi"), "60Gi"), (start("default", None), "10Gi")]:
        cluster.wait_pod(pod)
        assert cluster.exec(pod, "echo $GPU_DEVICES $GPU_MEMORY_LIMIT") == f"gpu-6 {memory}\n"
    status = cluster.get("ResourceClaim", "large")["status"]
    assert (
        status["devices"][0]["shareID"] == status["allocation"]["devices"]["results"][0]["shareID"]
    )
    wait_unschedulable(cluster, start("too-much", "20Gi"))


def test_health_reaches_the_pod_and_the_slices(cluster, simulator):
    cluster.claim("pair", "any", count=2, selectors=where(f"{GPU}.index < 2")["selectors"])
    pod = cluster.start_pod(claims=["pair"])

    def health():
        container = cluster.wait_pod(pod)["status"]["containerStatuses"][0]
        listed = [r for s in container.get("allocatedResourcesStatus", []) for r in s["resources"]]
        return {resource["resourceID"][-5:]: resource["health"] for resource in listed}

    def devices():
        return {d["name"]: d for d in devices_in(cluster.slices(DRIVER))}

    taints = devices()["gpu-7"]["taints"]
    wait_for(lambda: health() == {"gpu-0": "Healthy", "gpu-1": "Healthy"}, "health", explain=health)
    fault = cluster.scratch / "faults/gpu-1"
    fault.parent.mkdir()
    fault.touch()
    wait_for(lambda: health() == {"gpu-0": "Healthy", "gpu-1": "Unhealthy"}, "the fault")
    wait_for(lambda: "gpu-1" not in devices(), "the device to leave")
    fault.unlink()
    wait_for(lambda: health()["gpu-1"] == "Healthy" and "gpu-1" in devices(), "the recovery")
    assert devices()["gpu-7"]["taints"] == taints
