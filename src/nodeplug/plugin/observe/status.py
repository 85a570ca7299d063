"""Whether the plugin is ready, and if not, why."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from nodeplug.doctor.messages import explain
from nodeplug.errors import Reason


def refusal(whom: str, message: str) -> Reason:
    """The kubelet's own words, and what they mean if that is known."""
    cause, known = f"the kubelet refused {whom}: {message}", explain(message, "registration")
    if known:
        return Reason("refused", f"{cause}. {known.cause}", known.fix)
    return Reason("refused", cause)


class Status:
    """Each part of the plugin keeps its own reason, under a key of its choice."""

    def __init__(self) -> None:
        self._reasons: dict[str, Reason] = {}
        self._parts: dict[str, Status] = {}
        self._refreshers: list[Callable[[], asyncio.Task[None]]] = []

    def part(self, name: str) -> "Status":
        """An empty status whose reasons count as ours. It replaces the last one of that name."""
        part = self._parts[name] = Status()
        part._refreshers = self._refreshers
        return part

    @contextlib.contextmanager
    def refreshed_by(self, look: Callable[[], asyncio.Task[None]]) -> Iterator[None]:
        """For a part that learns of its faults only by looking."""
        self._refreshers.append(look)
        try:
            yield
        finally:
            self._refreshers.remove(look)

    async def refresh(self, seconds: float) -> None:
        if self._refreshers:
            await asyncio.wait([look() for look in self._refreshers], timeout=seconds)

    @property
    def ready(self) -> bool:
        return not self.reasons

    @property
    def reason(self) -> str:
        """A line for each thing that is amiss."""
        return "\n".join(dict.fromkeys(map(str, self.reasons)))

    @property
    def reasons(self) -> list[Reason]:
        return [*self._reasons.values(), *(r for p in self._parts.values() for r in p.reasons)]

    def set(self, key: str, reason: Reason | None) -> bool:
        """Give or, with None, withdraw a reason. Returns whether that is news, to log it once."""
        if self._reasons.get(key) == reason:
            return False
        if reason is None:
            del self._reasons[key]
        else:
            self._reasons[key] = reason
        return True
