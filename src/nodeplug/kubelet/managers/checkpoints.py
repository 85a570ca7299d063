"""What the kubelet remembers across a restart, in the real one's files."""

import contextlib
import zlib
from pathlib import Path

import msgspec

from nodeplug._lib.host.files import write_atomically
from nodeplug._lib.kube import checkpoints
from nodeplug._lib.kube.checkpoints import DeviceCheckpoint, DeviceData, HeldClaim
from nodeplug.errors import ConfigError


def save_devices(path: Path, data: DeviceData) -> None:
    _write(path, msgspec.json.encode(DeviceCheckpoint(data, _checksum(data))))


def load_devices(path: Path) -> DeviceData:
    """A missing or damaged file is an empty one, as it is to the real kubelet."""
    with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.ValidationError):
        file = checkpoints.decode_devices(path.read_bytes())
        if file.checksum == _checksum(file.data):
            return file.data
    return DeviceData()


def is_foreign(path: Path) -> bool:
    """Whether a real kubelet wrote this device checkpoint, going by its checksum."""
    with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.ValidationError):
        file = checkpoints.decode_devices(path.read_bytes())
        return file.checksum != _checksum(file.data)
    return False


def save_claims(path: Path, claims: list[HeldClaim]) -> None:
    _write(path, checkpoints.encode_claims(claims))


def load_claims(path: Path) -> list[HeldClaim]:
    """A damaged file keeps the kubelet from starting, as it does the real one."""
    if not path.exists():
        return []
    with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.ValidationError):
        if (claims := checkpoints.decode_claims(path.read_bytes())) is not None:
            return claims
    raise ConfigError(f"{path}: checkpoint is corrupted", "delete that file")


def _checksum(data: DeviceData) -> int:
    """Not the real kubelet's, but only we verify it."""
    return zlib.crc32(msgspec.json.encode(data))


def _write(path: Path, file: bytes) -> None:
    # A plugin may have removed the directory, and the kubelet lives on without its checkpoint.
    with contextlib.suppress(OSError):
        write_atomically(path, file, durable=False)
