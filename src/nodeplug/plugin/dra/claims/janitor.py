"""Repairs that the kubelet never asks for: lost records and specs, and claims that it forgot."""

import asyncio
import contextlib
import logging
import os
import random
from dataclasses import replace
from typing import NoReturn

from nodeplug._lib.host.events import Removals
from nodeplug._lib.kube.errors import ApiError
from nodeplug.errors import NodeplugError
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims.operations import Claims
from nodeplug.plugin.dra.claims.records import Record
from nodeplug.plugin.dra.claims.specs import SpecFiles
from nodeplug.plugin.dra.claims.store import ClaimStore
from nodeplug.plugin.dra.claims.transitions import is_current, trimmed
from nodeplug.plugin.dra.cluster import Cluster

log = logging.getLogger(__name__)

_ROUND_SECONDS = 10
_SWEEP_SECONDS = (1800, 3600)
_CLAIMS_PER_ROUND = 20
# A force-deleted pod outlives its claim. The kubelet unprepares it within about a minute.
_GRACE_SECONDS = 180


async def still_runs(context: Context, record: Record) -> bool:
    """Whether one of the claim's pods has a running container. Only the runtime can tell."""
    return bool(record.pods) and not record.pods.isdisjoint(await context.runtime.running() or ())


class Janitor:
    def __init__(
        self,
        context: Context,
        cluster: Cluster,
        claims: Claims,
        store: ClaimStore,
        specs: SpecFiles,
    ) -> None:
        self._context = context
        self._clock = context.clock
        self._cluster = cluster
        self._claims = claims
        self._store = store
        self._specs = specs
        self._removed: asyncio.Queue[str] = asyncio.Queue()
        self._without_spec: set[tuple[str, int]] = set()
        self._due: dict[str, float] = {}  # when to look whether each record's claim still exists
        self._gone_since: dict[str, float] = {}

    async def run(self) -> None:
        with contextlib.closing(Removals(self._specs.directory, self._removed.put_nowait)) as watch:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._restore_removed_specs())
                await self._make_rounds(watch)

    async def _restore_removed_specs(self) -> NoReturn:
        while True:
            uid = self._specs.uid_of(await self._removed.get())
            if uid and os.path.exists(self._store.path(uid)):
                await self._restore(uid)

    async def _make_rounds(self, watch: Removals) -> NoReturn:
        first = True
        while True:
            watch.renew()
            try:
                await asyncio.to_thread(self._store.remove_drafts)
                with contextlib.suppress(NodeplugError):  # its pod's next call reports it
                    await self.adopt_all(self._context.dra_deadline())
                uids = [record.uid for record in await asyncio.to_thread(self._store.records)]
                await self._restore_specs(uids, every=first)
                await self._sweep(uids, at_once=first)
            except OSError as error:  # there is no directory before the first claim
                log.debug("cannot look through the claim records: %s", error)
            first = False
            await self._clock.sleep(_ROUND_SECONDS)

    async def adopt_all(self, deadline: float) -> None:
        """Give a record to each claim that lacks one, as soon as its UID is known."""
        for trace in self._context.allocations.unrecorded:
            claim = None
            with contextlib.suppress(ApiError):  # the trace alone will do
                claim = (
                    await self._cluster.claim(trace.namespace, trace.name) if trace.name else None
                )
            if claim and not trace.uid:
                trace = replace(trace, uid=claim["metadata"]["uid"])
            if trace.uid:
                own = claim and trimmed(claim, self._context.driver.name)
                await self._claims.adopt(trace, own, deadline)

    async def is_leaving(self, uid: str, deadline: float) -> bool:
        """Whether a record's claim is gone. If it is gone for good, this unprepares it."""
        leaving = True

        async def gone_for_good(record: Record) -> bool:
            nonlocal leaving
            # Without a name there is no asking, and the kubelet will unprepare it.
            claim = record.name and await self._cluster.claim(record.namespace, record.name)
            if not record.name or is_current(record, claim or None, self._context.driver.name):
                leaving = False
                self._gone_since.pop(uid, None)
                return False
            since = self._gone_since.setdefault(uid, self._clock.now())
            self._due[uid] = since + _GRACE_SECONDS
            # No container outlives a reboot.
            is_of_this_boot = record.boot_id in (self._context.boot_id, "")
            if is_of_this_boot and self._clock.now() < self._due[uid]:
                return False
            if await still_runs(self._context, record):
                self._due[uid] = self._clock.now() + _ROUND_SECONDS
                return False
            log.warning("claim %s is gone, and the kubelet never unprepared it", record.title)
            return True

        await self._claims.unprepare_if(uid, gone_for_good, deadline)
        return leaving

    async def _restore_specs(self, uids: list[str], *, every: bool) -> None:
        present = await asyncio.to_thread(self._specs.file_names) if uids else set()
        before, self._without_spec = self._without_spec, set()
        for uid in uids:
            if every or self._specs.file_name(uid) not in present:
                with contextlib.suppress(FileNotFoundError):
                    revision = (uid, self._store.path(uid).stat().st_mtime_ns)
                    if revision in before or not await self._restore(uid):
                        self._without_spec.add(revision)  # so it is not read in every round

    async def _restore(self, uid: str) -> bool:
        """False if the claim turns out to need no spec."""
        await asyncio.sleep(0)  # there may be a thousand, and none need wait for anything
        if self._claims.is_busy(uid):  # its operation may take minutes, and others need their specs
            return True
        try:
            record = await self._claims.restore(uid, self._context.dra_deadline())
        except NodeplugError as error:
            log.warning("cannot restore the CDI spec of claim %s: %s", uid, error)
            return True
        return bool(record and record.spec)

    async def _sweep(self, uids: list[str], *, at_once: bool) -> None:
        now = self._clock.now()
        self._due = {u: self._due.get(u, now if at_once else self._next_sweep()) for u in uids}
        self._gone_since = {u: since for u, since in self._gone_since.items() if u in self._due}
        due = sorted((when, uid) for uid, when in self._due.items() if when <= now)
        due = [(when, uid) for when, uid in due if not self._claims.is_busy(uid)]
        for _, uid in due[:_CLAIMS_PER_ROUND]:
            self._due[uid] = self._next_sweep()
            try:
                await self.is_leaving(uid, self._context.dra_deadline())
            except NodeplugError as error:
                log.warning("cannot check or clean up the record of claim %s: %s", uid, error)
                self._due[uid] = self._clock.now() + _GRACE_SECONDS
                return

    def _next_sweep(self) -> float:
        return self._clock.now() + random.uniform(*_SWEEP_SECONDS)
