"""examples/network.py with real links. test_network.py runs these inside `unshare`."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pyroute2 import IPRoute

from nodeplug.cli.target import load_driver
from nodeplug.kubelet import PodError
from tools.waiting import wait_for

EXAMPLE = str(Path(__file__).parents[2] / "examples/network.py")
NAME = "net.example.com"

pytestmark = pytest.mark.kubelet(timeout=60)

inside = runpy.run_path(EXAMPLE)["inside"]


@pytest.fixture(autouse=True)
def cable():
    with IPRoute() as node:
        assert not node.get_default_routes(), "run this in a network namespace of its own"
        node.link("set", ifname="lo", state="up")
        node.link("add", ifname="net0", kind="veth", peer="net1")
        yield
        for index in node.link_lookup(ifname="net1"):
            node.link("del", index=index)


@pytest.fixture
def subnet():
    return "10.9.0.0/24"


@pytest.fixture
def plugin(cable, kubelet, subnet):
    kubelet.nri.request_timeout = 60  # for a busy machine
    options = ["links=net0, net1,absent", *([f"subnet={subnet}"] if subnet else [])]
    return kubelet.serve(load_driver(EXAMPLE, options), api="dra")


def run(kubelet, address, link="net0"):
    claim = kubelet.create_claim(NAME, devices=[link], config={"address": address})
    return kubelet.run_pod(claims=[claim])


def addresses(namespace="/proc/self/ns/net"):
    """Those of net0, or None if it is elsewhere."""
    with inside(namespace) as links:
        for index in links.link_lookup(ifname="net0"):
            return [each.get("address") for each in links.get_addr(index=index)]
    return None


@pytest.mark.parametrize(
    ("address", "subnet"), [("10.9.0.1/24", "10.9.0.0/24"), ("fd00::1/64", "fd00::/64")]
)
def test_a_pod_has_the_link_and_its_claim_says_so(kubelet, plugin, address):
    pod = run(kubelet, address)
    assert address.partition("/")[0] in addresses(pod.network_namespace)
    assert addresses() is None
    [status] = wait_for(lambda: kubelet.api.list("ResourceClaim")[0]["status"].get("devices"), "it")
    assert status["networkData"]["ips"] == [address]
    plugin.restart()
    assert [device.id for device in plugin.snapshot.devices()] == ["net0", "net1"]
    kubelet.delete_pod(pod)
    assert addresses() == []


def test_a_virtual_link_outlasts_a_pod_that_ends_while_the_driver_is_away(kubelet, plugin):
    pod = run(kubelet, "10.9.0.1/24")
    plugin.stop()
    kubelet.nri.stop_sandbox(pod)
    plugin.start()
    kubelet.delete_pod(pod)
    assert addresses() == []


def test_a_second_pod_of_a_claim_does_not_take_the_link(kubelet, plugin):
    first = run(kubelet, "10.9.0.1/24")
    with pytest.raises(PodError, match="one pod at a time"):
        kubelet.run_pod(claims=first.claims)
    assert "10.9.0.1" in addresses(first.network_namespace)
    kubelet.delete_pod(first)
    second = kubelet.retry_pod(kubelet.pods[0])
    assert "10.9.0.1" in addresses(second.network_namespace)
    kubelet.delete_pod(second)


def test_a_bad_address_is_refused_before_the_link_moves(kubelet, plugin):
    with pytest.raises(PodError, match=r"10\.9\.0\.300"):
        run(kubelet, "10.9.0.300/24")
    assert addresses() == []


@pytest.mark.parametrize("address", ["10.8.0.1/24", "10.9.0.255/24", "10.9.0.0/8", "fd00::1/64"])
def test_an_address_outside_the_subnet_is_refused(kubelet, plugin, address):
    with pytest.raises(PodError, match=r"choose a host in 10\.9\.0\.0/24"):
        run(kubelet, address)
    assert addresses() == []


@pytest.mark.parametrize("subnet", [None])
def test_without_a_subnet_a_claim_gets_only_the_link(kubelet, plugin):
    with pytest.raises(PodError, match="no addresses are on offer"):
        run(kubelet, "10.9.0.1/24", "net1")
    pod = kubelet.run_pod(claims=[kubelet.create_claim(NAME, devices=["net0"])])
    assert addresses(pod.network_namespace) is not None
    kubelet.delete_pod(pod)


def test_a_scan_is_not_upset_by_other_links_that_come_and_go():
    """The kernel breaks off a long listing of links if one of them changes meanwhile."""
    driver = load_driver(EXAMPLE, ["links=net0"])

    def add_and_remove_others():
        with IPRoute() as node:
            for number in range(60):
                node.link("add", ifname=f"other{number}", kind="veth", peer=f"end{number}", group=7)
            node.link("del", group=7)

    with ThreadPoolExecutor(1) as thread:
        churn = thread.submit(add_and_remove_others)
        while not churn.done():
            assert [device.id for device in list(driver.discover())[1:]] == ["net0"]
        churn.result()
