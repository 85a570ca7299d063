"""A claim's `attach` and `detach`, with what is owed on disk before either runs."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Sequence
from typing import Any

from msgspec.structs import replace

from nodeplug._lib.host.tasks import together
from nodeplug._lib.kube.objects import Object, list_at
from nodeplug.errors import PrepareError
from nodeplug.model import Allocation
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims import transitions
from nodeplug.plugin.dra.claims.operations import Claims
from nodeplug.plugin.dra.claims.records import Record
from nodeplug.plugin.hooks.operations import Kind, Operation, Reservation, Superseded
from nodeplug.plugin.nri.attachments import Attachment, AttachmentStore, StoredSandbox
from nodeplug.plugin.nri.connection import RuntimeConnection
from nodeplug.plugin.nri.driver import Sandbox

log = logging.getLogger(__name__)


class Attacher:
    """It adds two kinds of operation, and has a say before `prepare` and `unprepare`."""

    def __init__(
        self,
        context: Context,
        claims: Claims,
        attachments: AttachmentStore,
        runtime: RuntimeConnection,
    ) -> None:
        self._context = context
        self._claims = claims
        self._attachments = attachments
        self._runtime = runtime
        self._attaching: dict[Operation[bool], str] = {}
        # The sandbox follows `prepare` at once, and a runtime without its plugin starts it anyway.
        claims.before_prepare, claims.after_prepare = self._before_prepare, runtime.wait
        claims.steps.before_unprepare = self._before_unprepare

    async def attach(self, uid: str, sandbox: Sandbox, deadline: float) -> bool:
        """The queue's time counts, and no hook begins after the deadline. False if it was done."""
        clock = self._context.clock
        seconds = deadline - clock.now()
        work = functools.partial(self._attach, sandbox=sandbox)
        operation: Operation[bool] = self._claims.join(
            uid, Kind.ATTACH, work, timeout=seconds, urgent=True
        )
        self._attaching[operation] = sandbox.id
        cancel = clock.call_later(seconds, operation.time_out)
        try:
            return await operation.result_or_nothing(seconds)
        finally:
            cancel()
            del self._attaching[operation]

    def call_off(self, sandbox_id: str) -> None:
        """Begin no further `attach` for it. One that has begun is on disk by now."""
        for operation in [
            operation for operation, its_id in self._attaching.items() if its_id == sandbox_id
        ]:
            operation.give_up(Superseded("the sandbox has stopped"))

    async def detach(self, uid: str, sandbox_id: str, deadline: float, *, urgent: bool) -> None:
        """An urgent operation goes first, but fails rather than wait for a slow hook."""

        async def detach(operation: Operation[None], record: Record | None) -> None:
            await self._detach(operation, uid, record, sandbox_id)

        operation = self._claims.join(uid, Kind.DETACH, detach, ids=[sandbox_id], urgent=urgent)
        await operation.result(deadline)

    async def _before_prepare(self, claim: Object, deadline: float) -> None:
        if any(user.get("resource") != "pods" for user in list_at(claim, "status", "reservedFor")):
            raise PrepareError(
                "the claim is reserved for a group, so its pods cannot be told from others",
                "give each pod a claim of its own, from a ResourceClaimTemplate",
            )
        await self._runtime.wait(deadline)

    async def _attach(
        self, operation: Operation[Any], record: Record | None, sandbox: Sandbox
    ) -> bool:
        """False if that had been done already, as by another instance."""
        if not (record and transitions.is_prepared(record, self._context.boot_id)):
            raise PrepareError("the pod's claim is not prepared", "see the driver's log")
        done = Attachment(1, record.uid, StoredSandbox.of(sandbox), "attached")
        earlier = await asyncio.to_thread(self._attachments.of_claim, record.uid)
        if any(each.sandbox.id == sandbox.id and each.state == "attached" for each in earlier):
            return False
        await self._claims.steps.hold(operation, record)
        await self._undo(
            operation, record, [a for a in earlier if a.sandbox.pod_uid == sandbox.pod_uid]
        )
        async with self._reserve(operation, record, exact=True) as (run, allocations):
            await asyncio.to_thread(self._attachments.write, replace(done, state="changing"))
            await together(run.in_sandbox("attach", each, sandbox) for each in allocations)
        await asyncio.to_thread(self._attachments.write, done)
        log.info("attached claim %s to pod %s", record.title, sandbox.pod_name)
        return True

    async def _detach(
        self, operation: Operation[Any], uid: str, record: Record | None, sandbox_id: str
    ) -> None:
        owed = await asyncio.to_thread(self._attachments.of_claim, uid)
        owed = [attachment for attachment in owed if attachment.sandbox.id == sandbox_id]
        if record and owed:
            await self._claims.steps.hold(operation, record)
            await self._undo(operation, record, owed)
        elif owed:  # its record has been set aside
            log.error("claim %s has no record, so detach cannot run; check its links by hand", uid)
            await asyncio.to_thread(self._attachments.remove, owed[0])

    async def _before_unprepare(self, operation: Operation[Any], record: Record) -> None:
        owed = await asyncio.to_thread(self._attachments.of_claim, record.uid)
        await self._undo(operation, record, owed)

    async def _undo(
        self, operation: Operation[Any], record: Record, owed: Sequence[Attachment]
    ) -> None:
        for attachment in owed:
            sandbox = attachment.sandbox.restore()
            async with self._reserve(operation, record, exact=False, more=True) as (
                run,
                allocations,
            ):
                try:
                    changing = replace(attachment, state="changing")
                    await asyncio.to_thread(self._attachments.write, changing)
                except OSError as error:  # a full disk must not keep a link in a dying namespace
                    title = record.title
                    log.warning("cannot note that claim %s is being detached: %s", title, error)
                for allocation in reversed(allocations):
                    await run.in_sandbox("detach", allocation, sandbox)
            await asyncio.to_thread(self._attachments.remove, attachment)
            log.info("detached claim %s from pod %s", record.title, sandbox.pod_name)
            self._context.driver.rescan()

    @contextlib.asynccontextmanager
    async def _reserve(
        self, operation: Operation[Any], record: Record, *, exact: bool, more: bool = False
    ) -> AsyncIterator[tuple[Reservation, list[Allocation]]]:
        """With what the hooks are given, which is parsed while the operation queues."""
        hooks, allocations = self._context.hooks, list[Allocation]()

        async def parse() -> None:
            allocations.extend(await self._claims.steps.allocations(operation, record, exact=exact))

        async with hooks.reserve(operation, record.devices, meanwhile=parse, more=more) as run:
            yield run, allocations
