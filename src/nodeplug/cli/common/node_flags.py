"""Where `scan` and `try` look for the pods of this machine's real kubelet."""

from pathlib import Path

import click

from nodeplug.host import layout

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
