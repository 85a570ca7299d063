"""Updating a record's device statuses. No I/O."""

from msgspec.structs import replace

from nodeplug.kube.status_entries import merged
from nodeplug.plugin.dra.claims.records import Record, StoredRequest
from nodeplug.plugin.status_updates import Statuses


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
