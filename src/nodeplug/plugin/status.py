"""Whether the plugin is ready, and if not, why."""


class Status:
    """Each part of the plugin keeps its own reason, under a key of its choice."""

    def __init__(self) -> None:
        self._reasons: dict[str, str] = {}

    @property
    def ready(self) -> bool:
        return not self._reasons

    @property
    def reason(self) -> str:
        """A line for each thing that is amiss."""
        return "\n".join(dict.fromkeys(self._reasons.values()))

    @property
    def keys(self) -> frozenset[str]:
        return frozenset(self._reasons)

    def set(self, key: str, reason: str | None) -> bool:
        """Give or, with None, withdraw a reason. Returns whether that is news, to log it once."""
        if self._reasons.get(key) == reason:
            return False
        if reason is None:
            del self._reasons[key]
        else:
            self._reasons[key] = reason
        return True
