"""Where and how a driver is served."""

from dataclasses import dataclass
from pathlib import Path

from nodeplug.host import layout
from nodeplug.model.devices import APIS, Api
from nodeplug.model.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `serve`, which explains them."""

    api: Api = "device-plugin"
    plugin_directory: Path = layout.PLUGIN_DIRECTORY
    kubelet_root: Path = layout.KUBELET_ROOT
    cdi_directory: Path = layout.CDI_DIRECTORY
    host_root: Path = Path("/")
    node_name: str | None = None
    kubeconfig: Path | None = None
    listen: str | None = None

    def __post_init__(self) -> None:
        if self.api not in APIS:
            raise ConfigError(f"there is no API {self.api!r}", "use 'device-plugin' or 'dra'")
