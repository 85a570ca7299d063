"""The scenarios of tests/fidelity, against real kubelets.

Those of one cluster run side by side, each under a name of its own, so that their waits overlap.
"""

import asyncio
import itertools
import os
import signal
import time
import traceback
from asyncio import to_thread
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeplug._lib.kube.conversion import from_v1
from nodeplug._lib.wire import sockets
from nodeplug.harness import Harness
from tests.drivers import Foo
from tests.e2e.needs import require
from tests.fidelity import SCENARIOS
from tests.fidelity.scenario import RUNNING, Node
from tools.cluster.busybox import IDLE

PROFILES = sorted({profile for scenario in SCENARIOS for profile in scenario.profiles})
REPORT = "env | grep ^NP_ || :; ls -d /dev/np* /np* 2>/dev/null || :; echo end"


class RealNode(Node):
    poll_seconds = 0.5

    def __init__(self, cluster, name):
        super().__init__(name, cluster.profile.minor, cluster.kubelet_root, cluster.cdi_directory)
        self._cluster = cluster
        self._numbers = itertools.count()
        self._pods = []
        self._has_claims = False

    def now(self):
        return time.monotonic()

    async def noticing(self, action, kind, call=None):
        await action

    async def pass_time(self, seconds):
        await asyncio.sleep(seconds)

    async def restart(self):
        socket = self.plugin_directory / "kubelet.sock"
        old = sockets.identity(socket)
        await to_thread(self._cluster.kubelet.restart, signal.SIGKILL)
        await self.until(lambda: sockets.identity(socket) not in (old, None))

    async def node_status(self):
        return (await to_thread(self._cluster.get, "Node", self._cluster.node))["status"]

    async def publish(self):
        body = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice"}
        body = from_v1(body | self.slice_body(self._cluster.node), self._dra_version)
        await to_thread(self._cluster.device_class, self.name, self.driver)
        await to_thread(self._cluster.apply, body)

    async def has_slices(self):
        return bool(await to_thread(self._cluster.slices, self.driver))

    async def claim(self, *requests):
        self._has_claims = True
        name = f"{self.name}-claim-{next(self._numbers)}"
        wanted = [
            {"name": request, "exactly": {"deviceClassName": self.name}}
            for request in requests or ["device"]
        ]
        await to_thread(self._cluster.claim, name, devices={"requests": wanted})
        return name

    async def start_pod(self, boxes):
        pod = self._cluster.pod_manifest(name=f"{self.name}-pod-{next(self._numbers)}")
        spec = pod["spec"]
        (template,) = spec.pop("containers")
        for box in boxes:
            uses = [(use, None) if isinstance(use, str) else use for use in box.claims]
            container = template | {
                "name": box.name,
                "command": ["sh", "-c", REPORT if box.init else f"{REPORT}; {IDLE}"],
                "resources": {"limits": {name: str(n) for name, n in box.resources.items()}},
            }
            if uses:
                container["resources"]["claims"] = [
                    {"name": name} | ({"request": request} if request else {})
                    for name, request in uses
                ]
                known = {claim["name"] for claim in spec.setdefault("resourceClaims", [])}
                spec["resourceClaims"] += [
                    {"name": name, "resourceClaimName": name}
                    for name, _ in uses
                    if name not in known
                ]
            if box.sidecar:
                container["restartPolicy"] = "Always"
            group = "initContainers" if box.init or box.sidecar else "containers"
            spec.setdefault(group, []).append(container)
        if "resourceClaims" not in spec:  # only claims need the scheduler
            spec["nodeName"] = self._cluster.node
        await to_thread(self._cluster.apply, pod)
        self._pods.append(pod["metadata"]["name"])
        return self._pods[-1]

    async def outcome(self, name):
        status = (await to_thread(self._cluster.get, "Pod", name))["status"]
        if status["phase"] == "Failed":
            return status.get("reason"), status.get("message")
        states = [container["state"] for container in status.get("containerStatuses", [])]
        if states and all("running" in state for state in states):
            return RUNNING
        for waiting in (state.get("waiting", {}) for state in states):
            if waiting.get("reason", "").endswith("Error"):
                return waiting["reason"], waiting["message"]
        for event in await to_thread(self._cluster.events, name):
            if event.startswith("FailedPrepareDynamicResources"):
                return tuple(event.split(": ", 1))
        return None

    async def inspect(self, name, container="main"):
        async def report():
            lines = (await to_thread(self._cluster.pod_logs, name, container)).splitlines()
            return lines if "end" in lines else None

        lines = await self.until(report)
        env = dict(line.split("=", 1) for line in lines if "=" in line)
        return {"env": env, "paths": sorted(line for line in lines if line.startswith("/"))}

    async def retry(self, name):
        await to_thread(self._cluster.patch, "Pod", name, {"metadata": {"annotations": {"a": "b"}}})

    async def delete(self, name, wait=True):
        await to_thread(self._cluster.delete, "Pod", name, wait=False)
        if wait:
            await self.until_equal(lambda: self.exists(name), False)

    async def exists(self, name):
        return await to_thread(self._cluster.get, "Pod", name) is not None

    async def remove_pods(self):
        """A pod with a claim can go only while some driver of that name answers."""
        if self._has_claims:
            await self.register(self.dra_driver("last"))
        await asyncio.gather(*map(self.delete, self._pods))

    @property
    def _dra_version(self):
        return self._cluster.dra_api.partition("/")[2]


async def play(cluster, scenario):
    """Returns what went wrong, if anything."""
    node = RealNode(cluster, f"s{os.urandom(3).hex()}")
    started = time.monotonic()
    try:
        async with node.cleanup:
            try:
                await scenario.run(node)
            finally:
                await node.remove_pods()
    except (Exception, pytest.fail.Exception):
        return f"{scenario.run.__name__}:\n{traceback.format_exc(limit=-3)}"
    print(f"{time.monotonic() - started:5.1f} s  {scenario.run.__name__}")
    return None


@pytest.mark.timeout(400)
@pytest.mark.cluster(*PROFILES)
async def test_the_real_kubelet_does_what_the_embedded_one_does(cluster):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(4, "asyncio"))
    ours = [scenario for scenario in SCENARIOS if cluster.profile.name in scenario.profiles]
    failures = await asyncio.gather(*(play(cluster, one) for one in ours if not one.alone))
    failures += [await play(cluster, one) for one in ours if one.alone]
    if any(failures):
        pytest.fail("\n".join(filter(None, failures)), pytrace=False)


async def test_the_embedded_kubelet_works_with_a_real_api_server():
    require("kube-apiserver")
    async with Harness(api_server="real", timeout=60) as kubelet:
        plugin = await kubelet.serve(Foo(), api="dra")
        claim = await kubelet.create_claim(Foo.name, devices=["foo-1"])
        watcher = await kubelet.create_claim(Foo.name, devices=["foo-1"], admin_access=True)
        pod = await kubelet.run_pod(claims=[claim, watcher])
        assert pod.env == {"FOO": "foo-1"}
        await kubelet.delete_pod(pod)
        await plugin.stop()
        await kubelet.advance(30)
        await kubelet.wait_for_slices(lambda slices: not slices, timeout=20)
