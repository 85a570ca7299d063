"""The sockets that a killed instance left, also for what this one will not serve.

Up to Kubernetes 1.33 a dead DRA socket keeps its slices alive, and later kubelets dial it for ever.
"""

import contextlib

from nodeplug.host import layout
from nodeplug.plugin.holds import digests_offered_by
from nodeplug.plugin.served_sockets import remove_dead_sockets, sockets_by_digest, sockets_of
from nodeplug.plugin.settings import Settings


def remove_leftovers(driver: str, settings: Settings) -> None:
    # An API that is served reports a directory that it may not use, and says how to mend that.
    with contextlib.suppress(OSError):
        remove_dead_sockets(sockets_of(settings.kubelet_root / layout.REGISTRY, driver))
    with contextlib.suppress(OSError):
        for resource in digests_offered_by(driver, settings):
            remove_dead_sockets(sockets_by_digest(settings.plugin_directory, resource))
