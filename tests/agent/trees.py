"""A host's /sys and /dev, rebuilt from what capture_sysfs.py recorded of a real kernel.

Each file in sysfs/ holds the changes since the state before it. A line names a directory, and the
indented lines below it are its entries: `name = "text"`, `name -> target`, `name c 188:0` (or `b`)
and `name gone`.
"""

import json
import os
import stat
from pathlib import Path

CAPTURES = Path(__file__).with_name("sysfs")
STATES = (
    "booted",  # FTDI sticks A1000001 (ttyUSB0) and, behind a hub, B2000002 (ttyUSB1)
    "unplugged",  # A1000001 is gone
    "replugged",  # C3000003 has ttyUSB0, and A1000001 is back as ttyUSB2
    "vfio-partial",  # a GPU is on vfio-pci, but not the audio function in its IOMMU group
    "vfio",  # both are
)


class Tree:
    """Device nodes are empty files, unless `mknod` gives the device number to make each with."""

    def __init__(self, root: Path, state: str = "booted", mknod=None) -> None:
        self.root = root
        self._mknod = mknod
        self._applied = 0
        self.become(state)

    def become(self, state: str) -> None:
        for name in STATES[self._applied : STATES.index(state) + 1]:
            # As in the kernel, a node comes after its entry in sysfs.
            for path, kind, value in sorted(_entries(name), key=lambda e: e[0].startswith("/dev")):
                self._apply(path, kind, value)
            self._applied += 1

    def path(self, host_path: str) -> Path:
        return self.root / host_path.lstrip("/")

    def _apply(self, host_path: str, kind: str, value: str) -> None:
        path = self.path(host_path)
        path.unlink(missing_ok=True)
        if kind == "gone":
            while not os.listdir(path := path.parent):
                path.rmdir()
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "->":
            path.symlink_to(value)
        elif kind == "=":
            path.write_text(json.loads(value))
        elif self._mknod:
            os.mknod(path, stat.S_IFCHR | 0o600, self._mknod(host_path))
        else:
            path.touch()


def _entries(state: str):
    for line in (CAPTURES / f"{state}.txt").read_text().splitlines():
        if line.startswith("/"):
            directory = line
        elif line.startswith(" "):
            name, kind, value = (*line.split(maxsplit=2), "")[:3]
            yield f"{directory}/{name}", kind, value
