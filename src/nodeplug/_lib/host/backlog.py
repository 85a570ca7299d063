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

from nodeplug._text import count
from nodeplug.errors import with_fix

log = logging.getLogger(__name__)

_BACKLOG_BYTES = 1024 * 1024
_LAST_WORDS_SECONDS = 0.75


class Backlog:
    """`limit` is in the unit of the sizes given to `add`. `reader` is named in the log."""

    dropped: ClassVar[int] = 0  # lines, in the whole process
    _lock = threading.RLock()  # a signal handler or a finalizer may print while it is held

    def __init__(self, reader: str, limit: float) -> None:
        self._reader = reader
        self._limit = limit
        self.size = self._unreported = 0
        self._queue = queue.SimpleQueue[tuple[Callable[[], object], int, int] | None]()
        self.thread = threading.Thread(target=self._run, name=f"nodeplug {reader}", daemon=True)
        self.thread.start()

    def add(self, write: Callable[[], object], *, size: int = 1, lines: int = 1) -> None:
        with self._lock:
            if self.size >= self._limit:
                self._drop(lines)
                return
            self.size += size
        self._queue.put((write, size, lines))

    def drain(self, seconds: float) -> None:
        """Wait until what was added is written, or the time is up."""
        reached = threading.Event()
        self._queue.put((reached.set, 0, 0))
        reached.wait(seconds)

    def close(self) -> None:
        """Its thread ends once what was added is written."""
        self._queue.put(None)

    def _drop(self, lines: int) -> None:
        with self._lock:
            self._unreported += lines
            Backlog.dropped += lines

    def _run(self) -> None:
        while entry := self._queue.get():
            self._write(*entry)

    def _write(self, write: Callable[[], object], size: int, lines: int) -> None:
        try:
            write()
        except Exception:  # there is nowhere to say so, until a later line gets through
            self._drop(lines)
            lines = 0
        missed = 0
        with self._lock:
            self.size -= size
            if lines and self.size <= self._limit // 2:  # with room for the report itself
                missed, self._unreported = self._unreported, 0
        if missed:
            self._write(lambda: self._report(missed), 0, 0)

    def _report(self, missed: int) -> None:
        log.warning(
            with_fix("dropped %s that %s did not take", "see to whatever collects this log"),
            *(count(missed, "line"), self._reader),
            extra={"dropped": missed},
        )


class Outlet(io.RawIOBase):
    """`error` is the last that a write met, such as a closed pipe."""

    mode = "wb"

    def __init__(self, name: str, descriptor: int, limit: float = _BACKLOG_BYTES) -> None:
        self.error: OSError | None = None
        self.name = f"<{name}>"
        self._descriptor = descriptor
        self._pid = os.getpid()
        self.backlog = Backlog(name, limit)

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
            self.backlog.add(lambda: self._write(data), size=size, lines=data.count(b"\n") or 1)
        return len(data)

    def drain(self) -> None:
        if os.getpid() == self._pid:
            self.backlog.drain(_LAST_WORDS_SECONDS)

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError as error:
                self.error = error
                raise


def never_wait_for_readers() -> None:
    """From now on no write to `sys.stdout` or `sys.stderr` blocks.

    The descriptors stay as they are, since O_NONBLOCK would also hit whoever shares them.
    """
    if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
        return  # they are somebody else's
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):
            stream.flush()
            outlet: Any = Outlet(name, stream.fileno())
            text = io.TextIOWrapper(outlet, stream.encoding, stream.errors, line_buffering=True)
            setattr(sys, name, text)
            atexit.register(outlet.drain)
            atexit.register(text.flush)


def never_blocks(stream: object) -> bool:
    return isinstance(getattr(stream, "buffer", None), Outlet)
