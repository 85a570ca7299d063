"""What claims hold, from their records. It takes no lock, as a record is replaced whole."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodeplug.host.files import fix_for
from nodeplug.model.allocation import Allocation
from nodeplug.model.errors import NodeplugError
from nodeplug.plugin.holders.ledger import Holdings
from nodeplug.plugin.hooks.driver import Driver

if TYPE_CHECKING:
    from nodeplug.plugin.dra.claims.records import Record


class RecordReader:
    def __init__(self, driver: Driver, state: Path) -> None:
        self._driver = driver
        self._directory = state / "claims"
        self._known: dict[str, tuple[object, Record | None]] = {}

    def __call__(self) -> Holdings:
        unknown = []
        try:
            self._refresh()
        except FileNotFoundError:  # there is no directory before the first claim
            self._known = {}
        except OSError as error:
            fix = fix_for(error, "run as root, with the driver's directory under plugins mounted")
            unknown = [NodeplugError(f"cannot read {error.filename}: {error.strerror}", fix)]
        records = [record for _, record in self._known.values() if record]
        return Holdings(
            list(_allocations(records, lambda _: None)),
            unknown=unknown,
            configured=lambda: _allocations(records, self._parse),
        )

    def _refresh(self) -> None:
        known: dict[str, tuple[object, Record | None]] = {}
        for name in sorted(os.listdir(self._directory)):
            if name.endswith(".json"):
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    status = os.stat(os.path.join(self._directory, name))
                    revision = status.st_ino, status.st_mtime_ns, status.st_size
                    last, held = self._known.get(name, (None, None))
                    known[name] = revision, held if last == revision else self._read(name)
        self._known = known

    def _read(self, name: str) -> "Record | None":
        # Imported only now: a device plugin that never had a claim should not pay for them.
        from nodeplug.plugin.dra.claims import records

        try:
            return records.decode((self._directory / name).read_bytes(), Path(name).stem)
        except records.Damaged:  # the store sets it aside, and tells the operator
            return None

    def _parse(self, parameters: Any) -> Any:
        """As for `unprepare`: None if `Config` has changed and no longer takes it."""
        from nodeplug.plugin.dra.claims.config import ConfigSchema, InvalidConfig

        try:
            return ConfigSchema(self._driver.Config).parse(parameters, "a claim", exact=False)
        except InvalidConfig:
            return None


def _allocations(records: Sequence["Record"], parse: Callable[[Any], Any]) -> Iterator[Allocation]:
    for record in records:
        from nodeplug.plugin.dra.claims.steps import allocation_of

        for r in (request for request in record.requests if not request.admin_access):
            yield allocation_of(record, r, {r.name: (parse(r.config), parse(r.class_config))})
