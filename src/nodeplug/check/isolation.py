"""What a container would give: scratch directories at the kubelet's paths, and no escape."""

import contextlib
import ctypes
import os
import socket
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nodeplug._lib.host.procfs import PROC

_PR_SET_CHILD_SUBREAPER = 36
_CLONE_NEWNS = 0x00020000
_CLONE_NEWUTS = 0x04000000
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWPID = 0x20000000
_MNT_DETACH = 2
_MS_RDONLY = 1
_MS_NOSUID, _MS_NODEV, _MS_NOEXEC = 2, 4, 8
_MS_RESTRICTIONS = _MS_NOSUID | _MS_NODEV | _MS_NOEXEC
_MS_REMOUNT = 0x20
_MS_BIND = 0x1000
_MS_MOVE = 0x2000
_MS_REC = 0x4000
_MS_UNBINDABLE = 0x20000
_MS_PRIVATE = 0x40000
_MS_SLAVE = 0x80000
_MS_SHARED = 0x100000


class Bind(NamedTuple):
    source: Path | None  # None for an empty directory
    target: Path
    read_only: bool = False


def adopt_orphans() -> None:
    """Keep even the daemons of our children among our descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def enter(
    mounts: Mapping[Path, Path], private: Mapping[Path, Collection[str] | None], host_name: str
) -> None:
    """Make each of `mounts` appear at its key, for this process and its children. Raises OSError.

    A `private` directory shows the named entries of the host's, or all, and keeps new ones to
    itself. The process must have a single thread. Nothing is created on the host.
    """
    if sys.platform != "linux":
        raise OSError("only Linux has mount namespaces")
    try:
        _call("unshare", _CLONE_NEWNS)
    except PermissionError:
        _become_root_of_a_user_namespace()
    # On a host whose mounts are shared, ours would otherwise spread back to it.
    _mount("none", Path("/"), None, _MS_REC | _MS_PRIVATE)
    _call("unshare", _CLONE_NEWUTS)
    socket.sethostname(host_name)
    for directory, shown in private.items():
        _shadow(directory, shown)
    shadowed = set(private)
    for path, source in mounts.items():
        target = Path(os.path.realpath(path))
        if not target.exists():
            parent = next(parent for parent in target.parents if parent.exists())
            if parent not in shadowed:
                _shadow(parent)
                shadowed.add(parent)
            target.mkdir(parents=True)
        _mount(str(source), target, None, _MS_BIND)


def share_mounts() -> None:
    """After `enter`: what is mounted from now on also shows in the containers of `contain`."""
    _mount("none", Path("/"), None, _MS_REC | _MS_SHARED)


def start_a_pid_namespace() -> None:
    """The next child is its PID 1."""
    _call("unshare", _CLONE_NEWPID)


def contain(root: Path, private: Sequence[Path], binds: Sequence[Bind], *, own_proc: bool) -> None:
    """Give this process the same files with mounts of its own, at any path. Raises OSError.

    The sources are paths as they were before. Nothing is created on the host.
    """
    _call("unshare", _CLONE_NEWNS)
    _mount("none", Path("/"), None, _MS_REC | _MS_SLAVE)
    sources = [os.open(bind.source, os.O_PATH) if bind.source else None for bind in binds]
    _change_root(root)
    if own_proc:
        _mount("proc", PROC.directory, "proc", _MS_RESTRICTIONS)
    for directory in private:
        _shadow(directory.resolve())
    ours = {path.stat().st_dev for path in (Path("/"), *private)}
    for bind, descriptor in zip(binds, sources, strict=True):
        source = PROC.directory / f"self/fd/{descriptor}"
        target = Path(os.path.realpath(bind.target))
        if not target.exists():
            parent = next(parent for parent in target.parents if parent.exists())
            if parent.stat().st_dev not in ours:
                _shadow(parent)
                ours.add(parent.stat().st_dev)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.mkdir() if descriptor is None or source.is_dir() else target.touch()
        if descriptor is None:
            _mount("tmpfs", target, "tmpfs", 0)
            ours.add(target.stat().st_dev)
        else:
            _mount(str(source), target, None, _MS_BIND | _MS_REC)
        if bind.read_only:
            kept = os.statvfs(target).f_flag & _MS_RESTRICTIONS  # a user namespace locks them
            _mount("none", target, None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept)


def _change_root(root: Path) -> None:
    """To one with the same entries, since `/` cannot be covered as other directories are."""
    here = Path.cwd()
    _mount("tmpfs", root, "tmpfs", 0)
    root.chmod(0o755)
    _mount("none", root, None, _MS_UNBINDABLE)  # or it would hold copies of itself
    for entry in Path("/").iterdir():
        _show(entry, root / entry.name)
    os.chdir(root)
    _mount(".", Path("/"), None, _MS_MOVE)
    os.chroot(".")
    os.chdir(here)


@contextlib.contextmanager
def read_only(directory: Path) -> Iterator[None]:
    """Cover a directory of the namespace with an empty one that even root cannot write to."""
    _mount("tmpfs", directory, "tmpfs", _MS_RDONLY)
    try:
        yield
    finally:
        _call("umount2", os.fsencode(directory), _MNT_DETACH)


def _become_root_of_a_user_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    (PROC.directory / "self/setgroups").write_text("deny")
    (PROC.directory / "self/uid_map").write_text(f"0 {user} 1")
    (PROC.directory / "self/gid_map").write_text(f"0 {group} 1")


def _shadow(directory: Path, shown: Collection[str] | None = None) -> None:
    """Cover a directory with a tmpfs that shows the same entries, so that more can be added."""
    if directory == Path("/"):
        raise OSError("/var/lib, /var/run or /etc is missing")
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _mount("tmpfs", directory, "tmpfs", 0)
        directory.chmod(0o755)
        for entry in (PROC.directory / f"self/fd/{descriptor}").iterdir():
            # An entry may vanish meanwhile, or be closed to this user.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if shown is None or entry.name in shown:
                    _show(entry, directory / entry.name)
    finally:
        os.close(descriptor)


def _show(entry: Path, copy: Path) -> None:
    if entry.is_symlink():
        copy.symlink_to(entry.readlink())
        return
    if entry.is_dir():
        copy.mkdir()
    else:
        copy.touch()
    _mount(str(entry), copy, None, _MS_BIND | _MS_REC)


def _mount(source: str, target: Path, kind: str | None, flags: int) -> None:
    file_system = kind.encode() if kind else None
    _call(
        "mount", os.fsencode(source), os.fsencode(target), file_system, ctypes.c_ulong(flags), None
    )


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
