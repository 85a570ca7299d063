"""`nodeplug check`: test any plugin for conformance."""

import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from nodeplug._lib.kube import releases
from nodeplug._text import printable
from nodeplug.check import files, formats, supervisor
from nodeplug.check.baseline import Baseline, read_baseline, why_incomplete, write_baseline
from nodeplug.check.errors import UsageError
from nodeplug.check.filesystem import Hardware
from nodeplug.check.options import DEFAULT_TIMEOUT, ISOLATION_MODES, CheckOptions
from nodeplug.check.report import Begun, Progress, Report, Result, Written, passes
from nodeplug.cli.options import gates_option
from nodeplug.cli.output import Terminal, columns, lines, print_json
from nodeplug.errors import ConfigError

_STYLES = {"pass": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}
_ID_COLUMNS = 41
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("check", context_settings={"allow_interspersed_args": False})
@click.argument("program", metavar="-- COMMAND...", nargs=-1)
@click.option(
    "--only", metavar="IDS", multiple=True, help="Run these checks: IDs, groups or globs."
)
@click.option("--skip", metavar="IDS", multiple=True, help="Leave these checks out.")
@click.option("--list", "listing", is_flag=True, help="List the checks, and run nothing.")
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=float,
    default=DEFAULT_TIMEOUT,
    show_default=True,
    help="How long the program may take to register or recover. Other waits scale with it.",
)
@click.option(
    "--kubernetes",
    metavar="VERSION",
    multiple=True,
    default=[releases.DEFAULT],
    show_default=True,
    help="The kubelet to imitate. With several, the checks run on each.",
)
@gates_option
@click.option(
    "--claim",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Opaque parameters for every claim, or a manifest whose claims are run.",
)
@click.option(
    "--expect",
    metavar="NAME",
    multiple=True,
    help="A resource or driver to wait for, if one registers long after the others.",
)
@click.option(
    "--device", "devices", metavar="GLOB", multiple=True, help="Allocate only these devices."
)
@click.option(
    "--manifest",
    "manifests",
    metavar="FILE",
    multiple=True,
    help="Run the program as this DaemonSet does, and check its probes and RBAC.",
)
@click.option("--container", metavar="NAME", help="The manifest's container that is the plugin.")
@click.option(
    "--objects",
    metavar="FILE",
    multiple=True,
    help="Create these Kubernetes objects before the program starts.",
)
@click.option("--dev", metavar="DIRECTORY", help="A fake /dev. Empty files become device nodes.")
@click.option("--sys", "sys_", metavar="DIRECTORY", help="A fake /sys.")
@click.option("--unplug", metavar="COMMAND", help="A shell command that removes a device.")
@click.option("--replug", metavar="COMMAND", help="A shell command that puts it back.")
@click.option("--break", "break_", metavar="COMMAND", help="A shell command that breaks a device.")
@click.option("--heal", metavar="COMMAND", help="A shell command that mends it.")
@click.option(
    "--isolate",
    type=click.Choice(ISOLATION_MODES),
    default="auto",
    show_default=True,
    help="Whether to use a private mount namespace.",
)
@click.option("--force", is_flag=True, help="Use the real hardware even beside a kubelet.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--junit", metavar="FILE", type=_FILE, help="Also write the report as JUnit XML.")
@click.option("--summary", metavar="FILE", type=_FILE, help="Also append the report as Markdown.")
@click.option("--log", metavar="FILE", type=_FILE, help="Write all of the program's output here.")
@click.option("--baseline", metavar="FILE", type=_FILE, help="Accept the failures listed here.")
@click.option("--update-baseline", is_flag=True, help="Make the baseline fit this run.")
@click.option("--strict", is_flag=True, help="Also fail on a warning, or an outdated baseline.")
def command(
    program: tuple[str, ...],
    only: tuple[str, ...],
    skip: tuple[str, ...],
    listing: bool,
    timeout: float,
    kubernetes: tuple[str, ...],
    gates: dict[str, bool],
    claim: Path | None,
    expect: tuple[str, ...],
    devices: tuple[str, ...],
    manifests: tuple[str, ...],
    container: str | None,
    objects: tuple[str, ...],
    dev: str | None,
    sys_: str | None,
    unplug: str | None,
    replug: str | None,
    break_: str | None,
    heal: str | None,
    isolate: str,
    force: bool,
    as_json: bool,
    junit: Path | None,
    summary: Path | None,
    log: Path | None,
    baseline: Path | None,
    update_baseline: bool,
    strict: bool,
) -> None:
    """Test a device plugin or DRA driver in any language, without a cluster.

    The program runs unmodified against an embedded kubelet, in a mount namespace where
    /var/lib/kubelet and the CDI directories are private. In COMMAND, {root}, {plugin_directory},
    {cdi_directory}, {kubeconfig}, {node_name} and {pod_uid} are filled in. The checks use the
    machine's real hardware, and so refuse to run beside a kubelet, unless --dev and --sys
    replace it.

    \b
    Examples:
      nodeplug check -- ./my-plugin --its-flag
      nodeplug check --manifest daemonset.yaml --baseline known.txt -- ./my-plugin
      nodeplug check --only dra --junit report.xml -- nodeplug serve foo.py --api dra
      nodeplug check --isolate none -- ./my-plugin --directory {plugin_directory}

    Exit status: 1 if a check fails that the baseline does not know, or all are skipped; otherwise
    0. Warnings count only with --strict.
    """
    try:
        if listing:
            _list(only, skip, as_json)
            return
        if not program:
            raise UsageError("no program is named", "run it as `nodeplug check -- ./my-plugin`")
        listed = [version.strip() for text in kubernetes for version in text.split(",")]
        plans = [
            supervisor.plan(program, only, skip, timeout, version, claim, gates)
            for version in dict.fromkeys(listed)
        ]
        hardware = Hardware(
            dev=dev, sys=sys_, unplug=unplug, replug=replug, break_=break_, heal=heal
        )
        plans = [supervisor.furnish(plan, hardware, objects, expect, devices) for plan in plans]
        plans = [supervisor.deploy(plan, manifests, container) for plan in plans]
        known = _baseline(baseline, update_baseline)
    except UsageError as error:
        raise click.UsageError(printable(str(error))) from None
    terminal = Terminal(stderr=as_json)
    reports = []
    with (
        files.appending(junit, "--junit") as junit_file,
        files.appending(summary, "--summary") as summary_file,
        files.log_to(log) as write_log,
    ):
        for plan in plans:
            if len(plans) > 1:
                terminal.print((f"Kubernetes {plan.kubernetes}", "bold"))
                write_log(Written(f"--- nodeplug: Kubernetes {plan.kubernetes}\n".encode()))
            each = replace(plan, logged=bool(log))
            reports.append(_run(each, isolate, force, terminal, write_log))
        if baseline and update_baseline:
            known = _update(baseline, known, reports, strict, terminal)
        reports = [known.judge(report) for report in reports]
        if junit_file:
            files.empty(junit_file)
            files.write(junit_file, formats.as_junit(*reports, strict=strict))
        if summary_file:
            files.write(summary_file, formats.as_markdown(*reports, strict=strict))
    if as_json:
        print_json(formats.as_json(*reports, strict=strict))
    else:
        for report in reports:
            _summarize(report, terminal)
    if not all(report.having("pass", "warn", "fail") for report in reports):
        raise ConfigError("every check was skipped", "select checks that apply to this program")
    sys.exit(0 if all(passes(report, strict=strict) for report in reports) else 1)


def _baseline(path: Path | None, update: bool) -> Baseline:
    if update and not path:
        raise UsageError("--update-baseline has no file to write", "name one with --baseline")
    if not path or (update and os.path.isdir(path.parent) and not os.path.exists(path)):
        return Baseline()
    return read_baseline(path)


def _update(
    path: Path, known: Baseline, reports: list[Report], strict: bool, terminal: Terminal
) -> Baseline:
    if reason := next(filter(None, map(why_incomplete, reports)), ""):
        terminal.print(f"{path} stays as it is, since {reason}.")
        return known
    updated = known.updated(reports, warnings=strict)
    write_baseline(path, updated)
    for sign, these, others in (("-", known, updated), ("+", updated, known)):
        for entry in these.entries:
            if entry not in others.entries:
                terminal.print(f"{path}: {sign} {entry}")
    return updated


def _list(only: tuple[str, ...], skip: tuple[str, ...], as_json: bool) -> None:
    from nodeplug.check.checks import select  # `nodeplug --help` should not wait for grpc

    checks = select(only, skip)
    if as_json:
        fields = ("id", "title", "api", "severity", "expected", "why", "fix")
        entries = [{field: getattr(check, field) for field in fields} for check in checks]
        print_json({"checks": entries})
    else:
        for check in checks:
            click.echo(columns(check.id, _ID_COLUMNS, f"{check.severity}  {check.title}"))


def _run(
    options: CheckOptions,
    isolate: str,
    force: bool,
    terminal: Terminal,
    write_log: Callable[[Progress], None],
) -> Report:
    def show(progress: Progress) -> None:
        write_log(progress)
        if isinstance(progress, Begun):
            retitle(progress.title)
        elif isinstance(progress, Result):
            text = f"skipped: {progress.detail}" if progress.status == "skip" else progress.title
            terminal.print(_status(progress), "  ", columns(progress.id, _ID_COLUMNS, text))

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with terminal.spinner("Starting") as retitle:
            return supervisor.supervise(options, isolate, show, force=force)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _status(result: Result) -> tuple[str, str]:
    return result.status.upper(), _STYLES[result.status]


def _summarize(report: Report, terminal: Terminal) -> None:
    terminal.print()
    findings = report.having("warn") + report.having("fail")
    for result in (result for result in findings if not result.accepted):
        terminal.print(_status(result), (f"  {result.id}: {result.title}", "bold"))
        terminal.show(lines(result.explanation().split("\n"), indent=6))
        terminal.print()
    for result in (result for result in findings if result.accepted):
        terminal.print(("KNOWN", "yellow"), f"  {result.id}: {result.accepted}")
    for check in report.outdated:
        terminal.print(("FIXED", "green"), f"  {formats.outdated(report, check)}")
    for note in report.notes:
        terminal.print(("NOTE ", "dim"), f"  {note}")
    plugins = [f"{name} (device plugin)" for name in report.resources]
    plugins += [f"{name} (DRA)" for name in report.drivers]
    subject = f"{', '.join(plugins)} on Kubernetes {report.kubernetes}"
    if not plugins:
        subject = "The other checks need a plugin with a device, and did not run"
    terminal.print(f"{subject}: {formats.tally(report)}")
