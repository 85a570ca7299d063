"""Claim records on disk, shared with any other instance of the driver."""

import asyncio
import contextlib
import errno
import logging
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from nodeplug.host import files
from nodeplug.host.locks import FileLock
from nodeplug.model.errors import with_fix
from nodeplug.plugin.dra.claims import records
from nodeplug.plugin.dra.claims.records import Record

log = logging.getLogger(__name__)

T = TypeVar("T")

# Unlike a shortage or a permission, these tell nothing of the other records, and do not pass.
_FAULTS_OF_THE_FILE = (errno.EISDIR, errno.ELOOP, errno.EIO, errno.EBADMSG, errno.ENXIO)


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
    """One file per claim. Records are read and written only under `lock`.

    The files are the truth. Memory holds only which records to read for a device, so that work does
    not grow with their number. Whoever adds a record first puts a new signature into the lock file,
    and an instance builds its index again when it finds one that it does not know.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory / "claims"
        self._lock = FileLock(directory / "claims.lock")
        self._acquiring = asyncio.Lock()
        self._users = 0
        self._signing = threading.Lock()
        self._signed = False
        self._indexed_at: bytes | None = None  # the signature for which the index is complete
        self._holders: dict[str, set[str]] = {}

    async def lock(self) -> Callable[[], None]:
        """Keep other instances out, until the function that this returns is called.

        The jobs of this instance share the lock, so their writes overlap.
        """
        async with self._acquiring:
            first = not self._lock.held
            if first:
                self._signed = False
                self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                await self._lock.acquire()
            self._users += 1
            try:
                if first and (signature := self._lock.path.read_bytes()) != self._indexed_at:
                    self._holders = await _on_disk(self._index)
                    self._indexed_at = signature
            except BaseException:
                self._leave()
                raise
        return self._leave

    @property
    def held(self) -> set[str]:
        """The devices that claims held when we last looked."""
        return set(self._holders)

    def uids(self) -> list[str]:
        stems = (n.removesuffix(".json") for n in os.listdir(self.directory) if n.endswith(".json"))
        return sorted(filter(records.is_uid, stems))

    def read(self, uid: str) -> Record | None:
        path = self.path(uid)
        try:
            return records.decode(path.read_bytes(), uid)
        except FileNotFoundError:
            return None
        except (records.Damaged, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _FAULTS_OF_THE_FILE:
                raise
            aside = path.with_name(f"{path.name}.{os.urandom(3).hex()}.damaged")
            path.rename(aside)
            cause = f"the record of claim {uid} is damaged ({error}), and is now {aside}"
            fix = "unprepare will not run for this claim, so check its devices by hand"
            log.error(with_fix(cause, f"{fix} and then delete that file"))
            return None

    def holders(self, devices: Iterable[str], *, besides: str) -> list[Record]:
        """For each device, one other record that holds it: one that has had it reset, if any."""
        found = []
        for device in devices:
            holder = None
            for uid in list(self._holders.get(device, set()) - {besides}):
                record = self.read(uid)
                if record is None or device not in record.held:
                    self._forget(uid, [device])
                    continue
                holder = record
                if device in record.clean:
                    break
            if holder:
                found.append(holder)
        return found

    async def write(self, record: Record) -> None:
        for device in record.held:
            self._holders.setdefault(device, set()).add(record.uid)
        path, data = self.path(record.uid), records.encode(record)

        def write() -> None:
            self._sign()
            files.write_atomically(path, data)

        await _on_disk(write)

    async def remove(self, record: Record) -> None:
        def remove() -> None:
            self.path(record.uid).unlink(missing_ok=True)
            files.sync_directory(self.directory)

        await _on_disk(remove)
        self._forget(record.uid, record.held)

    def _sign(self) -> None:
        """Once for each time that we take the lock. It runs off the loop."""
        with self._signing:
            if not self._signed:
                signature = os.urandom(8).hex().encode()
                with self._lock.path.open("r+b") as file:  # in place, which needs no free space
                    file.write(signature)
                    file.truncate()
                self._indexed_at, self._signed = signature, True

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            self._lock.release()

    def _index(self) -> dict[str, set[str]]:
        for leftover in self.directory.glob(".*.tmp"):  # of a writer that was killed
            files.remove(leftover)
        holders: dict[str, set[str]] = {}
        for record in filter(None, map(self.read, self.uids())):
            for device in record.held:
                holders.setdefault(device, set()).add(record.uid)
        return holders

    def _forget(self, uid: str, devices: Iterable[str]) -> None:
        for device in devices:
            self._holders.get(device, set()).discard(uid)
            if not self._holders.get(device):
                self._holders.pop(device, None)

    def path(self, uid: str) -> Path:
        records.check_uid(uid)
        return self.directory / f"{uid}.json"
