"""Learn which files are removed from one directory."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path


class Removals:
    """Unlike FileEvents, it does no work for other changes, however many files there are.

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
