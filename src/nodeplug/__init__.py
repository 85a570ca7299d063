"""Kubernetes device plugins and DRA drivers: subclass `Driver`, then `serve` it."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nodeplug._lib.host.pci import pci_attributes
    from nodeplug.driver import Driver, Timeouts
    from nodeplug.errors import (
        ConfigError,
        DriverError,
        NodeplugError,
        PrepareError,
        ServeError,
        TemporaryError,
    )
    from nodeplug.model import (
        Allocation,
        CounterSet,
        Device,
        DeviceNode,
        Edits,
        Hook,
        Mount,
        Resource,
        Version,
    )
    from nodeplug.plugin.nri.driver import NetworkDriver, Sandbox
    from nodeplug.plugin.server import serve

__version__ = "0.1.0"

__all__ = [
    "Allocation",
    "ConfigError",
    "CounterSet",
    "Device",
    "DeviceNode",
    "Driver",
    "DriverError",
    "Edits",
    "Hook",
    "Mount",
    "NetworkDriver",
    "NodeplugError",
    "PrepareError",
    "Resource",
    "Sandbox",
    "ServeError",
    "TemporaryError",
    "Timeouts",
    "Version",
    "pci_attributes",
    "serve",
]

# Lightest first: importing nodeplug costs nothing, and only `serve` loads gRPC.
_HOMES = ("errors", "model", "_lib.host.pci", "driver", "plugin.server")
_NETWORK_NAMES = ("NetworkDriver", "Sandbox")  # apart, so that no other driver loads them

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for home in ("plugin.nri.driver",) if name in _NETWORK_NAMES else _HOMES:
                if value := getattr(import_module(f"nodeplug.{home}"), name, None):
                    globals()[name] = value
                    return value
        raise AttributeError(f"module 'nodeplug' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
