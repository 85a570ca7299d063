"""`nodeplug status`: a cluster's devices, who holds them and who waits."""

from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from nodeplug._text import first_few
from nodeplug.cli.options import cluster_options
from nodeplug.cli.output import Terminal, print_json, warn
from nodeplug.doctor.facts import TOO_SLOW
from nodeplug.doctor.report import some
from nodeplug.doctor.rules.node import duration
from nodeplug.doctor.status import ClusterStatus, ResourceStatus, StatusFilter, status
from nodeplug.errors import ConfigError

_SHOWN = 4  # holders or devices in a cell, unless --wide


@click.command("status")
@cluster_options
@click.option("--node", default="*", metavar="GLOB", help="Only these nodes.")
@click.option(
    "--resource", default="*", metavar="GLOB", help="Only these resources, drivers or classes."
)
@click.option("--wide", is_flag=True, help="Name every holder and device, and cut no message.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
@click.pass_context
def command(
    context: click.Context,
    kubeconfig: Path | None,
    kube_context: str | None,
    namespace: str | None,
    timeout: float,
    node: str,
    resource: str,
    wide: bool,
    as_json: bool,
) -> None:
    """Show each node's devices, who holds them and who waits.

    It needs only the API server, and works for any vendor's plugin. It exits 1 if the view is
    incomplete.

    \b
    Examples:
      nodeplug status
      kubectl nodeplug status -n training --resource 'nvidia.com/*'
    """
    from nodeplug.doctor.collectors import CollectOptions, collect_inventory  # slow, for grpc

    with Terminal(stderr=True).spinner("Connecting") as progress:
        facts = collect_inventory(
            CollectOptions(
                kubeconfig=kubeconfig,
                deadline=timeout,
                context=kube_context or "",
                namespace=namespace or "",
                progress=progress,
            )
        )
    if facts.nodes is None and facts.pods is None and facts.slices is None:
        skip = facts.skipped[0]
        cause, _, fix = skip.reason.rstrip(".").partition(". Fix: ")
        fix = "pass a longer --timeout" if skip.reason == TOO_SLOW else fix
        raise ConfigError(f"nothing could be read: {skip.id}: {cause}", fix)
    only = StatusFilter(node, namespace or "", resource)
    found = status(facts, only)
    if as_json:
        print_json(msgspec.to_builtins(found))
    else:
        _show(found, Terminal(), wide, filtered=only != StatusFilter())
        for skip in found.skipped:
            warn(f"{skip.id} could not be read, so this is incomplete. {skip.reason}")
    context.exit(1 if found.skipped else 0)


def _show(found: ClusterStatus, terminal: Terminal, wide: bool, *, filtered: bool) -> None:
    if found.resources:
        header = "NODE", "RESOURCE", "API", "HEALTHY", "IN USE", "DEVICES"
        terminal.table(header, (_row(each, wide) for each in found.resources))
    elif found.skipped:
        terminal.print("No devices were found in what could be read.")
    else:
        terminal.print("No devices match." if filtered else "No devices were found.")
    if found.waiting:
        terminal.print()
        rows = (
            (
                each.pod,
                each.node or "-",
                some(each.wants),
                duration(each.seconds),
                each.reason if wide else each.reason.partition(". ")[0][:100],
            )
            for each in found.waiting
        )
        terminal.table(("WAITING", "NODE", "WANTS", "FOR", "REASON"), rows)
        terminal.print()
        terminal.print(f"For the cause: nodeplug doctor --pod {found.waiting[0].pod}", style="dim")


def _row(row: ResourceStatus, wide: bool) -> tuple[str, ...]:
    node = (row.node or "(shared)") + (" (not ready)" if row.node_ready is False else "")
    in_use = "?" if row.in_use is None else str(row.in_use)
    devices = "; ".join(_devices(row, 10**6 if wide else _SHOWN))
    return node, row.name, row.api, f"{row.healthy}/{row.total}", in_use, devices


def _devices(row: ResourceStatus, limit: int) -> Iterator[str]:
    names: dict[str, list[str]] = {holder.pod: [] for holder in row.holders}
    by_state: dict[str, list[str]] = {}
    for device in row.devices:
        for holder in device.holders:
            names.get(holder, []).append(device.name)
        if device.state != "offered" or not (device.holders or row.in_use is None):
            by_state.setdefault(device.state.replace("offered", "free"), []).append(device.name)
    if row.holders:
        held = [f"{h.pod} has {first_few(names[h.pod], limit) or h.count}" for h in row.holders]
        yield "; ".join(held[:limit]) + (f"; {len(held) - limit} more pods" if held[limit:] else "")
    yield from (f"{state}: {first_few(own, limit)}" for state, own in sorted(by_state.items()))
