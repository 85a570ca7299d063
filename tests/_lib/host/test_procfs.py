import socket
from pathlib import Path

from nodeplug._lib.host.procfs import Procfs

MOUNTS = rb"""1 0 8:1 / / ro - ext4 /dev/a ro
2 1 8:1 / /a\040b\011c\134040 ro - ext4 /dev/a ro
3 2 8:1 / /a\040b\011c\134040 rw - ext4 /dev/a rw
"""


def test_mount_points_are_unescaped_and_the_topmost_counts(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/mountinfo").write_bytes(MOUNTS)
    procfs, point = Procfs(tmp_path), "/a b\tc\\040"
    assert procfs.mounts(1) == {Path("/"): True, Path(point): False}
    assert not procfs.is_read_only(1, f"{point}/file")
    assert procfs.is_read_only(1, f"{point}-sibling")


def test_the_real_kernel_gives_its_values():
    assert Procfs(Path("/proc")).kernel_value("hostname") == socket.gethostname()
