"""The record of all that the kubelet saw and did, and waiting for it to change.

Each event wakes every wait, which then looks at its condition again. An error in the background
is kept for whoever waits next, so none is lost.
"""

import asyncio
import inspect
import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from nodeplug._lib.host.clock import Clock
from nodeplug._lib.wire.errors import Code
from nodeplug._text import printable
from nodeplug.kubelet.errors import WaitTimeout

T = TypeVar("T")
Condition = Callable[[], Awaitable[T | None] | T | None]

# A plugin that floods must not fill the memory.
_MAX_EVENTS = 10_000
_MAX_BYTES = 64 * 1024 * 1024


@dataclass(frozen=True)
class Event:
    """One thing that happened. docs/embedded-kubelet.md lists the kinds."""

    number: int
    time: float
    kind: str
    plugin: str = ""  # the resource's or driver's name, once it is known
    endpoint: Path | None = None
    call: str = ""
    request: Any = None  # protobuf messages, as they were on the wire
    response: Any = None
    error: str = ""
    code: Code | None = None
    duration: float = 0.0
    message: str = ""

    def __str__(self) -> str:
        subject = self.plugin or (self.endpoint.name if self.endpoint else "")
        head = " ".join(filter(None, (self.kind, self.call, subject)))
        return printable(": ".join(filter(None, (head, self.message, self.error))))


class Journal:
    def __init__(self, clock: Clock) -> None:
        self.count = 0
        self.pending_calls: dict[int, Event] = {}
        self.hindrances: list[Callable[[], str]] = []  # what else a timeout should mention
        self._clock = clock
        self._entries: deque[tuple[Event, int]] = deque()
        self._bytes = 0
        self._subscribers: list[Callable[[Event], object]] = []
        self._waiters: set[asyncio.Event] = set()
        self._failures: deque[BaseException] = deque(maxlen=10)

    @property
    def events(self) -> list[Event]:
        return [event for event, _ in self._entries]

    def since(self, number: int) -> list[Event]:
        newer = itertools.islice(reversed(self._entries), max(self.count - number, 0))
        return [event for event, _ in newer][::-1]

    def emit(self, kind: str, plugin: str = "", endpoint: Path | None = None, **rest: Any) -> Event:
        self.count += 1
        event = Event(self.count, self._clock.now(), kind, plugin, endpoint, **rest)
        size = sum(m.ByteSize() for m in (event.request, event.response) if m is not None)
        self._entries.append((event, size))
        self._bytes += size
        while len(self._entries) > _MAX_EVENTS or self._bytes > _MAX_BYTES:
            self._bytes -= self._entries.popleft()[1]
        for subscriber in self._subscribers.copy():
            try:
                subscriber(event)
            except Exception as error:
                self.fail(error)
        self.wake()
        return event

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        def unsubscribe() -> None:
            if callback in self._subscribers:
                self._subscribers.remove(callback)

        self._subscribers.append(callback)
        return unsubscribe

    def wake(self) -> None:
        """Have every wait look at its condition again."""
        for waiter in self._waiters:
            waiter.set()

    def fail(self, error: BaseException) -> None:
        """Hand an error from the background to whoever waits next."""
        self._failures.append(error)
        self.wake()

    def raise_failure(self) -> None:
        if self._failures:
            raise self._failures.popleft()

    async def wait(
        self, check: Condition[T], what: str, seconds: float, poll: float | None = None
    ) -> T:
        """The first true result of `check`. `seconds` are real ones, however the clock skips."""
        changed = asyncio.Event()
        self._waiters.add(changed)
        clock = self._clock if self._clock.may_stand_still else Clock()
        try:
            async with clock.timeout(seconds) as limit:
                while True:
                    changed.clear()
                    self.raise_failure()
                    result = check()
                    if found := await result if inspect.isawaitable(result) else result:
                        return found
                    await Clock().wait(changed, poll)
        except TimeoutError:
            if not limit.expired():
                raise
            raise WaitTimeout(f"waited {seconds:g} s for {what}{self._explanation()}") from None
        finally:
            self._waiters.discard(changed)

    def _explanation(self) -> str:
        now = self._clock.now()
        notes = [
            f"{call.plugin or call.endpoint} has not answered {call.call} "
            f"for {now - call.time:.1f} s"
            for call in self.pending_calls.values()
        ]
        errors = (e for e, _ in reversed(self._entries) if e.kind in ("refused", "disconnected"))
        if last := next(errors, None):
            notes.append(f"the last trouble was: {last}")
        notes += filter(None, (hindrance() for hindrance in self.hindrances))
        return "".join(f"; {printable(note)}" for note in notes)
