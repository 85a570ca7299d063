"""Processes, sockets and mounts, read from a proc file system that may be mounted anywhere."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nodeplug._lib.host.files import entries

_LIMIT, _BLOCK = 32 << 20, 64 << 10
_CONNECTED = "03"
_OCTAL = re.compile(r"\\([0-7]{3})")
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")


@dataclass(frozen=True)
class Process:
    pid: int
    command: list[str]
    state: str  # as in ps: R, S, D, T, Z
    uid: int
    nested: bool  # in a PID namespace below that of this file system
    pod_uid: str
    started: float | None


class Procfs:
    """What cannot be read counts as absent, since a process may end at any moment."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def commands(self) -> Iterator[tuple[int, list[str]]]:
        """Each process's ID and command line, lowest ID first, without kernel threads."""
        for pid in self._pids():
            if command := self._command(pid):
                yield pid, command

    def process(self, pid: int) -> Process | None:
        if not (command := self._command(pid)):
            return None
        status = self._read(f"{pid}/status")
        pod = _POD.search(self._read(f"{pid}/cgroup"))
        return Process(
            pid,
            command,
            state=_first(r"^State:\s+(\w)", status),
            uid=int(_first(r"^Uid:\s+(\d{1,10})", status) or 0),
            nested=bool(_first(r"^NSpid:\s+\d+[ \t]+(\d)", status)),
            pod_uid=pod[1].replace("_", "-") if pod else "",
            started=self._start_time(pid),
        )

    def is_alive(self, pid: int) -> bool:
        return bool(self._living_stat(pid))

    def family(self, leader: int) -> set[int]:
        """The living members of a leader's process group or session, and their descendants."""
        kin = {pid: stat[1:4] for pid in self._pids() if (stat := self._living_stat(pid))}
        found = {pid for pid, (_, *leaders) in kin.items() if str(leader) in leaders}
        while (
            children := {pid for pid, (parent, *_) in kin.items() if int(parent) in found} - found
        ):
            found |= children
        return found

    def handles(self, pid: int, signal: int) -> bool:
        """Whether it has a handler for that signal, or blocks it to wait for it."""
        masks = re.findall(r"^Sig(?:Cgt|Blk):\s+([0-9a-f]+)$", self._read(f"{pid}/status"), re.M)
        return any(int(mask, 16) >> (signal - 1) & 1 for mask in masks)

    def is_busy(self, pid: int) -> bool:
        """Whether one of its threads runs, or only waits for a CPU."""
        threads = entries(self.directory / f"{pid}/task")
        return any(self._stat(f"{pid}/task/{thread}")[:1] == ["R"] for thread in threads)

    def root(self, pid: int) -> Path | None:
        """The file system as that process sees it, if we may look."""
        root = self.directory / str(pid) / "root"
        return root if os.path.isdir(root) else None

    def working_directory(self, pid: int) -> str:
        return self._link(f"{pid}/cwd") or "/"

    def environment(self, pid: int) -> dict[str, str]:
        entries = (entry.partition("=") for entry in self._read(f"{pid}/environ").split("\0"))
        return {name: value for name, _, value in entries}

    def shares_our_pids(self) -> bool:
        """Whether a PID that the kernel tells this process names the same process here."""
        return self._link("self") == str(os.getpid())

    def boot_time(self) -> float | None:
        seconds = _first(r"^btime (\d{1,12})", self._read("stat"))
        return float(seconds) if seconds else None

    def boot_id(self) -> str:
        """A value that changes when the machine restarts; empty where the system has none."""
        return self.kernel_value("random/boot_id")

    def kernel_value(self, name: str) -> str:
        return self._read(f"sys/kernel/{name}").strip()

    def unix_connections(self, pid: int) -> Counter[str] | None:
        """Open connections from that process's network namespace, by the listener's address."""
        if not (table := self._read(f"{pid}/net/unix")):
            return None
        # The accepting end carries the address, yet belongs to the namespace of the dialling one.
        rows = (line.split(None, 7) for line in table.splitlines())
        return Counter(row[7] for row in rows if len(row) == 8 and row[5] == _CONNECTED)

    def unix_addresses(self, pid: int) -> set[str]:
        """Every address that is bound in that process's network namespace."""
        rows = (line.split(None, 7) for line in self._read(f"{pid}/net/unix").splitlines()[1:])
        return {row[7] for row in rows if len(row) == 8}

    def mounts(self, pid: int | str = "self") -> dict[Path, bool]:
        """Each mount point of that process, and whether the topmost mount there is read-only."""
        return {Path(row[4]): "ro" in row[5].split(",") for row in self._mount_rows(pid)}

    def mount_roots(self) -> list[tuple[str, str]]:
        """For each of our mounts, which directory of its file system is mounted, and where."""
        return [(row[3], row[4]) for row in self._mount_rows("self")]

    def _mount_rows(self, pid: int | str) -> Iterator[list[str]]:
        for line in self._read(f"{pid}/mountinfo").split("\n"):
            if len(row := line.split(" ")) > 5:
                yield [_OCTAL.sub(lambda code: chr(int(code[1], 8)), word) for word in row]

    def is_read_only(self, pid: int, path: str) -> bool:
        """Whether `path` lies on a mount that is read-only for that process."""
        mounts = self.mounts(pid)
        return next((mounts[p] for p in (Path(path), *Path(path).parents) if p in mounts), False)

    def _pids(self) -> list[int]:
        return sorted(int(name) for name in entries(self.directory) if name.isdecimal())

    def _stat(self, pid: int | str) -> list[str]:
        """From the state on, since the name before it may hold anything."""
        return self._read(f"{pid}/stat").rpartition(")")[2].split()

    def _living_stat(self, pid: int) -> list[str]:
        fields = self._stat(pid)  # a zombie's other threads still hold its sockets
        return fields if len(fields) > 17 and (fields[0] != "Z" or int(fields[17]) > 1) else []

    def _start_time(self, pid: int) -> float | None:
        fields = self._stat(pid)
        ticks = _first(r"^(\d{1,18})$", fields[19]) if len(fields) > 19 else ""
        if not ticks or (boot := self.boot_time()) is None:
            return None
        return boot + int(ticks) / os.sysconf("SC_CLK_TCK")

    def _command(self, pid: int) -> list[str]:
        text = self._read(f"{pid}/cmdline").rstrip("\0")
        # A program that sets its own title leaves one string with spaces.
        return text.split("\0") if "\0" in text else text.split()

    def _link(self, name: str) -> str:
        try:
            return os.readlink(self.directory / name)
        except OSError:
            return ""

    def _read(self, name: str) -> str:
        try:
            with open(self.directory / name, "rb") as file:
                # /proc/sys allocates as much as is asked for, and refuses a large read.
                blocks = iter(lambda: file.read(_BLOCK), b"")
                return os.fsdecode(b"".join(islice(blocks, _LIMIT // _BLOCK)))
        except OSError:
            return ""


PROC = Procfs(Path("/proc"))


def _first(pattern: str, text: str) -> str:
    found = re.search(pattern, text, re.MULTILINE)
    return found[1] if found else ""
