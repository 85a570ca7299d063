"""Learning that files have changed: inotify, or polling where there is none."""

import asyncio
import contextlib
import errno
import fnmatch
import logging
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from nodeplug.host.files import MAX_LINKS, entries

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1 if sys.platform != "linux" else 1.0
_MAGIC = re.compile(r"[*?[]")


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
    batches and carry no detail: look at the files again.
    """

    def __init__(self, on_change: Callable[[], object], *, poll: bool = False) -> None:
        self._on_change = on_change
        self._patterns: frozenset[str] = frozenset()
        self._source: _Inotify | _Poller = _Poller(self._changed)
        if sys.platform == "linux" and not poll:
            try:
                self._source = _Inotify(self._changed)
            except OSError as error:
                self._fall_back(error)

    def watch(self, patterns: Iterable[str | os.PathLike[str]]) -> bool:
        """Replace the patterns. Returns whether one is new, so that a change may be unseen."""
        wanted = frozenset(map(_absolute, patterns))
        grew = not wanted <= self._patterns
        if wanted != self._patterns:
            self._patterns = wanted
            self._follow()
        return grew

    def close(self) -> None:
        self._source.close()

    def _changed(self) -> None:
        self._follow()
        self._on_change()

    def _follow(self) -> None:
        try:
            self._source.follow(self._patterns)
        except OSError as error:
            self._source.close()
            self._fall_back(error)
            self._source.follow(self._patterns)

    def _fall_back(self, error: OSError) -> None:
        log.warning(
            "cannot use inotify (%s), so files are polled. Fix: raise the sysctls "
            "fs.inotify.max_user_instances and fs.inotify.max_user_watches",
            error.strerror,
        )
        self._source = _Poller(self._changed)


class _Inotify:
    def __init__(self, on_change: Callable[[], None]) -> None:
        from asyncinotify import Inotify

        self._on_change = on_change
        self._inotify = Inotify(sync_timeout=0, cache_size=1024)
        self._interests: dict[Any, list[_Interest]] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._inotify.fd, self._read)

    def follow(self, patterns: frozenset[str]) -> None:
        # A directory made between planning and watching sends no event, so plan until it is still.
        plan: dict[str, _Interest] = {}
        while (fresh := _plan(patterns)) != plan:
            plan = fresh
            self._apply(plan)
        if not plan:
            self._apply(plan)

    def _apply(self, plan: dict[str, _Interest]) -> None:
        from asyncinotify import Mask

        listing = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB | Mask.ONLYDIR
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
        self._interests = interests

    def _read(self) -> None:
        changed = False
        while event := self._inotify.sync_get():
            changed = changed or self._matters(event)
        if changed:
            self._on_change()

    def _matters(self, event: Any) -> bool:
        from asyncinotify import Mask

        if event.name is None:
            return bool(event.mask & (Mask.Q_OVERFLOW | Mask.UNMOUNT))
        return any(i.matches(str(event.name)) for i in self._interests.get(event.watch, ()))

    def close(self) -> None:
        self._loop.remove_reader(self._inotify.fd)
        self._inotify.close()


class _Poller:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._patterns: frozenset[str] = frozenset()
        self._seen: dict[str, tuple[int, ...]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def follow(self, patterns: frozenset[str]) -> None:
        self._patterns = patterns
        self._seen = self._look()
        self._schedule()

    def _schedule(self) -> None:
        self.close()
        self._timer = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll)

    def _poll(self) -> None:
        self._schedule()
        if self._look() != self._seen:
            self._on_change()

    def _look(self) -> dict[str, tuple[int, ...]]:
        seen: dict[str, tuple[int, ...]] = {}
        for directory, interest in _plan(self._patterns).items():
            for name in filter(interest.matches, entries(directory)):
                path = os.path.join(directory, name)
                with contextlib.suppress(OSError):
                    info = os.lstat(path)
                    changed = 0 if stat.S_ISDIR(info.st_mode) else info.st_ctime_ns
                    seen[path] = (info.st_ino, info.st_mode, changed)
        return seen

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
