"""Eight simulated GPUs that show what DRA can do. They need no hardware.

    nodeplug serve examples/gpu_simulator.py --api dra

gpu-0 to gpu-3  plain; gpu-3 is an older model, for selectors to tell apart
gpu-4, gpu-5    whole, or as halves such as gpu-4-half-0 (gate DRAPartitionableDevices)
gpu-6           shared among claims, each taking some of its memory (gate DRAConsumableCapacity)
gpu-7           tainted, so only for claims that tolerate it (gate DRADeviceTaints)

To break a GPU, create a file of its name in $GPU_FAULTS: `touch /run/gpu-faults/gpu-0`.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import nodeplug

FAULTS = Path(os.environ.get("GPU_FAULTS", "/run/gpu-faults"))
MEMORY_GI = 80
TAINT = {"key": "gpu.example.com/maintenance", "value": "true", "effect": "NoSchedule"}
SHAREABLE = {
    "allowMultipleAllocations": True,
    "capacity": {
        "memory": {"requestPolicy": {"default": "10Gi", "validRange": {"min": "1Gi"}}},
    },
}


@dataclass
class Sharing:
    """The opaque parameters of a claim or DeviceClass. Any other field or value is refused."""

    strategy: Literal["TimeSlicing", "SpacePartitioning"] = "TimeSlicing"
    interval: Literal["Default", "Short", "Long"] = "Default"


class GpuSimulator(nodeplug.Driver):
    name = "gpu.example.com"
    watch = (FAULTS,)
    Config = Sharing

    def discover(self) -> Iterator[nodeplug.Device | nodeplug.CounterSet]:
        for index in range(4):
            yield gpu(index)
        for index in (4, 5):
            # The whole and its halves draw on one budget, so the scheduler never grants both.
            yield nodeplug.CounterSet(f"gpu-{index}", {"memory": f"{MEMORY_GI}Gi"})
            yield gpu(index, dra=consuming(index, MEMORY_GI))
            for half in range(2):
                yield gpu(index, half=half, dra=consuming(index, MEMORY_GI // 2))
        yield gpu(6, dra=SHAREABLE)
        yield gpu(7, dra={"taints": [TAINT]})

    def prepare(self, allocation: nodeplug.Allocation) -> nodeplug.Edits:
        sharing = allocation.config or allocation.class_config or Sharing()
        env = {"GPU_STRATEGY": sharing.strategy, "GPU_INTERVAL": sharing.interval}
        if allocation.api != "dra":
            return nodeplug.Edits(env=env)
        for result in allocation.results:
            if memory := result.get("consumedCapacity", {}).get("memory"):
                env["GPU_MEMORY_LIMIT"] = memory
        status = {
            "data": {"strategy": sharing.strategy},
            "conditions": [{"type": "Ready", "status": "True", "reason": "Configured"}],
        }
        return nodeplug.Edits(env=env, status={device.id: status for device in allocation.devices})


def gpu(index: int, half: int | None = None, dra: dict[str, Any] | None = None) -> nodeplug.Device:
    whole = f"gpu-{index}"
    name = whole if half is None else f"{whole}-half-{half}"
    broken = (FAULTS / whole).exists()
    return nodeplug.Device(
        name,
        resource="gpu" if half is None else "half",
        nodes=[nodeplug.DeviceNode("/dev/zero", f"/dev/{name}")],
        env={"GPU_DEVICES": name},
        attributes={
            "index": index,
            "model": "older" if index == 3 else "latest",
            "driverVersion": nodeplug.Version("1.0.0" if index == 3 else "2.1.0"),
        },
        capacity={"memory": f"{MEMORY_GI if half is None else MEMORY_GI // 2}Gi"},
        numa=index // 4,
        healthy=not broken,
        reason="simulated fault" if broken else "",
        dra=dra or {},
    )


def consuming(index: int, memory_gi: int) -> dict[str, Any]:
    counters = {"memory": {"value": f"{memory_gi}Gi"}}
    return {"consumesCounters": [{"counterSet": f"gpu-{index}", "counters": counters}]}
