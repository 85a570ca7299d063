"""Time, as a value that tests can replace."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable


class Clock:
    """Monotonic time, in seconds."""

    may_stand_still = False  # if so, a deadline in real time would pass before ours

    def now(self) -> float:
        return time.monotonic()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Callable[[], None]:
        """Run `callback` on the current loop later. Returns a function that cancels it."""
        return asyncio.get_running_loop().call_later(seconds, callback).cancel

    async def sleep(self, seconds: float) -> None:
        await self.wait(asyncio.Event(), seconds)

    async def wait(self, event: asyncio.Event, seconds: float | None) -> bool:
        """Wait until `event` is set or the time is up, and say whether it is set."""
        if seconds is None or event.is_set():
            return await event.wait()
        try:  # not through `timeout`, whose generator every call of a hook would pay for
            async with asyncio.timeout(None) as limit:
                cancel = self.call_later(seconds, lambda: limit.reschedule(0))
                try:
                    return await event.wait()
                finally:
                    cancel()
        except TimeoutError:
            return event.is_set()

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float | None) -> AsyncIterator[asyncio.Timeout]:
        """Like `asyncio.timeout`, by this clock."""
        async with asyncio.timeout(None) as limit:
            if seconds is None:
                yield limit
                return
            cancel = self.call_later(seconds, lambda: limit.reschedule(0))
            try:
                yield limit
            finally:
                cancel()


class SkippingClock(Clock):
    """Runs like the real clock, and also jumps ahead on request."""

    def __init__(self) -> None:
        self._skipped = 0.0
        self._timers: set[_Timer] = set()

    def now(self) -> float:
        return time.monotonic() + self._skipped

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Callable[[], None]:
        return _Timer(self, self.now() + seconds, callback).cancel

    def advance(self, seconds: float) -> None:
        """Jump ahead, from any thread. Timers that are then due fire in their order."""
        self._skipped += seconds
        for timer in sorted(self._timers.copy(), key=lambda timer: timer.due):
            with contextlib.suppress(RuntimeError):  # its loop has closed
                timer.loop.call_soon_threadsafe(timer.reschedule)


class _Timer:
    def __init__(self, clock: SkippingClock, due: float, callback: Callable[[], object]) -> None:
        self.due = due
        self.loop = asyncio.get_running_loop()
        self._clock = clock
        self._callback = callback
        clock._timers.add(self)
        self._handle = self._schedule()

    def reschedule(self) -> None:
        if self in self._clock._timers:
            self._handle.cancel()
            self._handle = self._schedule()

    def cancel(self) -> None:
        self._clock._timers.discard(self)
        self._handle.cancel()

    def _schedule(self) -> asyncio.TimerHandle:
        return self.loop.call_later(self.due - self._clock.now(), self._fire)

    def _fire(self) -> None:
        self._clock._timers.discard(self)
        self._callback()
