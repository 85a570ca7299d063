"""The flags that several commands share. Those that choose a driver are in `target.py`."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from nodeplug._lib.host import layout
from nodeplug._lib.kube.releases import DEFAULT, NEWEST, OLDEST, Release
from nodeplug.errors import ConfigError

# For the commands that run an embedded kubelet


def _modelled(context: object, option: object, value: str) -> str:
    try:
        Release.parse(value)
    except ConfigError as error:
        raise click.BadParameter(f"{error.cause}: {error.fix}.") from None
    return value


def _gates(context: object, option: object, values: Sequence[str]) -> dict[str, bool]:
    gates = {}
    for item in filter(str.strip, ",".join(values).split(",")):
        name, _, value = map(str.strip, item.partition("="))
        if not name or value.lower() not in ("true", "false"):
            raise click.BadParameter(f"{item!r} is not NAME=true or NAME=false.")
        gates[name] = value.lower() == "true"
    return gates


gates_option = click.option(
    "--gates",
    multiple=True,
    metavar="NAME=BOOL,...",
    callback=_gates,
    help="The API server's DRA feature gates, such as DRADeviceTaints=true.",
)

kubernetes_option = click.option(
    "--kubernetes",
    default=DEFAULT,
    show_default=True,
    metavar="1.N",
    callback=_modelled,
    help=f"The kubelet's version, from 1.{OLDEST} to 1.{NEWEST}.",
)


# Where `scan` and `try` look for the pods of this machine's real kubelet

DIRECTORY = click.Path(file_okay=False, path_type=Path)

kubelet_root_option = click.option(
    "--kubelet-root",
    type=DIRECTORY,
    help="The real kubelet's, to read what its pods hold.  [default: found by itself]",
)
plugin_directory_option = click.option(
    "--plugin-directory",
    type=DIRECTORY,
    help=f"Its device plugin directory, likewise.  [default: {layout.PLUGIN_DIRECTORY}]",
)


node_name_option = click.option(
    "--node-name", metavar="NAME", help="The node, for the agent's nodes.  [default: $NODE_NAME]"
)


# How `doctor` and `status` reach a cluster, in kubectl's words

Command = TypeVar("Command", bound=Callable[..., Any])


def _finite(context: click.Context, parameter: click.Parameter, value: float) -> float:
    if not math.isfinite(value):
        raise click.BadParameter("it is not a number of seconds")
    return value


_OPTIONS = (
    click.option(
        "--kubeconfig",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="Default: $KUBECONFIG, else the pod's service account, else ~/.kube/config.",
    ),
    click.option("--context", "kube_context", metavar="NAME", help="The kubeconfig's context."),
    click.option("-n", "--namespace", metavar="NAME", help="Only this namespace's pods."),
    click.option(
        "--timeout",
        type=click.FloatRange(0, min_open=True),
        callback=_finite,
        default=30,
        show_default=True,
        metavar="SECONDS",
        help="Stop reading after this long, and report what was read.",
    ),
)


def cluster_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
