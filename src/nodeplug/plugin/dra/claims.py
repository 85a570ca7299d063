"""Carry out a claim's transitions: its record, the hooks and its CDI spec, in a safe order."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from nodeplug.cdi.spec import parse_name
from nodeplug.kube.conversion import Object
from nodeplug.model.allocation import NO_EDITS, Allocation, Edits
from nodeplug.model.devices import Device
from nodeplug.model.errors import DriverError, PrepareError
from nodeplug.model.names import full_name
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra import transitions
from nodeplug.plugin.dra.config import ConfigSchema, InvalidConfig
from nodeplug.plugin.dra.device_status import checked_status
from nodeplug.plugin.dra.pool import devices_by_name
from nodeplug.plugin.dra.records import Record, Request, check_uid, copied
from nodeplug.plugin.dra.specs import SpecFiles
from nodeplug.plugin.dra.store import ClaimStore
from nodeplug.plugin.dra.transitions import Step
from nodeplug.plugin.driver import defines
from nodeplug.plugin.metrics import ALLOCATIONS
from nodeplug.plugin.snapshot import Snapshot

log = logging.getLogger(__name__)


class Claims:
    """Every method raises only NodeplugError. Claims that share no device proceed side by side."""

    def __init__(self, context: Context, pool: str, store: ClaimStore, specs: SpecFiles) -> None:
        self._context = context
        self._driver = context.driver
        self._pool = pool
        self._store = store
        self._specs = specs
        self._schema = ConfigSchema(self._driver.Config)
        self._locks = weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        self._named: tuple[Snapshot, Mapping[str, Device]] | None = None

    async def prepare(self, claim: Object, uid: str, deadline: float) -> Record:
        results = transitions.our_results(claim, uid, self._driver.name)
        async with self._claim(uid, deadline) as record:
            step = transitions.next_step(record, results, self._context.boot_id)
            if record and step is Step.REPLACE:
                await self._unprepare(record, deadline)
                record = None
            if not record or step is Step.PREPARE:
                record = await self._prepare(claim, record, deadline)
            self._specs.write(record)
            return record

    async def restore(self, uid: str, deadline: float) -> Record | None:
        """Make sure of the CDI spec, if the claim has been prepared since the last boot."""
        async with self._claim(uid, deadline) as record:
            if not (record and transitions.is_prepared(record, self._context.boot_id)):
                return None
            if self._specs.write(record):
                log.info("restored the CDI spec of claim %s", record.title)
            return record

    async def unprepare(self, uid: str, deadline: float) -> None:
        async with self._claim(uid, deadline) as record:
            if record:
                await self._unprepare(record, deadline)
            else:  # its record may have been set aside
                self._specs.remove(uid)

    async def unprepare_if(
        self, uid: str, verdict: Callable[[Record], Awaitable[bool]], deadline: float
    ) -> None:
        """Nothing can prepare the claim between the verdict and the deed."""
        async with self._claim(uid, deadline) as record:
            if record and await verdict(record):
                await self._unprepare(record, deadline)

    async def _prepare(self, claim: Object, previous: Record | None, deadline: float) -> Record:
        context, hooks = self._context, self._context.hooks
        record = transitions.begin(
            claim, self._driver.name, self._pool, self._devices(), context.boot_id
        )
        allocations = [await self._allocation(record, r, deadline) for r in record.requests]
        async with self._holding("device", record.held, deadline):
            others = self._store.holders(record.held, besides=record.uid)
            record = transitions.admit(record, previous, others)
            if any(defines(self._driver, hook) for hook in ("reset", "prepare")):
                await self._store.write(record)
            if defines(self._driver, "reset"):
                for name, device in record.held_devices.items():
                    if name not in record.clean:
                        await hooks.reset(device.restore(), deadline)
                        record = transitions.cleaned(record, name)
                        await self._store.write(record)
            edits = [
                NO_EDITS if request.admin_access else await hooks.prepare(allocation, deadline)
                for request, allocation in zip(record.requests, allocations, strict=True)
            ]
            requests = list(map(_with_status, record.requests, edits))
            record = transitions.finish(record, *self._specs.build(record.uid, requests, edits))
            await self._store.write(record)
        for request in record.requests:
            for name in {grant.device.resource for grant in request.grants}:
                context.metrics.add(ALLOCATIONS, full_name(name, self._driver.name))
        log.info("prepared claim %s: %s", record.title, _summary(record))
        return record

    async def _unprepare(self, record: Record, deadline: float) -> None:
        async with self._holding("device", record.held, deadline):
            undoing = defines(self._driver, "unprepare")
            if undoing and record.state == "prepared":
                with contextlib.suppress(OSError):  # a full disk must not keep pods from ending
                    await self._store.write(transitions.undo(record))
            self._specs.remove(record.uid)
            for request in reversed(record.requests):
                if undoing and not request.admin_access:
                    allocation = await self._allocation(record, request, deadline, exact=False)
                    await self._context.hooks.unprepare(allocation, deadline)
            await self._store.remove(record)
        log.info("unprepared claim %s: %s", record.title, _summary(record))

    async def _allocation(
        self, record: Record, request: Request, deadline: float, *, exact: bool = True
    ) -> Allocation:
        async def parse(parameters: Object | None, whose: str) -> Any:
            if parameters is None:
                return None
            try:
                return await self._context.hooks.run(
                    "Config", lambda: self._schema.parse(parameters, whose, exact=exact), deadline
                )
            except InvalidConfig:
                if exact:
                    raise
                # Config has changed since the claim was prepared, and its pod must still end.
                log.warning("claim %s is unprepared without its configuration", record.title)
                return None

        return Allocation(
            f"{record.uid}-{request.name}",
            "dra",
            tuple(grant.device.restore() for grant in request.grants),
            request=request.name,
            config=await parse(request.config, f"request {request.name}"),
            class_config=await parse(request.class_config, f"the class of request {request.name}"),
            claim=copied(record.claim),
            results=tuple(copied(grant.result) for grant in request.grants),
        )

    def _devices(self) -> Mapping[str, Device]:
        snapshot = self._context.inventory.current
        if self._named is None or self._named[0] is not snapshot:
            self._named = snapshot, devices_by_name(snapshot)
        return self._named[1]

    @contextlib.asynccontextmanager
    async def _claim(self, uid: str, deadline: float) -> AsyncIterator[Record | None]:
        check_uid(uid)
        try:
            async with self._holding("claim", [uid], deadline) as stack:
                await self._wait_for(stack, self._store.locked(), deadline)
                yield self._store.read(uid)
        except OSError as error:
            raise PrepareError(
                f"cannot use {error.filename or 'the claim record or CDI spec'}: {error.strerror}",
                f"see that {self._store.directory} and {self._specs.directory} are writable "
                "and have free space",
            ) from None

    @contextlib.asynccontextmanager
    async def _holding(
        self, kind: str, names: Iterable[str], deadline: float
    ) -> AsyncIterator[contextlib.AsyncExitStack]:
        """Always a claim first and then devices in order, so that there is no deadlock."""
        locks = [self._locks.setdefault((kind, name), asyncio.Lock()) for name in sorted(names)]
        async with contextlib.AsyncExitStack() as stack:
            for lock in locks:
                await self._wait_for(stack, lock, deadline)
            yield stack

    async def _wait_for(
        self,
        stack: contextlib.AsyncExitStack,
        lock: contextlib.AbstractAsyncContextManager[None],
        deadline: float,
    ) -> None:
        clock = self._context.clock
        try:
            async with clock.timeout(deadline - clock.now()):
                await stack.enter_async_context(lock)
        except TimeoutError:
            raise PrepareError(
                "timed out waiting for another call, of this or another instance of the driver",
                "see the driver's log for a slow hook",
            ) from None


def _with_status(request: Request, edits: Edits) -> Request:
    """Also refuses edits that DRA cannot express."""
    if edits.annotations:
        raise DriverError(
            "the prepare hook returned annotations, which DRA cannot pass to a container",
            'return them only if allocation.api == "device-plugin"',
        )
    for name in edits.cdi_devices:
        parse_name(name)
    if strangers := edits.status.keys() - {grant.device.id for grant in request.grants}:
        raise DriverError(
            f"Edits.status names {min(strangers)!r}, which is not a device of the allocation",
            "key it by the IDs of allocation.devices",
        )
    statuses = {key: checked_status(key, status) for key, status in edits.status.items()}
    grants = [replace(g, status=statuses.get(g.device.id, {})) for g in request.grants]
    return replace(request, grants=grants)


def _summary(record: Record) -> str:
    return ", ".join(grant.name for request in record.requests for grant in request.grants)
