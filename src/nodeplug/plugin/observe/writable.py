"""A plugin that cannot write what its pods need is not ready, and attracts no pods."""

import asyncio
import errno
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from nodeplug._lib.host.files import fix_for
from nodeplug.errors import Reason
from nodeplug.plugin.context import Context
from nodeplug.plugin.snapshot import ResourceDevices

log = logging.getLogger(__name__)

_PROBE_SECONDS = 10
_HUNG_SECONDS = 30
_FIX = "mount it read-write, and see that its file system works and has free space"


async def require_writable(
    context: Context,
    what: str,
    directories: Callable[[], Iterable[Path]],
    needs_it: Callable[[ResourceDevices], bool],
) -> NoReturn:
    """Try writing `what` now and then, and whenever the status is asked for.

    While that fails, no free device is offered of a resource that `needs_it`.
    """
    key = f"writing {what}"
    probing: asyncio.Task[None] | None = None

    def report(reason: Reason | None) -> None:
        context.inventory.cannot_write(key, reason, needs_it)
        if context.status.set(key, reason):
            log.log(logging.ERROR if reason else logging.INFO, "%s", reason or f"{key} works again")

    async def probe(paths: list[Path]) -> None:
        where = " or ".join(map(str, paths))
        cause = f"cannot write {what} to {where}: the file system does not answer"
        silent = Reason("unwritable", cause, _FIX)
        timer = asyncio.get_running_loop().call_later(_HUNG_SECONDS, report, silent)
        try:
            report(await asyncio.to_thread(why_unwritable, what, paths) if paths else None)
        finally:
            timer.cancel()

    def look() -> asyncio.Task[None]:
        nonlocal probing
        if probing is None or probing.done():  # so a hung disk takes only one thread
            probing = tasks.create_task(probe(list(directories())))
        return probing

    async with asyncio.TaskGroup() as tasks:
        with context.status.refreshed_by(look):
            while True:
                look()
                await context.clock.sleep(_PROBE_SECONDS)


def why_unwritable(what: str, directories: list[Path]) -> Reason | None:
    for directory in directories:
        try:
            # Whoever writes makes what is missing.
            path = next(p for p in (directory, *directory.parents) if os.path.lexists(p))
            _try_writing(path)
        except OSError as error:
            if not os.path.lexists(path):  # it has gone meanwhile
                continue
            cause = f"cannot write {what} to {directory}: {error.strerror}"
            return Reason("unwritable", cause, fix_for(error, _FIX))
    return None


def _try_writing(directory: Path) -> None:
    """The file has no name: a runtime reads all its CDI specs again when any file is removed."""
    try:
        descriptor = os.open(directory, os.O_WRONLY | getattr(os, "O_TMPFILE", 0), 0o600)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
            raise
        _ask_file_system(directory)  # it has no such files
        return
    try:
        os.write(descriptor, bytes(4096))  # too much to fit into the inode
    finally:
        os.close(descriptor)


def _ask_file_system(directory: Path) -> None:
    space = os.statvfs(directory)
    for code, failed in (
        (errno.EROFS, space.f_flag & os.ST_RDONLY),
        (errno.EACCES, not os.access(directory, os.W_OK | os.X_OK)),
        (errno.ENOSPC, space.f_blocks and not space.f_bfree),
    ):
        if failed:
            raise OSError(code, os.strerror(code))
