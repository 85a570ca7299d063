"""What the supervisor and its worker tell each other, one pickle at a time over private pipes."""

from dataclasses import dataclass
from pathlib import Path

from nodeplug.check.options import CheckOptions
from nodeplug.check.results import Report, Result
from nodeplug.model.errors import NodeplugError


@dataclass(frozen=True)
class WorkOrder:
    options: CheckOptions
    scratch: Path
    isolate: bool
    real_roots: tuple[Path, ...]  # of this machine's kubelet, which the namespace covers


@dataclass(frozen=True)
class Begun:
    """A check has started."""

    id: str
    title: str


@dataclass(frozen=True)
class Written:
    """The next piece of the log."""

    data: bytes


@dataclass(frozen=True)
class NoNamespace:
    reason: str


Progress = Begun | Written | Result
Outcome = Report | NoNamespace | NodeplugError
