"""The scheduler carries opaque parameters as they were sent."""

import pytest
from msgspec import Raw

import nodeplug
from nodeplug.harness import Harness
from nodeplug.kubelet import Kubelet
from nodeplug.kubelet.scheduler.scheduler import Scheduler
from tests.kubelet.apiserver.http import Http
from tests.kubelet.apiserver.objects import device, nested, resource_slice
from tests.kubelet.apiserver.protobuf import field

CLASS = {"metadata": {"name": "foo"}, "spec": {}}


@pytest.mark.parametrize(
    "sent", [b'{"a": 0.000001, "b": "&"}', nested(5118)], ids=["spaces", "deep"]
)
async def test_an_allocation_has_the_bytes_of_the_claim(sent):
    async with Kubelet() as kubelet, Http(kubelet.api) as http:
        await kubelet.api.create("DeviceClass", CLASS)
        await kubelet.api.create("ResourceSlice", resource_slice(device()))
        assert (await http.post_parameters(sent)).status_code == 201
        scheduler = Scheduler(kubelet.api, "node-1", 34)
        named = {"metadata": {"name": "a", "namespace": "default"}}
        [claim] = await scheduler.allocate_for_pod([named])
        await scheduler.reserve(claim, "pod", "1")
        stored = (await http.protobuf("GET", f"{http.claims}/a")).content[4:]
        assert field(stored, 2, 3, 1, 1, 2, 3, 1, 2, 1) == sent
        await scheduler.release(claim, "1")
        await kubelet.delete_claim(claim)
        assert await kubelet.api.list("ResourceClaim") == []


class Plain(nodeplug.Driver):
    name = "example.ai"

    def discover(self):
        yield nodeplug.Device("a", resource="thing", env={"GOT": "a"})


async def test_a_deep_claim_reaches_the_driver_and_can_be_deleted():
    async with Harness() as node:
        await node.serve(Plain(), api="dra")
        claim = await node.create_claim(Plain.name, config={"a": Raw(nested(5000))})
        with pytest.raises(nodeplug.NodeplugError, match=r"NodePrepareResources|prepare"):
            await node.run_pod(claims=[claim])
        assert [r.code for r in node.api.requests if r.name == claim.name] == [200]
        await node.delete_claim(claim)
        assert await node.api.list("ResourceClaim") == []
