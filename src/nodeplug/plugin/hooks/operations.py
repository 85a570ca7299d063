"""Operations: all the hook work of one step, as a task of the plugin that a caller only waits for.

So a caller that leaves releases nothing and loses nothing. The rest of the plugin needs two things.
`Operations.join` is single flight: the kubelet's retry finds what its first call began.
`Hooks.reserve` is a lock on devices, inside which an operation runs its hooks. The pure `scheduler`
decides who goes next.
"""

import asyncio
import contextlib
import enum
import functools
import inspect
import logging
import threading
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Mapping,
    Sequence,
)
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

from nodeplug._lib.host.backoff import Backoff
from nodeplug._lib.host.clock import Clock
from nodeplug.driver import Driver, Timeouts, defines
from nodeplug.errors import (
    DriverError,
    NodeplugError,
    PrepareError,
    Reason,
    ServeError,
    TemporaryError,
)
from nodeplug.model import NO_EDITS, Allocation, Api, Device, Edits
from nodeplug.plugin.advertised import HookState
from nodeplug.plugin.hooks.quarantine import Quarantine
from nodeplug.plugin.hooks.runner import (
    GIVE_TIMEOUTS,
    Finish,
    HookCall,
    HookCrashed,
    HookLoop,
    HookRunner,
    HookTimeout,
    describe,
)
from nodeplug.plugin.hooks.scheduler import ConflictKeys, HookScheduler, QueueEntry, Slot
from nodeplug.plugin.observe.metrics import HOOK_SECONDS, QUEUED_JOBS, Metrics

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")


_FIRST_RETRY = 0.05
_LAST_RETRY = 2.0


class Kind(enum.Enum):
    """What an operation is for. The value is its verb in the log."""

    HOOK = "run"  # one hook on no device, such as `discover`
    ALLOCATE = "allocate"
    RESET = "reset"
    ADOPT = "adopt"
    PREPARE = "prepare"
    RESTORE = "restore"
    UPDATE = "update"
    UNPREPARE = "unprepare"
    CLEAN_UP = "clean up"
    ATTACH = "attach"
    DETACH = "detach"


# The kubelet repeats no Allocate, an attach ends with its caller, and the others act on what was
# true when they were asked for.
_NEVER_JOINED = {Kind.HOOK, Kind.ALLOCATE, Kind.ATTACH, Kind.UPDATE, Kind.CLEAN_UP}


class Superseded(PrepareError):
    """A later step has made the rest of an operation pointless."""


class Operation(Generic[T]):
    """Its own work calls the first group of methods, and those who wait for it the second."""

    def __init__(
        self,
        operations: "Operations",
        kind: Kind,
        ids: frozenset[Hashable],
        timeout: float,
        *,
        urgent: bool,
    ) -> None:
        self.kind = kind
        self.ids = ids
        self.entry = operations.scheduler.arrive(urgent=urgent)
        self.abandoned: NodeplugError | None = None
        self.at_end: list[Callable[[], None]] = []  # for locks; see `Operations.close`
        self.waiters = 0
        self._operations = operations
        self._clock = operations.clock
        self._timeout = timeout
        self._waiting_since: float | None = operations.clock.now()
        self._grants: dict[QueueEntry | Slot, asyncio.Future[None]] = {}
        self._passing_fault: TemporaryError | None = None
        self._on_first_slot: Callable[[], None] | None = None
        self._answered = asyncio.Event()
        self._value: T
        self._error: BaseException | None = None

    async def hold(self, *keys: Hashable, devices: Iterable[Device] = ()) -> None:
        """Wait until no earlier operation has any of them, and keep them to the end."""
        self._raise_if_abandoned()
        self._operations.scheduler.hold(
            self.entry, [*keys, *map(self._operations.conflicts.identity, devices)]
        )
        await self._granted(self.entry)

    def _line_up(self, devices: Iterable[Device]) -> None:
        """Take a place in the queue for hooks, which is kept while it does other things."""
        self._raise_if_abandoned()
        self._operations.scheduler.expect(
            self.entry, self._operations.conflicts.conflict_keys(devices)
        )

    async def _reach_the_front(self) -> None:
        """Wait until its hooks could run. That may take minutes, so look at the devices again."""
        if not self.entry.begun:
            slot = Slot(self.entry, self.entry.conflict_keys, self._timeout)
            await self._take(slot)
            self._give_back(slot)

    async def run(self, work: HookCall[R]) -> R:
        """Run a hook in its turn. If it fails, those that have not begun never do."""
        conflict_keys = self._operations.conflicts.conflict_keys(work.devices)
        ids = tuple(device.id for device in work.devices)
        since, self._waiting_since = self._waiting_since or self._clock.now(), None
        spent, backoff = 0.0, Backoff(_FIRST_RETRY, _LAST_RETRY, jitter=False)
        while True:
            slot = Slot(self.entry, conflict_keys, self._timeout, work.hook, ids)
            await self._take(slot)
            try:
                return await self._operations.runner.run(work, slot)
            except NodeplugError as error:
                pause = backoff.pause()
                left = self._timeout - spent - (self._clock.now() - slot.began)
                if not (isinstance(error, TemporaryError) and work.retried and left > 2 * pause):
                    self.abandon(error)
                    raise
                self._passing_fault = error
                if not self.entry.urgent:
                    self._operations.scheduler.rest(self.entry)
            finally:
                self._give_back(slot)
                self._operations.metrics.add(
                    HOOK_SECONDS, work.hook, amount=self._clock.now() - since
                )
            await self._clock.sleep(pause)
            since, self._passing_fault = self._clock.now(), None
            spent += since - slot.began

    def _step_aside(self) -> None:
        """Its last hook has returned, so the next operation need not wait for its bookkeeping."""
        self._operations.scheduler.rest(self.entry)
        self._operations.advance()

    async def result(self, deadline: float) -> T:
        """Raises HookTimeout at the deadline, and the operation goes on."""
        if not await self._answer_within(deadline - self._clock.now()):
            raise HookTimeout(
                f"timed out waiting: {self._whereabouts()}",
                "wait: the work goes on, and the kubelet's next try gets its result",
            )
        return self._outcome()

    async def result_or_nothing(self, patience: float) -> T:
        """Wait `patience` for its turn and then its timeout. It ends with this wait."""
        cancel = self._clock.call_later(patience, self.time_out)

        def begun() -> None:
            nonlocal cancel
            cancel()
            cancel = self._clock.call_later(self._timeout, self.time_out)

        self._on_first_slot = begun
        try:
            await self._answer_within(None)
        finally:
            cancel()
            self._on_first_slot = None
            if not self._answered.is_set():
                self.abandon(Superseded("its caller has left"))
        return self._outcome()

    def abandon(self, reason: NodeplugError) -> None:
        """Begin no further hook. Those that run keep all that the operation holds."""
        self.abandoned = self.abandoned or reason
        self._operations.scheduler.drop(self.entry)
        grants, self._grants = self._grants, {}
        for grant in grants.values():
            if not grant.done():
                grant.set_exception(self.abandoned)
        self._operations.advance()

    def time_out(self) -> None:
        if self._passing_fault:
            self.give_up(self._passing_fault)
        elif self.entry.running:
            cause = describe(self.entry.running[0], self._clock.now(), "timed out after")
            self.give_up(HookTimeout(cause, GIVE_TIMEOUTS))
        else:
            fix = "give each call that this hook makes a timeout, or raise Driver.parallel_hooks"
            self.give_up(HookTimeout(f"timed out waiting: {self._whereabouts()}", fix))

    def give_up(self, reason: NodeplugError) -> None:
        """Abandon it, and tell its callers now."""
        self.answer(error=reason)
        self.abandon(reason)

    def answer(self, value: Any = None, error: BaseException | None = None) -> None:
        if not self._answered.is_set():
            self._value, self._error = value, error
            self._answered.set()

    def grant(self, what: QueueEntry | Slot) -> None:
        if not (grant := self._grants.pop(what)).done():
            grant.set_result(None)
        if what is not self.entry and self._on_first_slot:
            self._on_first_slot()
            self._on_first_slot = None

    async def _granted(self, what: QueueEntry | Slot) -> None:
        grant = self._grants[what] = asyncio.get_running_loop().create_future()
        self._operations.advance()
        await grant

    async def _take(self, slot: Slot) -> None:
        self._raise_if_abandoned()
        self._operations.scheduler.ask(slot)
        try:
            await self._granted(slot)
            self._raise_if_abandoned()
        except BaseException:
            if slot in self.entry.running:
                self._give_back(slot)
            raise

    def _give_back(self, slot: Slot) -> None:
        self._operations.scheduler.returned(slot)
        self._operations.advance()

    def _raise_if_abandoned(self) -> None:
        if self.abandoned:
            raise self.abandoned

    async def _answer_within(self, seconds: float | None) -> bool:
        self.waiters += 1
        try:
            return await self._clock.wait(self._answered, seconds)
        finally:
            self.waiters -= 1

    def _outcome(self) -> T:
        if self._error:
            raise self._error
        return self._value

    def _whereabouts(self) -> str:
        if self._passing_fault:
            return f"a hook is being tried again after: {self._passing_fault.cause}"
        slots = [slot for slot in self._operations.scheduler.ahead_of(self.entry) if slot.hook]
        if not slots:
            return "another instance of the driver is at work, or the disk is slow"
        hook = describe(slots[0], self._clock.now())
        return hook if self.entry.running else f"it is queued, while {hook}"


class Operations:
    """Those that share some slots. `on_change` is told when the slow hooks are other ones."""

    def __init__(
        self, slots: int, clock: Clock, timeouts: Timeouts, metrics: Metrics, loop: HookLoop
    ) -> None:
        self.clock = clock
        self.metrics = metrics
        self.scheduler = HookScheduler(slots)
        self.runner = HookRunner(clock, timeouts, metrics, loop, self.advance, self._hung)
        self.conflicts = ConflictKeys("")
        self.on_change: Callable[[], None] = lambda: None
        self._slow: list[Slot] = []
        self._operations: dict[QueueEntry, Operation[Any]] = {}
        self._tasks: dict[Operation[Any], asyncio.Task[Any]] = {}
        self._by_key: dict[Hashable, list[Operation[Any]]] = {}
        self._failures: asyncio.Queue[ServeError] = asyncio.Queue()
        self._has_hung = False
        self._closed: NodeplugError | None = None
        self._owed: list[Callable[[], None]] = []

    def join(
        self,
        key: Hashable,
        kind: Kind,
        work: Callable[[Operation[T]], Awaitable[T]],
        timeout: float,
        *,
        ids: Iterable[Hashable] = (),
        urgent: bool = False,
        last: bool = False,
        on_unheard: Callable[[Exception], None] = lambda error: None,
    ) -> Operation[T]:
        """Single flight: the operation under way for this key, kind and `ids`, or a new one.

        The key is a claim or a resource, and `ids` are the devices or the sandbox. `on_unheard`
        gets a failure for which nobody is waiting any more. Only the `last` may follow `drain`.
        """
        if self._closed and not last:
            raise self._closed
        earlier, ids = self._by_key.setdefault(key, []), frozenset(ids)
        # A claim's later operation may undo an earlier one. A resource's resets are independent.
        for each in (
            () if kind in _NEVER_JOINED else earlier if kind is Kind.RESET else earlier[-1:]
        ):
            if (each.kind, each.ids) == (kind, ids) and not each.abandoned:
                return each
        operation: Operation[T] = Operation(self, kind, ids, timeout, urgent=urgent)

        async def perform() -> None:
            try:
                operation.answer(await work(operation))
            except Exception as error:
                operation.answer(error=error)
                if not (operation.waiters or self._closed or isinstance(error, Superseded)):
                    on_unheard(error)
            finally:
                self._end(operation, key)

        earlier.append(operation)
        self._operations[operation.entry] = operation
        self._tasks[operation] = asyncio.create_task(perform())
        return operation

    def about(self, key: Hashable) -> list[Operation[Any]]:
        return list(self._by_key.get(key, ()))

    def advance(self) -> None:
        now = self.clock.now()
        for granted in self.scheduler.advance(now):
            self._operations[granted.entry if isinstance(granted, Slot) else granted].grant(granted)
        if (slow := self.scheduler.slow(now)) != self._slow:
            self._slow = slow
            self.on_change()
        if slow and (blocked := self.scheduler.blocked(now)):
            self._operations[blocked[0]].time_out()  # which advances again

    async def supervise(self) -> NoReturn:
        """Raise ServeError once a hook is stuck and cannot be ended."""
        raise await self._failures.get()

    async def drain(self, seconds: float) -> bool:
        """Let running hooks return and be recorded, for a time. Says whether all have ended."""
        self._give_up_all(PrepareError("the plugin is stopping", "try again"))
        begun = [task for operation, task in self._tasks.items() if operation.entry.begun]
        if begun and not self._has_hung:
            with contextlib.suppress(TimeoutError):
                async with self.clock.timeout(seconds):
                    await asyncio.wait(begun)
        return not self.scheduler.running

    async def close(self) -> None:
        """End every task. A hook may run on in a process that lives on, so locks wait for it."""
        self._give_up_all(PrepareError("the plugin has stopped", "try again"))
        await asyncio.sleep(0)  # a task that is cancelled before its first step cleans up nothing
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.runner.close()
        if self._owed:
            threading.Thread(target=self._settle, name="nodeplug-locks", daemon=True).start()

    def _end(self, operation: Operation[Any], key: Hashable) -> None:
        operation.answer(error=self._closed)
        self.scheduler.leave(operation.entry)
        del self._operations[operation.entry], self._tasks[operation]
        self._by_key[key].remove(operation)
        if not self._by_key[key]:
            del self._by_key[key]
        task = asyncio.current_task()
        if task and task.cancelling() and self.runner.unfinished:
            self._owed += operation.at_end
        else:
            for release in operation.at_end:
                release()
        self.advance()

    def _settle(self) -> None:
        for execution in self.runner.unfinished:
            execution.returned.wait()
        for release in self._owed:
            release()

    def _hung(self, error: ServeError) -> None:
        self._has_hung = True
        self._failures.put_nowait(error)
        self._give_up_all(HookTimeout(f"{error.cause}, so the plugin restarts", error.fix))

    def _give_up_all(self, reason: NodeplugError) -> None:
        self._closed = self._closed or reason
        operations = list(self._operations.values())
        for operation in operations:  # first, or one would be given the turn that another gives up
            self.scheduler.drop(operation.entry)
        for operation in operations:
            operation.give_up(reason)


# A device is first avoided for this many times `Timeouts.stuck`, which is what a try can cost.
_FIRST_BACK_OFF = 5


class Hooks:
    """Every method raises only NodeplugError. A hook that the author did not write costs nothing.

    `stuck_directories` are where each API remembers the devices on which a hook hung.
    """

    def __init__(
        self,
        driver: Driver,
        clock: Clock,
        metrics: Metrics,
        stuck_directories: Mapping[Api, Path],
        boot_id: str,
    ) -> None:
        self._driver = driver
        self._loop = HookLoop()
        self._saturation: Reason | None = None
        timeouts = driver.timeouts
        self.operations = Operations(driver.parallel_hooks, clock, timeouts, metrics, self._loop)
        self.operations.conflicts = ConflictKeys(driver.name)
        self.quarantine = Quarantine(
            stuck_directories, boot_id, clock, _FIRST_BACK_OFF * timeouts.stuck
        )
        # Apart from the others, so that health stays current while they are slow.
        self._scans = Operations(1, clock, timeouts, metrics, self._loop)
        metrics.sample(QUEUED_JOBS, lambda: self.operations.scheduler.queued)

    async def supervise(self) -> None:
        """Raise ServeError once a hook is stuck and cannot be ended."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.operations.supervise())
            tasks.create_task(self._scans.supervise())
            tasks.create_task(self.quarantine.follow())

    async def start(self) -> None:
        await self.quarantine.load()
        try:
            await self._alone("start", (), _ignore, self._driver.timeouts.stuck)
        except HookCrashed as error:
            raise ServeError(f"{error.cause}: {error.__cause__}") from error.__cause__
        except PrepareError as error:
            raise ServeError(error.cause, error.fix) from error.__cause__

    async def stop(self) -> None:
        """Run the `stop` hook after all others. A failure is only logged: serving ends anyway."""
        seconds = self._driver.timeouts.stop
        if not await self.operations.drain(seconds):
            log.warning("stopping while a hook still runs, so the stop hook is left out")
            return
        try:
            await self._alone("stop", (), _ignore, seconds)
        except NodeplugError as error:
            log.warning("could not stop the driver cleanly: %s", error)

    async def close(self) -> None:
        try:
            await asyncio.gather(self.operations.close(), self._scans.close())
        finally:
            self._loop.close()

    async def discover(
        self, convert: Callable[[Any], T], afterwards: Callable[[], None] = lambda: None
    ) -> T:
        """On the hook's thread, `convert` gets its result and `afterwards` runs in any case."""

        def scan(finish: Finish) -> T:
            try:
                return convert(finish(self._driver.discover()))
            finally:
                afterwards()

        seconds, work = self._driver.timeouts.discover, HookCall("discover", scan)
        operation = self._scans.join(
            None, Kind.HOOK, lambda operation: operation.run(work), seconds, urgent=True
        )
        return await operation.result_or_nothing(seconds)

    async def prefer(
        self, available: Sequence[Device], required: Sequence[Device], count: int
    ) -> list[str]:
        """The IDs of the chosen devices. Advice is not worth making the node wait."""
        if not self.operations.scheduler.has_free_slot:
            return []
        seconds = self._driver.timeouts.allocate
        return await self._alone("prefer", (available, required, count), _ids, seconds) or []

    @contextlib.asynccontextmanager
    async def reserve(
        self,
        operation: Operation[Any],
        devices: Sequence[Device],
        *,
        meanwhile: Callable[[], Awaitable[None]] | None = None,
        more: bool = False,
    ) -> AsyncIterator["Reservation"]:
        """The lock on devices. The block begins when the operation's hooks can run on them.

        That may take minutes, so look at the devices again. `meanwhile` runs while it queues, for
        what must be on disk before a hook. The devices stay locked until the operation ends, but
        after the block others' hooks need not wait for it, unless `more` of its own follow.
        """
        if devices:
            await operation.hold(devices=devices)
            operation._line_up(devices)
            await self.refuse_quarantined(devices)
        if meanwhile:
            await meanwhile()
        if devices:
            await operation._reach_the_front()
            await self.refuse_quarantined(devices)
        yield Reservation(functools.partial(self._on, operation))
        if not more:
            operation._step_aside()

    def state(self) -> HookState:
        """A pod that got a device whose hooks cannot run could only fail or hang."""
        scheduler, now, conflicts = (
            self.operations.scheduler,
            self.operations.clock.now(),
            self.operations.conflicts,
        )
        resets, fix = defines(self._driver, "reset"), "wait for it"
        if saturation := self.saturation():
            return HookState(resets, lambda _: saturation)
        busy: dict[Hashable, Reason] = {}
        for slot in scheduler.slow(now):
            reason = Reason("slow-hook", f"the {slot.hook} hook is slow on its hardware", fix)
            busy |= dict.fromkeys(slot.conflict_keys, reason)
        for identity in self.quarantine.avoided:
            busy[identity] = Reason("slow-hook", f"a hook hung on {identity[1]}", "repair it")

        def blocked(device: Device) -> Reason | None:
            return next(filter(None, map(busy.get, conflicts.conflict_keys([device]))), None)

        return HookState(resets, blocked if busy else None)

    def saturation(self) -> Reason | None:
        """If slow hooks have every slot, and a pod would need one."""
        scheduler, now = self.operations.scheduler, self.operations.clock.now()
        needs_slot = defines(self._driver, "prepare") or defines(self._driver, "reset")
        if not (needs_slot and scheduler.is_saturated(now)):
            self._saturation = None
        elif not self._saturation:
            self._saturation = Reason(
                "slow-hook",
                f"no device is offered: {describe(scheduler.slow(now)[0], now)}, and no other hook "
                "can run",
                "wait for it; if it is healthy, raise Driver.timeouts or parallel_hooks",
            )
            log.warning("%s", self._saturation)
        return self._saturation

    async def refuse_quarantined(self, devices: Iterable[Device]) -> None:
        await self.quarantine.refuse(map(self.operations.conflicts.identity, devices))

    async def _on(
        self,
        operation: Operation[Any],
        devices: Sequence[Device],
        api: Api,
        hook: str,
        argument: object,
        convert: Callable[[Any], T],
        *further: object,
    ) -> T | None:
        if not defines(self._driver, hook):
            return None
        identities = [self.operations.conflicts.identity(device) for device in devices]
        work = HookCall(
            hook,
            self._call(hook, (argument, *further), convert),
            devices,
            retried=True,
            on_stuck=lambda: self.quarantine.remember(api, hook, identities),
        )
        result = await _logging_a_crash(operation, work)
        await self.quarantine.clear(hook, identities)
        return result

    async def _alone(
        self, hook: str, arguments: tuple[Any, ...], convert: Callable[[Any], T], seconds: float
    ) -> T | None:
        """As an operation of its own, on no device."""
        if not defines(self._driver, hook):
            return None
        work = HookCall(hook, self._call(hook, arguments, convert), retried=True)
        operation = self.operations.join(
            None,
            Kind.HOOK,
            lambda operation: _logging_a_crash(operation, work),
            seconds,
            urgent=True,
            last=hook == "stop",
        )
        return await operation.result_or_nothing(seconds)

    def _call(
        self, hook: str, arguments: tuple[Any, ...], convert: Callable[[Any], T]
    ) -> Callable[[Finish], T]:
        def call(finish: Finish) -> T:
            returned = getattr(self._driver, hook)(*arguments)
            if hook != "prefer" and (inspect.isgenerator(returned) or inspect.isasyncgen(returned)):
                raise DriverError(f"the {hook} hook is a generator", "use return instead of yield")
            return convert(finish(returned))

        return call


class Reservation:
    """The hooks that work on devices. Those that are awaited together share the free slots."""

    def __init__(self, run: Callable[..., Awaitable[Any]]) -> None:
        self._run = run

    async def prepare(self, allocation: Allocation) -> Edits:
        """The hook's own edits, not yet merged with those of the devices."""
        api, devices = allocation.api, allocation.devices
        return await self._run(devices, api, "prepare", allocation, _edits) or NO_EDITS

    async def unprepare(self, allocation: Allocation) -> None:
        await self._run(allocation.devices, "dra", "unprepare", allocation, _ignore)

    async def reset(self, device: Device, api: Api) -> None:
        await self._run([device], api, "reset", device, _ignore)

    async def in_sandbox(self, hook: str, allocation: Allocation, sandbox: object) -> None:
        """A network driver's `attach` or `detach`."""
        await self._run(allocation.devices, "dra", hook, allocation, _ignore, sandbox)


async def _logging_a_crash(operation: Operation[Any], work: HookCall[T]) -> T:
    try:
        return await operation.run(work)
    except HookCrashed as error:
        if work.hook != "start":  # which ends serving, and is reported then
            log.error("the %s hook raised an exception", work.hook, exc_info=error.__cause__)
        raise


def _ignore(result: object) -> None:
    pass


def _edits(result: object) -> Edits | None:
    if result is None or isinstance(result, Edits):
        return result
    raise DriverError(
        f"the prepare hook returned a {type(result).__name__}", "return nodeplug.Edits(...) or None"
    )


def _ids(result: object) -> list[str]:
    ids = []
    for item in result if isinstance(result, Iterable) else [result]:
        if not isinstance(item, Device):
            raise DriverError(
                f"the prefer hook returned a {type(item).__name__}",
                "return a list of devices from `available`",
            )
        ids.append(item.id)
    return ids
