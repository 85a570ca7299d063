"""Writing files safely, and reading a host that is mounted elsewhere."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterable
from pathlib import Path

from nodeplug.errors import ConfigError

MAX_LINKS = 40  # as in Linux

_SHORTAGES = {
    errno.EMFILE: "raise this process's limit on open files (ulimit -n), "
    "and see whether the driver leaks descriptors",
    errno.ENFILE: "find what holds the node's open files, or raise the sysctl fs.file-max",
}


def fix_for(error: OSError, otherwise: str) -> str:
    """Running out of descriptors can fail any call, and is no fault of the file that it names."""
    return _SHORTAGES.get(error.errno or 0, otherwise)


def write_atomically(
    path: Path, data: bytes, *, mode: int = 0o600, durable: bool = True, draft: Path | None = None
) -> None:
    """Replace `path` whole or not at all. If `durable`, the result survives a power cut.

    draft: for a sole writer, which then leaves no more than that one file however often it dies.
    """
    temporary = draft or path.with_name(f".{os.urandom(6).hex()}.tmp")
    if draft:
        draft.unlink(missing_ok=True)
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        remove(temporary)
        raise
    if durable:
        sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Make a creation, rename or removal in `directory` survive a power cut."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a file if that is possible. For cleaning up, where failing would not help."""
    with contextlib.suppress(OSError):
        path.unlink()


def remove_old(paths: Iterable[Path], seconds: float = 60) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            if path.lstat().st_mtime < time.time() - seconds:
                path.unlink()


def revision(path: Path, *, follow: bool = True) -> tuple[int, int, int]:
    """It changes when the file is written or replaced. Raises OSError."""
    status = os.stat(path, follow_symlinks=follow)
    return status.st_ino, status.st_mtime_ns, status.st_size


def ensure_writable(directory: Path, flag: str, *, mode: int = 0o755) -> None:
    """Create `directory` if need be, or raise a ConfigError that names the flag to change."""
    try:
        directory.mkdir(mode=mode, parents=True, exist_ok=True)
        probe = directory / f".{os.urandom(6).hex()}.tmp"
        probe.touch(mode=0o600, exist_ok=False)
        remove(probe)
    except OSError as error:
        fix = f"run as root with that directory mounted read-write, or choose another with {flag}"
        raise ConfigError(
            f"cannot write to {directory}: {error.strerror}", fix_for(error, fix)
        ) from None


def under(root: Path, host_path: str | os.PathLike[str]) -> Path:
    """Where this process sees a host path, when the host's `/` is at `root`."""
    return root / os.fspath(host_path).lstrip("/")


def resolve(root: Path, host_path: str) -> str:
    """Follow symbolic links as the host would, never leaving `root`. Returns a host path."""
    pending = host_path.split("/")[::-1]
    resolved: list[str] = []
    links = 0
    while pending:
        part = pending.pop()
        if part == "..":
            del resolved[-1:]
        elif part not in ("", "."):
            try:
                target = os.readlink(os.path.join(root, *resolved, part))
            except OSError:  # not a link, or not there
                resolved.append(part)
                continue
            if (links := links + 1) > MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), host_path)
            if target.startswith("/"):
                resolved.clear()
            pending.extend(target.split("/")[::-1])
    return "/" + "/".join(resolved)


def exists(root: Path, host_path: str) -> bool:
    """Whether the host would find something at the end of the path's links."""
    try:
        return os.path.exists(under(root, resolve(root, host_path)))
    except OSError:
        return False


def entries(directory: str | os.PathLike[str]) -> list[str]:
    """The names in a directory; none if it is gone or closed to us."""
    try:
        return os.listdir(directory)
    except OSError:
        return []


def is_device_node(mode: int) -> bool:
    """Whether a container runtime takes a file of this mode as a device."""
    return stat.S_ISCHR(mode) or stat.S_ISBLK(mode) or stat.S_ISFIFO(mode)
