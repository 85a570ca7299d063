"""The directories of the pretended node."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from nodeplug.check import isolation
from nodeplug.check.hardware import DEV, USUAL_NODES, Hardware, copy_tree, trees
from nodeplug.host import layout
from nodeplug.host.procfs import PROC

BOOT_ID = PROC.directory / "sys/kernel/random/boot_id"
RUN, VAR_LIB = layout.CDI_DIRECTORY.parent, layout.KUBELET_ROOT.parent
NODE_NAME = "node-1"


def names_directories(command: Sequence[str]) -> bool:
    """Whether the command tells the program where the kubelet is, and so needs no namespace."""
    return any("{root}" in word or "{plugin_directory}" in word for word in command)


class Site:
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
