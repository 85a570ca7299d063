"""Who holds which device, those devices' nodes, and the IOMMU groups in use for passthrough.

Holders come from the kubelet's checkpoints. Its pod-resources socket is never asked: a List during
any plugin's Allocate can give that device to a second pod (kubernetes#137534).
"""

import ctypes
import os
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from nodeplug._lib.cdi.registry import Registry
from nodeplug._lib.host import layout
from nodeplug._lib.kube.checkpoints import ChecksumError, decode_claims, decode_devices
from nodeplug._lib.wire.messages.deviceplugin_pb2 import ContainerAllocateResponse
from nodeplug.doctor.collectors.sources import HostFiles, Unavailable
from nodeplug.doctor.facts import CdiDirectory, Checkpoints, DeviceFile, Holding

_AT_FDCWD, _STATX_BTIME = -100, 0x800
_STATX = struct.Struct("=I76xqI164x")  # its mask, and the seconds and nanoseconds of the birth


def read_checkpoints(host: HostFiles, kubelet_root: str, plugin_directory: str) -> Checkpoints:
    try:
        host.entries(plugin_directory)
    except OSError as error:
        raise Unavailable(
            f"Cannot list {plugin_directory}: {error.strerror}. It needs root on the node."
        ) from None
    found = Checkpoints(resources=[])
    readers: dict[str, Callable[[bytes], list[Holding]]] = {
        f"{plugin_directory}/{layout.DEVICE_CHECKPOINT}": partial(_device_holdings, found),
        f"{kubelet_root}/{layout.DRA_CHECKPOINT}": _claim_holdings,
    }
    # Drivers choose their own format, but those in Go and those on this SDK all use JSON.
    for pattern in ("checkpoint*.json", "claims/*.json"):
        paths = host.glob(f"{kubelet_root}/{layout.PLUGINS}/*/{pattern}")
        readers |= dict.fromkeys(paths, _any_json)
    for path, read in readers.items():
        try:
            found.holdings += read(host.read(path))
        except FileNotFoundError:
            pass
        except PermissionError:
            raise Unavailable(f"Cannot read {path}. It needs root.") from None
        except OSError as error:
            found.damaged[path] = str(error.strerror)
        except ChecksumError:
            found.damaged[path] = "Its checksum does not match"
        except (msgspec.ValidationError, DecodeError):
            found.damaged[path] = "It lacks the expected fields"
        except (ValueError, RecursionError, msgspec.DecodeError):
            found.damaged[path] = "It is empty, cut short or not JSON"
    return found


def _device_holdings(found: Checkpoints, data: bytes) -> list[Holding]:
    checkpoint, holdings = decode_devices(data).data, []
    found.resources = sorted(checkpoint.registered_devices)
    for entry in checkpoint.pod_device_entries:
        reply = ContainerAllocateResponse.FromString(entry.response)
        holdings.append(
            Holding(
                entry.pod_uid,
                entry.resource_name,
                host_paths=[device.host_path for device in reply.devices],
                cdi_devices=[device.name for device in reply.cdi_devices],
            )
        )
    return holdings


def _claim_holdings(data: bytes) -> list[Holding]:
    return [
        Holding(
            pod_uid,
            driver,
            claim=f"{claim.namespace}/{claim.name}",
            cdi_devices=[name for each in state.devices for name in each.cdi_device_ids],
        )
        for claim in decode_claims(data) or ()
        for driver, state in claim.drivers.items()
        for pod_uid in claim.pods
    ]


def _any_json(data: bytes) -> list[Holding]:
    msgspec.json.decode(data, type=msgspec.Raw)
    return []


def _add_cdi_paths(host: HostFiles, holdings: list[Holding], cdi: list[CdiDirectory]) -> None:
    """Note the device nodes that each holding's CDI names stand for, by today's specs."""
    registry = Registry.load(host.local(each.path) for each in cdi if each.read_by_runtime)
    known = set(registry.names)
    for holding in holdings:
        names = [name for name in holding.cdi_devices if name in known]
        holding.cdi_paths = [
            os.path.normpath(node.host_path or node.path)  # the agent's may go through /sys
            for node in registry.resolve(names, host_root=None).device_nodes
            if node.host_path or not (node.major or node.type == "p")  # else the host has no part
        ]
        written = (os.path.getmtime(p) for p in map(registry.file_of, names) if p.exists())
        holding.spec_written = max(written, default=0)


def device_files(
    host: HostFiles, holdings: list[Holding], cdi: list[CdiDirectory] | None
) -> dict[str, DeviceFile]:
    _add_cdi_paths(host, holdings, cdi or [])
    paths = {path for holding in holdings for path in (*holding.host_paths, *holding.cdi_paths)}
    if paths and not host.glob("/dev/*"):
        raise Unavailable("The node's /dev is not visible. Mount it under --host-root.")
    files = {}
    for path in sorted(paths):
        try:
            info = (local := host.local(path)).stat()
        except FileNotFoundError:
            files[path] = DeviceFile(False)
        except OSError as error:
            raise Unavailable(f"Cannot look at {path}: {error.strerror}. It needs root.") from None
        else:
            is_link = (host.local(os.path.dirname(path)) / os.path.basename(path)).is_symlink()
            mode = info.st_mode & 0o777
            files[path] = DeviceFile(True, mode, info.st_uid, info.st_gid, _birth(local), is_link)
    return files


def _birth(path: Path) -> float:
    """`os.stat` lacks it on Linux, and udev and every write to a terminal move the other times."""
    statx = getattr(ctypes.CDLL(None), "statx", None)
    buffer = ctypes.create_string_buffer(_STATX.size)
    if not statx or statx(_AT_FDCWD, bytes(path), 0, _STATX_BTIME, buffer):
        return 0
    mask, seconds, nanoseconds = _STATX.unpack(buffer.raw)
    return float(seconds + nanoseconds / 1e9) if mask & _STATX_BTIME else 0


def iommu_groups(host: HostFiles) -> dict[str, dict[str, str]]:
    """Each group that has a device bound to VFIO, with the drivers of all its devices."""
    if not host.stat("/sys/kernel"):
        raise Unavailable("The node's /sys is not visible. Mount it under --host-root.")
    groups: dict[str, dict[str, str]] = {}
    for device in host.glob("/sys/kernel/iommu_groups/*/devices/*"):
        *_, group, _, address = device.split("/")
        try:
            driver = os.path.basename(os.readlink(host.local(device) / "driver"))
        except OSError:
            driver = ""
        groups.setdefault(group, {})[address] = driver
    return {
        group: drivers
        for group, drivers in groups.items()
        if any("vfio" in driver for driver in drivers.values())
    }
