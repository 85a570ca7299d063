"""One hook from its start to its return: within its time, slow, and at last stuck."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nodeplug.host.clock import Clock
from nodeplug.model.devices import Device
from nodeplug.model.errors import NodeplugError, PrepareError, ServeError
from nodeplug.model.text import first_few
from nodeplug.plugin.hooks.driver import Timeouts
from nodeplug.plugin.hooks.scheduler import Turn
from nodeplug.plugin.hooks.threads import Execution, Finish, HookLoop, Threads
from nodeplug.plugin.observe.metrics import HOOK_CALLS, HOOK_DURATION, RUNNING_HOOKS, Metrics

log = logging.getLogger(__name__)

T = TypeVar("T")

GIVE_TIMEOUTS = "give each call that it makes a timeout"


class HookTimeout(PrepareError):
    """A hook did not finish, or did not get its turn, while its caller could wait."""


class HookCrashed(PrepareError):
    """A hook raised the author's own exception, which is `__cause__`.

    Its text may hold the operator's secrets, such as a command line. Errors reach tenants and the
    listener, so this one has only the type.
    """


@dataclass(frozen=True)
class Work(Generic[T]):
    """Author's code, under a hook's name. `on_stuck` gets to finish before anything is ended."""

    hook: str
    run: Callable[[Finish], T]
    devices: Sequence[Device] = ()
    retried: bool = False  # after a TemporaryError
    on_stuck: Callable[[], Awaitable[None]] | None = None


def describe(turn: Turn, now: float, verb: str = "has run for") -> str:
    where = f" on {first_few(turn.devices, 4)}" if turn.devices else ""
    return f"the {turn.hook} hook {verb} {round(now - turn.began, 1):g} s{where}"


class Stopwatch:
    """`on_slow` is called when a hook turns slow, and `on_hung` when one cannot be ended."""

    def __init__(
        self,
        clock: Clock,
        timeouts: Timeouts,
        metrics: Metrics,
        loop: HookLoop,
        on_slow: Callable[[], None],
        on_hung: Callable[[ServeError], None],
    ) -> None:
        self._clock = clock
        self._timeouts = timeouts
        self._metrics = metrics
        self._threads = Threads(loop)
        self._on_slow = on_slow
        self._on_hung = on_hung
        self.unfinished: set[Execution] = set()

    async def run(self, work: Work[T], turn: Turn) -> T:
        """Return only once the author's code has. Raises NodeplugError."""
        execution = self._threads.start(work.run)
        self.unfinished.add(execution)
        self._metrics.add(RUNNING_HOOKS, work.hook)
        try:
            if await self._ends_within(execution, turn, turn.allowance):
                self._metrics.add(HOOK_CALLS, work.hook, "error" if execution.error else "ok")
            else:
                self._metrics.add(HOOK_CALLS, work.hook, "timeout")
                await self._sit_out(execution, work, turn)
        finally:
            if execution.done.is_set():
                self.unfinished.discard(execution)
            self._metrics.add(RUNNING_HOOKS, work.hook, amount=-1)
            self._metrics.observe(HOOK_DURATION, work.hook, value=self._clock.now() - turn.began)
        return _result(work, execution)

    def close(self) -> None:
        self._threads.close()

    async def _sit_out(self, execution: Execution, work: Work[Any], turn: Turn) -> None:
        log.warning("%s, which is slow; it goes on", describe(turn, self._clock.now()))
        self._on_slow()
        if await self._ends_within(execution, turn, self._timeouts.stuck):
            log.info("%s", describe(turn, self._clock.now(), "returned after"))
            return
        if work.on_stuck:
            await work.on_stuck()
        if execution.done.is_set():
            return
        cause = describe(turn, self._clock.now(), "has hung for")
        if execution.cancel() and await self._clock.wait(execution.done, self._timeouts.stop):
            # Also if it caught that and returned: half a wipe must not pass for a whole one.
            error = HookTimeout(f"{cause}, and was cancelled", GIVE_TIMEOUTS)
            log.error("%s", error)
            raise error
        self._on_hung(ServeError(cause, GIVE_TIMEOUTS))
        await execution.done.wait()

    async def _ends_within(self, execution: Execution, turn: Turn, seconds: float) -> bool:
        # A timer may fire a hair early, and the scheduler must agree that the time is up.
        while (left := turn.began + seconds - self._clock.now()) > 0:
            if await self._clock.wait(execution.done, left):
                return True
        await asyncio.sleep(0)  # its answer may be in the loop's queue
        return execution.done.is_set()


def _result(work: Work[T], execution: Execution) -> T:
    error = execution.error
    if isinstance(error, NodeplugError):
        raise error from None
    if error:
        cause = f"the {work.hook} hook raised {type(error).__name__}"
        raise HookCrashed(cause, "see the driver's log") from error
    return execution.value  # type: ignore[no-any-return]
