"""Locks that several processes share, and that die with their holder."""

import asyncio
import contextlib
import fcntl
import functools
import os
import struct
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path

from nodeplug._lib.host.backoff import Backoff
from nodeplug._names import digest


class FileLock:
    """An open file description lock, the kind that Go's DRA library takes too.

    Two FileLocks exclude each other even within one process. One FileLock has one holder at a
    time: do not share it between tasks. The file is never removed, because then two holders could
    lock different files.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    @property
    def held(self) -> bool:
        return self._descriptor is not None

    def try_acquire(self) -> bool:
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            _set_lock(descriptor, held=True)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError | PermissionError):
                return False
            raise
        self._descriptor = descriptor
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            # Closing is not enough: a process that a hook has forked shares the descriptor.
            with contextlib.suppress(OSError):
                _set_lock(self._descriptor, held=False)
            os.close(self._descriptor)
            self._descriptor = None

    async def acquire(self) -> None:
        """It retries, because a blocked `fcntl` could not be cancelled."""
        backoff = Backoff(first=0.001, last=0.05, jitter=False)
        while not self.try_acquire():
            await asyncio.sleep(backoff.pause())

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *exception: object) -> None:
        self.release()


class RangeLocks:
    """Named locks, each on one byte of one file. A lock on the whole file excludes them all.

    The users of one RangeLocks share what it holds: it keeps out only other processes and other
    RangeLocks. The file's first bytes hold a value of the users' own.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._guard = threading.Lock()  # a lock may be released on any thread
        self._exchanging = threading.Lock()
        self._descriptor = -1
        self._users: Counter[int] = Counter()

    @property
    def is_open(self) -> bool:
        return bool(self._users)

    async def acquire(self, names: Iterable[Hashable]) -> Callable[[], None]:
        """All or none, so that there is no deadlock. Returns a function that releases them."""
        offsets = {1 + int(digest(repr(name)), 16) // 4 for name in names}
        backoff = Backoff(first=0.001, last=0.05, jitter=False)
        while not self._try(offsets):
            await asyncio.sleep(backoff.pause())
        return functools.partial(self._release, offsets)

    def read(self) -> bytes:
        """The value. Only while something is locked."""
        return os.pread(self._descriptor, 64, 0)

    @contextlib.contextmanager
    def exchanging(self, value: bytes) -> Iterator[bytes]:
        """Yield the value, and replace it in place, which needs no free space. It blocks."""
        with self._exchanging:
            while not _try_lock(self._descriptor, 0):
                time.sleep(0.001)
            try:
                old = self.read()
                os.pwrite(self._descriptor, value, 0)
                os.ftruncate(self._descriptor, len(value))
                yield old
            finally:
                _set_lock(self._descriptor, held=False, byte=0)

    def _try(self, offsets: set[int]) -> bool:
        taken = set()
        try:
            with self._guard:
                if not self._users and offsets:
                    self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
                for offset in offsets:
                    self._users[offset] += 1
                    taken.add(offset)
                    if self._users[offset] == 1 and not _try_lock(self._descriptor, offset):
                        return False
                taken = set()
                return True
        finally:
            self._release(taken)

    def _release(self, offsets: set[int]) -> None:
        with self._guard:
            for offset in offsets:
                self._users[offset] -= 1
                if not self._users[offset]:
                    del self._users[offset]
                    with contextlib.suppress(OSError):
                        _set_lock(self._descriptor, held=False, byte=offset)
            if offsets and not self._users:
                os.close(self._descriptor)


@contextlib.contextmanager
def marking(directory: Path) -> Iterator[None]:
    """Any number of processes may mark a directory. It never waits, so it is only a hint."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(_flocked(directory, fcntl.LOCK_SH))
        yield


def is_marked(directory: Path) -> bool:
    try:
        with _flocked(directory, fcntl.LOCK_EX):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)


@contextlib.contextmanager
def _flocked(directory: Path, kind: int) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # as in `FileLock.release`
        os.close(descriptor)


def _try_lock(descriptor: int, byte: int | None) -> bool:
    try:
        _set_lock(descriptor, held=True, byte=byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _set_lock(descriptor: int, *, held: bool, byte: int | None = None) -> None:
    start, length = (0, 0) if byte is None else (byte, 1)
    if sys.platform == "linux":
        kind = fcntl.F_WRLCK if held else fcntl.F_UNLCK
        request = struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
    elif byte is None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN)
    else:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN, 1, start)
