"""NRI's calls, and the channels that they travel on."""

from nodeplug._lib.wire.messages import nri_pb2 as nri
from nodeplug._lib.wire.methods import Unary

PLUGIN_CHANNEL = 1  # the runtime's calls to the plugin
RUNTIME_CHANNEL = 2

DEFAULT_TIMEOUT_SECONDS = 2  # for each of the runtime's calls
NETWORK = "network"  # the type of a namespace

REGISTER_PLUGIN = Unary(
    "nri.pkg.api.v1alpha1.Runtime", "RegisterPlugin", nri.RegisterPluginRequest, nri.Empty
)

_PLUGIN = "nri.pkg.api.v1alpha1.Plugin"
CONFIGURE = Unary(_PLUGIN, "Configure", nri.ConfigureRequest, nri.ConfigureResponse)
SYNCHRONIZE = Unary(_PLUGIN, "Synchronize", nri.SynchronizeRequest, nri.SynchronizeResponse)
SHUTDOWN = Unary(_PLUGIN, "Shutdown", nri.Empty, nri.Empty)

# Up to NRI 0.11 every event is a StateChange. From 0.12 each has a call of its own.
STATE_CHANGE = Unary(_PLUGIN, "StateChange", nri.StateChangeEvent, nri.Empty)
SANDBOX_CALLS = {
    nri.RUN_POD_SANDBOX: Unary(_PLUGIN, "RunPodSandbox", nri.PodSandboxRequest, nri.Empty),
    nri.STOP_POD_SANDBOX: Unary(_PLUGIN, "StopPodSandbox", nri.PodSandboxRequest, nri.Empty),
    nri.REMOVE_POD_SANDBOX: Unary(_PLUGIN, "RemovePodSandbox", nri.PodSandboxRequest, nri.Empty),
}


def event_bit(event: nri.Event) -> int:
    return 1 << (event - 1)
