"""The driver that `serve`, `try` and `scan` work on: an author's TARGET, or the agent."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import click

from nodeplug._names import is_dns_subdomain
from nodeplug.driver import Driver
from nodeplug.errors import DriverError, NodeplugError
from nodeplug.model import APIS, Api

F = TypeVar("F", bound=Callable[..., Any])

_FORMS = "give it as file.py, file.py:Class or module:Class"
_CONFIGURATIONS = (".yaml", ".yml", ".json", ".toml")

_OPTIONS = (
    click.argument("target", required=False),
    click.option(
        "--config",
        type=click.Path(path_type=Path),
        help="The agent's configuration: YAML, JSON or TOML.",
    ),
    click.option(
        "--device",
        "devices",
        multiple=True,
        metavar="ENTRY",
        help="One entry of the agent's devices, in YAML or JSON. Repeatable; replaces the file's.",
    ),
    click.option(
        "--option",
        "options",
        multiple=True,
        metavar="NAME=VALUE",
        help="A keyword for the constructor of TARGET's driver. Repeatable.",
    ),
    click.option(
        "--domain",
        metavar="DOMAIN",
        help="The domain of the resources.  [default: the driver's name; the agent's is devic.es]",
    ),
    click.option(
        "--api",
        type=click.Choice(APIS),
        help="How devices are offered.  [default: device-plugin]",
    ),
    click.option(
        "--host-root",
        type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
        default="/",
        help="Read /sys and /dev under this directory. Paths are reported without it.",
    ),
)

metadata_option = click.option(
    "--device-metadata",
    is_flag=True,
    help="Mount Kubernetes' device metadata file into containers, under DRA.",
)


def target_options(command: F) -> F:
    """Add TARGET and the shared flags. They are the keywords of `load_target`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True)
class Target:
    driver: Driver
    api: Api
    host_root: Path
    defaults: Mapping[str, str] = field(default_factory=dict)
    """Values for `serve` flags that were not given, from the agent's environment and file."""


def load_target(
    *,
    target: str | None,
    config: Path | None,
    devices: Sequence[str],
    domain: str | None,
    api: Api | None,
    host_root: Path,
    options: Sequence[str] = (),
    node_name: str | None = None,
    usual: bool = False,
) -> Target:
    """With `usual`, an agent without configuration offers this machine's usual devices."""
    if target is None:
        if options:
            raise click.UsageError("--option is for a driver of your own, so name its TARGET.")
        from nodeplug.agent import load_agent

        agent = load_agent(
            config=config,
            devices=devices,
            domain=domain,
            api=api,
            environ=os.environ,
            usual=usual,
            node_name=node_name,
        )
        names = ("plugin_directory", "listen", "log_level")
        given = {name: v for name in names if (v := getattr(agent.options, name)) is not None}
        return Target(agent, api or "device-plugin", host_root, {"listen": ":8080", **given})
    if config or devices:
        raise click.UsageError("--config and --device configure the agent, so leave out TARGET.")
    if domain is not None and not is_dns_subdomain(domain):
        fault = f"{domain!r} is not a lower-case DNS name, such as gpu.example.com."
        raise click.BadParameter(fault, param_hint="--domain")
    driver = load_driver(target, options)
    if domain is not None:
        driver.name = domain
    return Target(driver, api or "device-plugin", host_root)


def load_driver(target: str, options: Sequence[str] = ()) -> Driver:
    from nodeplug.cli.constructor import construct  # the agent has no use for it

    source, colon, name = target.rpartition(":")
    if not colon or not name.isidentifier():
        source, name = target, ""
    try:
        module = _import(source)
        found = _named(module, source, name) if name else _only_driver(module, source)
        return construct(found, options)
    except NodeplugError:
        raise
    except (Exception, SystemExit) as error:
        cause = f"cannot load {target}: {type(error).__name__}: {error}"
        raise DriverError(cause, "correct the error above") from _without_our_frames(error)


def _import(source: str) -> ModuleType:
    path = Path(source)
    if path.suffix.lower() in _CONFIGURATIONS and path.is_file():
        raise DriverError(f"{source} is not Python", f"for the agent, pass --config {source}")
    if path.suffix == ".py" or os.sep in source:
        if not path.is_file():
            raise DriverError(f"there is no file {source}", _FORMS)
        sys.path.insert(0, str(path.absolute().parent))  # as `python file.py` does
        # A file named like a module that is in use, such as random.py, must not replace it.
        name = f"{path.stem}_driver" if path.stem in sys.modules else path.stem
        loader = importlib.machinery.SourceFileLoader(name, source)
        spec = importlib.util.spec_from_file_location(name, source, loader=loader)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    missing = DriverError(f"there is no module {source!r}", f"install it, or {_FORMS}")
    if not all(part.isidentifier() for part in source.split(".")):
        raise missing
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}."):
            raise missing from None
        raise


def _named(module: ModuleType, source: str, name: str) -> Driver | type[Driver]:
    found = getattr(module, name, None)
    if isinstance(found, Driver) or (isinstance(found, type) and issubclass(found, Driver)):
        return found
    names = ", ".join(driver.__name__ for driver in _drivers(module))
    raise DriverError(
        f"{source} has no driver named {name}",
        f"choose one of: {names}" if names else "define a subclass of nodeplug.Driver there",
    )


def _only_driver(module: ModuleType, source: str) -> type[Driver]:
    drivers = _drivers(module)
    leaves = [d for d in drivers if not any(o is not d and issubclass(o, d) for o in drivers)]
    if not leaves:
        raise DriverError(f"{source} defines no driver", "define a subclass of nodeplug.Driver")
    if len(leaves) > 1:
        names = ", ".join(driver.__name__ for driver in leaves)
        raise DriverError(
            f"{source} defines several drivers: {names}",
            f"name one, as in {source}:{leaves[0].__name__}",
        )
    return leaves[0]


def _drivers(module: ModuleType) -> list[type[Driver]]:
    classes = dict.fromkeys(value for value in vars(module).values() if isinstance(value, type))
    return [c for c in classes if issubclass(c, Driver) and c.__module__ == module.__name__]


def _without_our_frames(error: BaseException) -> BaseException:
    frames = error.__traceback__
    while frames and (
        os.path.dirname(frames.tb_frame.f_code.co_filename) == os.path.dirname(__file__)
        or "importlib" in frames.tb_frame.f_code.co_filename
    ):
        frames = frames.tb_next
    return error.with_traceback(frames)
