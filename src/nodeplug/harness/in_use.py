"""Keeping `try` off hardware that pods use. Its driver sees no holder of the real kubelet's."""

from collections.abc import Collection, Iterator
from pathlib import Path

from nodeplug.doctor.local_kubelet import LocalKubelet
from nodeplug.model.errors import ConfigError
from nodeplug.plugin.device.held import was_offered_by
from nodeplug.plugin.hooks.driver import Driver
from nodeplug.plugin.settings import Settings

_FORCE = "pass --force if the driver's hooks cannot harm running pods"


def refuse_if_in_use(driver: Driver, node: LocalKubelet, resources: Collection[str] = ()) -> None:
    """Raise ConfigError unless no pod has a device of the driver, or of those resources."""
    # Under another --domain it still works on the same hardware.
    names = [name for name in (driver.name, type(driver).name) if isinstance(name, str) and name]
    try:
        node.require_root()
        holder = next((each for name in names for each in _holders(name, node, resources)), None)
    except ConfigError as error:
        raise ConfigError(
            f"cannot tell whether pods use the devices of {driver.name}: {error.cause}",
            f"{error.fix}, or {_FORCE}",
        ) from None
    if holder:
        raise ConfigError(
            f"{holder}, and `try` would run the driver's hooks as if all its devices were free",
            f"try it on a machine where they are, or {_FORCE}",
        )


def _holders(name: str, node: LocalKubelet, resources: Collection[str]) -> Iterator[str]:
    """The kubelet's files know of drivers in other languages, and a pod mounts only our own."""
    in_use = f"{name} is in use on this machine, by"
    for resource, holder in node.held_resources():
        places = (Settings(plugin_directory=each) for each in node.plugin_directories)
        signed = any(was_offered_by(name, place, resource) for place in places)
        if signed or resource in resources or resource.startswith(f"{name}/"):
            yield f"{in_use} {holder}"
    yield from (f"{in_use} {holder}" for driver, holder in node.held_drivers() if driver == name)
    for root in node.roots:
        for record in _records(Settings(kubelet_root=root).dra_state(name) / "claims"):
            yield f"{in_use} the claim in {record}"


def _records(directory: Path) -> list[Path]:
    """Damaged ones too."""
    try:
        return [path for path in directory.iterdir() if path.suffix in (".json", ".damaged")]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ConfigError(f"cannot read {directory}: {error.strerror}", "run as root") from None
