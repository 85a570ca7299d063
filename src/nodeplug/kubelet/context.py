"""What the parts of one running kubelet share."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from nodeplug.host import layout
from nodeplug.host.clock import Clock
from nodeplug.kube.releases import Release
from nodeplug.kubelet.apiserver import ApiServer
from nodeplug.kubelet.cri import CriRuntime
from nodeplug.kubelet.journal import Journal
from nodeplug.kubelet.nri import NriRuntime
from nodeplug.kubelet.pods import Pod

T = TypeVar("T")


class Tasks:
    """Owns background tasks: reports those that fail, and ends them all."""

    def __init__(self, on_failure: Callable[[BaseException], object]) -> None:
        self._on_failure = on_failure
        self._running: set[asyncio.Task[Any]] = set()
        self._closed = False

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        if self._closed:
            task.cancel()
        return task

    async def close(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()
        while self._running:
            await asyncio.wait(self._running.copy())

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_failure(error)


@dataclass(frozen=True)
class KubeletContext:
    root: Path
    cdi_directory: Path
    host_root: Path | None
    node_name: str
    version: Release
    dra: bool
    wiping_delay: float
    api: ApiServer | None
    clock: Clock
    journal: Journal
    nri: NriRuntime
    runtime: CriRuntime
    tasks: Tasks
    pods: Mapping[str, Pod]  # by UID
    terminating: Mapping[str, Pod]  # force-deleted, and still running
    advertised: set[str]  # the resource names on the Node object
    release_pod: Callable[[Pod], Awaitable[None]]
    before_first_admission: Callable[[], Awaitable[None]]

    def active_pods(self) -> set[str]:
        return {uid for uid, pod in self.pods.items() if pod.active}

    @property
    def plugin_directory(self) -> Path:
        return self.root / layout.DEVICE_PLUGINS
