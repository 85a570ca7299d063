"""Where and how a driver is served."""

import logging
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Protocol

from nodeplug._lib.host import layout
from nodeplug._names import digest
from nodeplug.errors import ConfigError
from nodeplug.model import APIS, Api
from nodeplug.plugin.observe.logs import level_number


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `serve`, which explains them."""

    api: Api = "device-plugin"
    plugin_directory: Path = layout.PLUGIN_DIRECTORY
    host_plugin_directory: Path | None = None
    kubelet_root: Path = layout.KUBELET_ROOT
    cdi_directory: Path = layout.CDI_DIRECTORY
    nri_socket: Path = layout.NRI_SOCKET
    runtime_socket: Path | None = None
    assume_cdi: bool = False
    host_root: Path = Path("/")
    node_name: str | None = None
    kubeconfig: Path | None = None
    listen: str | None = None
    device_metadata: bool = False
    dry_run: bool = False  # set by `scan` and `try`

    def __post_init__(self) -> None:
        if self.api not in APIS:
            raise ConfigError(f"there is no API {self.api!r}", "use 'device-plugin' or 'dra'")
        if (on_host := self.host_plugin_directory) and not on_host.is_absolute():
            raise ConfigError(
                f"--host-plugin-directory is {on_host}", "give the whole path, as the host has it"
            )

    @property
    def device_states(self) -> Path:
        """Kubelets empty the device plugin directory when they start, but spare subdirectories."""
        return self.plugin_directory / "nodeplug"

    def device_state(self, name: str) -> Path:
        return self.device_states / digest(name)

    def dra_state(self, driver: str) -> Path:
        return self.kubelet_root / layout.PLUGINS / driver

    def driver_state(self, driver: str) -> tuple[Path, str]:
        """The author's own directory, and the flag that moves it."""
        if self.api == "dra":
            return self.dra_state(driver) / "driver", "--kubelet-root"
        return self.device_state(driver) / "driver", "--plugin-directory"

    def stuck_directories(self, driver: str) -> dict[Api, Path]:
        return {
            "device-plugin": self.device_state(driver) / "stuck",
            "dra": self.dra_state(driver) / "stuck",
        }


class _Named(Protocol):
    name: str


def configure(
    driver: _Named, *, domain: str | None = None, log_level: str | None = None, **given: Any
) -> Settings:
    """Take the keywords of `serve`: name the driver, set the log level, and return the rest."""
    known = {field.name: field.type for field in fields(Settings)}
    if unknown := given.keys() - known.keys():
        raise ConfigError(
            f"serve has no keyword {min(unknown)}", f"use domain, log_level, {', '.join(known)}"
        )
    if log_level is not None:
        logging.getLogger("nodeplug").setLevel(level_number(log_level))
    if domain is not None:
        driver.name = domain
    given["nri_socket"] = (
        given.get("nri_socket") or os.environ.get(layout.NRI_SOCKET_VARIABLE) or layout.NRI_SOCKET
    )
    given |= {k: Path(v).absolute() for k, v in given.items() if known[k] is Path and v is not None}
    given["node_name"] = given.get("node_name") or os.environ.get("NODE_NAME") or None
    given["runtime_socket"] = os.fspath(given.get("runtime_socket") or "").removeprefix("unix://")
    for name in ("kubeconfig", "host_plugin_directory", "runtime_socket"):
        given[name] = Path(given[name]) if given.get(name) else None
    return Settings(**given)
