"""Whose turn it is. A state machine without I/O, threads or a clock of its own.

A job first *holds* things, such as its claim and then its devices, and keeps them to its end. Each
of its hooks then needs a *turn*: one of the slots, while no hook runs on related hardware.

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
class Ticket:
    """A job, as the scheduler knows it. The whole node waits for an `urgent` one."""

    seniority: int  # lower for each later one
    urgent: bool
    holds: set[Hashable] = field(default_factory=set)  # with those that it still waits for
    hardware: Keys = frozenset()  # all that its hooks will touch
    begun: bool = False
    expected: bool = False  # it is about to ask for a turn, so a slot is kept for it
    waiting: list["Turn"] = field(default_factory=list)
    running: list["Turn"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Turn:
    """One hook's use of a slot. It is slow after `allowance` seconds of its own."""

    ticket: Ticket
    hardware: Keys
    allowance: float
    hook: str = ""
    devices: tuple[str, ...] = ()
    began: float = 0

    def is_slow(self, now: float) -> bool:
        return now >= self.began + self.allowance


class HookScheduler:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._numbers = itertools.count(step=-1)
        self._holders: dict[Hashable, list[Ticket]] = {}  # the first holds it, the others wait
        self._wanting: dict[Ticket, None] = {}  # those that wait to hold something
        self._unchecked: dict[Ticket, None] = {}  # those of them whose wait may be over
        self._line: dict[Ticket, None] = {}  # those with a turn running, asked for or expected
        self.running: list[Turn] = []

    @property
    def queued(self) -> int:
        """Jobs that wait for another job."""
        return len(self._wanting) + sum(bool(t.waiting and not t.running) for t in self._line)

    @property
    def has_free_slot(self) -> bool:
        return len(self.running) < self._slots

    def arrive(self, *, urgent: bool = False) -> Ticket:
        return Ticket(next(self._numbers), urgent)

    def hold(self, ticket: Ticket, keys: Iterable[Hashable]) -> None:
        """Queue for all of them at once. A claim before devices, so that there is no deadlock."""
        for key in set(keys) - ticket.holds:
            self._holders.setdefault(key, []).append(ticket)
            ticket.holds.add(key)
        self._wanting[ticket] = self._unchecked[ticket] = None

    def expect(self, ticket: Ticket, hardware: Keys) -> None:
        """Keep the job's place while it is between hooks, as when it writes its record.

        Otherwise every claim's quick `prepare` would queue behind all the others' slow resets.
        """
        ticket.hardware |= hardware
        ticket.expected = True
        self._line[ticket] = None

    def rest(self, ticket: Ticket) -> None:
        """It needs no turn soon, so later jobs may pass. It keeps what it holds."""
        ticket.expected = False
        self._tidy(ticket)

    def ask(self, turn: Turn) -> None:
        self.expect(turn.ticket, turn.hardware)
        turn.ticket.waiting.append(turn)

    def returned(self, turn: Turn) -> None:
        self.running.remove(turn)
        turn.ticket.running.remove(turn)
        self._tidy(turn.ticket)

    def drop(self, ticket: Ticket) -> None:
        """It gets nothing more. Its running hooks keep their slots, and it keeps what it holds."""
        ticket.waiting.clear()
        self._wanting.pop(ticket, None)
        self.rest(ticket)

    def leave(self, ticket: Ticket) -> None:
        assert not ticket.running, "a job outlasts its hooks"
        self.drop(ticket)
        for key in ticket.holds:
            self._holders[key].remove(ticket)
            if self._holders[key]:
                self._unchecked[self._holders[key][0]] = None
            else:
                del self._holders[key]
        ticket.holds.clear()

    def advance(self, now: float) -> list[Ticket | Turn]:
        """The jobs that now hold all that they asked for, and the turns that begin."""
        granted: list[Ticket | Turn] = list(self._grant_holds()) if self._unchecked else []
        if self.has_free_slot and any(ticket.waiting for ticket in self._line):
            granted += self._grant_turns(now)
        return granted

    def slow(self, now: float) -> list[Turn]:
        return [turn for turn in self.running if turn.is_slow(now)]

    def is_jammed(self, now: float) -> bool:
        """Whether a slow hook has taken the last slot."""
        return len(self.slow(now)) == self._slots

    def ahead_of(self, ticket: Ticket) -> list[Turn]:
        """The running hooks that the job waits for: its own, those in its way, or else all."""
        return ticket.running or self._in_the_way(ticket) or self.running

    def hopeless(self, now: float) -> list[Ticket]:
        """Urgent jobs that wait for a slow hook. That may never end, and the node stands still."""
        if not (slow := self.slow(now)):
            return []
        return [
            ticket
            for ticket in (*self._wanting, *(t for t in self._line if t.waiting))
            if ticket.urgent
            and (len(slow) == self._slots or any(turn in slow for turn in self._in_the_way(ticket)))
        ]

    def _in_the_way(self, ticket: Ticket) -> list[Turn]:
        holders = {self._holders[key][0] for key in ticket.holds}
        return [t for t in self.running if t.ticket in holders or t.hardware & ticket.hardware]

    def _tidy(self, ticket: Ticket) -> None:
        if not (ticket.expected or ticket.waiting or ticket.running):
            self._line.pop(ticket, None)

    def _grant_holds(self) -> Iterator[Ticket]:
        unchecked, self._unchecked = self._unchecked, {}
        for ticket in unchecked:
            if ticket in self._wanting and all(self._holders[k][0] is ticket for k in ticket.holds):
                del self._wanting[ticket]
                yield ticket

    def _grant_turns(self, now: float) -> Iterator[Turn]:
        free = self._slots - len(self.running)
        taken = {key for turn in self.running for key in turn.hardware}
        hung = {key for turn in self.slow(now) for key in turn.hardware}
        for ticket in sorted(self._line, key=_RANK, reverse=True):
            between_hooks = not (ticket.running or ticket.waiting)
            if between_hooks and (ticket.begun or taken.isdisjoint(ticket.hardware)):
                free -= 1
            for turn in list(ticket.waiting):
                if free and taken.isdisjoint(turn.hardware):
                    free -= 1
                    taken |= turn.hardware
                    yield self._begin(turn, now)
            if not free:
                return
            # Later jobs keep off this one's hardware, unless that would spread a hang.
            if hung.isdisjoint(ticket.hardware):
                taken |= ticket.hardware

    def _begin(self, turn: Turn, now: float) -> Turn:
        turn.began, turn.ticket.begun = now, True
        turn.ticket.waiting.remove(turn)
        turn.ticket.running.append(turn)
        self.running.append(turn)
        return turn


class Kinship:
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

    def hardware(self, devices: Iterable[Device]) -> Keys:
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
