"""Every RPC, with its path on the wire and its message types."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from google.protobuf.message import Message

from nodeplug._lib.wire.messages import cri_pb2 as cri
from nodeplug._lib.wire.messages import deviceplugin_pb2 as dp
from nodeplug._lib.wire.messages import dra_pb2 as dra
from nodeplug._lib.wire.messages import health_pb2 as health
from nodeplug._lib.wire.messages import podresources_pb2 as pods
from nodeplug._lib.wire.messages import registration_pb2 as reg

Request = TypeVar("Request", bound=Message)
Response = TypeVar("Response", bound=Message)

MAX_MESSAGE_BYTES = 4 * 1024 * 1024  # the most that a kubelet receives

DEVICE_PLUGIN_VERSION = "v1beta1"
HEALTHY = "Healthy"
UNHEALTHY = "Unhealthy"


@dataclass(frozen=True)
class Method(Generic[Request, Response]):
    service: str
    name: str
    request: type[Request]
    response: type[Response]

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"


class Unary(Method[Request, Response]):
    """One request, one response."""


class Stream(Method[Request, Response]):
    """One request, any number of responses."""


_REGISTRATION = "pluginregistration.Registration"
GET_INFO = Unary(_REGISTRATION, "GetInfo", reg.InfoRequest, reg.PluginInfo)
NOTIFY_REGISTRATION_STATUS = Unary(
    _REGISTRATION,
    "NotifyRegistrationStatus",
    reg.RegistrationStatus,
    reg.RegistrationStatusResponse,
)

REGISTER = Unary("v1beta1.Registration", "Register", dp.RegisterRequest, dp.Empty)

_PLUGIN = "v1beta1.DevicePlugin"
GET_OPTIONS = Unary(_PLUGIN, "GetDevicePluginOptions", dp.Empty, dp.DevicePluginOptions)
LIST_AND_WATCH = Stream(_PLUGIN, "ListAndWatch", dp.Empty, dp.ListAndWatchResponse)
GET_PREFERRED_ALLOCATION = Unary(
    _PLUGIN, "GetPreferredAllocation", dp.PreferredAllocationRequest, dp.PreferredAllocationResponse
)
ALLOCATE = Unary(_PLUGIN, "Allocate", dp.AllocateRequest, dp.AllocateResponse)
PRE_START_CONTAINER = Unary(
    _PLUGIN, "PreStartContainer", dp.PreStartContainerRequest, dp.PreStartContainerResponse
)

# Keyed by the entry in `PluginInfo.supported_versions`, newest first.
_DRA_SERVICES = {
    name: f"k8s.io.kubelet.pkg.apis.dra.{name}" for name in ("v1.DRAPlugin", "v1beta1.DRAPlugin")
}
PREPARE = {
    name: Unary(
        service,
        "NodePrepareResources",
        dra.NodePrepareResourcesRequest,
        dra.NodePrepareResourcesResponse,
    )
    for name, service in _DRA_SERVICES.items()
}
UNPREPARE = {
    name: Unary(
        service,
        "NodeUnprepareResources",
        dra.NodeUnprepareResourcesRequest,
        dra.NodeUnprepareResourcesResponse,
    )
    for name, service in _DRA_SERVICES.items()
}
WATCH_HEALTH = {
    name: Stream(
        name,
        "NodeWatchResources",
        health.NodeWatchResourcesRequest,
        health.NodeWatchResourcesResponse,
    )
    for name in ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")
}

_LISTER = "v1.PodResourcesLister"
LIST_POD_RESOURCES = Unary(
    _LISTER, "List", pods.ListPodResourcesRequest, pods.ListPodResourcesResponse
)
GET_POD_RESOURCES = Unary(_LISTER, "Get", pods.GetPodResourcesRequest, pods.GetPodResourcesResponse)
GET_ALLOCATABLE_RESOURCES = Unary(
    _LISTER,
    "GetAllocatableResources",
    pods.AllocatableResourcesRequest,
    pods.AllocatableResourcesResponse,
)

_RUNTIME = "runtime.v1.RuntimeService"
RUNTIME_VERSION = Unary(_RUNTIME, "Version", cri.VersionRequest, cri.VersionResponse)
RUNTIME_STATUS = Unary(_RUNTIME, "Status", cri.StatusRequest, cri.StatusResponse)
LIST_SANDBOXES = Unary(
    _RUNTIME, "ListPodSandbox", cri.ListPodSandboxRequest, cri.ListPodSandboxResponse
)
LIST_CONTAINERS = Unary(
    _RUNTIME, "ListContainers", cri.ListContainersRequest, cri.ListContainersResponse
)
