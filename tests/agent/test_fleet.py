"""One configuration for many nodes, and devices that want one container path."""

import json
import sys

import pytest
from click.testing import CliRunner

from nodeplug import ConfigError
from nodeplug.cli import serve
from nodeplug.cli.main import main
from nodeplug.harness import Harness
from tests.agent.support import STICK, agent_for, given, scan

FLEET = (
    "{name: x, nodes: [edge-*, lab], groups: [{paths: [{path: /dev/ttyUSB0}]}]}",
    "{name: x, nodes: Core-1, groups: [{paths: [{path: /dev/ttyUSB1}]}]}",
)
STICKS = f"match: {STICK}, expose: {{subsystem: tty, mountPath: /dev/stick}}"


def run(command, root, *arguments, status=0):
    result = CliRunner().invoke(main, [command, "--host-root", root, *arguments])
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize(
    ("node", "paths"),
    [("edge-7", ["/dev/ttyUSB0"]), ("core-1", ["/dev/ttyUSB1"]), ("lab-2", [])],
)
def test_each_node_offers_its_own(booted, node, paths):
    devices = scan(agent_for(booted.root, *FLEET, environ={"NODE_NAME": node}))
    assert [path for device in devices.values() for path in given(device)] == paths


def test_nodes_need_a_name_and_must_not_overlap(booted):
    with pytest.raises(ConfigError, match="pass --node-name, or set NODE_NAME"):
        agent_for(booted.root, *FLEET)
    with pytest.raises(ConfigError, match="write a list of names"):
        agent_for(booted.root, "{name: x, nodes: 'a, b'}", environ={"NODE_NAME": "a"})
    with pytest.raises(ConfigError, match="keep their nodes apart"):
        agent_for(booted.root, FLEET[0], FLEET[0], environ={"NODE_NAME": "lab"})


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
async def test_a_node_with_no_resource_is_ready_and_registers_none(booted, api):
    async with Harness(timeout=60) as kubelet:
        agent = agent_for(booted.root, *FLEET, api=api, environ={"NODE_NAME": "other"})
        plugin = await kubelet.serve(agent, api=api, wait=False)
        await kubelet.wait_until(lambda: not plugin.status.reasons, "readiness")
        assert not kubelet.resources


async def test_serve_takes_the_nodes_name_from_its_flag():
    entry = "{name: x, nodes: a, groups: [{paths: [{path: /dev/zero}]}]}"
    async with Harness(timeout=60, api_server=None) as kubelet:
        flags = [f"--plugin-directory={kubelet.plugin_directory}", "--listen=", "--node-name=a"]
        await kubelet.spawn([sys.executable, "-m", "nodeplug", "serve", "--device", entry, *flags])
        assert list(given(await kubelet.run_pod({"devic.es/x": 1}))) == ["/dev/zero"]


@pytest.mark.parametrize("command", ["scan", "try"])
def test_a_daemonsets_arguments_can_be_pasted(booted, scratch, command):
    pasted = [f"--{flag}={scratch}/{flag}" for flag in ("plugin-directory", "kubelet-root")]
    pasted += ["--listen=:1", "--log-level=debug", "--node-name=core-1"]
    output = run(command, booted.root, *(f"--device={entry}" for entry in FLEET), *pasted).stdout
    assert ("/dev/ttyUSB1" in output, "/dev/ttyUSB0" in output) == (True, False)
    assert not list(scratch.iterdir())
    taken = {name for flag in main.get_command(None, command).params for name in flag.opts}
    assert {name for flag in serve.command.params for name in flag.opts} - taken == {"--version"}


def test_scan_says_what_is_for_other_nodes(booted):
    output = run("scan", booted.root, "--device", FLEET[0], "--node-name", "b").stdout
    assert "devic.es/x is only for the nodes edge-*, lab" in output


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_two_devices_that_want_one_container_path(booted, caplog, api):
    flags = ["--api", api, "--device", f"{{name: x, groups: [{{{STICKS}}}]}}"]
    assert "want the path" not in run("try", booted.root, *flags).stderr + caplog.text
    refused = run("try", booted.root, *flags, "--resource", "x=2", status=1).stderr
    assert "1-1 (/dev/ttyUSB0), 1-2.3 (/dev/ttyUSB1) all want the path /dev/stick" in refused


def test_try_sees_two_resources_want_one_path(booted):
    entries = [
        {"name": name, "api": api, "groups": {"paths": {"path": path, "mountPath": "/dev/a"}}}
        for name, api, path in (("a", "dra", "/dev/fuse"), ("b", "device-plugin", "/dev/sda"))
    ]
    flags = ["--device", json.dumps(entries)]
    assert "/dev/sda" not in run("try", booted.root, *flags).stdout.partition("admitted")[2]
    both = ["--resource=a=1", "--resource=b=1"]
    assert "want the path /dev/a" in run("try", booted.root, *flags, *both, status=1).stderr


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
@pytest.mark.parametrize(
    ("counts", "two_in_one"), [((2, 0), True), ((0, 2), True), ((1, 1), False)]
)
def test_try_looks_for_one_path_in_each_container(booted, scratch, api, counts, two_in_one):
    containers, requests = [], []
    for name, count in zip("ab", counts, strict=True):
        resources = {"limits": {"devic.es/x": count}} if count else {}
        if count and api == "dra":
            resources = {"claims": [{"name": "sticks", "request": name}]}
            exactly = {"deviceClassName": "x.devic.es", "count": count}
            requests.append({"name": name, "exactly": exactly})
        containers.append({"name": name, "resources": resources})
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": containers}}
    objects = [pod]
    if requests:
        pod["spec"]["resourceClaims"] = [{"name": "sticks", "resourceClaimName": "sticks"}]
        claim = {"kind": "ResourceClaim", "spec": {"devices": {"requests": requests}}}
        objects.append({"apiVersion": "resource.k8s.io/v1", **claim})
    manifest = scratch / "pod.yaml"
    manifest.write_text(
        "\n---\n".join(json.dumps({**each, "metadata": {"name": "sticks"}}) for each in objects)
    )
    flags = ["--api", api, "--device", f"{{name: x, groups: [{{{STICKS}}}]}}"]
    refused = two_in_one or api == "dra"  # a driver cannot tell which containers use a request
    said = run("try", booted.root, *flags, "--manifest", str(manifest), status=int(refused)).stderr
    assert ("all want the path /dev/stick" in said) == refused
