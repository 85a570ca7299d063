"""`nodeplug new`."""

import contextlib
import json
import os
import re
import shlex
from importlib import metadata, resources
from pathlib import Path

import click

from nodeplug import __version__
from nodeplug._names import CDI_KIND, resource_name_problem
from nodeplug._text import printable
from nodeplug.cli.output import Terminal, warn
from nodeplug.errors import ConfigError

_TEMPLATES = {
    "driver.py": "driver",
    "test_driver.py": "test",
    "pyproject.toml": "project",
    "Containerfile": "image",
    "values.yaml": "values",
    "README.md": "readme",
    ".gitignore": "ignored",
    ".github/workflows/ci.yaml": "workflow",
}
_EXAMPLE_DOMAIN = ".example.com"
_MAX_NAME = 63  # of a DRA driver


def _check_name(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    if name is None:
        return None
    resource = f"{name}/card"
    if len(name) > _MAX_NAME or resource_name_problem(resource) or not CDI_KIND.fullmatch(resource):
        raise click.BadParameter(
            f"{name!r} cannot name a driver. Use a lower-case DNS name outside kubernetes.io, of "
            f"at most {_MAX_NAME} characters and starting with a letter, such as gpu.example.com."
        )
    return name


@click.command("new")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--name",
    metavar="DOMAIN",
    callback=_check_name,
    help=f"The driver's name; by default the directory's, with {_EXAMPLE_DOMAIN}.",
)
def command(directory: Path, name: str | None) -> None:
    """Start a driver's project, with tests, a Containerfile, chart values and a workflow.

    DIRECTORY may exist. If one of the files does, nothing is written.

    \b
    Example:
      nodeplug new gpu-driver --name gpu.example.com
    """
    project = _label(Path(os.path.abspath(directory)).name)
    requirement = _requirement(metadata.distribution("nodeplug").read_text("direct_url.json"))
    words = {
        "project": project,
        "name": name or project + _EXAMPLE_DOMAIN,
        "requirement": json.dumps(requirement),
        "version": __version__,
    }
    _create({directory / path: _fill(template, words) for path, template in _TEMPLATES.items()})

    terminal = Terminal()
    terminal.print(f"Made the driver {words['name']}. Its README.md goes on from here:")
    click.echo(
        f"\n  cd {printable(shlex.quote(str(directory)))}\n  nodeplug try driver.py --api dra\n"
        "  pip install --editable '.[dev]'\n  pytest"
    )
    if re.search(r"@ (\w+\+)?file:", requirement):
        warn("pyproject.toml takes nodeplug from a path. For the workflow, change that to a URL.")


def _label(text: str) -> str:
    """A name that suits a Python project, an image, a Helm release and the start of a domain."""
    label = re.sub("[^a-z0-9]+", "-", text.lower()).lstrip("-0123456789")[:30].rstrip("-")
    # One cannot depend on itself, and Kubernetes reserves the other.
    return f"{label}-driver" if label in ("nodeplug", "requests") else label or "driver"


def _requirement(direct_url: str | None) -> str:
    """Where this copy came from, as the bare name on an index may be anybody's package."""
    if not direct_url:
        return f"nodeplug~={__version__}"
    origin = json.loads(direct_url)
    url = origin["url"]
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"nodeplug @ {url}"


def _fill(template: str, words: dict[str, str]) -> str:
    text = (resources.files("nodeplug.cli") / "starter" / f"{template}.txt").read_text("utf-8")
    return re.sub(r"<<(\w+)>>", lambda mark: words[mark[1]], text)


def _create(files: dict[Path, str]) -> None:
    """All of them, or none."""
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise ConfigError(
            f"nothing was written, as it would overwrite {', '.join(taken)}",
            "choose another directory, or move what is in the way",
        )
    with contextlib.ExitStack() as undo:
        try:
            for path, text in files.items():
                for directory in reversed(path.parents):
                    if not directory.is_dir():
                        directory.mkdir()
                        undo.callback(directory.rmdir)
                with path.open("x", encoding="utf-8") as file:
                    undo.callback(path.unlink)
                    file.write(text)
        except OSError as error:
            raise ConfigError(
                f"{error.filename or path} cannot be made: {error.strerror}",
                "choose a directory that you can write to",
            ) from None
        undo.pop_all()
