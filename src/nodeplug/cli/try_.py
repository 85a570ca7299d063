"""`nodeplug try`."""

import contextlib
import json
import logging
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from nodeplug._text import first_few, printable_lines
from nodeplug.cli.options import (
    gates_option,
    kubelet_root_option,
    kubernetes_option,
    node_name_option,
    plugin_directory_option,
)
from nodeplug.cli.output import (
    Json,
    Terminal,
    container_json,
    grid,
    pod_json,
    pod_rows,
    print_json,
    warn,
)
from nodeplug.cli.serve import ignoring_serves_flags
from nodeplug.cli.signals import run_until_signal
from nodeplug.cli.target import load_target, metadata_option, target_options
from nodeplug.errors import ConfigError

if TYPE_CHECKING:
    from nodeplug.harness.trial import Trial
    from nodeplug.kubelet import Pod
    from nodeplug.plugin.snapshot import ResourceDevices

_MOST_ROWS = 8  # for each resource


def _counts(context: object, option: object, values: Sequence[str]) -> dict[str, int]:
    counts = {}
    for value in values:
        if not (match := re.fullmatch(r"([^=]+)(?:=([1-9][0-9]{0,5}))?", value)):
            raise click.BadParameter(f"{value!r} is not NAME or NAME=COUNT, with a count from 1.")
        counts[match[1]] = int(match[2] or 1)
    return counts


def _json_object(context: object, option: object, value: str | None) -> Mapping[str, Any] | None:
    try:
        parsed = None if value is None else json.loads(value)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}.") from None
    if value is not None and not isinstance(parsed, dict):
        raise click.BadParameter('it is not a JSON object, such as {"mode": "fast"}.')
    return parsed


@ignoring_serves_flags
@click.command("try")
@target_options
@node_name_option
@click.option(
    "--resource",
    "wanted",
    multiple=True,
    metavar="NAME[=COUNT]",
    callback=_counts,
    help="What the pod asks for. Repeatable.  [default: one device of each resource]",
)
@click.option(
    "--claim-config",
    metavar="JSON",
    callback=_json_object,
    help="The opaque configuration of the pod's claims, under DRA.",
)
@click.option(
    "--manifest",
    "manifests",
    multiple=True,
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Run the pods and claims of a file that you would give kubectl. Repeatable.",
)
@metadata_option
@kubernetes_option
@gates_option
@kubelet_root_option
@plugin_directory_option
@click.option("--force", is_flag=True, help="Run the hooks even if pods here use the devices.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def command(
    wanted: dict[str, int],
    claim_config: Mapping[str, Any] | None,
    manifests: Sequence[Path],
    device_metadata: bool,
    kubernetes: str,
    gates: dict[str, bool],
    kubelet_root: Path | None,
    plugin_directory: Path | None,
    force: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Admit a pod without a cluster, and show what its container gets.

    The driver, or without TARGET the agent, runs against an embedded kubelet in a private
    directory. No container is started, but the driver's hooks do run, so it refuses where real pods
    use that driver's devices. Time stands still at a debugger's prompt. With no arguments it offers
    this machine's usual devices. The other flags of serve are accepted and ignored.

    \b
    Examples:
      nodeplug try
      nodeplug try foo.py --api dra --resource foo=2
      nodeplug try foo.py --api dra --manifest pod.yaml
    """
    from nodeplug.doctor.local_kubelet import find_kubelet
    from nodeplug.harness.trial import run_trial

    if manifests and (wanted or claim_config is not None):
        raise click.UsageError("--manifest replaces --resource and --claim-config; leave them out.")
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    with contextlib.redirect_stdout(sys.stderr):  # what a driver prints must not spoil the JSON
        target = load_target(**flags, usual=True)
        harmless = force or flags["target"] is None  # the agent changes no hardware
        trial = run_until_signal(
            run_trial(
                target.driver,
                target.api,
                target.host_root,
                kubernetes,
                wanted,
                claim_config,
                gates=gates,
                device_metadata=device_metadata,
                manifests=manifests,
                beside=None if harmless else find_kubelet(kubelet_root, plugin_directory),
            )
        )
    if trial is None:
        raise click.Abort
    if as_json:
        print_json(_document(trial, bool(manifests)))
    else:
        _show(trial, Terminal(), bool(manifests))
    for path in trial.missing:
        warn(f"there is no {path} here. The node that runs the pod must have it.")
    if trial.failure:
        raise trial.failure
    for collision in trial.collisions:  # of two claims or both APIs, which no plugin can see
        raise ConfigError(f"{collision}, which gets only one", "give each a path of its own")
    if trial.dropped:
        raise ConfigError(
            f"the container starts without {first_few(trial.dropped, 3)}, as Kubernetes "
            f"{trial.kubernetes} ignores a device plugin's CDI names",
            "run 1.29 or newer",
        )


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


def _document(trial: "Trial", from_manifest: bool) -> Json:
    resources = [
        {
            "name": offer.name,
            "api": offer.api,
            "devices": [{"id": d.id, "healthy": d.healthy} for d in offer.devices.values()],
        }
        for offer in trial.offers
    ]
    pods = [
        {
            **{
                key: getattr(pod, key)
                for key in ("name", "namespace", "phase", "reason", "message")
            },
            "containers": [
                {"name": name, **container_json(given)} for name, given in pod.containers.items()
            ],
        }
        for pod in trial.pods
    ]
    return {
        "kubernetes": trial.kubernetes,
        "resources": resources,
        "pod": pod_json(trial.pods[0]) if trial.pods else None,
        **({"pods": pods} if from_manifest else {}),
        "claimStatus": trial.statuses,
    }


def _show(trial: "Trial", terminal: Terminal, from_manifest: bool) -> None:
    terminal.print(f"Registered with an embedded kubelet {trial.kubernetes}", style="bold")
    terminal.show(grid(map(_resource_row, trial.offers)))
    if rows := [row for offer in trial.offers for row in _device_rows(offer)]:
        terminal.print()
        terminal.print("Devices", style="bold")
        terminal.show(grid(rows))
    for pod in trial.pods:
        if from_manifest:
            _show_pod(pod, terminal)
        elif pod.phase == "Running":
            terminal.print()
            terminal.print("A pod was admitted. Its container gets", style="bold")
            terminal.show(grid(pod_rows(pod)))
    if rows := [row for entry in trial.statuses for row in _status_rows(entry)]:
        terminal.print()
        terminal.print("Its claims show", style="bold")
        terminal.show(grid(rows))


def _show_pod(pod: "Pod", terminal: Terminal) -> None:
    title = f"Pod {pod.namespace}/{pod.name}"
    if pod.phase != "Running":
        terminal.print()
        terminal.print(f"{title} does not run", style="bold")
        terminal.show(grid([(pod.reason, pod.message)]))
        return
    for name, given in pod.containers.items():
        rows = pod_rows(given)
        terminal.print()
        terminal.print(f"{title}: {name} gets{'' if rows else ' no device'}", style="bold")
        terminal.show(grid(rows))


def _status_rows(entry: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    rows = [
        (each["type"], f"{each['status']} ({each['reason']}) {each.get('message', '')}")
        for each in entry.get("conditions") or ()
    ]
    for key in filter(entry.get, ("networkData", "data")):
        rows.append((key, msgspec.json.format(msgspec.json.encode(entry[key]), indent=0).decode()))
    return [(entry["device"], *row) for row in rows]


def _resource_row(offer: "ResourceDevices") -> tuple[str, str, str]:
    healthy = sum(device.healthy for device in offer.devices.values())
    api = "DRA" if offer.api == "dra" else "device plugin"
    return offer.name, api, f"{healthy} of {len(offer.devices)} healthy"


def _device_rows(offer: "ResourceDevices") -> list[tuple[str, str, str]]:
    """Devices that are alike share a row, and unhealthy ones come first."""
    alike: dict[str, list[str]] = {}
    for device in sorted(offer.devices.values(), key=lambda device: device.healthy):
        paths = ", ".join(node.host_path for node in device.nodes)
        about = paths if device.healthy else f"unhealthy: {device.reason or 'no reason given'}"
        alike.setdefault(about, []).append(device.id)
    rows = [(offer.name, first_few(ids, 1), about) for about, ids in alike.items()]
    hidden = sum(map(len, list(alike.values())[_MOST_ROWS:]))
    return rows[:_MOST_ROWS] + ([(offer.name, f"and {hidden} more", "")] if hidden else [])
