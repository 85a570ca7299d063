"""Which claim is in which sandbox. The files are a stored format: see docs/stored-formats.md."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from nodeplug._lib.host import files
from nodeplug._lib.host.clock import Clock
from nodeplug._lib.host.files import fix_for
from nodeplug._lib.kube.objects import Object, list_at
from nodeplug._names import digest
from nodeplug.errors import NodeplugError, PrepareError, with_fix
from nodeplug.model import Device
from nodeplug.plugin.dra.claims.records import Record, is_uid
from nodeplug.plugin.dra.claims.store import ClaimStore
from nodeplug.plugin.dra.cluster import Cluster
from nodeplug.plugin.nri.driver import Sandbox

log = logging.getLogger(__name__)


class StoredSandbox(msgspec.Struct, frozen=True, rename="camel"):
    id: str
    network_namespace: str  # a stop event may lack it
    pod_name: str
    pod_namespace: str
    pod_uid: str

    @classmethod
    def of(cls, sandbox: Sandbox) -> "StoredSandbox":
        return cls(**dataclasses.asdict(sandbox))

    def restore(self) -> Sandbox:
        return Sandbox(**msgspec.structs.asdict(self))


class Attachment(msgspec.Struct, frozen=True):
    """`detach` is owed for as long as it exists. It is `attached` only while that is wholly so."""

    version: Literal[1]
    claim: str  # its UID
    sandbox: StoredSandbox
    state: Literal["changing", "attached"]


class AttachmentStore:
    """Anyone may read, but only a claim's operation may write. It blocks, and raises OSError."""

    def __init__(self, state_directory: Path) -> None:
        self._directory = state_directory / "attachments"

    def read_all(self) -> list[Attachment]:
        return list(filter(None, map(_read, sorted(self._directory.glob("*.json")))))

    def of_claim(self, uid: str) -> list[Attachment]:
        return [attachment for attachment in self.read_all() if attachment.claim == uid]

    def write(self, attachment: Attachment) -> None:
        self._directory.mkdir(mode=0o700, exist_ok=True)
        data = msgspec.json.encode(attachment) + b"\n"
        # A sync could take all of the hook's time, and no namespace outlives a power cut.
        files.write_atomically(self._path(attachment), data, durable=False)

    def remove(self, attachment: Attachment) -> None:
        self._path(attachment).unlink(missing_ok=True)

    def _path(self, attachment: Attachment) -> Path:
        return self._directory / f"{digest(f'{attachment.claim}/{attachment.sandbox.id}')}.json"


def _read(path: Path) -> Attachment | None:
    try:
        attachment = msgspec.json.decode(path.read_bytes(), type=Attachment)
        if not is_uid(attachment.claim):
            raise ValueError("it names no claim")
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        aside = path.with_suffix(".damaged")
        path.rename(aside)
        cause = f"the record of an attachment is damaged ({error}), and is now {aside}"
        fix = "detach may not run for it, so check the node's links by hand and delete that file"
        log.error(with_fix(cause, fix))
        return None
    return attachment


class Uses(NamedTuple):
    claims: dict[str, list[str]]  # UIDs, by the pod's
    doubts: dict[str, str]  # by the pod's UID: why it may have further claims


class ClaimLookup:
    """Which claims a pod uses, and which devices are away in pods. Any instance may have said so.

    Nothing here takes a claim's lock: every pod of the node waits for the answer.
    """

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
