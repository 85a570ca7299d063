"""A claim's operations: which step is due, who may join it, and what it does in a crash-safe order.

`Claims` locks a claim and reads its record. `Steps` follows the pure `transitions`: the record is
on disk before any hook, each success is recorded, and the CDI spec is written from the record.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from typing import Any, NoReturn, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace

from nodeplug._lib.cdi.spec import parse_name
from nodeplug._lib.host.files import fix_for
from nodeplug._lib.host.tasks import together
from nodeplug._lib.kube.objects import Object
from nodeplug._lib.kube.status_entries import checked_statuses
from nodeplug._names import dra_name, full_name
from nodeplug.driver import defines
from nodeplug.errors import DriverError, NodeplugError, PrepareError
from nodeplug.model import NO_EDITS, Allocation, Device, Edits
from nodeplug.plugin.advertised import InUse, unenforced_taint
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims import recovery, transitions
from nodeplug.plugin.dra.claims.config import ConfigSchema, InvalidConfig
from nodeplug.plugin.dra.claims.records import (
    NO_CONFIG,
    Record,
    StoredRequest,
    allocation_of,
    check_uid,
)
from nodeplug.plugin.dra.claims.recovery import Trace
from nodeplug.plugin.dra.claims.specs import SpecFiles, refuse_collisions_of
from nodeplug.plugin.dra.claims.store import ClaimStore
from nodeplug.plugin.dra.claims.transitions import Step, with_updates
from nodeplug.plugin.dra.slices.pool import devices_by_name
from nodeplug.plugin.hooks.operations import Kind, Operation, Reservation, Superseded
from nodeplug.plugin.hooks.quarantine import Quarantined
from nodeplug.plugin.hooks.runner import HookCall
from nodeplug.plugin.observe.metrics import ALLOCATIONS
from nodeplug.plugin.snapshot import Snapshot

log = logging.getLogger(__name__)

T = TypeVar("T")


class Claims:
    """Every method raises only NodeplugError. A deadline ends the wait, and never the operation."""

    def __init__(self, context: Context, pool: str, store: ClaimStore, specs: SpecFiles) -> None:
        self._context = context
        self._operations = context.hooks.operations
        self._pool = pool
        self._store = store
        self._specs = specs
        self.steps = Steps(context, pool, store, specs)
        # A network driver's, with the claim and the deadline. They may raise PrepareError.
        self.before_prepare: Callable[[Object, float], Awaitable[None]] | None = None
        self.after_prepare: Callable[[float], Awaitable[None]] | None = None

    def is_busy(self, uid: str) -> bool:
        return bool(self._operations.about(("claim", uid)))

    def when_idle(self, uid: str, then: Callable[[], None]) -> bool:
        """If it has an operation, call back at its end. Behind it, a further one would keep
        the kubelet's retry from joining it."""
        if operations := self._operations.about(("claim", uid)):
            operations[-1].at_end.append(then)
        return bool(operations)

    async def adopt(self, trace: Trace, claim: Object | None, deadline: float) -> None:
        """Rebuild the record of a claim that has none."""
        driver, directory = self._context.driver.name, self._specs.directory

        async def adopt(operation: Operation[None], record: Record | None) -> None:
            if not record:
                record = recovery.rebuilt(trace, claim, driver, self._pool, self.steps.devices())
                specs = await asyncio.to_thread(recovery.inherited_specs, trace, driver, directory)
                record = await asyncio.to_thread(self._specs.with_own_spec, record)
                boot_id = self._context.boot_id if record.spec else ""
                await self.steps.hold(operation, record)
                await self._store.write(replace(record, inherited=specs, boot_id=boot_id))
                log.warning("claim %s had no sound record, and has one now", record.title)

        await self.join(trace.uid, Kind.ADOPT, adopt).result(deadline)
        await self._context.allocations.refresh()

    async def prepare(self, claim: Object, uid: str, deadline: float) -> Record:
        if self.before_prepare:
            await self.before_prepare(claim, deadline)
        results = transitions.our_results(claim, uid, self._context.driver.name)

        async def prepare(operation: Operation[Record], record: Record | None) -> Record:
            step = transitions.next_step(record, results, self._context.boot_id)
            if not record or step is not Step.RESTORE:
                stale = record if step is Step.REPLACE else None
                await self.steps.hold(operation, stale, results)
                if stale:
                    await self.steps.unprepare(operation, stale)
                record = await self.steps.prepare(operation, claim, None if stale else record)
            self._specs.write(record)
            return record

        ids = [transitions.identities(results)]
        record = await self.join(uid, Kind.PREPARE, prepare, ids=ids).result(deadline)
        if self.after_prepare:
            await self.after_prepare(deadline)
        return record

    async def restore(self, uid: str, deadline: float) -> Record | None:
        """Make sure of the CDI spec, if the claim has been prepared since the last boot."""

        async def restore(
            operation: Operation[Record | None], record: Record | None
        ) -> Record | None:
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

        async def amend(operation: Operation[None], record: Record | None) -> None:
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
        for operation in self._operations.about(("claim", uid)):
            if operation.kind is Kind.PREPARE:
                operation.abandon(Superseded("the claim is being unprepared", "try again"))
        await self.join(uid, Kind.UNPREPARE, self._unprepare_of(uid)).result(deadline)

    async def unprepare_if(
        self, uid: str, verdict: Callable[[Record], Awaitable[bool]], deadline: float
    ) -> None:
        """Nothing can prepare the claim between the verdict and the deed."""

        async def judge(operation: Operation[None], record: Record | None) -> None:
            if record and await verdict(record):
                await self._unprepare_of(uid)(operation, record)

        await self.join(uid, Kind.CLEAN_UP, judge).result(deadline)

    def _unprepare_of(
        self, uid: str
    ) -> Callable[[Operation[None], Record | None], Awaitable[None]]:
        async def unprepare(operation: Operation[None], record: Record | None) -> None:
            if record:
                await self.steps.hold(operation, record)
                await self.steps.unprepare(operation, record)
            else:
                self._specs.discard(uid)
                if uid in self._store:  # it is damaged, and nothing else knew of the claim
                    await self._store.remove(uid)

        return unprepare

    def join(
        self,
        uid: str,
        kind: Kind,
        work: Callable[[Operation[T], Record | None], Awaitable[T]],
        *,
        ids: Iterable[Hashable] = (),
        timeout: float | None = None,
        urgent: bool = False,
    ) -> Operation[T]:
        """`work` gets the record, under a lock on the claim that other instances heed too."""
        check_uid(uid)

        async def with_record(operation: Operation[T]) -> T:
            await operation.hold(("claim", uid))
            try:
                operation.at_end.append(await self._store.lock([("claim", uid)]))
                return await work(operation, self._store.read(uid))
            except OSError as error:
                what = error.filename or "the claim record or CDI spec"
                directories = f"{self._store.directory} and {self._specs.directory}"
                fix = fix_for(error, f"see that {directories} are writable and have free space")
                raise PrepareError(f"cannot use {what}: {error.strerror}", fix) from None

        return self._operations.join(
            ("claim", uid),
            kind,
            with_record,
            self._context.driver.timeouts.dra if timeout is None else timeout,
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


_Configs: TypeAlias = Mapping[str, tuple[Any, Any]]  # by request: the claim's and the class's


class Steps:
    """The operation must have the claim and the store's lock. Raises NodeplugError or OSError."""

    def __init__(self, context: Context, pool: str, store: ClaimStore, specs: SpecFiles) -> None:
        self._context = context
        self._driver = context.driver
        self._hooks = context.hooks
        self._pool = pool
        self._store = store
        self._specs = specs
        self._schema = ConfigSchema(self._driver.Config)
        self.before_unprepare: Callable[[Operation[Any], Record], Awaitable[None]] | None = None
        self._named: tuple[Snapshot, Mapping[str, Device]] | None = None

    async def hold(
        self, operation: Operation[Any], record: Record | None, results: Iterable[Object] = ()
    ) -> None:
        """Those of a record and of new results together, as two waits could deadlock."""
        names = {result["device"] for result in results if not result.get("adminAccess")}
        offered = self.devices()
        devices = [offered[name] for name in names if name in offered]
        if record:
            names |= record.held
            devices += record.devices
        await operation.hold(*(("pool", name) for name in names), devices=devices)
        keys = [
            *(("pool", name) for name in names),
            *self._hooks.operations.conflicts.conflict_keys(devices),
        ]
        operation.at_end.append(await self._store.lock(keys))

    async def prepare(
        self, operation: Operation[Any], claim: Object, previous: Record | None
    ) -> Record:
        seen, record = self.devices(), self._begin(claim, previous)
        configs = await self._configs(operation, record)
        await self._context.allocations.catch_up()
        is_on_disk = has_begun = False

        async def write_ahead() -> None:
            """Before any hook, so that `unprepare` is owed even after a crash."""
            nonlocal record, is_on_disk
            await self._store.write(record := self._admit(record, previous))
            is_on_disk = True

        hooked = record.held and any(defines(self._driver, hook) for hook in ("reset", "prepare"))
        devices, meanwhile = (record.devices, write_ahead) if hooked else ((), None)
        try:
            async with self._hooks.reserve(operation, devices, meanwhile=meanwhile) as run:
                if hooked and self.devices() is not seen:  # the wait may have outlasted a replug
                    record = self._begin(claim, previous)
                    await write_ahead()
                has_begun = True
                record = await self._run_hooks(run, record, configs)
        except PrepareError:
            if is_on_disk and not (has_begun or previous):  # no unprepare is owed
                await self._store.remove(record.uid)
            raise
        refuse_collisions_of(record)
        record = record if is_on_disk else self._admit(record, previous)
        record = self._specs.with_joined_variables(record)
        record = transitions.finish(record, self._specs.spec_of(record.requests))
        await self._store.write(record)
        if any(grant.origins for grant in record.grants):  # so that the first spec is guarded
            await self._context.allocations.refresh()
        for request in record.requests:
            for name in {grant.device.resource for grant in request.grants}:
                self._context.metrics.add(ALLOCATIONS, full_name(name, self._driver.name))
        log.info("prepared claim %s: %s", record.title, _summary(record))
        return record

    async def unprepare(self, operation: Operation[Any], record: Record) -> None:
        if self.before_unprepare:
            await self.before_unprepare(operation, record)
        requests = [r for r in reversed(record.requests) if not r.admin_access]
        undoing = requests and defines(self._driver, "unprepare") and await self._is_owed(record)
        allocations: list[Allocation] = []

        async def withdraw() -> None:
            if undoing and (undone := transitions.undo(record)) != record:
                with contextlib.suppress(OSError):  # a full disk must not keep pods from ending
                    await self._store.write(undone)
            self._specs.discard(record.uid, record.inherited)
            if undoing:
                allocations.extend(reversed(await self.allocations(operation, record, exact=False)))

        devices = record.devices if undoing else ()
        async with self._hooks.reserve(operation, devices, meanwhile=withdraw) as run:
            await together(map(run.unprepare, allocations))
        await self._store.remove(record.uid)
        log.info("unprepared claim %s: %s", record.title, _summary(record))

    async def allocations(
        self, operation: Operation[Any], record: Record, *, exact: bool
    ) -> list[Allocation]:
        """What the hooks are given for a claim that has been prepared."""
        configs = await self._configs(operation, record, exact=exact)
        requests = (request for request in record.requests if not request.admin_access)
        return [allocation_of(record, each, configs[each.name]) for each in requests]

    async def _is_owed(self, record: Record) -> bool:
        """A pod whose `reset` hung was never prepared, and need not wait for its device."""
        try:
            await self._hooks.refuse_quarantined(record.devices)
        except Quarantined:
            if defines(self._driver, "reset") and record.held - set(record.clean):
                return False
            raise
        return True

    async def _run_hooks(self, run: Reservation, record: Record, configs: _Configs) -> Record:
        """Each success is recorded at once. The last is left to the caller's own write."""
        writing = asyncio.Lock()

        async def save() -> None:
            async with writing:  # so that the newest record is the last one written
                await self._store.write(record)

        async def reset(name: str) -> None:
            nonlocal record
            await run.reset(record.held_devices[name].restore(), "dra")
            record = transitions.cleaned(record, name)
            await save()

        async def prepare(request: StoredRequest) -> None:
            nonlocal record
            hooked = defines(self._driver, "prepare") and not request.admin_access
            edits = NO_EDITS
            if hooked:
                allocation = allocation_of(record, request, configs[request.name])
                edits = await run.prepare(allocation)
            request = await self._specs.fill_in(record, _with_status(request, edits), edits)
            if edits.status and (updates := self._context.status_updates).of(record.uid):
                updates.add(allocation, edits.status)  # which is newer than they are
            if len(record.requests) > 1:  # or edits that no runtime takes would count as progress
                self._specs.spec_of([request])
            record = transitions.served(record, request)
            if hooked and transitions.unserved(record):
                await save()

        if defines(self._driver, "reset"):
            await together(reset(n) for n in record.held_devices if n not in record.clean)
        await together(map(prepare, transitions.unserved(record)))
        return record

    def _begin(self, claim: Object, previous: Record | None) -> Record:
        record = transitions.begin(
            claim,
            self._driver.name,
            self._pool,
            self.devices(),
            self._context.boot_id,
            self._schema.tag_field,
        )
        for offer in self._context.inventory.found.offers("dra"):
            for grant in record.grants if offer.unusable else ():
                if reason := offer.unusable.get(grant.device.id):
                    raise PrepareError(f"device {grant.name}: {reason.cause}", reason.fix)
        return transitions.resume(record, previous)

    def _admit(self, record: Record, previous: Record | None) -> Record:
        """No other claim can come between this and a `write` that follows at once."""
        others = self._store.related(record)
        record = transitions.admit(record, previous, others)
        if previous:  # it has its devices already
            return record
        allocations, inventory = self._context.allocations, self._context.inventory
        snapshot, holders, devices = inventory.found, allocations.current, record.devices
        in_use = InUse(allocations.beside(record, others), snapshot, holders, self._hooks.state())
        for device in devices:
            offer = snapshot.offer_of(device, self._driver.name)
            conflict = in_use.conflict(offer, device, pods=record.pods, beside=devices)
            if reason := holders.unknown or (conflict and conflict.reason):
                rivals = (r for r in (conflict.rivals if conflict else ()) if r.ours and r.served)
                claims = [r.holder.removeprefix("claim ") for r in rivals if r.api == "dra"]
                cause = reason._replace(cause=f"is not free: {reason.cause}")
                raise transitions.Held(dra_name(device.id), cause, claims)
            if reason := unenforced_taint(device, "dra", inventory.features):
                raise PrepareError(f"device {dra_name(device.id)}: {reason.cause}", reason.fix)
        return record

    async def _configs(
        self, operation: Operation[Any], record: Record, *, exact: bool = True
    ) -> _Configs:
        """In a turn of their own, because a `__post_init__` is the author's code."""

        def parse(parameters: msgspec.Raw, whose: str) -> Any:
            try:
                return self._schema.parse(parameters, whose, exact=exact)
            except InvalidConfig:
                if exact:
                    raise
                # Config has changed since the claim was prepared, and its pod must still end.
                log.warning("claim %s is unprepared without its configuration", record.title)
                return None

        def parse_all(finish: object) -> _Configs:
            return {
                r.name: (
                    parse(r.config, f"request {r.name}"),
                    parse(r.class_config, f"the class of request {r.name}"),
                )
                for r in record.requests
            }

        if all(r.config == r.class_config == NO_CONFIG for r in record.requests):
            return dict.fromkeys((r.name for r in record.requests), (None, None))
        return await operation.run(HookCall("Config", parse_all))

    def devices(self) -> Mapping[str, Device]:
        snapshot = self._context.inventory.found
        if self._named is None or self._named[0] is not snapshot:
            self._named = snapshot, devices_by_name(snapshot)
        return self._named[1]


def _with_status(request: StoredRequest, edits: Edits) -> StoredRequest:
    """Also refuses edits that DRA cannot express."""
    if edits.annotations:
        raise DriverError(
            "the prepare hook returned annotations, which DRA cannot pass to a container",
            'return them only if allocation.api == "device-plugin"',
        )
    for name in edits.cdi_devices:
        parse_name(name)
    ids = [grant.device.id for grant in request.grants]
    checked = checked_statuses("Edits.status", edits.status, ids)
    statuses = {key: {k: v for k, v in status.items() if v} for key, status in checked.items()}
    grants = [replace(g, status=statuses.get(g.device.id, {})) for g in request.grants]
    return replace(request, grants=grants)


def _summary(record: Record) -> str:
    return ", ".join(grant.name for grant in record.grants)


_RETRY_SECONDS = 2


async def follow_spec_updates(context: Context, claims: Claims) -> NoReturn:
    allocations, changed = context.allocations, asyncio.Event()
    allocations.on_spec_updates = changed.set
    written: dict[str, object] = {}
    failed: set[str] = set()
    while True:
        changed.clear()
        wanted = allocations.spec_updates
        for uid in [u for u in {*written, *wanted} if written.get(u) != wanted.get(u)]:
            try:
                if claims.when_idle(uid, changed.set):
                    written[uid] = object()  # its operation may write updates that do not last
                    continue
                if uid in allocations.claims:
                    await claims.restore(uid, context.dra_deadline())
            except NodeplugError as error:
                if uid not in failed:
                    log.error("claim %s may still get its device's old node: %s", uid, error)
                failed.add(uid)
            else:
                failed.discard(uid)
                written[uid] = wanted.get(uid)
        written = {uid: each for uid, each in written.items() if each}
        failed &= {*written, *wanted}
        await context.clock.wait(changed, _RETRY_SECONDS if failed else None)
