"""Where the kubelet and the container runtime keep their files."""

from pathlib import Path

KUBELET_ROOT = Path("/var/lib/kubelet")
CDI_DIRECTORY = Path("/var/run/cdi")
CDI_DIRECTORIES = (Path("/etc/cdi"), CDI_DIRECTORY)  # the later one wins
NRI_SOCKET = Path("/var/run/nri/nri.sock")
NRI_SOCKET_VARIABLE = "NODEPLUG_NRI_SOCKET"  # keeps a program under test off the real one
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")  # in a pod
HOST_MOUNT = Path("/host")  # in a pod: the chart mounts the host's /run below it

CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
K3S_SOCKET = "/run/k3s/containerd/containerd.sock"  # and RKE2's
K0S_SOCKET = "/run/k0s/containerd.sock"
MICROK8S_SOCKET = "/var/snap/microk8s/common/run/containerd.sock"
# Plain containerd comes last, since Docker may have brought the host one.
RUNTIME_SOCKETS = (
    K3S_SOCKET,
    K0S_SOCKET,
    MICROK8S_SOCKET,
    "/run/crio/crio.sock",
    "/run/cri-dockerd.sock",
    "/run/k3s/cri-dockerd/cri-dockerd.sock",
    CONTAINERD_SOCKET,
)

# Under the kubelet's root.
REGISTRY = "plugins_registry"
PLUGINS = "plugins"
POD_RESOURCES_SOCKET = "pod-resources/kubelet.sock"
DRA_CHECKPOINT = "dra_manager_state"
EMBEDDED_NRI_SOCKET = "nri/nri.sock"  # only of the embedded kubelet
EMBEDDED_RUNTIME_SOCKET = "nri/cri/cri.sock"  # likewise

# Always under the default root: this one does not follow the kubelet's --root-dir.
DEVICE_PLUGINS = "device-plugins"
PLUGIN_DIRECTORY = KUBELET_ROOT / DEVICE_PLUGINS

# In the device plugin directory.
KUBELET_SOCKET = "kubelet.sock"
DEVICE_CHECKPOINT = "kubelet_internal_checkpoint"
