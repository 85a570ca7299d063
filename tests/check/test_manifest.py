"""Reading a vendor's manifest. tests/e2e/test_check_manifest.py runs programs from one."""

import pytest

from nodeplug._lib.kube.manifests import read_manifest
from nodeplug.check import run
from nodeplug.check.errors import UsageError
from nodeplug.check.manifest.workload import POD_UID, read_workload
from tests.check.support import MANIFEST, nodeplug_check


def workload_of(pod=(), local=("./cards",), **container):
    objects = read_manifest(MANIFEST)
    spec = objects[-1]["spec"]["template"]["spec"]
    spec["containers"][1] |= container
    spec |= dict(pod)
    return read_workload(objects, "plugin", local)


def test_the_plugin_is_found_and_its_values_are_resolved():
    workload = read_workload(read_manifest(MANIFEST), None, ["./cards"])
    assert workload.arguments == ("--node=node-1", "{root}", "$(NODE)", "$(UNKNOWN)")
    assert workload.environment == {
        "CARDS_MODE": "fast",
        "CARDS_config.yaml": "cards: 2\n",
        "NODE": "node-1",
        "POD_UID": POD_UID,
        "APP": "cards",
        "MEMORY": "1024",
        "KEY": "secret",
        "PLACE": "cards@node-1",
    }
    assert [(p.role, p.handler.port) for p in workload.probes] == [
        ("readiness", ""),
        ("liveness", 8080),
    ]
    assert workload.notes == (
        "the container firmware is not run",
        "the container exporter is not run",
    )
    assert [(item["kind"], item["metadata"]["namespace"]) for item in workload.objects] == [
        (kind, "vendor") for kind in ("ConfigMap", "Secret", "Pod")
    ]


@pytest.mark.parametrize(
    ("command", "args", "arguments"),
    [
        (None, ["-v"], ("-v",)),
        (None, ["/plugin", "-v"], ("-v",)),
        (None, ["/etc/cards.yaml"], ("/etc/cards.yaml",)),
        (["plugin"], ["/a"], ("/a",)),
        (["/bin/sh", "-c"], ["modprobe cards; exec plugin"], ()),
    ],
)
def test_the_local_command_replaces_the_program(command, args, arguments):
    workload = workload_of(command=command, args=args)
    assert workload.arguments == arguments
    assert any("shell" in note for note in workload.notes) == (not arguments)


def test_what_is_left_out_is_said(tmp_path):
    (program := tmp_path / "cards").touch(0o755)
    workload = workload_of(
        {"volumes": [{"name": "a", "emptyDir": {}}, {"name": "b", "csi": {"driver": "x"}}]},
        [str(program)],
        volumeMounts=[{"name": "a", "mountPath": str(tmp_path)}, {"name": "b", "mountPath": "/b"}],
        lifecycle={"preStop": {"sleep": {"seconds": 1}}},
        readinessProbe={"exec": {"command": ["/bin/only-in-the-image"]}},
    )
    for words in ("preStop hook", "volume b has a source", "volume a is not", "readiness probe"):
        assert any(words in note for note in workload.notes), words
    assert [volume.name for volume in workload.volumes] == ["b"]


@pytest.mark.parametrize(
    ("container", "message"),
    [
        ({"args": [5]}, r"DaemonSet cards is not valid: .*args\[0\]"),
        ({"envFrom": [{"secretRef": {"name": "x"}}]}, "needs the Secret x"),
        ({"env": [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "a"}}}]}, "has no 'a'"),
        ({"env": [{"name": "A", "valueFrom": {"fileKeyRef": {}}}]}, "A has a source that is not"),
        ({"env": [{"name": "A", "value": "$(A)$(A)."}] * 99}, "grows past 128 KiB"),
        ({"volumeMounts": [{"name": "x", "mountPath": "/x"}]}, "no volume is called 'x'"),
        ({"volumeMounts": [{"name": "cache", "mountPath": "/x", "subPath": "../a"}]}, "leads out"),
        ({"ports": []}, "liveness probe has no port 'health'"),
    ],
)
def test_a_pod_that_would_not_start_is_refused(container, message):
    with pytest.raises(UsageError, match=message):
        workload_of(**container)


def test_the_flags_and_keywords_reach_the_reader():
    done = nodeplug_check(f"--manifest={MANIFEST}", "--container=other", "--", "true")
    assert done.exit_code == 2 and "cards/exporter, cards/plugin" in done.stderr
    with pytest.raises(UsageError, match="--manifest needs a namespace"):
        run(["true"], manifest=MANIFEST, container="cards/exporter", isolate="none")
    with pytest.raises(UsageError, match="no containers of the manifest are called 'other'"):
        run(["true"], manifest=[MANIFEST], container="other")
