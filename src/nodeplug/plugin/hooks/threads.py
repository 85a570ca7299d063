"""Running an author's code where it can stall neither serving nor exit."""

import asyncio
import contextlib
import inspect
import logging
import queue
import threading
from collections.abc import AsyncIterable, Callable
from typing import Any, TypeAlias

from nodeplug.plugin.snapshot import MAX_DEVICES

log = logging.getLogger(__name__)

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
