"""Everything that formats for a terminal: colour, columns and wrapping, and a pod as rows or JSON.

The commands choose the words. Here each string is made printable, and none is read as markup.
`serve` must not import this module, as rich would cost every node memory.
"""

import contextlib
import json
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from textwrap import wrap
from typing import TYPE_CHECKING

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from nodeplug._text import printable
from nodeplug.model import DeviceNode, Mount

if TYPE_CHECKING:  # `--help` should not wait for grpc
    from nodeplug.kubelet.pods import ContainerState, Pod

Block = Text | Table
Json = dict[str, object]

_WIDEST_PIPE = 10_000  # so that grep finds whole paths
_WIDEST_COLUMN = 120  # a longer cell shifts only its own row
_NARROWEST_PARAGRAPH, _WIDEST_PARAGRAPH = 40, 100


def line(*parts: str | tuple[str, str], style: str = "", indent: int = 0) -> Text:
    """One line, from strings and from pairs of a string and its style."""
    pairs = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(" " * indent, *((printable(s), own) for s, own in pairs), style=style)


def lines(texts: Iterable[str], style: str = "", indent: int = 0) -> Text:
    return Text("\n").join(line(text, style=style, indent=indent) for text in texts)


def grid(rows: Iterable[Iterable[object]], header: Sequence[str] = ()) -> Table:
    """Indented columns. A cell that does not fit is folded rather than cut."""
    table = Table(
        *header, box=None, show_header=bool(header), header_style="dim", padding=(0, 0, 0, 2)
    )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else line(str(cell)) for cell in row))
    for column in table.columns:
        column.overflow = "fold"
    return table


def columns(first: str, width: int, rest: str) -> str:
    """Two columns, for rows that are printed before the widest is known."""
    return f"{first:{width}} {rest}"


class Terminal:
    """Standard output or error. A pipe gets whole lines without colour, which can be searched."""

    def __init__(self, *, stderr: bool = False) -> None:
        self._console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = _WIDEST_PIPE

    def print(self, *parts: str | tuple[str, str], style: str = "", indent: int = 0) -> None:
        self.show(line(*parts, style=style, indent=indent))

    def show(self, block: Block) -> None:
        if isinstance(block, Text):
            self._console.print(block, soft_wrap=True)
            return
        for segments in self._console.render_lines(block, pad=False):
            row = Text.assemble(*((each.text, each.style or "") for each in segments))
            row.rstrip()
            self.show(row)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """One line a row, as kubectl prints them. `grid` is too slow for thousands."""
        cells = [header, *([printable(cell) for cell in row] for row in rows)]
        widths = [
            max(len(cell) for cell in column if len(cell) <= _WIDEST_COLUMN)
            for column in zip(*cells, strict=True)
        ]
        first, *rest = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        self.print(first, style="dim")
        click.echo("\n".join(rest), self._console.file)

    def paragraph(self, lead: str, text: str, style: str = "") -> None:
        """Wrapped at spaces only, so that paths and flags stay whole, and indented under `lead`."""
        wrapped = [lead + (text := printable(text))]
        if self._console.is_terminal:
            wrapped = wrap(
                text,
                max(_NARROWEST_PARAGRAPH, min(_WIDEST_PARAGRAPH, self._console.width)),
                initial_indent=lead,
                subsequent_indent=" " * len(lead),
                break_long_words=False,
                break_on_hyphens=False,
            )
        self.show(lines(wrapped, style))

    @contextlib.contextmanager
    def spinner(self, title: str) -> Iterator[Callable[[str], None]]:
        """Yields the function that changes the title."""
        shape = "line" if self._console.options.ascii_only else "dots"
        with self._console.status(line(title), spinner=shape) as status:
            yield lambda title: status.update(line(title))

    @contextlib.contextmanager
    def screen(self) -> Iterator[Callable[[Iterable[Block]], None]]:
        """Takes the whole window, and yields the function that repaints it."""
        with Live(console=self._console, auto_refresh=False, screen=True) as live:
            yield lambda blocks: live.update(Group(*blocks), refresh=True)


def warn(text: str) -> None:
    click.echo(f"Warning: {printable(text)}", err=True)


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def pod_rows(pod: "Pod | ContainerState") -> list[tuple[str, str]]:
    """All that a container gets, or a pod's last."""
    rows = [("device", f"{id} of {owner}") for owner, ids in pod.devices.items() for id in ids]
    rows += [
        ("node", f"{n.container_path} from {n.host_path} ({n.permissions})") for n in pod.nodes
    ]
    for mount in pod.mounts:
        options = ", ".join(["ro" if mount.read_only else "rw", *mount.options])
        rows.append(("mount", f"{mount.container_path} from {mount.host_path} ({options})"))
    for hook in pod.hooks:
        words = [*(f"{key}={value}" for key, value in hook.env.items()), hook.path, *hook.args[1:]]
        rows.append(("hook", f"{hook.stage}: {shlex.join(words)}"))
    rows += [("group", str(group)) for group in pod.groups]
    rows += [("env", f"{key}={value}") for key, value in pod.env.items()]
    rows += [("annotation", f"{key}={value}") for key, value in pod.annotations.items()]
    return rows + [("cdi", name) for name in pod.cdi_devices]


def pod_json(pod: "Pod") -> Json:
    return {
        "name": pod.name,
        "phase": pod.phase,
        "reason": pod.reason,
        "message": pod.message,
        **container_json(pod),
    }


def container_json(pod: "Pod | ContainerState") -> Json:
    return {
        "devices": pod.devices,
        **given_json(pod.nodes, pod.mounts),
        "env": pod.env,
        "annotations": pod.annotations,
        "cdiDevices": pod.cdi_devices,
        "hooks": [
            {"stage": hook.stage, "path": hook.path, "args": hook.args, "env": dict(hook.env)}
            for hook in pod.hooks
        ],
        "groups": pod.groups,
    }


def given_json(nodes: Iterable[DeviceNode], mounts: Iterable[Mount]) -> Json:
    """The nodes and mounts of a device or of a pod."""
    return {
        "nodes": [_node_json(node) for node in nodes],
        "mounts": [_mount_json(mount) for mount in mounts],
    }


def _mount_json(mount: Mount) -> Json:
    options = {"options": mount.options} if mount.options else {}
    return {**_paths_json(mount), "readOnly": mount.read_only, **options}


def _node_json(node: DeviceNode) -> Json:
    owner = {"uid": node.uid, "gid": node.gid, "mode": node.mode}
    given = {name: value for name, value in owner.items() if value is not None}
    return {**_paths_json(node), "permissions": node.permissions, **given}


def _paths_json(item: DeviceNode | Mount) -> Json:
    return {"hostPath": item.host_path, "containerPath": item.container_path}
