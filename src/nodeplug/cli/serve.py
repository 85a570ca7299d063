"""`nodeplug serve`."""

import copy
import logging
import os
import sys
import threading
from typing import Any

import click

from nodeplug import __version__
from nodeplug._lib.host import layout
from nodeplug._lib.host.backlog import never_wait_for_readers
from nodeplug.cli.signals import run_until_signal, while_loading
from nodeplug.cli.target import load_target, metadata_option, target_options
from nodeplug.plugin.observe.logs import LEVELS, JsonFormatter, level_number

log = logging.getLogger(__name__)

_DIRECTORY = click.Path(file_okay=False)
_EXIT_SECONDS = 2
_CHATTY_LIBRARIES = ("asyncio", "grpc", "httpcore2")  # their debug lines would bury the driver's


@click.command("serve")
@target_options
@click.option(
    "--plugin-directory",
    type=_DIRECTORY,
    help="The kubelet's device plugin directory. It does not move with --kubelet-root.  "
    f"[default: {layout.PLUGIN_DIRECTORY}]",
)
@click.option(
    "--host-plugin-directory",
    metavar="DIRECTORY",
    help="The same directory as the host sees it. Needed for the links to USB nodes if it "
    "cannot be told from this process's mounts.",
)
@click.option(
    "--kubelet-root",
    type=_DIRECTORY,
    help=f"The kubelet's --root-dir as mounted here.  [default: {layout.KUBELET_ROOT}]",
)
@click.option(
    "--cdi-directory",
    type=_DIRECTORY,
    help=f"Where DRA writes CDI specs.  [default: {layout.CDI_DIRECTORY}]",
)
@click.option(
    "--nri-socket",
    type=click.Path(dir_okay=False),
    help="The container runtime's, for a network driver.  "
    f"[default: ${layout.NRI_SOCKET_VARIABLE}, else {layout.NRI_SOCKET}]",
)
@click.option(
    "--runtime-socket",
    type=click.Path(dir_okay=False),
    help="The container runtime's CRI socket, to ask whether CDI is on.  "
    f"[default: the usual places, also under --host-root or {layout.HOST_MOUNT}]",
)
@click.option("--assume-cdi", is_flag=True, help="CDI is on, though the runtime cannot be asked.")
@click.option(
    "--node-name",
    metavar="NAME",
    help="This node, for DRA and the agent's nodes.  [default: $NODE_NAME]",
)
@click.option(
    "--kubeconfig",
    type=click.Path(dir_okay=False),
    help="For DRA.  [default: $KUBECONFIG, else in-cluster]",
)
@metadata_option
@click.option(
    "--listen",
    metavar="[HOST]:PORT",
    help="Serve /health, /ready and /metrics; '' for none.  [default: :8080 for the agent only]",
)
@click.option("--log-level", metavar="|".join(LEVELS), help="[default: info]")
@click.version_option(__version__, prog_name="nodeplug", message="%(prog)s %(version)s")
def command(**flags: Any) -> None:
    """Run a driver, or the agent, for this node's kubelet.

    TARGET is file.py, file.py:Class or module:Class. Without it, the agent offers the host devices
    that --config or --device name. Logs are JSON lines on stdout. SIGHUP rescans, and reloads the
    agent's configuration; SIGTERM stops.

    \b
    Examples:
      nodeplug serve --device '{name: fuse, groups: [{count: 10, paths: [{path: /dev/fuse}]}]}'
      nodeplug serve foo.py --api dra --listen :8080
    """
    # generic-device-plugin reads each flag from the environment too.
    if not flags["target"] and os.environ.get("VERSION", "").lower() in ("1", "t", "true"):
        click.echo(f"nodeplug {__version__}")
        return
    _log_to_stdout()
    _set_log_level(flags["log_level"] or "info")
    names = ("target", "config", "devices", "options", "domain", "api", "host_root")
    with while_loading():
        target = load_target(node_name=flags["node_name"], **{n: flags.pop(n) for n in names})
        from nodeplug.plugin.server import serve
    given = {name: value for name, value in flags.items() if value is not None}
    keywords: dict[str, Any] = {**target.defaults, **given}
    _set_log_level(keywords.pop("log_level", "info"))

    log.info("nodeplug %s is starting %s", __version__, target.driver.name)
    serving = serve(target.driver, api=target.api, host_root=target.host_root, **keywords)
    status = 1
    try:
        run_until_signal(serving, on_hangup=target.driver.rescan)
        status = 0
        log.info("stopped")
    finally:
        _exit_soon(status)


def _log_to_stdout() -> None:
    never_wait_for_readers()
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler])


def _set_log_level(name: str) -> None:
    level = level_number(name)
    logging.getLogger().setLevel(level)
    for library in _CHATTY_LIBRARIES:
        logging.getLogger(library).setLevel(max(level, logging.WARNING))


def _exit_soon(status: int) -> None:
    """Python waits at exit for threads that the driver started, and one of them may hang."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()


def ignoring_serves_flags(other: click.Command) -> click.Command:
    """Accept and ignore each flag that it lacks, so it takes a DaemonSet's arguments."""
    own = {name for parameter in other.params for name in parameter.opts}
    for flag in command.params:
        if isinstance(flag, click.Option) and flag.expose_value and own.isdisjoint(flag.opts):
            ignored = copy.copy(flag)
            ignored.hidden, ignored.expose_value = True, False
            other.params.append(ignored)
    return other
