"""The tools on a node where pods run. An embedded kubelet stands for the node's."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

import nodeplug
from nodeplug._lib.host import layout
from nodeplug._lib.host.procfs import Process
from nodeplug.check import Hardware, run
from nodeplug.cli.main import main
from nodeplug.doctor import local_kubelet
from tests.cli.support import NODEPLUG, words

APIS = pytest.mark.parametrize("api", ["dra", "device-plugin"])
NAME = "parts.test"


class Parts(nodeplug.Driver):
    """It reconciles at start, and does not heed `dry_run`. A file is a partition."""

    name = NAME

    def __init__(self, hardware: Path, resource: str = "part"):
        self.hardware, self.resource = hardware, resource

    def start(self):
        existing = list(self.hardware.iterdir())
        held = {d.id for a in self.plugin.allocations() for d in a.devices}
        for partition in existing:
            if partition.name not in held:
                partition.unlink()

    def discover(self):
        yield nodeplug.Device("a", resource=self.resource, env={"DRY": str(self.plugin.dry_run)})

    def prepare(self, allocation):
        (self.hardware / "a").write_text(f"dry: {self.plugin.dry_run}")


class Heedful(Parts):
    def start(self):
        pass


class Scribbler(nodeplug.Driver):
    name = NAME

    def discover(self):
        seen = {}
        for directory in (self.plugin.state_directory, self.plugin.cdi_directory):
            for path in directory.rglob("*.txt"):
                seen[path.stem] = path.read_text()
                path.write_text("changed")
            (directory / "new").touch()
        yield nodeplug.Device("a", resource="part", env=seen)


@pytest.fixture
def hardware(tmp_path):
    (tmp_path / "hardware").mkdir()
    return tmp_path / "hardware"


@pytest.fixture
def hold(kubelet, hardware):
    def hold(api, resource=f"{NAME}/part"):
        served = kubelet.serve(Parts(hardware, resource), api=api)
        if api == "dra":
            pod = kubelet.run_pod(claims=[kubelet.create_claim(NAME)])
        else:
            pod = kubelet.run_pod({resource: 1})
        assert (hardware / "a").read_text() == "dry: False"
        return served, pod

    return hold


@pytest.fixture
def tool(hardware):
    def tool(command, *flags, driver="Parts"):
        target = [f"{__name__}:{driver}", f"--option=hardware={hardware}"]
        return CliRunner().invoke(main, [command, *target, *flags])

    return tool


@pytest.fixture
def at_the_usual_place(kubelet, monkeypatch):
    monkeypatch.setattr(layout, "KUBELET_ROOT", kubelet.root)
    monkeypatch.setattr(layout, "PLUGIN_DIRECTORY", kubelet.plugin_directory)


def places(kubelet):
    return [f"--kubelet-root={kubelet.root}", f"--plugin-directory={kubelet.plugin_directory}"]


def assert_refused(result, cause):
    assert result.exit_code == 1, result.output
    assert cause in words(result.stderr)


def contents(*directories):
    files = (path for directory in directories for path in directory.rglob("*"))
    return {path: path.is_file() and path.read_bytes() for path in files}


@APIS
def test_scan_reads_the_holders_where_the_flags_say(kubelet, hold, tool, hardware, api):
    hold(api)
    result = tool("scan", f"--api={api}", *places(kubelet))
    assert (result.exit_code, "DRY=True" in result.stdout) == (0, True), result.output
    assert (hardware / "a").exists()


def test_both_find_a_moved_root_from_the_kubelets_process(
    kubelet, hold, tool, hardware, monkeypatch
):
    hold("dra")
    process = Process(os.getpid(), ["kubelet", f"--root-dir={kubelet.root}"], "S", 0, False, "", 0)
    monkeypatch.setattr(local_kubelet.kubelet, "find", lambda host, listener: process)
    assert tool("scan", "--api=dra").exit_code == 0
    assert_refused(tool("try"), f"{NAME} is in use")
    assert (hardware / "a").exists()


@pytest.mark.parametrize("command", ["scan", "try"])
@pytest.mark.parametrize("flags", [[], ["--kubelet-root=/mistyped"]])
def test_a_root_that_cannot_be_found_is_not_an_empty_one(
    kubelet, hold, tool, hardware, command, flags
):
    hold("dra")
    result = tool(command, "--api=dra", f"--plugin-directory={kubelet.plugin_directory}", *flags)
    assert_refused(result, "--kubelet-root")
    assert (hardware / "a").exists()


@APIS
def test_scan_lends_copies_of_its_directories(kubelet, hold, api):
    served, _ = hold(api)
    state = served.driver.plugin.state_directory
    served.stop()
    kubelet.stop()
    (state / "deep").mkdir()
    (state / "deep/note.txt").write_text("state")
    (state / "linked").write_text("linked")
    (state / "link.txt").symlink_to(state / "linked")
    os.mkfifo(state / "pipe")
    (kubelet.cdi_directory / "spec.txt").write_text("cdi")
    before = contents(kubelet.root)
    command = [NODEPLUG, "scan", f"{__name__}:Scribbler", f"--api={api}", "--json"]
    done = subprocess.run([*command, *kubelet.serve_arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [device] = json.loads(done.stdout)["resources"][0]["devices"]
    assert device["env"] == {"note": "state", "link": "linked", "spec": "cdi"}
    assert contents(kubelet.root) == before


def test_scan_refuses_to_copy_a_vast_directory(scratch):
    with (scratch / "sparse").open("wb") as file:
        file.truncate(2 << 30)
    result = CliRunner().invoke(
        main, ["scan", f"{__name__}:Scribbler", f"--cdi-directory={scratch}"]
    )
    assert_refused(result, "over 1 GiB")


@APIS
@pytest.mark.parametrize("tried", ["dra", "device-plugin"])
def test_try_refuses_beside_devices_in_use(kubelet, hold, tool, hardware, api, tried):
    hold(api)
    assert_refused(tool("try", f"--api={tried}", *places(kubelet)), f"{NAME} is in use")
    assert (hardware / "a").read_text() == "dry: False"


@APIS
@pytest.mark.parametrize("flags", [[], ["--domain=other.test"]])
@pytest.mark.usefixtures("at_the_usual_place")
def test_pods_outlast_their_kubelet_and_plugin(kubelet, hold, tool, api, flags):
    hold(api)[0].stop()
    kubelet.stop()
    assert_refused(tool("try", *flags), f"{NAME} is in use")


@APIS
def test_the_kubelet_knows_the_holders_of_a_driver_in_go(kubelet, hold, tool, api):
    hold(api)[0].stop()
    for ours in (kubelet.root / "plugins" / NAME, kubelet.plugin_directory / "nodeplug"):
        shutil.rmtree(ours, ignore_errors=True)
    assert_refused(tool("try", *places(kubelet)), f"{NAME} is in use")


def test_a_damaged_record_counts_where_the_kubelets_file_is_not_mounted(kubelet, hold, tool):
    hold("dra")[0].stop()
    kubelet.stop()
    (kubelet.root / layout.DRA_CHECKPOINT).unlink()
    next(kubelet.root.glob("plugins/*/claims/*.json")).write_text("{")
    assert_refused(tool("try", *places(kubelet)), f"{NAME} is in use")


@pytest.mark.parametrize("signed", [True, False])
def test_a_resource_of_another_domain_counts(kubelet, hold, tool, hardware, signed):
    hold("device-plugin", "vendor.test/part")[0].stop()
    if not signed:  # only `discover` can tell then
        shutil.rmtree(kubelet.plugin_directory / "nodeplug")
    flags = ["--option=resource=vendor.test/part", *places(kubelet)]
    assert_refused(tool("try", *flags, driver="Parts" if signed else "Heedful"), "is in use")
    assert (hardware / "a").read_text() == "dry: False"


@pytest.mark.parametrize(
    "file", ["dra_manager_state", "device-plugins/kubelet_internal_checkpoint"]
)
def test_a_damaged_checkpoint_is_not_an_empty_one(kubelet, tool, file):
    kubelet.stop()
    (kubelet.root / file).write_text("{")
    assert_refused(tool("try", *places(kubelet)), "cannot tell")


def test_force_runs_the_hooks_dry(kubelet, hold, tool, hardware):
    hold("dra")
    assert tool("try", "--force", *places(kubelet)).exit_code == 0
    assert (hardware / "a").read_text() == "dry: True"


def test_try_runs_once_the_claim_has_ended(kubelet, hold, tool):
    kubelet.delete_pod(hold("dra")[1])
    assert tool("try", *places(kubelet)).exit_code == 0


@APIS
@pytest.mark.usefixtures("at_the_usual_place")
def test_other_drivers_and_the_agent_may_be_tried(hold, api):
    hold(api)
    foo = str(Path(__file__).parents[2] / "examples/foo.py")
    zero = "{name: part, groups: [{paths: [{path: /dev/zero}]}]}"
    for arguments in ([foo], ["--device", zero, f"--domain={NAME}"]):
        assert CliRunner().invoke(main, ["try", *arguments]).exit_code == 0


@pytest.mark.usefixtures("at_the_usual_place")
def test_check_starts_nothing_beside_a_kubelet_unless_forced(tmp_path):
    program = ["sh", "-c", f"touch {tmp_path}/ran", "{root}"]
    result = CliRunner().invoke(main, ["check", "--isolate=none", "--", *program])
    assert_refused(result, "this machine has a kubelet")
    for half in (Hardware(dev=tmp_path), Hardware(sys=tmp_path)):
        with pytest.raises(nodeplug.ConfigError, match="both --dev and --sys"):
            run(program, hardware=half)
    assert not (tmp_path / "ran").exists()
    CliRunner().invoke(main, ["check", "--isolate=none", "--force", "--", *program])
    (tmp_path / "ran").unlink()
    run(program, isolate="none", force=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("cpu_manager_state", "{}"),
        ("device-plugins/kubelet_internal_checkpoint", '{"Data": {}, "Checksum": 3854436589}'),
    ],
)
def test_the_embedded_kubelet_keeps_out_of_a_stopped_real_ones_root(scratch, file, text):
    (scratch / "device-plugins").mkdir()
    (scratch / file).write_text(text)
    before = contents(scratch)
    command = [NODEPLUG, "kubelet", f"--kubelet-root={scratch}"]
    done = subprocess.run(command, input="quit\n", capture_output=True, text=True)
    assert (done.returncode, "a real kubelet" in words(done.stderr)) == (1, True)
    assert contents(scratch) == before
