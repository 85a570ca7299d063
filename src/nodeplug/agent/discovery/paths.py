"""`paths` and `usb` groups, which behave as in generic-device-plugin."""

from collections.abc import Iterator, Sequence

from nodeplug import DeviceNode, Mount
from nodeplug._text import encodable
from nodeplug.agent import globs
from nodeplug.agent.config.settings import Group
from nodeplug.agent.discovery.hardware import mismatches
from nodeplug.agent.discovery.units import Found, Host, MatchedDevice, place_node


def usable(paths: Sequence[str]) -> list[str]:
    """Those that are UTF-8, as no API of the kubelet can carry the others."""
    return [path for path in paths if encodable(path) == path]


def path_units(group: Group, host: Host) -> Iterator[MatchedDevice]:
    expanded = [(entry, globs.expand(host.root, entry.path)) for entry in group.paths]
    before, units = host.last_paired.get(group, ((), []))
    if expanded != before:
        found = [(entry, usable(paths)) for entry, paths in expanded]
        units = list(_pair(group, [(e, paths) for e, paths in found if paths or not e.optional]))
    host.paired[group] = expanded, units
    return iter(units)


def _pair(group: Group, found: Found) -> Iterator[MatchedDevice]:
    """Device `i` takes match `i` of each path. A shorter list repeats, up to its `limit`."""
    if not found or not all(paths for _, paths in found):
        return
    # A limit of 0 means 1, as in generic-device-plugin.
    paired = [(len(paths), len(paths) * (e.limit or 1)) for e, paths in found if not e.all]
    longest = max((length for length, _ in paired), default=1)
    # Such as a control node, which goes with each device.
    shared = frozenset(
        path
        for entry, paths in found
        if (entry.all or entry.limit > 1) and any(e is not entry and not e.all for e, _ in found)
        for path in paths
    )
    for index in range(min([longest, *(allowed for _, allowed in paired)])):
        key = ""
        nodes: list[DeviceNode] = []
        mounts: list[Mount] = []
        for entry, paths in found:
            chosen = paths if entry.all else [paths[index % len(paths)]]
            # With `all` the pattern stands for its matches, so the ID outlasts their changes.
            key += entry.path if entry.all else chosen[0]
            if entry.type == "Mount":
                read_only = entry.read_only
                mounts += (Mount(p, entry.container_path(p), read_only=read_only) for p in chosen)
            else:
                nodes += (place_node(entry, path) for path in chosen)
        yield MatchedDevice(key, group, tuple(nodes), tuple(mounts), shared=shared)


def usb_units(group: Group, host: Host) -> Iterator[MatchedDevice]:
    """All matches of all entries make one device."""
    paths = [
        hardware.usb_node
        for entry in group.usb
        for hardware in host.devices("usb")
        if hardware.usb_node and not mismatches(entry.wanted(), hardware)
    ]
    if paths:
        yield MatchedDevice("".join(paths), group, tuple(map(DeviceNode, paths)))
