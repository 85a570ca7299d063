"""Claims that the kubelet has had prepared, and of which there is no sound record.

The record was lost or damaged, or the claim is of another implementation of this driver, which we
replace. Either way a pod may be using it. So it counts as held, no `reset` runs for it, and it is
owed an `unprepare`. A record is rebuilt from the `Trace` that the claim has left elsewhere: in the
kubelet's checkpoint, which a pod seldom sees; else in the pod-resources API and in its CDI spec.

The kubelet keeps a claim's CDI names for the pod's life, and appends to them when it prepares the
claim again after a reboot (`ClaimInfo.addDevice`). So the record inherits the specs that have them.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from msgspec import structs

from nodeplug._lib.cdi.registry import Registry
from nodeplug._lib.host import files, layout
from nodeplug._lib.host.locks import is_marked
from nodeplug._lib.host.procfs import PROC
from nodeplug._lib.kube.checkpoints import PreparedDevice, decode_claims
from nodeplug._lib.kube.objects import Object
from nodeplug._lib.wire import pod_resources
from nodeplug._lib.wire.errors import RpcError
from nodeplug._names import is_dns_label
from nodeplug.driver import Driver
from nodeplug.errors import NodeplugError, PrepareError, Reason
from nodeplug.model import Allocation, Device
from nodeplug.plugin.advertised import UNKNOWN_CLAIM
from nodeplug.plugin.container_runtime import ContainerRuntime
from nodeplug.plugin.dra.claims import transitions
from nodeplug.plugin.dra.claims.config import ConfigSchema, InvalidConfig
from nodeplug.plugin.dra.claims.records import Record, allocation_of, is_uid
from nodeplug.plugin.dra.claims.store import ClaimStore
from nodeplug.plugin.holds import CLAIM_SPEC, Hold
from nodeplug.plugin.settings import Settings

log = logging.getLogger(__name__)

_CALL_SECONDS = 5
_YOUNG_SECONDS = 15  # for which a kubelet may list no pod, since it has not heard of them yet
_UNKNOWN = "unknown"  # the resource of a device that is not discovered, or the name of a request


@dataclass(frozen=True)
class Trace:
    """It lacks either the UID, or the namespace and the name, unless the checkpoint gave it."""

    uid: str
    namespace: str
    name: str
    devices: Sequence[PreparedDevice]
    pods: frozenset[str] = frozenset()

    @property
    def holder(self) -> str:
        """Tenants read it, so it has no name of another's namespace."""
        return f"claim {self.uid}" if self.uid else UNKNOWN_CLAIM

    def is_of(self, uid: str, namespace: str, name: str) -> bool:
        return self.uid == uid if self.uid else (self.namespace, self.name) == (namespace, name)

    def holds(self, driver: str) -> Iterator[Hold]:
        for name in dict.fromkeys(each.device_name for each in self.devices):
            device, resource = Device(name, resource=_UNKNOWN), f"{driver}/{_UNKNOWN}"
            yield Hold(
                holder=self.holder, api="dra", resource=resource, device=device, pods=self.pods
            )


async def find_unrecorded(
    driver: str,
    settings: Settings,
    store: ClaimStore,
    runtime: ContainerRuntime | None,
    *,
    serving: bool,
) -> list[Trace]:
    """Without `runtime`, only files are asked. Raises NodeplugError if nobody can tell."""
    traces = await asyncio.to_thread(_in_checkpoint, driver, settings.kubelet_root)
    answered = traces is not None
    if traces is None:
        traces = await asyncio.to_thread(_in_specs, driver, settings.cdi_directory)
        listed = await _in_pod_resources(driver, settings, runtime) if runtime else None
        answered = listed is not None
        by_cdi_name = {name: t for t in traces for d in t.devices for name in d.cdi_device_ids}
        for trace in listed or ():
            names = (name for device in trace.devices for name in device.cdi_device_ids)
            if same := next(filter(None, map(by_cdi_name.get, names)), None):
                traces, trace = [t for t in traces if t is not same], replace(trace, uid=same.uid)
            traces.append(trace)
    try:
        traces = without_recorded(traces, await asyncio.to_thread(store.records))
        for uid in store.damaged.keys() - {t.uid for t in traces} if answered and serving else ():
            await store.remove(uid)  # no pod has it, or a trace stands for it
    except OSError as error:
        fix = files.fix_for(error, "run as root, with the driver's directory under plugins mounted")
        raise NodeplugError(f"cannot read {error.filename}: {error.strerror}", fix) from None
    return traces


def without_recorded(traces: Iterable[Trace], records: Sequence[Record]) -> list[Trace]:
    uids, names = {r.uid for r in records}, {(r.namespace, r.name) for r in records}
    return [
        t for t in traces if t.uid not in uids and (t.uid or (t.namespace, t.name) not in names)
    ]


def why_unknown(store: ClaimStore, traces: Iterable[Trace]) -> Reason | None:
    explained = {trace.uid for trace in traces}
    for uid, damage in store.damaged.items():
        if uid not in explained:
            return Reason(
                "held",
                f"{store.path(uid)} is damaged ({damage}), and the kubelet cannot be asked",
                "mount the kubelet's pod-resources directory, or end its pod and delete that file",
                "no free device is offered, as that claim may hold any",
            )
    return None


def _in_checkpoint(driver: str, root: Path) -> list[Trace] | None:
    try:
        claims = decode_claims((root / layout.DRA_CHECKPOINT).read_bytes())
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return None  # the other sources are asked instead
    if claims is None:
        return None
    return [
        Trace(claim.uid, claim.namespace, claim.name, state.devices, frozenset(claim.pods))
        for claim in claims
        if is_uid(claim.uid) and (state := claim.drivers.get(driver)) and state.devices
    ]


def _in_specs(driver: str, directory: Path) -> list[Trace]:
    """Those that nodeplug wrote, which name each entry by its claim, request and device."""
    found = filter(None, map(CLAIM_SPEC.fullmatch, files.entries(directory)))
    uids = [each[2] for each in found if each[1] == driver and is_uid(each[2])]
    devices: dict[str, list[PreparedDevice]] = {uid: [] for uid in uids}
    for name in Registry.load([directory]).names if uids else ():
        kind, _, entry = name.partition("=")
        if kind == f"k8s.{driver}/claim" and len(parts := entry.split("_")) == 3:
            devices.get(parts[0], []).append(PreparedDevice("", parts[2], [parts[1]], [name]))
    return [Trace(uid, "", "", each) for uid, each in devices.items() if each]


async def _in_pod_resources(
    driver: str, settings: Settings, runtime: ContainerRuntime
) -> list[Trace] | None:
    """None if there is no socket. Before 1.34 it tells of claims only with a feature gate."""
    socket = settings.kubelet_root / layout.POD_RESOURCES_SOCKET
    cause, fix = "cannot tell yet which claims are prepared", "see that the kubelet runs"
    if not os.path.lexists(socket):
        return None
    if _would_see_a_checkpoint(socket):
        return []
    if is_marked(settings.plugin_directory):
        raise NodeplugError(f"{cause}, as a pod is being admitted", "wait")
    try:
        reply = await pod_resources.list_pods(socket, _CALL_SECONDS)
        age = time.time() - socket.stat().st_mtime
    except (OSError, RpcError) as error:
        raise NodeplugError(f"{cause}: {socket} does not answer ({error})", fix) from None
    if not reply.pod_resources:
        ready = await runtime.ready()
        if ready or (ready is None and abs(age) < _YOUNG_SECONDS):
            raise NodeplugError(f"{cause}, as the kubelet has not heard of its pods", fix)
    claims: dict[tuple[str, str], dict[str, PreparedDevice]] = {}
    for container in (each for pod in reply.pod_resources for each in pod.containers):
        for claim in container.dynamic_resources:
            for each in (r for r in claim.claim_resources if r.driver_name == driver):
                names = [device.name for device in each.cdi_devices]
                devices = claims.setdefault((claim.claim_namespace, claim.claim_name), {})
                devices[each.device_name] = PreparedDevice(
                    each.pool_name, each.device_name, [], names
                )
    return [Trace("", *names, list(devices.values())) for names, devices in claims.items()]


def _would_see_a_checkpoint(socket: Path) -> bool:
    """Whether there is none, in a root that is the kubelet's own. A pod has only parts of that."""
    directory = socket.parent.resolve()
    is_whole = {directory, socket.resolve()}.isdisjoint(
        PROC.mounts()
    ) and not socket.parent.is_symlink()
    return is_whole and not os.path.lexists(directory.parent / layout.DRA_CHECKPOINT)


def rebuilt(
    trace: Trace, claim: Object | None, driver: str, pool: str, discovered: Mapping[str, Device]
) -> Record:
    """As if every `reset` had succeeded. A further prepare runs the hooks, and writes our spec.

    `claim`, which is `trimmed`, adds the configuration and the true requests.
    """
    names = {each.device_name for each in trace.devices}
    names.update(result["device"] for result in transitions.results_of(claim or {}, driver))
    devices = {
        name: replace(discovered.get(name) or Device(name, resource=_UNKNOWN), healthy=True)
        for name in names
    }
    record = None
    if claim and claim["metadata"]["uid"] == trace.uid:
        with contextlib.suppress(PrepareError):  # it has been allocated anew, or is past a limit
            record = transitions.begin(claim, driver, pool, devices, "")
    if not (
        record and {each.device_name for each in trace.devices} <= {g.name for g in record.grants}
    ):
        record = transitions.begin(_guess(trace, driver, pool), driver, pool, devices, "")
        record = structs.replace(record, guessed=True)
    return structs.replace(record, clean=sorted(record.held))


def _guess(trace: Trace, driver: str, pool: str) -> Object:
    requests = {
        each.device_name: next(filter(is_dns_label, each.request_names), _UNKNOWN)
        for each in trace.devices
    }
    results = [
        {"request": request, "driver": driver, "pool": pool, "device": device}
        for device, request in requests.items()
    ]
    return {
        "metadata": {"uid": trace.uid, "namespace": trace.namespace, "name": trace.name},
        "status": {
            "allocation": {"devices": {"results": results}},
            "reservedFor": [{"resource": "pods", "uid": uid} for uid in sorted(trace.pods)],
        },
    }


def inherited_specs(trace: Trace, driver: str, directory: Path) -> dict[str, str]:
    """By file name, the text of each of the driver's specs that has one of the claim's names."""
    names = {name for device in trace.devices for name in device.cdi_device_ids}
    own = [name for name in names if name.partition("/")[0] in (driver, f"k8s.{driver}")]
    # nodeplug's own names come back with the next prepare.
    foreign = [name for name in own if not name.startswith(f"k8s.{driver}/claim={trace.uid}_")]
    registry = Registry.load([directory] if foreign else [])
    paths = {registry.file_of(name) for name in set(foreign).intersection(registry.names)}
    return {path.name: path.read_text(errors="replace") for path in sorted(paths)}


def allocations_of(
    driver: Driver, records: Iterable[Record], traces: Iterable[Trace]
) -> Iterator[Allocation]:
    """For the driver. Making its `Config` runs its own code."""
    schema = ConfigSchema(driver.Config)

    def parse(parameters: msgspec.Raw) -> object:
        """As for `unprepare`: None if `Config` has changed and no longer takes it."""
        with contextlib.suppress(InvalidConfig):
            return schema.parse(parameters, "a claim", exact=False)
        return None

    guessed = (
        rebuilt(replace(t, uid=t.uid or _UNKNOWN), None, driver.name, "", {}) for t in traces
    )
    for record in (*records, *guessed):
        for each in (request for request in record.requests if not request.admin_access):
            yield allocation_of(record, each, (parse(each.config), parse(each.class_config)))
