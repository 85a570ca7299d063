"""What pods hold, as hooks and the plugin's own tasks see it. Any thread may use it."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from nodeplug.model.allocation import Allocation
from nodeplug.model.devices import Api
from nodeplug.model.errors import NodeplugError, TemporaryError

Redirects: TypeAlias = Mapping[str, Mapping[str, Mapping[str, str]]]
"""By a claim's UID and a device's ID: the host path that each container path should lead to."""


@dataclass(frozen=True)
class Holdings:
    """unknown: why some may be missing. What was last read of those is kept."""

    ours: Sequence[Allocation] = ()
    others: Sequence[Allocation] = ()  # of other device plugins, running or not
    unknown: Sequence[NodeplugError] = field(default=(), compare=False)
    # Makes `ours` with their configuration, which runs the author's code.
    configured: Callable[[], Iterable[Allocation]] | None = field(default=None, compare=False)

    @property
    def all(self) -> list[Allocation]:
        return [*self.ours, *self.others]


@dataclass(frozen=True)
class Findings:
    """What the agent makes of the holders.

    awaited: those that keep a device off the offer.
    stale: by resource, how many held devices may have a container with a node of the past.
    """

    awaited: Sequence[Allocation] = ()
    stale: Mapping[str, int] | None = None
    redirects: Redirects = field(default_factory=dict)


@dataclass(frozen=True)
class LinkDirectory:
    here: Path
    on_host: Path | None  # without it no link can be handed out


@dataclass(eq=False)
class Ledger:
    """Values are replaced and never changed, so they need no lock.

    serving: false under `scan`, which must change nothing.
    links, replugs: where the agent keeps its links, and what it remembers of replugs.
    is_being_served: whether an instance of nodeplug serves a device plugin resource right now.
    in_use: whether the driver has asked, and so wants to hear of changes.
    served_by_others: device plugin resources that another running plugin offers.
    listeners: are told, on any thread, when `in_use` or `findings` changes.
    resends: for the serving loop only. Each has a ListAndWatch stream repeat its list.
    """

    readers: Mapping[Api, Callable[[], Holdings]]
    serving: bool
    links: LinkDirectory
    replugs: Path
    is_being_served: Callable[[str], bool]
    in_use: bool = False
    served_by_others: frozenset[str] = frozenset()
    findings: Findings = Findings()
    listeners: set[Callable[[], object]] = field(default_factory=set)
    resends: set[Callable[[], None]] = field(default_factory=set)
    _reading: threading.Lock = field(default_factory=threading.Lock)

    def read(self) -> Holdings:
        """It blocks on the disk."""
        with self._reading:
            parts = [read() for read in self.readers.values()]
        return Holdings(
            [allocation for part in parts for allocation in part.ours],
            [allocation for part in parts for allocation in part.others],
            [error for part in parts for error in part.unknown],
            lambda: [a for p in parts for a in (p.configured() if p.configured else p.ours)],
        )

    def consult(self) -> Holdings:
        """As `read`, for the driver."""
        if not self.in_use:
            self.in_use = True
            self._tell()
        return self.read()

    def allocations(self) -> list[Allocation]:
        holdings = self.consult()
        for error in holdings.unknown:
            raise TemporaryError(error.cause, error.fix)
        return list(holdings.configured() if holdings.configured else ())

    def report(self, findings: Findings) -> None:
        if findings != self.findings:
            self.findings = findings
            self._tell()

    def _tell(self) -> None:
        for listener in self.listeners.copy():
            listener()
