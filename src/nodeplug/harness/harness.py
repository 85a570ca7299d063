"""An embedded kubelet that also runs the plugins."""

import asyncio
import contextlib
import functools
import logging
import os
import shlex
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from nodeplug.harness.served import ServedDriver
from nodeplug.harness.spawned import SpawnedCommand
from nodeplug.host import layout
from nodeplug.host.placeholders import Placeholders
from nodeplug.kubelet import Kubelet, WaitTimeout
from nodeplug.kubelet.journal import Condition
from nodeplug.model.devices import Api
from nodeplug.model.errors import ConfigError, DriverError
from nodeplug.plugin.hooks.driver import Driver
from nodeplug.plugin.settings import configure

T = TypeVar("T")

_LOOK_SECONDS = 0.005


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
            self.node.cleanup.callback(logger.setLevel, logger.level)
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
        return await self.node.journal.wait(check, what, self._seconds(timeout), poll=_LOOK_SECONDS)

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
        self.node.plugins_are_back = back = asyncio.Event()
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
            self.node.plugins_are_back = None
            back.set()

    def _adopt(
        self, plugin: ServedDriver | SpawnedCommand, end: Callable[[], Awaitable[None]]
    ) -> None:
        self._plugins.append(plugin)
        self.node.journal.troubles.append(lambda: plugin.trouble)
        self.node.cleanup.push_async_callback(end)
