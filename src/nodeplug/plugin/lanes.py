"""Running an author's code where it can stall neither serving nor exit."""

import asyncio
import contextlib
import inspect
import logging
import queue
import threading
from collections.abc import AsyncIterable, Callable
from typing import Any, TypeVar

from nodeplug.host.clock import Clock
from nodeplug.model.errors import PrepareError, ServeError

log = logging.getLogger(__name__)

T = TypeVar("T")

_BLOCKED_SECONDS = 2


class HookTimeout(PrepareError):
    """A hook did not finish, or did not get its turn, before the deadline."""


class HookRaised(Exception):
    """Carries whatever the work raised, even SystemExit, which asyncio would act on."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Lane:
    """A daemon thread that does one piece of work at a time, in order of arrival.

    Nothing can interrupt a thread, so late work keeps the lane. Until it ends, other work fails at
    once; if it lasts `stuck_seconds`, `on_stuck` is told.
    """

    def __init__(
        self, clock: Clock, stuck_seconds: float, on_stuck: Callable[[ServeError], None]
    ) -> None:
        self._clock = clock
        self._stuck_seconds = stuck_seconds
        self._on_stuck = on_stuck
        self._turn = asyncio.Lock()
        self._late: str | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    async def run(self, hook: str, work: Callable[[], T], deadline: float) -> T:
        """Raises HookTimeout or HookRaised. Cancelling this does not stop work that has begun."""
        await self._take_turn(hook, deadline)
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[tuple[Any, Exception | None]] = loop.create_future()
        began = self._clock.now()
        cancel_timer: Callable[[], None]

        def settle(value: Any, error: Exception | None) -> None:
            if not outcome.done():
                outcome.set_result((value, error))

        def overran() -> None:
            nonlocal cancel_timer
            self._late = hook
            self._turn.release()  # so that those in the queue learn of it
            spent = self._clock.now() - began
            cancel_timer = self._clock.call_later(self._stuck_seconds - spent, stuck)
            cause = f"the {hook} hook timed out after {spent:.3g} s"
            settle(None, HookTimeout(cause, "give each call that it makes a timeout"))

        def stuck() -> None:
            cause = f"the {hook} hook has hung for {self._clock.now() - began:.0f} s"
            self._on_stuck(ServeError(cause, "give each call that it makes a timeout"))

        def finished(value: Any, error: Exception | None) -> None:
            cancel_timer()
            if self._late:
                self._late = None
            else:
                self._turn.release()
            settle(value, error)

        def job() -> None:
            try:
                result: tuple[Any, Exception | None] = (work(), None)
            except BaseException as error:
                result = (None, HookRaised(error))
            with contextlib.suppress(RuntimeError):  # serving ended meanwhile
                loop.call_soon_threadsafe(finished, *result)

        cancel_timer = self._clock.call_later(deadline - began, overran)
        self._submit(job)
        value, error = await outcome
        if error:
            raise error
        return value  # type: ignore[no-any-return]

    def close(self) -> None:
        self._jobs.put(None)

    async def _take_turn(self, hook: str, deadline: float) -> None:
        if deadline <= self._clock.now():  # it would count as hung at once, and fail other calls
            raise HookTimeout(f"there was no time left for the {hook} hook", "try again")
        try:
            async with self._clock.timeout(deadline - self._clock.now()):
                await self._turn.acquire()
        except TimeoutError:
            raise HookTimeout(
                f"the {hook} hook timed out waiting behind other hooks", "make them quicker"
            ) from None
        if self._late:
            self._turn.release()
            raise HookTimeout(
                f"the {hook} hook cannot run: an earlier {self._late} timed out and still hangs",
                f"restart the plugin, and give each call that {self._late} makes a timeout",
            )

    def _submit(self, job: Callable[[], None]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="nodeplug-hooks", daemon=True)
            self._thread.start()
        self._jobs.put(job)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # or it would pin its result, perhaps a whole scan, until the next one


class HookLoop:
    """The event loop of async hooks. They share it, so what `start` opens works in all of them."""

    def __init__(self) -> None:
        self._starting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False
        self._blocked = False

    def finish(self, returned: Any) -> Any:
        """On a lane: turn what a plain or async hook returned into its result."""
        if not (inspect.isawaitable(returned) or isinstance(returned, AsyncIterable)):
            return returned
        loop = self._start()
        if self._responds(loop):
            value, error = asyncio.run_coroutine_threadsafe(_complete(returned), loop).result()
        else:
            # The other lane's hook has blocked the shared loop. That must not take this lane too.
            value, error = asyncio.run(_complete(returned))
        if error:
            raise error
        return value

    def close(self) -> None:
        """Cancel the author's remaining tasks, without waiting for them."""

        def end() -> None:
            self._closed = True
            asyncio.get_running_loop().stop()

        if self._loop:
            self._loop.call_soon_threadsafe(end)

    def _start(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                self._loop = loop = asyncio.new_event_loop()
                name = "nodeplug-async-hooks"
                threading.Thread(target=self._run, args=(loop,), name=name, daemon=True).start()
            return self._loop

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        """Only `close` ends it: not an author who cancels every task, stops the loop or exits."""
        with asyncio.Runner(loop_factory=lambda: loop):
            while not self._closed:
                try:
                    loop.run_forever()
                except (SystemExit, KeyboardInterrupt):
                    log.exception("a task of the driver tried to exit, which ends only that task")

    def _responds(self, loop: asyncio.AbstractEventLoop) -> bool:
        if self._blocked:
            return False
        answered = threading.Event()
        loop.call_soon_threadsafe(answered.set)
        if answered.wait(_BLOCKED_SECONDS):
            return True
        self._blocked = True
        loop.call_soon_threadsafe(setattr, self, "_blocked", False)
        return False


async def _complete(returned: Any) -> tuple[Any, BaseException | None]:
    try:
        if isinstance(returned, AsyncIterable):
            return [item async for item in returned], None
        return await returned, None
    except BaseException as error:  # SystemExit would end the loop
        return None, error
