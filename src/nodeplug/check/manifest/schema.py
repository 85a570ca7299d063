"""The fields of a pod and of RBAC that the checker reads."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from nodeplug._lib.kube.manifests import title
from nodeplug._lib.kube.objects import Object
from nodeplug.check.errors import UsageError

_T = TypeVar("_T")
_Text = Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]  # no argument, variable or path can hold NUL
_Name = Annotated[str, Meta(pattern=r"^[^\x00=]+\Z")]
_Port = Annotated[int, Meta(ge=1, le=65535)]
_Seconds = Annotated[int, Meta(ge=0, lt=2**31)]
_Amount = str | int | float


class ManifestPart(Struct, rename="camel", frozen=True):
    """Others are ignored."""


class Reference(ManifestPart, frozen=True):
    """To a ConfigMap or a Secret, in any of the places that have one."""

    name: str = ""
    secret_name: str = ""
    key: str = ""
    items: tuple["FileItem", ...] = ()
    default_mode: Annotated[int, Meta(ge=0, le=0o777)] = 0o644
    optional: bool = False


class FieldReference(ManifestPart, frozen=True):
    field_path: str


class ResourceReference(ManifestPart, frozen=True):
    resource: str
    divisor: _Amount = 1


class ValueSource(ManifestPart, frozen=True):
    field_ref: FieldReference | None = None
    resource_field_ref: ResourceReference | None = None
    config_map_key_ref: Reference | None = None
    secret_key_ref: Reference | None = None


class FileItem(ValueSource, frozen=True):
    path: _Text = ""
    key: str = ""
    mode: Annotated[int, Meta(ge=0, le=0o777)] | None = None


class Variable(ManifestPart, frozen=True):
    name: _Name
    value: _Text = ""
    value_from: ValueSource | None = None


class Variables(ManifestPart, frozen=True):
    prefix: str = ""
    config_map_ref: Reference | None = None
    secret_ref: Reference | None = None


class Header(ManifestPart, frozen=True):
    name: str
    value: str = ""


class ProbeHandler(ManifestPart, frozen=True):
    """Of any of the four kinds."""

    port: _Port | str = ""
    path: str = "/"
    scheme: Literal["HTTP", "HTTPS"] = "HTTP"
    http_headers: tuple[Header, ...] = ()
    service: str = ""
    command: tuple[_Text, ...] = ()


class ProbeSpec(ManifestPart, frozen=True):
    http_get: ProbeHandler | None = None
    tcp_socket: ProbeHandler | None = None
    grpc: ProbeHandler | None = None
    exec: ProbeHandler | None = None
    initial_delay_seconds: _Seconds = 0
    period_seconds: _Seconds = 10
    timeout_seconds: _Seconds = 1
    failure_threshold: _Seconds = 3


class NamedPort(ManifestPart, frozen=True):
    container_port: _Port
    name: str = ""


class VolumeMount(ManifestPart, frozen=True):
    name: str
    mount_path: _Text
    sub_path: _Text = ""
    sub_path_expr: _Text = ""
    read_only: bool = False


class ContainerSpec(ManifestPart, frozen=True):
    name: str
    command: tuple[_Text, ...] = ()
    args: tuple[_Text, ...] = ()
    env: tuple[Variable, ...] = ()
    env_from: tuple[Variables, ...] = ()
    ports: tuple[NamedPort, ...] = ()
    resources: dict[str, Any] = {}
    volume_mounts: tuple[VolumeMount, ...] = ()
    lifecycle: dict[str, Any] = {}
    startup_probe: ProbeSpec | None = None
    readiness_probe: ProbeSpec | None = None
    liveness_probe: ProbeSpec | None = None


class HostPath(ManifestPart, frozen=True):
    path: Annotated[str, Meta(pattern=r"^/[^\x00]*\Z")]
    type: str = ""


class Projection(ManifestPart, frozen=True):
    config_map: Reference | None = None
    secret: Reference | None = None
    downward_api: Reference | None = field(default=None, name="downwardAPI")


class Projected(ManifestPart, frozen=True):
    sources: tuple[Projection, ...] = ()


class VolumeSpec(Projection, frozen=True):
    name: str = ""
    host_path: HostPath | None = None
    projected: Projected | None = None
    empty_dir: dict[str, Any] | None = None


class PodSpec(ManifestPart, frozen=True):
    containers: tuple[ContainerSpec, ...]
    init_containers: tuple[ContainerSpec, ...] = ()
    volumes: tuple[VolumeSpec, ...] = ()
    service_account_name: str = ""
    service_account: str = ""  # the older name
    automount_service_account_token: bool | None = None
    host_pid: bool = field(default=False, name="hostPID")
    share_process_namespace: bool = False


class Marks(ManifestPart, frozen=True):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class PodTemplate(ManifestPart, frozen=True):
    spec: PodSpec
    metadata: Marks = Marks()


class Contents(ManifestPart, frozen=True):
    """Of a ConfigMap or a Secret."""

    data: dict[str, str] = {}
    binary_data: dict[str, bytes] = {}
    string_data: dict[str, str] = {}


class PolicyRule(ManifestPart, frozen=True):
    verbs: tuple[str, ...] = ()
    api_groups: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    resource_names: tuple[str, ...] = ()


class Role(ManifestPart, frozen=True):
    rules: tuple[PolicyRule, ...] = ()
    aggregation_rule: dict[str, Any] | None = None


class Subject(ManifestPart, frozen=True):
    kind: str
    name: str
    namespace: str = ""


class RoleBinding(ManifestPart, frozen=True):
    role_ref: Subject
    subjects: tuple[Subject, ...] = ()


def read(item: Object, shape: type[_T], part: object = None) -> _T:
    """An object, or that part of it. Raises UsageError."""
    try:
        json.dumps(item, ensure_ascii=False, skipkeys=True, default=str).encode()  # no surrogates
        return msgspec.convert(_without_nulls(item if part is None else part), shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(
            f"{title(item)} is not valid: {error}",
            "correct it: `kubectl apply --dry-run=server` refuses it too",
        ) from None


def _without_nulls(value: Any) -> Any:
    """Templates leave keys without a value, which Kubernetes takes as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def find(objects: Sequence[Object], kind: str, name: str, namespace: str | None) -> Object | None:
    """The last of that name, as after `kubectl apply`. One without a namespace is in any."""
    for item in reversed(objects):
        own = item["metadata"].get("namespace") or namespace
        named = (item["kind"], item["metadata"].get("name")) == (kind, name)
        if named and namespace in (None, own):
            return item
    return None
