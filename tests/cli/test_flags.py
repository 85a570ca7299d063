"""Each flag has an effect that shows from outside. A test here fails when its flag is ignored."""

import asyncio
import json
import socket
import subprocess
from xml.etree import ElementTree

import pytest

import nodeplug
from nodeplug.harness import Harness
from tests import echo
from tests.outside import FACTS, NODEPLUG, SECONDS, document, free_address, run, scrape

ECHO = f"{echo.__name__}:Echo"
ECHO_FILE = f"{echo.__file__}:Echo"
ENTRY = "{name: toy, groups: [{paths: [{path: /dev/toy}]}]}"
UNSET = {"KUBECONFIG": "", "NODE_NAME": ""}  # which `spawn` would set
pytestmark = pytest.mark.usefixtures("clean_environment")


@pytest.fixture
def host(scratch):
    """A machine with a device that no real one has, and a configuration for it."""
    (scratch / "dev").mkdir()
    (scratch / "dev/toy").touch()
    (scratch / "dev/fuse").touch()
    (scratch / "toy.yaml").write_text(f"devices: [{ENTRY}]")
    return scratch


@pytest.fixture(params=["--device", "--config"])
def agent_flags(request, host):
    source = ENTRY if request.param == "--device" else host / "toy.yaml"
    return [f"{request.param}={source}", f"--host-root={host}", "--domain=other.io"]


@pytest.mark.parametrize("command", [[], ["serve"]])
def test_version(command):
    assert run(*command, "--version").stdout == f"nodeplug {nodeplug.__version__}\n"


@pytest.mark.parametrize("command", ["scan", "try"])
def test_the_flags_that_describe_the_agent(command, agent_flags):
    (resource,) = document(command, *agent_flags, "--api=dra")["resources"]
    assert (resource["name"], resource["api"]) == ("other.io/toy", "dra")
    assert [device["healthy"] for device in resource["devices"]] == [True]


@pytest.mark.parametrize("command", ["scan", "try"])
def test_the_flags_that_describe_a_driver(command):
    resources = document(command, ECHO, "--domain=other.io", "--api=dra")["resources"]
    assert {r["name"]: r["api"] for r in resources} == {
        "other.io/foo": "dra",
        "other.io/bar": "dra",
    }


def test_scan_suggests_a_configuration(host):
    flags = [f"--host-root={host}", "--domain=other.io", "--api=dra"]
    suggested = document("scan", "--suggest", *flags)
    assert (suggested["domain"], suggested["api"]) == ("other.io", "dra")
    assert [entry["name"] for entry in suggested["devices"]] == ["fuse"]


def test_try_shapes_the_pod_and_the_kubelet(host):
    flags = ["--resource=foo=2", '--claim-config={"a": 1}', "--kubernetes=1.33"]
    tried = document("try", ECHO, "--api=dra", f"--host-root={host}", *flags)
    assert tried["kubernetes"] == "1.33"
    assert tried["pod"]["devices"] == {"example.ai": ["foo-0", "foo-1"]}
    assert (tried["pod"]["env"]["CONFIG"], tried["pod"]["env"]["ROOT"]) == ('{"a": 1}', str(host))


async def test_serve_runs_the_agent_as_described(agent_flags):
    async with Harness(timeout=SECONDS) as kubelet:
        await kubelet.spawn([*NODEPLUG, "serve", *kubelet.serve_arguments, *agent_flags])
        pod = await kubelet.run_pod({"other.io/toy": 1})
    assert [node.host_path for node in pod.nodes] == ["/dev/toy"]


async def test_serve_uses_the_places_that_it_is_given(host):
    address = free_address()
    async with Harness(node_name="other", timeout=SECONDS) as kubelet:
        flags = [f"--listen={address}", f"--host-root={host}", "--api=dra", "--domain=other.io"]
        command = [*NODEPLUG, "serve", ECHO_FILE, *kubelet.serve_arguments, *flags]
        await kubelet.spawn(command, env=UNSET)
        pod = await kubelet.run_pod(claims=[await kubelet.create_claim("other.io")])
        assert (pod.env["API"], pod.env["ROOT"]) == ("dra", str(host))
        assert {each["spec"]["nodeName"] for each in await kubelet.slices()} == {"other"}
        assert 'resource="other.io/foo"' in await scrape(address)


@pytest.mark.parametrize(("level", "shown"), [("debug", {"debug", "info"}), ("error", set())])
async def test_serve_logs_from_the_level_that_it_is_given(level, shown):
    async with Harness(timeout=SECONDS) as kubelet:
        command = [*NODEPLUG, "serve", ECHO_FILE, *kubelet.serve_arguments]
        plugin = await kubelet.spawn([*command, f"--log-level={level}"])
        await kubelet.run_pod({"example.ai/foo": 1})
    assert {json.loads(line)["level"] for line in plugin.output.splitlines()} - {"warn"} == shown


def console(*flags, commands="quit\n"):
    command = [*NODEPLUG, "kubelet", "--json", *flags]
    return subprocess.run(command, input=commands, capture_output=True, text=True)


def test_kubelet_is_the_one_that_was_asked_for(scratch):
    done = console(f"--kubelet-root={scratch}", "--kubernetes=1.25", "--node-name=other")
    (ready,) = (e for e in map(json.loads, done.stdout.splitlines()) if e["kind"] == "ready")
    asked = {"kubeletRoot": str(scratch), "kubernetes": "1.25", "nodeName": "other"}
    assert asked.items() <= ready.items()


def test_kubelet_runs_the_real_api_server_if_asked(monkeypatch, scratch):
    for name in ("etcd", "kube-apiserver"):
        (scratch / name).write_text('#!/bin/sh\n: > "$0.ran"\nexit 1\n')
        (scratch / name).chmod(0o755)
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(scratch))
    assert console("--api-server=real").returncode == 1
    assert list(scratch.glob("*.ran"))


def test_kubelet_cannot_turn_dra_on_where_there_is_none():
    done = console("--dra", "--kubernetes=1.25")
    assert (done.returncode, "1.25 has no DRA" in done.stderr) == (1, True)


@pytest.fixture
def meet_a_driver(scratch):
    """Starts `nodeplug kubelet` and a DRA driver. Gives the kubelet's events, and the driver."""
    processes = []

    def start(*flags):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        root = f"--kubelet-root={scratch}"
        processes.append(subprocess.Popen([*NODEPLUG, "kubelet", "--json", root, *flags], **pipes))
        events = map(json.loads, processes[0].stdout)
        ready = next(event for event in events if event["kind"] == "ready")
        places = [f"--cdi-directory={ready['cdiDirectory']}", f"--kubeconfig={ready['kubeconfig']}"]
        places += [f"--plugin-directory={ready['pluginDirectory']}", root, "--node-name=node-1"]
        command = [*NODEPLUG, "serve", ECHO_FILE, "--api=dra", *places]
        processes.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        return events, *processes

    yield start
    for process in reversed(processes):
        with process:
            process.terminate()


def first(events, *kinds):
    return next(event for event in events if event["kind"] in kinds)


def test_kubelet_without_dra_refuses_a_driver(meet_a_driver):
    events, _, _ = meet_a_driver("--no-dra")
    assert first(events, "refused", "registered")["kind"] == "refused"


def test_kubelet_keeps_slices_for_the_wiping_delay(meet_a_driver):
    events, kubelet, driver = meet_a_driver("--wiping-delay=1000")
    first(events, "connected")
    driver.terminate()
    first(events, "wipe-queued")
    # The pod's round trip through the kubelet gives an early wipe the time to show.
    print("advance 500", "pod", sep="\n", file=kubelet.stdin, flush=True)
    assert first(events, "wiped", "container")["kind"] == "container"
    print("advance 500", file=kubelet.stdin, flush=True)
    assert first(events, "wiped")["plugin"] == "example.ai"


def test_check_lists_what_is_chosen_and_not_skipped():
    listed = document("check", "--list", "--only=stop", "--skip=stop.sigterm")
    assert [check["id"] for check in listed["checks"]] == ["stop.removes-sockets"]


def test_check_runs_as_it_is_told(scratch):
    (scratch / "claim.yaml").write_text("mode: fast")
    flags = ["--only=start,dra.prepare", "--skip=start.lists-devices", "--kubernetes=1.33"]
    flags += [f"--claim={scratch}/claim.yaml", f"--junit={scratch}/junit.xml", "--isolate=none"]
    flags += ["--expect=example.ai"]
    result = run("check", "--json", f"--timeout={SECONDS}", *flags, "--", *echo.NEEDS_A_MODE)
    report = json.loads(result.stdout)
    passed = {"start.registers": "pass", "dra.prepare": "pass"}
    assert {check["id"]: check["status"] for check in report["checks"]} == passed
    assert (report["kubernetes"], report["isolation"]) == ("1.33", "none")
    cases = ElementTree.parse(scratch / "junit.xml").iter("testcase")
    assert [case.get("name") for case in cases] == list(passed)


def test_check_waits_for_as_long_as_it_is_told():
    flags = ["--json", "--only=start.registers", "--timeout=0.25", "--isolate=none"]
    (check,) = json.loads(run("check", *flags, "--", *echo.SILENT).stdout)["checks"]
    assert (check["status"], "0.25 s" in check["detail"]) == ("fail", True)


async def test_doctor_looks_where_it_is_told_and_saves_what_it_saw(scratch):
    dead = ("/k/plugins_registry/a.sock", "/p/b.sock")
    for path in (scratch / name[1:] for name in dead):
        path.parent.mkdir(parents=True)
        with socket.socket(socket.AF_UNIX) as unused:
            unused.bind(str(path))
    flags = [f"--host-root={scratch}", "--kubelet-root=/k", "--plugin-directory=/p"]
    flags += ["--node-name=other", f"--save={scratch}/facts.json", "--json"]
    async with Harness(node_name="other") as kubelet:
        command = [*NODEPLUG, "doctor", *flags, f"--kubeconfig={kubelet.kubeconfig}"]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        assert ("Node", "other") in {(each.kind, each.name) for each in kubelet.api.requests}
    findings = json.loads(done.stdout)["findings"]
    stale = str([finding for finding in findings if finding["id"] == "socket-stale"])
    assert [path for path in dead if path not in stale] == []
    assert json.loads((scratch / "facts.json").read_text())["facts"]["node_name"] == "other"


def test_doctor_reads_saved_facts_or_a_log(scratch):
    assert document("doctor", f"--from={FACTS}")["findings"][0]["id"] == "admission-stuck"
    (log := scratch / "log").write_text("no handler registered for plugin type: DRAPlugin\n")
    assert "dra-gate-off" in [each["id"] for each in document("doctor", f"--log={log}")["findings"]]
