"""The health stream. A kubelet forgets a device's health after 30 s, so it is sent again."""

import time
from collections.abc import AsyncGenerator
from typing import NoReturn

from nodeplug._lib.host.tasks import Broadcast
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.messages import health_pb2 as health
from nodeplug._lib.wire.server import Route, stream
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims.store import ClaimStore
from nodeplug.plugin.dra.slices.pool import devices_by_name

_RESEND_SECONDS = 10
_MAX_MESSAGE_LENGTH = 1024  # the kubelet cuts it there
_DEVICES_PER_RESPONSE = 900  # keeps the longest names and messages under the kubelet's 4 MiB


class HealthStreams:
    def __init__(self, context: Context, pool: str, store: ClaimStore) -> None:
        self._context = context
        self._pool = pool
        self._store = store
        self._changed = Broadcast()
        self._ended = False

    def routes(self) -> list[Route]:
        return [stream(method, self._watch) for method in methods.WATCH_HEALTH.values()]

    async def run(self) -> NoReturn:
        """Wake the streams at each change, and end them when cancelled."""
        try:
            await self._context.inventory.follow(lambda _: self._changed.notify())
        finally:
            self._ended = True
            self._changed.notify()

    async def _watch(
        self, request: health.NodeWatchResourcesRequest
    ) -> AsyncGenerator[health.NodeWatchResourcesResponse, None]:
        seen: set[str] = set()
        while not self._ended:
            changed = self._changed.next
            snapshot = self._context.inventory.current
            devices = devices_by_name(snapshot)
            # No pod has these, and no slice.
            withheld = {id_ for each in snapshot.offers("dra") for id_ in each.withheld}
            states = [
                (name, device.healthy, device.reason)
                for name, device in devices.items()
                if device.id not in withheld or not device.healthy
            ]
            vanished = (seen | self._store.held) - devices.keys()
            states += [(name, False, "the device is gone") for name in sorted(vanished)]
            seen = set(devices)
            for start in range(0, len(states) or 1, _DEVICES_PER_RESPONSE):
                yield self._response(states[start : start + _DEVICES_PER_RESPONSE])
            await self._context.clock.wait(changed, _RESEND_SECONDS)

    def _response(self, states: list[tuple[str, bool, str]]) -> health.NodeWatchResourcesResponse:
        response, now = health.NodeWatchResourcesResponse(), int(time.time())
        for name, healthy, reason in states:
            report = response.devices.add(
                health=health.HEALTHY if healthy else health.UNHEALTHY,
                last_updated_time=now,
                message=reason[:_MAX_MESSAGE_LENGTH],
            )
            report.device.pool_name, report.device.device_name = self._pool, name
        return response
