"""Running one hook, from its start to its return: within its time, slow, and at last stuck.

An author's code runs where it can stall neither serving nor exit: plain hooks on daemon threads,
async ones on an event loop of their own. Nothing can interrupt a thread. So a slow hook runs on,
a stuck async one is cancelled, and a stuck plain one ends serving.
"""

import asyncio
import contextlib
import inspect
import logging
import queue
import threading
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from nodeplug._lib.host.clock import Clock
from nodeplug._text import first_few
from nodeplug.driver import Timeouts
from nodeplug.errors import NodeplugError, PrepareError, ServeError
from nodeplug.model import Device
from nodeplug.plugin.hooks.scheduler import Slot
from nodeplug.plugin.observe.metrics import HOOK_CALLS, HOOK_DURATION, RUNNING_HOOKS, Metrics
from nodeplug.plugin.snapshot import MAX_DEVICES

log = logging.getLogger(__name__)

T = TypeVar("T")


Finish: TypeAlias = Callable[[Any], Any]
"""Turns what a plain or async hook returned into its result."""

_Outcome: TypeAlias = tuple[Any, BaseException | None]
_Inbox: TypeAlias = queue.SimpleQueue[Callable[[], None] | None]


class HookLoop:
    """The event loop of async hooks. They share it, so what `start` opens works in all of them."""

    def __init__(self) -> None:
        self._starting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False

    def call_soon(self, callback: Callable[[], None]) -> None:
        with self._starting:
            if self._loop is None:
                self._loop = loop = asyncio.new_event_loop()
                name = "nodeplug-async-hooks"
                threading.Thread(target=self._run, args=(loop,), name=name, daemon=True).start()
        self._loop.call_soon_threadsafe(callback)

    def close(self) -> None:
        """Cancel the author's remaining tasks, without waiting for them."""

        def end() -> None:
            self._closed = True
            asyncio.get_running_loop().stop()

        if self._loop:
            self._loop.call_soon_threadsafe(end)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        """Only `close` ends it: not an author who cancels every task, stops the loop or exits."""
        with asyncio.Runner(loop_factory=lambda: loop):
            while not self._closed:
                try:
                    loop.run_forever()
                except (SystemExit, KeyboardInterrupt):
                    log.exception("a task of the driver tried to exit, which ends only that task")


class Execution:
    """One run of an author's code. `error` is whatever it raised, even SystemExit.

    `done` is for the serving loop, and `returned` for a thread that outlives that loop.
    """

    def __init__(self, work: Callable[[Finish], Any], shared: HookLoop) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self.done = asyncio.Event()
        self.returned = threading.Event()
        self._work = work
        self._shared = shared
        self._task: asyncio.Task[Any] | None = None

    def run(self) -> None:
        try:
            self.value = self._work(self._finish)
        except BaseException as error:
            self.error = error
        self.returned.set()

    def cancel(self) -> bool:
        """Says whether that could be tried: nothing can interrupt a thread."""
        if task := self._task:
            with contextlib.suppress(RuntimeError):  # its loop has just closed
                task.get_loop().call_soon_threadsafe(task.cancel)
        return task is not None

    def _finish(self, returned: Any) -> Any:
        if not (inspect.isawaitable(returned) or isinstance(returned, AsyncIterable)):
            return returned
        outcome: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()

        def report(task: asyncio.Task[_Outcome]) -> None:
            outcome.put((None, asyncio.CancelledError()) if task.cancelled() else task.result())

        def begin() -> None:
            self._task = asyncio.create_task(self._complete(returned))
            self._task.add_done_callback(report)

        self._shared.call_soon(begin)
        value, error = outcome.get()
        if error:
            raise error
        return value

    async def _complete(self, returned: Any) -> _Outcome:
        try:
            if isinstance(returned, AsyncIterable):
                items = []
                async for item in returned:
                    items.append(item)
                    if len(items) > 2 * MAX_DEVICES:  # enough to be refused, if it has no end
                        break
                return items, None
            return await returned, None
        except BaseException as error:  # SystemExit would end the loop
            return None, error


class Threads:
    """Daemon threads, one more whenever all are busy. Work that never overlaps stays on one."""

    def __init__(self, shared: HookLoop) -> None:
        self._shared = shared
        self._all: list[_Inbox] = []
        self._idle: list[_Inbox] = []

    def start(self, work: Callable[[Finish], Any]) -> Execution:
        execution, loop = Execution(work, self._shared), asyncio.get_running_loop()
        inbox = self._idle.pop() if self._idle else self._another()

        def finished() -> None:
            self._idle.append(inbox)
            execution.done.set()

        def run() -> None:
            execution.run()
            with contextlib.suppress(RuntimeError):  # serving ended meanwhile
                loop.call_soon_threadsafe(finished)

        inbox.put(run)
        return execution

    def close(self) -> None:
        for inbox in self._all:
            inbox.put(None)

    def _another(self) -> _Inbox:
        inbox: _Inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="nodeplug-hooks", daemon=True).start()
        self._all.append(inbox)
        return inbox


def _work(inbox: _Inbox) -> None:
    while run := inbox.get():
        run()
        del run  # or it would pin its result, perhaps a whole scan, until the next one


GIVE_TIMEOUTS = "give each call that it makes a timeout"


class HookTimeout(PrepareError):
    """A hook did not finish, or did not get its turn, while its caller could wait."""


class HookCrashed(PrepareError):
    """A hook raised the author's own exception, which is `__cause__`.

    Its text may hold the operator's secrets, such as a command line. Errors reach tenants and the
    listener, so this one has only the type.
    """


@dataclass(frozen=True)
class HookCall(Generic[T]):
    """Author's code, under a hook's name. `on_stuck` gets to finish before anything is ended."""

    hook: str
    run: Callable[[Finish], T]
    devices: Sequence[Device] = ()
    retried: bool = False  # after a TemporaryError
    on_stuck: Callable[[], Awaitable[None]] | None = None


def describe(slot: Slot, now: float, verb: str = "has run for") -> str:
    where = f" on {first_few(slot.devices, 4)}" if slot.devices else ""
    return f"the {slot.hook} hook {verb} {round(now - slot.began, 1):g} s{where}"


class HookRunner:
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

    async def run(self, work: HookCall[T], slot: Slot) -> T:
        """Return only once the author's code has. Raises NodeplugError."""
        execution = self._threads.start(work.run)
        self.unfinished.add(execution)
        self._metrics.add(RUNNING_HOOKS, work.hook)
        try:
            if await self._ends_within(execution, slot, slot.timeout):
                self._metrics.add(HOOK_CALLS, work.hook, "error" if execution.error else "ok")
            else:
                self._metrics.add(HOOK_CALLS, work.hook, "timeout")
                await self._sit_out(execution, work, slot)
        finally:
            if execution.done.is_set():
                self.unfinished.discard(execution)
            self._metrics.add(RUNNING_HOOKS, work.hook, amount=-1)
            self._metrics.observe(HOOK_DURATION, work.hook, value=self._clock.now() - slot.began)
        return _result(work, execution)

    def close(self) -> None:
        self._threads.close()

    async def _sit_out(self, execution: Execution, work: HookCall[Any], slot: Slot) -> None:
        log.warning("%s, which is slow; it goes on", describe(slot, self._clock.now()))
        self._on_slow()
        if await self._ends_within(execution, slot, self._timeouts.stuck):
            log.info("%s", describe(slot, self._clock.now(), "returned after"))
            return
        if work.on_stuck:
            await work.on_stuck()
        if execution.done.is_set():
            return
        cause = describe(slot, self._clock.now(), "has hung for")
        if execution.cancel() and await self._clock.wait(execution.done, self._timeouts.stop):
            # Also if it caught that and returned: half a wipe must not pass for a whole one.
            error = HookTimeout(f"{cause}, and was cancelled", GIVE_TIMEOUTS)
            log.error("%s", error)
            raise error
        self._on_hung(ServeError(cause, GIVE_TIMEOUTS))
        await execution.done.wait()

    async def _ends_within(self, execution: Execution, slot: Slot, seconds: float) -> bool:
        # A timer may fire a hair early, and the scheduler must agree that the time is up.
        while (left := slot.began + seconds - self._clock.now()) > 0:
            if await self._clock.wait(execution.done, left):
                return True
        await asyncio.sleep(0)  # its answer may be in the loop's queue
        return execution.done.is_set()


def _result(work: HookCall[T], execution: Execution) -> T:
    error = execution.error
    if isinstance(error, NodeplugError):
        raise error from None
    if error:
        cause = f"the {work.hook} hook raised {type(error).__name__}"
        raise HookCrashed(cause, "see the driver's log") from error
    return execution.value  # type: ignore[no-any-return]
