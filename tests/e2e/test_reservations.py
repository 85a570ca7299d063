"""The real kubelet loses track of a device if pods are listed while its Allocate is under way."""

import pytest

from nodeplug._lib.wire import methods
from tools.cluster import wait_for
from tools.slow_hardware import SlowHardware


@pytest.mark.parametrize("restart", [False, True])
def test_a_device_that_the_kubelet_lost_track_of_goes_to_no_second_pod(cluster, restart):
    hardware = SlowHardware(cluster, "lost", "device-plugin", scale=2, devices=2, prepare=0.1)
    served = hardware.serve()
    # While it admits a pod, the kubelet notices only the end of one that it is already stopping.
    script = "trap '' TERM; until test -e /gate/open; do sleep 0.05; done"
    volumes = [{"name": "gate", "hostPath": {"path": str(hardware.directory)}}]
    leaver = cluster.pod_manifest(script, "leaver", {hardware.resource: 1}, volumes=volumes)
    leaver["spec"]["terminationGracePeriodSeconds"] = 120
    leaver["spec"]["containers"][0]["volumeMounts"] = [{"name": "gate", "mountPath": "/gate"}]
    cluster.apply(leaver)
    cluster.wait_pod("leaver")
    cluster.delete("Pod", "leaver", wait=False)
    wait_for(lambda: any("Killing" in each for each in cluster.events("leaver")), "its stop")
    hardware.hold("prepare")
    holder = hardware.start_pod()
    hardware.wait_begun("prepare", count=3)  # it runs again after each reset
    before = len(cluster.kubelet.log())
    (hardware.directory / "open").touch()

    def has_forgotten():
        cluster.ask_pod_resources(methods.LIST_POD_RESOURCES)
        return "Pods to be removed" in cluster.kubelet.log()[before:]

    wait_for(has_forgotten, "the kubelet to forget the pod that left")
    hardware.let_go("prepare")
    hardware.wait_running([holder])
    if restart:
        served.process.stop()
        hardware.serve()

    # It asks for both and skips the scheduler, or the kubelet would pick the held one by chance.
    late = cluster.start_pod(None, "late", {hardware.resource: 2}, nodeName=cluster.node)
    message = cluster.wait_pod(late, "Failed")["status"]["message"]
    [held] = hardware.devices_of(holder)
    uid = cluster.get("Pod", holder)["metadata"]["uid"]
    assert f"device '{held}' belongs to pod {uid}" in message
    assert len(hardware.journal("begins", "prepare")) == 4
