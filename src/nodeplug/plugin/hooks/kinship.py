"""Which devices have hardware in common, so that their hooks must not overlap. No I/O."""

from collections.abc import Hashable, Iterable, Iterator, Mapping

from nodeplug.model.devices import Device
from nodeplug.model.names import full_name
from nodeplug.plugin.hooks.scheduler import Keys


class Kinship:
    def __init__(self, domain: str) -> None:
        self._domain = domain
        self._whole_of: dict[str, str] = {}
        self._resources: set[str] = set()

    def learn(self, devices: Iterable[Device]) -> None:
        """Take in a scan. Resources are never forgotten: a hook may still run on their devices."""
        self._whole_of = {}
        for device in devices:
            self._resources.add(device.resource)
            if device.part_of:
                self._whole_of[device.id] = device.part_of

    def identity(self, device: Device) -> tuple[str, str]:
        return full_name(device.resource, self._domain), device.id

    def hardware(self, devices: Iterable[Device]) -> Keys:
        """Two devices have something in common if, and only if, these share a key."""
        return frozenset(key for device in devices for key in self._keys(device))

    def _keys(self, device: Device) -> Iterator[Hashable]:
        yield self.identity(device)
        yield from (("exclusive", name) for name in device.exclusive)
        wholes = set()
        whole = device.part_of
        while whole and whole not in wholes:
            wholes.add(whole)
            whole = self._whole_of.get(whole)
        # A part takes every identity that its whole could have. So the whole's own keys do not
        # depend on its parts, which may come and go while its hook runs.
        for resource in (*self._resources, device.resource) if wholes else ():
            yield from ((full_name(resource, self._domain), whole) for whole in wholes)
        uses = device.dra.get("consumesCounters")
        for use in uses if isinstance(uses, list | tuple) else ():  # only DRA has checked it
            if isinstance(use, Mapping):
                yield "counter set", str(use.get("counterSet"))
