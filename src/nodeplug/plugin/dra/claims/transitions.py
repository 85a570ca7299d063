"""What to do for a claim, given its record and those of other claims. No I/O.

    (no record) -> preparing -> prepared -> preparing -> (no record)
                      hooks run            unprepare runs

`prepared` means that every hook has succeeded under the record's boot ID and none has been undone.
While `preparing`, the resets and requests that have succeeded are noted, and only the others run.
`unprepare` is owed for as long as a record exists.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from nodeplug._lib.kube import opaque
from nodeplug._lib.kube.objects import Object, at, list_at
from nodeplug._lib.kube.status_entries import merged
from nodeplug._names import is_dns_label
from nodeplug.errors import PrepareError, Reason
from nodeplug.model import Device
from nodeplug.plugin.dra.claims.records import (
    NO_CONFIG,
    VERSION,
    PreparedDevice,
    Record,
    StoredDevice,
    StoredRequest,
)
from nodeplug.plugin.status_updates import Statuses

_RECREATE = "delete the pod, so that its claim is allocated afresh"
_SOURCES = ("FromClaim", "FromClass")
_MAX_CONFIG_BYTES = 128 << 10  # counted for each request to which an entry applies


class Step(enum.Enum):
    PREPARE = "run the hooks"
    RESTORE = "only make sure of the CDI spec"
    REPLACE = "the claim has since been allocated other devices: unprepare, then prepare"


class Held(PrepareError):
    """A device belongs to others. `claims`: the UIDs of those of them that are our claims."""

    def __init__(self, device: str, reason: Reason, claims: Sequence[str]) -> None:
        super().__init__(f"device {device} {reason.cause}", reason.fix)
        self.claims = claims


def trimmed(claim: Object, driver: str) -> Object:
    """Without what is other drivers', and with all that a tenant can make large as bytes."""

    def pack(parent: Object, *keys: str) -> None:
        for key in keys:
            if key in parent:
                parent[key] = msgspec.Raw(msgspec.json.encode(parent[key]))

    claim["metadata"].pop("managedFields", None)
    for devices in (at(claim, "spec", "devices"), at(claim, "status", "allocation", "devices")):
        if entries := list_at(devices, "config"):
            devices["config"] = [e for e in entries if at(e, "opaque", "driver") == driver]
            for entry in devices["config"]:
                pack(entry["opaque"], "parameters")
    for entry in list_at(claim, "status", "devices"):
        if entry.get("driver") != driver:
            entry.pop("data", None)
    pack(claim, "spec")
    pack(claim["metadata"], "labels", "annotations", "finalizers", "ownerReferences")
    pack(claim.get("status") or {}, "devices")
    return claim


def our_results(claim: Object, uid: str, driver: str) -> list[Object]:
    """The results for this driver, request by request, if this is the claim that was asked for."""
    if at(claim, "metadata", "uid") != uid:
        raise PrepareError("the claim has been replaced by another of the same name", _RECREATE)
    if not at(claim, "status", "allocation"):
        raise PrepareError("the claim is not allocated", _RECREATE)
    if not (results := results_of(claim, driver)):
        raise PrepareError(f"the claim is allocated no device of {driver}", _RECREATE)
    order = {name: i for i, name in enumerate(dict.fromkeys(map(_request_name, results)))}
    return sorted(results, key=lambda result: order[_request_name(result)])


def results_of(claim: Object, driver: str) -> list[Object]:
    return [result for result in _allocated(claim, "results") if result.get("driver") == driver]


def next_step(record: Record | None, results: list[Object], boot_id: str) -> Step:
    if record is None:
        return Step.PREPARE
    if not _is_for(record, results):
        return Step.REPLACE
    return Step.RESTORE if is_prepared(record, boot_id) else Step.PREPARE


def is_current(record: Record, claim: Object | None, driver: str) -> bool:
    """Whether the claim still exists, with the allocation that the record is for."""
    try:
        results = our_results(claim, record.uid, driver) if claim else []
    except PrepareError:
        return False
    return _is_for(record, results)


def _is_for(record: Record, results: list[Object]) -> bool:
    if record.guessed:
        return record.held <= {result["device"] for result in results}
    return identities(results) == identities(record.results)


def is_prepared(record: Record, boot_id: str) -> bool:
    return record.state == "prepared" and record.boot_id == boot_id


def identities(results: list[Object]) -> tuple[tuple[object, ...], ...]:
    """Only what identifies them, since an upgraded API server may show further fields."""
    keys = ("request", "pool", "device", "shareID", "adminAccess")
    return tuple(tuple(result.get(key) or None for key in keys) for result in results)


def begin(
    claim: Object,
    driver: str,
    pool: str,
    devices: Mapping[str, Device],
    boot_id: str,
    tag_field: str | None = None,
) -> Record:
    """The `preparing` record of a `trimmed` claim. `devices` are by their DRA name."""
    metadata = claim["metadata"]
    by_request: dict[str, list[Object]] = {}
    for result in our_results(claim, metadata["uid"], driver):
        by_request.setdefault(_request_name(result), []).append(result)
    requests, config_bytes = [], 0
    for name, results in by_request.items():
        if not is_dns_label(name):
            raise PrepareError(f"{name!r} is not the name of a request", _RECREATE)
        admin = all(result.get("adminAccess") for result in results)
        own, of_class = (_applying(claim, source, results[0]["request"]) for source in _SOURCES)
        if (config_bytes := config_bytes + sum(map(len, own + of_class))) > _MAX_CONFIG_BYTES:
            raise PrepareError(
                f"the claim has over {_MAX_CONFIG_BYTES >> 10} KiB of configuration for this "
                "driver, counted once for each request that it applies to",
                "shorten it, or name in each entry's `requests` only those that need it",
            )
        requests.append(
            StoredRequest(
                name,
                [
                    PreparedDevice(r, StoredDevice.of(_device(r, pool, devices, admin)))
                    for r in results
                ],
                admin,
                _merged(own, tag_field),
                _merged(of_class, tag_field),
            )
        )
    return Record(
        VERSION,
        metadata["uid"],
        metadata["namespace"],
        metadata["name"],
        "preparing",
        boot_id,
        msgspec.Raw(opaque.without_unreadable(msgspec.json.encode(claim))),
        requests,
    )


def admit(record: Record, previous: Record | None, others: Iterable[Record]) -> Record:
    """Refuse devices that `others` hold, and note those that need no reset."""
    held = record.held
    shareable = {g.name for g in record.grants if g.device.dra.get("allowMultipleAllocations")}
    clean = set(previous.clean if previous else ())
    for other in others:
        if taken := (held - shareable) & other.held:
            # The tenant who reads this is not told the names in another namespace.
            cause = f"is held by the claim with UID {other.uid}"
            fix = "wait until that claim's pods have stopped"
            raise Held(min(taken), Reason("held", cause, fix), [other.uid])
        clean.update(other.clean)
    return replace(record, clean=sorted(clean & held))


def cleaned(record: Record, device: str) -> Record:
    return replace(record, clean=sorted({*record.clean, device}))


def resume(record: Record, previous: Record | None) -> Record:
    """Keep the requests that an earlier try in this boot has prepared."""
    if previous and previous.inherited:
        record = replace(record, inherited=previous.inherited)
    if not previous or previous.boot_id != record.boot_id:
        return record
    done = {request.name: request for request in previous.requests if request.edits is not None}
    return replace(record, requests=[done.get(r.name, r) for r in record.requests])


def served(record: Record, request: StoredRequest) -> Record:
    requests = [request if r.name == request.name else r for r in record.requests]
    return replace(record, requests=requests)


def unserved(record: Record) -> list[StoredRequest]:
    return [request for request in record.requests if request.edits is None]


def finish(record: Record, spec: Object | None) -> Record:
    return replace(undo(record), state="prepared", spec=spec, clean=sorted(record.held))


def undo(record: Record) -> Record:
    """From here on a repeated prepare runs the hooks again."""
    requests = [replace(request, edits=None) for request in record.requests]
    return replace(record, state="preparing", spec=None, requests=requests)


def _allocated(claim: Object, section: str) -> list[Object]:
    return list_at(claim, "status", "allocation", "devices", section)


def _request_name(result: Object) -> str:
    return str(result["request"]).partition("/")[0]


def _device(result: Object, pool: str, devices: Mapping[str, Device], admin: bool) -> Device:
    name = result["device"]
    if result["pool"] != pool:
        raise PrepareError(
            f"device {name} is of the pool {result['pool']}, and this node's is {pool}",
            "run the pod on the node that the claim was allocated for",
        )
    if (device := devices.get(name)) is None:
        raise PrepareError(f"there is no device {name} on this node", f"plug it in, or {_RECREATE}")
    if not (device.healthy or admin):
        reason = f": {device.reason}" if device.reason else ""
        raise PrepareError(f"device {name} is unhealthy{reason}", f"repair it, or {_RECREATE}")
    return device


def _applying(claim: Object, source: str, request: str) -> list[msgspec.Raw]:
    """The opaque parameters for a request, which may be a subrequest."""
    names = {request, request.partition("/")[0]}
    return [
        entry["opaque"].get("parameters", NO_CONFIG)
        for entry in _allocated(claim, "config")
        if entry.get("source") == source and not names.isdisjoint(entry.get("requests") or names)
    ]


def _merged(entries: list[msgspec.Raw], tag_field: str | None) -> msgspec.Raw:
    """For each key, the last entry wins. One of another kind, by `tag_field`, replaces the rest."""
    merged: Object = {}
    for entry in entries:
        try:
            if not isinstance(parameters := opaque.load(entry), dict):
                raise ValueError("it is not an object")
        except ValueError as error:
            cause = f"the claim has invalid configuration: {error}"
            raise PrepareError(cause, "correct its parameters") from None
        if (
            tag_field in merged
            and parameters.get(tag_field, merged[tag_field]) != merged[tag_field]
        ):
            merged = {}
        merged |= parameters
    return msgspec.Raw(msgspec.json.encode(merged)) if entries else NO_CONFIG


def with_updates(record: Record, updates: Statuses) -> Record:
    return replace(record, requests=[_updated(request, updates) for request in record.requests])


def _updated(request: StoredRequest, updates: Statuses) -> StoredRequest:
    grants = [
        replace(
            grant, status=merged(grant.status, updates.get((request.name, grant.device.id), {}))
        )
        for grant in request.grants
    ]
    after, before = ([g.status.get("networkData") for g in gs] for gs in (grants, request.grants))
    rewritten = bool(request.metadata_generation) and after != before
    return replace(
        request, grants=grants, metadata_generation=request.metadata_generation + rewritten
    )
