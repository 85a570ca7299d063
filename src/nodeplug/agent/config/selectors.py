"""The settings that choose hardware, and the facts that it has."""

# ruff: noqa: RUF009 (`setting` is `dataclasses.field`)

from dataclasses import dataclass
from types import MappingProxyType

from nodeplug.agent.config import value_readers
from nodeplug.agent.config.problems import Mistakes
from nodeplug.agent.config.readers import Section, choice, setting
from nodeplug.agent.config.value_readers import HardwareId

_COMMON = ("bus", "vendor", "product", "driver", "numa")
FACTS = {
    "usb": (*_COMMON, "serial", "port", "class", "busnum", "devnum"),
    "pci": (
        *(*_COMMON, "address", "class", "iommuGroup", "addresses", "otherAddresses"),
        *("parent", "parentInterface", "vf"),
    ),
    "mdev": (*_COMMON, "uuid", "type", "parent", "iommuGroup"),
}


@dataclass(frozen=True, kw_only=True)
class Selector(Section):
    vendor: HardwareId | None = setting(value_readers.HARDWARE_ID, "The vendor ID, in hex.", None)
    product: HardwareId | None = setting(value_readers.HARDWARE_ID, "The product ID, in hex.", None)
    serial: str = setting(value_readers.TEXT, "The USB serial number, exactly.", "")

    misplaced = MappingProxyType(
        {
            "idvendor": "call it vendor",
            **dict.fromkeys(("idproduct", "device"), "call it product"),
            **dict.fromkeys(
                ("count", "expose", "identity", "noiommu"), "move it out, into the group"
            ),
            # The SR-IOV network device plugin's selectors.
            "pfnames": "use parentInterface, and vf for what follows a '#'",
            "rootdevices": "use parent, and vf for what follows a '#'",
            "pciaddresses": "use address",
            "devices": "use product",
        }
    )

    def wanted(self) -> dict[str, str]:
        """The facts that a device must have."""
        facts = {"vendor": self.vendor, "product": self.product, "serial": self.serial}
        return {name: str(value) for name, value in facts.items() if value}

    def _describe(self, prefix: str) -> str:
        return " ".join([prefix, *(f"{name}={value}" for name, value in self.wanted().items())])


@dataclass(frozen=True, kw_only=True)
class UsbEntry(Selector):
    def wanted(self) -> dict[str, str]:
        return {"vendor": "0000", "product": "0000", **super().wanted()}

    def check(self, problems: Mistakes) -> None:
        if not (self.vendor and self.product):
            cause = "a usb entry has no wildcard, so a missing vendor or product means 0000"
            problems.warn(self.place, cause, "give both, or use match")

    def __str__(self) -> str:
        return self._describe("usb")


@dataclass(frozen=True, kw_only=True)
class Match(Selector):
    bus: str = setting(choice(*FACTS), "Where to look.")
    port: str = setting(value_readers.PORT, "The USB port, as in sysfs: 1-2.3.", "")
    address: str = setting(value_readers.ADDRESS, "The PCI address: 0000:01:00.0.", "")
    class_: str = setting(
        value_readers.CLASS,
        "The start of the class code, or of a USB interface's.",
        "",
        keys="class",
    )
    driver: str = setting(
        value_readers.DRIVER, "The bound kernel driver, or a USB interface's.", ""
    )
    parent: str = setting(
        value_readers.ADDRESS, "The PCI address of a virtual or mediated device's parent.", ""
    )
    parent_interface: str = setting(
        value_readers.INTERFACE_GLOB,
        "A glob for the network interface of a virtual function's parent.",
        "",
        keys="parentInterface",
    )
    vf: str = setting(value_readers.NUMBERS, "Virtual functions by number: 0-3,7.", "")
    type: str = setting(value_readers.TEXT, "A mediated device's type: its ID or its name.", "")

    @property
    def is_of_vfs(self) -> bool:
        return bool(self.parent or self.parent_interface or self.vf)

    def wanted(self) -> dict[str, str]:
        own = {
            "port": self.port,
            "address": self.address,
            "class": self.class_,
            "driver": self.driver,
            "parent": self.parent,
            "parentInterface": self.parent_interface,
            "vf": self.vf,
            "type": self.type,
        }
        return super().wanted() | {name: value for name, value in own.items() if value}

    def check(self, problems: Mistakes) -> None:
        if not self.wanted():
            cause = f"this would match every {self.bus.upper()} device"
            keys = "type or parent" if self.bus == "mdev" else "vendor, product, class or driver"
            problems.error(self.place, cause, f"add a {keys}")
        for name in self.wanted().keys() - FACTS[self.bus]:
            problems.error(self.place, f"a {self.bus.upper()} device has no {name}", "remove it")

    def __str__(self) -> str:
        return self._describe(f"match {self.bus}")
