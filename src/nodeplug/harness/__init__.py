"""Plugins joined to an embedded kubelet: drivers in this process, and commands beside it.

This is the only package that holds both ends. A served driver shares the kubelet's event loop and
clock, so `advance` moves both, and its failure ends the kubelet's next wait. A spawned command has
its own time, and meets the kubelet only on its sockets.
"""

import asyncio
import contextlib
import functools
import logging
import os
import shlex
import signal
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from nodeplug._lib.host import layout
from nodeplug._lib.host.placeholders import Placeholders
from nodeplug._lib.host.process import Child, Output
from nodeplug.driver import Driver, is_network_driver
from nodeplug.errors import ConfigError, DriverError
from nodeplug.kubelet import Kubelet, WaitTimeout
from nodeplug.kubelet.journal import Condition
from nodeplug.model import Api
from nodeplug.plugin.observe.status import Status
from nodeplug.plugin.server import Plugin
from nodeplug.plugin.settings import Settings, configure
from nodeplug.plugin.snapshot import Snapshot

__all__ = ["Harness", "ServedDriver", "SpawnedCommand"]

T = TypeVar("T")

_LOOK_SECONDS = 0.005
_TAIL_BYTES = 1024 * 1024


class SpawnedCommand:
    """What `Harness.spawn` returns. What it has started ends with it, and with this process."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], timeout: float) -> None:
        self.command = list(command)
        self._env = env
        self._timeout = timeout
        self._output = Output(_TAIL_BYTES)
        self._process: Child | None = None
        self._reaper: asyncio.Task[int] | None = None
        self._told_to_end = False

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    @property
    def returncode(self) -> int | None:
        return self._process.returncode if self._process else None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.running

    @property
    def output(self) -> str:
        """The last MiB of its stdout and stderr, across restarts."""
        return self._output.read().decode(errors="replace")

    @property
    def hindrance(self) -> str:
        if self.returncode is None or self._told_to_end:
            return ""
        last = " ".join(self.output[-400:].splitlines())
        return f"{self.command[0]} exited with status {self.returncode}: {last}"

    async def start(self) -> None:
        if self.running:
            return
        self._told_to_end = False
        try:
            self._process = Child(self.command, env=self._env, stdout=self._output.writer)
        except OSError as error:
            raise ConfigError(
                f"cannot run {self.command[0]}: {error.strerror}", "check its path and its mode"
            ) from None
        self._reaper = asyncio.create_task(_reap(self._process))

    async def wait(self, *, timeout: float | None = None) -> int:
        """Until it exits. Returns its status, which is negative after a signal."""
        assert self._reaper
        seconds = self._timeout if timeout is None else timeout
        if not (await asyncio.wait([self._reaper], timeout=seconds))[0]:
            raise WaitTimeout(f"waited {seconds:g} s for {self.command[0]} to exit")
        return self._reaper.result()

    async def stop(self) -> int:
        """SIGTERM, and SIGKILL if it has not exited within the kubelet's `timeout`."""
        if self._process and self.running:
            self._told_to_end = True
            self._process.signal(signal.SIGTERM)
            self._process.signal(signal.SIGCONT)  # a test may have frozen it
        with contextlib.suppress(WaitTimeout):
            return await self.wait()
        return await self.kill()

    async def kill(self) -> int:
        """SIGKILL, which leaves its sockets behind."""
        if self._process and self.running:
            self._told_to_end = True
            self._process.kill()
        return await self.wait()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    async def close(self) -> None:
        if self._process:
            await self.stop()
        self._output.close()


async def _reap(process: Child) -> int:
    try:
        status = await process.exited()
        assert status is not None
        return status
    finally:
        process.kill()  # as in a container whose first process ends


class ServedDriver:
    """What `Harness.serve` returns. If serving fails, the kubelet's next wait raises the error."""

    def __init__(self, kubelet: Kubelet, driver: Driver, settings: Settings) -> None:
        self.driver = driver
        self._kubelet = kubelet
        self._settings = settings
        self._plugin = self._instance()
        self._task: asyncio.Task[None] | None = None

    @property
    def status(self) -> Status:
        """`ready` and `reason`, as /ready reports them."""
        return self._plugin.status

    @property
    def snapshot(self) -> Snapshot:
        """What it last discovered. There is one once it has been ready."""
        return self._plugin.context.inventory.current

    @property
    def running(self) -> bool:
        return self._task is not None and not self._task.done()

    @property
    def hindrance(self) -> str:
        if self.running and not self.status.ready:
            return f"{self.driver.name} is not ready: {' '.join(self.status.reason.splitlines())}"
        return ""

    async def start(self, *, wait: bool = True) -> None:
        """A new instance of the plugin, with the same Driver object and the current boot ID."""
        if not self.running:
            if self._task:
                self._plugin = self._instance()
            self._task = asyncio.create_task(self._plugin.run())
            self._task.add_done_callback(self._ended)
        if wait:
            await self.wait_ready()

    async def stop(self) -> None:
        """As SIGTERM does. To kill a plugin, `spawn` it."""
        if self._task and self.running:
            if not self._task.cancelling():
                self._task.cancel()
            await asyncio.wait([self._task])

    async def restart(self, *, wait: bool = True) -> None:
        await self.stop()
        await self.start(wait=wait)

    async def wait_ready(self, *, timeout: float | None = None) -> None:
        """Until the plugin is ready and the kubelet has heard of all its resources.

        Raises DriverError if all that it discovered is invalid.
        """

        def is_ready() -> bool:
            for reason in self.status.reasons:
                if reason.kind == "invalid":
                    raise DriverError(reason.cause, reason.fix)
            return self.status.ready and self._is_known()

        await self._kubelet.wait_until(is_ready, f"{self.driver.name} to be ready", timeout=timeout)

    def _is_known(self) -> bool:
        resources, drivers = self._kubelet.resources, self._kubelet.drivers
        if is_network_driver(self.driver) and self.driver.name not in self._kubelet.nri.plugins:
            return False
        for name, offer in self.snapshot.resources.items():
            if offer.api == "dra":
                known = self.driver.name in drivers and drivers[self.driver.name].connected
            else:
                known = name in resources and resources[name].connected and resources[name].listed
            if not known:
                return False
        return True

    def _instance(self) -> Plugin:
        kubelet = self._kubelet
        return Plugin(self.driver, self._settings, clock=kubelet.clock, boot_id=kubelet.boot_id)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._kubelet.journal.fail(error)


class Harness(Kubelet):
    """A Kubelet with `serve` and `spawn`. What they start is stopped before the kubelet is."""

    @functools.cached_property
    def _plugins(self) -> list[ServedDriver | SpawnedCommand]:
        return []

    @property
    def plugins(self) -> list[ServedDriver | SpawnedCommand]:
        return list(self._plugins)

    @property
    def serve_arguments(self) -> list[str]:
        """The flags that point `nodeplug serve` at this kubelet."""
        return [
            f"--plugin-directory={self.plugin_directory}",
            f"--kubelet-root={self.root}",
            f"--cdi-directory={self.cdi_directory}",
            f"--nri-socket={self.nri.socket}",
            f"--runtime-socket={self.runtime.socket}",
            f"--kubeconfig={self.kubeconfig}",
            f"--node-name={self.node_name}",
            "--listen=",
        ]

    async def serve(
        self,
        driver: Driver,
        *,
        api: Api = "device-plugin",
        wait: bool = True,
        timeout: float | None = None,
        **settings: Any,
    ) -> ServedDriver:
        """Serve a driver on this kubelet's clock, and wait until it is ready.

        Other keywords are those of `nodeplug.serve`, such as `host_root` and `listen`.
        """
        if not isinstance(driver, Driver):
            raise DriverError(f"{driver!r} is not a Driver", "pass an instance, as in serve(Foo())")
        here: dict[str, Any] = {
            "plugin_directory": self.plugin_directory,
            "kubelet_root": self.root,
            "cdi_directory": self.cdi_directory,
            "nri_socket": self.nri.socket,
            "runtime_socket": self.runtime.socket,
            "kubeconfig": self.kubeconfig,
            "node_name": self.node_name,
            "host_root": self.host_root or "/",
        }
        logger = logging.getLogger("nodeplug")
        if settings.get("log_level"):  # it is the whole process's, and must not reach the next test
            self.cleanup.callback(logger.setLevel, logger.level)
        served = ServedDriver(self, driver, configure(driver, api=api, **here | settings))
        self._adopt(served, served.stop)
        await served.start(wait=False)
        if wait:
            await served.wait_ready(timeout=timeout)
        return served

    async def spawn(
        self,
        command: str | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> SpawnedCommand:
        """Start a command, with KUBECONFIG and NODE_NAME set. No shell is involved.

        In its arguments and in `env`, {root}, {plugin_directory}, {cdi_directory}, {kubeconfig}
        and {node_name} stand for this kubelet's, and {pod_uid} for a UID of the command's own.
        """
        places = self.root, self.plugin_directory, self.cdi_directory, self.kubeconfig
        fill = Placeholders(*places, self.node_name, pod_uid=str(uuid.uuid4())).fill
        words = shlex.split(command) if isinstance(command, str) else command
        if not (arguments := [fill(str(word)) for word in words]):
            raise ConfigError("the command is empty", "name a program")
        added = {"KUBECONFIG": "{kubeconfig}", "NODE_NAME": "{node_name}", **(env or {})}
        added.setdefault(layout.NRI_SOCKET_VARIABLE, self.nri.socket)
        environment = {**os.environ, **{name: fill(str(text)) for name, text in added.items()}}
        spawned = SpawnedCommand(arguments, environment, self.timeout)
        self._adopt(spawned, spawned.close)
        await spawned.start()
        return spawned

    async def wait_until(
        self, check: Condition[T], what: str = "a condition", *, timeout: float | None = None
    ) -> T:
        """The first true result of `check`. It may look at a plugin's status or output too."""
        return await self._wait(check, what, timeout, poll=_LOOK_SECONDS)

    async def reboot(self) -> None:
        """Also restarts the running plugins, which are back before pods are admitted again.

        On a real node they come later. To see what that does, stop them first.
        """
        if not (running := [plugin for plugin in self._plugins if plugin.running]):
            return await super().reboot()
        await self.stop()
        for plugin in running:
            await (plugin.kill() if isinstance(plugin, SpawnedCommand) else plugin.stop())
        needed = [pod for pod in self.pods if pod.phase == "Running"]
        self._plugins_are_back = back = asyncio.Event()
        try:
            await super().reboot()
            for plugin in running:
                await plugin.start()
            with contextlib.suppress(WaitTimeout):  # the pods will say what is missing
                for pod in needed:
                    for name in pod.demand:
                        await self.wait_for_resource(name, healthy=0)
                    for driver in {r["driver"] for claim in pod.claims for r in claim.results}:
                        await self.wait_for_driver(driver, devices=0)
        finally:
            self._plugins_are_back = None
            back.set()

    def _adopt(
        self, plugin: ServedDriver | SpawnedCommand, end: Callable[[], Awaitable[None]]
    ) -> None:
        self._plugins.append(plugin)
        self.journal.hindrances.append(lambda: plugin.hindrance)
        self.cleanup.push_async_callback(end)
