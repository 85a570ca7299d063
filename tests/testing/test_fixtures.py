import logging
import subprocess
import sys
import threading
import uuid

import pytest

import nodeplug
from nodeplug.kubelet import PodError, WaitTimeout
from nodeplug.testing.blocking import BlockingHarness
from tests.drivers import Foo

# A plugin that does not use the SDK, and stops the process in the middle of Allocate.
SUICIDAL = """
import asyncio, os, sys, pathlib
from tests.fidelity.scripted import DevicePlugin
async def main():
    plugin = DevicePlugin(pathlib.Path(sys.argv[1]), "a.sock", "a.example/dev")
    plugin.allocate = lambda request: os._exit(3)
    await plugin.listen()
    await plugin.register()
    await asyncio.Event().wait()
asyncio.run(main())
"""


def test_an_authors_test(kubelet):
    kubelet.serve(Foo())
    pod = kubelet.run_pod({"example.ai/foo": 2})
    assert pod.env["FOO"] == "foo-0,foo-1"


async def test_the_same_under_dra_and_async(async_kubelet):
    await async_kubelet.serve(Foo(), api="dra")
    claim = await async_kubelet.create_claim(
        "example.ai", where=lambda d: d.attributes["index"] > 2
    )
    pod = await async_kubelet.run_pod(claims=[claim])
    assert (pod.env, pod.nodes) == (
        {"FOO": "foo-3"},
        [nodeplug.DeviceNode("/dev/null", "/dev/foo3")],
    )


def test_the_wipe_comes_by_moving_the_clock(kubelet):
    kubelet.serve(Foo(), api="dra").stop()
    assert kubelet.api.list("ResourceSlice")
    kubelet.advance(30)
    kubelet.wait_for_slices(lambda slices: not slices, timeout=5)


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_a_reboot_brings_plugins_and_pods_back(kubelet, api):
    kubelet.serve(Foo(), api=api)
    wants = {"resources": {"example.ai/foo": 1}}
    pod = kubelet.run_pod(**{"claims": [kubelet.create_claim(Foo.name)]} if api == "dra" else wants)
    before = pod.containers["main"]
    kubelet.reboot()
    assert kubelet.wait_for_pod(pod).env == {"FOO": "foo-0"}
    assert pod.containers["main"] is not before


@pytest.mark.kubelet(kubernetes="1.32", dra=False)
def test_the_marker_sets_options_and_a_timeout_says_why_the_plugin_is_not_ready(kubelet):
    plugin = kubelet.serve(Foo(), api="dra", wait=False)
    kubelet.wait_until(lambda: "no handler registered" in plugin.status.reason)
    with pytest.raises(WaitTimeout, match=r"example\.ai is not ready: .*DynamicResourceAllocation"):
        plugin.wait_ready(timeout=0.01)
    assert str(kubelet.version) == "1.32"


def test_serve_takes_a_timeout_of_its_own(kubelet):
    kubelet.stop()
    with pytest.raises(WaitTimeout, match=r"waited 0\.05 s for example\.ai to be ready"):
        kubelet.serve(Foo(), timeout=0.05)


def test_serve_sets_the_log_level_until_the_test_ends(caplog):
    logger = logging.getLogger("nodeplug")
    caplog.set_level("ERROR", "nodeplug")
    caplog.handler.setLevel("NOTSET")
    with BlockingHarness(api_server=None, timeout=60) as kubelet:
        kubelet.serve(Foo(), log_level="info")
        assert "INFO" in {record.levelname for record in caplog.records}
    assert logger.level == logging.ERROR


def test_each_command_has_a_pod_uid_and_other_braces_stay(kubelet):
    commands = [kubelet.spawn("echo {pod_uid} {other}") for _ in range(2)]
    assert [command.wait() for command in commands] == [0, 0]
    (first, other), (second, _) = (command.output.split() for command in commands)
    assert uuid.UUID(first) != uuid.UUID(second)
    assert other == "{other}"


def test_a_drivers_mistake_is_raised_at_once(kubelet):
    class Twins(Foo):
        def discover(self):
            return [nodeplug.Device("same", resource="foo")] * 2

    with pytest.raises(nodeplug.DriverError, match="same"):
        kubelet.serve(Twins(), wait=True)
    with pytest.raises(nodeplug.DriverError, match="pass an instance"):
        kubelet.serve(Foo)
    with pytest.raises(nodeplug.ConfigError, match="no keyword hostroot"):
        kubelet.serve(Foo(), hostroot="/")


def test_a_timeout_says_that_the_kubelet_is_stopped(kubelet):
    kubelet.stop()
    with pytest.raises(WaitTimeout, match="the kubelet is stopped"):
        kubelet.run_pod(timeout=0.01)


def test_a_callback_cannot_deadlock_the_kubelets_thread(kubelet):
    assert kubelet.wait_until(lambda: threading.current_thread()) is not threading.current_thread()
    with pytest.raises(RuntimeError, match="its own thread"):
        kubelet.wait_until(lambda: kubelet.run_pod())


@pytest.mark.kubelet(timeout=60)
def test_a_command_that_dies_in_mid_call(kubelet, pytestconfig):
    command = [sys.executable, "-c", SUICIDAL, "{plugin_directory}"]
    plugin = kubelet.spawn(command, env={"PYTHONPATH": pytestconfig.rootpath})
    with pytest.raises(PodError, match="Unavailable desc = error reading from server: EOF"):
        kubelet.run_pod({"a.example/dev": 1})
    assert plugin.wait() == 3
    with pytest.raises(WaitTimeout, match="exited with status 3"):
        kubelet.wait_for_driver(timeout=0.01)


def test_a_command_is_told_where_the_kubelet_is_and_can_be_killed_and_restarted(kubelet):
    plugin = kubelet.spawn(
        "sh -c 'echo $NODE_NAME $KUBECONFIG $X {unknown}; sleep 600'", env={"X": "{root}"}
    )
    line = f"node-1 {kubelet.kubeconfig} {kubelet.root} {{unknown}}\n"
    kubelet.wait_until(lambda: plugin.output == line)
    assert plugin.kill() == -9
    plugin.restart()
    kubelet.wait_until(lambda: plugin.output == line * 2)
    with pytest.raises(nodeplug.ConfigError, match="cannot run /no/such"):
        kubelet.spawn(["/no/such"])


OTHER_PROJECT = """
import sys, pytest

def test_nothing_heavy_is_loaded():
    assert not {"grpc", "google.protobuf", "nodeplug.kubelet"} & set(sys.modules)

def test_a_failure_shows_the_events(kubelet):
    kubelet.restart()
    assert False

@pytest.mark.kubelet("1.25")
def test_a_marker_without_keywords(kubelet):
    pass

@pytest.mark.anyio
async def test_under_anyio(async_kubelet):
    assert (await async_kubelet.run_pod()).phase == "Running"

@pytest.mark.anyio
async def test_an_impossible_endpoint_does_not_keep_pytest_from_exiting(async_kubelet):
    from nodeplug._lib.wire.client import RpcClient, RpcError
    from nodeplug._lib.wire.methods import REGISTER

    request = REGISTER.request(version="v1beta1", endpoint="x" * 300, resource_name="a.b/c")
    async with RpcClient(async_kubelet.plugin_directory / "kubelet.sock") as client:
        with pytest.raises(RpcError):
            await client.call(REGISTER, request, timeout=0.1)
"""


def test_in_a_project_without_pytest_asyncio(tmp_path):
    (tmp_path / "test_it.py").write_text(OTHER_PROJECT)
    plugins = [
        "--disable-plugin-autoload",
        "-p",
        "nodeplug",
        "-p",
        "anyio",
        "-p",
        "no:cacheprovider",
    ]
    argv = [sys.executable, "-m", "pytest", "-q", *plugins, "-k", "not trio"]
    output = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=100).stdout
    assert "1 failed, 3 passed, 1 error" in output
    assert "takes only keywords" in output
    assert "stopped\nwiped: all drivers\nstarted" in output.partition("kubelet events")[2]
