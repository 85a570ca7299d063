"""Asking a real containerd about CDI."""

import asyncio
from pathlib import Path

import pytest

from nodeplug._lib.wire.cri import RuntimeClient
from nodeplug._lib.wire.messages.cri_pb2 import CONTAINER_RUNNING
from tests.e2e.dra_support import ROOT, hurry
from tests.e2e.releases import device, offers, reads_from
from tools.cluster import Served, components, wait_for
from tools.cluster.sandbox import STATE

DRIVER = "example.ai"


@pytest.fixture
def switch_cdi(cluster):
    config = STATE / "containerd.toml"
    original = config.read_text()

    def switch(on):
        config.write_text(original.replace("enable_cdi = false", f"enable_cdi = {on}".lower()))
        cluster.containerd.restart()
        wait_for(lambda: components.accepts(components.RUNTIME_SOCKET), "containerd")

    yield switch
    switch(False)


def published(cluster):
    return [each for found in cluster.slices(DRIVER) for each in found["spec"]["devices"] or ()]


@pytest.mark.cluster("1.34-cdi-off")
def test_a_pod_does_not_start_until_cdi_is_on(cluster, switch_cdi):
    served = Served(cluster, ROOT / "examples/foo.py")
    wait_for(lambda: "CDI is off in containerd://" in served.probe("/ready")[1], "the reason")
    assert served.probe("/ready")[0] == 503
    wait_for(lambda: cluster.slices(DRIVER), "an empty slice")
    assert published(cluster) == []

    switch_cdi(True)
    served.wait_ready()
    cluster.device_class("foo", DRIVER)
    cluster.claim("foo", "foo")
    cluster.wait_pod(first := cluster.start_pod(claims=["foo"]))
    assert "FOO=foo-" in cluster.exec(first, "env")

    # The scheduler is ahead of the driver: it allocates while the kubelet is away.
    cluster.kubelet.stop()
    cluster.claim("late", "foo")
    late = cluster.start_pod(claims=["late"])
    wait_for(lambda: cluster.get("Pod", late)["spec"].get("nodeName"), "the pod to be scheduled")
    switch_cdi(False)
    wait_for(lambda: len(published(cluster)) == 1, "all but the held device to go")
    cluster.kubelet.start()
    hurry(cluster, late, lambda: "CDI is off" in "".join(cluster.events(late)), "the refusal")
    assert cluster.get("Pod", late)["status"]["phase"] == "Pending"

    switch_cdi(True)
    hurry(
        cluster, late, lambda: cluster.get("Pod", late)["status"]["phase"] == "Running", "a start"
    )
    assert "FOO=foo-" in cluster.exec(late, "env")


@pytest.mark.cluster("1.34-cdi-off")
@pytest.mark.timeout(400)
def test_the_chart_finds_the_socket_also_after_a_restart(cluster, switch_cdi, release):
    release.apply({"api": "dra", "devices": [device("first")]})
    wait_for(lambda: cluster.slices("devic.es"), "an empty slice", 120)
    assert "CDI is off" in release.log()
    assert not release.ready_pod() and not offers(cluster, "dra", "first")
    switch_cdi(True)
    release.wait_ready()
    assert reads_from(cluster, "dra", "first")


@pytest.mark.cluster("1.34")
def test_containerd_lists_sandboxes_and_containers(cluster):
    cluster.wait_pod(pod := cluster.start_pod())
    uid = cluster.get("Pod", pod)["metadata"]["uid"]

    async def ask():
        async with RuntimeClient(Path(components.RUNTIME_SOCKET), 30) as client:
            return await client.sandboxes(), await client.containers()

    sandboxes, containers = asyncio.run(ask())
    assert [each.ready for each in sandboxes if each.pod_uid == uid] == [True]
    assert [each.state for each in containers if each.pod_uid == uid] == [CONTAINER_RUNNING]
