"""Which sockets in `plugins_registry` the kubelet knows of."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from nodeplug.host.events import FileEvents
from nodeplug.wire import sockets


class Sighting:
    """One creation of a socket. A socket made again at the same path is another sighting."""

    def __init__(self, path: Path, identity: tuple[int, int]) -> None:
        self.identity = identity
        self._moved = False
        # A handle on the file tells a deletion, which deregisters, from a rename, which does not.
        self._handle: int | None = None
        with contextlib.suppress(OSError, AttributeError):  # only Linux has O_PATH
            self._handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)

    def was_renamed(self) -> bool:
        if self._handle is not None and os.fstat(self._handle).st_nlink:
            self._moved = True
        return self._moved

    def close(self) -> None:
        if self._handle is not None:
            os.close(self._handle)
            self._handle = None


class RegistrySockets:
    """Calls `on_change(path)` when a socket is created, replaced or deleted, deletions first."""

    def __init__(self, directory: Path, on_change: Callable[[Path], object]) -> None:
        self.known: dict[Path, Sighting] = {}
        self._directory = directory
        self._on_change = on_change
        # Dot directories count only if they were there at the start.
        self._hidden_directories = {Path(parent) for parent, _, _ in os.walk(directory)}
        self._events = FileEvents(self.scan)

    def scan(self) -> None:
        directories, files = self._walk()
        while self._events.watch(directories):
            directories, files = self._walk()
        for path, sighting in list(self.known.items()):
            if files.get(path) != sighting.identity and (
                path in files or not sighting.was_renamed()
            ):
                self.known.pop(path).close()
                self._on_change(path)
        for path, identity in files.items():
            if path not in self.known and sockets.identity(path):
                self.known[path] = Sighting(path, identity)
                self._on_change(path)

    def close(self) -> None:
        self._events.close()
        for sighting in self.known.values():
            sighting.close()

    def _walk(self) -> tuple[list[Path], dict[Path, tuple[int, int]]]:
        directories = [self._directory]
        files = {}
        for parent, children, names in os.walk(self._directory):
            children[:] = [
                child
                for child in children
                if not child.startswith(".") or Path(parent, child) in self._hidden_directories
            ]
            directories += [Path(parent, child) for child in children]
            for name in sorted(names):
                if not name.startswith("."):
                    with contextlib.suppress(OSError):
                        info = os.lstat(Path(parent, name))
                        files[Path(parent, name)] = (info.st_ino, info.st_mtime_ns)
        return directories, files
