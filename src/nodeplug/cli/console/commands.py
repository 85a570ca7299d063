"""The commands that `nodeplug kubelet` takes from stdin."""

import asyncio
import codecs
import contextlib
import os
import re
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from typing import Any

from nodeplug.cli.console.views import JsonLines, LiveView, TextLines, View
from nodeplug.kubelet import Claim, Kubelet, Pod, Request
from nodeplug.model.errors import ConfigError, NodeplugError

_STDIN, _STDOUT = 0, 1
_MAX_LINE = 4096
_ESCAPE = re.compile(r"\x1b(\[[0-9;]*[A-Za-z~]|O.)?")  # arrow keys and their like

_HELP = """\
pod NAME[=COUNT]...   run a pod; NAME is a resource (example.ai/foo) or a DRA driver (example.ai)
pod DRIVER=A,B        the same, claiming devices by name
delete POD            delete a pod and its claims
retry POD             try again to start it, now
restart | reboot      restart the kubelet, or the whole node
stop | start          the same, in two steps
drop                  close all connections to plugins
advance SECONDS       move the clock
quit"""


class Commands:
    def __init__(self, kubelet: Kubelet, view: View) -> None:
        self._kubelet = kubelet
        self._view = view
        self._pods_made = 0

    async def run(self, line: str) -> None:
        kubelet = self._kubelet
        plain = {
            "restart": kubelet.restart,
            "reboot": kubelet.reboot,
            "stop": kubelet.stop,
            "start": kubelet.start,
            "drop": kubelet.drop_connections,
        }
        match line.split():
            case []:
                pass
            case ["help"]:
                self._view.note(_HELP)
            case [word] if word in plain:
                await plain[word]()
            case ["pod", *wanted]:
                await self._run_pod(wanted)
            case ["retry", name]:
                self._view.pod(await kubelet.retry_pod(self._pod(name)))
            case ["delete", name]:
                pod = self._pod(name)
                await kubelet.delete_pod(pod)
                for claim in pod.claims:
                    await kubelet.delete_claim(claim)
            case ["advance", seconds] if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", seconds):
                await kubelet.advance(float(seconds))
            case _:
                raise ConfigError(f"{line.strip()!r} is not a command", "type help")

    async def _run_pod(self, wanted: list[str]) -> None:
        resources, requests = _parse_demand(wanted)
        claims: list[Claim] = []
        try:
            for request in requests:
                await self._kubelet.wait_for_driver(request.driver)
                claims.append(await self._kubelet.create_claim(request))
            name = f"pod-{self._pods_made + 1}"
            pod = await self._kubelet.create_pod(resources, claims=claims, name=name)
        except NodeplugError:
            for claim in claims:
                await self._kubelet.delete_claim(claim)
            raise
        self._pods_made += 1
        self._view.pod(await self._kubelet.wait_for_pod(pod))

    def _pod(self, name: str) -> Pod:
        pods = {pod.name: pod for pod in self._kubelet.pods}
        if name not in pods:
            raise ConfigError(
                f"there is no pod {name}", f"name {' or '.join(pods)}" if pods else "run one first"
            )
        return pods[name]


def _parse_demand(words: list[str]) -> tuple[dict[str, int], list[Request]]:
    resources, requests = {}, []
    for word in words:
        name, equals, amount = word.partition("=")
        count = int(amount) if re.fullmatch(r"[0-9]{1,6}", amount) else None if equals else 1
        if "/" not in name and count is not None:
            requests.append(Request(name, count=count))
        elif "/" not in name and amount:
            requests.append(Request(name, devices=amount.split(",")))
        elif count is not None:
            resources[name] = count
        else:
            raise ConfigError(f"{word!r} has no count", f"write {name}=1")
    return resources, requests


async def run_console(kubelet: Kubelet, *, as_json: bool) -> None:
    """Commands run one after another. The end of input does not end the kubelet."""
    live = not as_json and os.isatty(_STDOUT) and _owns_terminal(_STDOUT)
    view: View = JsonLines(_STDOUT) if as_json else LiveView() if live else TextLines(_STDOUT)
    kubelet.subscribe(view.event)
    lines: asyncio.Queue[str] = asyncio.Queue()
    keys = _Keys(lines.put_nowait, view.typing)
    async with view, kubelet, view.showing(kubelet):
        with _reading(keys.feed, by_key=live):
            commands = Commands(kubelet, view)
            while (line := await _next_line(kubelet, lines)).strip() != "quit":
                try:
                    await commands.run(line)
                except NodeplugError as error:
                    view.error(error)


async def _next_line(kubelet: Kubelet, lines: asyncio.Queue[str]) -> str:
    """Also raises what went wrong in the background, such as a closed stdout."""
    reading = asyncio.create_task(lines.get())
    failing = asyncio.create_task(kubelet.wait_until(bool, timeout=float("inf")))
    try:
        done, _ = await asyncio.wait([reading, failing], return_when=asyncio.FIRST_COMPLETED)
        if failing in done:
            failing.result()
        return reading.result()
    finally:
        reading.cancel()
        failing.cancel()


class _Keys:
    """Makes lines of input. The live view repaints the terminal, so it cannot leave that to it."""

    def __init__(self, on_line: Callable[[str], object], on_edit: Callable[[str], object]) -> None:
        self._on_line = on_line
        self._on_edit = on_edit
        self._decode = codecs.getincrementaldecoder("utf-8-sig")(errors="replace").decode
        self._line = ""

    def feed(self, data: bytes) -> None:
        """No data means the end of input."""
        for key in _ESCAPE.sub("", self._decode(data)) if data else "\n":
            if key in "\r\n":
                self._on_line(self._line)
                self._line = ""
            elif key in "\b\x7f":
                self._line = self._line[:-1]
            elif key == "\x15":  # Ctrl-U
                self._line = ""
            elif key == "\x04":  # Ctrl-D
                self._on_line("quit")
            elif len(self._line) < _MAX_LINE:
                self._line += key
        self._on_edit(self._line)


@contextlib.contextmanager
def _reading(feed: Callable[[bytes], None], *, by_key: bool) -> Iterator[None]:
    loop = asyncio.get_running_loop()

    def read() -> None:  # on a thread, because the loop cannot wait on a regular file
        with contextlib.suppress(OSError, RuntimeError):
            while data := os.read(_STDIN, 4096):
                loop.call_soon_threadsafe(feed, data)
            loop.call_soon_threadsafe(feed, b"")

    with contextlib.ExitStack() as stack:
        terminal = os.isatty(_STDIN)
        if terminal and by_key:
            stack.callback(_restore_terminal, termios.tcgetattr(_STDIN))
            tty.setcbreak(_STDIN)
        # A job in the background is stopped if it reads. If stdin was closed at the start, its
        # descriptor is now another file's.
        if sys.__stdin__ and (not terminal or _owns_terminal(_STDIN)):
            threading.Thread(target=read, daemon=True).start()
        yield


def _restore_terminal(settings: list[Any]) -> None:
    with contextlib.suppress(termios.error):  # it has hung up
        termios.tcsetattr(_STDIN, termios.TCSANOW, settings)


def _owns_terminal(descriptor: int) -> bool:
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:  # not our controlling terminal, so job control does not apply
        return True
