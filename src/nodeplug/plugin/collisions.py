"""Devices of one container that want the same path in it, where a runtime keeps only one."""

from collections.abc import Iterable, Iterator

from nodeplug.model.devices import Device, DeviceNode, Mount
from nodeplug.model.errors import PrepareError
from nodeplug.model.text import first_few

_NAMED = 4


def collisions(devices: Iterable[Device], given: Iterable[DeviceNode | Mount]) -> Iterator[str]:
    """Each such path, unless the container gets all of them somewhere."""
    wanted: dict[str, dict[str, str]] = {}
    for device in devices:
        items: list[DeviceNode | Mount] = [*device.nodes, *device.mounts]
        for item in items:
            wanted.setdefault(item.container_path, {})[item.host_path] = device.id
    reached = {item.host_path for item in given}
    for path, sources in wanted.items():
        if len(sources) > 1 and not reached.issuperset(sources):
            rivals = [f"{id_} ({source})" for source, id_ in sources.items()]
            yield f"{first_few(rivals, _NAMED)} all want the path {path} in one container"


def refuse_collisions(devices: Iterable[Device], given: Iterable[DeviceNode | Mount]) -> None:
    for collision in collisions(devices, given):
        raise PrepareError(
            f"{collision}, which would get only one of them",
            "ask for one device in each container, under DRA with a claim for each; or have the "
            "driver give each a path of its own (in the agent, end mountPath with '/' or leave "
            "it out)",
        )
