"""The command, and the file that --save writes."""

import json
import os
from pathlib import Path

import pytest

from nodeplug.doctor import storage
from nodeplug.errors import ConfigError
from tests.doctor.fake_node import PLUGINS, doctor
from tests.doctor.healthy import healthy
from tests.doctor.log_forms import KLOG

# Saved on a real node. Never regenerate it: files of this version must stay readable.
VERSION_1 = Path(__file__).with_name("facts-v1.json")
VERSION_2 = Path(__file__).with_name("facts-v2.json")  # of a synthetic cluster; the same holds


def test_a_file_of_version_1_is_diagnosed():
    result = doctor("--from", VERSION_1, "--json")
    finding = json.loads(result.stdout)["findings"][0]
    assert (result.exit_code, finding["id"]) == (1, "admission-stuck")
    assert {"id", "severity", "title", "evidence", "fix", "inferred"} <= set(finding)


def test_a_whole_clusters_file_is_diagnosed():
    findings = json.loads(doctor("--from", VERSION_2, "--json").stdout)["findings"]
    assert [each["id"] for each in findings] == ["selector-unmet", "devices-held"]


@pytest.mark.parametrize("saved", [VERSION_1, VERSION_2], ids=["node", "cluster"])
def test_every_saved_field_keeps_its_name(tmp_path, saved):
    storage.save(storage.load(saved), tmp_path / "again", with_text=True)
    expected = json.loads(saved.read_text()) | {"version": 2}
    assert json.loads((tmp_path / "again").read_text()) == expected


def test_saving_more_than_can_be_read_back_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LARGEST", 100)
    with pytest.raises(ConfigError, match="was written, but"):
        storage.save(healthy(), tmp_path / "facts")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_facts_survive_an_editor_and_fields_from_a_newer_release(tmp_path, encoding):
    storage.save(healthy(), path := tmp_path / "facts")
    text = path.read_text().replace('"node_name"', '"newer": 1, "node_name"')
    path.write_text(text, encoding, newline="\r\n")
    assert storage.load(path) == healthy()
    assert doctor("--from", path).output.endswith("\nNo problems found.\n")


def test_saved_facts_may_come_in_a_code_fence():
    fenced = b"```json\n" + VERSION_1.read_bytes() + b"```\n"
    assert storage.decode(fenced, "pasted") == storage.load(VERSION_1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"kind": "nodeplug-doc', "cut short"),
        ("[" * 100_000, "not JSON"),
        ('{"findings": []}', "does not hold a node's facts"),
        ('{"kind": "nodeplug-doctor-facts", "version": 3}', "format version 3"),
        ('{"kind": "nodeplug-doctor-facts", "version": 1, "facts": {"pods": 1}}', "$.pods"),
        (None, "larger than 16 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_one_clear_error(tmp_path, content, cause):
    (path := tmp_path / "facts").write_text(content or "")
    if content is None:
        os.truncate(path, 1 << 32)
    result = doctor("--from", path)
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr
    assert "\nFix: " in result.stderr


def test_a_blind_run_does_not_look_clean(tmp_path):
    result = doctor("--host-root", tmp_path)
    assert result.exit_code == 1
    assert result.output.endswith("\nNothing could be examined.\n")
    assert result.output.count("\n  - ") == 9  # the finding's evidence, and eight sources


def test_a_warning_exits_0_and_a_failed_save_keeps_the_report(node):
    node.socket(f"{PLUGINS}/dead.sock", listening=False)
    assert doctor("--host-root", node.root).exit_code == 0
    result = doctor("--host-root", node.root, "--save", node.root / "no/such")
    assert result.exit_code == 1
    assert "WARNING socket-stale" in result.stdout
    assert "cannot write" in result.stderr


def test_the_embedded_kubelets_root_brings_its_own_directories(node):
    node.write("/k/cdi/bad.json", "{")
    node.socket("/k/device-plugins/kubelet.sock")
    node.socket("/k/device-plugins/dead.sock", listening=False)
    result = doctor("--host-root", node.root, "--kubelet-root", "/k")
    assert "/k/device-plugins/dead.sock refuses" in result.output
    assert "/k/cdi/bad.json" in result.output


def test_a_log_from_standard_input(monkeypatch):
    monkeypatch.setenv("NODE_NAME", "node-1")  # as in a pod, where it must not count as a flag
    result = doctor("--log", "-", input=KLOG)
    assert result.exit_code == 1
    assert result.output.startswith("Standard input: 5 lines\n\nERROR dra-gate-off\n")
    assert result.output.endswith("\n1 error, 1 note.\n")


def test_a_missing_log(tmp_path):
    assert "No such file" in doctor("--log", tmp_path / "none").stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "--log a --from b",
        "--log a --save b",
        "--with-text",
        "--from a --node-name b",
        "--from a --all-nodes",
        "--log a -n b",
        "--all-nodes --pod a",
        "--pod a --node-name b",
        "--all-nodes --host-root /",
    ],
)
def test_modes_do_not_mix(arguments):
    assert doctor(*arguments.split()).exit_code == 2


@pytest.mark.parametrize(
    "argument", ["--pod=", "--pod=a/", "--pod=a/b/c", "--pod=..", "--timeout=0", "--timeout=nan"]
)
def test_a_value_that_makes_no_sense(argument):
    result = doctor(argument)
    assert result.exit_code == 2
    assert argument.partition("=")[0] in result.stderr
