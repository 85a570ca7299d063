"""Bring device statuses into claims: those of `prepare`, and later ones of `update_status`."""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable
from typing import NoReturn

from nodeplug._lib.host.backoff import Backoff
from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.status_entries import checked_status
from nodeplug.errors import NodeplugError, with_fix
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims.operations import Claims
from nodeplug.plugin.dra.claims.records import Record
from nodeplug.plugin.dra.claims.store import ClaimStore
from nodeplug.plugin.dra.claims.transitions import with_updates
from nodeplug.plugin.dra.cluster import Cluster

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5
_WRITES_AT_ONCE = 4  # in the background, where they must not crowd out a pod's own requests


class StatusWriter:
    """A status is information, so a failure to write it is logged and holds up no pod.

    An update goes two ways, neither of which waits for the other: to the API server, and into the
    record, from which a repeated prepare would otherwise bring back an older status.
    """

    def __init__(
        self, context: Context, cluster: Cluster, claims: Claims, store: ClaimStore
    ) -> None:
        self._context = context
        self._clock = context.clock
        self._updates = context.status_updates
        self._cluster = cluster
        self._claims = claims
        self._store = store
        self._sending = _Rounds(self._send)
        self._recording = _Rounds(self._record)
        self._background = asyncio.Semaphore(_WRITES_AT_ONCE)
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._told_of_gate = False

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._updates.listen(lambda uid: loop.call_soon_threadsafe(self._updated, uid))
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._sending.run(tasks))
                tasks.create_task(self._recording.run(tasks))
        finally:
            self._updates.listen(None)

    async def write(self, record: Record, deadline: float) -> None:
        """Before the pod starts, unless that takes long."""
        if not any(grant.status for grant in record.grants):
            return
        try:
            async with self._clock.timeout(min(deadline - self._clock.now(), _PATIENCE_SECONDS)):
                await self._until_written(record.uid)
        except TimeoutError:
            _warn(record.title, "the API server is too slow, so it follows later")
            self._sending.ask(record.uid)
        except Exception as error:
            _warn(record.title, error)

    def _updated(self, uid: str) -> None:
        self._sending.ask(uid)
        self._recording.ask(uid)

    async def _send(self, uid: str) -> None:
        async with self._background:
            await self._until_written(uid)

    async def _record(self, uid: str) -> None:
        backoff = Backoff(first=1, last=60)
        while True:
            try:
                return await self._claims.record_statuses(uid)
            except NodeplugError as error:
                log.warning("cannot record the device status of claim %s: %s", uid, error)
                await self._clock.sleep(backoff.pause())

    async def _until_written(self, uid: str) -> None:
        backoff, turn = Backoff(first=0.02, last=10), self._turns.setdefault(uid, asyncio.Lock())
        while True:
            try:
                async with turn:  # or an older status could arrive last
                    return await self._write(uid)
            except ApiError as error:
                if not (error.passing or error.status == 409):
                    raise
                await self._clock.sleep(backoff.pause(error.retry_after))

    async def _write(self, uid: str) -> None:
        from nodeplug.plugin.dra.claims import claim_message  # most drivers report no status

        if not (record := self._wanted(uid)):
            return
        claims = await self._cluster.claims(record.namespace)
        try:
            claim = await claims.get_protobuf(record.name)
            if not (updated := claim_message.with_status(claim, record, self._context.driver.name)):
                return
            stored = await claims.update_protobuf(record.name, updated, subresource="status")
        except ApiError as error:
            if error.status != 404:
                raise
            # It may be the API version that is gone, which `claim` tells apart.
            if await self._cluster.claim(record.namespace, record.name):
                raise ApiError(503, error.message, request=f"claim {record.title}") from None
            return
        if not (claim_message.has_status(stored) or self._told_of_gate):
            self._told_of_gate = True
            fix = "turn on the feature gate DRAResourceClaimDeviceStatus"
            log.warning(with_fix("the API server dropped a claim's device status", fix))

    def _wanted(self, uid: str) -> Record | None:
        """The record as it will be. It is replaced whole, so reading needs no lock."""
        try:
            if not (record := self._store.read(uid)):
                return None  # the claim has been unprepared
        except OSError as error:
            raise NodeplugError(f"cannot read its record: {error}") from None
        for grant in record.grants:
            checked_status("the record's status", grant.name, grant.status)
        return with_updates(record, self._updates.of(uid))


class _Rounds:
    """Runs `work` for a claim after each request, one at a time. Requests in a burst fold."""

    def __init__(self, work: Callable[[str], Awaitable[None]]) -> None:
        self._work = work
        self._asked: dict[str, bool] = {}  # for each claim at work, whether it is due again
        self._new: asyncio.Queue[str] = asyncio.Queue()

    def ask(self, uid: str) -> None:
        if uid not in self._asked:
            self._new.put_nowait(uid)
        self._asked[uid] = True

    async def run(self, tasks: asyncio.TaskGroup) -> NoReturn:
        while True:
            tasks.create_task(self._repeat(await self._new.get()))

    async def _repeat(self, uid: str) -> None:
        while self._asked[uid]:
            self._asked[uid] = False
            try:
                await self._work(uid)
            except Exception as error:  # of this claim alone, so the others go on
                _warn(uid, error)
        del self._asked[uid]


def _warn(claim: str, why: object) -> None:
    unforeseen = isinstance(why, Exception) and not isinstance(why, NodeplugError)
    log.warning("cannot write the device status of claim %s: %s", claim, why, exc_info=unforeseen)
