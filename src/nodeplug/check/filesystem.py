"""The files of the pretended node: the kubelet's directories, and fake trees for /dev and /sys.

They are in a scratch directory. Within a mount namespace they also appear at their usual paths, so
a program needs no flags and cannot reach this machine's kubelet. Whatever it adds there is known,
so the node can be made clean again, or lose just what a reboot loses.
"""

import contextlib
import os
import shutil
import stat
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nodeplug._lib.host import layout
from nodeplug._lib.host.procfs import PROC
from nodeplug.check import isolation
from nodeplug.errors import ConfigError

DEV, SYS = Path("/dev"), Path("/sys")
# What a container's /dev has, whatever the hardware.
USUAL_NODES = (
    *("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts", "shm"),
    *("fd", "stdin", "stdout", "stderr"),
)
_NULL = os.makedev(1, 3)
BOOT_ID = PROC.directory / "sys/kernel/random/boot_id"
RUN, VAR_LIB = layout.CDI_DIRECTORY.parent, layout.KUBELET_ROOT.parent
NODE_NAME = "node-1"


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The flags of `nodeplug check` that have these names. The last four are shell commands."""

    dev: str | os.PathLike[str] | None = None
    sys: str | os.PathLike[str] | None = None
    unplug: str | None = None
    replug: str | None = None
    break_: str | None = None
    heal: str | None = None


def validated(hardware: Hardware) -> Hardware:
    """With absolute directories. Raises ConfigError."""
    for names, pair in (
        ("--unplug and --replug", (hardware.unplug, hardware.replug)),
        ("--break and --heal", (hardware.break_, hardware.heal)),
    ):
        if any(pair) and not all(pair):
            raise ConfigError(f"only one of {names} is given", "give both: one undoes the other")
    return replace(hardware, dev=_tree("--dev", hardware.dev), sys=_tree("--sys", hardware.sys))


def _tree(flag: str, given: str | os.PathLike[str] | None) -> Path | None:
    if given is None:
        return None
    fix = "name a directory of your own, such as ./fake/dev"
    path = Path(os.path.realpath(given))
    if not (os.fspath(given) and os.path.isdir(path)):
        raise ConfigError(f"{flag} names {os.fspath(given)!r}, which is not a directory", fix)
    real = any(path.is_relative_to(top) or top.is_relative_to(path) for top in (DEV, SYS))
    if real and not path.is_relative_to(DEV / "shm"):
        raise ConfigError(f"{flag} names {path}, which holds the real hardware", fix)
    return path


def trees(hardware: Hardware) -> dict[Path, Path]:
    """Each directory that is faked, and the one that it is copied from."""
    given = {DEV: hardware.dev, SYS: hardware.sys}
    return {target: Path(source) for target, source in given.items() if source}


def copy_tree(source: Path, target: Path, kept: Collection[str]) -> None:
    """In /dev, an empty file becomes a device node: git can hold the one and not the other."""

    def copy(original: str, copy: str) -> None:
        status = os.lstat(original)
        if stat.S_ISREG(status.st_mode) and (status.st_size or target != DEV):
            shutil.copy(original, copy)
        elif stat.S_ISREG(status.st_mode):
            _make_node(copy, stat.S_IFCHR | 0o666, _NULL)
        else:
            _make_node(copy, status.st_mode, status.st_rdev)

    try:
        shutil.copytree(
            source,
            target,
            symlinks=True,
            ignore=lambda directory, names: kept if Path(directory) == source else (),
            copy_function=copy,
            dirs_exist_ok=True,
        )
    except OSError as error:
        reason = error.args[0][0][2] if isinstance(error, shutil.Error) else error
        raise ConfigError(
            f"cannot copy {source} to {target}: {reason}", "make all of it readable, or use sudo"
        ) from None


def _make_node(path: str, mode: int, numbers: int) -> None:
    try:
        os.mknod(path, mode, numbers)
    except PermissionError:  # in a user namespace, only the numbers 0:0 may be made
        os.mknod(path, mode, 0)


def names_directories(command: Sequence[str]) -> bool:
    """Whether the command tells the program where the kubelet is, and so needs no namespace."""
    return any("{root}" in word or "{plugin_directory}" in word for word in command)


class NodeFilesystem:
    """Paths as the program and the kubelet both see them."""

    def __init__(self, scratch: Path) -> None:
        self.isolated = False
        self.root = scratch / "k"  # short, because socket paths are
        self.static_cdi_directory = scratch / "etc-cdi"
        self.cdi_directory = scratch / "cdi"
        self.service_account = scratch / "account"
        self.pods_directory = scratch / "pods"  # for the volumes of a manifest
        self._boot_id = scratch / "boot_id"
        self._nri_directory = scratch / "nri"
        self._host_specs: dict[Path, bytes] = {}
        self._fake_trees: dict[Path, Path] = {}
        self._at_first: dict[Path, set[str]] = {}  # the entries of each private directory
        for directory in (
            self.root,
            *self.cdi_directories,
            self.service_account,
            self.pods_directory,
        ):
            directory.mkdir()
        self._new_boot_id()

    @property
    def cdi_directories(self) -> tuple[Path, Path]:
        return self.static_cdi_directory, self.cdi_directory

    @property
    def plugin_directory(self) -> Path:
        return self.root / layout.DEVICE_PLUGINS

    def isolate(self, hardware: Hardware, real_roots: Sequence[Path]) -> None:
        """Move this process to a namespace where the directories are at their usual paths."""
        # A plugin may hand out CDI devices that something else on the host has defined.
        for directory in layout.CDI_DIRECTORIES:
            for path in (*directory.glob("*.json"), *directory.glob("*.yaml")):
                with contextlib.suppress(OSError):
                    self._host_specs[path] = path.read_bytes()
        # A link, since the runtime's own directory is made anew with each clean node.
        self._nri_directory.mkdir()
        link = self._nri_directory / layout.NRI_SOCKET.name
        link.symlink_to(layout.KUBELET_ROOT / layout.EMBEDDED_NRI_SOCKET)
        mounts = {
            layout.NRI_SOCKET.parent: self._nri_directory,
            layout.KUBELET_ROOT: self.root,
            **dict.fromkeys(real_roots, self.root),  # a program may be told of a moved one
            **dict(zip(layout.CDI_DIRECTORIES, self.cdi_directories, strict=True)),
            layout.SERVICE_ACCOUNT: self.service_account,
        }
        if BOOT_ID.exists():
            mounts[BOOT_ID] = self._boot_id
        self._fake_trees = trees(hardware)
        private: dict[Path, tuple[str, ...] | None] = {
            RUN.resolve(): None,
            VAR_LIB.resolve(): None,
        }
        private |= {path: USUAL_NODES if path == DEV else () for path in self._fake_trees}
        isolation.enter(mounts, private, NODE_NAME)
        isolation.share_mounts()
        self._at_first = {path: set(os.listdir(path)) for path in private}
        self.isolated = True
        self.root = layout.KUBELET_ROOT
        self.static_cdi_directory, self.cdi_directory = layout.CDI_DIRECTORIES

    def clear(self) -> None:
        """Back to a node on which the program has never run."""
        for directory in (self.root, *self.cdi_directories, self.pods_directory):
            _empty(directory)
        (self.root / layout.PLUGINS).mkdir(exist_ok=True)
        self._restore_host_specs()
        for entry in self._added(*self._at_first):
            remove_tree(entry)
        for target, source in self._fake_trees.items():
            copy_tree(source, target, self._at_first[target])

    def reboot(self) -> None:
        """Lose what a node loses when it restarts."""
        _empty(self.cdi_directory)
        for entry in self._added(RUN.resolve()):
            remove_tree(entry)
        self._restore_host_specs()
        self._new_boot_id()

    def is_private(self, path: Path) -> bool:
        """Whether it can be created without a change to the real machine."""
        path = Path(os.path.realpath(path))
        wholly = [top.resolve() for top in (self.root, *self.cdi_directories, self.pods_directory)]
        return any(
            step in wholly or step.name not in self._at_first.get(step.parent, {step.name})
            for step in (path, *path.parents)
        )

    def sockets(self) -> set[Path]:
        """Those under the kubelet's root, without the kubelet's own and its runtime's."""
        own = (
            self.plugin_directory / layout.KUBELET_SOCKET,
            self.root / layout.POD_RESOURCES_SOCKET,
        )
        runtime = (self.root / layout.EMBEDDED_NRI_SOCKET).parent
        found = (path for path in _files(self.root) if path.is_socket())
        return {path for path in found if path not in own and not path.is_relative_to(runtime)}

    def state_files(self) -> set[Path]:
        """The regular files that the program keeps under plugins/, /run and /var/lib."""
        tops = [self.root / layout.PLUGINS, *self._added(RUN.resolve(), VAR_LIB.resolve())]
        files = [path for top in tops if not top.is_symlink() for path in (top, *_files(top))]
        return {path for path in files if path.is_file() and not path.is_symlink()}

    @contextlib.contextmanager
    def refusing_specs(self) -> Iterator[None]:
        """No CDI spec can be written meanwhile, as on a full disk."""
        with contextlib.ExitStack() as stack:
            for directory in self.cdi_directories:
                if self.isolated:
                    stack.enter_context(isolation.read_only(directory))
                else:  # permissions do not stop root, but a file in the directory's place does
                    aside = directory.rename(directory.with_suffix(".aside"))
                    stack.callback(aside.rename, directory)
                    directory.touch()
                    stack.callback(directory.unlink)
            yield

    def _added(self, *directories: Path) -> list[Path]:
        private = (directory for directory in directories if directory in self._at_first)
        return [e for d in private for e in d.iterdir() if e.name not in self._at_first[d]]

    def _new_boot_id(self) -> None:
        self._boot_id.write_text(f"{uuid.uuid4()}\n")  # in place: the file is a mount's source

    def _restore_host_specs(self) -> None:
        for path, data in self._host_specs.items():
            path.write_bytes(data)


def _files(directory: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(directory) for name in names]


def _empty(directory: Path) -> None:
    for entry in directory.iterdir():
        remove_tree(entry)


def remove_tree(path: Path) -> None:
    """Remove what can be removed, but nothing that a program has mounted from elsewhere."""
    with contextlib.suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        # Path.is_mount() misses a bind mount from the same file system.
        elif not any(point.is_relative_to(os.path.realpath(path)) for point in PROC.mounts()):
            shutil.rmtree(path, ignore_errors=True)
