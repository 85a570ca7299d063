"""The host paths whose change can alter what a configuration finds."""

from collections.abc import Iterator, Sequence

from nodeplug.agent import globs
from nodeplug.agent.config import ResourceEntry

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
    "vfio": ["/dev/vfio", "/dev/vfio/devices", "/dev/iommu"],
}


def watched(resources: Sequence[ResourceEntry]) -> Iterator[str]:
    for group in (group for resource in resources for group in resource.groups):
        yield from (globs.loosen(entry.path) for entry in group.paths)
        if group.usb or any(match.bus == "usb" for match in group.match):
            yield from _NODES["usb"]
        for expose in group.expose:
            yield from _NODES[expose.subsystem]
