"""Runs in a pod. Uses the devices that the arguments name, and prints what it saw as JSON."""

import ctypes
import errno
import fcntl
import glob
import json
import os
import stat
import struct
import sys

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
DRM_IOCTL_VERSION = 0xC0406400
EVIOCGNAME = 0x80404506
SNDRV_CTL_IOCTL_CARD_INFO = 0x81785501
VFIO_SET_IOMMU, VFIO_GROUP_SET_CONTAINER, VFIO_GROUP_GET_DEVICE_FD = 0x3B66, 0x3B68, 0x3B6A
VFIO_TYPE1V2_IOMMU = 3
VFIO_PCI_CONFIG_OFFSET = 7 << 40


def opened(path):
    return os.open(path, os.O_RDWR | os.O_NOCTTY)


def text(field):
    return bytes(field).split(b"\0")[0].decode()


def stick():
    descriptor = opened("/dev/stick")
    os.write(descriptor, f"{os.environ['GREETING']}\n".encode())
    os.close(descriptor)  # waits until the line has left
    return os.environ["STICK"]


def render():
    descriptor = opened(f"/dev/dri/{min(os.listdir('/dev/dri'))}")
    name = ctypes.create_string_buffer(64)
    version = struct.pack("3iNP32x", 0, 0, 0, len(name), ctypes.addressof(name))
    fcntl.ioctl(descriptor, DRM_IOCTL_VERSION, version)
    number = os.fstat(descriptor).st_rdev
    parent = os.path.realpath(f"/sys/dev/char/{os.major(number)}:{os.minor(number)}")
    return {"driver": text(name), "sysfs": parent, "nodes": os.listdir("/dev/dri")}


def pci_ids(addresses):
    """The IDs in each function's configuration space, read through VFIO."""
    container, groups, found = opened("/dev/vfio/vfio"), {}, {}
    for address in addresses.split(","):
        group = os.path.basename(os.readlink(f"/sys/bus/pci/devices/{address}/iommu_group"))
        if group not in groups:
            groups[group] = opened(f"/dev/vfio/{group}")
            fcntl.ioctl(groups[group], VFIO_GROUP_SET_CONTAINER, struct.pack("i", container))
            if len(groups) == 1:
                fcntl.ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1V2_IOMMU)
        name = bytearray(f"{address}\0".encode())
        function = fcntl.ioctl(groups[group], VFIO_GROUP_GET_DEVICE_FD, name)
        vendor, product = struct.unpack("<HH", os.pread(function, 4, VFIO_PCI_CONFIG_OFFSET))
        found[address] = f"{vendor:04x}:{product:04x}"
    return found


def display():
    return pci_ids(os.environ["DISPLAY_FUNCTIONS"])


def vf():
    return pci_ids(os.environ["VIRTUAL_FUNCTIONS"])


def fuse():
    """The opcode of the kernel's first request to a new mount. This leaves us in a namespace."""
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result):
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    maps = {"setgroups": "deny", "uid_map": f"0 {os.getuid()} 1", "gid_map": f"0 {os.getgid()} 1"}
    check(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS))
    for name, line in maps.items():
        os.write(os.open(f"/proc/self/{name}", os.O_WRONLY), line.encode())
    descriptor = opened("/dev/fuse")
    options = f"fd={descriptor},rootmode=40000,user_id=0,group_id=0"
    check(libc.mount(b"test", b"/mnt", b"fuse", 0, options.encode()))
    return struct.unpack_from("II", os.read(descriptor, 1 << 16))[1]


def block():
    return len(os.read(opened(*glob.glob("/dev/sd*")), 512))


def keyboard():
    return text(fcntl.ioctl(opened(*glob.glob("/dev/input/event*")), EVIOCGNAME, bytes(64)))


def sound():
    control = opened(*glob.glob("/dev/snd/controlC*"))
    return text(fcntl.ioctl(control, SNDRV_CTL_IOCTL_CARD_INFO, bytes(376))[24:40])


def host_nodes():
    """For each of the host's nodes in $HOST_NODES: whether the pod has it, and what open says."""
    paths = [os.path.join(top, name) for top, _, names in os.walk("/dev") for name in names]
    own = {(stat.S_IFMT(one.st_mode), one.st_rdev) for one in map(os.lstat, paths)}
    found = {}
    for pattern in os.environ["HOST_NODES"].split():
        for path in glob.glob(f"/host{pattern}"):
            try:
                os.close(opened(path))
                answer = "opened"
            except OSError as error:
                answer = errno.errorcode[error.errno]
            node = os.stat(path)
            given = (stat.S_IFMT(node.st_mode), node.st_rdev) in own
            found[path.removeprefix("/host")] = {"given": given, "open": answer}
    return found


def attempt(name):
    try:
        return globals()[name]()
    except Exception as error:  # the other devices still get their turn, and a test shows this
        return f"{name} failed: {error!r}"


if __name__ == "__main__":
    print(json.dumps({"uid": os.getuid()} | {name: attempt(name) for name in sys.argv[1:]}))
