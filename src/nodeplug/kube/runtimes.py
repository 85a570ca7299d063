"""What container runtimes do about CDI, by the version that a Node shows: `containerd://2.1.4`."""

from typing import Literal

from nodeplug.kube.releases import parse_version


def cdi_by_default(version: str) -> Literal["on", "off", "absent"] | None:
    """None where the version does not tell. cri-dockerd has long dropped CDI devices."""
    name, _, rest = version.partition("://")
    number = parse_version(rest)
    if name == "containerd" and number:
        return "on" if number >= (2, 0, 0) else "off" if number >= (1, 7, 2) else "absent"
    return "on" if name == "cri-o" else None
