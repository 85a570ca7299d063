import asyncio

import pytest

from nodeplug import ConfigError
from nodeplug._lib.wire.errors import RpcError
from nodeplug.kubelet import Claim, Container, Kubelet, Pod, Request, WaitTimeout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kubernetes": "1.20"}, "not modelled"),
        ({"kubernetes": 1.30}, "not a string"),
        ({"kubernetes": "1.29", "dra": True}, "only its alpha"),
        ({"api_server": None, "dra": True}, "needs an API server"),
        ({"api_server": "cloud"}, "no API server 'cloud'"),
        ({"wiping_delay": float("nan")}, "wiping delay"),
        ({"node_name": "No Node"}, "not a node name"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ConfigError, match=cause):
        Kubelet(**options)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Container("c", {"foo": 1}), "no extended resource"),
        (lambda: Container("c", {"a.b/c": 0.5}), "count"),
        (lambda: Container("c", ["a.b/c"]), "are a list"),
        (lambda: Container("c", claims=["name"]), "not a claim"),
        (lambda: Container("c", claims=Claim({})), "pass a list"),
        (lambda: Pod("p", [Container("c"), Container("c")]), "same name"),
        (lambda: Pod("p", [Container("c", init=True)]), "no ordinary container"),
        (lambda: Request("d", devices="a"), "is a string"),
        (lambda: Request("d", count=0), "count"),
        (lambda: Request("d", capacity={"memory": "lots"}), "not a quantity"),
    ],
)
def test_bad_pods_and_requests(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()


def test_a_pod_demands_the_most_that_it_holds_at_once():
    def demand(*counts_and_kinds):
        spec = [
            Container(str(i), {"a.b/c": count}, **({kind: True} if kind else {}))
            for i, (count, kind) in enumerate(counts_and_kinds)
        ]
        return Pod("p", spec).demand["a.b/c"]

    assert demand((3, "init"), (1, ""), (1, "")) == 3
    assert demand((1, "sidecar"), (3, "init"), (1, "")) == 4


async def test_a_directory_with_a_live_kubelet_is_refused_and_left_alone(scratch):
    async with Kubelet(scratch) as first:
        before = first.kubeconfig.read_bytes()
        with pytest.raises(ConfigError, match="a kubelet is listening"):
            await Kubelet(scratch).__aenter__()
        assert first.kubeconfig.read_bytes() == before
        assert (first.plugin_directory / "kubelet.sock").is_socket()
    assert not [path for path in scratch.rglob("*") if path.is_socket() or path == first.kubeconfig]


async def test_a_kubeconfig_that_is_not_ours_is_not_overwritten(scratch):
    (scratch / "kubeconfig").write_text("mine")
    with pytest.raises(ConfigError, match="would be overwritten"):
        await Kubelet(scratch).__aenter__()
    assert (scratch / "kubeconfig").read_text() == "mine"


async def test_a_root_that_is_too_long_or_a_file(scratch):
    with pytest.raises(ConfigError, match="the limit is"):
        await Kubelet(scratch / ("x" * 100)).__aenter__()
    (scratch / "file").touch()
    with pytest.raises(ConfigError, match="cannot write to"):
        await Kubelet(scratch / "file").__aenter__()


async def test_the_private_directory_goes_and_a_background_error_is_not_lost():
    with pytest.raises(ZeroDivisionError):
        async with Kubelet(api_server=None) as kubelet:
            kubelet.subscribe(lambda event: 1 / 0)
    assert not kubelet.root.exists()


async def test_a_pods_name_is_taken_until_it_is_deleted(node):
    kubelet = node.kubelet
    pod = await kubelet.run_pod(name="app")
    with pytest.raises(ConfigError, match="pod app exists already"):
        await kubelet.run_pod({"a.b/none": 1}, name="app")
    assert kubelet.pods == [pod]
    await kubelet.delete_pod(pod)
    assert (await kubelet.run_pod(name="app")).uid != pod.uid


async def test_a_claim_carries_its_configuration_and_its_reservations(node):
    kubelet = node.kubelet
    await node.serving_driver()
    claim = await kubelet.create_claim(node.driver, config={"a": 1}, class_config={"b": 2})
    config = claim.body["status"]["allocation"]["devices"]["config"]
    assert [(entry["source"], entry["opaque"]["parameters"]) for entry in config] == [
        ("FromClass", {"b": 2}),
        ("FromClaim", {"a": 1}),
    ]

    async def users():
        status = (await kubelet.api.get("ResourceClaim", claim.name))["status"]
        return [user["uid"] for user in status.get("reservedFor", [])]

    pod = await kubelet.run_pod(claims=[claim])
    assert await users() == [pod.uid]
    await kubelet.delete_pod(pod)
    assert await users() == []
    with pytest.raises(WaitTimeout, match=r"1 free a\.b/c"):
        await kubelet.run_pod({"a.b/c": 1}, claims=[claim], timeout=0.01)
    assert await users() == []
    await kubelet.delete_claim(claim)
    with pytest.raises(ConfigError, match="has been deleted"):
        await kubelet.run_pod(claims=[claim])


@pytest.mark.parametrize("endpoint", ["", "\0", "/" + "x" * 300, "a b%2F#?é"])
async def test_no_endpoint_or_name_upsets_the_kubelet(node, endpoint):
    kubelet, plugin, driver = node.kubelet, node.device_plugin(), node.dra_driver()
    driver.info.endpoint, driver.info.name = f"{node.root}/{endpoint}", endpoint
    await driver.announce()
    registered = await kubelet.wait_for_event("reply", call="NotifyRegistrationStatus")
    await node.publish()
    registering = asyncio.ensure_future(plugin.register(endpoint=endpoint))
    await kubelet.wait_for_event("register")
    await kubelet.advance(30)
    with pytest.raises(RpcError, match="failed to dial device plugin"):
        await registering
    await kubelet.wait_for_event("wiped", endpoint, after=registered)
    assert await node.has_slices() == bool(
        endpoint
    )  # no name means every driver, as it really does
    await kubelet.run_pod()


async def test_a_socket_that_speaks_no_grpc_delays_no_other_plugin(node):
    def babble(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + bytes(range(256)) * 64)
        writer.close()

    async with await asyncio.start_unix_server(babble, node.registry / "babble"):
        await node.kubelet.wait_for_event("socket")
        await node.serving_driver()
        await node.kubelet.advance(10)
        refused = await node.kubelet.wait_for_event("refused", where=lambda e: "babble" in e.error)
    assert "dial failed at socket" in refused.error
