"""Why a sound device is not given as the configuration has it."""

import contextlib
import re

from nodeplug._lib.host.files import resolve
from nodeplug.agent import globs
from nodeplug.agent.config.settings import ResourceEntry
from nodeplug.agent.discovery import vfio
from nodeplug.agent.discovery.units import Host, MatchedDevice

_DRM_NODE = re.compile("/dev/dri/(card|renderD)[0-9]+")


def hazard(unit: MatchedDevice, resource: ResourceEntry, host: Host) -> str:
    """Empty if there is none."""
    return _unconfined(unit, host) or _renumbered(unit, host) or _gives_nothing(unit, resource)


def _unconfined(unit: MatchedDevice, host: Host) -> str:
    for path in unit.cdi.nodes if unit.cdi else [node.host_path for node in unit.nodes]:
        if path == "/dev/vfio":  # a directory gives all the nodes in it
            path = next(iter(globs.expand(host.root, f"{vfio.NO_IOMMU}*")), path)
        if path.startswith(vfio.NO_IOMMU) and not unit.group.no_iommu:
            return (
                f"{path} has no IOMMU, so a pod could reach all of the host's memory. Fix: enable "
                "the IOMMU, or if you trust every pod that may ask for it, add 'noIommu: true' to "
                f"the group at {unit.group.place}"
            )
    return ""


def _renumbered(unit: MatchedDevice, host: Host) -> str:
    """From 2.4.116 libdrm works out a node's name from its number, and looks for that file."""
    for node in unit.nodes:
        if (name := node.container_path) == node.host_path or not _DRM_NODE.fullmatch(name):
            continue
        real = node.host_path
        with contextlib.suppress(OSError):  # a loop of links leads to no node
            real = resolve(host.root, real)
        if _DRM_NODE.fullmatch(real) and all(n.container_path != real for n in unit.nodes):
            placements = (*unit.group.paths, *unit.group.expose)
            place = next(p.place for p in placements if p.container_path(node.host_path) == name)
            return (
                f"the container gets {real} as {name}, and libdrm cannot use a node under another "
                f"number. Fix: remove the mountPath at {place}"
            )
    return ""


def _gives_nothing(unit: MatchedDevice, resource: ResourceEntry) -> str:
    if not (hardware := unit.hardware) or resource.env or unit.group.exposed_on(hardware.bus):
        return ""
    is_network = hardware.parent or any(code.startswith("02") for code in hardware.classes)
    if is_network and not vfio.is_bound(hardware):  # Multus needs only its ID
        return ""
    return (
        f"a container would get nothing of it. Fix: in the group at {unit.group.place}, "
        "expose a subsystem, such as drm or vfio; or set env"
    )
