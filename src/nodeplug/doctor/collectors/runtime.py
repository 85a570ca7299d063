"""The container runtime's CDI settings, and the specs on the node."""

import asyncio
import contextlib
import os
import tomllib

from nodeplug._lib.cdi.registry import Registry
from nodeplug._lib.cdi.spec import crashes_runtime
from nodeplug._lib.host import layout
from nodeplug._lib.host.text import decode
from nodeplug._lib.kube.objects import at
from nodeplug._lib.wire.cri import RuntimeClient
from nodeplug._lib.wire.errors import RpcError
from nodeplug.doctor.collectors.kubelet import parse_flags
from nodeplug.doctor.collectors.plugins import dialable
from nodeplug.doctor.collectors.sources import HostFiles, Unavailable
from nodeplug.doctor.distributions import DISTRIBUTIONS
from nodeplug.doctor.facts import CdiDirectory, Runtime

_DEFAULT_DIRECTORIES = [str(directory) for directory in layout.CDI_DIRECTORIES]


async def settings(host: HostFiles, endpoint: str, patience: float) -> Runtime:
    """Ask the runtime, and if it does not tell, read its configuration."""
    endpoint, files = await asyncio.to_thread(_locate, host, endpoint.removeprefix("unix://"))
    with contextlib.suppress(OSError, RpcError), dialable(host, endpoint) as path:
        async with RuntimeClient(path, patience) as client:
            enabled, directories, owned = await client.settings()
        if enabled is not None or directories is not None:
            source = f"the runtime at {endpoint}"
            return Runtime(source, files[0], enabled, directories or _DEFAULT_DIRECTORIES, owned)
    return await asyncio.to_thread(_from_files, host, files)


def _locate(host: HostFiles, endpoint: str) -> tuple[str, list[str]]:
    """The runtime's socket, and its configuration files."""
    endpoint = endpoint or next(filter(host.stat, layout.RUNTIME_SOCKETS), layout.CONTAINERD_SOCKET)
    if "crio" in endpoint:
        return endpoint, ["/etc/crio/crio.conf", *host.glob("/etc/crio/crio.conf.d/*")]
    unaddressed = []
    for pid, command in host.procfs.commands():
        if os.path.basename(command[0]) == "containerd":
            flags, process = parse_flags(command[1:]), host.procfs.process(pid)
            if (files := flags.get("config") or flags.get("c")) and process and not process.nested:
                if not (addresses := flags.get("address") or flags.get("a")):
                    unaddressed += files[-1:]
                elif host.same(addresses[-1], endpoint):
                    return endpoint, files[-1:]
    # k3s hides its containerd's flags.
    generated = [each.generated for each in DISTRIBUTIONS if each.socket == endpoint]
    files = [*filter(host.stat, generated), *generated, *unaddressed, "/etc/containerd/config.toml"]
    return endpoint, files[:1]


def _from_files(host: HostFiles, files: list[str]) -> Runtime:
    values: dict[str, object] = {}
    read: list[str] = []
    pending = list(files)
    while pending and len(read) < 100:
        path = pending.pop(0)
        try:
            config = tomllib.loads(decode(host.read(path, 1 << 20)))
        except FileNotFoundError:
            continue
        except (OSError, ValueError, RecursionError):
            raise Unavailable(f"The runtime did not tell, and {path} is unreadable.") from None
        read.append(path)
        for table in _tables(config):
            values |= table
        for pattern in config["imports"] if isinstance(config.get("imports"), list) else ():
            imported = host.glob(os.path.join(os.path.dirname(path), str(pattern)))
            pending += [each for each in imported if each not in read]
    if not read:
        raise Unavailable(
            f"The runtime did not tell its CDI settings, and {files[0]} is missing. It needs root, "
            "and the runtime's socket under --host-root."
        )
    enabled, directories = values.get("enable_cdi"), values.get("cdi_spec_dirs")
    return Runtime(
        ", ".join(read),
        read[0],
        enabled if isinstance(enabled, bool) else None,
        list(map(str, directories)) if isinstance(directories, list) else _DEFAULT_DIRECTORIES,
        values.get("device_ownership_from_security_context") is True,
    )


def _tables(config: dict[str, object]) -> list[dict[str, object]]:
    """The tables in which containerd 1, containerd 2 and CRI-O look for CDI settings."""
    tables = (
        at(config, "plugins", "cri"),  # in a file without `version`
        at(config, "plugins", "io.containerd.grpc.v1.cri"),
        at(config, "plugins", "io.containerd.cri.v1.runtime"),
        at(config, "crio", "runtime"),
    )
    return [table for table in tables if isinstance(table, dict)]


def specs(host: HostFiles, runtime: Runtime | None) -> list[CdiDirectory]:
    """The runtime's directories, then the default ones that it does not read."""
    read = runtime.cdi_directories if runtime else _DEFAULT_DIRECTORIES
    unread = [path for path in _DEFAULT_DIRECTORIES if not any(host.same(path, r) for r in read)]
    if not any(host.stat(path) for path in ("/run", *read, *unread)):
        raise Unavailable("The node's /etc and /run are not visible. Mount them under --host-root.")
    directories = []
    for path in (*read, *unread):
        local = host.local(path)
        registry = Registry.load([local])
        if local in registry.errors or "Permission denied" in registry.errors.values():
            raise Unavailable(f"Cannot read the specs in {path}. It needs root.")
        resolved = os.path.join("/", local.relative_to(host.root))
        directories.append(
            CdiDirectory(
                path,
                read_by_runtime=path in read,
                read_only=host.procfs.is_read_only(1, resolved),
                devices=registry.names,
                errors={f"{path}/{file.name}": error for file, error in registry.errors.items()},
                versions={f"{path}/{f.name}": s.cdi_version for f, s in registry.specs.items()},
                hazards={
                    f"{path}/{file.name}": spec.kind
                    for file, spec in registry.specs.items()
                    if crashes_runtime(spec.kind)
                },
            )
        )
    return directories
