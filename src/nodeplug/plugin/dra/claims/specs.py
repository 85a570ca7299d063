"""A claim's CDI spec: what goes into it, and its file."""

import asyncio
import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nodeplug._lib.cdi import spec as cdi
from nodeplug._lib.host import files
from nodeplug._lib.kube.objects import Object
from nodeplug._names import digest, is_dns_label
from nodeplug.errors import PrepareError, with_fix
from nodeplug.model import (
    NO_EDITS,
    Device,
    DeviceNode,
    Edits,
    Hook,
    Mount,
    joined_env,
    merge,
    refuse_collisions,
)
from nodeplug.plugin import replug
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims.records import PreparedDevice, Record, StoredRequest, is_uid
from nodeplug.plugin.dra.slices.entries import attributes_of

log = logging.getLogger(__name__)


_GUARDS = "/dev/.nodeplug"  # /dev can be written to in every container
# Each holds unless the author gives an option of its kind.
_MOUNT_DEFAULTS = (
    ("rbind", {"bind", "rbind"}),
    ("rprivate", {"private", "rprivate", "shared", "rshared", "slave", "rslave"}),
)


class SpecFiles:
    """Also keeps the metadata files that the specs mount. `on_use`: a claim needs CDI."""

    def __init__(self, context: Context, on_use: Callable[[], None] = lambda: None) -> None:
        settings, driver = context.settings, context.driver.name
        self._allocations = context.allocations
        self._on_use = on_use
        self.directory = settings.cdi_directory
        self._host_root = settings.host_root
        self._mounts_metadata = settings.device_metadata
        self._metadata = MetadataFiles(settings.dra_state(driver) / "metadata", driver)
        self._vendor = f"k8s.{driver}"  # a vendor starts with a letter, and a driver need not
        self._kind = f"{self._vendor}/claim"

    async def fill_in(self, record: Record, request: StoredRequest, added: Edits) -> StoredRequest:
        """The request with its edits, and with their CDI names in its grants."""
        if self._mounts_metadata:
            request = replace(request, metadata_generation=1)
            mount = self._metadata.mount(record, request)
            added = dataclasses.replace(added, mounts=[*added.mounts, mount])
        devices = [grant.device.restore() for grant in request.grants]
        merged = merge(devices, added)
        refuse_collisions(devices, (*merged.nodes, *merged.mounts))
        targets = {node: files.resolve(self._host_root, node.host_path) for node in merged.nodes}
        nodes: dict[DeviceNode, list[cdi.CdiNode]] = {}
        for node, target in targets.items():
            # Runtimes follow links and expand directories only for device plugins.
            if files.under(self._host_root, target).is_dir():
                pairs = await asyncio.to_thread(self._expand, node, target)
            else:  # if we cannot see it the runtime may still, and otherwise it says so
                pairs = [(target, node.container_path)]
            nodes[node] = [_node(node, *pair) for pair in pairs]
        origins = {}
        if usb := [n for n in merged.nodes if replug.may_be_usb(self._host_root, n.host_path)]:
            host = replug.HostPaths(self._host_root, self.directory)
            origins = await asyncio.to_thread(host.pin, usb)
        entries = {}
        grants: list[PreparedDevice] = []
        named: set[str] = set()
        for grant, device in zip(request.grants, devices, strict=True):
            own = {*device.nodes, *device.mounts, *added.nodes, *added.mounts}
            once = NO_EDITS if grants else added  # a hook in each entry would run for each
            entry = cdi.ContainerEdits(
                env=_variables(merged.env),
                device_nodes=[n for node in merged.nodes if node in own for n in nodes[node]],
                mounts=[_mount(mount) for mount in merged.mounts if mount in own],
                hooks=[_hook(hook) for hook in once.hooks],
                additional_gids=list(once.groups),
            )
            names = []
            if entry:  # a runtime rejects the whole file for a device without edits
                # A name for each device, because the kubelet reports health under that name.
                name = _entry_name(record, request, grant)
                entries[name] = entry
                names.append(f"{self._kind}={name}")
            foreign = dict.fromkeys([*device.cdi_devices, *once.cdi_devices])
            names += [name for name in foreign if name not in named]
            named.update(foreign)
            if names:
                self._on_use()
            pinned = (n for n in merged.nodes if n in own and n.host_path in origins)
            overlaid = {n.container_path for n in added.nodes if n not in device.nodes}
            grants.append(
                replace(
                    grant,
                    cdi_devices=names,
                    origins={n.container_path: origins[n.host_path]._asdict() for n in pinned},
                    replaced=[
                        n.container_path for n in device.nodes if n.container_path in overlaid
                    ],
                )
            )
        return replace(request, grants=grants, edits=entries)

    def with_joined_variables(self, record: Record) -> Record:
        """For a container that uses the whole claim, where the last request's value would win.

        One that uses a single request must not learn of the others' devices, and a driver is not
        told which is which. But a runtime applies each CDI name only where it first stands. So the
        last request ends with the joined values and then its own, and the first request has that
        second entry too, followed by its own. A runtime that did otherwise would join nothing.
        """
        if len(requests := list(record.requests)) < 2:
            return record
        values: dict[str, dict[int, str]] = {}
        for place, request in enumerate(requests):
            given = {line for entry in (request.edits or {}).values() for line in entry.env}
            for name, value in joined_env(g.device.restore() for g in request.grants).items():
                if f"{name}={value}" in given:  # or `prepare` has set it
                    values.setdefault(name, {})[place] = value
        ends: dict[tuple[int, int], list[str]] = {}
        for name, by_place in values.items():
            if len(set(by_place.values())) > 1:
                ends.setdefault((min(by_place), max(by_place)), []).append(name)
        for (first, last), names in ends.items():
            setters = {place for name in names for place in values[name]}
            joined = joined_env(
                g.device.restore() for p in sorted(setters) for g in requests[p].grants
            )
            envs = {
                "all": {name: joined[name] for name in names},
                "first": {name: values[name][first] for name in names},
                "last": {name: values[name][last] for name in names},
            }
            for place, parts in ((first, ("last", "first")), (last, ("all", "last"))):
                entries = {
                    f"{record.uid}_env-{first}-{last}-{part}": cdi.ContainerEdits(
                        env=_variables(envs[part])
                    )
                    for part in parts
                }
                *others, grant = (request := requests[place]).grants
                ids = [*grant.cdi_devices, *(f"{self._kind}={name}" for name in entries)]
                grants = [*others, replace(grant, cdi_devices=ids)]
                requests[place] = replace(
                    request, grants=grants, edits={**(request.edits or {}), **entries}
                )
        return replace(record, requests=requests)

    def with_own_spec(self, record: Record) -> Record:
        """For a rebuilt record. Only its spec says which nodes the containers have. It blocks."""
        try:
            data = (self.directory / self.file_name(record.uid)).read_bytes()
            entries = {
                d.name: d.container_edits for d in msgspec.json.decode(data, type=cdi.Spec).devices
            }
        except (FileNotFoundError, msgspec.MsgspecError):
            return record
        host = replug.HostPaths(self._host_root, self.directory)

        def of_grant(grant: PreparedDevice) -> PreparedDevice:
            ours = (name for name in entries if name.startswith(f"{record.uid}_"))
            names = [name for name in ours if name.endswith(f"_{grant.name}")]
            origins = {}
            for node in (node for name in names for node in entries[name].device_nodes):
                path = node.host_path or node.path
                # Past a guard that has gone, the node may be of other hardware.
                if files.exists(self._host_root, replug.guard_of(path) or path) and (
                    origin := host.origin_of(*host.real([path]))
                ):
                    origins[node.path] = origin._asdict()
            return replace(
                grant,
                cdi_devices=[f"{self._kind}={name}" for name in names],
                origins=origins,
                replaced=[node.container_path for node in grant.device.nodes],
            )

        requests = [replace(r, grants=[*map(of_grant, r.grants)]) for r in record.requests]
        if not any(grant.cdi_devices for request in requests for grant in request.grants):
            return record  # another implementation's, of the same name
        plain = {name: _unguarded(entry, host) for name, entry in entries.items()}
        spec = msgspec.to_builtins(cdi.build_spec(self._kind, plain))
        return replace(record, requests=requests, spec=spec)

    def spec_of(self, requests: Iterable[StoredRequest]) -> Object | None:
        entries = {name: entry for r in requests for name, entry in (r.edits or {}).items()}
        return msgspec.to_builtins(cdi.build_spec(self._kind, entries)) if entries else None

    def write(self, record: Record) -> bool:
        """Make the file match the record, and say whether it did not."""
        path = self.directory / self.file_name(record.uid)
        for name, text in record.inherited.items():
            if not (inherited := self._inherited(name, record.uid)).exists():
                self.directory.mkdir(parents=True, exist_ok=True)
                files.write_atomically(inherited, text.encode(), durable=False)
        if record.spec is None:
            self.discard(record.uid)
            return False
        self._metadata.write(record)
        data = cdi.encode(self._redirected(record))
        try:
            if path.read_bytes() == data:
                return False
        except FileNotFoundError:
            self.directory.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, data, durable=False)  # after a power cut we prepare again
        return True

    def discard(self, uid: str, inherited: Iterable[str] = ()) -> None:
        """One that stays must not keep a pod from ending: no other claim can name its devices."""
        self._metadata.discard(uid)
        own = [self._inherited(name, uid) for name in inherited if uid in name]  # others are shared
        for path in (self.directory / self.file_name(uid), *own):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                if os.path.exists(path):
                    cause = f"cannot remove {path}: {error.strerror}"
                    log.warning(with_fix(cause, "delete it by hand"))

    def _inherited(self, name: str, uid: str) -> Path:
        """Another implementation may have given its spec the name that ours has."""
        path = self.directory / os.path.basename(name)
        return path.with_suffix(".inherited.yaml") if name == self.file_name(uid) else path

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

    def _redirected(self, record: Record) -> Object | None:
        """The record's spec, with the nodes that its devices have now."""
        if not (targets := self._allocations.spec_updates.get(record.uid)):
            return record.spec
        devices = msgspec.convert(record.spec, cdi.Spec).devices
        entries = {each.name: _redirect(each.container_edits, targets) for each in devices}
        return msgspec.to_builtins(cdi.build_spec(self._kind, entries))  # type: ignore[no-any-return]

    def _expand(self, node: DeviceNode, directory: str) -> list[tuple[str, str]]:
        """The host path and the container path of each device node in it."""
        pairs = [
            (os.path.join(directory, path), os.path.join(node.container_path, path))
            for path in _entries_below(files.under(self._host_root, directory))
            if self._is_device(os.path.join(directory, path))
        ]
        if not pairs:
            raise PrepareError(
                f"the directory {node.host_path} holds no device node",
                "plug the device in, or give the directory as a Mount",
            )
        return pairs

    def _is_device(self, host_path: str) -> bool:
        try:
            mode = files.under(self._host_root, host_path).lstat().st_mode
        except OSError:
            return False
        return files.is_device_node(mode)


def refuse_collisions_of(record: Record) -> None:
    """A driver is not told which containers use which requests, so all may meet in one."""
    if len(record.requests) < 2:
        return
    devices: list[Device] = []
    given: dict[str, DeviceNode | Mount] = {}
    for request in record.requests:
        for grant in request.grants:
            device = grant.device.restore()
            if entry := (request.edits or {}).get(_entry_name(record, request, grant)):
                nodes = [DeviceNode(n.host_path or n.path, n.path) for n in entry.device_nodes]
                # Not the mounts of `prepare`, which may well be a directory for each request.
                mounts = {mount.container_path: mount for mount in device.mounts}
                given |= {node.container_path: node for node in nodes} | mounts
                devices.append(dataclasses.replace(device, nodes=nodes))
    refuse_collisions(devices, given.values())


def _entry_name(record: Record, request: StoredRequest, grant: PreparedDevice) -> str:
    return f"{record.uid}_{request.name}_{grant.name}"


def _entries_below(directory: Path) -> list[str]:
    """Relative paths. No link in the directory is followed: it may lead to any device."""
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    return sorted(str(path.relative_to(directory)) for path in paths)


def _node(node: DeviceNode, host_path: str, path: str) -> cdi.CdiNode:
    return cdi.CdiNode(
        path,
        "" if host_path == path else host_path,
        file_mode=node.mode,
        permissions=node.permissions,
        uid=node.uid,
        gid=node.gid,
    )


def _redirect(edits: cdi.ContainerEdits, targets: Mapping[str, str]) -> cdi.ContainerEdits:
    nodes = edits.device_nodes
    if all(targets.get(n.path) in (None, n.host_path or n.path) for n in nodes):
        return edits
    # A further name that `prepare` gave to a node would go on leading to its old number.
    moved = {n.host_path or n.path: targets[n.path] for n in nodes if n.path in targets}
    due = [targets.get(n.path) or moved.get(n.host_path or n.path) for n in nodes]
    pairs = zip(nodes, due, strict=True)
    nodes = [replace(node, host_path=to) if to else node for node, to in pairs]
    return replace(edits, device_nodes=nodes, mounts=[*edits.mounts, *_guards(nodes)])


def _unguarded(edits: cdi.ContainerEdits, host: replug.HostPaths) -> cdi.ContainerEdits:
    """Undo `_redirect`, where the guard still holds."""

    def plain(node: cdi.CdiNode) -> cdi.CdiNode:
        guard = replug.guard_of(path := node.host_path or "")
        holds = guard and files.exists(host.root, guard)
        return replace(node, host_path=replug.node_behind(path)) if holds else node

    nodes = [*map(plain, edits.device_nodes)]
    mounts = [m for m in edits.mounts if not m.container_path.startswith(_GUARDS)]
    return replace(edits, device_nodes=nodes, mounts=[*mounts, *_guards(nodes)])


def _guards(nodes: Iterable[cdi.CdiNode]) -> list[cdi.CdiMount]:
    """A target that goes by way of a directory is valid only while that directory exists.

    containerd walks a node's path once for each version of a spec, and keeps the number. A mount
    it makes anew for each container, and fails if the source has gone.
    """
    ways = {way for node in nodes if (way := replug.guard_of(node.host_path))}
    return [_mount(Mount(way, f"{_GUARDS}/{digest(way)}", read_only=True)) for way in sorted(ways)]


def _mount(mount: Mount) -> cdi.CdiMount:
    defaults = [usual for usual, rivals in _MOUNT_DEFAULTS if rivals.isdisjoint(mount.options)]
    options = [*defaults, "ro" if mount.read_only else "rw", *mount.options]
    return cdi.CdiMount(mount.host_path, mount.container_path, options)


def _hook(hook: Hook) -> cdi.CdiHook:
    return cdi.CdiHook(hook.stage, hook.path, list(hook.args), _variables(hook.env))


def _variables(env: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in env.items()]


_IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"
_POD_CLAIM_NAME = "resource.kubernetes.io/pod-claim-name"
# A reader takes the first that it knows. KubeVirt 1.8 and 1.9 know only the alpha.
_VERSIONS = ("metadata.resource.k8s.io/v1beta1", "metadata.resource.k8s.io/v1alpha1")


class MetadataFiles:
    """`directory` must have the same path on the host, where the runtime looks for it."""

    def __init__(self, directory: Path, driver: str) -> None:
        self._directory = directory
        self._driver = driver

    def mount(self, record: Record, request: StoredRequest) -> Mount:
        name = _pod_claim_name(record)
        if name and not is_dns_label(name):  # a tenant can write it, and it goes into a path
            raise PrepareError(f"the annotation {_POD_CLAIM_NAME} is no DNS label", "remove it")
        claim = f"resourceclaimtemplates/{name}" if name else f"resourceclaims/{record.name}"
        target = f"{_IN_CONTAINER}/{claim}/{request.name}/{self._driver}-metadata.json"
        return Mount(str(self._path(record, request)), target, read_only=True)

    def write(self, record: Record) -> None:
        """Make the files match the record."""
        for request in (request for request in record.requests if request.metadata_generation):
            path, data = self._path(record, request), self._content(record, request)
            try:
                # In place, because a container's mount would keep a file that was replaced.
                with path.open("r+b") as file:
                    if (old := file.read()).rstrip(b" ") != data:
                        file.seek(0)
                        file.write(data.ljust(len(old)))
            except FileNotFoundError:
                path.parent.mkdir(parents=True, exist_ok=True)
                files.write_atomically(path, data, durable=False)
            path.chmod(0o644)  # for any user of the pod, whatever our umask

    def discard(self, uid: str) -> None:
        with contextlib.suppress(OSError):  # what stays must not keep a pod from ending
            for name in os.listdir(self._directory / uid):
                files.remove(self._directory / uid / name)
            (self._directory / uid).rmdir()

    def _path(self, record: Record, request: StoredRequest) -> Path:
        return self._directory / record.uid / f"{request.name}.json"

    def _content(self, record: Record, request: StoredRequest) -> bytes:
        claim = {"name": record.name, "namespace": record.namespace, "uid": record.uid}
        body: Object = {
            "kind": "DeviceMetadata",
            "metadata": {**claim, "generation": request.metadata_generation},
        }
        if name := _pod_claim_name(record):
            body["podClaimName"] = name
        devices = [self._device(grant) for grant in request.grants]
        body["requests"] = [{"name": request.grants[0].result["request"], "devices": devices}]
        return b"".join(msgspec.json.encode({"apiVersion": v, **body}) + b"\n" for v in _VERSIONS)

    def _device(self, grant: PreparedDevice) -> Object:
        network = grant.status.get("networkData")
        return {
            "driver": self._driver,
            "pool": grant.result["pool"],
            "name": grant.name,
            "attributes": attributes_of(grant.device.restore(), self._driver),
            **({"networkData": network} if network else {}),
        }


def _pod_claim_name(record: Record) -> str:
    """How the pod names a claim that was made from a template."""
    return record.facts.metadata.annotations.name
