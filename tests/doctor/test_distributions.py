"""Fixes name the file that lasts. The layouts are as their projects describe them; none was run."""

import pytest

from nodeplug._lib.wire.messages import cri_pb2 as cri
from nodeplug.doctor import facts as f
from nodeplug.doctor.collectors import objects
from nodeplug.doctor.rules import findings
from tests.doctor.faults import CDI_OFF, broken, change


def runs(version="v1.32.3", labels=None, **info):
    about = {"kubeletVersion": version, "containerRuntimeVersion": "containerd://1.7.29"} | info
    node = {"metadata": {"labels": labels}, "status": {"nodeInfo": about}}
    return version, change(node=objects.node(node))


@pytest.mark.parametrize(
    ("cluster", "runtime", "kubelet"),
    [
        (runs("v1.32.3+k3s1"), "k3s/agent/etc/containerd/config.toml.tmpl", "k3s/config.yaml"),
        (
            runs("v1.32.3+rke2r1", containerRuntimeVersion="containerd://2.0.4-k3s2"),
            "rke2/agent/etc/containerd/config-v3.toml.tmpl",
            "rke2/config.yaml",
        ),
        (runs("v1.32.3+k0s"), "/etc/k0s/containerd.d/", "workerProfiles"),
        (runs(labels={"microk8s.io/cluster": "true"}), "containerd-template.toml", "args/kubelet"),
        (runs(osImage="Talos (v1.9.5)"), "20-customization.part", "machine.kubelet.extraConfig"),
    ],
)
def test_a_fix_names_the_file_that_lasts(cluster, runtime, kubelet):
    version, node = cluster
    cdi, *_ = findings(broken(node, change("metrics", version=version), CDI_OFF))
    assert runtime in cdi.fix
    assert " /etc/containerd/config.toml" not in cdi.fix
    gate, *_ = findings(broken(node, change(metrics=f.MetricsFact(version, False))))
    assert kubelet in gate.fix


def test_microk8s_own_containerd_is_asked_rather_than_dockers(node):
    node.process(7, "/snap/microk8s/8/kubelite", "--kubelet-args-file=/args")
    node.write("/proc/7/environ", "SNAP_COMMON=/c\0SECRET=x\0")
    node.write("/args", "--container-runtime-endpoint=${SNAP_COMMON}/r.sock\n--root-dir=/$SECRET")
    for path, cdi in ("/c/r.sock", "false"), ("/run/containerd/containerd.sock", "true"):
        node.serve(path, Status=cri.StatusResponse(info={"config": f'{{"enableCDI": {cdi}}}'}))
    facts = node.collect()
    assert facts.runtime.cdi_enabled is False
    assert facts.kubelet_root != "/x"
