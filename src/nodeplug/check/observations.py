"""What one kubelet and its API server have seen of the program.

The kubelet's events are numbered. A check takes the `mark` before it disturbs the program, and
counts only later events, so that an old registration never passes for a recovery.
"""

import time
from dataclasses import dataclass
from pathlib import Path

from nodeplug._lib.kube.objects import Object, barring, list_at, metadata, slice_spec
from nodeplug._lib.wire import methods, sockets
from nodeplug._lib.wire.messages import deviceplugin_pb2 as dp
from nodeplug.check.errors import some
from nodeplug.kubelet import Event, Kubelet
from nodeplug.kubelet.apiserver import Change, EmbeddedApiServer


def listening(path: Path) -> bool:
    return sockets.probe(path) is sockets.State.LISTENING


@dataclass(frozen=True)
class Attempt:
    """A device plugin's first Register call for a resource."""

    request: dp.RegisterRequest
    listening: bool  # whether its socket took connections at that moment


class Observations:
    def __init__(self, kubelet: Kubelet) -> None:
        assert isinstance(kubelet.api, EmbeddedApiServer)
        self.api = kubelet.api
        self._kubelet = kubelet
        self.mark = 0  # the number of the latest event
        self.registered_at = 0.0  # the time of the latest registration
        self.attempts: dict[str, Attempt] = {}
        # The latest of each, by the name of the resource or driver.
        self.infos: dict[str, Event] = {}
        self.registrations: dict[str, Event] = {}
        self.lists: dict[str, Event] = {}
        self._slices: dict[str, Object] = {}
        kubelet.subscribe(self._note_event)
        self.api.subscribe(self._note_change)

    def events(
        self, kind: str, plugin: str | None = None, *, call: str | None = None, after: int = -1
    ) -> list[Event]:
        return [
            event
            for event in self._kubelet.events
            if event.kind == kind
            and event.number > after
            and plugin in (None, event.plugin)
            and call in (None, event.call)
        ]

    def listed(self, resource: str) -> list[dp.Device]:
        """The devices of the latest ListAndWatch message, as they were sent."""
        event = self.lists.get(resource)
        return list(event.response.devices) if event else []

    def healthy(self, resource: str) -> list[str]:
        return list({d.ID: None for d in self.listed(resource) if d.health == methods.HEALTHY})

    def slices(self, driver: str | None = None) -> list[Object]:
        """Those that do not name another node."""
        return [
            item
            for item in self._slices.values()
            if driver in (None, slice_spec(item)["driver"])
            and slice_spec(item).get("nodeName") in (None, self._kubelet.node_name)
        ]

    def published(self, driver: str) -> list[str]:
        """Each device in the driver's slices, as `pool/device`."""
        return [
            f"{slice_spec(item)['pool']['name']}/{device['name']}"
            for item in self.slices(driver)
            for device in slice_spec(item).get("devices") or ()
        ]

    def usable(self, name: str) -> list[str]:
        """The devices of a resource or driver that count as working, by their ID or name."""
        if resource := self._kubelet.resources.get(name):
            return self.healthy(name) if resource.healthy else []
        health = self._kubelet.health(name)
        return [
            device["name"]
            for item in self.slices(name)
            for device in list_at(item, "spec", "devices")
            if health.get((slice_spec(item)["pool"]["name"], device["name"])) != methods.UNHEALTHY
            and not barring(list_at(device, "taints"))
        ]

    def offering(self) -> set[str]:
        """The resources and drivers that list or publish a device."""
        return {name for name in self.registrations if self.listed(name) or self.published(name)}

    def gate_advice(self) -> str:
        """A sentence about fields that a feature gate took from the slices, if one did."""
        if not (gated := self.api.gated_fields):
            return ""
        gates = ",".join(f"{gate}=true" for gate in sorted(set(gated.values())))
        return (
            f". Kubernetes {self._kubelet.version} dropped {some(gated)} from its slices: try a "
            f"newer --kubernetes, or --gates {gates}"
        )

    def registration_socket(self, driver: str) -> Path:
        path = self.infos[driver].endpoint
        assert path
        return path

    def _note_event(self, event: Event) -> None:
        self.mark = event.number
        if event.kind == "register" and event.endpoint and event.plugin not in self.attempts:
            self.attempts[event.plugin] = Attempt(event.request, listening(event.endpoint))
        elif event.kind == "reply" and event.call == methods.GET_INFO.name and event.response:
            self.infos[event.response.name] = event
        elif event.kind == "registered":
            self.registrations[event.plugin] = event
            self.registered_at = time.monotonic()
        elif event.kind == "list":
            self.lists[event.plugin] = event

    def _note_change(self, change: Change) -> None:
        if change.kind != "ResourceSlice":
            return
        name = metadata(change.object)["name"]
        if change.type == "DELETED":
            self._slices.pop(name, None)
        else:
            self._slices[name] = change.object
