"""The far end of driver.py, and the pods that wait for it."""

import collections
import itertools
import json
import time
from pathlib import Path

from tools import hook_journal
from tools.cluster import ApiError, Served, wait_for

PATIENCE = 300  # seconds; the kubelet alone may take 90 to repeat a call


def phases(cluster):
    return {pod["metadata"]["name"]: pod["status"]["phase"] for pod in cluster.list("Pod")}


def seconds_to_run(cluster, pods, since, *, meanwhile=lambda waiting: None):
    """For each pod, when the API server first showed it running. None may fail."""
    seconds = {}

    def waiting():
        return [pod for pod in pods if pod not in seconds]

    def all_run():
        now = phases(cluster)
        for pod in waiting():
            assert now[pod] != "Failed", cluster.describe_pod(pod)
            if now[pod] != "Pending":
                seconds[pod] = time.monotonic() - since
        meanwhile(waiting())
        return not waiting()

    wait_for(all_run, "pods to run", PATIENCE, explain=lambda: cluster.describe_pod(waiting()[0]))
    return seconds


def call_failed(cluster, pod):
    """Whether a call for the pod's claim, or to start its container, has ended in an error."""
    return any(
        event.startswith(("FailedPrepareDynamicResources:", "Failed:"))
        for event in cluster.events(pod)
    )


class SlowHardware:
    """Its hooks' seconds and the default `Timeouts` are both multiplied by `scale`."""

    def __init__(self, cluster, label, api, *, scale, devices=8, parallel_hooks=1, **seconds):
        self.cluster, self.label, self.api, self.scale = cluster, label, api, scale
        self.name = f"{label}.example.com"
        self.resource = f"{self.name}/slow"
        self.directory = cluster.scratch / self.name
        (self.directory / "holds").mkdir(parents=True)
        (self.directory / "journal").touch()
        self._settings = {
            "directory": str(self.directory),
            "devices": devices,
            "parallel_hooks": parallel_hooks,
            "scale": scale,
            "seconds": {hook: value * scale for hook, value in seconds.items()},
        }
        self._numbers = itertools.count(1)
        self._nudged = {}
        if api == "dra":
            cluster.device_class(self.name, self.name)

    def serve(self, **settings):
        """A ready instance."""
        env = {"SLOW": json.dumps(self._settings | settings)}
        env["PYTHONPATH"] = hook_journal.PYTHONPATH
        target = Path(__file__).with_name("driver.py")
        served = Served(self.cluster, target, "--api", self.api, env=env).wait_ready()
        if self.api != "dra":
            self.cluster.wait_allocatable(self.resource, self._settings["devices"])
        return served

    def hold(self, name):
        (self.directory / "holds" / name).touch()

    def let_go(self, name):
        (self.directory / "holds" / name).unlink()

    def journal(self, event=None, hook=None, subject=None):
        entries = hook_journal.read(self.directory)
        assert [entry for entry in entries if entry.event == "collides"] == []
        return [
            entry
            for entry in entries
            if event in (None, entry.event)
            and hook in (None, entry.hook)
            and subject in (None, entry.subject)
        ]

    def wait_begun(self, hook, subject=None, count=1):
        def begun():
            return self.journal("begins", hook, subject)[count - 1 :]

        return wait_for(begun, f"{count} of {hook} to begin", explain=self.journal)[0]

    def runs(self, hook):
        """How often the hook has begun, by subject."""
        return collections.Counter(entry.subject for entry in self.journal("begins", hook))

    def most_at_once(self):
        steps = (1 if entry.event == "begins" else -1 for entry in self.journal())
        return max(itertools.accumulate(steps))

    def new_name(self):
        return f"{self.label}-{next(self._numbers)}"

    def start_pod(self, script=None, *, name=None, count=1, requests=("device",)):
        """Under DRA it has a claim of its own name, with `count` devices for each request."""
        name = name or self.new_name()
        if self.api != "dra":
            return self.cluster.start_pod(script, name, {self.resource: count})
        exactly = {"deviceClassName": self.name, "count": count}
        devices = {"requests": [{"name": request, "exactly": exactly} for request in requests]}
        self.cluster.claim(name, devices=devices)
        return self.cluster.start_pod(script, name, claims=[name])

    def devices_of(self, pod):
        return self.cluster.exec(pod, "ls /dev/slow").split()

    def hurry(self, pods):
        """Scale the kubelet's pause after an error too: it retries as soon as a pod changes."""
        now = time.monotonic()
        for pod in pods if self.scale < 1 else ():
            if now > self._nudged.setdefault(pod, now) + 1:
                self._nudged[pod] = now
                nudge = {"metadata": {"annotations": {"nudge": str(now)}}}
                try:
                    self.cluster.patch("Pod", pod, nudge)
                except ApiError as error:
                    if error.status != 404:
                        raise

    def wait_running(self, pods, since=None):
        since = since or time.monotonic()
        return seconds_to_run(self.cluster, pods, since, meanwhile=self.hurry)

    def remove(self, *pods):
        def gone():
            left = phases(self.cluster).keys() & set(pods)
            self.hurry(left)
            return not left

        for pod in pods:
            self.cluster.delete("Pod", pod, wait=False)
        wait_for(gone, f"the end of {pods}", PATIENCE)
