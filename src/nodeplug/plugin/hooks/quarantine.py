"""Devices on which a hook got stuck. They are on disk, so that a restart keeps away from them.

The files are a stored format, which docs/stored-formats.md describes.
"""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NoReturn, TypeAlias

import msgspec

from nodeplug._lib.host import files
from nodeplug._lib.host.clock import Clock
from nodeplug._names import digest
from nodeplug.errors import PrepareError
from nodeplug.model import Api

log = logging.getLogger(__name__)

Identity: TypeAlias = tuple[str, str]  # a resource's full name, and a device's ID

_MAX_DOUBLINGS = 6
_REREAD_SECONDS = 10  # an operator may delete a file


class Quarantined(PrepareError):
    """An operation was refused because of an earlier hang."""


class StuckMark(msgspec.Struct, frozen=True, rename="camel"):
    version: int
    resource: str
    id: str
    hook: str
    count: int
    boot_id: str
    since: float  # on the monotonic clock, which every process of a boot shares
    seconds: float

    def seconds_left(self, boot_id: str, now: float) -> float:
        """A reboot is what cures most hangs, so it ends the wait."""
        return self.since + self.seconds - now if boot_id == self.boot_id else 0


class Quarantine:
    """`on_change` is told whenever `avoided` may have changed."""

    def __init__(
        self, directories: Mapping[Api, Path], boot_id: str, clock: Clock, first_seconds: float
    ) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._directories = directories
        self._boot_id = boot_id
        self._clock = clock
        self._first_seconds = first_seconds
        self._marks: dict[Path, StuckMark] = {}
        self._unsaved: dict[Path, StuckMark] = {}
        self._using_disk = asyncio.Lock()
        self._news = asyncio.Event()

    @property
    def avoided(self) -> set[Identity]:
        return {(mark.resource, mark.id) for mark in self._marks.values() if self._left(mark) > 0}

    async def load(self) -> None:
        """The directories exist only after a hang, so this costs next to nothing until then."""
        if not (self._marks or any(map(os.path.isdir, self._directories.values()))):
            return
        async with self._using_disk:
            marks = await asyncio.to_thread(_read, self._directories.values()) | self._unsaved
            for path in marks.keys() - self._marks.keys():
                if self._left(marks[path]) > 0:
                    log.warning("%s", self._refusal(path, marks[path]))
            if marks != self._marks:
                self._changed(marks)

    async def follow(self) -> NoReturn:
        while True:
            self._news.clear()
            waits = [left for mark in self._marks.values() if (left := self._left(mark)) > 0]
            await self._clock.wait(self._news, min(*waits, _REREAD_SECONDS) if waits else None)
            await self.load()
            self.on_change()

    async def refuse(self, devices: Iterable[Identity]) -> None:
        """Raise StuckDevice for one that is still avoided, by this or another instance."""
        await self.load()
        wanted = set(devices) if self._marks else ()
        for path, mark in self._marks.items():
            if (mark.resource, mark.id) in wanted and self._left(mark) > 0:
                raise self._refusal(path, mark)

    async def remember(self, api: Api, hook: str, devices: Iterable[Identity]) -> None:
        async with self._using_disk:
            for resource, id_ in devices:
                path = self._directories[api] / f"{digest(f'{resource}/{id_}')}.json"
                count = self._marks[path].count + 1 if path in self._marks else 1
                seconds = self._first_seconds * 2 ** min(count - 1, _MAX_DOUBLINGS)
                now = self._clock.now()
                mark = StuckMark(1, resource, id_, hook, count, self._boot_id, now, seconds)
                self._changed(self._marks | {path: mark})
                log.error("%s", self._refusal(path, mark))
                try:
                    await asyncio.to_thread(_write, path, mark)
                except OSError as error:
                    self._unsaved[path] = mark
                    log.error("cannot write %s: %s, so a restart forgets it", path, error.strerror)

    async def clear(self, hook: str, devices: Iterable[Identity]) -> None:
        """Only the hook that hung proves that the device works, and starts the back-off afresh."""
        cured = set(devices) if self._marks else ()
        for path, mark in list(self._marks.items()):
            if mark.hook == hook and (mark.resource, mark.id) in cured:
                self._unsaved.pop(path, None)
                await asyncio.to_thread(files.remove, path)
                await self.load()

    def _changed(self, marks: dict[Path, StuckMark]) -> None:
        self._marks = marks
        self._news.set()
        self.on_change()

    def _left(self, mark: StuckMark) -> float:
        return mark.seconds_left(self._boot_id, self._clock.now())

    def _refusal(self, path: Path, mark: StuckMark) -> Quarantined:
        return Quarantined(
            f"device {mark.id} of {mark.resource} is withheld for another "
            f"{math.ceil(self._left(mark))} s, because the {mark.hook} hook hung on it",
            f"repair the device; to try it sooner, delete {path}",
        )


def _write(path: Path, mark: StuckMark) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.write_atomically(path, msgspec.json.encode(mark) + b"\n")


def _read(directories: Iterable[Path]) -> dict[Path, StuckMark]:
    marks = {}
    for path in (path for directory in directories for path in directory.glob("*.json")):
        try:
            marks[path] = msgspec.json.decode(path.read_bytes(), type=StuckMark)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            log.error("removing %s, which is damaged (%s); its device is tried again", path, error)
            files.remove(path)
    return marks
