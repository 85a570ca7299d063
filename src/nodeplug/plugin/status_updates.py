"""What `update_status` was given, until the claim's record has it."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from nodeplug import _fields
from nodeplug.errors import DriverError
from nodeplug.model import Allocation

Statuses: TypeAlias = Mapping[tuple[str, str], dict[str, Any]]  # by request and device ID


class StatusUpdates:
    """Safe from any thread. It is there before `start`, and so before DRA is."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_claim: dict[str, Statuses] = {}  # whose values are replaced, and never changed
        self._listener: Callable[[str], object] | None = None

    def add(self, allocation: Allocation, statuses: Mapping[str, Mapping[str, Any]]) -> None:
        if not isinstance(allocation, Allocation):
            _fields.refuse("update_status's first argument", allocation, "an Allocation")
        if not (allocation.api == "dra" and allocation.request):
            raise DriverError(
                "the device plugin API has no status to update",
                "call update_status only when allocation.api is 'dra'",
            )
        # Only now, as a device plugin should not pay for it.
        from nodeplug._lib.kube.status_entries import checked_statuses, merged

        given = _fields.mapping_of("update_status", statuses, Mapping)
        checked = checked_statuses("update_status", given, [d.id for d in allocation.devices])
        uid = allocation.holder.removeprefix("claim ")
        with self._lock:
            waiting = dict(self.of(uid))
            for device, status in checked.items():
                key = allocation.request, device
                waiting[key] = merged(waiting.get(key, {}), status)
            if checked:
                self._by_claim[uid] = waiting
                if self._listener:
                    self._listener(uid)

    def of(self, uid: str) -> Statuses:
        return self._by_claim.get(uid, {})

    def forget(self, uid: str, recorded: Statuses) -> None:
        """Unless more have come."""
        with self._lock:
            if self._by_claim.get(uid) is recorded:
                del self._by_claim[uid]

    def listen(self, listener: Callable[[str], object] | None) -> None:
        """It is told the UID of each claim with an update, at first of those that wait."""
        with self._lock:
            self._listener = listener
            if listener:
                for uid in self._by_claim:
                    listener(uid)
