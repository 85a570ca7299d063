"""Throwaway copies of directories, which `scan` lends a driver in place of the real ones."""

import contextlib
import os
import shutil
import stat
import tempfile
import weakref
from pathlib import Path

from nodeplug.errors import ConfigError

_MOST_BYTES = 1 << 30


def lend(directory: Path, flag: str, borrower: object) -> Path:
    """A copy that lasts as long as the borrower, without sockets, pipes and device nodes."""
    try:
        entries = _entries(source := directory.resolve())
        size = sum(status.st_size for status in entries.values())
        if size > _MOST_BYTES:
            raise OSError("it holds over 1 GiB")
        copy = _temporary()
        weakref.finalize(borrower, shutil.rmtree, copy, ignore_errors=True)
        for path, status in entries.items():
            target = copy / path.relative_to(source)
            if stat.S_ISDIR(status.st_mode):
                target.mkdir()
            elif stat.S_ISLNK(status.st_mode):
                end = Path(os.path.realpath(path))
                inner = end.is_relative_to(source)
                target.symlink_to(copy / end.relative_to(source) if inner else end)
            elif stat.S_ISREG(status.st_mode):
                with contextlib.suppress(FileNotFoundError):  # the real instance runs meanwhile
                    shutil.copy2(path, target)
    except OSError as error:
        raise ConfigError(
            f"scan gives the driver a copy of {directory}, and cannot make it: {error}",
            f"run as root with room in $TMPDIR, or name another directory with {flag}",
        ) from None
    return copy


def _entries(directory: Path) -> dict[Path, os.stat_result]:
    """Parents come first. Nothing is entered that is mounted from another file system."""
    found, left = {}, [directory]
    while left:
        with contextlib.suppress(FileNotFoundError):
            for path in list(left.pop().iterdir()):
                with contextlib.suppress(FileNotFoundError):
                    found[path] = path.lstat()
                    if stat.S_ISDIR(found[path].st_mode) and not path.is_mount():
                        left.append(path)
    return found


def _temporary() -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="nodeplug-"))
    except FileNotFoundError:  # all that the chart's pod can write to, besides the node
        return Path(tempfile.mkdtemp(prefix="nodeplug-", dir="/dev/shm"))
