import asyncio
import contextlib
import json
import os
import pty
import signal
import subprocess

import pytest

import nodeplug
from nodeplug._lib.wire.errors import RpcError
from nodeplug.cli.console import Commands, JsonLines
from nodeplug.kubelet import Event
from tests.cli.support import NODEPLUG
from tests.drivers import Foo
from tests.fidelity.scripted import DevicePlugin


async def test_the_commands_of_the_kubelet(async_kubelet, capfd):
    await async_kubelet.serve(Foo(), api="dra")
    async with (view := JsonLines(1)):
        commands = Commands(async_kubelet, view)
        for line in ("", "pod example.ai=foo-2", "delete pod-1", "restart", "pod example.ai=4"):
            await commands.run(line)
    shown = [json.loads(line)["pod"] for line in capfd.readouterr().out.splitlines()]
    assert [pod["env"]["FOO"] for pod in shown] == ["foo-2", "foo-0,foo-1,foo-2,foo-3"]
    for line, cause in [
        ("fly", "is not a command"),
        ("advance nan", "is not a command"),
        ("delete pod-1", "name pod-2"),
        ("pod example.ai/foo=x", "has no count"),
    ]:
        with pytest.raises(nodeplug.ConfigError, match=cause):
            await commands.run(line)


def test_kubelet_prints_json_lines_outlives_its_input_and_stops_on_sigterm(scratch):
    argv = [NODEPLUG, "kubelet", f"--kubelet-root={scratch}", "--kubernetes=1.25", "--json"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as kubelet:
        try:
            kubelet.stdin.write("\ufeffnonsense\r\npod".encode())
            kubelet.stdin.close()
            events = {}
            while "container" not in events:
                event = json.loads(kubelet.stdout.readline())
                events[event["kind"]] = event
            assert events["ready"]["kubeconfig"] == str(scratch / "kubeconfig")
            assert events["error"]["error"] == "'nonsense' is not a command"
            assert (scratch / "device-plugins/kubelet.sock").is_socket()
        finally:
            kubelet.send_signal(signal.SIGTERM)
        assert kubelet.wait() == 0
    assert not (scratch / "device-plugins/kubelet.sock").exists()


async def test_kubelet_serves_and_stops_while_nobody_reads_its_output(scratch):
    argv = [NODEPLUG, "kubelet", f"--kubelet-root={scratch}", "--json"]
    plugin = DevicePlugin(scratch / "device-plugins", "a.sock", "a.example/dev")
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as kubelet:
        try:
            while json.loads(kubelet.stdout.readline())["kind"] != "ready":
                pass
            for _ in range(50):  # more than a pipe holds
                with pytest.raises(RpcError, match="requested API version"):
                    await asyncio.wait_for(plugin.register(version="v" * 2000), 30)
            kubelet.terminate()
            assert kubelet.wait(30) == 0
        finally:
            kubelet.kill()


async def test_events_that_nobody_reads_are_left_out_and_counted():
    ours, theirs = os.pipe()
    with open(ours) as pipe, open(theirs, "w"):
        async with (view := JsonLines(theirs)):
            for number in range(20):
                view.event(Event(number, 0, "list", message="x" * 2**20))
            lines = [json.loads(pipe.readline()) for _ in range(16)]
            view.event(Event(20, 0, "stopped"))
        lines += [json.loads(pipe.readline()) for _ in range(2)]
    assert [line["kind"] for line in lines] == ["list"] * 16 + ["note", "stopped"]
    assert lines[16]["message"].startswith("4 events were left out")


async def test_kubelet_shows_a_live_view_on_a_terminal(scratch):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "LINES": "50"}
    argv = [NODEPLUG, "kubelet", f"--kubelet-root={scratch}"]
    kubelet = subprocess.Popen(argv, stdin=theirs, stdout=theirs, env=env)
    os.close(theirs)

    def read_until(text):
        seen = b""
        while text.encode() not in seen:
            seen += os.read(ours, 65536)

    def read_to_the_end():
        with contextlib.suppress(OSError):
            while os.read(ours, 65536):
                pass

    plugin = DevicePlugin(scratch / "device-plugins", "a.sock", "a.example/dev")
    try:
        await asyncio.to_thread(read_until, "Type help")
        await plugin.listen()
        await plugin.register()
        await asyncio.to_thread(read_until, "3 of 3 healthy")
        os.write(ours, b"pod a.example/dev=3\x7f2\n")
        await asyncio.to_thread(read_until, "NP_IDS=a,b ")
        os.write(ours, b"quit\n")
        await asyncio.to_thread(read_to_the_end)
        assert kubelet.wait() == 0
    finally:
        kubelet.kill()
        kubelet.wait()
        await plugin.exit()
        os.close(ours)
