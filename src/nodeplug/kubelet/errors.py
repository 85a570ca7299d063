"""What the embedded kubelet raises, and how a real one words things."""

import json
from collections.abc import Iterable

from nodeplug.errors import NodeplugError
from nodeplug.kubelet.pods import Pod


class PodError(NodeplugError):
    """A pod was rejected, or cannot start or stop. The text is the kubelet's or the runtime's."""

    def __init__(self, pod: Pod) -> None:
        super().__init__(f"pod {pod.name}: {pod.reason}: {pod.message}")
        self.pod = pod


class WaitTimeout(NodeplugError):
    """What was awaited did not happen. The text names any call that a plugin has not answered."""


class Failure(Exception):
    """An error inside the kubelet, in the real one's words. It never reaches a caller."""


def quoted(text: str) -> str:
    """Go's `%q`."""
    return json.dumps(text, ensure_ascii=False)


def quoted_list(texts: Iterable[str]) -> str:
    """Go's `%q`, of a slice."""
    return f"[{' '.join(map(quoted, texts))}]"
