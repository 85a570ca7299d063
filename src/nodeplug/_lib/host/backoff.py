"""How soon to try again."""

import random

from nodeplug._lib.host.clock import Clock


class Backoff:
    """Pauses that double. `jitter` is for the API server, which thousands of nodes share."""

    def __init__(self, first: float, last: float, *, jitter: bool = True) -> None:
        self._first = self.upcoming = first
        self._last = last
        self._spread = 0.5 if jitter else 0

    def pause(self, retry_after: float | None = None) -> float:
        """Take the `upcoming` pause, on top of any that the server asked for."""
        pause, self.upcoming = self.upcoming, min(2 * self.upcoming, self._last)
        return min(retry_after or 0, 600) + pause * (1 + random.uniform(-1, 1) * self._spread)

    def reset(self) -> None:
        self.upcoming = self._first


class Budget:
    """Allows a burst, and then one turn a second."""

    def __init__(self, clock: Clock, burst: int) -> None:
        self._clock = clock
        self._burst = burst
        self._full_at = clock.now()

    async def spend(self) -> None:
        now = self._clock.now()
        self._full_at = max(self._full_at, now) + 1
        if (wait := self._full_at - now - self._burst) > 0:
            await self._clock.sleep(wait)
