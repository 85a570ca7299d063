"""What is collected from a node's files and sockets."""

import base64
import json
import os
import socket
import threading
import zlib

import pytest

from nodeplug._lib.wire.messages import cri_pb2 as cri
from nodeplug._lib.wire.messages import deviceplugin_pb2 as dp
from nodeplug._lib.wire.messages import podresources_pb2 as pods
from nodeplug._lib.wire.messages import registration_pb2 as reg
from nodeplug.doctor.collectors import devices, plugins
from nodeplug.doctor.facts import GateSetting, Holding
from nodeplug.doctor.rules import findings
from tests.doctor.fake_node import KUBELET, PLUGINS, REGISTRY, ROOT, skipped

ON = "featureGates:\n  DynamicResourceAllocation: true\n"
CONTAINERD = "/etc/containerd/config.toml"
CRI = '[plugins."io.containerd.grpc.v1.cri"]\n'
SPEC = {
    "cdiVersion": "0.3.0",
    "kind": "a.io/bb",
    "devices": [{"name": "c", "containerEdits": {"env": ["A=1"]}}],
}


def ids(facts):
    return [finding.id for finding in findings(facts)]


def serve_driver(node, directory=REGISTRY, endpoint=""):
    info = reg.PluginInfo(
        type="DRAPlugin", name="a.io", endpoint=endpoint, supported_versions=["v1beta1.DRAPlugin"]
    )
    node.serve(f"{directory}/a.sock", GetInfo=info)


def test_gate_settings_come_in_the_order_in_which_the_kubelet_applies_them(node):
    node.kubelet(
        "--config", "k.yaml", "--config-dir=/d", "--feature_gates=A=1, DynamicResourceAllocation=0"
    )  # fmt: skip
    node.path(f"/proc/{KUBELET}/cwd").symlink_to("/etc/k")
    node.write("/etc/k/k.yaml", "\ufeff" + ON.replace("\n", "\r\n"))
    node.write("/d/20.conf", ON.replace("true", "false"))
    node.write("/d/10/deep.conf", ON)
    node.write("/d/30.yaml", ON)
    node.write(f"{ROOT}/config.yaml", ON)
    node.write("/etc/default/kubelet", "# ARGS=--feature-gates=DynamicResourceAllocation=true\n")
    kubelet = node.collect().kubelet
    assert kubelet.gate_settings == [
        GateSetting("/etc/k/k.yaml", True),
        GateSetting("/d/10/deep.conf", True),
        GateSetting("/d/20.conf", False),
        GateSetting("--feature-gates", False),
    ]
    assert kubelet.gate_elsewhere == [f"{ROOT}/config.yaml", "/d/30.yaml"]


def test_the_gate_is_diagnosed_without_an_api_server(node):
    node.kubelet("--config=/k.yaml")
    node.write(f"/proc/{KUBELET}/exe", b"x" * ((1 << 20) - 4) + b"\0v1.32.3\0")
    node.write("/k.yaml", "feature-gates: DynamicResourceAllocation=true\n")
    serve_driver(node)
    (finding,) = findings(node.collect())
    assert finding.id == "dra-gate-off"
    assert "/k.yaml switches it on in vain" in finding.evidence[1]


def test_a_file_edited_since_the_start_is_noticed(node):
    node.kubelet("--config=/k.yaml", started=2000)
    node.write("/k.yaml", ON)
    assert node.collect().kubelet.gate_settings == [GateSetting("/k.yaml", True, True)]


def test_a_kubelet_in_a_container_reads_its_own_files(node):
    node.kubelet("--config=/k.yaml", "--hostname-override=Other")
    node.write("/k.yaml", ON.replace("true", "false"))
    node.write(f"/proc/{KUBELET}/root/k.yaml", ON)
    facts = node.collect()
    assert facts.kubelet.gate_settings == [GateSetting("/k.yaml", True)]
    assert facts.node_name == "other"


def test_other_programs_called_kubelet_are_passed_over(node):
    node.process(5, "kubelet", uid=1000)
    node.process(6, "kubelet", nested=True)
    assert "hostPID" in skipped(node.collect())["kubelet"]
    node.kubelet()
    assert node.collect().kubelet.pid == KUBELET


def test_a_bundled_kubelet_is_found_with_its_root(node):
    node.process(7, "/snap/kubelite", "--kubelet-args-file=/args")
    node.write("/args", "--root-dir=${SNAP_COMMON}/k\n--feature-gates=DynamicResourceAllocation=t")
    node.write("/proc/7/net/unix", "header\n0: 2 0 1 1 01 9 /snap/common/k/pod-resources/123\n")
    facts = node.collect()
    assert facts.kubelet_root == "/snap/common/k"
    assert facts.kubelet.gate_settings == [GateSetting("--feature-gates", True)]


def test_sockets_are_told_apart_and_get_only_the_two_harmless_calls(node):
    node.serve(f"{PLUGINS}/good.sock", GetDevicePluginOptions=dp.DevicePluginOptions())
    node.serve(f"{PLUGINS}/other.sock")
    node.socket(f"{PLUGINS}/dead.sock", listening=False)
    node.serve(f"{PLUGINS}/kubelet.sock")
    node.serve(f"{REGISTRY}/.hidden")
    node.serve(f"{ROOT}/plugins/a/dra.sock")
    serve_driver(node, f"{REGISTRY}/sub", f"{ROOT}/plugins/a/dra.sock")
    node.path(f"{REGISTRY}/loop").symlink_to(REGISTRY)
    before = sorted(node.root.rglob("*"))
    facts = node.collect()
    assert [(os.path.basename(each.path), each.state) for each in facts.sockets] == [
        ("dead.sock", "stale"),
        ("good.sock", "answering"),
        ("other.sock", "failing"),
        ("a.sock", "answering"),
    ]
    assert facts.registration_sockets[0].endpoint_state == "listening"
    assert sorted(node.calls) == ["GetDevicePluginOptions", "GetDevicePluginOptions", "GetInfo"]
    assert sorted(node.root.rglob("*")) == before


def test_the_kubelets_connection_is_found_by_the_address_that_was_bound(node):
    node.kubelet()
    for name in ("one", "two"):
        node.serve(f"{PLUGINS}/.{name}", GetDevicePluginOptions=dp.DevicePluginOptions())
        node.path(f"{PLUGINS}/.{name}").rename(node.path(f"{PLUGINS}/{name}.sock"))
    bound = f"{node.root}{PLUGINS}"
    table = f"header\n0: 3 0 0 1 03 8 {bound}/.one\n0: 2 0 1 1 01 9 {bound}/.two\n"
    node.write(f"/proc/{KUBELET}/net/unix", table)
    assert [each.connected for each in node.collect().sockets] == [True, False]


def test_a_moved_root_with_a_decoy_and_a_link_that_is_not_one(node):
    node.kubelet("--root-dir=/var/lib/k0s/kubelet")
    node.path("/var/lib/k0s/kubelet/plugins_registry").mkdir()
    serve_driver(node)
    assert ids(node.collect()) == ["socket-not-watched"]
    node.path("/data").symlink_to(ROOT)
    node.kubelet("--root-dir=/data")
    assert [each.watched for each in node.collect().sockets] == [True]


def test_an_endpoint_inside_the_plugins_container(node):
    node.share_pids()
    node.process(os.getpid(), "/usr/bin/python3", "-u", "/app/driver.py", "hunter2")
    node.write(
        f"/proc/{os.getpid()}/cgroup", "0::/kubepods-pod11111111_2222_3333_4444_555555555555"
    )
    node.socket(f"/proc/{os.getpid()}/root/csi/dra.sock")
    serve_driver(node, endpoint="/csi/dra.sock")
    facts = node.collect()
    process = facts.sockets[0].process
    assert (process.program, process.pod_uid[:13]) == ("python3 driver.py", "11111111-2222")
    assert "only inside its container" in findings(facts)[0].title


def test_a_path_that_the_host_root_makes_too_long_is_still_dialled(node):
    serve_driver(node)
    node.path(f"{REGISTRY}/a.sock").rename(node.path(f"{REGISTRY}/{'a' * 70}.sock"))
    assert [each.name for each in node.collect().sockets] == ["a.io"]


def test_too_many_sockets_are_refused(node, monkeypatch):
    monkeypatch.setattr(plugins, "MOST_SOCKETS", 2)
    for name in "abc":
        node.socket(f"{PLUGINS}/{name}", listening=False)
    assert "over 2 sockets" in skipped(node.collect())["device-plugins"]


def test_servers_that_never_answer_do_not_hold_up_the_rest(node):
    node.socket(f"{PLUGINS}/frozen.sock")
    node.socket("/run/containerd/containerd.sock")
    node.use_api_server(node.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1])
    facts = node.collect(patience=0.3, node_name="node-1")
    assert ids(facts) == ["plugin-frozen", "too-slow"]
    assert {"api-server", "runtime"} <= set(skipped(facts))


def test_pods_are_never_listed_since_any_plugin_may_be_in_allocate(node):
    node.serve(f"{ROOT}/pod-resources/kubelet.sock", List=pods.ListPodResourcesResponse())
    node.collect()
    assert node.calls == []


def test_a_read_that_never_returns_is_abandoned(node, monkeypatch):
    dead_mount = threading.Event()
    node.callback(dead_mount.set)
    monkeypatch.setattr(devices, "read_checkpoints", lambda *arguments: dead_mount.wait())
    assert "in time" in skipped(node.collect(deadline=0.2))["checkpoints"]


def test_holdings_come_from_both_checkpoints(node):
    reply = dp.ContainerAllocateResponse(devices=[dp.DeviceSpec(host_path="/dev/gone")])
    encoded = base64.b64encode(reply.SerializeToString()).decode()
    entry = {"PodUID": "p", "ResourceName": "a.io/b", "AllocResp": encoded}
    node.write(f"{PLUGINS}/kubelet_internal_checkpoint", {"Data": {"PodDeviceEntries": [entry]}})
    drivers = {"a.io": {"Devices": [{"CDIDeviceIDs": ["a.io/b=c"]}]}}
    claim = {"ClaimName": "c", "Namespace": "n", "PodUIDs": {"q": {}}, "DriverState": drivers}
    data = json.dumps({"ClaimInfoStateList": [claim]})
    node.write(f"{ROOT}/dra_manager_state", {"Data": data, "Checksum": zlib.crc32(data.encode())})
    facts = node.collect()
    assert facts.checkpoints.holdings == [
        Holding("p", "a.io/b", host_paths=["/dev/gone"]),
        Holding("q", "a.io", "n/c", cdi_devices=["a.io/b=c"]),
    ]
    assert not facts.device_files["/dev/gone"].exists
    node.write(f"{ROOT}/dra_manager_state", {"Data": data, "Checksum": 1})
    assert "checksum" in node.collect().checkpoints.damaged[f"{ROOT}/dra_manager_state"]


@pytest.mark.parametrize("junk", ["empty", "cut", "binary", "deep", "huge", "pipe"])
def test_a_junk_file_gives_a_finding_or_a_skip(node, junk):
    node.kubelet("--config=/k.yaml")
    records = [
        f"{PLUGINS}/kubelet_internal_checkpoint",
        f"{ROOT}/dra_manager_state",
        f"{ROOT}/plugins/a.io/checkpoint.json",
    ]
    contents = {"cut": '{"Data": {"a', "binary": bytes(range(256)), "deep": "[" * 2000}
    for path in [*records, "/k.yaml", CONTAINERD, "/etc/cdi/a.json"]:
        if junk == "pipe":
            os.mkfifo(node.path(path))
        else:
            node.write(path, contents.get(junk, ""))
        if junk == "huge":
            os.truncate(node.path(path), 1 << 32)
    facts = node.collect()
    assert list(facts.checkpoints.damaged) == records
    assert "/k.yaml" in skipped(facts)["kubelet-config"]
    assert ("runtime" in skipped(facts)) == (junk != "empty")  # an empty one is valid
    assert ("cdi-spec-invalid" in ids(facts)) == (junk != "pipe")


@pytest.mark.parametrize(
    ("settings", "mounts", "expected"),
    [
        ("enable_cdi = true", "", []),
        ("enable_cdi = false", "", ["cdi-off"]),
        ('cdi_spec_dirs = ["/opt/cdi"]', "", ["cdi-directory-not-read"]),
        ('cdi_spec_dirs = ["/run/cdi"]', "", []),
        ("", "1 0 0:1 / / rw - a\n2 1 0:2 / /run ro,nosuid - a\n", ["cdi-directory-read-only"]),
        ("", "1 0 0:1 / / ro - a\n2 1 0:2 / /run rw - a\n3 1 0:3 / /run/c ro - a\n", []),
    ],
)
def test_the_runtimes_settings_are_held_against_the_specs(node, settings, mounts, expected):
    serve_driver(node)
    node.path("/var/run").symlink_to("/run")
    node.write("/run/cdi/a.json", SPEC)
    node.write(CONTAINERD, 'imports = ["conf.d/*.toml"]')
    node.write("/etc/containerd/conf.d/cdi.toml", CRI + settings)
    node.write("/proc/1/mountinfo", mounts)
    assert ids(node.collect()) == expected


def test_containerds_oldest_format_is_read(node):
    node.write(CONTAINERD, "[plugins.cri]\nenable_cdi = true")
    assert node.collect().runtime.cdi_enabled is True


def test_the_reason_for_a_rejected_spec_is_not_taken_for_a_secret(node):
    device = {"name": "a", "containerEdits": {"env": ["s3cret"]}}
    node.write("/etc/cdi/a.json", {"cdiVersion": "0.5.0", "kind": "a.io/b", "devices": [device]})
    (error,) = node.collect().cdi[0].errors.values()
    assert error.endswith("must be NAME=value")


def test_the_running_runtime_beats_its_file(node):
    node.kubelet("--container-runtime-endpoint=unix:///r.sock")
    node.process(8, "containerd", "--config", "/c.toml")
    node.write("/c.toml", CRI + "enable_cdi = true")
    node.serve("/r.sock", Status=cri.StatusResponse(info={"config": '{"enableCDI": false}'}))
    runtime = node.collect().runtime
    assert (runtime.cdi_enabled, runtime.config_file) == (False, "/c.toml")


@pytest.mark.parametrize(
    "told",
    [
        {"crio": {"CDISpecDirs": ["/opt/cdi"], "DeviceOwnershipFromSecurityContext": True}},
        {"cdiSpecDirs": ["/opt/cdi"], "device_ownership_from_security_context": True},
    ],
    ids=["CRI-O", "containerd without enableCDI"],
)
def test_a_runtime_without_a_switch_for_cdi_is_believed(node, told):
    node.kubelet("--container-runtime-endpoint=unix:///r.sock")
    node.write(CONTAINERD, CRI + "enable_cdi = false")
    node.serve("/r.sock", Status=cri.StatusResponse(info={"config": json.dumps(told)}))
    runtime = node.collect().runtime
    assert (runtime.cdi_directories, runtime.devices_owned_by_pod) == (["/opt/cdi"], True)
    assert runtime.cdi_enabled is None


def test_a_runtime_that_says_nothing_of_cdi_has_its_files_read(node):
    node.write("/etc/crio/crio.conf.d/9.conf", '[crio.runtime]\ncdi_spec_dirs = ["/opt/cdi"]')
    reply = cri.StatusResponse(info={"config": '{"sandboxImage": "pause"}'})
    node.serve("/run/crio/crio.sock", Status=reply)
    assert node.collect().runtime.cdi_directories == ["/opt/cdi"]


def test_a_spec_is_collected_with_its_version(node):
    node.write("/etc/cdi/a.json", SPEC | {"cdiVersion": "1.1.0"})
    directory = node.collect().cdi[0]
    assert (directory.devices, directory.versions) == (["a.io/bb=c"], {"/etc/cdi/a.json": "1.1.0"})


def test_a_leftover_gate_is_traced_to_each_place_that_names_it(node):
    node.kubelet("--config=/k.yaml", "--config-dir=/d", "--feature-gates=AllBeta=true")
    node.write(f"/proc/{KUBELET}/exe", b"\0v1.37.1\0")
    node.write("/k.yaml", ON)
    node.write("/d/1.conf", '{\n\t"featureGates": {\n\t\t"DynamicResourceAllocation": true}}')
    (finding,) = findings(node.collect())
    assert finding.id == "dra-gate-leftover"
    assert finding.evidence[1:] == ["/k.yaml names it.", "/d/1.conf names it."]


def test_yaml_that_the_kubelet_would_refuse_is_not_taken_for_its_settings(node):
    node.kubelet("--config=/k.yaml")
    node.write("/k.yaml", ON.replace("  ", "\t"))
    facts = node.collect()
    assert facts.kubelet.gate_settings is None
    assert "the next start may fail" in skipped(facts)["kubelet-config"]


def test_a_spec_that_runtimes_read_loosely_is_not_called_invalid(node):
    node.write(
        "/etc/cdi/a.yaml",
        "cdiVersion: 0.7.0\nkind: a.io/b\n"
        "devices: [{name: 0, containerEdits: {additionalGIDs: [5]}}]",
    )
    directory = node.collect().cdi[0]
    assert (directory.devices, directory.errors) == (["a.io/b=0"], {})


def test_iommu_groups(node):
    for group, address, driver in ("1", "a", "vfio-pci"), ("1", "b", "snd"), ("2", "c", "nvme"):
        node.path(f"/sys/devices/{address}/driver").symlink_to(f"../../drivers/{driver}")
        link = node.path(f"/sys/kernel/iommu_groups/{group}/devices/{address}")
        link.symlink_to(f"../../../../devices/{address}")
    assert node.collect().iommu_groups == {"1": {"a": "vfio-pci", "b": "snd"}}
