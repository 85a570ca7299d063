"""A claim's CDI spec: what goes into it, and its file."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nodeplug.cdi import spec as cdi
from nodeplug.host import files
from nodeplug.kube.conversion import Object
from nodeplug.model.allocation import Edits, merge
from nodeplug.model.devices import DeviceNode, Mount
from nodeplug.model.errors import PrepareError
from nodeplug.plugin.dra.records import Record, Request, is_uid


class SpecFiles:
    def __init__(self, directory: Path, driver: str, host_root: Path) -> None:
        self.directory = directory
        self._host_root = host_root
        self._vendor = f"k8s.{driver}"  # a vendor starts with a letter, and a driver need not

    def build(
        self, uid: str, requests: list[Request], edits: list[Edits]
    ) -> tuple[list[Request], Object | None]:
        """The spec for each request's edits, and the requests with their CDI names filled in.

        Each device gets a name of its own, because the kubelet reports health under that name.
        """
        kind = f"{self._vendor}/claim"
        entries: dict[str, cdi.ContainerEdits] = {}
        named = []
        for request, added in zip(requests, edits, strict=True):
            devices = [grant.device.restore() for grant in request.grants]
            merged = merge(devices, added)
            foreign = list(merged.cdi_devices)
            grants = []
            for grant, device in zip(request.grants, devices, strict=True):
                own = {*device.nodes, *device.mounts, *added.nodes, *added.mounts}
                entry = cdi.ContainerEdits(
                    env=[f"{name}={value}" for name, value in merged.env.items()],
                    device_nodes=[
                        n for node in merged.nodes if node in own for n in self._nodes(node)
                    ],
                    mounts=[_mount(mount) for mount in merged.mounts if mount in own],
                )
                names = []
                if entry:  # a runtime rejects the whole file for a device without edits
                    name = f"{uid}_{request.name}_{grant.name}"
                    entries[name] = entry
                    names.append(f"{kind}={name}")
                grants.append(replace(grant, cdi_devices=names + foreign))
                foreign = []
            named.append(replace(request, grants=grants))
        return named, msgspec.to_builtins(cdi.build_spec(kind, entries)) if entries else None

    def write(self, record: Record) -> bool:
        """Make the file match the record, and say whether it did not."""
        path = self.directory / self.file_name(record.uid)
        if record.spec is None:
            self.remove(record.uid)
            return False
        data = msgspec.json.encode(record.spec)
        try:
            if path.read_bytes() == data:
                return False
        except FileNotFoundError:
            self.directory.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, data, durable=False)  # after a power cut we prepare again
        return True

    def remove(self, uid: str) -> None:
        (self.directory / self.file_name(uid)).unlink(missing_ok=True)

    def file_name(self, uid: str) -> str:
        return f"{self._vendor}-claim_{uid}.json"

    def uid_of(self, file_name: str) -> str | None:
        uid = file_name.rpartition("_")[2].removesuffix(".json")
        return uid if is_uid(uid) and file_name == self.file_name(uid) else None

    def file_names(self) -> set[str]:
        try:
            return set(os.listdir(self.directory))
        except FileNotFoundError:
            return set()

    def _nodes(self, node: DeviceNode) -> Iterator[cdi.Node]:
        """Follow links and expand directories, which runtimes do only for device plugins."""
        target = files.resolve(self._host_root, node.host_path)
        seen = files.under(self._host_root, target)
        if seen.is_dir():
            pairs = [
                (os.path.join(target, path), os.path.join(node.container_path, path))
                for path in _entries_below(seen)
            ]
            pairs = [pair for pair in pairs if self._is_device(pair[0])]
            if not pairs:
                raise PrepareError(
                    f"the directory {node.host_path} holds no device node",
                    "plug the device in, or give the directory as a Mount",
                )
        else:  # if we cannot see it the runtime may still, and otherwise it says so
            pairs = [(target, node.container_path)]
        for host_path, path in pairs:
            yield cdi.Node(
                path,
                "" if host_path == path else host_path,
                file_mode=node.mode,
                permissions=node.permissions,
                uid=node.uid,
                gid=node.gid,
            )

    def _is_device(self, host_path: str) -> bool:
        try:
            mode = files.under(self._host_root, host_path).lstat().st_mode
        except OSError:
            return False
        return files.is_device_node(mode)


def _entries_below(directory: Path) -> list[str]:
    """Relative paths. No link in the directory is followed: it may lead to any device."""
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    return sorted(str(path.relative_to(directory)) for path in paths)


def _mount(mount: Mount) -> cdi.Mount:
    options = ["rbind", "rprivate", "ro" if mount.read_only else "rw"]
    return cdi.Mount(mount.host_path, mount.container_path, options)
