"""`nodeplug check --manifest`, which needs namespaces. No cluster is needed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from nodeplug._lib.kube.manifests import read_manifest
from nodeplug.check import run
from tests.check import broken
from tests.check.support import MANIFEST
from tests.outside import free_address

NODEPLUG = Path(sys.executable).with_name("nodeplug")
ZERO = "{name: zero, groups: [{count: 2, paths: [{path: /dev/zero}]}]}"
NODE = {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
LOOK_AROUND = """
set -ex
test $$ = 1 -a "$(cat /proc/1/comm)" = sh -a "$*" = '--node=node-1 {'root'} $(NODE) $(UNKNOWN)'
test "$PLACE $KEY" = "cards@node-1 secret" -a -z "$NODE_NAME$KUBECONFIG" -a ${#POD_UID} = 36
test -S /kubelet/device-plugins/kubelet.sock -a ! -e /var/lib/kubelet/device-plugins
test "$(cat /host/sys/vendor)" = 0x1002 -a "$(cat /config/cards.yaml)" = "cards: 2"
test "$(cat /etc/cards.yaml /etc/about/key /etc/about/labels)" = 'cards: 2
secretapp="cards"'
test "$(cat /var/run/secrets/kubernetes.io/serviceaccount/namespace)" = vendor
test -s /driver-root/etc/passwd -a -e /driver-root/sys/vendor -a ! -e /driver-root/kubelet
touch /state/marker /cache/marker /run/marker
if touch /host/sys/marker || touch /config/marker; then exit 1; fi
cat /proc/sys/kernel/random/boot_id
"""


def manifest(directory, mounted=("/var/lib/kubelet", "/var/run/cdi"), verbs=None, **container):
    """Our sample's roles, with a plain container."""
    *others, daemon_set = read_manifest(MANIFEST)
    if verbs:
        others[2]["rules"][2]["verbs"] = verbs
    volumes = [{"name": f"v{i}", "hostPath": {"path": path}} for i, path in enumerate(mounted)]
    mounts = [{"name": v["name"], "mountPath": v["hostPath"]["path"]} for v in volumes]
    daemon_set["spec"]["template"]["spec"] = {
        "serviceAccountName": "cards",
        "containers": [{"name": "plugin", "env": [NODE], "volumeMounts": mounts, **container}],
        "volumes": volumes,
    }
    (path := directory / "manifest.yaml").write_text(yaml.safe_dump_all([*others, daemon_set]))
    return path


def verdicts(command, path, *checks, timeout=20):
    name = broken.RESOURCE if "device_plugin" in " ".join(map(str, command)) else broken.DRIVER
    report = run(command, manifest=path, only=checks, timeout=timeout, expect=name)
    return {result.id: f"{result.status}: {result.detail}" for result in report.checks}


@pytest.mark.parametrize("privileges", ["as they are", "none"])
def test_the_program_sees_its_pod_and_the_host_is_unchanged(privileges, tmp_path):
    (tmp_path / "vendor").write_text("0x1002")
    drop = ["setpriv", "--bounding-set=-sys_admin"] if privileges == "none" else []
    flags = [f"--manifest={MANIFEST}", f"--sys={tmp_path}"]
    command = [*drop, NODEPLUG, "check", *flags, "--", "sh", "-c", LOOK_AROUND, "sh"]
    done = subprocess.run(command, capture_output=True, text=True)
    if drop and subprocess.run([*drop, "unshare", "-Urm", "true"]).returncode:
        assert "sudo" in done.stderr  # this machine forbids user namespaces
        return
    assert "exited with status 0" in done.stdout, done.stdout + done.stderr
    assert "NOTE   the container firmware is not run" in done.stdout
    assert Path("/proc/sys/kernel/random/boot_id").read_text() not in done.stdout
    made = ("/opt/cards-state", "/kubelet", "/host/sys", "/etc/about", "/run/marker")
    assert not any(map(os.path.exists, made))


@pytest.mark.parametrize("wrong", [False, True])
def test_probes_and_roles_are_held_against_the_agent(tmp_path, wrong):
    address = free_address()
    probe = {"path": "/wrong" if wrong else "/ready", "port": int(address.rpartition(":")[2])}
    path = manifest(
        tmp_path,
        verbs=["list", "watch"] if wrong else None,
        args=["--api=dra", f"--domain={broken.DRIVER}", f"--listen={address}"],
        readinessProbe={"httpGet": probe},
    )
    found = verdicts(
        [NODEPLUG, "serve", f"--device={ZERO}"], path, "manifest", "dra.failed-prepare", timeout=6
    )
    assert found.pop("dra.failed-prepare").startswith("pass")
    if wrong:
        assert found == {
            "manifest.probes": "fail: the readiness probe fails: GET /wrong on port "
            f"{probe['port']} gave 404",
            "manifest.rbac": "fail: vendor/cards may not create resourceslices.resource.k8s.io",
        }
    else:
        assert [text[:4] for text in found.values()] == ["pass", "pass"], found


def test_a_mount_that_the_manifest_lacks_is_missed(tmp_path):
    driver = broken.command("dra_driver", portable=False)
    found = verdicts(driver, manifest(tmp_path, ["/var/lib/kubelet"]), "dra.cdi-names")
    assert found["dra.cdi-names"].startswith("fail")


def test_pid_1_ignores_sigterm_without_a_handler(tmp_path):
    plugin = broken.command("device_plugin", "no-signal-handler", portable=False)
    found = verdicts(plugin, manifest(tmp_path), "stop.sigterm", timeout=6)
    assert found["stop.sigterm"].startswith("warn: it was still running")


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ("ls /var/lib/kubelet/device-plugins/broken-*", "pass: its liveness probe fails"),
        ("true", "warn: after 6 s it still runs"),
        ("false", "warn: after its sockets were deleted its liveness probe fails for good"),
    ],
)
def test_only_a_liveness_probe_that_notices_is_a_remedy(tmp_path, script, verdict):
    path = manifest(tmp_path, livenessProbe={"exec": {"command": ["sh", "-c", script]}})
    plugin = broken.command("device_plugin", "watches-only-stream", portable=False)
    assert verdicts(plugin, path, "socket.lost", timeout=6)["socket.lost"].startswith(verdict)


def test_a_restart_by_the_liveness_probe_makes_a_failure_a_warning(tmp_path):
    script = "ls /var/lib/kubelet/device-plugins/broken-*"
    path = manifest(tmp_path, livenessProbe={"exec": {"command": ["sh", "-c", script]}})
    plugin = broken.command("device_plugin", "registers-once", portable=False)
    verdict = verdicts(plugin, path, "kubelet.restart", timeout=6)["kubelet.restart"]
    assert verdict.startswith("warn") and "liveness probe has had it restarted" in verdict
