"""What `try` and the other tools offer the author of a demanding driver."""

import json
import subprocess
import sys
import textwrap

import pytest
from click.testing import CliRunner

import nodeplug
from nodeplug.cli.main import main
from tests.cli.support import NODEPLUG, words

TAINTS = "DRADeviceTaints"


class Rich(nodeplug.Driver):
    name = "rich.example.com"

    def __init__(self, tainted: bool = False):
        self.dra = {"taints": [{"key": "k", "effect": "NoSchedule"}]} if tainted else {}

    def discover(self):
        yield nodeplug.Device("a", resource="r", dra=self.dra)

    def prepare(self, allocation):
        ready = {"type": "Ready", "status": "True", "reason": "Wiped"}
        return nodeplug.Edits(
            mounts=[nodeplug.Mount("/usr", options=["nosuid"])],
            hooks=[nodeplug.Hook("poststop", "/no/ctk", args=["ctk", "a b"], env={"A": "1"})],
            groups=[44],
            status={"a": {"conditions": [ready], "networkData": {"interfaceName": "net1"}}},
        )


def try_(*arguments):
    return CliRunner().invoke(main, ["try", f"{__name__}:Rich", "--api=dra", *arguments])


def test_it_shows_hooks_groups_options_metadata_and_status():
    result = try_("--device-metadata")
    for text in (
        "mount /usr from /usr (rw, nosuid)",
        "/device/rich.example.com-metadata.json from",
        "hook poststop: A=1 /no/ctk 'a b' group 44",
        'Its claims show a Ready True (Wiped) a networkData {"interfaceName": "net1"}',
    ):
        assert text in words(result.stdout)
    assert (
        result.stderr
        == "Warning: there is no /no/ctk here. The node that runs the pod must have it.\n"
    )


class ByName(nodeplug.Driver):
    name = "named.example.com"

    def discover(self):
        yield nodeplug.Device("a", resource="r", cdi_devices=["vendor.com/gpu=0"])


@pytest.mark.parametrize("version", ["1.28", "1.29"])
def test_it_fails_for_cdi_names_that_the_kubelet_drops(version):
    result = CliRunner().invoke(main, ["try", f"{__name__}:ByName", f"--kubernetes={version}"])
    dropped = version == "1.28"
    assert ("starts without vendor.com/gpu=0" in result.stderr) == dropped
    assert result.exit_code == 1  # on 1.29 for want of a spec


class Nics(nodeplug.Driver):
    name = "nics.example.com"

    def __init__(self, odd: dict[str, str]):
        self.odd = odd

    def discover(self):
        yield nodeplug.Device("good", resource="nic")
        yield nodeplug.Device("odd-one", resource="nic", attributes=self.odd)


@pytest.mark.parametrize("command", ["try", "scan"])
@pytest.mark.parametrize(
    "odd",
    [{"model": "x" * 67}, {"model": "a", "nics.example.com/model": "b"}],
    ids=["long", "twice"],
)
def test_a_device_that_serving_would_keep_back_fails_the_tools(command, odd):
    arguments = [command, f"{__name__}:Nics", "--api=dra", f"--option=odd={json.dumps(odd)}"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1
    assert "odd-one" in result.stderr and "model" in result.stderr


def test_json_has_the_same():
    document = json.loads(try_("--json").stdout)
    hook = {"stage": "poststop", "path": "/no/ctk", "args": ["ctk", "a b"], "env": {"A": "1"}}
    assert (document["pod"]["hooks"], document["pod"]["groups"]) == ([hook], [44])
    assert [mount["options"] for mount in document["pod"]["mounts"]] == [["nosuid"]]
    assert document["claimStatus"][0]["networkData"] == {"interfaceName": "net1"}


def test_metadata_needs_a_claim():
    assert "add --api dra" in try_("--device-metadata", "--api=device-plugin").stderr


@pytest.mark.parametrize("on", [True, False])
def test_a_gate_decides_who_enforces_a_taint(on):
    result = try_("--option=tainted=true", f"--gates=DRAAdminAccess=true, {TAINTS}={on}")
    assert ("cannot be allocated" in result.stderr, result.exit_code) == (on, 1)
    assert ("which this cluster does not enforce" in words(result.stdout)) is not on


@pytest.mark.parametrize("command", [["try", f"{__name__}:Rich"], ["kubelet"], ["check", "true"]])
@pytest.mark.parametrize(
    ("gates", "complaint"),
    [(TAINTS, "is not NAME=true or NAME=false"), ("Taints=true", "no DRA feature gate Taints")],
)
def test_a_wrong_gate_is_refused(command, gates, complaint):
    result = CliRunner().invoke(main, [command[0], f"--gates={gates}", *command[1:]], "quit\n")
    assert result.exit_code and complaint in words(result.stderr)


def test_the_checker_runs_with_its_gates():
    """Its one device is tainted: the scheduler refuses it, or else the driver keeps it back."""
    flags = ["--api=dra", "--listen=", "--kubelet-root={root}", "--cdi-directory={cdi_directory}"]
    serve = [NODEPLUG, "serve", f"{__name__}:Rich", "--option=tainted=true", *flags]

    def status(on):
        check = ["check", "--only=dra.prepare", "--isolate=none", "--json"]
        check += [f"--expect={Rich.name}", f"--timeout={60 if on else 8}"]
        result = CliRunner().invoke(
            main, [*check, f"--gates={TAINTS}={on}", "--", *map(str, serve)]
        )
        return json.loads(result.stdout)["checks"][-1]["status"]

    assert [status(False), status(True)] == ["fail", "skip"]


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_no_deadline_passes_at_a_debuggers_prompt(tmp_path, api):
    source = """
        import nodeplug

        class Stepped(nodeplug.Driver):
            name = "stepped.example.com"
            timeouts = nodeplug.Timeouts(allocate=2, dra=2, stuck=2)

            def discover(self):
                yield nodeplug.Device("a", resource="r")

            def prepare(self, allocation):
                breakpoint()
                return nodeplug.Edits(env={"DONE": "yes"})
    """
    (tmp_path / "stepped.py").write_text(textwrap.dedent(source))
    result = subprocess.run(
        [sys.executable, "-m", "nodeplug", "try", tmp_path / "stepped.py", "--api", api],
        input="!import time; time.sleep(3)\ncontinue\n",
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "DONE=yes" in result.stdout) == (0, True), result.stderr
    assert "slow" not in result.stderr
