"""`nodeplug doctor`: say why a plugin does not register, or why pods hang."""

import io
import re
import sys
from collections import Counter
from pathlib import Path
from typing import cast

import click
import msgspec
from click.core import ParameterSource

from nodeplug._text import count
from nodeplug.cli.options import cluster_options
from nodeplug.cli.output import Terminal, grid, print_json
from nodeplug.doctor import storage
from nodeplug.doctor.diagnose import diagnose
from nodeplug.doctor.logs import read_log
from nodeplug.doctor.report import SEVERITIES, DoctorReport, some
from nodeplug.errors import ConfigError

_FILE = click.Path(dir_okay=False, path_type=Path)
_COLOURS = {"error": "red", "warning": "yellow", "info": "blue"}
_NODE_FLAGS = ("--node-name", "--host-root", "--kubelet-root", "--plugin-directory")
_LIVE_FLAGS = (*_NODE_FLAGS, "--kubeconfig", "--context", "--namespace", "--timeout", "--save")
# Each mode, what it does, and the flags that make no sense beside it.
_MODES = (
    ("--log", "reads only its file", ("--from", "--pod", "--all-nodes", *_LIVE_FLAGS)),
    ("--from", "reads only its file", ("--pod", "--all-nodes", *_LIVE_FLAGS)),
    ("--all-nodes", "reads only the API server", ("--pod", *_NODE_FLAGS)),
    ("--pod", "finds the pod's node by itself", ("--node-name",)),
)


def _pod_name(context: click.Context, parameter: click.Parameter, value: str | None) -> str:
    if value is not None and not re.fullmatch(r"([a-z0-9-]+/)?[a-z0-9][a-z0-9.-]*", value):
        raise click.BadParameter("it is not like NAME or NAMESPACE/NAME")
    return value or ""


@click.command("doctor")
@click.option(
    "--host-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="/",
    help="Where the node's / is mounted: /host under `kubectl debug node`.",
)
@cluster_options
@click.option(
    "--pod", metavar="[NAMESPACE/]NAME", callback=_pod_name, help="Follow this pod, wherever it is."
)
@click.option("--all-nodes", is_flag=True, help="Examine the whole cluster through the API server.")
@click.option(
    "--node-name", envvar="NODE_NAME", default="", help="Default: $NODE_NAME, else the kubelet's."
)
@click.option("--kubelet-root", type=click.Path(), help="Default: the running kubelet's root.")
@click.option("--plugin-directory", type=click.Path(), help="Where kubelet.sock is, if it moved.")
@click.option("--save", type=_FILE, help="Also write the facts to this file, without free text.")
@click.option(
    "--with-text", is_flag=True, help="Have --save keep logs and messages, which may hold secrets."
)
@click.option("--from", "saved", type=_FILE, help="Diagnose saved facts instead of this node.")
@click.option(
    "--log",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="Explain a kubelet's or plugin's log instead of this node; - is standard input.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
@click.pass_context
def command(
    context: click.Context,
    host_root: Path,
    kubeconfig: Path | None,
    kube_context: str | None,
    namespace: str | None,
    timeout: float,
    pod: str,
    all_nodes: bool,
    node_name: str,
    kubelet_root: str | None,
    plugin_directory: str | None,
    save: Path | None,
    with_text: bool,
    saved: Path | None,
    log: str | None,
    as_json: bool,
) -> None:
    """Say why a plugin does not register or pods hang, and how to fix it.

    It works for plugins in any language, and changes nothing. It exits 1 if it finds an error,
    or could examine nothing.

    \b
    Examples:
      sudo nodeplug doctor --kubeconfig /etc/kubernetes/admin.conf
      kubectl nodeplug doctor --pod training/worker-0
      kubectl nodeplug doctor --all-nodes
      journalctl -u kubelet | nodeplug doctor --log -
    """
    _refuse_mixed_modes(context)
    if namespace and pod.rpartition("/")[0] not in ("", namespace):
        raise click.UsageError("--pod and --namespace name two namespaces; leave one out.")
    if with_text and not save:
        raise click.UsageError("--with-text says what --save keeps; add --save FILE.")
    if log is not None:
        report = _explain_log(log)
    elif saved:
        report = diagnose(storage.load(saved))
    else:
        from nodeplug.doctor.collectors import CollectOptions, collect  # slow to import, for grpc

        root, plugins = (
            str(Path(p).absolute()) if p else "" for p in (kubelet_root, plugin_directory)
        )
        with Terminal(stderr=True).spinner("Connecting") as progress:
            options = CollectOptions(
                host_root,
                kubeconfig,
                node_name,
                root,
                plugins,
                patience=max(CollectOptions.patience, timeout / 10),
                deadline=timeout,
                context=kube_context or "",
                namespace=namespace or "",
                pod=pod,
                all_nodes=all_nodes,
                progress=progress,
            )
            facts = collect(options)
        report = diagnose(facts)
    if as_json:
        print_json(msgspec.to_builtins(report))
    else:
        _show(report, Terminal())
    if save:  # last, so that a failure to write does not cost the report
        storage.save(facts, save, with_text=with_text)
    context.exit(1 if report.failed else 0)


def _refuse_mixed_modes(context: click.Context) -> None:
    typed = {
        option.opts[-1]
        for option in context.command.params
        if context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
    }
    for mode, does, others in _MODES:
        if mode in typed and (other := next((flag for flag in others if flag in typed), None)):
            raise click.UsageError(f"{mode} {does}, so it cannot go with {other}.")


def _explain_log(path: str) -> DoctorReport:
    if path == "-":
        return read_log(cast(io.BufferedIOBase, sys.stdin.buffer), "Standard input")
    try:
        with open(path, "rb") as file:
            return read_log(file, path)
    except OSError as error:
        raise ConfigError(
            f"cannot read {path}: {error.strerror}", "give --log a file, or - for standard input"
        ) from None


def _show(report: DoctorReport, terminal: Terminal) -> None:
    terminal.print(report.subject, style="bold")
    if report.plugins:
        terminal.show(grid(map(msgspec.structs.astuple, report.plugins)))
    terminal.print()
    for finding in report.findings:
        severity = finding.severity.upper(), f"bold {_COLOURS[finding.severity]}"
        step = f", at the step {finding.step}" if finding.step else ""
        terminal.print(severity, f" {finding.id}", " (inferred)" if finding.inferred else "", step)
        terminal.paragraph("  ", finding.title, "bold")
        if finding.nodes:
            pods = f", for {count(len(finding.pods), 'pod')}" if finding.pods else ""
            where = f"On {count(len(finding.nodes), 'node')}{pods}: {some(finding.nodes)}."
            terminal.paragraph("  - ", where + " On the first:" * (len(finding.nodes) > 1))
        for evidence in finding.evidence:
            terminal.paragraph("  - ", evidence)
        terminal.paragraph("  Fix: ", finding.fix)
        terminal.print()
    if report.skipped:
        terminal.print("Skipped", style="bold")
        for skip in report.skipped:
            terminal.paragraph("  - ", f"{skip.id}: {skip.reason}")
        terminal.print()
    terminal.print(_summary(report))


def _summary(report: DoctorReport) -> str:
    totals = Counter(finding.severity for finding in report.findings)
    nouns = {"error": "error", "warning": "warning", "info": "note"}
    found = ", ".join(count(totals[each], nouns[each]) for each in SEVERITIES if totals[each])
    if not report.examined:
        return "Nothing could be examined."
    if not report.skipped:
        return f"{found or 'No problems found'}."
    blind = count(len(report.skipped), "source")
    return f"{found or 'Nothing found in what could be read'}. Incomplete: {blind} skipped."
