"""Resolve CDI device names from spec directories, as a container runtime does."""

import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from nodeplug._lib.cdi.spec import (
    VERSIONS,
    CdiError,
    CdiNode,
    ContainerEdits,
    Spec,
    SpecDevice,
    parse_spec,
)
from nodeplug._lib.host.files import is_device_node, resolve, under
from nodeplug._lib.host.layout import CDI_DIRECTORIES

_LARGEST_SPEC = 16 << 20


def host_directories(root: Path) -> list[Path]:
    """Where a runtime looks by default, on a host whose `/` is at `root`."""
    return [under(root, resolve(root, str(path))) for path in CDI_DIRECTORIES]


@dataclass
class Registry:
    """The specs in some directories at one moment."""

    specs: dict[Path, Spec] = field(default_factory=dict)
    errors: dict[Path, str] = field(default_factory=dict)
    _devices: dict[str, tuple[Path, SpecDevice]] = field(default_factory=dict)

    @classmethod
    def load(cls, directories: Iterable[Path], *, highest: str = VERSIONS[-1]) -> Self:
        """Read the directories, of which a later one wins. One that is missing is empty."""
        registry = cls()
        for directory in directories:
            registry._add_directory(directory, highest)
        return registry

    @property
    def names(self) -> list[str]:
        return sorted(self._devices)

    def file_of(self, name: str) -> Path:
        return self._devices[name][0]

    def nodes_of(self, name: str) -> list[str]:
        """The host paths of the device's own nodes, and not of those of its whole spec."""
        nodes = self._devices[name][1].container_edits.device_nodes if name in self._devices else ()
        return [node.host_path or node.path for node in nodes]

    def resolve(
        self, names: Iterable[str], *, host_root: Path | None = Path("/")
    ) -> ContainerEdits:
        """Merge the edits of these devices, and look for their nodes under `host_root`."""
        wanted = list(dict.fromkeys(names))
        if missing := [name for name in wanted if name not in self._devices]:
            rejected = "".join(f"; {path}: {error}" for path, error in self.errors.items())
            raise CdiError(
                f"unresolvable CDI devices {', '.join(missing)}",
                f"write a valid spec into the runtime's CDI directory before answering{rejected}",
            )
        parts: list[ContainerEdits] = []
        applied: set[Path] = set()
        for name in wanted:
            path, device = self._devices[name]
            if path not in applied:
                applied.add(path)
                parts.append(self.specs[path].container_edits)
            parts.append(device.container_edits)
        merged = _merge(parts)
        if host_root is not None:
            for node in merged.device_nodes:
                _check_node(node, host_root)
        return merged

    def _add_directory(self, directory: Path, highest: str) -> None:
        try:
            paths = sorted(p for p in directory.iterdir() if p.suffix in (".json", ".yaml"))
        except FileNotFoundError:
            return
        except OSError as error:
            self.errors[directory] = error.strerror or str(error)
            return
        definitions: dict[str, list[tuple[Path, SpecDevice]]] = {}
        for path in paths:
            if spec := self._read(path, highest):
                self.specs[path] = spec
                for device in spec.devices:
                    definitions.setdefault(f"{spec.kind}={device.name}", []).append((path, device))
        for name, found in definitions.items():
            if len(found) == 1:
                self._devices[name] = found[0]
                continue
            self._devices.pop(name, None)
            files = ", ".join(path.name for path, _ in found)
            for path, _ in found:
                self.errors[path] = f"conflicting device {name!r} (specs {files})"

    def _read(self, path: Path, highest: str) -> Spec | None:
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                return None
            if status.st_size <= _LARGEST_SPEC:
                return parse_spec(path.read_bytes(), highest=highest)
            self.errors[path] = f"larger than {_LARGEST_SPEC >> 20} MiB"
        except FileNotFoundError:
            pass  # its claim was unprepared since the listing
        except OSError as error:
            self.errors[path] = error.strerror or str(error)
        except CdiError as error:
            self.errors[path] = error.cause
        return None


def _merge(parts: list[ContainerEdits]) -> ContainerEdits:
    """For one variable or container path, the last wins."""
    env = {entry.partition("=")[0]: entry for part in parts for entry in part.env}
    nodes = {node.path: node for part in parts for node in part.device_nodes}
    mounts = {mount.container_path: mount for part in parts for mount in part.mounts}
    return ContainerEdits(
        env=list(env.values()),
        device_nodes=list(nodes.values()),
        mounts=list(mounts.values()),
        hooks=[hook for part in parts for hook in part.hooks],
        additional_gids=list(dict.fromkeys(gid for part in parts for gid in part.additional_gids)),
        intel_rdt=next((p.intel_rdt for p in reversed(parts) if p.intel_rdt is not None), None),
        net_devices=[interface for part in parts for interface in part.net_devices],
    )


def _check_node(node: CdiNode, host_root: Path) -> None:
    if node.type == "p" or (node.type and node.major):
        return  # the spec says it all, so the runtime does not look
    path = node.host_path or node.path
    try:
        mode = under(host_root, path).lstat().st_mode
    except (OSError, ValueError):
        fault = "no such file or directory"
    else:
        if is_device_node(mode):
            return
        if stat.S_ISREG(mode) and host_root != Path("/"):
            return  # in a tree made by hand, it stands in for a node
        fault = "not a device node"
    raise CdiError(
        f'failed to stat CDI host device "{path}": {fault}',
        "name the device node itself: CDI follows no symlink and expands no directory",
    )
