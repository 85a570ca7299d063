"""An entry of a claim's `status.devices`: what a driver may put there, and how entries merge."""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from nodeplug._lib.kube import opaque
from nodeplug._lib.kube.objects import Object
from nodeplug.errors import DriverError

_MAX_DATA_BYTES = 10 * 1024


class _Condition(msgspec.Struct):
    type: str
    status: str
    reason: str


class _Status(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    data: Object = {}
    conditions: list[_Condition] = []
    network_data: Object = {}


def checked_statuses(
    source: str, statuses: Mapping[str, Mapping[str, Any]], ids: Collection[str]
) -> dict[str, Object]:
    if strangers := statuses.keys() - set(ids):
        raise DriverError(
            f"{source} names {min(strangers)!r}, which is not a device of the allocation",
            "key it by the IDs of allocation.devices",
        )
    return {key: checked_status(source, key, status) for key, status in statuses.items()}


def checked_status(source: str, device_id: str, status: Mapping[str, Any]) -> Object:
    """As plain JSON, with the parts of a condition that authors leave out."""
    try:
        plain = msgspec.json.decode(msgspec.json.encode(dict(status)), type=Object)
        known = msgspec.convert(plain, _Status)
        data = msgspec.Raw(msgspec.json.encode(known.data))
        if len(data) > _MAX_DATA_BYTES or len(known.conditions) > 8:
            raise ValueError("it is too large")
        opaque.load(data)  # or the claim's record would not give it back
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise DriverError(
            f"{source} of device {device_id!r}: {error}",
            f"give it `data` (an object of at most 10 KiB, and {opaque.MAX_DEPTH} deep), "
            "`networkData`, or up to 8 `conditions` with type, status and reason",
        ) from None
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    for condition in plain.get("conditions", ()):
        condition.setdefault("lastTransitionTime", now)
        condition.setdefault("message", "")
    return plain


def merged(entry: Object, ours: Object) -> Object:
    """Others write here too: a controller's binding condition must outlive our status."""
    conditions = {each["type"]: each for each in entry.get("conditions") or ()}
    for type_, condition in {each["type"]: each for each in ours.get("conditions", ())}.items():
        old = conditions.get(type_, {})
        since = old.get("lastTransitionTime") if old.get("status") == condition["status"] else None
        conditions[type_] = condition | ({"lastTransitionTime": since} if since else {})
    return entry | ours | ({"conditions": list(conditions.values())} if conditions else {})
