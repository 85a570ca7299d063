"""What a device is owed before its new tenant starts: a `reset`, and then `prepare` once more.

Allocate comes before PreStartContainer, so the reset erases what the first `prepare` loaded.

The format is stored: one file per such device, named by a hash of its ID and by the hook that is
due. Its content only tells one allocation from the next.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeAlias

from nodeplug._lib.host.files import sync_directory, write_atomically
from nodeplug._names import digest

Due: TypeAlias = Literal["reset", "prepare"]


class PendingResets:
    """Its methods block on the disk, and raise OSError."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def add(self, device_ids: Iterable[str]) -> None:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for device_id in device_ids:
            write_atomically(self._path(device_id, "reset"), os.urandom(8).hex().encode())

    def marks(self, device_ids: Iterable[str], due: Due = "reset") -> dict[str, bytes]:
        """For those of the devices that are owed that hook."""
        return {id_: mark for id_ in device_ids if (mark := self._get(id_, due)) is not None}

    def _get(self, device_id: str, due: Due) -> bytes | None:
        try:
            return self._path(device_id, due).read_bytes()
        except FileNotFoundError:
            return None

    def done(self, device_id: str, mark: bytes, due: Due, then: Due | None = None) -> None:
        """Unless the device was allocated anew since `marks` returned `mark`."""
        if self._get(device_id, due) == mark:
            if then:
                self._path(device_id, due).replace(self._path(device_id, then))
            else:
                self._path(device_id, due).unlink(missing_ok=True)
            sync_directory(self._directory)

    def _path(self, device_id: str, due: Due) -> Path:
        return self._directory / f"{digest(device_id)}.{due}"
