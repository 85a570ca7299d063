"""`nodeplug scan`."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from nodeplug._lib.host import layout
from nodeplug._text import count, first_few
from nodeplug.agent import Agent
from nodeplug.agent.discovery.explain import Explanation
from nodeplug.cli.options import (
    DIRECTORY,
    kubelet_root_option,
    node_name_option,
    plugin_directory_option,
)
from nodeplug.cli.output import Json, Terminal, given_json, grid, line, lines, print_json, warn
from nodeplug.cli.serve import ignoring_serves_flags
from nodeplug.cli.signals import run_until_signal
from nodeplug.cli.target import Target, load_target, target_options
from nodeplug.model import Device, DeviceNode, Mount, Version
from nodeplug.plugin.server import check_snapshot, scan_once
from nodeplug.plugin.settings import configure
from nodeplug.plugin.snapshot import ResourceDevices

_MAX_ROWS = 50
_MAX_MATCHES = 4


@dataclasses.dataclass(frozen=True)
class _Explained:
    """What only the agent can say about a resource."""

    selectors: Sequence[Explanation] = ()
    notes: Sequence[str] = ()


@ignoring_serves_flags
@click.command("scan")
@target_options
@node_name_option
@kubelet_root_option
@plugin_directory_option
@click.option(
    "--cdi-directory",
    type=DIRECTORY,
    help=f"The driver gets a copy of it.  [default: {layout.CDI_DIRECTORY}]",
)
@click.option("--suggest", is_flag=True, help="Print a configuration for what is plugged in.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def command(
    suggest: bool,
    as_json: bool,
    kubelet_root: Path | None,
    plugin_directory: Path | None,
    cdi_directory: Path | None,
    **flags: Any,
) -> None:
    """Show the devices that would be offered, and why each selector matched or missed.

    It needs no kubelet and changes nothing. TARGET is a driver, as for serve; without it the
    agent's configuration is checked and tried against this machine. The other flags of serve are
    accepted and ignored, so a DaemonSet's arguments can be pasted.

    \b
    Examples:
      nodeplug scan --suggest > config.yaml
      nodeplug scan --config config.yaml
    """
    if suggest:
        _suggest(as_json, **flags)
        return
    logging.getLogger("nodeplug.agent").addHandler(logging.NullHandler())  # the report says it all
    with contextlib.redirect_stdout(sys.stderr):  # what a driver prints must not spoil the JSON
        target = load_target(**flags)
        settings = configure(
            target.driver,
            api=target.api,
            host_root=target.host_root,
            node_name=flags["node_name"],
            cdi_directory=cdi_directory or layout.CDI_DIRECTORY,
            **_holders_places(target, kubelet_root, plugin_directory),
        )
        snapshot = run_until_signal(scan_once(target.driver, settings))
    if snapshot is None:
        raise click.Abort
    check_snapshot(target.driver, snapshot, target.api)
    agent = target.driver if isinstance(target.driver, Agent) else None
    explained = {
        scanned.resource.name: _Explained(selectors, scanned.notes)
        for scanned, selectors in (agent.explain() if agent else ())
    }
    for warning in (warnings := agent.warnings if agent else []):
        warn(warning)
    offers = [offer.as_shown() for offer in snapshot.resources.values()]
    if as_json:
        resources = [_resource(offer, explained.get(offer.name)) for offer in offers]
        print_json({"resources": resources, "warnings": warnings})
        return
    terminal = Terminal()
    for entry in agent.elsewhere if agent else ():
        nodes = first_few(entry.nodes, _MAX_MATCHES)
        terminal.print(f"{entry.place}: {entry.name} is only for the nodes {nodes}", style="dim")
    if not offers:
        terminal.print("The driver found no devices.")
    for offer in offers:
        _show(offer, explained.get(offer.name, _Explained()), terminal)


def _holders_places(target: Target, root: Path | None, directory: Path | None) -> dict[str, Any]:
    from nodeplug.doctor.local_kubelet import find_kubelet

    directory = directory or Path(target.defaults.get("plugin_directory", layout.PLUGIN_DIRECTORY))
    node = find_kubelet(root, directory)
    # An author's driver may destroy what seems free. A device plugin's pod need not mount a root.
    if not isinstance(target.driver, Agent) and (target.api == "dra" or not root):
        node.require_root()
    return {
        "kubelet_root": (*node.roots, root or layout.KUBELET_ROOT)[0],
        "plugin_directory": (*node.plugin_directories, directory)[0],
    }


def _suggest(as_json: bool, **flags: Any) -> None:
    from nodeplug.agent.suggest import suggest

    if flags["target"] or flags["config"] or flags["devices"]:
        raise click.UsageError("--suggest starts afresh: leave out TARGET, --config and --device.")
    click.echo(suggest(flags["host_root"], flags["domain"], flags["api"], as_json=as_json))


def _resource(offer: ResourceDevices, explained: _Explained | None) -> Json:
    devices = [_device(device) for device in offer.devices.values()]
    more = dataclasses.asdict(explained) if explained else {}
    return {"name": offer.name, "api": offer.api, "devices": devices, **more}


def _device(device: Device) -> Json:
    return {
        "id": device.id,
        "healthy": device.healthy,
        "reason": device.reason,
        **given_json(device.nodes, device.mounts),
        "cdiDevices": list(device.cdi_devices),
        "env": dict(device.env),
        "attributes": {name: _plain(value) for name, value in device.attributes.items()},
        "capacity": dict(device.capacity),
        "numa": device.numa,
    }


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Version) else value


def _show(offer: ResourceDevices, explained: _Explained, terminal: Terminal) -> None:
    devices = offer.devices.values()
    terminal.print((offer.name, "bold"), f" ({offer.api}): {count(len(devices), 'device')}")
    if rows := _rows(devices):
        terminal.show(grid(rows[:_MAX_ROWS], ("ID", "HEALTH", "CONTAINER GETS")))
    if len(rows) > _MAX_ROWS:
        terminal.print(f"and {len(rows) - _MAX_ROWS} more; --json lists all", indent=2)
    for remark, style in _remarks(devices, explained):
        terminal.print(remark, style=style, indent=2)
    terminal.print()


def _rows(devices: Collection[Device]) -> list[tuple[object, ...]]:
    """One row for the devices that differ in nothing but their ID, and which copy they are."""
    alike: dict[tuple[bool, tuple[str, ...]], list[str]] = {}
    for device in devices:
        gets = [_placed(node) for node in device.nodes]
        gets += (f"{_placed(mount)} (mount)" for mount in device.mounts)
        gets += (f"{name}={value}" for name, value in device.env.items())
        gets += (f"{name} (CDI)" for name in device.cdi_devices)
        facts = {**device.attributes, **device.capacity}
        facts.pop("copy", None)
        gets += [f"({', '.join(f'{k}: {_plain(v)}' for k, v in facts.items())})"] if facts else []
        alike.setdefault((device.healthy, tuple(gets)), []).append(device.id)
    return [
        (
            ids[0] + (f" and {len(ids) - 1} alike" if ids[1:] else ""),
            line(("healthy", "green") if healthy else ("unhealthy", "red")),
            lines(gets),
        )
        for (healthy, gets), ids in alike.items()
    ]


def _placed(item: DeviceNode | Mount) -> str:
    host, container = item.host_path, item.container_path
    return host if host == container else f"{host} as {container}"


def _remarks(devices: Collection[Device], explained: _Explained) -> Iterator[tuple[str, str]]:
    reasons = {device.reason: device.id for device in reversed([*devices]) if device.reason}
    for reason, device_id in list(reasons.items())[:_MAX_ROWS]:
        yield f"{device_id}: {reason}", "red"
    for note in explained.notes:
        yield note, "red"
    for each in explained.selectors:
        head = f"{each.place}: {each.selector}"
        if each.matches:
            yield f"{head} matches {first_few(each.matches, _MAX_MATCHES)}", "dim"
        else:
            yield f"{head} matches nothing: {each.reason}", "yellow"
        for near in each.nearest:
            yield f"  nearest: {near}", "yellow"
        if each.warning:
            yield f"  warning: {each.warning}", "red"
