"""Pods use what they are given, through the kernel's real drivers, and can open nothing else."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.machine.agents import APIS, PATIENCE
from tools.image import IMAGE
from tools.machine import hardware

TENANT = Path(__file__).with_name("tenant.py").read_text()
HOST_NODES = "/dev/ttyUSB* /dev/dri/[cr]* /dev/vfio/[0-9]* /dev/fuse /dev/vda"
FUSE_INIT = 26


def run_tenant(agent, name, counts, uses, user=0):
    """What tenant.py saw. It has the groups that own the host's nodes, and sees them in /host."""
    cluster = agent.cluster
    owners = cluster.shell(f"stat -c %g {HOST_NODES}").split()
    security = {"runAsUser": user, "runAsGroup": user, "supplementalGroups": [*{*map(int, owners)}]}
    volumes = [{"name": "dev", "hostPath": {"path": "/dev"}}]
    pod = agent.pod_manifest(name, None, counts, securityContext=security, volumes=volumes)
    pod["spec"]["containers"][0] |= {
        "image": IMAGE,
        "command": ["python3", "-IS", "-c", TENANT, *uses],
        "env": [{"name": "GREETING", "value": name}, {"name": "HOST_NODES", "value": HOST_NODES}],
        "volumeMounts": [{"name": "dev", "mountPath": "/host/dev"}],
    }
    cluster.apply(pod)
    cluster.wait_pod(name, "Succeeded", PATIENCE)
    saw = json.loads(cluster.pod_logs(name))
    cluster.delete("Pod", name)
    assert saw["uid"] == user
    return SimpleNamespace(name=name, agent=agent, **saw)


@pytest.fixture(
    scope="module",
    params=[(api, user) for api in APIS for user in (0, 1000)],
    ids=lambda param: "{}-uid-{}".format(*param),
)
def tenant(request, cluster, agents):
    """One pod with all its devices, since a pod takes long to start."""
    api, user = request.param
    counts = {"stick": 1, "render": 1, "display": 1, "vf": 2, "fuse": 1}
    return run_tenant(agents[api], f"{api}-{user}", counts, ["host_nodes", *counts], user)


def test_what_a_pod_writes_comes_out_of_its_stick(cluster, tenant):
    reached = [serial for serial in hardware.STICKS if tenant.name in cluster.received(serial)]
    assert reached == [tenant.stick]
    assert tenant.stick in tenant.agent.sticks


def test_render_node_is_chosen_by_name(tenant):
    assert tenant.render["driver"] == "virtio_gpu"
    assert tenant.render["nodes"] == [tenant.render["sysfs"].rpartition("/")[2]]
    assert f"/{tenant.agent.cards.gpu}/" in tenant.render["sysfs"]
    assert "/drm/renderD" in tenant.render["sysfs"]


def test_fuse_mounts(tenant):
    assert tenant.fuse == FUSE_INIT


def test_display_comes_with_its_audio_function(tenant):
    cards = tenant.agent.cards
    assert tenant.display == {cards.display: hardware.DISPLAY_ID, cards.audio: hardware.AUDIO_ID}


def test_virtual_functions_are_chosen_by_their_parent(cluster, tenant):
    links = cluster.shell(f"readlink /sys/bus/pci/devices/{tenant.agent.cards.network}/virtfn*")
    functions = [Path(link).name for link in links.split()]
    assert tenant.vf == dict.fromkeys(functions, hardware.VIRTUAL_FUNCTION_ID)


def test_pod_opens_only_what_it_was_given(tenant):
    given = [node["open"] for node in tenant.host_nodes.values() if node["given"]]
    others = [node["open"] for node in tenant.host_nodes.values() if not node["given"]]
    # A stick, a render node, FUSE and three IOMMU groups.
    assert given == ["opened"] * 6, tenant.host_nodes
    # Three sticks, two cards, a render node, three groups and the disk. EPERM is the cgroup's word.
    assert others == ["EPERM"] * 10, tenant.host_nodes


def test_pod_uses_storage_input_and_sound_and_nothing_else(cluster, agents):
    counts = {"block": 1, "input": 1, "sound": 1}
    uses = ["block", "keyboard", "sound", "host_nodes"]
    saw = run_tenant(agents["device-plugin"], "usb", counts, uses)
    assert (saw.block, saw.keyboard, saw.sound) == (512, "QEMU QEMU USB Keyboard", "USB-Audio")
    assert saw.host_nodes["/dev/fuse"] == {"given": False, "open": "EPERM"}
    assert {node["open"] for node in saw.host_nodes.values()} == {"EPERM"}
