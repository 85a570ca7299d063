import pytest

from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import dra_pb2 as dra
from nodeplug._lib.wire.messages.podresources_pb2 import GetPodResourcesRequest
from nodeplug._lib.wire.methods import GET_POD_RESOURCES, LIST_POD_RESOURCES
from nodeplug.kubelet import PodError
from tests.fidelity.scripted import prepared


async def call(node, method, request=None):
    async with RpcClient(node.root / "pod-resources/kubelet.sock") as client:
        return (await client.call(method, request, timeout=30)).pod_resources


async def get(node, name, namespace="default"):
    request = GetPodResourcesRequest(pod_name=name, pod_namespace=namespace)
    return await call(node, GET_POD_RESOURCES, request)


async def test_get_answers_for_one_pod_even_a_rejected_one(node):
    await node.serving_plugin()
    await node.kubelet.run_pod({node.resource: 1}, name="holder")
    with pytest.raises(PodError):
        await node.kubelet.run_pod({node.resource: 99}, name="greedy", schedule=False)
    (listed,) = await call(node, LIST_POD_RESOURCES)
    assert listed.containers[0].devices[0].resource_name == node.resource
    assert await get(node, "holder") == listed
    assert not (await get(node, "greedy")).containers[0].devices
    with pytest.raises(RpcError, match="pod holder in namespace other not found") as caught:
        await get(node, "holder", "other")
    assert caught.value.code is Code.UNKNOWN


@pytest.mark.parametrize(
    ("node", "code", "text"),
    [("1.25", Code.UNIMPLEMENTED, ""), ("1.33", Code.UNKNOWN, "Get method disabled")],
    indirect=["node"],
)
async def test_an_older_kubelet_refuses_get(node, code, text):
    await node.kubelet.run_pod(name="there")
    with pytest.raises(RpcError) as caught:
        await get(node, "there")
    assert caught.value.code is code
    assert text in caught.value.message


@pytest.mark.parametrize(("node", "share"), [("1.34", None), ("1.35", "s-1")], indirect=["node"])
async def test_a_share_id_is_listed_and_outlives_a_restart(node, share):
    devices = dra.Device(device_name="dev-0", share_id="s-1"), dra.Device(device_name="dev-1")
    kubelet = node.kubelet
    await node.serving_driver(prepare=lambda request: prepared(request, *devices))
    pod = await kubelet.run_pod(claims=[await kubelet.create_claim(node.driver)])
    for _ in range(2):
        (claim,) = (await get(node, pod.name)).containers[0].dynamic_resources
        shares = [r.share_id if r.HasField("share_id") else None for r in claim.claim_resources]
        assert shares == [share, None]
        await kubelet.restart()
