"""The one writer that never blocks.

A reader that stops, such as a full pipe or a lost syslog server, must not stop an event loop. So a
write is queued in a `Backlog`, whose own thread does the waiting. The queue is bounded: beyond its
limit lines are dropped and counted, and a warning says so once the reader is back. An `Outlet` is a
descriptor behind a backlog.
"""

import atexit
import io
import logging
import os
import queue
import select
import sys
import threading
from collections.abc import Callable
from typing import Any, ClassVar

from nodeplug.model.errors import with_fix
from nodeplug.model.text import count

log = logging.getLogger(__name__)


class Backlog:
    """`limit` is in the unit of the sizes given to `add`. `reader` is named in the log."""

    dropped: ClassVar[int] = 0  # lines, in the whole process
    _lock = threading.RLock()  # a signal handler or a finalizer may print while it is held

    def __init__(self, reader: str, limit: int) -> None:
        self._reader = reader
        self._limit = limit
        self._size = self._unreported = 0
        self._queue = queue.SimpleQueue[tuple[Callable[[], object], int, int]]()
        self.thread = threading.Thread(target=self._run, name=f"nodeplug {reader}", daemon=True)
        self.thread.start()

    def add(self, write: Callable[[], object], *, size: int = 1, lines: int = 1) -> None:
        with self._lock:
            if self._size >= self._limit:
                self._drop(lines)
                return
            self._size += size
        self._queue.put((write, size, lines))

    def drain(self, seconds: float) -> None:
        """Wait until what was added is written, or the time is up."""
        reached = threading.Event()
        self._queue.put((reached.set, 0, 0))
        reached.wait(seconds)

    def _drop(self, lines: int) -> None:
        with self._lock:
            self._unreported += lines
            Backlog.dropped += lines

    def _run(self) -> None:
        while True:
            self._write(*self._queue.get())

    def _write(self, write: Callable[[], object], size: int, lines: int) -> None:
        try:
            write()
        except Exception:  # there is nowhere to say so, until a later line gets through
            self._drop(lines)
            lines = 0
        missed = 0
        with self._lock:
            self._size -= size
            if lines and self._size <= self._limit // 2:  # with room for the report itself
                missed, self._unreported = self._unreported, 0
        if missed:
            self._write(lambda: self._report(missed), 0, 0)

    def _report(self, missed: int) -> None:
        log.warning(
            with_fix("dropped %s that %s did not take", "see to whatever collects this log"),
            *(count(missed, "line"), self._reader),
            extra={"dropped": missed},
        )


_BACKLOG_BYTES = 1024 * 1024
_LAST_WORDS_SECONDS = 0.75


def never_wait_for_readers() -> bool:
    """From now on no write to `sys.stdout` or `sys.stderr` blocks. Says whether that was done.

    The descriptors stay as they are, since O_NONBLOCK would also hit whoever shares them.
    """
    if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
        return False  # they are somebody else's
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):
            stream.flush()
            outlet: Any = _Outlet(name, stream.fileno())
            text = io.TextIOWrapper(outlet, stream.encoding, stream.errors, line_buffering=True)
            setattr(sys, name, text)
            atexit.register(outlet.drain)
            atexit.register(text.flush)
    return True


class _Outlet(io.RawIOBase):
    mode = "wb"

    def __init__(self, name: str, descriptor: int) -> None:
        self.name = f"<{name}>"
        self._descriptor = descriptor
        self._pid = os.getpid()
        self._backlog = Backlog(name, _BACKLOG_BYTES)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, buffer: Any) -> int:
        data = bytes(buffer)
        if os.getpid() != self._pid:  # a fork has none of our threads
            self._write(data)
        elif data:
            size = len(data) + 300  # what Python needs to keep it
            self._backlog.add(lambda: self._write(data), size=size, lines=data.count(b"\n") or 1)
        return len(data)

    def drain(self) -> None:
        if os.getpid() == self._pid:
            self._backlog.drain(_LAST_WORDS_SECONDS)

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
