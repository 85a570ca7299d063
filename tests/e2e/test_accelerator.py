"""examples/accelerator.py on a real node, with all of CDI and the device metadata file."""

import json
from signal import SIGKILL

from tests.e2e.dra_support import ROOT, leftovers
from tools.cluster import Served, wait_for

DRIVER = "accel.example.com"
METADATA = "/var/run/kubernetes.io/dra-device-attributes"
NOBODY = {"runAsUser": 65534, "runAsGroup": 65534}


def serve(cluster, *args):
    cluster.device_class("accel", DRIVER)
    example = ROOT / "examples/accelerator.py"
    return Served(cluster, example, "--option=wipe_seconds=0.2", *args).wait_ready()


def start(cluster, device):
    selectors = [{"cel": {"expression": f'device.attributes["{DRIVER}"].id == "{device}"'}}]
    cluster.claim(device, "accel", selectors=selectors)
    return cluster.start_pod(name=device, claims=[device])


def partitions(cluster):
    directory = cluster.kubelet_root / "plugins" / DRIVER
    return {path.stem: path for path in directory.rglob("*.partition")}


def test_the_hook_runs_and_a_user_has_the_group_the_device_and_the_metadata(cluster):
    toolkit, calls = cluster.scratch / "accel-ctk", cluster.scratch / "calls"
    toolkit.write_text(f'#!/bin/sh\necho "$* $(cat)" >> {calls}\n')
    toolkit.chmod(0o755)
    serve(cluster, f"--option=toolkit={toolkit}", "--device-metadata")
    request = {"name": "pair", "exactly": {"deviceClassName": "accel", "count": 2}}
    template = {"spec": {"spec": {"devices": {"requests": [request]}}}, "metadata": {"name": "two"}}
    cluster.apply({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", **template})
    manifest = cluster.pod_manifest(claims=["mine"], securityContext=NOBODY)
    manifest["spec"]["resourceClaims"] = [{"name": "mine", "resourceClaimTemplateName": "two"}]
    pod = cluster.apply(manifest)["metadata"]["name"]
    [container] = cluster.wait_pod(pod)["status"]["containerStatuses"]

    [call] = calls.read_text().splitlines()  # once, though there are two devices
    assert call.startswith("update-ldcache /opt/accel/lib {")
    assert container["containerID"].partition("://")[2] in call
    assert cluster.exec(pod, "id -u; id -G").split() == ["65534", "65534", "44"]
    script = "cd /dev/accel; for f in *; do stat -c %a:%g $f; head -c1 $f | wc -c; done"
    assert cluster.exec(pod, script).split() == ["660:44", "1"] * 2
    assert cluster.exec(pod, "cat /opt/accel/lib/libaccel.so") == "simulated\n"
    options = cluster.exec(pod, "grep /opt/accel/lib /proc/mounts").split()[3].split(",")
    assert {"ro", "nosuid", "nodev"} <= set(options)

    text = cluster.exec(
        pod, f"cat {METADATA}/resourceclaimtemplates/mine/pair/{DRIVER}-metadata.json"
    )
    beta, alpha = map(json.loads, text.splitlines())
    assert beta == alpha | {"apiVersion": "metadata.resource.k8s.io/v1beta1"}
    names = [device["attributes"]["id"]["string"] for device in beta["requests"][0]["devices"]]
    assert ",".join(names) == cluster.exec(pod, "echo $ACCEL_DEVICES").strip()
    cluster.delete("Pod", pod)
    assert leftovers(cluster, DRIVER) == []
    assert list(cluster.kubelet_root.glob(f"plugins/{DRIVER}/metadata/*")) == []


def test_after_a_kill_the_next_instance_ends_with_exactly_the_held_partitions(cluster):
    served = serve(cluster, "--option=whole=true", "--option=cards=3")
    assert served.process.log().count("CDI") == 0  # though containerd 1.7 has it off by default
    held = ["card-0-half-0", "card-0-half-1", "card-1"]
    for pod in [start(cluster, device) for device in held]:
        cluster.wait_pod(pod)
    served.process.stop(SIGKILL)
    lost = partitions(cluster)["card-0-half-1"]
    lost.unlink()
    lost.with_stem("card-2-half-0").touch()  # which nobody holds

    serve(cluster, "--option=whole=true", "--option=cards=3")
    assert sorted(partitions(cluster)) == held

    def conditions(device):
        [entry] = cluster.get("ResourceClaim", device)["status"]["devices"]
        return {each["type"]: (each["status"], each["reason"]) for each in entry["conditions"]}

    healthy = {"Healthy": ("True", "Monitored")}
    for device, reason in zip(held, ["Created", "Recreated", "Created"], strict=True):
        wanted = {"Ready": ("True", reason), **healthy}
        wait_for(lambda d=device, wanted=wanted: conditions(d) == wanted, f"{device}: {wanted}")
    for pod in held:
        cluster.delete("Pod", pod)
    assert partitions(cluster) == {}
