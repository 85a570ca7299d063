"""The real kubelet of this machine, for the tools that run a driver's code beside it.

Only files are read. A stopped kubelet counts too, since its pods run on.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from nodeplug._lib.host import layout
from nodeplug._lib.kube import checkpoints
from nodeplug.doctor.collectors import kubelet
from nodeplug.doctor.collectors.sources import HostFiles, Unavailable
from nodeplug.errors import ConfigError

T = TypeVar("T")

_MOVED_ROOTS = (Path("/var/lib/k0s/kubelet"), Path("/var/snap/microk8s/common/var/lib/kubelet"))
_IN_A_ROOT = (layout.REGISTRY, layout.PLUGINS, os.path.dirname(layout.POD_RESOURCES_SOCKET))


@dataclass(frozen=True)
class LocalKubelet:
    """The directories that exist, the likeliest first.

    sign: what shows that there is a kubelet; empty if nothing does.
    """

    roots: tuple[Path, ...]
    plugin_directories: tuple[Path, ...]
    sign: str

    def require_root(self) -> None:
        if self.sign and not self.roots:
            raise ConfigError(
                f"this machine has a kubelet ({self.sign}), and its root is not found",
                "name it with --kubelet-root, and in a pod mount it",
            )

    def held_resources(self) -> Iterator[tuple[str, str]]:
        """Each device plugin resource in use, and a holder. Raises ConfigError if unknown."""
        for directory in self.plugin_directories:
            file = _read(directory / layout.DEVICE_CHECKPOINT, checkpoints.decode_devices)
            for entry in file.data.pod_device_entries if file else ():
                yield entry.resource_name, f"pod {entry.pod_uid}"

    def held_drivers(self) -> Iterator[tuple[str, str]]:
        """The same for DRA drivers."""
        for root in self.roots:
            for claim in _read(root / layout.DRA_CHECKPOINT, _claims) or ():
                for driver in claim.drivers:
                    yield driver, f"claim {claim.namespace}/{claim.name}"


def find_kubelet(root: Path | None = None, plugin_directory: Path | None = None) -> LocalKubelet:
    """What is given comes first. It hides no other place, as it may be mistyped or a pod's path."""
    host, running, sign = HostFiles(Path("/")), None, ""
    try:
        process = kubelet.find(host, None)
    except Unavailable:
        pass  # there is none, or it is hidden, as from a pod; its sockets tell
    else:
        running, sign = Path(kubelet.describe(host, process)[0].root), f"process {process.pid}"
    usual = sorted(
        (layout.KUBELET_ROOT, *_MOVED_ROOTS),
        key=lambda each: not _may_exist(each / layout.POD_RESOURCES_SOCKET),
    )
    roots = [
        each
        for each in _distinct([root, running, *usual])
        if any(_may_exist(each / name) for name in _IN_A_ROOT)
    ]
    below = (each / layout.DEVICE_PLUGINS for each in roots)
    directories = _distinct([plugin_directory, layout.PLUGIN_DIRECTORY, *below])
    sockets = [each / layout.KUBELET_SOCKET for each in directories]
    sockets += (each / layout.POD_RESOURCES_SOCKET for each in roots)
    sign = sign or str(next(filter(_may_exist, sockets), ""))
    return LocalKubelet(tuple(roots), tuple(filter(_may_exist, directories)), sign)


def _distinct(paths: Iterable[Path | None]) -> list[Path]:
    return list(dict.fromkeys(path.absolute() for path in paths if path))


def _may_exist(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
    return True


def _claims(data: bytes) -> list[checkpoints.HeldClaim]:
    if (claims := checkpoints.decode_claims(data)) is None:
        raise ValueError("it has the format of an alpha API")
    return claims


def _read(path: Path, decode: Callable[[bytes], T]) -> T | None:
    try:
        return decode(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", "run as root") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"cannot decode {path}: {error}", "run it on another machine") from None
