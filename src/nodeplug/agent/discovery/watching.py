"""The host paths whose change can alter what a configuration finds."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from nodeplug._lib.host.layout import CDI_DIRECTORIES
from nodeplug.agent import globs
from nodeplug.agent.config.settings import ResourceEntry

# sysfs sends no file events, but the kernel makes and removes these nodes with the hardware.
_NODES = {
    "usb": ["/dev/bus/usb/*"],
    "tty": ["/dev/tty*"],
    "video4linux": ["/dev/video*", "/dev/radio*", "/dev/swradio*", "/dev/vbi*"],
    "input": ["/dev/input"],
    "hidraw": ["/dev/hidraw*"],
    "sound": ["/dev/snd"],
    "block": ["/dev/sd*", "/dev/sr*"],
    "drm": ["/dev/dri"],
    "infiniband_verbs": ["/dev/infiniband"],
    "vfio": ["/dev/vfio", "/dev/vfio/devices", "/dev/iommu"],
}


def watched(resources: Sequence[ResourceEntry], root: Path) -> Iterator[str]:
    for group in (group for resource in resources for group in resource.groups):
        yield from (globs.loosen(entry.path) for entry in group.paths)
        buses = {"usb"} if group.usb else {match.bus for match in group.match}
        if "usb" in buses:
            yield from _NODES["usb"]
        if buses and not os.path.ismount(root / "sys"):  # a tree made for a test does send them
            yield from (f"/sys/bus/{bus}/devices/*" for bus in sorted(buses))
        if group.cdi:
            yield from (f"{directory}/*" for directory in CDI_DIRECTORIES)
        for expose in (each for match in group.match for each in group.exposed_on(match.bus)):
            # Most other subsystems name their nodes, or a directory of them, after themselves.
            usual = expose.path or f"/dev/{expose.subsystem}*"
            yield from _NODES.get(expose.subsystem, [usual])
