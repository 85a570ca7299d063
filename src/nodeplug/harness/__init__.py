"""Plugins joined to an embedded kubelet: drivers in this process, and commands beside it."""

from nodeplug.harness.harness import Harness
from nodeplug.harness.served import ServedDriver
from nodeplug.harness.spawned import SpawnedCommand

__all__ = ["Harness", "ServedDriver", "SpawnedCommand"]
