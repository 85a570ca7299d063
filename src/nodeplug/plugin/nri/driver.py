"""The class that authors of network drivers subclass."""

from collections.abc import Awaitable
from dataclasses import dataclass

from nodeplug.driver import Driver
from nodeplug.model import Allocation


@dataclass(frozen=True, slots=True, kw_only=True)
class Sandbox:
    """What a pod's containers share. It outlasts their restarts; a pod may get a new one.

    id: the container runtime's, and never used again.
    network_namespace: the path of the namespace, to open for `setns` or a netlink request.
    """

    id: str
    network_namespace: str
    pod_name: str
    pod_namespace: str
    pod_uid: str


class NetworkDriver(Driver):
    """A DRA driver that puts devices into a pod's network namespace.

    The order is `prepare`, `attach`, the pod's containers, `detach`, `unprepare`. The container
    runtime must have NRI switched on. While a device is attached it stays on offer as it was
    prepared, so `discover` need not see it.
    """

    _attaches_to_sandboxes = True

    def attach(self, allocation: Allocation, sandbox: Sandbox) -> Awaitable[None] | None:
        """Give the sandbox its interfaces. It has 1.5 s, so do slow work in `prepare`.

        It runs once per request and sandbox, after the CNI plugin and before any container, and
        not when a container restarts. Pods that share a claim each get a call. If the driver was
        away when the sandbox started, it runs late, beside running containers.

        If it raises or is too slow, the sandbox fails and the kubelet makes another. No other hook
        works on its devices meanwhile.
        """
        raise NotImplementedError

    def detach(self, allocation: Allocation, sandbox: Sandbox) -> Awaitable[None] | None:
        """Undo `attach`, also one that failed or was cut short at any point.

        It runs when the sandbox stops, and in any case before the pod's next `attach` and before
        `unprepare`. It repeats after an error or a crash in mid-call. Both arguments come from
        disk, so another process may have attached them. If the driver was away or slow when the
        sandbox stopped, the namespace is gone and its path leads nowhere.
        """
        return None
