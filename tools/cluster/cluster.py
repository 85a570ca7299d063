"""The cluster as a test sees it."""

import contextlib
import itertools
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc

from nodeplug._lib.host.layout import POD_RESOURCES_SOCKET
from tools.cluster import components, sandbox
from tools.cluster.control_plane import ControlPlane
from tools.cluster.process import Process
from tools.cluster.profiles import PROFILES

NODEPLUG = Path(sys.executable).with_name("nodeplug")


class Cluster(ControlPlane):
    """A control plane whose node runs beside it, in the same sandbox."""

    kubelet_config = components.KUBELET_CONFIG
    plugin_directory = components.PLUGIN_DIRECTORY
    cdi_directory = Path("/run/cdi")
    scratch = Path("/run/scratch")
    load_image = staticmethod(components.load_image)

    def __init__(self):
        super().__init__()
        self.kubelet_root = Path(self.profile.kubelet_root)
        self.processes = []
        self._process_numbers = itertools.count(1)
        self.scratch.mkdir()
        self.containerd = components.containerd(self.profile, self.logs)
        self.kubelet = components.kubelet(self.profile, self.logs)
        self.components += [self.containerd, self.kubelet]
        self.containerd.start()
        components.load_busybox()
        self.start_controllers()
        self.kubelet.start()
        self.wait_schedulable()

    def explain_node(self):
        return self.kubelet.tail()

    def spawn(self, *argv, env=None, cwd=None):
        log = self.logs / f"{next(self._process_numbers):03}-{Path(argv[0]).name}.log"
        self.processes.append(Process(argv, log, env=env, cwd=cwd).start())
        return self.processes[-1]

    def serve(self, *args, env=None):
        moved = self.kubelet_root != self.plugin_directory.parent
        if moved and not any(str(arg).split("=")[0] == "--kubelet-root" for arg in args):
            args = (*args, "--kubelet-root", self.kubelet_root)
        return self.spawn(NODEPLUG, "serve", *args, env=env)

    def nodeplug(self, *args):
        argv = [NODEPLUG, *map(str, args)]
        return subprocess.run(argv, capture_output=True, text=True, timeout=110)

    def ask_pod_resources(self, method):
        """As a monitoring agent does."""
        options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
        address = f"unix:{self.kubelet_root / POD_RESOURCES_SOCKET}"
        with grpc.insecure_channel(address, options) as channel:
            return method.response.FromString(channel.unary_unary(method.path)(b"", 10))

    def make_device(self, name, like="/dev/zero"):
        path = self.scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        os.mknod(path, stat.S_IFCHR | 0o666, os.stat(like).st_rdev)
        return path

    def service_account_kubeconfig(self, name, namespace="default"):
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}
        self.apply(account, namespace)
        path = self.path("ServiceAccount", name, namespace) + "/token"
        token = self.request("POST", path, {"spec": {}}).json()["status"]["token"]
        return components.write_kubeconfig(self.scratch / f"{name}.kubeconfig", token)


@contextlib.contextmanager
def private_cluster(profile_name, seconds=3600):
    """A cluster for a script, which starts again in a sandbox: enter this before other work."""
    if not sandbox.inside():
        if missing := sandbox.missing_requirements():
            sys.exit(f"a cluster needs {', '.join(missing)}")
        logs = Path(tempfile.mkdtemp(prefix="nodeplug-cluster-"))
        print(f"logs: {logs}", file=sys.stderr)
        environment = sandbox.sandbox_environment(PROFILES[profile_name], logs)
        argv = [sys.executable, *sys.orig_argv[1:]]
        with sandbox.only_cluster_on_machine():
            sys.exit(sandbox.run_in_sandbox(argv, environment, seconds))
    yield Cluster()
