"""Reading a broken node and its cluster, so that no source can hold up or bring down the others.

All sources share one deadline, and one that fails is reported as skipped. The node's files are
read wherever its root is mounted, and any of them may be junk. The API server gets only GETs, a
page at a time.
"""

import asyncio
import contextlib
import errno
import fnmatch
import os
import stat
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from nodeplug._lib.host.files import resolve, under
from nodeplug._lib.host.procfs import Procfs
from nodeplug._lib.kube.client import ApiClient
from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.objects import Object, at
from nodeplug.doctor.facts import TOO_SLOW, SkippedSource
from nodeplug.doctor.redaction import clean

T = TypeVar("T")
_LARGEST = 16 << 20
_MOST_NAMED = 20


class Gathering:
    def __init__(self, seconds: float, progress: Callable[[str], None]) -> None:
        self.skipped: list[SkippedSource] = []
        self._deadline = asyncio.get_running_loop().time() + seconds
        self._progress = progress
        self._open: dict[str, str] = {}

    def skip(self, name: str, reason: str) -> None:
        if (skipped := SkippedSource(name, reason)) not in self.skipped:
            self.skipped.append(skipped)

    def advance(self, name: str, done: str = "") -> None:
        self._open[name] = f"{name} ({done})" if done else name
        self._progress(f"Reading {', '.join(self._open.values())}")

    def finish(self, name: str) -> None:
        self._open.pop(name, None)

    async def read(self, name: str, source: Awaitable[T], seconds: float | None = None) -> T | None:
        """The source's value, or None with the reason noted."""
        now = asyncio.get_running_loop().time()
        deadline = min(self._deadline, now + seconds) if seconds else self._deadline
        self.advance(name)
        try:
            async with asyncio.timeout_at(deadline):
                return await source
        except Unavailable as error:
            reason = str(error)
        except TimeoutError:
            reason = TOO_SLOW
        except Exception as error:
            # The doctor runs on broken nodes, where anything may hold anything. The error's text
            # could quote what was read, so only its type is kept.
            reason = f"What it holds makes no sense ({type(error).__name__})."
        finally:
            self.finish(name)
        if all(each.id != name for each in self.skipped):  # many nodes refuse alike
            self.skip(name, reason)
        return None


class AbandoningExecutor(ThreadPoolExecutor):
    """Runs each job on a thread that nobody waits for, not even at exit.

    A dead mount or name server blocks its caller for minutes, and cannot be interrupted.
    """

    def submit(self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            # Setting the result tells the event loop, which may have been closed by then.
            with contextlib.suppress(RuntimeError):
                try:
                    future.set_result(job(*args, **kwargs))
                except Exception as error:
                    future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


class Unavailable(Exception):
    """A source cannot be read. The text says why, and what access would help."""


class HostFiles:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.procfs = Procfs(root / "proc")

    def local(self, path: str) -> Path:
        """Where this process finds a path of the host, with the host's own links followed."""
        if "\0" in path:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return under(self.root, resolve(self.root, path))

    def stat(self, path: str) -> os.stat_result | None:
        try:
            return self.local(path).stat()
        except OSError:
            return None

    def read(self, path: str, limit: int = _LARGEST) -> bytes:
        """Raises OSError, also for what is too large, and for a pipe or device."""
        local = self.local(path)
        if not stat.S_ISREG(local.stat().st_mode):  # even opening a device can act on it
            raise OSError(errno.EINVAL, "Not a regular file")
        with local.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise OSError(errno.EFBIG, f"Larger than {limit >> 20} MiB")
        return data

    def entries(self, directory: str) -> list[str]:
        return [os.path.join(directory, name) for name in sorted(os.listdir(self.local(directory)))]

    def glob(self, pattern: str) -> list[str]:
        """The paths that match, leaving out directories that cannot be listed."""
        directory, name = os.path.split(pattern)
        found: list[str] = []
        for parent in self.glob(directory) if "*" in directory else [directory]:
            try:
                paths = self.entries(parent)
            except OSError:
                continue
            found += [path for path in paths if fnmatch.fnmatch(os.path.basename(path), name)]
        return found

    def same(self, one: str, other: str) -> bool:
        first, second = self.stat(one), self.stat(other)
        return one == other or bool(first and second and os.path.samestat(first, second))


def refusal(error: ApiError, access: str) -> str:
    """It ends as `facts.NEEDS_ACCESS` expects, and is short enough to keep that end."""
    need = "permission" if error.status in (401, 403) else "to be able"
    return f"{clean(error.cause)[:800]}. It needs {need} to {access}."


class ApiReader:
    def __init__(
        self, client: ApiClient, sources: Gathering, unreadable: dict[str, list[str]]
    ) -> None:
        self._unreadable = unreadable
        self.client = client
        self.sources = sources
        self.partial = False  # whether a list had to be confined to one namespace

    async def read(
        self, name: str, access: str, source: Awaitable[T], seconds: float | None = None
    ) -> T | None:
        async def explained() -> T:
            try:
                return await source
            except ApiError as error:
                raise Unavailable(refusal(error, access)) from None

        return await self.sources.read(name, explained(), seconds)

    async def each(
        self,
        version: str,
        plural: str,
        reduce: Callable[[Object], T],
        fields: str | None = None,
        *,
        at_least: str = "",
    ) -> AsyncIterator[T]:
        """What `reduce` makes of each object. One on which it fails is named, and left out."""
        async for obj in self._permitted(version, plural, fields, at_least):
            try:
                reduced = reduce(obj)
            except Exception as error:  # its text could quote the object
                self._leave_out(plural, obj, type(error).__name__)
            else:
                yield reduced

    def _leave_out(self, plural: str, obj: Object, why: str) -> None:
        parts = at(obj, "metadata", "namespace"), at(obj, "metadata", "name")
        name = "/".join(part for part in parts if isinstance(part, str)) or "without a name"
        (names := self._unreadable.setdefault(plural, [])).append(name)
        which = f"{name} makes" if len(names) <= _MOST_NAMED else "more make"
        self.sources.skip("object", f"Of the {plural}, {which} no sense ({why}).")

    async def _permitted(
        self, version: str, plural: str, fields: str | None, at_least: str
    ) -> AsyncIterator[Object]:
        """From all namespaces, or if that is forbidden from the namespace `at_least`."""
        try:
            async for obj in self._each(version, plural, fields, None):
                yield obj
        except ApiError as error:
            if error.status != 403 or not at_least:
                raise
            self.partial = True
            async for obj in self._each(version, plural, fields, at_least):
                yield obj
            self.sources.skip(
                "other-namespaces", f"It needs permission to list {plural} beyond {at_least}."
            )

    async def _each(
        self, version: str, plural: str, fields: str | None, namespace: str | None
    ) -> AsyncIterator[Object]:
        seen = 0
        async for page in self.client.collection(version, plural, namespace).pages(fields=fields):
            for obj in page.items:
                yield obj
            seen += len(page.items)
            page.items.clear()  # before the next is read
            self.sources.advance(plural, f"{seen:,}")
        self.sources.finish(plural)
