"""A claim's jobs: which step is due, what it holds, and who may join it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import TypeVar

from msgspec.structs import replace

from nodeplug.host.files import fix_for
from nodeplug.kube.objects import Object
from nodeplug.model.errors import NodeplugError, PrepareError
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims import recovery, transitions
from nodeplug.plugin.dra.claims.config import InvalidConfig
from nodeplug.plugin.dra.claims.device_status import with_updates
from nodeplug.plugin.dra.claims.records import Record, check_uid
from nodeplug.plugin.dra.claims.recovery import Trace
from nodeplug.plugin.dra.claims.specs import SpecFiles
from nodeplug.plugin.dra.claims.steps import Steps
from nodeplug.plugin.dra.claims.store import ClaimStore
from nodeplug.plugin.dra.claims.transitions import Step
from nodeplug.plugin.hooks.jobs import Job, Kind, Overtaken

log = logging.getLogger(__name__)

T = TypeVar("T")


class Claims:
    """Every method raises only NodeplugError. A deadline ends the wait, and never the job."""

    def __init__(self, context: Context, pool: str, store: ClaimStore, specs: SpecFiles) -> None:
        self._context = context
        self._jobs = context.hooks.jobs
        self._pool = pool
        self._store = store
        self._specs = specs
        self.steps = Steps(context, pool, store, specs)
        # A network driver's, with the claim and the deadline. They may raise PrepareError.
        self.before_prepare: Callable[[Object, float], Awaitable[None]] | None = None
        self.after_prepare: Callable[[float], Awaitable[None]] | None = None

    def is_busy(self, uid: str) -> bool:
        return bool(self._jobs.about(("claim", uid)))

    def when_idle(self, uid: str, then: Callable[[], None]) -> bool:
        """If it has a job, call back at its end. Behind that job, a further one would keep the
        kubelet's retry from joining it."""
        if jobs := self._jobs.about(("claim", uid)):
            jobs[-1].at_end.append(then)
        return bool(jobs)

    async def adopt(self, trace: Trace, claim: Object | None, deadline: float) -> None:
        """Rebuild the record of a claim that has none."""
        driver, directory = self._context.driver.name, self._specs.directory

        async def adopt(job: Job[None], record: Record | None) -> None:
            if not record:
                record = recovery.rebuilt(trace, claim, driver, self._pool, self.steps.devices())
                specs = await asyncio.to_thread(recovery.inherited_specs, trace, driver, directory)
                record = await asyncio.to_thread(self._specs.with_own_spec, record)
                boot_id = self._context.boot_id if record.spec else ""
                await self.steps.hold(job, record)
                await self._store.write(replace(record, inherited=specs, boot_id=boot_id))
                log.warning("claim %s had no sound record, and has one now", record.title)

        await self.join(trace.uid, Kind.ADOPT, adopt).result(deadline)
        await self._context.allocations.refresh()

    async def prepare(self, claim: Object, uid: str, deadline: float) -> Record:
        if self.before_prepare:
            await self.before_prepare(claim, deadline)
        results = transitions.our_results(claim, uid, self._context.driver.name)

        async def prepare(job: Job[Record], record: Record | None) -> Record:
            step = transitions.next_step(record, results, self._context.boot_id)
            if not record or step is not Step.RESTORE:
                stale = record if step is Step.REPLACE else None
                await self.steps.hold(job, stale, results)
                if stale:
                    await self.steps.unprepare(job, stale)
                record = await self.steps.prepare(job, claim, None if stale else record)
            self._specs.write(record)
            return record

        ids = [transitions.identities(results)]
        record = await self.join(uid, Kind.PREPARE, prepare, ids=ids).result(deadline)
        if self.after_prepare:
            await self.after_prepare(deadline)
        return record

    async def restore(self, uid: str, deadline: float) -> Record | None:
        """Make sure of the CDI spec, if the claim has been prepared since the last boot."""

        async def restore(job: Job[Record | None], record: Record | None) -> Record | None:
            if not (record and transitions.is_prepared(record, self._context.boot_id)):
                if record and record.spec and record.boot_id == self._context.boot_id:
                    self._specs.write(record)  # a rebuilt one, whose hooks are yet to run again
                return None
            if self._specs.write(record):
                log.info("restored the CDI spec of claim %s", record.title)
            return record

        return await self.join(uid, Kind.RESTORE, restore).result(deadline)

    async def record_statuses(self, uid: str) -> None:
        """Move what `update_status` was given into the record and the metadata files."""

        async def amend(job: Job[None], record: Record | None) -> None:
            statuses = self._context.status_updates.of(uid)
            if record and (updated := with_updates(record, statuses)) != record:
                await self._store.write(record := updated)
            if record and transitions.is_prepared(record, self._context.boot_id):
                self._specs.write(record)
            self._context.status_updates.forget(uid, statuses)

        while self.when_idle(uid, (ended := asyncio.Event()).set):
            await ended.wait()
        await self.join(uid, Kind.UPDATE, amend).result(self._context.dra_deadline())

    async def unprepare(self, uid: str, deadline: float) -> None:
        for job in self._jobs.about(("claim", uid)):
            if job.kind is Kind.PREPARE:
                job.abandon(Overtaken("the claim is being unprepared", "try again"))
        await self.join(uid, Kind.UNPREPARE, self._unprepare_of(uid)).result(deadline)

    async def unprepare_if(
        self, uid: str, verdict: Callable[[Record], Awaitable[bool]], deadline: float
    ) -> None:
        """Nothing can prepare the claim between the verdict and the deed."""

        async def judge(job: Job[None], record: Record | None) -> None:
            if record and await verdict(record):
                await self._unprepare_of(uid)(job, record)

        await self.join(uid, Kind.CLEAN_UP, judge).result(deadline)

    def _unprepare_of(self, uid: str) -> Callable[[Job[None], Record | None], Awaitable[None]]:
        async def unprepare(job: Job[None], record: Record | None) -> None:
            if record:
                await self.steps.hold(job, record)
                await self.steps.unprepare(job, record)
            else:
                self._specs.discard(uid)
                if uid in self._store:  # it is damaged, and nothing else knew of the claim
                    await self._store.remove(uid)

        return unprepare

    def join(
        self,
        uid: str,
        kind: Kind,
        work: Callable[[Job[T], Record | None], Awaitable[T]],
        *,
        ids: Iterable[Hashable] = (),
        allowance: float | None = None,
        urgent: bool = False,
    ) -> Job[T]:
        """`work` gets the record, under a lock on the claim that other instances heed too."""
        check_uid(uid)

        async def with_record(job: Job[T]) -> T:
            await job.hold(("claim", uid))
            try:
                job.at_end.append(await self._store.lock([("claim", uid)]))
                return await work(job, self._store.read(uid))
            except OSError as error:
                what = error.filename or "the claim record or CDI spec"
                directories = f"{self._store.directory} and {self._specs.directory}"
                fix = fix_for(error, f"see that {directories} are writable and have free space")
                raise PrepareError(f"cannot use {what}: {error.strerror}", fix) from None

        return self._jobs.join(
            ("claim", uid),
            kind,
            with_record,
            self._context.driver.timeouts.dra if allowance is None else allowance,
            ids=ids,
            urgent=urgent,
            on_unheard=lambda error: log_failure(kind.value, uid, error),
        )


def log_failure(verb: str, claim: str, error: Exception) -> None:
    if not isinstance(error, NodeplugError):
        log.error("cannot %s claim %s", verb, claim, exc_info=error)
    else:
        shown = "its configuration is invalid" if isinstance(error, InvalidConfig) else error
        log.warning("cannot %s claim %s: %s", verb, claim, shown)
