"""Keeping the snapshot current: when `discover` runs, and what happens when it fails."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from typing import NoReturn

from nodeplug._lib.host.backoff import Backoff
from nodeplug._lib.host.clock import Clock
from nodeplug._lib.host.events import FileEvents
from nodeplug._lib.host.tasks import Broadcast
from nodeplug.driver import Driver
from nodeplug.errors import DriverError, NodeplugError, PrepareError, Reason
from nodeplug.model import Api, Device
from nodeplug.plugin.advertised import Features, advertised
from nodeplug.plugin.allocations import Allocations
from nodeplug.plugin.container_runtime import ContainerRuntime
from nodeplug.plugin.hooks.operations import Hooks
from nodeplug.plugin.hooks.runner import HookCrashed
from nodeplug.plugin.observe import metrics as names
from nodeplug.plugin.observe.metrics import Metrics
from nodeplug.plugin.observe.status import Status
from nodeplug.plugin.snapshot import (
    ResourceDevices,
    Snapshot,
    all_unhealthy,
    keep_back,
    take_snapshot,
    with_devices,
)

log = logging.getLogger(__name__)

_FAILURES_BEFORE_UNHEALTHY = 3
_RETRY_SECONDS = 10
_FIRST_RETRY_SECONDS = 1  # before the first snapshot there is nothing to fall back on
# Plugging in one device makes several files, so a scan waits for a pause in the events.
_QUIET_SECONDS = 0.004
_MAX_SETTLE_SECONDS = 0.5
_MAX_LINES = 20  # about devices, for one change


class Inventory:
    """`screen` keeps back what the APIs in use cannot carry, or raises DriverError."""

    def __init__(
        self,
        driver: Driver,
        api: Api,
        screen: Callable[[Snapshot], Snapshot],
        cdi: ContainerRuntime,
        allocations: Allocations,
        hooks: Hooks,
        status: Status,
        metrics: Metrics,
        clock: Clock,
    ) -> None:
        self._driver = driver
        self._api = api
        self._screen = screen
        self._cdi = cdi
        self._hooks = hooks
        self._status = status
        self._metrics = metrics
        self._clock = clock
        self._allocations = allocations
        self.features = Features()
        self._unwritable: dict[str, tuple[Reason, Callable[[ResourceDevices], bool]]] = {}
        self._has_dra = api == "dra"
        hooks.operations.on_change = hooks.quarantine.on_change = self._offer
        cdi.on_change = self._judge
        allocations.on_change = self._holders_changed
        self._logged: set[Reason] = set()
        # Reads which devices are inside pods, where `discover` cannot see them. It blocks.
        self.away: Callable[[], list[Device]] | None = None
        self._last_scan: tuple[Snapshot, Snapshot] | None = None  # as taken, and as screened
        self._screened: Snapshot | None = None
        self._found: Snapshot | None = None  # the same, with what lacks CDI unusable too
        self._snapshot: Snapshot | None = None  # the same, with what is withheld
        self._replaced = Broadcast()
        self._stale = asyncio.Event()
        self._first_scans = Backoff(_FIRST_RETRY_SECONDS, _RETRY_SECONDS, jitter=False)
        self._failures = 0
        self._last_failure = ""

    @property
    def current(self) -> Snapshot:
        """The newest snapshot. The APIs start only once there is one."""
        assert self._snapshot is not None
        return self._snapshot

    @property
    def found(self) -> Snapshot:
        """The same, whatever is withheld."""
        assert self._found is not None
        return self._found

    def learn(self, features: Features) -> None:
        self.features = features
        self._offer()

    def cannot_write(
        self, what: str, reason: Reason | None, needs_it: Callable[[ResourceDevices], bool]
    ) -> None:
        if self._unwritable.pop(what, None) or reason:
            self._unwritable |= {what: (reason, needs_it)} if reason else {}
            self._offer()

    async def follow(self, on_snapshot: Callable[[Snapshot], object]) -> NoReturn:
        """Tell of the current snapshot, and of each change. A scan that finds none makes none."""
        seen = None
        while True:
            while self._snapshot is seen:
                await self._replaced.next.wait()
            on_snapshot(seen := self.current)

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()

        def rescan() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._stale.set)

        self._driver._on_rescan = rescan
        try:
            with contextlib.closing(FileEvents(self._stale.set)) as events:
                while True:
                    self._stale.clear()
                    await self._scan(events)
                    if await self._clock.wait(self._stale, self._pause()):
                        await self._settle()
        finally:
            self._driver._on_rescan = None

    def _pause(self) -> float | None:
        if not self._failures:
            return self._driver.interval
        retry = _RETRY_SECONDS if self._snapshot else self._first_scans.pause()
        return min(retry, self._driver.interval or retry)

    async def _settle(self) -> None:
        give_up = self._clock.now() + _MAX_SETTLE_SECONDS
        while self._stale.is_set() and self._clock.now() < give_up:
            self._stale.clear()
            await asyncio.sleep(_QUIET_SECONDS)

    async def _scan(self, events: FileEvents) -> None:
        watched: list[str] | None = None

        def read_watch() -> None:
            """Also after a failure: the file whose absence caused it may be among them."""
            nonlocal watched
            watched = _watched_paths(self._driver)

        def digest(found: object) -> Snapshot:
            snapshot = take_snapshot(found, self._driver.name, self._api)
            if self.away:  # also those that came back while `discover` ran
                snapshot = with_devices(snapshot, [*away, *self.away()], self._driver.name)
            if not self._last_scan or self._last_scan[0] != snapshot:
                self._last_scan = snapshot, self._screen(snapshot)
            return self._last_scan[1]

        try:
            away = await asyncio.to_thread(self.away) if self.away else []
            snapshot = await self._hooks.discover(digest, read_watch)
        except NodeplugError as error:
            await self._failed(error)
        else:
            if self._failures:
                log.info("discovery works again")
            self._failures, self._last_failure = 0, ""
            if snapshot is not self._screened:
                await self._cdi.ask_about(snapshot)
                if not self._has_dra and snapshot.offers("dra"):
                    self._has_dra = True
                    await self._allocations.find_claims(ask=True)
                await self._allocations.refresh(snapshot)
            self._status.set("discovery", None)
        if watched is not None and await events.follow(watched):
            self._stale.set()  # a change between the scan and the watch would be lost

    async def _failed(self, error: NodeplugError) -> None:
        if self._snapshot is None and not isinstance(error, PrepareError):
            raise error  # a mistake in the driver, which waiting will not cure
        self._failures += 1
        crash = error.__cause__ if isinstance(error, HookCrashed) else None
        if f"{error} {crash}" != self._last_failure:
            self._last_failure = f"{error} {crash}"
            log.error("discovery failed: %s", error, exc_info=crash)
        reason = Reason("discovery", error.cause, error.fix, "discovery is failing")
        if self._screened is None:
            self._status.set("discovery", reason)
        elif self._failures == _FAILURES_BEFORE_UNHEALTHY:
            await self._allocations.refresh(all_unhealthy(self._screened, str(reason)))

    def _holders_changed(self) -> None:
        unknown, snapshot = self._allocations.current.unknown, self._allocations.discovered
        if self._status.set("holders", unknown) and unknown:
            log.warning("%s", unknown)
        if snapshot is self._screened or snapshot is None:
            self._offer()
        else:
            self._screened = snapshot
            self._hooks.operations.conflicts.learn(snapshot.devices())
            self._judge()

    def _judge(self) -> None:
        """Work out what is unusable, and say why."""
        if self._screened is None:
            return
        found = self._found = keep_back(self._screened, self._cdi.lacking)
        reasons = [*found.reasons(), *self._cdi.refusals()]
        # One bad device among good ones is no reason to hold up a rolling update.
        serves = any(len(o.devices) > len(o.unusable) for o in found.resources.values())
        grave = [r for r in reasons if r.kind != "invalid"] or ([] if serves else reasons)
        self._status.set("unusable", grave[0] if grave else None)
        news = [r for r in dict.fromkeys(reasons) if r not in self._logged and r.kind != "starting"]
        self._logged = set(reasons)
        for reason in news[:_MAX_LINES]:
            log.error("%s", reason)
        if len(news) > _MAX_LINES:
            log.error("kept back: %d more", len(news) - _MAX_LINES)
        self._offer()

    def _offer(self) -> None:
        if self._found is None:
            return
        self._status.set("slow hook", self._hooks.saturation())
        unwritable = {
            offer.name: reason
            for reason, needs_it in self._unwritable.values()
            for offer in filter(needs_it, self._found.resources.values())
        }
        holders, hooks = self._allocations.current, self._hooks.state()
        snapshot = advertised(self._found, holders, hooks, self.features, unwritable)
        self._allocations.await_ends(snapshot.awaited)
        if snapshot == self._snapshot:
            return
        before = self._snapshot.resources if self._snapshot else {}
        for name in before.keys() - snapshot.resources.keys():
            log.info("no longer offering %s", name, extra={"resource": name})
            for metric in (names.DEVICES, names.UNHEALTHY, names.WITHHELD):
                self._metrics.forget(metric, name)
        for name, offer in snapshot.resources.items():
            if offer != before.get(name):
                self._report(offer, before.get(name))
        self._snapshot = snapshot
        self._replaced.notify()

    def _report(self, offer: ResourceDevices, before: ResourceDevices | None) -> None:
        extra = {"resource": offer.name}
        count = len(offer.devices)
        unhealthy = [device for device in offer.devices.values() if not device.healthy]
        absent = len(offer.withheld)
        withheld = f", {absent} withheld" if absent else ""
        log.info(
            "offering %s through %s: %d devices, %d unhealthy%s",
            *(offer.name, offer.api, count, len(unhealthy), withheld),
            extra=extra,
        )
        known = before.devices if before else {}
        news = [device for device in unhealthy if known.get(device.id) != device]
        for device in news[:_MAX_LINES]:
            reason = device.reason or "no reason given"
            log.warning("device %s is unhealthy: %s", device.id, reason, extra=extra)
        said = before.withheld if before else {}
        held = [id_ for id_, r in offer.withheld.items() if r.kind == "held" and said.get(id_) != r]
        for id_ in held[:_MAX_LINES] if not self._allocations.current.unknown else ():
            log.info("device %s is kept back: %s", id_, offer.withheld[id_], extra=extra)
        self._metrics.set(names.DEVICES, offer.name, value=count)
        self._metrics.set(names.UNHEALTHY, offer.name, value=len(unhealthy))
        troubled = sum(reason.kind != "held" for reason in offer.withheld.values())
        self._metrics.set(names.WITHHELD, offer.name, value=troubled)
        self._metrics.add(names.ALLOCATIONS, offer.name, amount=0)
        self._metrics.add(names.RESTARTS, offer.name, amount=0)


def _watched_paths(driver: Driver) -> list[str]:
    watch = driver.watch
    try:
        paths = [watch] if isinstance(watch, str | os.PathLike) else list(watch)
        return [os.fsdecode(path) for path in paths]
    except TypeError:
        raise DriverError(f"`watch` is {watch!r}", "make it a list of paths") from None
