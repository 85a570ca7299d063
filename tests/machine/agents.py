"""The agent, installed with the chart's defaults, and pods that ask it for devices."""

import contextlib

from tools.cluster.workloads import devices_in
from tools.generate.manifests import CHART, helm
from tools.machine import hardware

APIS = ["device-plugin", "dra"]
NAMESPACE = "kube-system"
PATIENCE = 300  # seconds, for what takes one on real hardware


def resource(name, match, expose, **fields):
    return {"name": name, "groups": [{"match": match, "expose": [expose]}], **fields}


class Agent:
    def __init__(self, cluster, api):
        half = APIS.index(api)
        self.cluster = cluster
        self.api = api
        self.domain = f"{api}.example.com"
        self.sticks = hardware.STICKS[half::2]
        self.cards = hardware.CARDS[half]
        self.other_cards = hardware.CARDS[1 - half]

    def devices(self):
        cards, vfio = self.cards, {"subsystem": "vfio"}
        return [
            resource(
                "stick",
                [{"bus": "usb", "serial": serial} for serial in self.sticks],
                {"subsystem": "tty", "mountPath": "/dev/stick"},
                env={"STICK": "{serial}"},
            ),
            resource(
                "render",
                {"bus": "pci", "address": cards.gpu},
                {"subsystem": "drm", "name": "renderD*"},
            ),
            resource(
                "display",
                {"bus": "pci", "address": cards.display},
                vfio,
                env={"DISPLAY_FUNCTIONS": "{addresses}"},
            ),
            resource(
                "vf", {"bus": "pci", **self._parent()}, vfio, env={"VIRTUAL_FUNCTIONS": "{address}"}
            ),
            {"name": "fuse", "groups": [{"count": 4, "paths": [{"path": "/dev/fuse"}]}]},
            *self._single_devices(),
        ]

    def _parent(self):
        """For an interface the chart mounts the host's /sys. The other agent has its pod's own."""
        if self.api == "dra":
            return {"parent": self.cards.network}
        interface = self.cluster.shell(f"ls /sys/bus/pci/devices/{self.cards.network}/net")
        return {"parentInterface": interface.strip()}

    def _single_devices(self):
        """There is one of each, so one API has them all."""
        kinds = {"block": hardware.STORAGE, "input": hardware.KEYBOARD, "sound": hardware.SPEAKER}
        return [
            resource(kind, {"bus": "usb", "serial": serial}, {"subsystem": kind})
            for kind, serial in kinds.items()
            if self.api == "device-plugin"
        ]

    def install(self):
        values = {"api": self.api, "domain": self.domain, "devices": self.devices()}
        helm("upgrade", "--install", self.api, CHART, f"--namespace={NAMESPACE}", values=values)

    def pod(self):
        selector = f"app.kubernetes.io/instance={self.api}"
        return next(iter(self.cluster.list("Pod", NAMESPACE, labelSelector=selector)), None)

    def status(self):
        """Its container's, or an empty one."""
        pod = self.pod()
        return pod["status"].get("containerStatuses", [{}])[0] if pod else {}

    def wait_ready(self):
        self.cluster.wait_for(
            lambda: self.status().get("ready"),
            f"the {self.api} agent",
            PATIENCE,
            explain=lambda: self.cluster.describe_pod(self.pod()["metadata"]["name"], NAMESPACE),
        )

    def offered_sticks(self):
        if self.api == "device-plugin":
            return self.cluster.allocatable(f"{self.domain}/stick")
        published = devices_in(self.cluster.slices(self.domain))
        devices = [device for device in published if not device.get("taints")]
        return sum(device["attributes"]["resource"]["string"] == "stick" for device in devices)

    def log(self):
        return self.cluster.pod_logs(self.pod()["metadata"]["name"], "nodeplug", NAMESPACE)

    def save_log(self):
        restarts = self.status()["restartCount"]
        (self.cluster.logs / f"agent-{self.api}-{restarts}.log").write_text(self.log())

    def stale_sticks(self):
        path = self.cluster.path("Pod", f"{self.pod()['metadata']['name']}:8080", NAMESPACE)
        metrics = self.cluster.request("GET", f"{path}/proxy/metrics").text
        series = f'nodeplug_stale_devices{{resource="{self.domain}/stick"}}'
        return float(metrics.split(series)[1].split()[0])

    def _cgroup(self):
        uid = self.pod()["metadata"]["uid"].replace("-", "_")
        return f"/sys/fs/cgroup/kubepods.slice/*/*-pod{uid}.slice"

    @contextlib.contextmanager
    def frozen(self):
        cgroup = self._cgroup()
        self.cluster.shell(f"cd {cgroup}; echo 1 >cgroup.freeze")
        try:
            yield
        finally:
            self.cluster.shell(f"cd {cgroup}; echo 0 >cgroup.freeze")

    def memory(self):
        """From the cgroup of its pod, which outlasts a container: bytes, and a count of kills.

        `peak` includes the cache of files, which the kernel would drop before it kills.
        """
        lines = self.cluster.shell(f"""
            cd {self._cgroup()}
            echo limit $(cat memory.max); echo peak $(cat memory.peak)
            cat memory.events memory.stat
        """).splitlines()
        return {name: int(value) for name, value in map(str.split, lines)}

    def pod_manifest(self, name, script, counts, **spec_fields):
        """A pod with these counts of resources. Under DRA this makes its claims."""
        if self.api == "device-plugin":
            limits = {f"{self.domain}/{kind}": count for kind, count in counts.items()}
            return self.cluster.pod_manifest(script, name, limits, **spec_fields)
        for kind, count in counts.items():
            self.cluster.claim(f"{name}-{kind}", f"{kind}.{self.domain}", count)
        claims = [f"{name}-{kind}" for kind in counts]
        return self.cluster.pod_manifest(script, name, claims=claims, **spec_fields)
