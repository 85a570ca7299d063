"""A driver for accelerator cards that are split into halves. docs/accelerator.md explains it.

    nodeplug try examples/accelerator.py --resource half=2

The cards are simulated by `Hardware`, which is where a vendor's library would go. To break one,
create the file `card-0.fault` in the driver's state directory.
"""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import nodeplug

log = logging.getLogger("accelerator")

MEMORY_GI = 64
GROUP = 44  # owns the device nodes, so that a pod need not be root
LIBRARIES = "/opt/accel/lib"  # in the container


class Hardware:
    """Like real cards, it keeps its state when the driver dies."""

    def __init__(self, directory: Path, wipe_seconds: float) -> None:
        self.directory, self.wipe_seconds = directory, wipe_seconds
        self.libraries = directory / "lib"
        self.libraries.mkdir(exist_ok=True)
        (self.libraries / "libaccel.so").write_text("simulated\n")

    def partitions(self) -> set[str]:
        return {path.stem for path in self.directory.glob("*.partition")}

    def create(self, partition: str) -> None:
        (self.directory / f"{partition}.partition").touch()

    def destroy(self, partition: str) -> None:
        (self.directory / f"{partition}.partition").unlink(missing_ok=True)

    def wipe(self, partition: str) -> None:
        time.sleep(self.wipe_seconds)

    def faulty_cards(self) -> set[str]:
        return {path.stem for path in self.directory.glob("*.fault")}


class Accelerator(nodeplug.Driver):
    name = "accel.example.com"
    parallel_hooks = 8  # cards are wiped side by side; the parts of one card take turns

    def __init__(
        self,
        cards: int = 2,
        wipe_seconds: float = 2,
        whole: bool = False,  # offer whole cards too, which needs the gate DRAPartitionableDevices
        addresses: Sequence[str] = (),  # on the PCI bus, of the first cards
        toolkit: Path | None = None,  # a program on the host that updates a container's ld cache
    ) -> None:
        self.cards = [f"card-{index}" for index in range(cards)]
        self.addresses = dict(zip(self.cards, addresses, strict=False))
        self.wipe_seconds, self.whole, self.toolkit = wipe_seconds, whole, toolkit

    def start(self) -> None:
        self.hardware = Hardware(self.plugin.state_directory, self.wipe_seconds)
        if not self.plugin.dry_run:  # `scan` and `try` may run beside the real instance
            self._reconcile()
        self._stopping = threading.Event()
        self._monitor = threading.Thread(target=self._watch_health, daemon=True)
        self._monitor.start()

    def stop(self) -> None:
        self._stopping.set()
        self._monitor.join()

    def discover(self) -> Iterator[nodeplug.Device | nodeplug.CounterSet | nodeplug.Resource]:
        yield nodeplug.Resource("half", api="dra")
        faulty = self.hardware.faulty_cards()
        for card in self.cards:
            for half in range(2):
                yield self._device(f"{card}-half-{half}", card, healthy=card not in faulty)
            if self.whole:
                yield nodeplug.Resource("card", api="dra")
                yield self._device(card, card, healthy=card not in faulty)
                # It and its halves draw on one budget, so the scheduler never grants both.
                yield nodeplug.CounterSet(card, {"memory": f"{MEMORY_GI}Gi"})

    def reset(self, device: nodeplug.Device) -> None:
        self.hardware.wipe(device.id)

    def prepare(self, allocation: nodeplug.Allocation) -> nodeplug.Edits:
        for device in allocation.devices:
            self.hardware.create(device.id)
        hooks = []
        if self.toolkit:
            args = [self.toolkit.name, "update-ldcache", LIBRARIES]
            hooks.append(nodeplug.Hook("createContainer", str(self.toolkit), args=args))
        libraries = nodeplug.Mount(
            str(self.hardware.libraries), LIBRARIES, read_only=True, options=["nosuid", "nodev"]
        )
        return nodeplug.Edits(
            mounts=[libraries],
            hooks=hooks,
            groups=[GROUP],
            status={device.id: ready("Created") for device in allocation.devices},
        )

    def unprepare(self, allocation: nodeplug.Allocation) -> None:
        for device in allocation.devices:
            self.hardware.destroy(device.id)

    def _device(self, name: str, card: str, *, healthy: bool) -> nodeplug.Device:
        memory = f"{MEMORY_GI if name == card else MEMORY_GI // 2}Gi"
        share = {"counterSet": card, "counters": {"memory": {"value": memory}}}
        address = self.addresses.get(card)
        on_the_bus = nodeplug.pci_attributes(address, self.host_root) if address else {}
        return nodeplug.Device(
            name,
            resource="card" if name == card else "half",
            part_of=card,
            nodes=[nodeplug.DeviceNode("/dev/zero", f"/dev/accel/{name}", gid=GROUP, mode=0o660)],
            env={"ACCEL_DEVICES": name},
            attributes={"card": card, **on_the_bus},
            capacity={"memory": memory},
            healthy=healthy,
            reason="" if healthy else "the card reports a fault",
            dra={"consumesCounters": [share]} if self.whole else {},
        )

    def _rivals(self, device: nodeplug.Device) -> set[str]:
        """The partitions that exist, and share memory with this device."""
        halves = {f"{device.id}-half-0", f"{device.id}-half-1"}
        return self.hardware.partitions() & {*halves, device.part_of} - {device.id}

    def _reconcile(self) -> None:
        """End with exactly the partitions that pods hold."""
        existing = self.hardware.partitions()  # first: a claim is held before it has a partition
        held = {d.id: (a, d) for a in self.plugin.allocations() for d in a.devices}
        for name in existing - held.keys():
            log.warning("destroying %s, which no pod holds", name)
            self.hardware.destroy(name)
        for name, (allocation, device) in held.items():
            if name not in existing and not self._rivals(device):
                log.warning("creating %s again for %s", name, allocation.holder)
                self.hardware.create(name)
                self.plugin.update_status(allocation, {name: ready("Recreated")})

    def _watch_health(self) -> None:
        known: set[str] | None = None
        while not self._stopping.wait(0.5):  # a vendor's library would wait for an event
            if (faulty := self.hardware.faulty_cards()) != known:
                self.rescan()
                try:
                    self._report(faulty)
                    known = faulty
                except nodeplug.TemporaryError as error:
                    log.warning("cannot report the cards' health yet: %s", error)

    def _report(self, faulty: set[str]) -> None:
        for allocation in self.plugin.allocations():
            statuses = {d.id: health(d.part_of not in faulty) for d in allocation.devices}
            self.plugin.update_status(allocation, statuses)


def ready(reason: str) -> dict[str, object]:
    return {"conditions": [{"type": "Ready", "status": "True", "reason": reason}]}


def health(healthy: bool) -> dict[str, object]:
    return {"conditions": [{"type": "Healthy", "status": str(healthy), "reason": "Monitored"}]}
