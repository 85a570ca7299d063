"""The driver's hooks, as the rest of the plugin calls them, with their results checked."""

import asyncio
import contextlib
import functools
import inspect
import logging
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
from typing import Any, TypeVar

from nodeplug.host.clock import Clock
from nodeplug.model.allocation import NO_EDITS, Allocation, Edits
from nodeplug.model.devices import Api, Device
from nodeplug.model.errors import DriverError, NodeplugError, PrepareError, Reason, ServeError
from nodeplug.plugin.advertised import HookState
from nodeplug.plugin.hooks.driver import Driver, defines
from nodeplug.plugin.hooks.jobs import Job, Jobs, Kind
from nodeplug.plugin.hooks.kinship import Kinship
from nodeplug.plugin.hooks.stuck import StuckDevices
from nodeplug.plugin.hooks.threads import Finish, HookLoop
from nodeplug.plugin.hooks.timing import HookCrashed, Work, describe
from nodeplug.plugin.observe.metrics import QUEUED_JOBS, Metrics

log = logging.getLogger(__name__)

T = TypeVar("T")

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
        self._jam: Reason | None = None
        timeouts = driver.timeouts
        self.jobs = Jobs(driver.parallel_hooks, clock, timeouts, metrics, self._loop)
        self.jobs.kinship = Kinship(driver.name)
        self.stuck = StuckDevices(
            stuck_directories, boot_id, clock, _FIRST_BACK_OFF * timeouts.stuck
        )
        # Apart from the others, so that health stays current while they are slow.
        self._scans = Jobs(1, clock, timeouts, metrics, self._loop)
        metrics.sample(QUEUED_JOBS, lambda: self.jobs.scheduler.queued)

    async def supervise(self) -> None:
        """Raise ServeError once a hook is stuck and cannot be ended."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.jobs.supervise())
            tasks.create_task(self._scans.supervise())
            tasks.create_task(self.stuck.follow())

    async def start(self) -> None:
        await self.stuck.load()
        try:
            await self._alone("start", (), _ignore, self._driver.timeouts.stuck)
        except HookCrashed as error:
            raise ServeError(f"{error.cause}: {error.__cause__}") from error.__cause__
        except PrepareError as error:
            raise ServeError(error.cause, error.fix) from error.__cause__

    async def stop(self) -> None:
        """Run the `stop` hook after all others. A failure is only logged: serving ends anyway."""
        seconds = self._driver.timeouts.stop
        if not await self.jobs.drain(seconds):
            log.warning("stopping while a hook still runs, so the stop hook is left out")
            return
        try:
            await self._alone("stop", (), _ignore, seconds)
        except NodeplugError as error:
            log.warning("could not stop the driver cleanly: %s", error)

    async def close(self) -> None:
        try:
            await asyncio.gather(self.jobs.close(), self._scans.close())
        finally:
            self._loop.close()

    async def discover(
        self, digest: Callable[[Any], T], afterwards: Callable[[], None] = lambda: None
    ) -> T:
        """Both run on the hook's thread: `digest` on its result, `afterwards` even if it raised."""

        def scan(finish: Finish) -> T:
            try:
                return digest(finish(self._driver.discover()))
            finally:
                afterwards()

        seconds, work = self._driver.timeouts.discover, Work("discover", scan)
        job = self._scans.join(None, Kind.HOOK, lambda job: job.run(work), seconds, urgent=True)
        return await job.result_or_nothing(seconds)

    async def prefer(
        self, available: Sequence[Device], required: Sequence[Device], count: int
    ) -> list[str]:
        """The IDs of the chosen devices. Advice is not worth making the node wait."""
        if not self.jobs.scheduler.has_free_slot:
            return []
        seconds = self._driver.timeouts.allocate
        return await self._alone("prefer", (available, required, count), _ids, seconds) or []

    @contextlib.asynccontextmanager
    async def reserve(
        self,
        job: Job[Any],
        devices: Sequence[Device],
        *,
        meanwhile: Callable[[], Awaitable[None]] | None = None,
        more: bool = False,
    ) -> AsyncIterator["Reservation"]:
        """The lock on devices. The block begins when hooks can run on them, at the job's priority.

        That may take minutes, so look at the devices again. `meanwhile` runs while the job queues,
        for what must be on disk before a hook. The devices stay locked until the job ends, but
        after the block the next job's hooks need not wait, unless `more` of this one's follow.
        """
        if devices:
            await job.hold(devices=devices)
            job._line_up(devices)
            await self.refuse_stuck(devices)
        if meanwhile:
            await meanwhile()
        if devices:
            await job._reach_the_front()
            await self.refuse_stuck(devices)
        yield Reservation(functools.partial(self._on, job))
        if not more:
            job._step_aside()

    def state(self) -> HookState:
        """A pod that got a device whose hooks cannot run could only fail or hang."""
        scheduler, now, kinship = self.jobs.scheduler, self.jobs.clock.now(), self.jobs.kinship
        resets, fix = defines(self._driver, "reset"), "wait for it"
        if jam := self.jam():
            return HookState(resets, lambda _: jam)
        busy: dict[Hashable, Reason] = {}
        for turn in scheduler.slow(now):
            reason = Reason("slow-hook", f"the {turn.hook} hook is slow on its hardware", fix)
            busy |= dict.fromkeys(turn.hardware, reason)
        for identity in self.stuck.avoided:
            busy[identity] = Reason("slow-hook", f"a hook hung on {identity[1]}", "repair it")

        def blocked(device: Device) -> Reason | None:
            return next(filter(None, map(busy.get, kinship.hardware([device]))), None)

        return HookState(resets, blocked if busy else None)

    def jam(self) -> Reason | None:
        """If slow hooks have every slot, and a pod would need one."""
        scheduler, now = self.jobs.scheduler, self.jobs.clock.now()
        needs_slot = defines(self._driver, "prepare") or defines(self._driver, "reset")
        if not (needs_slot and scheduler.is_jammed(now)):
            self._jam = None
        elif not self._jam:
            self._jam = Reason(
                "slow-hook",
                f"no device is offered: {describe(scheduler.slow(now)[0], now)}, and no other hook "
                "can run",
                "wait for it; if it is healthy, raise Driver.timeouts or parallel_hooks",
            )
            log.warning("%s", self._jam)
        return self._jam

    async def refuse_stuck(self, devices: Iterable[Device]) -> None:
        await self.stuck.refuse(map(self.jobs.kinship.identity, devices))

    async def _on(
        self,
        job: Job[Any],
        devices: Sequence[Device],
        api: Api,
        hook: str,
        argument: object,
        digest: Callable[[Any], T],
        *further: object,
    ) -> T | None:
        if not defines(self._driver, hook):
            return None
        identities = [self.jobs.kinship.identity(device) for device in devices]
        work = Work(
            hook,
            self._call(hook, (argument, *further), digest),
            devices,
            retried=True,
            on_stuck=lambda: self.stuck.remember(api, hook, identities),
        )
        result = await _logging_a_crash(job, work)
        await self.stuck.forgive(hook, identities)
        return result

    async def _alone(
        self, hook: str, arguments: tuple[Any, ...], digest: Callable[[Any], T], seconds: float
    ) -> T | None:
        """As a job of its own, on no device."""
        if not defines(self._driver, hook):
            return None
        work = Work(hook, self._call(hook, arguments, digest), retried=True)
        job = self.jobs.join(
            None,
            Kind.HOOK,
            lambda job: _logging_a_crash(job, work),
            seconds,
            urgent=True,
            last=hook == "stop",
        )
        return await job.result_or_nothing(seconds)

    def _call(
        self, hook: str, arguments: tuple[Any, ...], digest: Callable[[Any], T]
    ) -> Callable[[Finish], T]:
        def call(finish: Finish) -> T:
            returned = getattr(self._driver, hook)(*arguments)
            if hook != "prefer" and (inspect.isgenerator(returned) or inspect.isasyncgen(returned)):
                raise DriverError(f"the {hook} hook is a generator", "use return instead of yield")
            return digest(finish(returned))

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


async def _logging_a_crash(job: Job[Any], work: Work[T]) -> T:
    try:
        return await job.run(work)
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
