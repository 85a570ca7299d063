"""Finding and ending what a program has started."""

import contextlib
import ctypes
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class _Process:
    pid: int
    parent: int
    group: int
    session: int


def adopt_orphans() -> None:
    """Keep even the daemons of our children among our descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def family(leader: int) -> set[int]:
    """The living members of a leader's process group or session, and their descendants."""
    living = _living()
    found = {p.pid for p in living if leader in (p.group, p.session)}
    while children := {p.pid for p in living if p.parent in found} - found:
        found |= children
    return found


def kill_family(leader: int) -> None:
    """Kill them all, sparing the caller. They are stopped first, so that none forks away."""
    stopped = {os.getpid()}
    while fresh := family(leader) - stopped:
        stopped |= fresh
        for pid in fresh:
            _signal(pid, signal.SIGSTOP)
    for pid in stopped - {os.getpid()}:
        _signal(pid, signal.SIGKILL)


def _signal(pid: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _living() -> list[_Process]:
    """Empty where there is no /proc."""
    processes = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            fields = (entry / "stat").read_bytes().rpartition(b")")[2].split()
            state, parent, group, session = fields[:4]
            threads = int(fields[17])
            if state != b"Z" or threads > 1:  # a zombie's other threads still hold its sockets
                processes.append(_Process(int(entry.name), int(parent), int(group), int(session)))
    return processes
