"""Which claims a pod uses, and which devices are away in pods. Any instance may have said so.

Nothing here takes the claims' lock: every pod of the node waits for the answer.
"""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from nodeplug.host.clock import Clock
from nodeplug.host.files import fix_for
from nodeplug.kube.objects import Object, list_at
from nodeplug.model.devices import Device
from nodeplug.model.errors import NodeplugError, PrepareError
from nodeplug.plugin.dra.claims.records import Record
from nodeplug.plugin.dra.claims.store import ClaimStore
from nodeplug.plugin.dra.cluster import Cluster
from nodeplug.plugin.network.attachments import AttachmentStore


class Uses(NamedTuple):
    claims: dict[str, list[str]]  # UIDs, by the pod's
    doubts: dict[str, str]  # by the pod's UID: why it may have further claims


class ClaimLookup:
    def __init__(self, store: ClaimStore, attachments: AttachmentStore) -> None:
        self._store = store
        self._attachments = attachments

    def attached_devices(self) -> list[Device]:
        """It blocks, and raises PrepareError."""
        try:
            claims = {attachment.claim for attachment in self._attachments.read_all()}
            attached = [r for r in self._store.records() if r.uid in claims] if claims else []
        except OSError as error:
            fix = fix_for(error, f"see that {self._store.directory.parent} is readable")
            raise PrepareError(f"cannot tell which devices are attached: {error}", fix) from None
        return [device for record in attached for device in record.devices]

    def has_unattached(self) -> bool:
        """Whether a claim with devices is in no sandbox. It blocks, and raises OSError."""
        attached = {attachment.claim for attachment in self._attachments.read_all()}
        return any(record.held and record.uid not in attached for record in self._store.records())

    async def uses(
        self, pods: Mapping[str, str], cluster: Cluster, clock: Clock, seconds: float
    ) -> Uses:
        """`pods` are namespaces by UID. The API server gets `seconds` to answer."""
        uses = Uses({uid: [] for uid in pods}, {})
        try:
            known = await asyncio.to_thread(self._store.records)
        except OSError as error:
            return Uses(uses.claims, dict.fromkeys(pods, f"cannot read the records: {error}"))

        async def add_users(record: Record) -> None:
            neighbours = {uid for uid, namespace in pods.items() if namespace == record.namespace}
            users = neighbours & record.pods
            # One from a template belongs to its pod.
            shared = all(owner.kind != "Pod" for owner in record.facts.metadata.owner_references)
            # The kubelet prepares a claim only for its first pod, so the record knows no later one.
            if neighbours - users and shared:
                try:
                    async with clock.timeout(seconds):
                        claim = await cluster.claim(record.namespace, record.name)
                except (NodeplugError, TimeoutError) as error:
                    why = f"cannot get claim {record.title}: {str(error) or 'no answer in time'}"
                    uses.doubts.update(dict.fromkeys(neighbours - users, why))
                else:
                    if claim and claim["metadata"]["uid"] == record.uid:
                        users |= neighbours & _reserved_for(claim)
            for uid in users:
                uses.claims[uid].append(record.uid)

        await asyncio.gather(*(add_users(record) for record in known if record.held))
        return uses


def _reserved_for(claim: Object) -> set[str]:
    return {user["uid"] for user in list_at(claim, "status", "reservedFor")}
