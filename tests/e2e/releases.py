"""What the chart renders, its release on the test cluster, and pods that use its devices."""

import itertools

import yaml

from tools.cluster.workloads import devices_in
from tools.generate.manifests import CHART, helm, render

NAMESPACE = "kube-system"
SELECTOR = "app.kubernetes.io/name=nodeplug"


def objects(values, **options):
    documents = filter(None, yaml.safe_load_all(render(values, **options)))
    return {document["kind"]: document for document in documents}


def pod_spec(values):
    return objects(values)["DaemonSet"]["spec"]["template"]["spec"]


class Release:
    def __init__(self, cluster, name="nodeplug"):
        self.cluster = cluster
        self.name = name

    def helm(self, command, *args, values=None):
        return helm(command, self.name, *args, f"--namespace={NAMESPACE}", values=values)

    def apply(self, values, *flags):
        """Helm's output, with the chart's notes."""
        return self.helm("upgrade", CHART, "--install", *flags, values=values)

    def pods(self):
        selector = f"app.kubernetes.io/instance={self.name}"
        return self.cluster.list("Pod", NAMESPACE, labelSelector=selector)

    def ready_pod(self):
        """The one pod, once a rollout is complete."""
        daemons = self.cluster.get("DaemonSet", self.name, NAMESPACE)
        generation = str(daemons["metadata"]["generation"])
        pods = self.pods()
        current = [pod["metadata"]["labels"]["pod-template-generation"] for pod in pods]
        statuses = pods[0]["status"].get("containerStatuses") if current == [generation] else None
        return pods[0] if statuses and statuses[0]["ready"] else None

    def wait_ready(self):
        return self.cluster.wait_for(self.ready_pod, "a ready pod", 120, explain=self.describe)

    def log(self):
        names = [pod["metadata"]["name"] for pod in self.pods()]
        return "\n".join(self.cluster.pod_logs(name, "nodeplug", NAMESPACE) for name in names)

    def describe(self):
        return "\n".join([*self.cluster.events(), self.log()])

    def refresh(self):
        """Any change to a pod makes the kubelet refresh its volumes now, not within a minute."""
        for pod in self.pods():
            patch = {"metadata": {"annotations": {"refresh": pod["metadata"]["resourceVersion"]}}}
            self.cluster.patch("Pod", pod["metadata"]["name"], patch, namespace=NAMESPACE)

    def uninstall(self):
        self.helm("uninstall", "--ignore-not-found")
        self.cluster.wait_for(lambda: not self.pods(), "the end of the plugin's pod")


def device(name):
    paths = [{"path": "/dev/zero", "mountPath": f"/dev/{name}"}]
    return {"name": name, "groups": [{"count": 4, "paths": paths}]}


def sliced_resources(cluster):
    devices = devices_in(cluster.slices())
    return {one.get("basic", one)["attributes"]["resource"]["string"] for one in devices}


claim_numbers = itertools.count()


def run_with(cluster, api, resource, script):
    """A pod's output. Under either API it waits, Pending, until the device is offered."""
    if api == "device-plugin":
        return cluster.run_pod(script, resources={resource: 1})
    claim = f"claim-{next(claim_numbers)}"
    cluster.claim(claim, ".".join(reversed(resource.split("/"))))
    return cluster.run_pod(script, claims=[claim])


def reads_from(cluster, api, name):
    return run_with(cluster, api, f"devic.es/{name}", f"head -c3 /dev/{name} | wc -c") == "3\n"


def offers(cluster, api, name):
    if api == "dra":
        return name in sliced_resources(cluster)
    return cluster.allocatable(f"devic.es/{name}") > 0
