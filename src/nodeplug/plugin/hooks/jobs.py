"""Jobs: all the hook work of one step, as a task of the plugin that a caller only waits for.

So a caller that leaves releases nothing and loses nothing, and its retry finds the same job.
"""

import asyncio
import contextlib
import enum
import logging
import threading
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Any, Generic, NoReturn, TypeVar

from nodeplug.host.backoff import Backoff
from nodeplug.host.clock import Clock
from nodeplug.model.devices import Device
from nodeplug.model.errors import NodeplugError, PrepareError, ServeError, TemporaryError
from nodeplug.plugin.hooks.driver import Timeouts
from nodeplug.plugin.hooks.kinship import Kinship
from nodeplug.plugin.hooks.scheduler import HookScheduler, Ticket, Turn
from nodeplug.plugin.hooks.threads import HookLoop
from nodeplug.plugin.hooks.timing import GIVE_TIMEOUTS, HookTimeout, Stopwatch, Work, describe
from nodeplug.plugin.observe.metrics import HOOK_SECONDS, Metrics

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_FIRST_RETRY = 0.05
_LAST_RETRY = 2.0


class Kind(enum.Enum):
    """What a job is for. The value is its verb in the log."""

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


class Overtaken(PrepareError):
    """A later step has made the rest of a job pointless."""


class Job(Generic[T]):
    """Its own work calls the first group of methods, and those who wait for it the second."""

    def __init__(
        self, jobs: "Jobs", kind: Kind, ids: frozenset[Hashable], allowance: float, *, urgent: bool
    ) -> None:
        self.kind = kind
        self.ids = ids
        self.ticket = jobs.scheduler.arrive(urgent=urgent)
        self.abandoned: NodeplugError | None = None
        self.at_end: list[Callable[[], None]] = []  # for locks; see `Jobs.close`
        self.waiters = 0
        self._jobs = jobs
        self._clock = jobs.clock
        self._allowance = allowance
        self._waiting_since: float | None = jobs.clock.now()
        self._grants: dict[Ticket | Turn, asyncio.Future[None]] = {}
        self._passing_fault: TemporaryError | None = None
        self._on_first_turn: Callable[[], None] | None = None
        self._answered = asyncio.Event()
        self._value: T
        self._error: BaseException | None = None

    async def hold(self, *keys: Hashable, devices: Iterable[Device] = ()) -> None:
        """Wait until no earlier job has any of them, and keep them to the end."""
        self._raise_if_abandoned()
        self._jobs.scheduler.hold(self.ticket, [*keys, *map(self._jobs.kinship.identity, devices)])
        await self._granted(self.ticket)

    def _line_up(self, devices: Iterable[Device]) -> None:
        """Take a place in the queue for hooks, which is kept while the job does other things."""
        self._raise_if_abandoned()
        self._jobs.scheduler.expect(self.ticket, self._jobs.kinship.hardware(devices))

    async def _reach_the_front(self) -> None:
        """Wait until its hooks could run. That may take minutes, so look at the devices again."""
        if not self.ticket.begun:
            turn = Turn(self.ticket, self.ticket.hardware, self._allowance)
            await self._take(turn)
            self._give_back(turn)

    async def run(self, work: Work[R]) -> R:
        """Run a hook in its turn. If it fails, those of the job that have not begun never do."""
        hardware = self._jobs.kinship.hardware(work.devices)
        ids = tuple(device.id for device in work.devices)
        since, self._waiting_since = self._waiting_since or self._clock.now(), None
        spent, backoff = 0.0, Backoff(_FIRST_RETRY, _LAST_RETRY, jitter=False)
        while True:
            turn = Turn(self.ticket, hardware, self._allowance, work.hook, ids)
            await self._take(turn)
            try:
                return await self._jobs.stopwatch.run(work, turn)
            except NodeplugError as error:
                pause = backoff.pause()
                left = self._allowance - spent - (self._clock.now() - turn.began)
                if not (isinstance(error, TemporaryError) and work.retried and left > 2 * pause):
                    self.abandon(error)
                    raise
                self._passing_fault = error
                if not self.ticket.urgent:
                    self._jobs.scheduler.rest(self.ticket)
            finally:
                self._give_back(turn)
                self._jobs.metrics.add(HOOK_SECONDS, work.hook, amount=self._clock.now() - since)
            await self._clock.sleep(pause)
            since, self._passing_fault = self._clock.now(), None
            spent += since - turn.began

    def _step_aside(self) -> None:
        """Its last hook has returned, so the next job need not wait for its bookkeeping."""
        self._jobs.scheduler.rest(self.ticket)
        self._jobs.advance()

    async def result(self, deadline: float) -> T:
        """Raises HookTimeout at the deadline, and the job goes on."""
        if not await self._answer_within(deadline - self._clock.now()):
            raise HookTimeout(
                f"timed out waiting: {self._whereabouts()}",
                "wait: the work goes on, and the kubelet's next try gets its result",
            )
        return self._outcome()

    async def result_or_nothing(self, patience: float) -> T:
        """Wait `patience` for its turn and then its allowance. The job ends with this wait."""
        cancel = self._clock.call_later(patience, self.time_out)

        def begun() -> None:
            nonlocal cancel
            cancel()
            cancel = self._clock.call_later(self._allowance, self.time_out)

        self._on_first_turn = begun
        try:
            await self._answer_within(None)
        finally:
            cancel()
            self._on_first_turn = None
            if not self._answered.is_set():
                self.abandon(Overtaken("its caller has left"))
        return self._outcome()

    def abandon(self, reason: NodeplugError) -> None:
        """Begin no further hook. Those that run keep all that the job holds."""
        self.abandoned = self.abandoned or reason
        self._jobs.scheduler.drop(self.ticket)
        grants, self._grants = self._grants, {}
        for grant in grants.values():
            if not grant.done():
                grant.set_exception(self.abandoned)
        self._jobs.advance()

    def time_out(self) -> None:
        if self._passing_fault:
            self.give_up(self._passing_fault)
        elif self.ticket.running:
            cause = describe(self.ticket.running[0], self._clock.now(), "timed out after")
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

    def grant(self, what: Ticket | Turn) -> None:
        if not (grant := self._grants.pop(what)).done():
            grant.set_result(None)
        if what is not self.ticket and self._on_first_turn:
            self._on_first_turn()
            self._on_first_turn = None

    async def _granted(self, what: Ticket | Turn) -> None:
        grant = self._grants[what] = asyncio.get_running_loop().create_future()
        self._jobs.advance()
        await grant

    async def _take(self, turn: Turn) -> None:
        self._raise_if_abandoned()
        self._jobs.scheduler.ask(turn)
        try:
            await self._granted(turn)
            self._raise_if_abandoned()
        except BaseException:
            if turn in self.ticket.running:
                self._give_back(turn)
            raise

    def _give_back(self, turn: Turn) -> None:
        self._jobs.scheduler.returned(turn)
        self._jobs.advance()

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
        turns = [turn for turn in self._jobs.scheduler.ahead_of(self.ticket) if turn.hook]
        if not turns:
            return "another instance of the driver is at work, or the disk is slow"
        hook = describe(turns[0], self._clock.now())
        return hook if self.ticket.running else f"it is queued, while {hook}"


class Jobs:
    """The jobs that share some slots. `on_change` is told when the slow hooks are other ones."""

    def __init__(
        self, slots: int, clock: Clock, timeouts: Timeouts, metrics: Metrics, loop: HookLoop
    ) -> None:
        self.clock = clock
        self.metrics = metrics
        self.scheduler = HookScheduler(slots)
        self.stopwatch = Stopwatch(clock, timeouts, metrics, loop, self.advance, self._hung)
        self.kinship = Kinship("")
        self.on_change: Callable[[], None] = lambda: None
        self._slow: list[Turn] = []
        self._jobs: dict[Ticket, Job[Any]] = {}
        self._tasks: dict[Job[Any], asyncio.Task[Any]] = {}
        self._by_key: dict[Hashable, list[Job[Any]]] = {}
        self._failures: asyncio.Queue[ServeError] = asyncio.Queue()
        self._has_hung = False
        self._closed: NodeplugError | None = None
        self._owed: list[Callable[[], None]] = []

    def join(
        self,
        key: Hashable,
        kind: Kind,
        work: Callable[[Job[T]], Awaitable[T]],
        allowance: float,
        *,
        ids: Iterable[Hashable] = (),
        urgent: bool = False,
        last: bool = False,
        on_unheard: Callable[[Exception], None] = lambda error: None,
    ) -> Job[T]:
        """Single flight: the job that is under way for this key, kind and `ids`, or else a new one.

        The key is a claim or a resource, and `ids` are the devices or the sandbox. `on_unheard`
        gets a failure for which nobody is waiting any more. Only the `last` job may follow `drain`.
        """
        if self._closed and not last:
            raise self._closed
        earlier, ids = self._by_key.setdefault(key, []), frozenset(ids)
        # A claim's later job may undo an earlier one. A resource's resets are independent.
        for each in (
            () if kind in _NEVER_JOINED else earlier if kind is Kind.RESET else earlier[-1:]
        ):
            if (each.kind, each.ids) == (kind, ids) and not each.abandoned:
                return each
        job: Job[T] = Job(self, kind, ids, allowance, urgent=urgent)

        async def perform() -> None:
            try:
                job.answer(await work(job))
            except Exception as error:
                job.answer(error=error)
                if not (job.waiters or self._closed or isinstance(error, Overtaken)):
                    on_unheard(error)
            finally:
                self._end(job, key)

        earlier.append(job)
        self._jobs[job.ticket] = job
        self._tasks[job] = asyncio.create_task(perform())
        return job

    def about(self, key: Hashable) -> list[Job[Any]]:
        return list(self._by_key.get(key, ()))

    def advance(self) -> None:
        now = self.clock.now()
        for granted in self.scheduler.advance(now):
            self._jobs[granted.ticket if isinstance(granted, Turn) else granted].grant(granted)
        if (slow := self.scheduler.slow(now)) != self._slow:
            self._slow = slow
            self.on_change()
        if slow and (hopeless := self.scheduler.hopeless(now)):
            self._jobs[hopeless[0]].time_out()  # which advances again

    async def supervise(self) -> NoReturn:
        """Raise ServeError once a hook is stuck and cannot be ended."""
        raise await self._failures.get()

    async def drain(self, seconds: float) -> bool:
        """Let running hooks return and be recorded, for a time. Says whether all have ended."""
        self._give_up_all(PrepareError("the plugin is stopping", "try again"))
        begun = [task for job, task in self._tasks.items() if job.ticket.begun]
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
        self.stopwatch.close()
        if self._owed:
            threading.Thread(target=self._settle, name="nodeplug-locks", daemon=True).start()

    def _end(self, job: Job[Any], key: Hashable) -> None:
        job.answer(error=self._closed)
        self.scheduler.leave(job.ticket)
        del self._jobs[job.ticket], self._tasks[job]
        self._by_key[key].remove(job)
        if not self._by_key[key]:
            del self._by_key[key]
        task = asyncio.current_task()
        if task and task.cancelling() and self.stopwatch.unfinished:
            self._owed += job.at_end
        else:
            for release in job.at_end:
                release()
        self.advance()

    def _settle(self) -> None:
        for execution in self.stopwatch.unfinished:
            execution.returned.wait()
        for release in self._owed:
            release()

    def _hung(self, error: ServeError) -> None:
        self._has_hung = True
        self._failures.put_nowait(error)
        self._give_up_all(HookTimeout(f"{error.cause}, so the plugin restarts", error.fix))

    def _give_up_all(self, reason: NodeplugError) -> None:
        self._closed = self._closed or reason
        jobs = list(self._jobs.values())
        for job in jobs:  # first, or one would be given the turn that another gives up
            self.scheduler.drop(job.ticket)
        for job in jobs:
            job.give_up(reason)
