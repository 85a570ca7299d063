"""The kinds of cluster that a test can ask for."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from nodeplug._lib.kube.releases import minor_of

OWN_VARIABLE = "NODEPLUG_E2E_KUBERNETES"
OWN_PROGRAMS = ("kubelet", "kube-apiserver", "kube-scheduler", "kube-controller-manager")

RELEASES = {
    21: "1.21.2",
    24: "1.24.3",
    25: "1.25.3",
    29: "1.29.4",
    32: "1.32.3",
    33: "1.33.4",
    34: "1.34.3",
}

DRA = ("DynamicResourceAllocation",)
DRA_1_32 = (*DRA, "DRAAdminAccess", "DRAResourceClaimDeviceStatus", "ResourceHealthStatus")
DRA_1_33 = (*DRA_1_32, "DRADeviceTaints", "DRAPartitionableDevices", "DRAPrioritizedList")
DRA_1_34 = (*DRA_1_33, "DRAConsumableCapacity", "DRADeviceBindingConditions", "DRAExtendedResource")


@dataclass(frozen=True)
class Profile:
    name: str
    minor: int
    gates: tuple[str, ...] = ()
    gates_reach_kubelet: bool = True
    cdi: bool = True
    kubelet_root: str = "/var/lib/kubelet"
    programs: Path | None = None  # someone's own, instead of those that are installed


def with_own_programs(profiles, directory):
    """They stand in for the newest release here that is no newer, and so get its tests."""
    if missing := [name for name in OWN_PROGRAMS if not os.access(directory / name, os.X_OK)]:
        sys.exit(f"{directory} lacks {', '.join(missing)}. Fix: name a release's server/bin")
    version, usage = (
        subprocess.check_output([directory / "kubelet", flag], text=True, timeout=60)
        for flag in ("--version", "--help")
    )
    if (minor := minor_of(version) or 0) < min(RELEASES):
        sys.exit(f"{directory} has {version.strip()}. Fix: use 1.{min(RELEASES)} or newer")
    replaced = max(each for each in RELEASES if each <= minor)
    known = re.findall(r"(\w+)=true\|false", usage)  # naming any other gate prevents a start
    for profile in profiles.values():
        if profile.minor == replaced:
            gates = tuple(gate for gate in profile.gates if gate in known)
            profile = replace(profile, minor=minor, gates=gates, programs=directory)
        yield profile.name, profile


PROFILES = {
    profile.name: profile
    for profile in [
        Profile("1.21", 21),
        Profile("1.24", 24),
        Profile("1.25", 25),
        Profile("1.29", 29, DRA, gates_reach_kubelet=False),
        Profile("1.32", 32, DRA_1_32),
        Profile("1.32-dra-off", 32, DRA, gates_reach_kubelet=False),
        Profile("1.33", 33, DRA_1_33),
        Profile("1.34", 34, DRA_1_34),
        Profile("1.34-cdi-off", 34, cdi=False),
        Profile("1.34-moved-root", 34, kubelet_root="/var/lib/k0s/kubelet"),
    ]
}
if own := os.environ.get(OWN_VARIABLE):
    PROFILES = dict(with_own_programs(PROFILES, Path(own).absolute()))
DEFAULT = PROFILES["1.34"]
