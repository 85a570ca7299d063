"""Reduce the API server's answers to facts. Environment, arguments and annotations are left out."""

import re
from collections import Counter
from datetime import datetime

from nodeplug._lib.host import layout
from nodeplug._lib.kube.objects import (
    CLASS_PREFIX,
    Object,
    allocation_results,
    at,
    barring,
    list_at,
    metadata,
    slice_spec,
)
from nodeplug._lib.kube.quantity import capped_quantity
from nodeplug.doctor.facts import (
    DRA_GATE,
    BlockedCall,
    ClaimFact,
    Crash,
    DeviceClass,
    EventFact,
    MetricsFact,
    NodeFact,
    PodFact,
    Slice,
    User,
)
from nodeplug.doctor.matching import device_key, expressions
from nodeplug.doctor.redaction import bounded

_BRIEF_SECONDS = 60  # a container that has run for longer has left its crash loop
_MOST_SHOWN = 20
_DRIVER = re.compile(r"""device\.driver\s*==\s*["']([\w.-]+)["']""")
_BLOCKING = re.compile(r"devicemanager\.\(\*endpointImpl\)\.(allocate|getPreferredAllocation)\(")


def node(obj: Object) -> NodeFact:
    info = at(obj, "status", "nodeInfo") or {}
    ready = _condition(obj, "Ready")
    is_ready = ready.get("status", "True") == "True"
    marks = {
        "Talos": info.get("osImage", "").startswith("Talos"),
        "MicroK8s": at(obj, "metadata", "labels", "microk8s.io/cluster"),
    }
    fact = NodeFact(
        info.get("kubeletVersion", ""),
        info.get("containerRuntimeVersion", ""),
        info.get("bootID", ""),
        ready=is_ready,
        capacity=_extended(at(obj, "status", "capacity")),
        allocatable=_extended(at(obj, "status", "allocatable")),
        not_ready_because="" if is_ready else ready.get("message", ""),
        distribution=next((name for name, found in marks.items() if found), ""),
    )
    return bounded(fact)


def pod(obj: Object, now: float) -> PodFact:
    meta, spec, status = obj["metadata"], obj.get("spec") or {}, obj.get("status") or {}
    containers = [*list_at(spec, "initContainers"), *list_at(spec, "containers")]
    statuses = [*list_at(status, "initContainerStatuses"), *list_at(status, "containerStatuses")]
    claims, unmade = _claims(spec, status)
    created = _time(meta.get("creationTimestamp"))
    scheduled = _condition(obj, "PodScheduled")
    sandbox = _condition(obj, "PodReadyToStartContainers")
    devices = [
        (resource.get("name", ""), device)
        for each in statuses
        for resource in list_at(each, "allocatedResourcesStatus")
        for device in list_at(resource, "resources")
    ]
    starts = [at(each, "state", "running", "startedAt") for each in statuses]
    fact = PodFact(
        name_of(obj),
        meta.get("uid", ""),
        scheduled=bool(spec.get("nodeName")),
        phase=status.get("phase", "Pending"),
        reason=status.get("reason") or scheduled.get("reason", ""),
        message=status.get("message") or scheduled.get("message", ""),
        created=created,
        waiting_since=_time(scheduled.get("lastTransitionTime")) or created,
        admitted="startTime" in status,
        has_sandbox=sandbox.get("status") == "True",
        deleting="deletionTimestamp" in meta,
        has_controller=bool(meta.get("ownerReferences")),
        resources=_demand(spec),
        claims=[f"{meta.get('namespace')}/{name}" for name in claims],
        users=[user for each in containers if (user := _user(spec, each))],
        unhealthy_devices=[
            device.get("resourceID", "")
            for _, device in devices
            if device.get("health") == "Unhealthy"
        ],
        problems=[text for each in statuses if (text := _problem(each))][:_MOST_SHOWN],
        node=spec.get("nodeName", ""),
        plugin=_is_plugin(spec),
        owner=next((each["name"] for each in list_at(meta, "ownerReferences")), ""),
        unmade_claims=unmade,
        sandbox_since=_time(sandbox.get("lastTransitionTime")),
        running_since=min(map(_time, filter(None, starts)), default=0),
        restarted=any(each.get("restartCount") for each in statuses),
        grace_ends=_time(meta.get("deletionTimestamp")),
        finalizers=list_at(meta, "finalizers")[:_MOST_SHOWN],
    )
    if not (fact.finished or fact.deleting):
        always = spec.get("restartPolicy", "Always") == "Always"
        lasting = {each["name"] for each in list_at(spec, "containers") if always}
        lasting |= {each["name"] for each in containers if each.get("restartPolicy") == "Always"}
        crashes = (_crash(each, now, each["name"] in lasting) for each in statuses)
        fact.crashes = list(filter(None, crashes))
        fact.done_since = _done_since(spec, statuses)
    for resource, device in devices:
        if resource in fact.resources:
            fact.device_ids.setdefault(resource, []).append(device.get("resourceID", ""))
    return bounded(fact)


def _done_since(spec: Object, statuses: list[Object]) -> float:
    """The kubelet keeps such a pod Running until it has unprepared its claims."""
    policy = spec.get("restartPolicy")
    ends = [at(each, "state", "terminated") for each in statuses]
    if not (policy in ("Never", "OnFailure") and ends and all(ends)):
        return 0
    if policy == "OnFailure" and any(end.get("exitCode") for end in ends):
        return 0
    return max(_time(end.get("finishedAt")) for end in ends)


def _claims(spec: Object, status: Object) -> tuple[list[str], list[str]]:
    """The names of the pod's claims, and its own names for those that are yet to be made."""
    generated = {
        claim["name"]: claim.get("resourceClaimName")  # none if it turned out not to be needed
        for claim in list_at(status, "resourceClaimStatuses")
    }
    names = {
        claim["name"]: claim.get("resourceClaimName")
        or at(claim, "source", "resourceClaimName")  # until Kubernetes 1.30
        or generated.get(claim["name"])
        for claim in list_at(spec, "resourceClaims")
    }
    extended = at(status, "extendedResourceClaimStatus", "resourceClaimName")
    unmade = [own for own, name in names.items() if not name and own not in generated]
    return list(dict.fromkeys(filter(None, [*names.values(), extended]))), unmade


def _demand(spec: Object) -> dict[str, int]:
    """As the scheduler counts: an init container's devices are reused, unless it is a sidecar."""
    lasting: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in list_at(spec, "initContainers"):
        if container.get("restartPolicy") == "Always":
            lasting.update(_limits(container))
        else:
            for name, amount in _limits(container).items():
                peak[name] = max(peak[name], lasting[name] + amount)
    for container in list_at(spec, "containers"):
        lasting.update(_limits(container))
    return dict(peak | lasting)


def _is_plugin(spec: Object) -> bool:
    paths = (at(volume, "hostPath", "path") or "" for volume in list_at(spec, "volumes"))
    mounted = {path.rstrip("/").rpartition("/")[2] for path in paths}
    if layout.DEVICE_PLUGINS in mounted or {"kubelet", "cdi"} <= mounted:
        return True
    # CSI drivers register in the same directory as DRA drivers, through a sidecar.
    names = (f"{each['name']} {each.get('image')}" for each in list_at(spec, "containers"))
    return layout.REGISTRY in mounted and not any("registrar" in name for name in names)


def _problem(status: Object) -> str:
    waiting = at(status, "state", "waiting") or {}
    ended = at(status, "state", "terminated") or at(status, "lastState", "terminated") or {}
    failed_to_start = ended.get("reason") in ("StartError", "ContainerCannotRun")
    if failed_to_start and not at(status, "state", "running"):
        return str(ended.get("message", ""))
    return "" if waiting.get("reason") == "CrashLoopBackOff" else str(waiting.get("message", ""))


def _crash(status: Object, now: float, always_restarts: bool) -> Crash | None:
    """A loop goes through all three states, so each has to be recognized."""
    state, restarts = status.get("state") or {}, status.get("restartCount", 0)
    last = state.get("terminated") or at(status, "lastState", "terminated") or {}
    brief = _time(last.get("finishedAt")) - _time(last.get("startedAt")) < _BRIEF_SECONDS
    if "running" in state:
        just_started = now - _time(at(state, "running", "startedAt")) < _BRIEF_SECONDS
        looping = bool(last) and restarts > 1 and brief and just_started
    elif "terminated" in state:
        looping = bool(restarts and (last.get("exitCode") or (always_restarts and brief)))
    else:
        looping = at(state, "waiting", "reason") == "CrashLoopBackOff"
    if not looping:
        return None
    code, reason = last.get("exitCode", 0), last.get("reason", "")
    return Crash(status["name"], restarts, code, reason, running="running" in state)


def _user(spec: Object, container: Object) -> User | None:
    context = (spec.get("securityContext") or {}) | (container.get("securityContext") or {})
    if not (context.get("runAsUser") and (resources := _limits(container))):
        return None
    groups = [
        context.get("runAsGroup"),
        context.get("fsGroup"),
        *list_at(context, "supplementalGroups"),
    ]
    known = [group for group in groups if group is not None]
    return User(container["name"], context["runAsUser"], known, list(resources))


def event(obj: Object) -> tuple[float, EventFact]:
    """With the time at which it last happened."""
    last = obj.get("lastTimestamp") or at(obj, "series", "lastObservedTime") or obj.get("eventTime")
    fact = EventFact(
        at(obj, "involvedObject", "uid") or "",
        obj.get("reason", ""),
        obj.get("message", ""),
        warning=obj.get("type") != "Normal",
    )
    return _time(last), bounded(fact)


def resource_slice(obj: Object) -> Slice:
    spec = slice_spec(obj)
    devices = list_at(spec, "devices")
    fact = Slice(
        metadata(obj)["name"],
        spec["driver"],
        spec["pool"]["name"],
        spec["pool"].get("generation", 0),
        spec["pool"].get("resourceSliceCount", 1),
        len(devices),
        local=bool(spec.get("nodeName")),
        node=spec.get("nodeName", ""),
        names=[device["name"] for device in devices],
        tainted=[device["name"] for device in devices if barring(list_at(device, "taints"))],
    )
    return bounded(fact)


def claim(obj: Object) -> ClaimFact:
    results, statuses = allocation_results(obj), list_at(obj, "status", "devices")
    met = {
        (device_key(status), condition["type"])
        for status in statuses
        for condition in list_at(status, "conditions")
        if condition["status"] == "True"
    }
    fact = ClaimFact(
        name_of(obj),
        requests=[
            [
                each["deviceClassName"]
                for each in request.get("firstAvailable") or [request["exactly"]]
            ]
            for request in list_at(obj, "spec", "devices", "requests")
        ],
        drivers=sorted({result["driver"] for result in results}),
        consumers=len(list_at(obj, "status", "reservedFor")),
        devices=[device_key(result) for result in results if not result.get("adminAccess")],
        networked=any("networkData" in status for status in statuses),
        awaited_conditions=[
            f"{condition} of {device_key(result)}"
            for result in results
            for condition in list_at(result, "bindingConditions")
            if (device_key(result), condition) not in met
        ],
    )
    return bounded(fact)


def device_class(obj: Object) -> DeviceClass:
    fact = DeviceClass(
        metadata(obj)["name"],
        at(obj, "spec", "extendedResourceName") or "",
        _DRIVER.findall(" ".join(expressions(obj.get("spec")))),
    )
    return bounded(fact)


def metrics(text: str) -> MetricsFact:
    version = re.search(r'^kubernetes_build_info\{.*git_version="([^"]+)"', text, re.MULTILINE)
    gate = re.search(
        rf'^kubernetes_feature_enabled\{{name="{DRA_GATE}".*\}} (\d)', text, re.MULTILINE
    )
    registered = re.findall(
        r'^plugin_manager_total_plugins\{socket_path="([^"]+)",state="actual_state_of_world"',
        text,
        re.MULTILINE,
    )
    return MetricsFact(version[1] if version else "", gate[1] == "1" if gate else None, registered)


def blocked_calls(goroutines: str) -> dict[str, BlockedCall]:
    """The goroutines of a dump that wait for a device plugin, by their number."""
    calls = {}
    for stack in goroutines.split("\n\n"):
        header = re.match(r"goroutine (\d+) \[[^\]]*?(?:(\d+) minutes)?[^\]\d]*\]", stack)
        if header and (call := _BLOCKING.search(stack)):
            method = call[1][0].upper() + call[1][1:]
            calls[header[1]] = BlockedCall(method, int(header[2] or 0))
    return calls


def _extended(resources: Object | None) -> dict[str, int]:
    return {
        name: int(capped_quantity(amount))
        for name, amount in (resources or {}).items()
        if name.startswith(CLASS_PREFIX) or ("/" in name and "kubernetes.io/" not in name)
    }


def _limits(container: Object) -> dict[str, int]:
    limits = _extended(at(container, "resources", "limits"))
    return {name: amount for name, amount in limits.items() if amount}


def _condition(obj: Object, kind: str) -> Object:
    return next((each for each in list_at(obj, "status", "conditions") if each["type"] == kind), {})


def name_of(obj: Object) -> str:
    return f"{metadata(obj).get('namespace')}/{metadata(obj)['name']}"


def _time(text: str | None) -> float:
    """Go has a year 0, and Python does not."""
    return datetime.fromisoformat(text).timestamp() if text and text[:4] != "0000" else 0
