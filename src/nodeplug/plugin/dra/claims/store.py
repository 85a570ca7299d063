"""Claim records on disk, shared with any other instance of the driver. Their only reader.

The files are the truth, and each is replaced whole, so reading takes no lock. Memory holds what was
last read of each, and which records to look at for a device, so that preparing a claim costs the
same however many there are. Whoever changes a record then puts a new signature into the lock file,
and an instance that finds one that it does not know reads the directory again.

An operation locks its claim and its hardware as single bytes of that file. So in a rolling update a
slow hook of one instance holds up only the other's work on the same things.
"""

import asyncio
import contextlib
import errno
import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from nodeplug._lib.host import files
from nodeplug._lib.host.locks import RangeLocks
from nodeplug._names import dra_name
from nodeplug.plugin.dra.claims import records
from nodeplug.plugin.dra.claims.records import Record

log = logging.getLogger(__name__)

T = TypeVar("T")

# Unlike a shortage or a permission, these tell nothing of the other records, and do not pass.
_FAULTS_OF_THE_FILE = (errno.EISDIR, errno.ELOOP, errno.EIO, errno.EBADMSG, errno.ENXIO)
_BEING_WRITTEN = object()


class _Entry(NamedTuple):
    """damage: why the file is no record. `record` is then the last that it was, if we saw one."""

    revision: object
    record: Record | None
    damage: str = ""


async def _on_disk(work: Callable[[], T]) -> T:
    """Run `work` off the loop. Cancelling waits for it, so that no write outlives its lock."""
    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(future)
    finally:
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])


class ClaimStore:
    """Any thread may read. Only an operation with a claim's lock may write it. Raises OSError."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory / "claims"
        self._locks = RangeLocks(directory / "claims.lock")
        self._guard = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._by_key: dict[Hashable, set[str]] = {}
        self._signature: bytes | None = None  # as of which every record is in memory

    def records(self) -> list[Record]:
        """All of them. It blocks."""
        try:
            names = os.listdir(self.directory)
        except FileNotFoundError:  # there is no directory before the first claim
            names = []
        uids = {name[:-5] for name in names if name.endswith(".json")}
        found = map(self.read, sorted(filter(records.is_uid, uids.union(self._entries.copy()))))
        return [record for record in found if record]

    def read(self, uid: str) -> Record | None:
        path, known = self.path(uid), self._entries.get(uid)
        if known and known.revision is _BEING_WRITTEN:
            return known.record
        revision: object = None
        try:
            revision = files.revision(path, follow=False)
            if known and known.revision == revision:
                return known.record
            entry = _Entry(revision, records.decode(path.read_bytes(), uid))
        except FileNotFoundError:
            entry = None
        except (records.Damaged, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _FAULTS_OF_THE_FILE:
                raise
            entry = _Entry(revision, known.record if known else None, str(error))
        with self._guard:
            if self._entries.get(uid) is known:  # or a write has overtaken this reading
                self._remember(uid, entry)
            entry = self._entries.get(uid)
        return entry.record if entry else None

    def __contains__(self, uid: str) -> bool:
        return uid in self._entries

    @property
    def damaged(self) -> dict[str, str]:
        """By UID, what is wrong with each record of which no earlier state is known."""
        return {uid: e.damage for uid, e in self._entries.copy().items() if not e.record}

    @property
    def held(self) -> set[str]:
        """The names of the devices that claims held when we last looked."""
        return {key for key in self._by_key.copy() if isinstance(key, str)}

    def related(self, record: Record) -> list[Record]:
        """The other records with a device, an exclusive name, a whole or a counter in common."""
        wholes = {dra_name(device.part_of) for device in record.devices if device.part_of}
        parts = {("part of", device.id) for device in record.devices}
        found: dict[str, Record] = {}
        for key in {*record.keys, *wholes, *parts}:
            with self._guard:
                uids = self._by_key.get(key, set()) - {record.uid}
            for uid in uids:
                if other := found.get(uid) or self.read(uid):
                    found[uid] = other
                    if key in other.clean:  # a shared device may have a thousand more holders
                        break
        return list(found.values())

    async def lock(self, keys: Iterable[Hashable]) -> Callable[[], None]:
        """Keep other instances off these, until the function that this returns is called."""
        if not self._locks.is_open:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        release = await self._locks.acquire(keys)
        try:
            if (signature := self._locks.read()) != self._signature:
                await _on_disk(self.records)
                self._signature = signature
        except BaseException:
            release()
            raise
        return release

    async def write(self, record: Record) -> None:
        """It counts as written from the moment of this call, so no other claim slips in between."""
        path, data, uid = self.path(record.uid), records.encode(record), record.uid
        with self._guard:
            before = self._entries.get(uid)
            self._remember(uid, _Entry(_BEING_WRITTEN, record))

        def write() -> None:
            entry = before
            try:
                if before and before.damage:
                    self._set_aside(uid, before.damage)
                files.write_atomically(path, data, draft=self._draft(uid))
                entry = _Entry(files.revision(path), record)
                self._sign()
            finally:
                with self._guard:
                    self._remember(uid, entry)

        await _on_disk(write)

    async def remove(self, uid: str) -> None:
        def remove() -> None:
            if (entry := self._entries.get(uid)) and entry.damage:
                self._set_aside(uid, entry.damage)
            self._draft(uid).unlink(missing_ok=True)
            self.path(uid).unlink(missing_ok=True)
            files.sync_directory(self.directory)
            self.read(uid)

        await _on_disk(remove)

    def remove_drafts(self) -> None:
        """Those of a writer that was killed. Another instance may be writing a young one."""
        files.remove_old(self.directory.glob(".*.tmp"))

    def path(self, uid: str) -> Path:
        records.check_uid(uid)
        return self.directory / f"{uid}.json"

    def _draft(self, uid: str) -> Path:
        return self.directory / f".{uid}.tmp"

    def _set_aside(self, uid: str, damage: str) -> None:
        aside = self.directory / f"{uid}.json.{os.urandom(3).hex()}.damaged"
        with contextlib.suppress(FileNotFoundError):
            self.path(uid).rename(aside)
            log.warning(
                "the record of claim %s was damaged (%s), and is now %s", uid, damage, aside
            )

    def _sign(self) -> None:
        new = os.urandom(8).hex().encode()
        with self._locks.exchanging(new) as old:
            if old == self._signature:
                self._signature = new

    def _remember(self, uid: str, entry: _Entry | None) -> None:
        before = self._entries.get(uid)
        for key in before.record.keys if before and before.record else ():
            self._by_key[key].discard(uid)
            if not self._by_key[key]:
                del self._by_key[key]
        for key in entry.record.keys if entry and entry.record else ():
            self._by_key.setdefault(key, set()).add(uid)
        if entry:
            self._entries[uid] = entry
        else:
            self._entries.pop(uid, None)
