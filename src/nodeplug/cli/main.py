"""The `nodeplug` command. It imports only the subcommand that runs."""

import io
import os
import sys
import traceback
from importlib import import_module
from typing import Any

import click

from nodeplug import __version__
from nodeplug._text import printable_lines
from nodeplug.errors import NodeplugError

_MODULES = {
    "serve": "serve",
    "try": "try_",
    "scan": "scan",
    "kubelet": "kubelet",
    "check": "check",
    "doctor": "doctor",
    "status": "status",
    "new": "new",
}


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # as on stderr: it may not be UTF-8
        return super().main(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it logs each peer that hangs up
        if cmd_name in ("serve", "try"):
            # grpc reads this when it is imported. Its threads would otherwise start again in a
            # worker that a hook forks, and often crash it.
            os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        command: click.Command = import_module(f"nodeplug.cli.{_MODULES[cmd_name]}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NodeplugError as error:
            _report(error)
            ctx.exit(1)


def _report(error: NodeplugError) -> None:
    """Only an exception that we did not foresee, usually the author's, comes with a traceback."""
    text = f"Error: {error.cause}" + (f"\nFix: {error.fix}" if error.fix else "")
    if error.__cause__ and not isinstance(error.__cause__, NodeplugError):
        text = "".join(traceback.format_exception(error.__cause__)) + text
    print(printable_lines(text), file=sys.stderr)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="nodeplug", message="%(prog)s %(version)s")
def main() -> None:
    """Give Kubernetes pods a node's hardware, with a device plugin or a DRA driver.

    \b
    Example:
      nodeplug try

    Exit status: 0 fine; 1 failed, or found a fault; 2 wrong usage.
    """
