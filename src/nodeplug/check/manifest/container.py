"""Starts the program with what its pod would give it, as a container runtime would.

The worker has threads, and so cannot enter further namespaces. It starts a launcher, which makes
the mounts and then becomes the program, or the parent of its PID 1. The launcher imports this
module, which therefore must not load grpc.
"""

import os
import pickle
import resource
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from nodeplug._lib.host import layout
from nodeplug._lib.host.files import under
from nodeplug.check import isolation
from nodeplug.check.filesystem import BOOT_ID, DEV, RUN, SYS, VAR_LIB, NodeFilesystem
from nodeplug.check.isolation import Bind
from nodeplug.check.manifest.workload import POD_UID, Volume, Workload
from nodeplug.check.program import Program, cannot_run
from nodeplug.errors import ConfigError

# The checker sets these for a program without a manifest. A pod has only what it asks for.
_NOT_IN_A_POD = ("KUBECONFIG", "NODE_NAME", layout.NRI_SOCKET_VARIABLE)
_CREATED = ("", "DirectoryOrCreate", "FileOrCreate")
_CANNOT_START = 126  # as in a shell


class ContainedProgram(Program):
    """The child is the launcher, and the program is the launcher's."""

    def signal(self, number: int) -> None:
        if number != signal.SIGTERM:
            super().signal(number)
        elif self.running:
            self._process.send_signal(number)


def start(
    workload: Workload,
    files: NodeFilesystem,
    pod_uid: str,
    command: Sequence[str],
    environment: Mapping[str, str],
    log: Callable[[bytes], None] | None,
    *,
    is_main: bool = True,
) -> Program:
    """Run the container's main process, or else a command that sees the same files."""
    if not (executable := shutil.which(command[0])):
        raise cannot_run(command[0], "there is no such executable")
    own = Path(tempfile.mkdtemp(dir=files.pods_directory))
    words = [*command, *(workload.arguments if is_main else ())]
    variables = {name: value for name, value in environment.items() if name not in _NOT_IN_A_POD}
    variables |= workload.environment
    try:
        binds = [*_node_hidden(workload), *(_bind(v, files, pod_uid) for v in workload.volumes)]
    except OSError as error:
        raise ConfigError(
            f"cannot make the pod's volumes: {error}", "correct their paths"
        ) from None
    # The runtime's socket is a link to this directory.
    nri = (layout.KUBELET_ROOT / layout.EMBEDDED_NRI_SOCKET).parent
    binds += [Bind(path, path) for path in (nri, BOOT_ID) if path.exists()]
    launch = Launch(
        executable=executable,
        command=tuple(word.replace(POD_UID, pod_uid) for word in words),
        environment={name: value.replace(POD_UID, pod_uid) for name, value in variables.items()},
        root=own / "root",
        private=(RUN, VAR_LIB),
        binds=tuple(filter(None, binds)),
        is_pid_1=is_main and workload.is_pid_1,
    )
    launch.root.mkdir()
    (own / "launch").write_bytes(pickle.dumps(launch))
    launcher = f"from {__name__} import launcher_main; launcher_main()"
    return ContainedProgram(
        [sys.executable, "-P", "-c", launcher, str(own / "launch")], os.environ, log
    )


def _node_hidden(workload: Workload) -> list[Bind]:
    """So that a mount which the manifest lacks is missed here too."""
    paths = [layout.KUBELET_ROOT, *layout.CDI_DIRECTORIES, layout.NRI_SOCKET.parent]
    return [
        Bind(None, path) for path in paths + [layout.SERVICE_ACCOUNT] * (not workload.has_token)
    ]


def _bind(volume: Volume, files: NodeFilesystem, pod_uid: str) -> Bind | None:
    source = _host_source(volume, files) if volume.host else _pod_source(volume, files, pod_uid)
    if not source:
        return None
    part = source / volume.sub_path.replace(POD_UID, pod_uid)
    return Bind(part if part.exists() else _created(part, files), volume.path, volume.read_only)


def _host_source(volume: Volume, files: NodeFilesystem) -> Path | None:
    assert volume.host
    path, kind = Path(os.path.normpath(volume.host.path)), volume.host.type
    if path.exists():
        return path
    if kind not in _CREATED:
        raise ConfigError(
            f"the pod would not start, as its volume {volume.name} needs the {kind} {path}",
            "create it, or fake it with --dev or --sys",
        )
    if path == volume.path and any(map(path.is_relative_to, (DEV, SYS))):
        return None  # a mount would hide the devices that come later
    return _created(path, files, is_file=kind == "FileOrCreate")


def _pod_source(volume: Volume, files: NodeFilesystem, pod_uid: str) -> Path:
    directory = files.pods_directory / pod_uid / volume.name.encode().hex()[:200]
    if not directory.exists():
        directory.mkdir(parents=True)
        for name, (data, mode) in volume.files.items():
            (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.replace(POD_UID.encode(), pod_uid.encode()))
            path.chmod(mode)
    return directory


def _created(path: Path, files: NodeFilesystem, *, is_file: bool = False) -> Path:
    """What the kubelet would make on the node. The real machine gets nothing."""
    if not files.is_private(path):
        path = under(files.pods_directory / "host", path)
    (path.parent if is_file else path).mkdir(parents=True, exist_ok=True)
    if is_file:
        path.touch()
    return path


@dataclass(frozen=True)
class Launch:
    executable: str
    command: tuple[str, ...]
    environment: dict[str, str]
    root: Path  # an empty directory
    private: tuple[Path, ...]  # new entries in these end with the container
    binds: tuple[Bind, ...]
    is_pid_1: bool


def launcher_main() -> None:
    """The argument is a file that holds a pickled Launch."""
    launch: Launch = pickle.loads(Path(sys.argv[1]).read_bytes())
    try:
        if launch.is_pid_1:
            isolation.start_a_pid_namespace()
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            if pid := os.fork():
                _attend(pid)
        isolation.contain(launch.root, launch.private, launch.binds, own_proc=launch.is_pid_1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.execve(launch.executable, launch.command, launch.environment)
    except OSError as error:
        print(f"nodeplug cannot start the container: {error}", file=sys.stderr, flush=True)
        os._exit(_CANNOT_START)


def _attend(pid: int) -> NoReturn:
    """Pass SIGTERM to PID 1 alone, as a runtime does, and end as it ends."""
    signal.signal(signal.SIGTERM, lambda number, frame: os.kill(pid, number))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)
