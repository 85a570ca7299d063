"""Helm on a cluster that is in use: changing the API, rolling back, and a second release."""

import json

import pytest

from tests.e2e.needs import FULL_SIZE
from tests.e2e.releases import NAMESPACE, Release, device, reads_from
from tools.generate.manifests import ChartError

pytestmark = pytest.mark.timeout(400)

VALUES = {"devices": [device("moved")]}
RESOURCE = "devic.es/moved"


def ask_for_the_only_one(cluster, api, name):
    if api == "device-plugin":
        return cluster.start_pod(name=name, resources={"devic.es/only": 1})
    cluster.claim(name, "only.devic.es")
    return cluster.start_pod(name=name, claims=[name])


def test_api_changes_both_ways_by_upgrade_and_by_rollback(cluster, release):
    """At each change a pod holds the device through the other API."""
    paths = [{"path": "/dev/full", "mountPath": "/dev/only"}]
    values = {"devices": [{"name": "only", "groups": [{"paths": paths}]}]}

    def hand_over(holder, api, name):
        assert f"--api={api}" in release.wait_ready()["spec"]["containers"][0]["args"]
        cluster.wait_for(lambda: "still holds it" in release.log(), "the holder to be seen")
        pod = ask_for_the_only_one(cluster, api, name)
        cluster.wait_for(lambda: "FailedScheduling" in str(cluster.events(pod)), f"{pod} to wait")
        assert cluster.exec(holder, "head -c3 /dev/only | wc -c") == "3\n"
        assert "nodeName" not in cluster.get("Pod", pod)["spec"]
        cluster.delete("Pod", holder)
        cluster.wait_pod(pod)

    release.apply(values)
    cluster.wait_pod(ask_for_the_only_one(cluster, "device-plugin", "first"))

    release.apply({"api": "dra"}, "--reuse-values")
    strategy = cluster.get("DaemonSet", "nodeplug", NAMESPACE)["spec"]["updateStrategy"]
    assert strategy["rollingUpdate"]["maxSurge"] == 0
    hand_over("first", "dra", "second")
    release.apply(values)
    hand_over("second", "device-plugin", "third")
    release.helm("rollback", 2)
    hand_over("third", "dra", "fourth")
    release.helm("rollback", 3)
    hand_over("fourth", "device-plugin", "fifth")

    cluster.delete("Pod", "fifth")
    release.helm("rollback", 1)  # a revision without a service account
    release.wait_ready()
    assert reads_from(cluster, "device-plugin", "only")


def test_second_release_shares_an_equal_device_class(cluster, release):
    values = {"devices": [device("tun") | {"api": "dra"}], "nodeSelector": {"pool": "elsewhere"}}
    second = Release(cluster, "nodeplug-second")
    release.apply(values)
    try:
        assert "belongs to the release kube-system/nodeplug." in second.apply(values)
        other_driver = {"domain": "b.example", "devices": [device("x") | {"name": "devic.es/tun"}]}
        with pytest.raises(ChartError, match=r"selects other devices.*deviceClasses\.create"):
            second.apply(values | other_driver | {"api": "dra"})

        release.uninstall()
        assert "belongs to" not in second.apply(values)
        assert cluster.get("DeviceClass", "tun.devic.es")
    finally:
        second.uninstall()


def capacity(cluster):
    return cluster.get("Node", cluster.node)["status"]["capacity"].get(RESOURCE)


def plugin_sockets(cluster):
    sockets = {path.name for path in cluster.plugin_directory.iterdir() if path.is_socket()}
    return sockets - {"kubelet.sock"}


def wait_for_the_kubelet_to_forget(cluster):
    cluster.wait_for(lambda: capacity(cluster) == "0", "the kubelet's five minutes", 400)


def make_the_kubelet_forget(cluster):
    cluster.kubelet.stop()
    (cluster.plugin_directory / "kubelet_internal_checkpoint").unlink()
    cluster.kubelet.start()
    cluster.wait_schedulable()
    cluster.wait_for(lambda: capacity(cluster) == "0", "the kubelet's first status")


@pytest.mark.timeout(700)
@pytest.mark.parametrize(
    "forget", [make_the_kubelet_forget, *[wait_for_the_kubelet_to_forget] * FULL_SIZE]
)
def test_a_name_moves_from_the_device_plugin_to_dra(cluster, release, forget):
    """Both procedures in the manual."""
    release.apply(VALUES)
    release.wait_ready()
    holder = cluster.start_pod(resources={RESOURCE: 1})
    cluster.wait_pod(holder)
    release.apply(VALUES | {"api": "dra", "deviceClasses": {"extendedResourceName": True}})
    release.wait_ready()
    cluster.wait_for(lambda: plugin_sockets(cluster), "the old registration, for the holder")
    cluster.delete("Pod", holder)
    cluster.wait_for(lambda: not plugin_sockets(cluster), "the old registration to end")
    forget(cluster)
    at_zero = r"--for=jsonpath={.status.capacity.devic\.es/moved}=0"
    cluster.kubectl("wait", f"node/{cluster.node}", "--timeout=5s", at_zero)

    pod = cluster.start_pod("head -c3 /dev/moved | wc -c", resources={RESOURCE: 1})
    cluster.wait_for(lambda: f"Insufficient {RESOURCE}" in str(cluster.events(pod)), "a refusal")
    patch = json.dumps({"status": {"capacity": {RESOURCE: None}, "allocatable": {RESOURCE: None}}})
    cluster.kubectl("patch", "node", cluster.node, "--subresource=status", "--patch", patch)
    assert cluster.wait_pod(pod, "Succeeded")["status"]["extendedResourceClaimStatus"]
    assert cluster.pod_logs(pod) == "3\n"
    cluster.delete("Pod", pod)  # while its driver runs
