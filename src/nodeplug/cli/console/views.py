"""The three ways in which `nodeplug kubelet` shows what happens."""

import asyncio
import contextlib
import json
import math
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from google.protobuf.json_format import MessageToDict

from nodeplug.cli.output import Block, Terminal, columns, grid, line, lines, pod_json, pod_rows
from nodeplug.host.backlog import Outlet
from nodeplug.kube.objects import Object, slice_spec
from nodeplug.kubelet import Event, Kubelet, Pod
from nodeplug.model.errors import NodeplugError
from nodeplug.model.text import first_few, printable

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
