"""Keeping devices off the offer while a pod that got one could only fail or hang.

Withholding is not ill health. Such a device is left out of the kubelet's list and the slices, and
is otherwise as it was: its holder sees it healthy, and a claim that has it waits for its turn.
"""

import dataclasses
import logging
from collections.abc import Hashable

from nodeplug.model.devices import Device
from nodeplug.model.errors import Reason
from nodeplug.plugin.hooks.calls import Hooks
from nodeplug.plugin.hooks.driver import Driver, defines
from nodeplug.plugin.hooks.kinship import Kinship
from nodeplug.plugin.hooks.timing import describe
from nodeplug.plugin.observe.status import Status
from nodeplug.plugin.snapshot import Snapshot

log = logging.getLogger(__name__)

_STATUS_KEY = "slow hook"


class Withholding:
    def __init__(self, driver: Driver, hooks: Hooks, status: Status) -> None:
        self._driver = driver
        self._jobs = hooks.jobs
        self._stuck = hooks.stuck
        self._status = status

    def apply(self, found: Snapshot) -> Snapshot:
        """`found` itself, unless something is to be withheld."""
        scheduler, now = self._jobs.scheduler, self._jobs.clock.now()
        slow = scheduler.slow(now)
        needs_slot = defines(self._driver, "prepare") or defines(self._driver, "reset")
        jammed = needs_slot and scheduler.is_jammed(now)
        if not jammed:
            self._status.set(_STATUS_KEY, None)
        elif all(reason.kind != "slow-hook" for reason in self._status.reasons):
            reason = Reason(
                "slow-hook",
                f"no device is offered: {describe(slow[0], now)}, and no other hook can run",
                "wait for it; if it is healthy, raise Driver.timeouts or parallel_hooks",
            )
            self._status.set(_STATUS_KEY, reason)
            log.warning("%s", reason)
        busy: set[Hashable] = {*self._stuck.avoided, *(k for turn in slow for k in turn.hardware)}
        if jammed:
            return _withheld(found, set(found.devices()))
        return _withheld(found, _kin(found, self._jobs.kinship, busy)) if busy else found


def _kin(snapshot: Snapshot, kinship: Kinship, busy: set[Hashable]) -> set[Device]:
    """The devices with any of that hardware, and their kin.

    The scheduler sees what a device consumes only while that device is in a slice. So none may go
    without all that share its counters, or its half of a card would be handed out again.
    """
    others = {device: kinship.hardware([device]) for device in snapshot.devices()}
    found: set[Device] = set()
    while reached := [device for device, keys in others.items() if not busy.isdisjoint(keys)]:
        found.update(reached)
        busy = busy.union(*map(others.pop, reached))
    return found


def _withheld(snapshot: Snapshot, devices: set[Device]) -> Snapshot:
    offers = {
        name: dataclasses.replace(
            offer, withheld=frozenset(d.id for d in offer.devices.values() if d in devices)
        )
        for name, offer in snapshot.resources.items()
    }
    return dataclasses.replace(snapshot, resources=offers)
