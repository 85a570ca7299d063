"""The kubelet's side of both plugin APIs, for testing a plugin without a cluster.

A `Kubelet` is a `Node`, which holds one run of the kubelet's `managers` at a time. Its `runtime`,
`scheduler` and `apiserver` outlive a run. It writes only below its root and in temporary
directories, and meets `plugin` only on the wire.
"""

from nodeplug.kubelet.claims import Claim, PublishedDevice, Request
from nodeplug.kubelet.errors import PodError, WaitTimeout
from nodeplug.kubelet.journal import Event
from nodeplug.kubelet.kubelet import Kubelet
from nodeplug.kubelet.pods import Container, Pod

__all__ = [
    "Claim",
    "Container",
    "Event",
    "Kubelet",
    "Pod",
    "PodError",
    "PublishedDevice",
    "Request",
    "WaitTimeout",
]
