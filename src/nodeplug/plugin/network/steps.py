"""Inside a claim's job: `attach` and `detach`, with what is owed on disk before either runs."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from nodeplug.model.allocation import Allocation
from nodeplug.model.errors import PrepareError
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims import transitions
from nodeplug.plugin.dra.claims.records import Record, allocation_of
from nodeplug.plugin.dra.claims.specs import SpecFiles
from nodeplug.plugin.dra.claims.steps import Steps
from nodeplug.plugin.dra.claims.store import ClaimStore
from nodeplug.plugin.hooks.jobs import Job
from nodeplug.plugin.network.attachments import Attachment, AttachmentStore, StoredSandbox
from nodeplug.plugin.network.driver import Sandbox

log = logging.getLogger(__name__)


class NetworkSteps(Steps):
    def __init__(
        self,
        context: Context,
        pool: str,
        store: ClaimStore,
        specs: SpecFiles,
        attachments: AttachmentStore,
    ) -> None:
        super().__init__(context, pool, store, specs)
        self._attachments = attachments

    async def attach(self, job: Job[Any], record: Record | None, sandbox: Sandbox) -> bool:
        """False if that had been done already, as by another instance."""
        if not (record and transitions.is_prepared(record, self._context.boot_id)):
            raise PrepareError("the pod's claim is not prepared", "see the driver's log")
        done = Attachment(1, record.uid, StoredSandbox.of(sandbox), "attached")
        earlier = await asyncio.to_thread(self._attachments.of_claim, record.uid)
        if any(each.sandbox.id == sandbox.id and each.state == "attached" for each in earlier):
            return False
        await self.hold(job, record)
        await self._undo(job, record, [a for a in earlier if a.sandbox.pod_uid == sandbox.pod_uid])
        allocations = await self._in_turn(job, record, exact=True)
        await asyncio.to_thread(self._attachments.write, replace(done, state="changing"))
        await job.side_by_side(
            lambda allocation: self._hooks.in_sandbox(job, "attach", allocation, sandbox),
            allocations,
        )
        job.step_aside()
        await asyncio.to_thread(self._attachments.write, done)
        log.info("attached claim %s to pod %s", record.title, sandbox.pod_name)
        return True

    async def detach(self, job: Job[Any], uid: str, record: Record | None, sandbox_id: str) -> None:
        owed = await asyncio.to_thread(self._attachments.of_claim, uid)
        owed = [attachment for attachment in owed if attachment.sandbox.id == sandbox_id]
        if record and owed:
            await self.hold(job, record)
            await self._undo(job, record, owed)
        elif owed:  # its record has been set aside
            log.error("claim %s has no record, so detach cannot run; check its links by hand", uid)
            await asyncio.to_thread(self._attachments.remove, owed[0])

    async def unprepare(self, job: Job[Any], record: Record) -> None:
        owed = await asyncio.to_thread(self._attachments.of_claim, record.uid)
        await self._undo(job, record, owed)
        await super().unprepare(job, record)

    async def _undo(self, job: Job[Any], record: Record, owed: Sequence[Attachment]) -> None:
        for attachment in owed:
            allocations = await self._in_turn(job, record, exact=False)
            try:
                changing = replace(attachment, state="changing")
                await asyncio.to_thread(self._attachments.write, changing)
            except OSError as error:  # a full disk must not keep a link in a dying namespace
                log.warning("cannot note that claim %s is being detached: %s", record.title, error)
            sandbox = attachment.sandbox.restore()
            for allocation in reversed(allocations):
                await self._hooks.in_sandbox(job, "detach", allocation, sandbox)
            await asyncio.to_thread(self._attachments.remove, attachment)
            log.info("detached claim %s from pod %s", record.title, sandbox.pod_name)
            self._driver.rescan()

    async def _in_turn(self, job: Job[Any], record: Record, *, exact: bool) -> list[Allocation]:
        """What the hooks are given, once they can run."""
        devices = record.devices
        job.line_up(devices)
        await self._hooks.refuse_stuck(devices)
        configs = await self._configs(job, record, exact=exact)
        await job.reach_the_front()
        requests = (request for request in record.requests if not request.admin_access)
        return [allocation_of(record, each, configs[each.name]) for each in requests]
