"""From a vendor's manifest to how its plugin is started.

This does for one container what the kubelet does before it calls the runtime: it resolves the
variables, the downward API, the volumes and the probes. What cannot be done without the image
becomes a note of the report, and what would keep the pod from starting is a UsageError.
"""

import base64
import math
import os
import posixpath
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from nodeplug._lib.host import layout
from nodeplug._lib.kube.manifests import title
from nodeplug._lib.kube.objects import Object, at
from nodeplug._lib.kube.quantity import parse_quantity
from nodeplug.check.errors import UsageError
from nodeplug.check.filesystem import NODE_NAME
from nodeplug.check.manifest import rbac, schema

POD_UID = "5d1f0c3e-0000-4000-8000-9a7c41be26f8"  # each instance puts its own in this one's place
LOOPBACK = "127.0.0.1"
_MOST_CHARACTERS = 128 * 1024  # Linux's limit for one argument or variable
_MARK = re.compile(r"metadata\.(labels|annotations)(?:\['(.*)'\])?")
_ADDRESSES = ("status.hostIP", "status.hostIPs", "status.podIP", "status.podIPs")
_SHELLS = ("sh", "bash", "ash", "dash")
_DEFINITION = "CustomResourceDefinition"


def expand(text: str, variables: Mapping[str, str]) -> str:
    """$(NAME) as in Kubernetes: one that is not defined stays, and $$ is a dollar."""
    size = len(text)

    def value(found: re.Match[str]) -> str:
        nonlocal size
        result = "$" if found[1] is None else variables.get(found[1], found[0])
        if (size := size + len(result)) > _MOST_CHARACTERS:
            raise UsageError("an argument or variable grows past 128 KiB", "shorten it")
        return result

    return re.sub(r"\$\$|\$\(([^)]{0,253})\)", value, text)


def relative(path: str, what: str) -> str:
    if path.startswith("/") or ".." in path.split("/") or "\0" in path:
        raise UsageError(f"{what} {path!r} leads out of its volume", "make it a relative path")
    return path


@dataclass(frozen=True)
class Values:
    objects: Sequence[Object]
    namespace: str
    pod_name: str
    account: str
    marks: schema.Marks
    container: schema.ContainerSpec

    def environment(self) -> dict[str, str]:
        variables: dict[str, str] = {}
        for source in self.container.env_from:
            for key, data in self._all(source.config_map_ref, source.secret_ref).items():
                variables[source.prefix + key] = os.fsdecode(data)
        for variable in self.container.env:
            if not variable.value_from:
                variables[variable.name] = expand(variable.value, variables)
            elif (value := self._value(variable.value_from, variable.name)) is not None:
                variables[variable.name] = value
        for name, value in variables.items():
            if not name or "=" in name or "\0" in name + value:
                raise UsageError(f"{name!r} cannot be a variable", "correct its name or its value")
        return variables

    def files(self, source: schema.Projection) -> dict[str, tuple[bytes, int]]:
        """The content and the mode of each."""
        if not (reference := source.config_map or source.secret or source.downward_api):
            return {}
        contents = self._all(source.config_map, source.secret)
        files = {}
        for item in reference.items or [schema.FileItem(path=key, key=key) for key in contents]:
            if source.downward_api:
                data: bytes | None = os.fsencode(self._value(item, item.path) or "")
            else:
                data = self._one(contents, reference, item.key)
            if data is not None:
                mode = reference.default_mode if item.mode is None else item.mode
                files[relative(item.path, "the file")] = data, mode
        return files

    def _value(self, source: schema.ValueSource, name: str) -> str | None:
        if source.field_ref:
            return self._field(source.field_ref.field_path)
        if source.resource_field_ref:
            return self._amount(source.resource_field_ref)
        if not (reference := source.config_map_key_ref or source.secret_key_ref):
            raise UsageError(f"{name} has a source that is not modelled", "give it a value")
        contents = self._all(source.config_map_key_ref, source.secret_key_ref)
        data = self._one(contents, reference, reference.key)
        return None if data is None else os.fsdecode(data)

    def _field(self, path: str) -> str:
        if mark := _MARK.fullmatch(path):
            marks: dict[str, str] = getattr(self.marks, mark[1])
            if mark[2] is not None:
                return marks.get(mark[2], "")
            return "\n".join(f"{key}={_quoted(marks[key])}" for key in sorted(marks))
        fields = {
            "metadata.name": self.pod_name,
            "metadata.namespace": self.namespace,
            "metadata.uid": POD_UID,
            "spec.nodeName": NODE_NAME,
            "spec.serviceAccountName": self.account,
            **dict.fromkeys(_ADDRESSES, LOOPBACK),
        }
        if path not in fields:
            raise UsageError(f"the downward API has no {path!r}", f"use one of {', '.join(fields)}")
        return fields[path]

    def _amount(self, reference: schema.ResourceReference) -> str:
        """A missing limit is the node's size, and a missing request is the limit."""
        side, _, name = reference.resource.partition(".")
        node = {
            "cpu": os.cpu_count(),
            "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        }
        given = self.container.resources
        amount = at(given, side, name) or at(given, "limits", name)
        try:
            value = parse_quantity(amount or (side == "limits" and node.get(name)) or 0)
            # `kubectl get` shows a divisor that was left out as 0.
            return str(math.ceil(value / (parse_quantity(reference.divisor) or 1)))
        except ValueError:
            raise UsageError(
                f"{reference.resource} or its divisor is not a quantity", "write it as 500m or 1Gi"
            ) from None

    def _all(
        self, config_map: schema.Reference | None, secret: schema.Reference | None
    ) -> dict[str, bytes]:
        if not (reference := config_map or secret):
            return {}
        kind, name = "ConfigMap" if config_map else "Secret", _name(reference)
        if item := schema.find(self.objects, kind, name, self.namespace):
            return _contents(item)
        if reference.optional:
            return {}
        raise UsageError(
            f"the pod needs the {kind} {name} in the namespace {self.namespace}",
            "name its file with another --manifest",
        )

    @staticmethod
    def _one(contents: dict[str, bytes], reference: schema.Reference, key: str) -> bytes | None:
        if key not in contents and not reference.optional:
            raise UsageError(f"{_name(reference)} has no key {key!r}", "add it, or correct the key")
        return contents.get(key)


def _name(reference: schema.Reference) -> str:
    return reference.name or reference.secret_name


def _contents(item: Object) -> dict[str, bytes]:
    contents = schema.read(item, schema.Contents)
    decode = base64.b64decode if item["kind"] == "Secret" else str.encode
    try:
        data = {key: decode(text) for key, text in contents.data.items()}
    except ValueError:
        raise UsageError("a Secret's data is not base64", "encode it, or use stringData") from None
    return data | contents.binary_data | {k: v.encode() for k, v in contents.string_data.items()}


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


@dataclass(frozen=True)
class Volume:
    """One mount of the container. Without a host path, it holds just `files`."""

    name: str
    path: Path
    sub_path: str
    read_only: bool
    host: schema.HostPath | None = None
    files: dict[str, tuple[bytes, int]] = field(default_factory=dict)  # content and mode


@dataclass(frozen=True)
class Probe:
    role: str  # startup, readiness or liveness
    kind: str  # as the manifest's field is called
    handler: schema.ProbeHandler  # its port is a number
    spec: schema.ProbeSpec


@dataclass(frozen=True)
class Workload:
    arguments: tuple[str, ...]  # they follow the local command
    environment: dict[str, str]
    volumes: tuple[Volume, ...]
    probes: tuple[Probe, ...]
    namespace: str
    has_token: bool
    is_pid_1: bool
    permissions: rbac.Permissions
    objects: tuple[Object, ...]  # for the API server
    notes: tuple[str, ...]  # what of the pod is left out


def read_workload(objects: Sequence[Object], name: str | None, local: Sequence[str]) -> Workload:
    """For the container of that name, with the `local` command. Raises UsageError."""
    owner, template, container = _choose(objects, name)
    pod = template.spec
    account = pod.service_account_name or pod.service_account or "default"
    namespace = owner["metadata"].get("namespace") or _namespace_of(objects, account)
    pod_name = f"{title(owner).partition(' ')[2]}-x7k2p"
    values = Values(objects, namespace, pod_name, account, template.metadata, container)
    environment = values.environment()
    notes = list(_left_out(pod, container))
    program, arguments = _split(container, local)
    if posixpath.basename(program) in _SHELLS and posixpath.basename(local[0]) not in _SHELLS:
        notes.append("the container starts with a shell, so its command and args are not used")
        arguments = ()
    has_token = pod.automount_service_account_token
    if has_token is None:
        item = schema.find(objects, "ServiceAccount", account, namespace)
        has_token = at(item, "automountServiceAccountToken") is not False
    volumes = [_volume(mount, pod, values, environment, notes) for mount in container.volume_mounts]
    return Workload(
        arguments=tuple(expand(word, environment) for word in arguments),
        environment=environment,
        volumes=tuple(_sparing(local, volumes, notes)),
        probes=tuple(_probes(container, environment, program, local, notes)),
        namespace=namespace,
        has_token=has_token,
        is_pid_1=not (pod.host_pid or pod.share_process_namespace),
        permissions=rbac.Permissions.of(objects, namespace, account),
        objects=(*_served(objects, namespace), _own_pod(owner, values)),
        notes=tuple(notes),
    )


def _choose(
    objects: Sequence[Object], name: str | None
) -> tuple[Object, schema.PodTemplate, schema.ContainerSpec]:
    found = {}
    for item in objects:
        if item["kind"] in ("DaemonSet", "Deployment", "Pod"):
            template = schema.read(item, schema.PodTemplate, _template(item))
            for container in template.spec.containers:
                label = f"{title(item).partition(' ')[2]}/{container.name}"
                found[label] = item, template, container
    if not found:
        raise UsageError("the manifest has no DaemonSet", "name the file that deploys the plugin")
    if name is not None:
        chosen = [label for label, each in found.items() if name in (label, each[2].name)]
        cause = f"{len(chosen) or 'no'} containers of the manifest are called {name!r}"
    else:
        chosen = [label for label, each in found.items() if _mounts_the_kubelet(*each[1:])]
        chosen = chosen or list(found)
        cause = "several containers of the manifest may be the plugin"
    if len(chosen) != 1:
        raise UsageError(cause, f"choose with --container: {', '.join(chosen or found)}")
    return found[chosen[0]]


def _template(item: Object) -> Object:
    template: Object = item if item["kind"] == "Pod" else at(item, "spec", "template") or {}
    return template


def _mounts_the_kubelet(template: schema.PodTemplate, container: schema.ContainerSpec) -> bool:
    mounted = {mount.name for mount in container.volume_mounts}
    paths = [v.host_path.path for v in template.spec.volumes if v.host_path and v.name in mounted]
    return any(Path(path).is_relative_to(layout.KUBELET_ROOT) for path in paths)


def _namespace_of(objects: Sequence[Object], account: str) -> str:
    """A manifest that is meant for `kubectl apply -n` names the namespace only in its bindings."""
    subjects = (each for _, binding in rbac.bindings(objects, "") for each in binding.subjects)
    return next((s.namespace for s in subjects if s.name == account and s.namespace), "default")


def _left_out(pod: schema.PodSpec, container: schema.ContainerSpec) -> Iterator[str]:
    for other in (*pod.init_containers, *pod.containers):
        if other is not container:
            yield f"the container {other.name} is not run"
    for hook in ("postStart", "preStop"):
        if hook in container.lifecycle:
            yield f"the {hook} hook is not run"


def _split(container: schema.ContainerSpec, local: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """The image's program, if it is named, and its arguments."""
    words = container.command + container.args
    first = Path(words[0] if words else "")
    # An image without an entrypoint has the program as the first of its `args`.
    in_args = first.is_absolute() and (not first.suffix or first.name == Path(local[0]).name)
    return (words[0], words[1:]) if container.command or in_args else ("", words)


def _volume(
    mount: schema.VolumeMount,
    pod: schema.PodSpec,
    values: Values,
    environment: dict[str, str],
    notes: list[str],
) -> Volume:
    if not (volume := next((v for v in pod.volumes if v.name == mount.name), None)):
        raise UsageError(f"no volume is called {mount.name!r}", "add it, or remove its mount")
    sources = volume.projected.sources if volume.projected else (volume,)
    modelled = [each for each in sources if each.config_map or each.secret or each.downward_api]
    if len(modelled) < len(sources) and not volume.host_path and volume.empty_dir is None:
        notes.append(f"the volume {volume.name} has a source that is not modelled, and left empty")
    return Volume(
        name=volume.name,
        path=Path(posixpath.normpath("/" + mount.mount_path.lstrip("/"))),
        sub_path=relative(mount.sub_path or expand(mount.sub_path_expr, environment), "subPath"),
        read_only=mount.read_only or bool(modelled),
        host=volume.host_path,
        files={path: file for each in modelled for path, file in values.files(each).items()},
    )


def _sparing(local: Sequence[str], volumes: list[Volume], notes: list[str]) -> Iterator[Volume]:
    """Outer mounts first, without those that would hide the local program."""
    words = [shutil.which(local[0]) or "", *local[1:], "."]
    needed = [Path(os.path.realpath(word)) for word in words if os.path.exists(word)]
    for volume in sorted(volumes, key=lambda volume: len(volume.path.parts)):
        in_place = volume.host and Path(volume.host.path) == volume.path
        hidden = [path for path in needed if path.is_relative_to(volume.path)]
        if hidden and not in_place:
            notes.append(f"the volume {volume.name} is not mounted, as it would hide {hidden[0]}")
        else:
            yield volume


def _probes(
    container: schema.ContainerSpec,
    environment: dict[str, str],
    program: str,
    local: Sequence[str],
    notes: list[str],
) -> Iterator[Probe]:
    ports = {port.name: port.container_port for port in container.ports if port.name}
    for role in ("startup", "readiness", "liveness"):
        if not (spec := getattr(container, f"{role}_probe")):
            continue
        kinds = {"httpGet": spec.http_get, "tcpSocket": spec.tcp_socket, "grpc": spec.grpc}
        if spec.exec and spec.exec.command:
            first, *rest = (expand(word, environment) for word in spec.exec.command)
            if first == program and posixpath.basename(first) not in _SHELLS:
                first = local[0]
            if found := shutil.which(first) or shutil.which(posixpath.basename(first)):
                yield Probe(role, "exec", schema.ProbeHandler(command=(found, *rest)), spec)
            else:
                notes.append(f"the {role} probe is not run, as {first} is not on this machine")
        elif kind := next((kind for kind, handler in kinds.items() if handler), None):
            if isinstance(port := ports.get(kinds[kind].port, kinds[kind].port), str):
                raise UsageError(f"the {role} probe has no port {port!r}", "add it to `ports`")
            yield Probe(role, kind, msgspec.structs.replace(kinds[kind], port=port), spec)
        else:
            raise UsageError(f"the {role} probe does nothing", "give it a handler, or remove it")


def _served(objects: Sequence[Object], namespace: str) -> Iterator[Object]:
    """What the program may read. The rest of a manifest is for the cluster."""
    scopes = [("ConfigMap", "Namespaced"), ("Secret", "Namespaced"), (_DEFINITION, "Cluster")]
    scopes += [
        (at(item, "spec", "names", "kind"), at(item, "spec", "scope"))
        for item in objects
        if item["kind"] == _DEFINITION
    ]
    for item in objects:
        if (item["kind"], "Namespaced") in scopes and not item["metadata"].get("namespace"):
            yield item | {"metadata": item["metadata"] | {"namespace": namespace}}
        elif any(kind == item["kind"] for kind, _ in scopes):
            yield item


def _own_pod(owner: Object, values: Values) -> Object:
    identity = {"name": values.pod_name, "namespace": values.namespace, "uid": POD_UID}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": msgspec.to_builtins(values.marks) | identity,
        "spec": _template(owner)["spec"] | {"nodeName": NODE_NAME},
    }
