"""Learning that files have changed: inotify, or polling where there is none."""

import asyncio
import contextlib
import errno
import fnmatch
import logging
import os
import queue
import re
import select
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nodeplug._lib.host.files import MAX_LINKS, entries, fix_for

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1 if sys.platform != "linux" else 1.0
# A file that keeps changing gets a fifth of a core, after a burst in which nothing is delayed.
_SHARE_OF_CORE = 0.2
_BURST_SECONDS = 0.5
_EVENTS_AT_ONCE = 20_000  # more than the kernel queues, unless they keep coming
_PLANS_AT_ONCE = 3
_MAGIC = re.compile(r"[*?[]")

_Request = tuple[frozenset[str], Future[bool]]


@dataclass
class _Interest:
    """The entries of one directory that matter."""

    names: set[str] = field(default_factory=set)
    globs: set[str] = field(default_factory=set)
    # Only where a regular file matters: in /dev, every close of /dev/null would be an event.
    writes: bool = False

    def matches(self, name: str) -> bool:
        return name in self.names or any(fnmatch.fnmatchcase(name, glob) for glob in self.globs)


def _plan(patterns: Iterable[str]) -> dict[str, _Interest]:
    """Every directory in which a change can alter what the patterns lead to."""
    plan: dict[str, _Interest] = {}
    pending = [("/", tuple(pattern.split("/")), 0) for pattern in patterns]
    while pending:
        directory, parts, links = pending.pop()
        if parts and parts[0] in ("", ".", ".."):
            parent = os.path.dirname(directory) if parts[0] == ".." else directory
            pending.append((parent, parts[1:], links))
            continue
        interest = plan.setdefault(directory, _Interest())
        # A pattern that ends at a directory means that directory's own entries.
        part = parts[0] if parts else "*"
        interest.names.add(part)  # a real name may look like a glob
        names = [part]
        if _MAGIC.search(part):
            interest.globs.add(part)
            names = [name for name in entries(directory) if interest.matches(name)]
        for name in names:
            path = os.path.join(directory, name)
            with contextlib.suppress(OSError, ValueError):
                mode = os.lstat(path).st_mode
                if stat.S_ISREG(mode):
                    interest.writes = True
                elif parts and stat.S_ISDIR(mode):
                    pending.append((path, parts[1:], links))
                elif parts and stat.S_ISLNK(mode) and links < MAX_LINKS:
                    target = os.readlink(path)
                    base = "/" if target.startswith("/") else directory
                    pending.append((base, (*target.split("/"), *parts[1:]), links + 1))
    return plan


def _absolute(pattern: str | os.PathLike[str]) -> str:
    """Asks for the working directory only if it must, since that may have been removed."""
    return os.fspath(pattern) if os.path.isabs(pattern) else os.path.join(os.getcwd(), pattern)


class FileEvents:
    """Calls `on_change`, on the current loop, when something that a pattern names changes.

    A pattern is a path, with `*`, `?` or `[...]` in any component. It need not exist, and links in
    it are followed. If it names a directory, the entries of that directory count. Events come in
    batches and carry no detail: look at the files again. All walking is done on its own thread.
    `rest` is the least time between two batches.
    """

    def __init__(
        self, on_change: Callable[[], object], *, poll: bool = False, rest: float = 0
    ) -> None:
        self._on_change = on_change
        self._rest = rest
        self._loop = asyncio.get_running_loop()
        self.patterns: frozenset[str] = frozenset()
        self._closed = False
        self._requests = queue.SimpleQueue[_Request | None]()
        self._source: _Inotify | _Poller = _Poller()
        if sys.platform == "linux" and not poll:
            try:
                self._source = _Inotify()
            except OSError as error:
                self._fall_back(error)
        threading.Thread(target=self._serve, name="nodeplug file events", daemon=True).start()

    async def follow(self, patterns: Iterable[str | os.PathLike[str]]) -> bool:
        """Replace the patterns. Returns whether one is new, so that a change may be unseen."""
        request = self._request(patterns)
        return await asyncio.wrap_future(request) if request else False

    def watch(self, patterns: Iterable[str | os.PathLike[str]]) -> bool:
        """`follow` for a caller that cannot await. It blocks, so give it only a few plain paths."""
        request = self._request(patterns)
        return request.result() if request else False

    def close(self) -> None:
        self._closed = True
        self._send(None)

    def _request(self, patterns: Iterable[str | os.PathLike[str]]) -> Future[bool] | None:
        wanted = frozenset(map(_absolute, patterns))
        if wanted == self.patterns or self._closed:
            return None
        self.patterns = wanted
        answer = Future[bool]()
        answer.set_running_or_notify_cancel()  # it takes effect even if the caller leaves
        self._send((wanted, answer))
        return answer

    def _send(self, request: _Request | None) -> None:
        self._requests.put(request)
        self._source.wake()

    def _notify(self) -> None:
        if not self._closed:
            self._on_change()

    def _serve(self) -> None:
        try:
            self._run()
        except (OSError, ValueError):
            if not self._closed:  # at exit, the library closes its descriptor under this thread
                raise

    def _run(self) -> None:
        patterns: frozenset[str] = frozenset()
        rest = paid_at = 0.0
        while True:
            try:
                request = self._requests.get(timeout=rest)
            except queue.Empty:
                self._source.wait()
                began = time.thread_time()
                told = self._look(patterns)
                now = time.monotonic()
                paid_at = max(paid_at, now) + (time.thread_time() - began) / _SHARE_OF_CORE
                rest = max(self._source.pause, told * self._rest, paid_at - now - _BURST_SECONDS)
                continue
            if request is None:
                self._source.close()
                return
            wanted, answer = request
            try:
                self._look(wanted, new=True)
                answer.set_result(not wanted <= patterns)
            except Exception as error:
                answer.set_exception(error)
            patterns = wanted

    def _look(self, patterns: frozenset[str], *, new: bool = False) -> bool:
        """The watches are renewed before anyone is told, so that their next look misses nothing."""
        changed = self._source.changed()
        if changed or new:
            try:
                self._source.follow(patterns)
            except OSError as error:
                self._source.close()
                self._fall_back(error)
                self._source.follow(patterns)
                changed = True  # its unread events are lost
        if changed:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._notify)
        return changed

    def _fall_back(self, error: OSError) -> None:
        fix = "raise the sysctls fs.inotify.max_user_instances and fs.inotify.max_user_watches"
        try:  # EMFILE stands for the limit on inotify instances as well as that on descriptors
            os.close(os.open("/", os.O_RDONLY))
        except OSError as shortage:
            fix = fix_for(shortage, fix)
        log.warning("cannot use inotify (%s), so files are polled. Fix: %s", error.strerror, fix)
        self._source = _Poller()


class Removals:
    """Names each file that leaves one directory, with no work for other changes or other files.

    It reports nothing where inotify is missing or used up, so its user must also look by itself.
    """

    def __init__(self, directory: Path, on_removal: Callable[[str], None]) -> None:
        self._directory = directory
        self._on_removal = on_removal
        self._inotify = None
        if sys.platform == "linux":
            from asyncinotify import Inotify

            with contextlib.suppress(OSError):
                self._inotify = Inotify(sync_timeout=0, cache_size=1024)
                asyncio.get_running_loop().add_reader(self._inotify.fd, self._read)

    def renew(self) -> None:
        """Watch the directory that is at the path now."""
        if self._inotify:
            from asyncinotify import Mask

            with contextlib.suppress(OSError):
                self._inotify.add_watch(self._directory, Mask.DELETE | Mask.MOVED_FROM)

    def close(self) -> None:
        if self._inotify:
            asyncio.get_running_loop().remove_reader(self._inotify.fd)
            self._inotify.close()

    def _read(self) -> None:
        while self._inotify and (event := self._inotify.sync_get()):
            if event.name:
                self._on_removal(str(event.name))


class _Inotify:
    pause = 0.0

    def __init__(self) -> None:
        from asyncinotify import Inotify

        with contextlib.ExitStack() as stack:
            self._inotify = stack.enter_context(Inotify(sync_timeout=0, cache_size=1024))
            waker = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._waker = stack.enter_context(open(waker, "rb", buffering=0))
            self._opened = stack.pop_all()
        self._closing = threading.Lock()
        self._interests: dict[Any, list[_Interest]] = {}
        self._unsettled = False

    def wait(self) -> None:
        if not self._unsettled:
            poll = select.poll()
            poll.register(self._inotify.fd, select.POLLIN)
            poll.register(self._waker, select.POLLIN)
            poll.poll()
        self._waker.read(8)

    def wake(self) -> None:
        with self._closing:
            if not self._waker.closed:
                os.eventfd_write(self._waker.fileno(), 1)

    def changed(self) -> bool:
        changed = self._unsettled
        for _ in range(_EVENTS_AT_ONCE):
            if not (event := self._inotify.sync_get()):
                return changed
            changed = changed or self._matters(event)
        self.wake()  # for the rest
        return changed

    def follow(self, patterns: frozenset[str]) -> None:
        # What is made in a directory before that is watched sends no event, so plan again.
        self._unsettled = all(self._apply(_plan(patterns)) for _ in range(_PLANS_AT_ONCE))

    def _apply(self, plan: dict[str, _Interest]) -> bool:
        """Returns whether a directory is new."""
        from asyncinotify import Mask

        listing = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB
        listing |= Mask.ONLYDIR | Mask.EXCL_UNLINK  # a file without a name is no entry
        interests: dict[Any, list[_Interest]] = {}
        for directory, interest in plan.items():
            mask = listing | Mask.CLOSE_WRITE if interest.writes else listing
            try:
                watch = self._inotify.add_watch(directory, mask)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.ENOMEM):
                    raise
                continue  # gone already, or not ours to read
            interests.setdefault(watch, []).append(interest)
        for watch in self._interests.keys() - interests.keys():
            with contextlib.suppress(OSError):
                self._inotify.rm_watch(watch)
        before, self._interests = self._interests, interests
        return not interests.keys() <= before.keys()

    def _matters(self, event: Any) -> bool:
        from asyncinotify import Mask

        if event.name is None:
            return bool(event.mask & (Mask.Q_OVERFLOW | Mask.UNMOUNT))
        return any(i.matches(str(event.name)) for i in self._interests.get(event.watch, ()))

    def close(self) -> None:
        with self._closing:
            self._waker.close()
        self._opened.close()


class _Poller:
    """Its pause is all the waiting that it needs."""

    def __init__(self) -> None:
        self.pause = _POLL_SECONDS
        self._patterns: frozenset[str] = frozenset()
        self._seen: dict[str, tuple[int, ...]] = {}
        self._missed = False

    def wait(self) -> None: ...

    def wake(self) -> None: ...

    def close(self) -> None: ...

    def changed(self) -> bool:
        before, self._seen = self._seen, _look_at(self._patterns)
        missed, self._missed = self._missed, False
        return missed or self._seen != before

    def follow(self, patterns: frozenset[str]) -> None:
        if patterns != self._patterns:
            seen = _look_at(patterns)
            self._missed = self.changed()  # the old patterns count until the new ones do
            self._patterns, self._seen = patterns, seen


def _look_at(patterns: frozenset[str]) -> dict[str, tuple[int, ...]]:
    seen: dict[str, tuple[int, ...]] = {}
    for directory, interest in _plan(patterns).items():
        for name in filter(interest.matches, entries(directory)):
            path = os.path.join(directory, name)
            with contextlib.suppress(OSError):
                info = os.lstat(path)
                changed = 0 if stat.S_ISDIR(info.st_mode) else info.st_ctime_ns
                seen[path] = (info.st_ino, info.st_mode, changed)
    return seen
