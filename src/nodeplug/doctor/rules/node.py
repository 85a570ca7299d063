"""Questions about the facts that several rules ask."""

from nodeplug._lib.kube import releases
from nodeplug.doctor.facts import DRA_PLUGIN, PLUGIN_TYPES, Facts, PodFact, Socket

# A plugin needs a moment to register and publish, and the kubelet one to start a pod.
STARTING_SECONDS = 3
STUCK_SECONDS = 30


def version(facts: Facts) -> tuple[int, int, int] | None:
    return releases.parse_version(facts.kubelet_version)


def minor(facts: Facts) -> int | None:
    return releases.minor_of(facts.kubelet_version)


def dra_gate(facts: Facts) -> bool | None:
    """The gate in the running kubelet: as it reports it, else as its settings imply."""
    if facts.metrics and facts.metrics.dra_gate is not None:
        return facts.metrics.dra_gate
    settings = facts.kubelet.gate_settings if facts.kubelet else None
    release = minor(facts)
    if release is not None and release in releases.DRA_LOCKED_ON:
        return True
    if settings is None or (settings and settings[-1].changed_since_start):
        return None
    if settings:
        return settings[-1].value
    return None if release is None else release in releases.DRA_ON_BY_DEFAULT


def drivers(facts: Facts) -> list[Socket]:
    """The DRA drivers that answer in the directory that the kubelet watches."""
    return [each for each in facts.sockets if each.type == DRA_PLUGIN and each.watched]


def is_registered(facts: Facts, socket: Socket) -> bool | None:
    if not socket.watched:
        return False
    if socket.kind == "device-plugin":
        return socket.connected
    if socket.type not in PLUGIN_TYPES or (socket.type == DRA_PLUGIN and dra_gate(facts) is False):
        return False
    if facts.metrics and facts.metrics.version:  # an empty answer proves nothing
        name = socket.path.removeprefix(facts.kubelet_root)  # the root may have a second name
        return any(path.endswith(name) for path in facts.metrics.registered_sockets)
    # Older kubelets connect to a DRA driver only when a pod needs it, and to CSI drivers per call.
    if socket.type == DRA_PLUGIN and (minor(facts) or 0) in releases.MONITORS_CONNECTIONS:
        return socket.connected
    return socket.connected or None


def lacks_slices(facts: Facts) -> bool:
    """Then no device can be called unpublished."""
    return "resourceslices" in facts.unreadable


def pods_here(facts: Facts) -> list[PodFact]:
    return [pod for pod in facts.pods or () if pod.scheduled]


def active_pods(facts: Facts) -> dict[str, PodFact]:
    """By UID."""
    pods = pods_here(facts)
    return {p.uid: p for p in pods if p.phase in ("Pending", "Running") and not p.ending}


def unscheduled_pods(facts: Facts) -> list[PodFact]:
    """Those that the scheduler has tried and could not place."""
    return [pod for pod in facts.pods or () if not pod.scheduled and pod.reason == "Unschedulable"]


def process_of(facts: Facts, socket: Socket) -> str:
    if not (process := socket.process):
        return "a process that is not visible from here"
    pods = (pod.name for pod in facts.pods or () if process.pod_uid and pod.uid == process.pod_uid)
    pod = next(pods, "")
    return f"process {process.pid} ({process.program}{pod and f', in pod {pod}'})"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
