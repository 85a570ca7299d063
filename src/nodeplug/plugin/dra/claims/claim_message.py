"""A record's device statuses, put into a claim that is in protobuf. No I/O.

A status is written by sending the whole claim back, and the API server compares its opaque values
as bytes. JSON cannot carry those unchanged, not even in a patch. Protobuf can, and leaves unread
what tenants and other drivers wrote.
"""

from datetime import datetime
from typing import Annotated

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError

from nodeplug._lib.kube.objects import Object
from nodeplug._lib.wire.messages import claim_pb2 as pb
from nodeplug.errors import DriverError, NodeplugError
from nodeplug.plugin.dra.claims.records import Record
from nodeplug.plugin.dra.claims.transitions import identities


class _Condition(msgspec.Struct, rename="camel"):
    type: str
    status: str
    reason: str
    last_transition_time: Annotated[datetime, msgspec.Meta(tz=True)]
    message: str | None = None
    observed_generation: int | None = None


class _NetworkData(msgspec.Struct, rename="camel"):
    interface_name: str | None = None
    ips: list[str] | None = None
    hardware_address: str | None = None


class _Status(msgspec.Struct, rename="camel"):
    conditions: list[_Condition] = []
    network_data: _NetworkData | None = None


def with_status(data: bytes, record: Record, driver: str) -> bytes | None:
    """None if nothing changes, or if the claim no longer has the record's allocation."""
    envelope = _parse(data)
    claim, before = envelope.claim, envelope.SerializeToString()
    allocated = claim.status.allocation.devices.results
    results = [MessageToDict(each) for each in allocated if each.driver == driver]
    same = set(identities(results)) == set(identities(record.results))
    if claim.metadata.uid != record.uid or not same:
        return None
    for grant in (grant for grant in record.grants if grant.status):
        try:
            _merge(_entry(claim, grant.result), grant.status)
        except (msgspec.ValidationError, ValueError) as error:
            raise DriverError(
                f"the status of device {grant.name!r}: {error}",
                "give each field the type that it has in a claim's status.devices",
            ) from None
    after = envelope.SerializeToString()
    return None if after == before else after


def has_status(data: bytes) -> bool:
    return bool(_parse(data).claim.status.devices)


def _parse(data: bytes) -> pb.Envelope:
    try:
        return pb.Envelope.FromString(data)
    except DecodeError:
        raise NodeplugError("the API server's answer is not a claim in protobuf") from None


def _entry(claim: pb.Claim, result: Object) -> pb.DeviceStatus:
    key = (result["driver"], result["pool"], result["device"], result.get("shareID") or "")
    for entry in claim.status.devices:
        if (entry.driver, entry.pool, entry.device, entry.share_id) == key:
            return entry
    driver, pool, device, share = key
    return claim.status.devices.add(driver=driver, pool=pool, device=device, share_id=share or None)


def _merge(entry: pb.DeviceStatus, status: Object) -> None:
    """As `status_entries.merged`: what others wrote stays. An empty part removes that part."""
    ours = msgspec.convert(status, _Status)
    if "data" in status:
        entry.ClearField("data")
        if status["data"]:
            entry.data.raw = msgspec.json.encode(status["data"])
    if network := ours.network_data:
        entry.ClearField("network_data")
        new = pb.NetworkData(
            interface_name=(network.interface_name or "").encode(),
            ips=network.ips,
            hardware_address=(network.hardware_address or "").encode(),
        )
        if new.ByteSize():
            entry.network_data.CopyFrom(new)
    for type_, condition in {each.type: each for each in ours.conditions}.items():
        old = next((each for each in entry.conditions if each.type == type_), None)
        shown = entry.conditions.add(type=type_) if old is None else old
        if shown.status != condition.status:
            shown.last_transition_time.seconds = int(condition.last_transition_time.timestamp())
        shown.status, shown.reason = condition.status, condition.reason
        shown.message = (condition.message or "").encode()
        shown.observed_generation = condition.observed_generation or 0
