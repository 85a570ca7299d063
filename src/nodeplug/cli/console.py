"""The console of `nodeplug kubelet`: commands from stdin, and a view of what happens.

The kubelet shares the event loop, so nothing here may block. A thread reads stdin, and commands run
one after another. A terminal gets the live view; anything else gets lines of text or JSON.
"""

import asyncio
import codecs
import contextlib
import json
import math
import os
import re
import sys
import termios
import threading
import tty
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from google.protobuf.json_format import MessageToDict

from nodeplug._lib.host.backlog import Outlet
from nodeplug._lib.kube.objects import Object, slice_spec
from nodeplug._text import first_few, printable
from nodeplug.cli.output import Block, Terminal, columns, grid, line, lines, pod_json, pod_rows
from nodeplug.errors import ConfigError, NodeplugError
from nodeplug.kubelet import Claim, Event, Kubelet, Pod, Request

_REPAINT_SECONDS = 0.05
_MOST_NAMES = 6
_MOST_ROWS = 8
_KIND_COLUMNS = 13
_UNREAD_BYTES = 16 * 1024 * 1024
_LOOK_SECONDS = 0.01


class View:
    """Each kind of view says how it shows a note and an event."""

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: object, *exception: object) -> None:
        pass

    def note(self, text: str) -> None:
        raise NotImplementedError

    def event(self, event: Event) -> None:
        raise NotImplementedError

    def typing(self, line: str) -> None:
        """The command that is being typed."""

    def pod(self, pod: Pod) -> None:
        rows = (columns(f"  {kind}", _KIND_COLUMNS, text) for kind, text in pod_rows(pod))
        self.note("\n".join([f"{pod.name} is running. Its container gets", *map(printable, rows)]))

    def error(self, error: NodeplugError) -> None:
        self.note(f"Error: {printable(str(error))}")

    @contextlib.asynccontextmanager
    async def showing(self, kubelet: Kubelet) -> AsyncIterator[None]:
        self.note("\n".join(printable(f"{key}: {value}") for key, value in _facts(kubelet).items()))
        yield


class TextLines(View):
    """While too much is unread, events are left out. The answer to a command never is."""

    def __init__(self, descriptor: int) -> None:
        self._outlet = Outlet("stdout", descriptor, math.inf)
        self._left_out = 0

    def note(self, text: str) -> None:
        self._write(text)

    def _write(self, line: str) -> None:
        """Raises what an earlier line met, such as a closed pipe."""
        if self._outlet.error:
            raise self._outlet.error
        if sys.__stdout__:  # if it was closed at the start, its descriptor is now another file's
            self._outlet.write(f"{line}\n".encode(errors="backslashreplace"))

    async def __aexit__(self, kind: object, *exception: object) -> None:
        """Wait until all is written; after a signal or an error, only briefly."""
        if kind:
            self._outlet.drain()
        self._outlet.backlog.close()
        while not kind and self._outlet.backlog.thread.is_alive():
            await asyncio.sleep(_LOOK_SECONDS)

    def event(self, event: Event) -> None:
        if self._outlet.backlog.size > _UNREAD_BYTES and not self._outlet.error:
            self._left_out += 1
            return
        if self._left_out:
            self.note(f"{self._left_out} events were left out, as the output was not being read")
            self._left_out = 0
        self._show(event)

    def _show(self, event: Event) -> None:
        self.note(_stamped(event))


class JsonLines(TextLines):
    def note(self, text: str) -> None:
        self._print("note", message=text)

    def _show(self, event: Event) -> None:
        self._print(
            event.kind,
            plugin=event.plugin,
            endpoint=event.endpoint and str(event.endpoint),
            call=event.call,
            request=_plain(event.request),
            response=_plain(event.response),
            code=event.code and event.code.name,
            error=event.error,
            message=event.message,
        )

    def pod(self, pod: Pod) -> None:
        self._print("container", pod=pod_json(pod))

    def error(self, error: NodeplugError) -> None:
        self._print("error", error=error.cause, fix=error.fix)

    @contextlib.asynccontextmanager
    async def showing(self, kubelet: Kubelet) -> AsyncIterator[None]:
        self._print("ready", **_facts(kubelet))
        yield

    def _print(self, kind: str, **fields: object) -> None:
        given = {name: value for name, value in fields.items() if value not in (None, "")}
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._write(json.dumps({"time": time, "kind": kind, **given}))


class LiveView(View):
    def __init__(self) -> None:
        self._events: deque[str] = deque(maxlen=50)
        self._note = "Type help for the commands."
        self._line = ""
        self._stale = asyncio.Event()

    def note(self, text: str) -> None:
        self._note = text
        self._stale.set()

    def event(self, event: Event) -> None:
        if event.kind not in ("call", "health") and (event.kind != "reply" or event.error):
            self._events.append(_stamped(event))
        self._stale.set()

    def typing(self, line: str) -> None:
        self._line = line
        self._stale.set()

    @contextlib.asynccontextmanager
    async def showing(self, kubelet: Kubelet) -> AsyncIterator[None]:
        with Terminal().screen() as paint:
            async with asyncio.TaskGroup() as tasks:
                painting = tasks.create_task(self._paint(paint, kubelet))
                yield
                painting.cancel()

    async def _paint(self, paint: Callable[[Iterator[Block]], None], kubelet: Kubelet) -> None:
        while True:
            self._stale.clear()
            slices = await kubelet.slices()
            paint(self._screen(kubelet, slices))
            await asyncio.sleep(_REPAINT_SECONDS)
            await kubelet.clock.wait(self._stale, 1)

    def _screen(self, kubelet: Kubelet, slices: list[Object]) -> Iterator[Block]:
        """The prompt comes first and the events last, so a small window loses only old events."""
        state = "" if kubelet.running else " (stopped)"
        title = f"kubelet {kubelet.version}{state}, node {kubelet.node_name}, in {kubelet.root}"
        yield line(title, style="bold")
        yield line("> ", self._line, (" ", "reverse"))
        yield lines(self._note.split("\n"))
        for heading, rows in _sections(kubelet, slices).items():
            if rows:
                more = [(f"and {len(rows) - _MOST_ROWS} more",)] if rows[_MOST_ROWS:] else []
                yield lines(["", heading], "bold")
                yield grid([*rows[:_MOST_ROWS], *more])
        yield lines(["", "Events, newest first"], "bold")
        yield lines(reversed(self._events), "dim", indent=2)


def _sections(kubelet: Kubelet, slices: list[Object]) -> dict[str, list[tuple[object, ...]]]:
    def link(connected: bool) -> str:
        return "connected" if connected else "disconnected"

    now = kubelet.clock.now()
    return {
        "Device plugins": [
            (
                r.name,
                link(r.connected),
                f"{r.allocatable} of {r.capacity} healthy",
                first_few(r.healthy, _MOST_NAMES),
            )
            for r in kubelet.resources.values()
        ],
        "DRA drivers": [
            (driver.name, link(endpoint.connected), endpoint.service, endpoint.path.name)
            for driver in kubelet.drivers.values()
            for endpoint in driver.endpoints
        ],
        "Slices": [
            (
                spec["driver"],
                f"pool {spec['pool']['name']}, generation {spec['pool'].get('generation', 0)}",
                first_few([device["name"] for device in spec.get("devices") or ()], _MOST_NAMES),
            )
            for spec in map(slice_spec, slices)
        ],
        "Pods": [
            (
                pod.name,
                pod.phase,
                pod.message or first_few([i for s in pod.devices.values() for i in s], _MOST_NAMES),
            )
            for pod in kubelet.pods
        ],
        "Unanswered calls": [
            (call.plugin or call.endpoint, call.call, f"{now - call.time:.0f} s")
            for call in kubelet.pending_calls
        ],
    }


def _facts(kubelet: Kubelet) -> dict[str, str]:
    return {
        "kubernetes": str(kubelet.version),
        "nodeName": kubelet.node_name,
        "kubeletRoot": str(kubelet.root),
        "pluginDirectory": str(kubelet.plugin_directory),
        "cdiDirectory": str(kubelet.cdi_directory),
        "kubeconfig": str(kubelet.kubeconfig),
    }


def _stamped(event: Event) -> str:
    return f"{datetime.now():%H:%M:%S} {event}"


def _plain(message: Any) -> dict[str, Any] | None:
    return None if message is None else MessageToDict(message, preserving_proto_field_name=True)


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
