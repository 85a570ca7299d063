"""How long the calls take that a pod's start waits for."""

import asyncio
import contextlib
import subprocess

from benchmarks.contenders import AGENT, DRIVER, FLOOR, GO, GO_TWO_PHASE, SDK, Job, contenders
from benchmarks.tables import Samples, latency_table
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.messages import dra_pb2
from nodeplug.kubelet.claims import Request, allocation_status, claim_spec, published_devices

_SERVICE = "v1.DRAPlugin"
_WARM_UP = 20


async def allocate(peers):
    async with contenders(peers, [AGENT, SDK, FLOOR, GO, *peers.generic], Job()) as entered:
        samples = {contender.name: Samples() for contender in entered}
        for _ in range(20):
            for contender in entered:
                [resource] = contender.kubelet.resources.values()
                flags = [f"--socket={resource.endpoint}", f"--device={resource.healthy[0]}"]
                command = [peers.allocate_timer, *flags, f"--calls={_WARM_UP + 200}"]
                lines = (await asyncio.to_thread(subprocess.check_output, command)).split()
                samples[contender.name] += map(float, lines[_WARM_UP:])
    return latency_table("Allocate", samples, base=FLOOR)


class Claims:
    """A claim for each of a DRA driver's devices, to prepare as the kubelet would."""

    def __init__(self, client, references):
        self._client = client
        self.all = references

    @classmethod
    @contextlib.asynccontextmanager
    async def of(cls, contender):
        kubelet, requests, references = contender.kubelet, [Request(DRIVER)], []
        driver = await kubelet.wait_for_driver()
        for device in published_devices(await kubelet.slices()):
            body = {"metadata": {"generateName": "claim-"}, "spec": claim_spec(requests)}
            claim = await kubelet.api.create("ResourceClaim", body)
            result = {"request": "device", "driver": DRIVER, "pool": device.pool}
            results = [{**result, "device": device.name}]
            claim["status"] = {"allocation": allocation_status(results, [], device.pool)}
            meta = (await kubelet.api.update_status("ResourceClaim", claim))["metadata"]
            references.append({key: meta[key] for key in ("namespace", "name", "uid")})
        async with RpcClient(driver.endpoints[-1].path) as client:
            yield cls(client, references)

    async def prepare(self, claim, samples):
        request = dra_pb2.NodePrepareResourcesRequest(claims=[claim])
        with samples.timing():
            response = await self._client.call(methods.PREPARE[_SERVICE], request)
        assert response.claims[claim["uid"]].devices, response

    async def unprepare(self, claims):
        request = dra_pb2.NodeUnprepareResourcesRequest(claims=claims)
        response = await self._client.call(methods.UNPREPARE[_SERVICE], request)
        assert not any(outcome.error for outcome in response.claims.values()), response


async def prepare(peers):
    names, job = [AGENT, GO, SDK, GO_TWO_PHASE], Job("dra", devices=100)
    alone, together = ({name: Samples() for name in names} for _ in range(2))
    async with contextlib.AsyncExitStack() as stack:
        entered = await stack.enter_async_context(contenders(peers, names, job, api_server="real"))
        claims = {each.name: await stack.enter_async_context(Claims.of(each)) for each in entered}
        for _ in range(5):
            for name, own in claims.items():
                for claim in own.all[:50]:
                    await own.prepare(claim, alone[name])
                await own.unprepare(own.all)
                await asyncio.gather(*(own.prepare(claim, together[name]) for claim in own.all))
                await own.unprepare(own.all)
    return "\n\n".join(
        [
            latency_table("Prepare, one claim at a time", alone, base=GO),
            latency_table("Prepare, 100 claims at once", together, base=GO),
        ]
    )
