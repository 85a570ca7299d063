"""The embedded kubelet, as a scenario sees a node."""

import contextlib

from nodeplug._lib.host.layout import POD_RESOURCES_SOCKET
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.methods import LIST_POD_RESOURCES
from nodeplug.kubelet import Container, Kubelet, PodError, Request
from tests.fidelity.scenario import RUNNING, Node


@contextlib.asynccontextmanager
async def embedded_node(profile, **options):
    version, _, variant = profile.partition("-")
    gate = False if variant == "dra-off" else None
    async with Kubelet(kubernetes=version, dra=gate, timeout=30, **options) as kubelet:
        node = EmbeddedNode(kubelet)
        async with node.cleanup:
            yield node


class EmbeddedNode(Node):
    poll_seconds = 0.002

    def __init__(self, kubelet):
        super().__init__("test", kubelet.version.minor, kubelet.root, kubelet.cdi_directory)
        self.kubelet = kubelet
        self._pods = {}
        self._claims = {}

    def now(self):
        return self.kubelet.clock.now()

    async def noticing(self, action, kind, call=None):
        """Do something, and wait until the kubelet has reacted: only then may the clock jump."""
        mark = self.kubelet.mark()
        await action
        await self.kubelet.wait_for_event(kind, call=call, after=mark)

    async def pass_time(self, seconds):
        for _ in range(seconds):
            await self.kubelet.advance(1)
        # What must not happen gets its chance: a dial and a call that the kubelet has begun take
        # the same path through this loop and grpc as these, however slow the machine is.
        for _ in range(2):
            async with RpcClient(self.root / POD_RESOURCES_SOCKET) as client:
                await client.call(LIST_POD_RESOURCES, timeout=60)

    async def restart(self):
        await self.kubelet.restart()

    async def node_status(self):
        return (await self.kubelet.api.get("Node", self.kubelet.node_name)).get("status", {})

    async def publish(self):
        await self.kubelet.api.create("ResourceSlice", self.slice_body(self.kubelet.node_name))

    async def has_slices(self):
        return bool(await self.kubelet.slices(self.driver))

    async def claim(self, *requests):
        wanted = [Request(self.driver, name=name) for name in requests or ["device"]]
        claim = await self.kubelet.create_claim(*wanted)
        self._claims[claim.name] = claim
        return claim.name

    async def start_pod(self, boxes):
        def use(claim):
            return self._claims[claim] if isinstance(claim, str) else (use(claim[0]), claim[1])

        containers = [
            Container(
                box.name,
                box.resources,
                claims=[use(claim) for claim in box.claims],
                init=box.init,
                sidecar=box.sidecar,
            )
            for box in boxes
        ]
        pod = await self.kubelet.create_pod(containers=containers, schedule=False)
        self._pods[pod.name] = pod
        return pod.name

    async def outcome(self, name):
        pod = self._pods[name]
        if pod.reason:
            return pod.reason, pod.message
        return RUNNING if pod.phase == "Running" else None

    async def inspect(self, name, container="main"):
        state = self._pods[name].containers[container]
        paths = sorted(each.container_path for each in [*state.nodes, *state.mounts])
        return {"env": state.env, "paths": paths}

    async def retry(self, name):
        await self.kubelet.retry_pod(self._pods[name])

    async def delete(self, name, wait=True):
        with contextlib.nullcontext() if wait else contextlib.suppress(PodError):
            await self.kubelet.delete_pod(self._pods[name])

    async def exists(self, name):
        return self._pods[name] in self.kubelet.pods
