"""VFIO hands out whole IOMMU groups, and only while no host driver holds a part of one."""

from collections.abc import Sequence

from nodeplug._lib.host.files import exists
from nodeplug._lib.host.sysfs import BusDevice
from nodeplug.agent.discovery.units import Host

NO_IOMMU = "/dev/vfio/noiommu-"  # and its number: a group in the kernel's unsafe mode

_HARMLESS = ("pci-stub", "pcieport")  # the kernel allows these beside VFIO


def is_bridge(function: BusDevice) -> bool:
    return any(code.startswith("0604") for code in function.classes)


def is_bound(function: BusDevice) -> bool:
    """Whether it is on vfio-pci, or on a vendor's variant such as mlx5_vfio_pci."""
    return any(driver.replace("_", "-").endswith("vfio-pci") for driver in function.drivers)


def group_of(function: BusDevice, functions: Sequence[BusDevice]) -> list[BusDevice]:
    """The functions that the IOMMU cannot isolate from this one."""
    return [f for f in functions if f.iommu_group and f.iommu_group == function.iommu_group]


def problem(function: BusDevice, members: Sequence[BusDevice]) -> str:
    """Why a virtual machine could not use the function; empty if it could."""
    if not function.iommu_group:
        return (
            f"{function.name} is in no IOMMU group. Fix: enable the IOMMU in the firmware, "
            "and on Intel boot with intel_iommu=on"
        )
    if function.bus == "mdev":  # its parent's driver provides VFIO
        return ""
    if not is_bound(function):
        driver = next(iter(function.drivers), "no driver")
        return f"{function.name} is bound to {driver}. Fix: bind it to vfio-pci"
    held = [
        f"{member.name} is bound to {driver}"
        for member in members
        for driver in member.drivers
        if not is_bound(member) and driver not in _HARMLESS
    ]
    if held:
        return (
            f"IOMMU group {function.iommu_group} is not viable: {', '.join(held)}. "
            "Fix: bind every function of the group to vfio-pci"
        )
    return ""


def nodes(host: Host, function: BusDevice, members: Sequence[BusDevice]) -> list[str]:
    """The group's node and the container's, and those for iommufd where the kernel has them."""
    if not function.iommu_group:
        return []
    own = [path for member in members for path in host.nodes(member).get("vfio-dev", [])]
    own = [path for path in own if exists(host.root, path)]
    iommufd = [*own, "/dev/iommu"] if own and exists(host.root, "/dev/iommu") else own
    group = f"/dev/vfio/{function.iommu_group}"
    if exists(host.root, unprotected := NO_IOMMU + function.iommu_group):
        group = unprotected
    return [group, "/dev/vfio/vfio", *iommufd]


def addresses(function: BusDevice, members: Sequence[BusDevice]) -> dict[str, str]:
    """As facts, the functions of the group that a virtual machine can be given."""
    others = [m.name for m in members if m.name != function.name and is_bound(m)]
    return {"addresses": ",".join([function.name, *others]), "otherAddresses": ",".join(others)}
