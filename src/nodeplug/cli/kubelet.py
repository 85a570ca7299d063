"""`nodeplug kubelet`."""

import os
from pathlib import Path
from typing import Any

import click

from nodeplug._lib.host import layout
from nodeplug.cli.options import gates_option, kubernetes_option
from nodeplug.cli.signals import run_until_signal
from nodeplug.errors import ConfigError

_ONLY_IN_A_REAL_ROOT = ("cpu_manager_state", "memory_manager_state", "pods")


@click.command("kubelet")
@click.option(
    "--kubelet-root",
    "root",
    type=click.Path(file_okay=False, path_type=Path),
    help="Holds device-plugins, plugins_registry, cdi and kubeconfig.  [default: a temporary one]",
)
@kubernetes_option
@gates_option
@click.option(
    "--wiping-delay",
    type=click.FloatRange(min=0),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="How long the slices of a DRA driver outlive it.",
)
@click.option(
    "--dra/--no-dra",
    default=None,
    help="The kubelet's DynamicResourceAllocation gate.  [default: on from 1.32]",
)
@click.option(
    "--api-server",
    type=click.Choice(["embedded", "real"]),
    default="embedded",
    show_default=True,
    help="The real one needs kube-apiserver and etcd, in PATH or KUBEBUILDER_ASSETS.",
)
@click.option("--node-name", default="node-1", show_default=True, metavar="NAME")
@click.option("--json", "as_json", is_flag=True, help="Print each event as a line of JSON.")
def command(as_json: bool, **options: Any) -> None:
    """Run an embedded kubelet, for a plugin in any language to register with.

    A terminal shows its plugins, devices, slices and pods live; otherwise each event is a line.
    Commands are read from stdin, and `help` lists them. It runs until `quit`, SIGINT or SIGTERM.

    \b
    Examples:
      nodeplug kubelet --kubelet-root /tmp/node
      echo 'pod example.ai/foo=2' | nodeplug kubelet --kubelet-root /tmp/node --json
    """
    from nodeplug.cli.console import run_console
    from nodeplug.kubelet import Kubelet

    if options["root"]:
        _refuse_a_real_root(options["root"])
    run_until_signal(run_console(Kubelet(**options), as_json=as_json))


def _refuse_a_real_root(root: Path) -> None:
    """Also a stopped kubelet's, whose pods run on: their checkpoints would be overwritten."""
    from nodeplug.kubelet.managers.checkpoints import is_foreign

    found = [path for name in _ONLY_IN_A_REAL_ROOT if os.path.exists(path := root / name)]
    if is_foreign(checkpoint := root / layout.DEVICE_PLUGINS / layout.DEVICE_CHECKPOINT):
        found.append(checkpoint)
    if found:
        raise ConfigError(
            f"{found[0]} belongs to a real kubelet",
            "give the embedded kubelet a directory of its own",
        )
