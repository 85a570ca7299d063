"""The agent as the SDK sees it."""

import functools
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nodeplug import (
    Allocation,
    Device,
    DeviceNode,
    Driver,
    Edits,
    PrepareError,
    Resource,
    TemporaryError,
    Timeouts,
)
from nodeplug._lib.host.files import under
from nodeplug.agent.config.settings import Group, ResourceEntry
from nodeplug.agent.config.sources import Config, LiveConfig, Sources, find_file
from nodeplug.agent.discovery.explain import Explanation, explain
from nodeplug.agent.discovery.hardware import match_units
from nodeplug.agent.discovery.hazards import hazard
from nodeplug.agent.discovery.reporting import Reporter
from nodeplug.agent.discovery.scan import ResourceScan, scan
from nodeplug.agent.discovery.spread import spread
from nodeplug.agent.discovery.units import Host, MatchedDevice, key_of
from nodeplug.agent.discovery.watching import watched
from nodeplug.agent.usual import path_entry, usual_entries
from nodeplug.model import Api, merge

_TRIES_AT_ADMISSION = 9  # about 7 s, in which the node admits no other pod


def load_agent(
    *,
    config: Path | None,
    devices: Sequence[str],
    domain: str | None,
    api: Api | None,
    environ: Mapping[str, str],
    usual: bool = False,
    node_name: str | None = None,
) -> "Agent":
    """Read the configuration, or raise a ConfigError with all that is wrong in it.

    With `usual`, an agent for which nothing is configured offers the machine's usual devices.
    """
    file = config or find_file(skip_unrelated=usual)
    sources = Sources(file, devices, domain, api, environ, node_name)
    if usual and not file and not devices:
        return _UsualAgent(sources)
    return Agent(sources)


class Agent(Driver):
    """Offers what the configuration names, and follows changes to it and to the hardware."""

    interval = 10  # for what sends no file event, such as a change of kernel driver
    metrics_prefix = "generic_device_plugin"
    # `prepare` only reads sysfs. If that is slow the node is overloaded, which must not cost a pod.
    timeouts = Timeouts(allocate=60)

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._matches_hardware = False
        self._live = LiveConfig(sources, self.rescan)
        self._use(self._live.current)
        self._offers: Mapping[str, ResourceScan] = {}
        self._host: Host | None = None
        self._reporter = Reporter()
        self._tries: Counter[str] = Counter()
        self.name = self._config.domain
        self.options = self._config.options

    @property
    def watch(self) -> list[Path]:
        patterns = dict.fromkeys(watched(self._config.resources, self.host_root))
        paths = [under(self.host_root, pattern) for pattern in patterns]
        return [*paths, self._live.file] if self._live.file else paths

    def start(self) -> None:
        self.plugin.ready_without_devices = True  # `nodes` can leave a node without a resource
        self.plugin.add_gauge(
            "nodeplug_config_in_use",
            "1 while the agent uses its configuration as it is on disk.",
            lambda: self._live.in_use,
        )

    def discover(self) -> Iterator[Resource | Device]:
        self._use(self._live.reload())
        host = self._host = Host(self.host_root, self._host)
        self._offers = scan(self._config.resources, host, self._offers)
        self._reporter.report(self._offers, host, self._config)
        for offer in self._offers.values():
            yield Resource(offer.resource.name, api=offer.resource.api)
            yield from offer.devices

    def explain(self) -> Iterator[tuple[ResourceScan, list[Explanation]]]:
        """Each resource of the last scan, with what its selectors make of the host."""
        host = Host(self.host_root)
        for offer in self._offers.values():
            yield offer, list(explain(offer.resource, host))

    @property
    def warnings(self) -> Sequence[str]:
        return self._config.warnings

    @property
    def elsewhere(self) -> Sequence[ResourceEntry]:
        return self._config.elsewhere

    def prefer(
        self, available: Sequence[Device], required: Sequence[Device], count: int
    ) -> list[Device]:
        return spread(available, required, count)

    def _use(self, config: Config) -> None:
        self._config = config
        # It stays true, as a claim may outlive the configuration that it was allocated from.
        self._matches_hardware |= any(g.match for each in config.resources for g in each.groups)

    @property
    def prepare(self) -> Callable[[Allocation], Awaitable[Edits | None] | Edits | None]:
        """Paths need no `prepare`, and a driver without one is spared a thread and a disk write."""
        return self._look_again if self._matches_hardware else super().prepare

    def _look_again(self, allocation: Allocation) -> Edits | None:
        """Since the last scan, the hardware's nodes may have become another device's."""
        host = Host(self.host_root)
        tries = self._tries.pop(allocation.id, 0) + 1
        try:
            current = list(self._current(allocation.devices, host))
        except TemporaryError as error:
            if allocation.api == "device-plugin":
                if tries == _TRIES_AT_ADMISSION:
                    raise PrepareError(error.cause, error.fix) from None
                self._tries[allocation.id] = tries
            raise
        return None if current == list(allocation.devices) else merge(current)

    def _current(self, devices: Sequence[Device], host: Host) -> Iterator[Device]:
        """Each group is matched once, however many of its devices are asked for."""

        @functools.cache
        def groups(resource: str) -> dict[str, Group]:
            units = self._offers[resource].units if resource in self._offers else ()
            return {unit.key: unit.group for unit in reversed(units) if unit.hardware}

        @functools.cache
        def units(group: Group) -> dict[str, MatchedDevice]:
            return {unit.key: unit for unit in match_units(group, host)}

        for device in devices:
            if "bus" not in device.attributes:
                yield device
                continue
            key, offer = key_of(device.id), self._offers.get(device.resource)
            group = groups(device.resource).get(key)  # a claim may outlive its hardware
            unit, reason = units(group).get(key) if group else None, "it is not plugged in"
            if not (offer and unit) or (
                reason := unit.reason or hazard(unit, offer.resource, host)
            ):
                self.rescan()
                raise TemporaryError(f"{device.id} of {device.resource} is not usable: {reason}")
            env = unit.env(offer.resource, device.id)
            yield replace(device, nodes=self._replacing(device, unit), env=env)

    def _replacing(self, device: Device, unit: MatchedDevice) -> tuple[DeviceNode, ...]:
        """The unit's nodes. A container path of the last scan cannot be taken back, so it must
        lead to the same hardware too."""
        paths = {node.container_path for node in unit.nodes}
        if all(node.container_path in paths for node in device.nodes):
            return unit.nodes
        self.rescan()
        if len(unit.nodes) != len(device.nodes):
            raise TemporaryError(f"the nodes of {device.id} are changing")
        renamed = zip(device.nodes, unit.nodes, strict=True)
        stale = [replace(new, container_path=old.container_path) for old, new in renamed]
        return (*unit.nodes, *(node for node in stale if node.container_path not in paths))


class _UsualAgent(Agent):
    """Looks for the usual devices at its start, when it knows the host's root."""

    def __init__(self, sources: Sources) -> None:
        stand_in = json.dumps(path_entry("zero", ["/dev/zero"], 10))  # every machine has it
        super().__init__(replace(sources, devices=[stand_in]))

    def start(self) -> None:
        super().start()
        if entries := usual_entries(Host(self.host_root)):
            self._live.current = replace(self._sources, devices=[json.dumps(entries)]).load(b"")
            self._use(self._live.current)
