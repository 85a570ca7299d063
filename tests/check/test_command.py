"""The command and its processes, without a namespace."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from nodeplug.check import Hardware, run, supervisor
from nodeplug.check.supervisor import NoNamespace
from nodeplug.errors import ConfigError
from tests.check import broken
from tests.check.support import GROWING_TIMEOUTS, SHELL, nodeplug_check
from tools.waiting import wait_for


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_json_and_junit_report_a_fault(tmp_path):
    junit = tmp_path / "new/report.xml"
    plugin = broken.command("device_plugin", "duplicate-ids")
    flags = ["--json", "--junit", junit, "--only", "*.unique-ids,start", "--isolate", "none"]
    done = nodeplug_check(*flags, "--timeout", 30, "--expect", broken.RESOURCE, "--", *plugin)
    assert done.exit_code == 1
    document = json.loads(done.stdout)
    assert [check["status"] for check in document["checks"]] == ["pass", "pass", "fail"]
    assert document["resources"] == [broken.RESOURCE]
    assert ElementTree.parse(junit).find("*/testcase[failure]").get("name").endswith("unique-ids")


def test_a_program_that_exits_fails_with_its_output_as_plain_text():
    script = r"seq 100000; echo panic: why; seq 100; printf '[red]\033[2J %s' $NODE_NAME; exit 3"
    done = nodeplug_check(*SHELL, script, "{root}")
    assert done.exit_code == 1
    assert "exited with status 3 before it registered" in done.stdout
    assert "| panic: why\n" in done.stdout and r"| [red]\x1b[2J node-1" in done.stdout
    assert "| 5\n" in done.stdout  # the frames just after a panic are the culprit's
    assert "SKIP" not in done.stdout and "| 99000\n" not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "no program is named"),
        (["--only", "nothing", "--", "true"], 2, "no check is called 'nothing'"),
        (["--claim", "missing.yaml", "--", "true"], 2, "cannot read missing.yaml"),
        (["--junit", "/dev/null/report.xml", "--", "true"], 1, "cannot write /dev/null/report.xml"),
        (["--isolate", "none", "--", "./missing", "{root}"], 1, "cannot run ./missing"),
    ],
)
def test_a_mistake_gets_one_message(arguments, status, message):
    done = nodeplug_check(*arguments)
    assert (done.exit_code, message in done.stderr, done.stdout) == (status, True, "")


def test_the_flags_reach_the_checks(tmp_path):
    (objects := tmp_path / "objects.yaml").write_text(
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}}"
    )
    commands = [f"--{flag.rstrip('_')}={script}" for flag, script in broken.COMMANDS.items()]
    flags = ["--json", "--isolate=none", f"--objects={objects}", f"--expect={broken.DRIVER}"]
    flags += ["--device=foo-3", "--only=dra.prepare,hardware.replug,hardware.heal"]
    done = nodeplug_check(*flags, *commands, "--", *broken.command("dra_driver", "needs-settings"))
    details = [check["detail"] for check in json.loads(done.stdout)["checks"]]
    assert details == ["foo-3 prepared", "foo-0 came back", "foo-0 came back"]


def test_an_expected_resource_that_never_comes_fails_the_start():
    flags = ["--isolate=none", "--only=start", "--expect=example.com/bar"]
    for timeout in GROWING_TIMEOUTS:
        done = nodeplug_check(*flags, "--timeout", timeout, "--", *broken.command("device_plugin"))
        if "offered nothing" in done.stdout:
            break
    assert done.exit_code == 1 and "example.com/bar offered nothing" in done.stdout


def test_list_runs_nothing():
    assert nodeplug_check("--list", "--only", "stop").stdout.split()[:2] == ["stop.sigterm", "warn"]
    assert len(json.loads(nodeplug_check("--list", "--json").stdout)["checks"]) >= 35


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("victim", ["interrupted", "killed", "worker killed"])
def test_nothing_outlives_the_checker(tmp_path, victim):
    daemon = "sleep 600" if victim == "worker killed" else "setsid sleep 600"
    script = f"""trap "" TERM; ({daemon} & echo $! >daemon)
        echo $$ $PPID "$0" >tmp; mv tmp ids; sleep 600"""
    command = [Path(sys.executable).with_name("nodeplug"), "check", *SHELL]
    with subprocess.Popen([*command, script, "{root}"], cwd=tmp_path) as checker:
        wait_for((tmp_path / "ids").exists, "the program to start")
        program, worker, root = (tmp_path / "ids").read_text().split()
        pid = int(worker) if victim == "worker killed" else checker.pid
        os.kill(pid, signal.SIGTERM if victim == "interrupted" else signal.SIGKILL)
    assert checker.returncode != 0
    pids = [program, worker, (tmp_path / "daemon").read_text().strip()]
    wait_for(lambda: not any(map(alive, pids)) and not Path(root).parent.exists(), "the end")


@pytest.mark.skipif(sys.platform != "linux", reason="adopts orphans")
def test_a_daemon_ends_with_its_instance_as_in_a_container(tmp_path):
    script = f"""exec 9>{tmp_path}/lock; flock -n 9 || exit 1
        (setsid sleep 600 &); exec "$@" """
    command = ["sh", "-c", script, "sh", *broken.command("device_plugin")]
    report = run(
        command, only=["restart.after-crash"], timeout=30, isolate="none", expect=broken.RESOURCE
    )
    assert report["restart.after-crash"].status == "pass"


def test_without_namespaces_it_says_how_to_go_on(monkeypatch):
    run_worker = supervisor._run_worker

    def forbid(options, isolate, *rest):
        return NoNamespace("not permitted") if isolate else run_worker(options, isolate, *rest)

    monkeypatch.setattr(supervisor, "_run_worker", forbid)
    with pytest.raises(ConfigError, match=r"not permitted.*sudo.*\{plugin_directory\}"):
        run(["true"])
    assert run(["true", "{root}"]).isolation == "none"
    with pytest.raises(ConfigError, match="which --dev and --sys need"):
        run(["true", "{root}"], hardware=Hardware(dev=Path(__file__).parent))


def test_an_unisolated_program_is_kept_from_a_real_kubelet(monkeypatch, tmp_path):
    (tmp_path / "kubelet.sock").touch()
    monkeypatch.setattr(supervisor.layout, "PLUGIN_DIRECTORY", tmp_path)
    with pytest.raises(ConfigError, match="real kubelet"):
        run(["true"], isolate="none")
