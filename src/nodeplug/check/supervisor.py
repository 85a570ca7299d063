"""Both ends of a run: the caller's process validates and supervises, and a worker runs the checks.

The worker is a process of its own because a namespace cannot be left, and must be entered before
any thread starts. So this module imports whatever loads grpc only inside functions. The two
exchange pickles over private pipes. The worker ends everything that it started when its standard
input closes, which also happens if the supervisor is killed.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodeplug._lib.host import layout
from nodeplug._lib.host.process import Child
from nodeplug._lib.kube import releases
from nodeplug._lib.kube.manifests import read_manifest
from nodeplug.check.baseline import Baseline, read_baseline
from nodeplug.check.errors import UsageError
from nodeplug.check.files import log_to
from nodeplug.check.filesystem import Hardware, names_directories, remove_tree, trees, validated
from nodeplug.check.manifest.workload import read_workload
from nodeplug.check.options import (
    DEFAULT_TIMEOUT,
    ISOLATION_MODES,
    CheckOptions,
    Limits,
    plain_parameters,
)
from nodeplug.check.report import Progress, Report
from nodeplug.errors import ConfigError, NodeplugError

if TYPE_CHECKING:
    from nodeplug.doctor.local_kubelet import LocalKubelet
import asyncio
import contextlib
import signal

from nodeplug._lib.host.process import kill_family
from nodeplug.check import isolation
from nodeplug.check.filesystem import NodeFilesystem

_CLEAN_UP_SECONDS = 5
_MAX_TEMPORARY_BYTES = 12  # leaves a plugin about as much of a socket path as a real node does
_USE_PLACEHOLDERS = (
    "tell the program where the directories are, with {root}, {plugin_directory} and "
    "{cdi_directory} in its command"
)


@dataclass(frozen=True)
class WorkOrder:
    options: CheckOptions
    scratch: Path
    isolate: bool
    real_roots: tuple[Path, ...]  # of this machine's kubelet, which the namespace covers


@dataclass(frozen=True)
class NoNamespace:
    reason: str


Outcome = Report | NoNamespace | NodeplugError


def run(
    command: Sequence[str | os.PathLike[str]],
    *,
    only: Iterable[str] = (),
    skip: Iterable[str] = (),
    timeout: float = DEFAULT_TIMEOUT,
    kubernetes: str = releases.DEFAULT,
    claim: dict[str, Any] | os.PathLike[str] | None = None,
    isolate: str = "auto",
    hardware: Hardware | None = None,
    objects: Iterable[str | os.PathLike[str]] = (),
    expect: Iterable[str] = (),
    devices: Iterable[str] = (),
    gates: dict[str, bool] | None = None,
    manifest: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    container: str | None = None,
    baseline: str | os.PathLike[str] | None = None,
    log: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Report:
    """Start `command` against an embedded kubelet, check it, and end it.

    The keywords are the flags of `nodeplug check`; `claim` is the parameters, or a Path. What is
    wrong with the program is in the report. A NodeplugError means that the checks could not run.
    """
    options = plan(command, only, skip, timeout, kubernetes, claim, gates)
    options = furnish(options, hardware or Hardware(), objects, expect, devices)
    options = deploy(replace(options, logged=log is not None), manifest, container)
    known = Baseline() if baseline is None else read_baseline(baseline)
    with log_to(None if log is None else Path(log)) as write:
        return known.judge(supervise(options, isolate, write, force=force))


def plan(
    command: Sequence[str | os.PathLike[str]],
    only: Iterable[str],
    skip: Iterable[str],
    timeout: float,
    kubernetes: str,
    claim: dict[str, Any] | os.PathLike[str] | None,
    gates: dict[str, bool] | None = None,
) -> CheckOptions:
    """Validate a request, or raise a UsageError."""
    # The worker imports this module before it may import grpc.
    from nodeplug.check.checks import select
    from nodeplug.check.claim_file import with_claim_file
    from nodeplug.kubelet.apiserver.schema import Features

    if isinstance(command, str) or not command:
        raise UsageError("no command was given as a list", 'pass one such as ["./my-plugin", "-v"]')
    try:
        Features.of(releases.Release.parse(kubernetes).minor, True, gates or {})
    except ConfigError as error:
        raise UsageError(error.cause, error.fix) from None
    only, skip = _several(only), _several(skip)
    options = CheckOptions(
        command=tuple(os.fspath(word) for word in command),
        limits=Limits.scaled(timeout),
        checks=tuple(check.id for check in select(only, skip)),
        named=bool(only),
        kubernetes=kubernetes,
        gates=gates,
    )
    if isinstance(claim, os.PathLike):
        return with_claim_file(options, Path(claim))
    return options if claim is None else replace(options, claim=plain_parameters(claim))


def furnish(
    options: CheckOptions,
    hardware: Hardware,
    objects: Iterable[str | os.PathLike[str]],
    expect: Iterable[str],
    devices: Iterable[str],
) -> CheckOptions:
    """Add what the program finds on its node, or raise a UsageError."""
    try:
        return replace(
            options,
            hardware=validated(hardware),
            objects=tuple(item for path in _several(objects) for item in read_manifest(path)),
            expect=_several(expect),
            devices=_several(devices),
        )
    except ConfigError as error:
        raise UsageError(error.cause, error.fix) from None


def deploy(
    options: CheckOptions,
    manifest: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    container: str | None,
) -> CheckOptions:
    """Add how the program's own manifest runs it, or raise a UsageError."""
    if not (paths := _several(manifest)):
        if container is not None:
            raise UsageError("--container needs a manifest", "name one with --manifest")
        return options
    try:
        objects = [item for path in paths for item in read_manifest(path)]
        workload = read_workload(objects, container, options.command)
    except ConfigError as error:
        raise UsageError(error.cause, error.fix) from None
    return replace(options, workload=workload, objects=workload.objects + options.objects)


def _several(given: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    several = [given] if isinstance(given, str | os.PathLike) else given
    return tuple(str(os.fspath(each)) for each in several)


def supervise(
    options: CheckOptions, isolate: str, progress: Callable[[Progress], None], *, force: bool
) -> Report:
    from nodeplug.doctor.local_kubelet import find_kubelet  # as in `plan`

    if isolate not in ISOLATION_MODES:
        raise UsageError(f"isolate is {isolate!r}", f"choose from {', '.join(ISOLATION_MODES)}")
    # Commands that are meant for a fake /dev must never reach the real one.
    faked = "--dev and --sys need" if trees(options.hardware) else ""
    needy = "--manifest needs" if options.workload else faked
    if isolate == "none" and needy:
        raise UsageError(f"{needy} a namespace", "leave out --isolate none")
    portable = names_directories(options.command) and not needy
    if isolate == "none" and not portable:
        _refuse_on_a_node()
    node = find_kubelet()
    if not (force or (options.hardware.dev and options.hardware.sys)):
        _refuse_its_hardware(node)
    outcome = _run_worker(options, isolate != "none", progress, node.roots)
    if isinstance(outcome, NoNamespace) and isolate == "auto" and portable:
        outcome = _run_worker(options, False, progress, ())
    if isinstance(outcome, NoNamespace) and needy:
        raise ConfigError(
            f"cannot make a private mount namespace ({outcome.reason}), which {needy}",
            "run with sudo (in a container: with CAP_SYS_ADMIN)",
        )
    if isinstance(outcome, NoNamespace):
        raise ConfigError(
            f"cannot make a private mount namespace ({outcome.reason}), so the program would use "
            f"this machine's {layout.KUBELET_ROOT}",
            f"run with sudo (in a container: with CAP_SYS_ADMIN), or use --isolate none and "
            f"{_USE_PLACEHOLDERS}",
        )
    return outcome


def _refuse_on_a_node() -> None:
    if os.path.exists(socket := layout.PLUGIN_DIRECTORY / layout.KUBELET_SOCKET):
        raise ConfigError(
            f"without isolation the program would register with the real kubelet at {socket}",
            f"use --isolate namespace, or {_USE_PLACEHOLDERS}",
        )


def _refuse_its_hardware(node: "LocalKubelet") -> None:
    """Which devices an unknown program touches is unknown too, so any kubelet counts."""
    holders = (holder for _, holder in chain(node.held_resources(), node.held_drivers()))
    if sign := node.sign or next(holders, ""):
        raise ConfigError(
            f"this machine has a kubelet ({sign}), and the checks would prepare and reset devices "
            "that its pods may be using",
            "run them on another machine, fake the hardware with both --dev and --sys, or pass "
            "--force if no pod uses the program's devices",
        )


def _run_worker(
    options: CheckOptions,
    isolate: bool,
    progress: Callable[[Progress], None],
    real_roots: tuple[Path, ...],
) -> Report | NoNamespace:
    short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMPORARY_BYTES
    scratch = Path(tempfile.mkdtemp(prefix="np", dir=None if short else "/tmp"))
    # No guard, which would kill it too soon: when its input closes, it cleans up and ends.
    worker = Child(
        [sys.executable, "-P", "-c", f"from {__name__} import worker_main; worker_main()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None,
        guarded=False,
    )
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(pickle.dumps(WorkOrder(options, scratch, isolate, real_roots)))
        worker.stdin.flush()
        while isinstance(message := pickle.load(worker.stdout), Progress):
            progress(message)
    except EOFError:
        raise NodeplugError(
            "the checker's own process ended early",
            "if it was not killed, please report the error above as a bug in nodeplug",
        ) from None
    finally:
        worker.stdin.close()
        worker.stdout.close()
        worker.wait(_CLEAN_UP_SECONDS)
        worker.kill()
        remove_tree(scratch)
    if isinstance(message, Report | NoNamespace):
        return message
    raise message


def worker_main() -> None:
    job: WorkOrder = pickle.load(sys.stdin.buffer)
    isolation.adopt_orphans()
    try:
        _send(_work(job))
    except asyncio.CancelledError:
        pass
    finally:
        kill_family(os.getpid())
        remove_tree(job.scratch)
    os._exit(0)  # grpc can take long to shut down, and nothing is left to save


def _work(job: WorkOrder) -> Outcome:
    files = NodeFilesystem(job.scratch)
    if job.isolate:
        try:
            files.isolate(job.options.hardware, job.real_roots)
        except OSError as error:
            return NoNamespace(error.strerror or str(error))
    try:
        return asyncio.run(_run_checks(job, files))
    except NodeplugError as error:
        return NodeplugError(error.cause, error.fix)


async def _run_checks(job: WorkOrder, files: NodeFilesystem) -> Outcome:
    from nodeplug.check.runner import run_checks  # imports grpc, which may start threads

    loop = asyncio.get_running_loop()
    task = asyncio.create_task(run_checks(job.options, files, _send, owns_process=True))

    def abandon() -> None:
        loop.remove_reader(sys.stdin)
        task.cancel()

    loop.add_reader(sys.stdin, abandon)
    loop.add_signal_handler(signal.SIGTERM, abandon)
    return await task


def _send(message: Progress | Outcome) -> None:
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(pickle.dumps(message))
        sys.stdout.buffer.flush()
