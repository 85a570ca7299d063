"""Find the running kubelet, and read the settings that it reads."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from string import Template

from nodeplug._lib.host import yaml_loader
from nodeplug._lib.host.layout import KUBELET_ROOT
from nodeplug._lib.host.procfs import Process
from nodeplug.doctor.collectors.sources import HostFiles, Unavailable
from nodeplug.doctor.facts import DRA_GATE, GateSetting, KubeletFact
from nodeplug.doctor.redaction import MARK

Flags = dict[str, list[str]]

_LARGEST_CONFIG = 1 << 20
_BUNDLES = ("k3s", "k3s-server", "k3s-agent", "kubelite")  # programs with a kubelet inside
_SNAP = ("SNAP", "SNAP_COMMON", "SNAP_DATA")  # the directories of MicroK8s
# The values of all other flags stay on the node.
_HARMLESS_FLAGS = (
    "config",
    "config-dir",
    "container-runtime-endpoint",
    "feature-gates",
    "hostname-override",
    "root-dir",
)
# Where people set kubelet gates, rightly or not.
_USUAL_PLACES = (
    "/var/lib/kubelet/*.yaml",
    "/var/lib/kubelet/*.env",
    "/etc/default/kubelet",
    "/etc/sysconfig/kubelet",
    "/etc/kubernetes/kube*",
    "/etc/kubernetes/kube*/*",
    "/etc/kubernetes/manifests/*",
    "/etc/systemd/system/kubelet.service",
    "/etc/systemd/system/kubelet.service.d/*",
    "/usr/lib/systemd/system/kubelet.service.d/*",
    "/etc/rancher/*/config.yaml",
)
_GATE_ON = re.compile(rf"""^[^#\n]*{DRA_GATE}["']? ?[=:] *["']?[Tt]rue""".encode(), re.MULTILINE)
_TRUE = ("1", "t", "true")
_VERSION = re.compile(rb"\0(v1\.\d{2}\.\d{1,3}[-+\w.]{0,40})\0")


def find(host: HostFiles, listener: int | None) -> Process:
    """The kubelet behind kubelet.sock if that is known, else the one that the node runs."""
    for pid, command in host.procfs.commands():
        if listener not in (None, pid) or _program(command) not in ("kubelet", *_BUNDLES):
            continue
        process = host.procfs.process(pid)
        # Any user or container may call a program kubelet, and kind's nodes run real ones.
        if process and (listener or (process.uid == 0 and not process.nested)):
            return process
    raise Unavailable(
        "No running kubelet is visible. Run on the node as root, or in a pod with hostPID, with "
        "--host-root at the node's /."
    )


def describe(host: HostFiles, process: Process) -> tuple[KubeletFact, list[str]]:
    """The kubelet's facts, and what of its configuration could not be read."""
    view = HostFiles(host.procfs.root(process.pid) or host.root)  # it may run in a container
    flags = _kubelet_flags(view, process.command, host.procfs.environment(process.pid))
    directory = host.procfs.working_directory(process.pid)

    def value(name: str) -> str:
        return (flags.get(name) or [""])[-1]

    def path(name: str) -> str:
        return value(name) and os.path.normpath(os.path.join(directory, value(name)))

    kubelet = KubeletFact(
        process.pid,
        [process.command[0], *_shown(flags)],
        root=path("root-dir") or _root_in_use(host, process),
        config_file=path("config"),
        drop_ins=list(_drop_ins(view, path("config-dir"))) if value("config-dir") else [],
        node_name=value("hostname-override").lower(),
        kubeconfig=path("kubeconfig"),
    )
    settings, faults = [], []
    for file in filter(None, [kubelet.config_file, *kubelet.drop_ins]):
        try:
            config = _read_config(view, file)
        except Unavailable as error:
            faults.append(str(error))
            continue
        if isinstance(endpoint := config.get("containerRuntimeEndpoint"), str):
            kubelet.runtime_endpoint = endpoint
        if isinstance(gates := config.get("featureGates"), dict):
            info = view.stat(file)
            # The start time is known only to the second.
            changed = bool(info and process.started and info.st_mtime > process.started + 2)
            settings += [
                (name, GateSetting(file, on is True, changed)) for name, on in gates.items()
            ]
    for name, on in re.findall(r"(\w+) *= *(\w+)", ",".join(flags.get("feature-gates", ()))):
        settings.append((name, GateSetting("--feature-gates", on.lower() in _TRUE)))
    kubelet.runtime_endpoint = value("container-runtime-endpoint") or kubelet.runtime_endpoint
    if _program(process.command).startswith("k3s"):
        faults.append("k3s does not show its kubelet's settings. The kubelet's metrics do.")
    if not faults:
        kubelet.gate_settings = _about_dra(settings)
    kubelet.gate_named_in = [setting.source for name, setting in settings if name == DRA_GATE]
    kubelet.gate_elsewhere = _gate_elsewhere(host, kubelet, path("config-dir"))
    return kubelet, faults


def version(host: HostFiles, pid: int) -> str:
    """The version that the linker wrote into the program, which is read and never run."""
    try:
        with Path(host.procfs.directory, str(pid), "exe").open("rb") as program:
            tail = b""
            while block := program.read(1 << 20):
                if found := _VERSION.search(tail + block):
                    return found[1].decode()
                tail = block[-64:]
    except OSError:
        pass
    return ""


def parse_flags(arguments: list[str]) -> Flags:
    """Go's long flags, as `--name=value` or `--name value`, each with all its values."""
    flags: Flags = defaultdict(list)
    for argument, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        if argument.startswith("-"):
            name, equals, value = argument.lstrip("-").partition("=")
            if not equals and not following.startswith("-"):
                value = following
            flags[name.replace("_", "-")].append(value)
    return dict(flags)


def _program(command: list[str]) -> str:
    name = os.path.basename(command[0])
    return command[1] if name == "hyperkube" and command[1:] else name


def _kubelet_flags(view: HostFiles, command: list[str], variables: dict[str, str]) -> Flags:
    flags = parse_flags(command[1:])
    if _program(command) == "kubelet":
        return flags
    arguments = [f"--{argument}" for argument in flags.get("kubelet-arg", ())]
    for file in flags.get("kubelet-args-file", ()):
        try:
            text = os.fsdecode(view.read(file, _LARGEST_CONFIG))
        except OSError:
            continue
        # MicroK8s fills in its snap's directories. A value with any other variable stays unknown.
        known = {name: variables[name] for name in _SNAP if name in variables}
        text = Template(text).safe_substitute(known)
        arguments += [word for word in text.replace('"', "").split() if "$" not in word]
    return parse_flags(arguments)


def _shown(flags: Flags) -> Iterator[str]:
    for name, values in flags.items():
        for value in values:
            shown = value if name in _HARMLESS_FLAGS else MARK
            yield f"--{name}={shown}" if value else f"--{name}"


def _root_in_use(host: HostFiles, process: Process) -> str:
    if _program(process.command) != "kubelet":  # a bundle may move the root without a flag
        for address in sorted(host.procfs.unix_addresses(process.pid)):
            if os.path.basename(directory := os.path.dirname(address)) == "pod-resources":
                return os.path.dirname(directory)
    return str(KUBELET_ROOT)


def _drop_ins(view: HostFiles, directory: str, depth: int = 8) -> Iterator[str]:
    for path in view.glob(f"{directory}/*") if depth else ():
        if path.endswith(".conf"):
            yield path
        else:
            yield from _drop_ins(view, path, depth - 1)


def _read_config(view: HostFiles, path: str) -> dict[object, object]:
    try:
        config = yaml_loader.load(view.read(path, _LARGEST_CONFIG))
    except OSError as error:
        raise Unavailable(f"Cannot read {path}: {error.strerror}. It needs root.") from None
    except yaml_loader.YamlError:
        config = None
    if not isinstance(config, dict):
        raise Unavailable(f"{path} is not a valid configuration, so the next start may fail.")
    return config


def _about_dra(settings: list[tuple[object, GateSetting]]) -> list[GateSetting]:
    """The gate's own settings. AllBeta and AllAlpha count only where it has none."""
    own = [setting for name, setting in settings if name == DRA_GATE]
    return own or [s for name, s in settings if name in ("AllAlpha", "AllBeta") and s.value]


def _gate_elsewhere(host: HostFiles, kubelet: KubeletFact, drop_in_directory: str) -> list[str]:
    patterns = [*_USUAL_PLACES]
    if kubelet.config_file:
        stem, suffix = os.path.splitext(kubelet.config_file)
        patterns += [f"{stem}*", f"{os.path.dirname(stem)}/*{suffix or '.yaml'}"]
    if drop_in_directory:
        patterns.append(f"{drop_in_directory}/*")
    heeded = [setting.source for setting in kubelet.gate_settings or ()]
    found = []
    for path in dict.fromkeys(path for pattern in patterns for path in host.glob(pattern)):
        try:
            if _GATE_ON.search(host.read(path, _LARGEST_CONFIG)):
                found.append(path)
        except OSError:
            continue
    return [path for path in found if not any(host.same(path, source) for source in heeded)]
