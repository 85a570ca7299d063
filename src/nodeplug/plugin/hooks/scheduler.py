"""Whose turn it is. A state machine without I/O, threads or a clock of its own.

An operation first *holds* things, such as its claim and then its devices, and keeps them to its
end. Each of its hooks then needs a *slot*, while no hook runs on related hardware.

Callers report what has happened, and `advance` says who may go on because of it.
"""

import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from nodeplug._names import full_name
from nodeplug.model import Device

Keys: TypeAlias = frozenset[Hashable]

_RANK = operator.attrgetter("urgent", "begun", "seniority")


@dataclass(eq=False, slots=True)
class QueueEntry:
    """An operation, as the scheduler knows it. The whole node waits for an `urgent` one."""

    seniority: int  # lower for each later one
    urgent: bool
    holds: set[Hashable] = field(default_factory=set)  # with those that it still waits for
    conflict_keys: Keys = frozenset()  # all that its hooks will touch
    begun: bool = False
    expected: bool = False  # it is about to ask for a turn, so a slot is kept for it
    waiting: list["Slot"] = field(default_factory=list)
    running: list["Slot"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Slot:
    """One hook's use of a slot. It is slow after `timeout` seconds of its own."""

    entry: QueueEntry
    conflict_keys: Keys
    timeout: float
    hook: str = ""
    devices: tuple[str, ...] = ()
    began: float = 0

    def is_slow(self, now: float) -> bool:
        return now >= self.began + self.timeout


class HookScheduler:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._numbers = itertools.count(step=-1)
        self._holders: dict[Hashable, list[QueueEntry]] = {}  # the first holds it, the others wait
        self._wanting: dict[QueueEntry, None] = {}  # those that wait to hold something
        self._unchecked: dict[QueueEntry, None] = {}  # those of them whose wait may be over
        self._line: dict[QueueEntry, None] = {}  # those with a turn running, asked for or expected
        self.running: list[Slot] = []

    @property
    def queued(self) -> int:
        """Operations that wait for another operation."""
        return len(self._wanting) + sum(bool(t.waiting and not t.running) for t in self._line)

    @property
    def has_free_slot(self) -> bool:
        return len(self.running) < self._slots

    def arrive(self, *, urgent: bool = False) -> QueueEntry:
        return QueueEntry(next(self._numbers), urgent)

    def hold(self, entry: QueueEntry, keys: Iterable[Hashable]) -> None:
        """Queue for all of them at once. A claim before devices, so that there is no deadlock."""
        for key in set(keys) - entry.holds:
            self._holders.setdefault(key, []).append(entry)
            entry.holds.add(key)
        self._wanting[entry] = self._unchecked[entry] = None

    def expect(self, entry: QueueEntry, conflict_keys: Keys) -> None:
        """Keep the operation's place while it is between hooks, as when it writes its record.

        Otherwise every claim's quick `prepare` would queue behind all the others' slow resets.
        """
        entry.conflict_keys |= conflict_keys
        entry.expected = True
        self._line[entry] = None

    def rest(self, entry: QueueEntry) -> None:
        """It needs no turn soon, so later operations may pass. It keeps what it holds."""
        entry.expected = False
        self._tidy(entry)

    def ask(self, slot: Slot) -> None:
        self.expect(slot.entry, slot.conflict_keys)
        slot.entry.waiting.append(slot)

    def returned(self, slot: Slot) -> None:
        self.running.remove(slot)
        slot.entry.running.remove(slot)
        self._tidy(slot.entry)

    def drop(self, entry: QueueEntry) -> None:
        """It gets nothing more. Its running hooks keep their slots, and it keeps what it holds."""
        entry.waiting.clear()
        self._wanting.pop(entry, None)
        self.rest(entry)

    def leave(self, entry: QueueEntry) -> None:
        assert not entry.running, "a job outlasts its hooks"
        self.drop(entry)
        for key in entry.holds:
            self._holders[key].remove(entry)
            if self._holders[key]:
                self._unchecked[self._holders[key][0]] = None
            else:
                del self._holders[key]
        entry.holds.clear()

    def advance(self, now: float) -> list[QueueEntry | Slot]:
        """The operations that now hold all that they asked for, and the turns that begin."""
        granted: list[QueueEntry | Slot] = list(self._grant_holds()) if self._unchecked else []
        if self.has_free_slot and any(entry.waiting for entry in self._line):
            granted += self._grant_slots(now)
        return granted

    def slow(self, now: float) -> list[Slot]:
        return [slot for slot in self.running if slot.is_slow(now)]

    def is_saturated(self, now: float) -> bool:
        """Whether a slow hook has taken the last slot."""
        return len(self.slow(now)) == self._slots

    def ahead_of(self, entry: QueueEntry) -> list[Slot]:
        """The running hooks that it waits for: its own, those in its way, or else all."""
        return entry.running or self._in_the_way(entry) or self.running

    def blocked(self, now: float) -> list[QueueEntry]:
        """Urgent ones that wait for a slow hook. That may never end, and the node stands still."""
        if not (slow := self.slow(now)):
            return []
        return [
            entry
            for entry in (*self._wanting, *(t for t in self._line if t.waiting))
            if entry.urgent
            and (len(slow) == self._slots or any(slot in slow for slot in self._in_the_way(entry)))
        ]

    def _in_the_way(self, entry: QueueEntry) -> list[Slot]:
        holders = {self._holders[key][0] for key in entry.holds}
        return [
            t for t in self.running if t.entry in holders or t.conflict_keys & entry.conflict_keys
        ]

    def _tidy(self, entry: QueueEntry) -> None:
        if not (entry.expected or entry.waiting or entry.running):
            self._line.pop(entry, None)

    def _grant_holds(self) -> Iterator[QueueEntry]:
        unchecked, self._unchecked = self._unchecked, {}
        for entry in unchecked:
            if entry in self._wanting and all(self._holders[k][0] is entry for k in entry.holds):
                del self._wanting[entry]
                yield entry

    def _grant_slots(self, now: float) -> Iterator[Slot]:
        free = self._slots - len(self.running)
        taken = {key for slot in self.running for key in slot.conflict_keys}
        hung = {key for slot in self.slow(now) for key in slot.conflict_keys}
        for entry in sorted(self._line, key=_RANK, reverse=True):
            between_hooks = not (entry.running or entry.waiting)
            if between_hooks and (entry.begun or taken.isdisjoint(entry.conflict_keys)):
                free -= 1
            for slot in list(entry.waiting):
                if free and taken.isdisjoint(slot.conflict_keys):
                    free -= 1
                    taken |= slot.conflict_keys
                    yield self._begin(slot, now)
            if not free:
                return
            # Later operations keep off this one's hardware, unless that would spread a hang.
            if hung.isdisjoint(entry.conflict_keys):
                taken |= entry.conflict_keys

    def _begin(self, slot: Slot, now: float) -> Slot:
        slot.began, slot.entry.begun = now, True
        slot.entry.waiting.remove(slot)
        slot.entry.running.append(slot)
        self.running.append(slot)
        return slot


class ConflictKeys:
    def __init__(self, domain: str) -> None:
        self._domain = domain
        self._whole_of: dict[str, str] = {}
        self._resources: set[str] = set()

    def learn(self, devices: Iterable[Device]) -> None:
        """Take in a scan. Resources are never forgotten: a hook may still run on their devices."""
        self._whole_of = {}
        for device in devices:
            self._resources.add(device.resource)
            if device.part_of:
                self._whole_of[device.id] = device.part_of

    def identity(self, device: Device) -> tuple[str, str]:
        return full_name(device.resource, self._domain), device.id

    def conflict_keys(self, devices: Iterable[Device]) -> Keys:
        """Two devices have something in common if, and only if, these share a key."""
        return frozenset(key for device in devices for key in self._keys(device))

    def _keys(self, device: Device) -> Iterator[Hashable]:
        yield self.identity(device)
        yield from (("exclusive", name) for name in device.exclusive)
        wholes = set()
        whole = device.part_of
        while whole and whole not in wholes:
            wholes.add(whole)
            whole = self._whole_of.get(whole)
        # A part takes every identity that its whole could have. So the whole's own keys do not
        # depend on its parts, which may come and go while its hook runs.
        for resource in (*self._resources, device.resource) if wholes else ():
            yield from ((full_name(resource, self._domain), whole) for whole in wholes)
        uses = device.dra.get("consumesCounters")
        for use in uses if isinstance(uses, list | tuple) else ():  # only DRA has checked it
            if isinstance(use, Mapping):
                yield "counter set", str(use.get("counterSet"))
