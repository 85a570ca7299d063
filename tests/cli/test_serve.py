import asyncio
import json
import signal
import sys

import pytest
from click.testing import CliRunner

import nodeplug
from nodeplug.cli.main import main
from nodeplug.cli.target import load_driver
from nodeplug.kubelet import Kubelet

DRIVER = """
import nodeplug
class Base(nodeplug.Driver):
    name = "example.ai"
class One(Base):
    def discover(self):
        return []
"""

STUBBORN = """
import threading, nodeplug
class Stubborn(nodeplug.Driver):
    name = "example.ai"
    count = 0
    def start(self):
        threading.Thread(target=threading.Event().wait, daemon=False).start()
    def discover(self):
        self.count += 1
        return [nodeplug.Device(str(i), resource="foo") for i in range(self.count)]
"""

FORKS = """
import multiprocessing, time, nodeplug
class Forks(nodeplug.Driver):
    name = "example.ai"
    def discover(self):
        return [nodeplug.Device("a", resource="foo")]
    def prepare(self, allocation):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        worker.start()
        worker.terminate()
        worker.join()
        return nodeplug.Edits(env={"EXIT": str(worker.exitcode)})
"""


@pytest.fixture(autouse=True)
def in_own_directory(scratch, monkeypatch):
    monkeypatch.chdir(scratch)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.mark.parametrize("target", ["one.py", "one.py:One", "json.py", "loadable:One", "loadable"])
def test_the_forms_of_a_target(scratch, target):
    for name in ("one", "json", "loadable"):
        (scratch / f"{name}.py").write_text(DRIVER)
    assert type(load_driver(target)).__name__ == "One"
    assert sys.modules["json"] is json


def test_a_configuration_given_as_the_target(scratch):
    (scratch / "devices.yaml").write_text("devices: []")
    result = CliRunner().invoke(main, ["scan", str(scratch / "devices.yaml")])
    assert (result.exit_code, f"pass --config {scratch}/devices.yaml" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("source", "target", "message", "traceback"),
    [
        ("", "missing.py", "there is no file missing.py", False),
        ("", "no.such:Driver", "there is no module 'no.such'", False),
        ("", "bad.py", "bad.py defines no driver", False),
        (DRIVER, "bad.py:Two", "choose one of: Base, One", False),
        (DRIVER + "class Two(Base): pass", "bad.py", "several drivers: One, Two", False),
        (DRIVER, "bad.py:Base", "Base has no discover hook", False),
        ("import no_such_library", "bad.py", "ModuleNotFoundError", True),
    ],
)
def test_a_target_that_does_not_load(scratch, source, target, message, traceback):
    (scratch / "bad.py").write_text(source)
    result = CliRunner().invoke(main, ["scan", target])
    assert result.exit_code == 1
    assert message in result.stderr
    assert "\nFix: " in result.stderr
    assert ("Traceback" in result.stderr) == traceback
    assert "importlib" not in result.stderr


def test_a_target_with_agent_flags_is_wrong_usage():
    assert CliRunner().invoke(main, ["scan", "one.py", "--device", "{}"]).exit_code == 2


async def start_serve(directory, *arguments):
    command = [sys.executable, "-m", "nodeplug", "serve", "--plugin-directory", directory]
    return await asyncio.create_subprocess_exec(*command, *arguments, stdout=-1, stderr=-1)


async def test_signals_and_logs(scratch):
    (scratch / "stubborn.py").write_text(STUBBORN)
    async with Kubelet(api_server=None, timeout=60) as kubelet:
        process = await start_serve(
            kubelet.plugin_directory, "stubborn.py", "--domain=other.io", "--log-level=all"
        )
        try:
            await kubelet.wait_for_resource("other.io/foo")
            process.send_signal(signal.SIGHUP)
            await kubelet.wait_for_resource("other.io/foo", healthy=2)
        finally:
            process.terminate()
            stdout, stderr = await process.communicate()
        assert (process.returncode, stderr) == (0, b"")
        assert not kubelet.resources["other.io/foo"].endpoint.exists()
    lines = [json.loads(line) for line in stdout.splitlines()]
    assert all({"ts", "level", "caller", "msg"} <= line.keys() for line in lines)
    assert any(line.get("resource") == "other.io/foo" for line in lines)
    assert [line for line in lines if line["level"] == "debug"] == []  # none from libraries


async def test_a_hook_can_terminate_a_worker_that_it_forked(scratch, monkeypatch):
    monkeypatch.delenv("GRPC_ENABLE_FORK_SUPPORT", raising=False)
    (scratch / "forks.py").write_text(FORKS)
    async with Kubelet(api_server=None, timeout=60) as kubelet:
        process = await start_serve(kubelet.plugin_directory, "forks.py")
        try:
            await kubelet.wait_for_resource("example.ai/foo")
            for _ in range(2):
                pod = await kubelet.run_pod({"example.ai/foo": 1})
                assert pod.env == {"EXIT": str(-signal.SIGTERM)}
                await kubelet.delete_pod(pod)
        finally:
            process.terminate()
            _, stderr = await process.communicate()
        assert (process.returncode, stderr) == (0, b"")


async def test_signals_while_the_driver_is_imported(scratch):
    (scratch / "slow.py").write_text("import time\nprint(flush=True)\nwhile True: time.sleep(0.01)")
    process = await start_serve(scratch, "slow.py")
    await process.stdout.readline()
    process.send_signal(signal.SIGHUP)
    process.terminate()
    await process.communicate()
    assert process.returncode == 0


async def test_a_failure_exits_1_with_one_message(scratch):
    (scratch / "one.py").write_text(DRIVER)
    process = await start_serve(scratch / "one.py/below", "one.py")
    stdout, stderr = await process.communicate()
    assert process.returncode == 1
    assert (stdout + stderr).count(b"cannot write to") == 1
    assert b"Traceback" not in stdout + stderr


def test_the_agent_prints_its_version_if_the_environment_asks():
    result = CliRunner(env={"VERSION": "true"}).invoke(main, ["serve", "--config", "absent.yaml"])
    assert (result.exit_code, result.stdout) == (0, f"nodeplug {nodeplug.__version__}\n")
