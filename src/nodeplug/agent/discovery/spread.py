"""Which copies by `count` a container should get."""

import heapq
from collections import Counter
from collections.abc import Sequence

from nodeplug import Device


def spread(available: Sequence[Device], required: Sequence[Device], count: int) -> list[Device]:
    """Different hardware for as long as there is any, and first that with the most free copies."""
    chosen = list(required)
    taken = {device.id for device in required}
    has = Counter(map(_original, required))
    free: dict[object, list[Device]] = {}
    for device in reversed(available):
        if device.id not in taken:
            free.setdefault(_original(device), []).append(device)
    queue = [(has[key], -len(copies), copies[-1].id, copies) for key, copies in free.items()]
    heapq.heapify(queue)
    while queue and len(chosen) < count:
        already, _, first, copies = heapq.heappop(queue)
        chosen.append(copies.pop())
        if copies:
            heapq.heappush(queue, (already + 1, -len(copies), first, copies))
    return chosen


def _original(device: Device) -> object:
    """What the copies of a device have in common."""
    paths = (*(node.host_path for node in device.nodes), *(m.host_path for m in device.mounts))
    return paths or device.id.partition("#")[0]
