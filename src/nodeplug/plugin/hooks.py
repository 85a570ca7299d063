"""The driver's hooks, each on its lane, under a deadline and with its result checked."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

from nodeplug.host.clock import Clock
from nodeplug.model.allocation import NO_EDITS, Allocation, Edits
from nodeplug.model.devices import Device
from nodeplug.model.errors import (
    DriverError,
    NodeplugError,
    PrepareError,
    ServeError,
    TemporaryError,
)
from nodeplug.plugin.driver import Driver, defines
from nodeplug.plugin.lanes import HookLoop, HookRaised, HookTimeout, Lane
from nodeplug.plugin.metrics import HOOK_CALLS, HOOK_SECONDS, Metrics

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_RETRY = 0.05
_LAST_RETRY = 2.0


class HookCrashed(PrepareError):
    """A hook raised the author's own exception, which is `__cause__`."""


class Hooks:
    """Every method raises only NodeplugError. A deadline is a time on the clock.

    A hook that the author did not write costs nothing, and never waits for a lane.
    """

    def __init__(self, driver: Driver, clock: Clock, metrics: Metrics) -> None:
        self._driver = driver
        self._clock = clock
        self._metrics = metrics
        self._loop = HookLoop()
        self._stuck: asyncio.Queue[ServeError] = asyncio.Queue()
        self._discovery = Lane(clock, driver.timeouts.stuck, self._stuck.put_nowait)
        self._others = Lane(clock, driver.timeouts.stuck, self._stuck.put_nowait)

    async def supervise(self) -> NoReturn:
        """Raise ServeError once a hook is stuck."""
        raise await self._stuck.get()

    async def start(self) -> None:
        try:
            await self._request("start", (), _ignore, self._after(self._driver.timeouts.stuck))
        except PrepareError as error:
            raise ServeError(error.cause, error.fix) from error.__cause__

    async def stop(self) -> None:
        """Run the `stop` hook. Its failure is only logged, since serving ends anyway."""
        try:
            await self._request("stop", (), _ignore, self._after(self._driver.timeouts.stop))
        except NodeplugError as error:
            log.warning("could not stop the driver cleanly: %s", error)

    def close(self) -> None:
        self._discovery.close()
        self._others.close()
        self._loop.close()

    async def discover(
        self, digest: Callable[[Any], T], afterwards: Callable[[], None] = lambda: None
    ) -> T:
        """Both run on the hook's lane: `digest` on its result, `afterwards` even if it raised."""

        def work() -> T:
            try:
                return digest(self._loop.finish(self._driver.discover()))
            finally:
                afterwards()

        return await self.run("discover", work, self._after(self._driver.timeouts.discover))

    async def prepare(self, allocation: Allocation, deadline: float) -> Edits:
        """The hook's own edits, not yet merged with those of the devices."""
        return await self._request("prepare", (allocation,), _edits, deadline) or NO_EDITS

    async def unprepare(self, allocation: Allocation, deadline: float) -> None:
        await self._request("unprepare", (allocation,), _ignore, deadline)

    async def reset(self, device: Device, deadline: float) -> None:
        await self._request("reset", (device,), _ignore, deadline)

    async def prefer(
        self, available: Sequence[Device], required: Sequence[Device], count: int, deadline: float
    ) -> list[str]:
        """The IDs of the chosen devices, as the hook gave them."""
        return await self._request("prefer", (available, required, count), _ids, deadline) or []

    def _after(self, seconds: float) -> float:
        return self._clock.now() + seconds

    async def _request(
        self, hook: str, arguments: tuple[Any, ...], digest: Callable[[Any], T], deadline: float
    ) -> T | None:
        """Call an optional hook, again after each TemporaryError for which there is time."""
        if not defines(self._driver, hook):
            return None
        pause = _FIRST_RETRY
        while True:
            try:
                return await self._call(hook, arguments, digest, deadline)
            except TemporaryError:
                if self._after(2 * pause) >= deadline:
                    raise
            except HookCrashed as error:
                if hook != "start":  # which ends serving, and is reported then
                    log.error("the %s hook raised an exception", hook, exc_info=error.__cause__)
                raise
            await self._clock.sleep(pause)
            pause = min(2 * pause, _LAST_RETRY)

    async def _call(
        self, hook: str, arguments: tuple[Any, ...], digest: Callable[[Any], T], deadline: float
    ) -> T:
        def work() -> T:
            returned = getattr(self._driver, hook)(*arguments)
            if hook != "prefer" and (inspect.isgenerator(returned) or inspect.isasyncgen(returned)):
                raise DriverError(f"the {hook} hook is a generator", "use return instead of yield")
            return digest(self._loop.finish(returned))

        return await self.run(hook, work, deadline)

    async def run(self, hook: str, work: Callable[[], T], deadline: float) -> T:
        """Run author's code on a lane, under this name. Raises HookCrashed without logging it."""
        lane = self._discovery if hook == "discover" else self._others
        began, outcome = self._clock.now(), "error"
        try:
            result = await lane.run(hook, work, deadline)
            outcome = "ok"
            return result
        except HookTimeout:
            outcome = "timeout"
            raise
        except HookRaised as raised:
            error = raised.error
            if isinstance(error, NodeplugError):
                raise error from None
            raise HookCrashed(f"the {hook} hook raised {type(error).__name__}: {error}") from error
        finally:
            self._metrics.add(HOOK_CALLS, hook, outcome)
            self._metrics.add(HOOK_SECONDS, hook, amount=self._clock.now() - began)


def _ignore(result: object) -> None:
    pass


def _edits(result: object) -> Edits | None:
    if result is None or isinstance(result, Edits):
        return result
    raise DriverError(
        f"the prepare hook returned a {type(result).__name__}", "return nodeplug.Edits(...) or None"
    )


def _ids(result: object) -> list[str]:
    ids = []
    for item in result if isinstance(result, Iterable) else [result]:
        if not isinstance(item, Device):
            raise DriverError(
                f"the prefer hook returned a {type(item).__name__}",
                "return a list of devices from `available`",
            )
        ids.append(item.id)
    return ids
