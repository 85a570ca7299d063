"""What a container gets, in a form that can be compared. No I/O.

A variable or a path may differ from one call to the next, or be the same for all devices. So most
comparisons are about a device's own facts: those that it always gets, and another device does not.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nodeplug._lib.cdi import spec
from nodeplug._lib.wire.messages import deviceplugin_pb2 as dp
from nodeplug.check.errors import some

_NODE, _VARIABLE = "the host's", "the variable"
ALIKE = "its devices give containers the same, as shares of one device do"
_CDI_ANNOTATION = "cdi.k8s.io/"


class Edit(NamedTuple):
    kind: str
    value: str
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name}={self.value}" if self.name else f"{self.kind} {self.value}"


ContainerEdits = frozenset[Edit]


def cdi_names(response: dp.ContainerAllocateResponse) -> list[str]:
    """Runtimes also take them from annotations, as plugins had to send them before 1.29."""
    lists = [text for key, text in response.annotations.items() if key.startswith(_CDI_ANNOTATION)]
    annotated = [name for text in sorted(lists) for name in text.split(",")]
    return [*(device.name for device in response.cdi_devices), *annotated]


def combined(
    resolved: spec.ContainerEdits, response: dp.ContainerAllocateResponse | None = None
) -> ContainerEdits:
    """Within Allocate's answer the first at a path wins, and CDI edits replace that."""
    response = response or dp.ContainerAllocateResponse()
    nodes = {node.container_path: node.host_path for node in reversed(response.devices)}
    nodes |= {node.path: node.host_path or node.path for node in resolved.device_nodes}
    mounts = {mount.container_path: mount.host_path for mount in reversed(response.mounts)}
    mounts |= {mount.container_path: mount.host_path for mount in resolved.mounts}
    variables = {k: v for k, v in response.annotations.items() if not k.startswith(_CDI_ANNOTATION)}
    variables |= response.envs
    variables |= {
        name: value for name, _, value in (entry.partition("=") for entry in resolved.env)
    }
    return frozenset(
        [
            *(Edit(_NODE, path) for path in nodes.values()),
            *(Edit("a node at", inside) for inside, host in nodes.items() if inside != host),
            *(Edit("the mount of", path) for path in mounts.values()),
            *(Edit("the interface", each.host_interface_name) for each in resolved.net_devices),
            *(Edit(_VARIABLE, value, name) for name, value in variables.items()),
        ]
    )


def anonymous(given: ContainerEdits, stand_ins: Mapping[str, str]) -> ContainerEdits:
    """With words that differ for each claim replaced, so that claims can be compared."""
    pattern = re.compile("|".join(map(re.escape, stand_ins)))

    def plain(text: str) -> str:
        return pattern.sub(lambda found: stand_ins[found[0]], text)

    return frozenset(Edit(fact.kind, plain(fact.value), plain(fact.name)) for fact in given)


def missing(given: ContainerEdits, device: ContainerEdits, other: ContainerEdits) -> ContainerEdits:
    """The facts of `device` that `given` should have too, and that `other` does not share.

    Values may be merged in any way, so a variable counts only if it is gone or is the other's.
    """
    values = {fact.name: fact.value for fact in given if fact.kind == _VARIABLE}

    def lost(fact: Edit) -> bool:
        if fact.kind != _VARIABLE:
            return True
        if any(_has(value, fact.value) for value in values.values()):
            return False
        return fact.name not in values or fact._replace(value=values[fact.name]) in other

    return frozenset(filter(lost, device - other - given))


def leaked(given: ContainerEdits, device: ContainerEdits, other: ContainerEdits) -> ContainerEdits:
    """The facts in what is given for `device` alone that come from `other`."""
    own = other - device

    def foreign(fact: Edit) -> bool:
        usual = [each.value for each in device if each.name == fact.name]
        theirs = [each.value for each in own if each.name and each.name == fact.name]
        return fact in own or any(
            usual and _has(fact.value, value) and not _has(usual[0], value) for value in theirs
        )

    return frozenset(filter(foreign, given))


def mistaken_for(given: ContainerEdits, device: str, devices: Iterable[str]) -> list[str]:
    """Other devices that the edits name, if they do not name their own."""
    text = "\n".join(sorted(fact.value for fact in given))
    if _has(text, device):
        return []
    # A number may mean anything, and a part's name often begins with that of its whole.
    return [each for each in devices if not (each.isdigit() or each in device) and _has(text, each)]


def host_nodes(given: ContainerEdits) -> ContainerEdits:
    return frozenset(fact for fact in given if fact.kind == _NODE)


def change(before: ContainerEdits, after: ContainerEdits) -> str:
    """The end of a sentence."""
    return f"replaced {some(before - after) or 'nothing'} by {some(after - before) or 'nothing'}"


def _has(text: str, part: str) -> bool:
    """As a word of its own: gpu-1 is not in gpu-10."""
    return part in text and bool(re.search(rf"(?<![^\W_]){re.escape(part)}(?![^\W_])", text))
