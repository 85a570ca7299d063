"""Everything that the rules may know about a node, or about all nodes.

This is also the format of `--save`, so fields are only ever added, with a default. Each holds what
a rule needs and no more, and `storage` has to know each that holds a message. None means "could
not be read", never "empty". Paths are the host's; times are seconds since the epoch.
"""

import re
from typing import Literal

from msgspec import Struct

from nodeplug._lib.kube.objects import PoolMembership

DRA_GATE = "DynamicResourceAllocation"
DRA_PLUGIN = "DRAPlugin"
DEVICE_PLUGIN = "DevicePlugin"
PLUGIN_TYPES = (DRA_PLUGIN, DEVICE_PLUGIN, "CSIPlugin")
TOO_SLOW = "It did not answer in time."
NEEDS_ACCESS = re.compile(r"It needs (?:permission|to be able) to [\w/ -]+\.$")

SocketState = Literal["missing", "stale", "listening", "silent", "failing", "answering", "denied"]


class Fact(Struct, omit_defaults=True):
    pass


class SkippedSource(Fact):
    id: str
    reason: str


class ProcessFact(Fact):
    pid: int
    program: str
    state: str = ""
    pod_uid: str = ""


class GateSetting(Fact):
    """A place that gives the DRA gate a value."""

    source: str
    value: bool
    changed_since_start: bool = False


class KubeletFact(Fact):
    pid: int
    command: list[str]
    version: str = ""
    root: str = ""
    config_file: str = ""
    drop_ins: list[str] = []
    runtime_endpoint: str = ""
    node_name: str = ""
    kubeconfig: str = ""
    gate_settings: list[GateSetting] | None = None  # those that it reads; the last one wins
    gate_elsewhere: list[str] = []  # files that switch the gate on to no effect on it
    gate_named_in: list[str] = []  # those of its files and flags that name the gate itself


class Socket(Fact):
    path: str
    kind: Literal["registration", "device-plugin"]
    state: SocketState
    watched: bool = True  # whether the kubelet uses its directory
    age: float = 0
    process: ProcessFact | None = None
    connected: bool | None = None  # whether the kubelet holds a connection to its service
    error: str = ""
    # From GetInfo.
    type: str = ""
    name: str = ""
    versions: list[str] = []
    endpoint: str = ""
    endpoint_state: SocketState | None = None
    endpoint_in_container: bool = False

    @property
    def label(self) -> str:
        return self.name or self.path.rpartition("/")[2]


class Holding(Fact):
    """Devices that a checkpoint says a pod holds."""

    pod_uid: str
    owner: str  # the resource or the DRA driver
    claim: str = ""
    host_paths: list[str] = []
    cdi_devices: list[str] = []
    cdi_paths: list[str] = []  # the device nodes that those stand for
    spec_written: float = 0


class Checkpoints(Fact):
    holdings: list[Holding] = []
    damaged: dict[str, str] = {}
    resources: list[str] | None = None  # those that device plugins have registered


class DeviceFile(Fact):
    exists: bool
    mode: int = 0
    uid: int = 0
    gid: int = 0
    born: float = 0  # 0 where the file system does not say
    through_link: bool = False


class Runtime(Fact):
    source: str  # where the settings were read
    config_file: str = ""
    cdi_enabled: bool | None = None  # None: as this version has it by default
    cdi_directories: list[str] = []
    devices_owned_by_pod: bool = False


class CdiDirectory(Fact):
    path: str
    read_by_runtime: bool = True
    read_only: bool = False
    devices: list[str] = []
    errors: dict[str, str] = {}
    versions: dict[str, str] = {}  # each valid spec's cdiVersion
    hazards: dict[str, str] = {}  # the kind of each spec that can crash a runtime


class MetricsFact(Fact):
    version: str = ""
    dra_gate: bool | None = None
    registered_sockets: list[str] = []


class BlockedCall(Fact):
    """A call to a device plugin that admission has been seen waiting for, twice in a row."""

    method: str
    minutes: int = 0


class NodeFact(Fact):
    kubelet_version: str = ""
    runtime_version: str = ""
    boot_id: str = ""
    ready: bool = True
    capacity: dict[str, int] = {}  # extended resources only
    allocatable: dict[str, int] = {}
    not_ready_because: str = ""
    distribution: str = ""  # where only a label or the system's name gives it away


class KubeletAnswers(Fact):
    metrics: MetricsFact | None = None
    blocked_calls: list[BlockedCall] | None = None


class Supply(Fact):
    """An extended resource, across the cluster."""

    capacity: int = 0
    healthy: int = 0
    most_healthy: int = 0  # on one node
    most_free: int | None = None
    holders: list[str] = []  # the first few
    holder_count: int = 0


class Clause(Fact):
    text: str
    met: int = 0  # by this many devices
    error: str = ""
    values: list[str] = []  # what the devices have instead


class RequestFit(Fact):
    """A request, or an alternative of one, against the devices. Each count narrows the last."""

    claim: str
    request: str
    device_class: str
    wanted: int = 1
    unknown: str = ""  # why the counts could not be had
    published: int = 0
    in_class: int = 0
    selected: int = 0
    most_usable: int = 0  # on one node
    most_free: int = 0
    error: str = ""  # of a selector, on some device
    clauses: list[Clause] = []  # of the selector that fails, or leaves no device
    obstacles: list[str] = []
    holders: list[str] = []
    unchecked: list[str] = []  # what else the scheduler heeds


class Crash(Fact):
    container: str
    restarts: int = 0
    exit_code: int = 0
    reason: str = ""
    running: bool = False  # for now
    log: list[str] | None = None  # its last lines; only a plugin's is read


class User(Fact):
    """Who a container runs as, where the pod says that it is not root."""

    container: str
    uid: int
    groups: list[int] = []
    resources: list[str] = []


class PodFact(Fact):
    name: str  # namespace/name
    uid: str = ""
    scheduled: bool = True
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    created: float = 0
    waiting_since: float = 0
    admitted: bool = True
    has_sandbox: bool = False
    deleting: bool = False
    has_controller: bool = False
    resources: dict[str, int] = {}
    claims: list[str] = []  # namespace/name
    users: list[User] = []
    unhealthy_devices: list[str] = []
    problems: list[str] = []  # why its containers wait
    node: str = ""
    plugin: bool = False  # it mounts the directory that one needs
    owner: str = ""
    unmade_claims: list[str] = []  # from templates
    fits: list[RequestFit] = []
    device_ids: dict[str, list[str]] = {}  # by resource, where the kubelet reports health
    sandbox_since: float = 0
    running_since: float = 0  # of the container that has run the longest
    restarted: bool = False
    crashes: list[Crash] = []
    grace_ends: float = 0
    finalizers: list[str] = []
    done_since: float = 0  # when its last container ended for good, if its phase has not followed

    @property
    def wants_devices(self) -> bool:
        return bool(self.resources or self.claims or self.unmade_claims)

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def ending(self) -> bool:
        return self.deleting or bool(self.done_since)


class EventFact(Fact):
    pod_uid: str
    reason: str
    message: str
    warning: bool = True


class Slice(Fact):
    name: str
    driver: str
    pool: str = ""
    generation: int = 0
    slice_count: int = 1
    devices: int = 0
    local: bool = True  # it names this node, as opposed to none
    node: str = ""
    names: list[str] | None = None  # of its devices
    tainted: list[str] = []

    def membership(self) -> PoolMembership:
        return PoolMembership(self.driver, self.pool, self.generation, self.slice_count)


class ClaimFact(Fact):
    name: str  # namespace/name
    requests: list[list[str]] = []  # for each, the classes of which any will do
    drivers: list[str] = []  # empty until allocated
    consumers: int = 0
    devices: list[str] = []  # driver/pool/name, without those for admin access
    networked: bool = False  # such a device may leave its slice while a pod has it
    awaited_conditions: list[str] = []


class DeviceClass(Fact):
    name: str
    extended_resource: str = ""
    drivers: list[str] = []  # those that its selectors spell out


class Facts(Fact):
    time: float = 0
    node_name: str = ""
    skipped: list[SkippedSource] = []
    # From the node.
    boot_time: float | None = None
    kubelet: KubeletFact | None = None
    kubelet_root: str = ""
    plugin_directory: str = ""
    kubelet_socket: SocketState | None = None
    device_sockets: list[Socket] | None = None
    registration_sockets: list[Socket] | None = None
    # Pod -> the resources that it has been given. Only 0.1.0 saved this: listing them during any
    # plugin's Allocate can give that device to a second pod (kubernetes#137534).
    pod_resources: dict[str, list[str]] | None = None
    checkpoints: Checkpoints | None = None
    device_files: dict[str, DeviceFile] | None = None
    iommu_groups: dict[str, dict[str, str]] | None = None  # those with VFIO: address -> driver
    runtime: Runtime | None = None
    cdi: list[CdiDirectory] | None = None
    # From the API server.
    dra_versions: list[str] | None = None
    node: NodeFact | None = None
    pods: list[PodFact] | None = None  # the node's, and those that wait for any node
    events: list[EventFact] | None = None
    slices: list[Slice] | None = None
    classes: list[DeviceClass] | None = None
    claims: list[ClaimFact] | None = None
    offered: list[str] | None = None  # the extended resources of all nodes, if a pod lacks one
    metrics: MetricsFact | None = None
    blocked_calls: list[BlockedCall] | None = None
    supply: dict[str, Supply] | None = None  # of what unscheduled pods ask for
    unreadable: dict[str, list[str]] = {}  # the objects that those lists lack, by their plural
    # What the user asked about.
    pod: str = ""
    namespace: str = ""
    # With `all_nodes`, the lists above are the whole cluster's.
    all_nodes: bool = False
    nodes: dict[str, NodeFact] | None = None
    kubelets: dict[str, KubeletAnswers] = {}

    @property
    def sockets(self) -> list[Socket]:
        return [*(self.device_sockets or ()), *(self.registration_sockets or ())]

    def is_asked_about(self, pod: PodFact) -> bool:
        """A plugin's pod concerns everyone."""
        if self.pod:
            return pod.plugin or pod.name == self.pod
        return pod.plugin or not self.namespace or pod.name.startswith(f"{self.namespace}/")

    @property
    def examined(self) -> bool:
        sources = self.pods, self.device_sockets, self.registration_sockets
        return any(each is not None for each in sources)

    @property
    def runtime_version(self) -> str:
        return self.node.runtime_version if self.node else ""

    @property
    def kubelet_version(self) -> str:
        """From the source that is closest to the running process."""
        sources = (
            self.metrics and self.metrics.version,
            self.kubelet and self.kubelet.version,
            self.node and self.node.kubelet_version,
        )
        return next((version for version in sources if version), "")
