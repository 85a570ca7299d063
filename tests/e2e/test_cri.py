"""A real containerd tells of containers what the embedded runtime does."""

import asyncio
import time
from pathlib import Path

import pytest

from nodeplug._lib.wire.cri import RuntimeClient
from nodeplug._lib.wire.messages.cri_pb2 import CONTAINER_EXITED
from tools.cluster import components


def containers_of(cluster, pod, **options):
    async def ask():
        async with RuntimeClient(Path(components.RUNTIME_SOCKET), 30) as client:
            return await client.containers(**options)

    uid = cluster.get("Pod", pod)["metadata"]["uid"]
    return [each for each in asyncio.run(ask()) if each.pod_uid == uid]


@pytest.mark.cluster("1.34")
def test_containerd_dates_its_containers_and_can_list_only_those_that_run(cluster):
    before = time.time()
    staying, finished = cluster.start_pod(), cluster.start_pod("true")
    cluster.wait_pod(staying)
    cluster.wait_pod(finished, "Succeeded")
    [running] = containers_of(cluster, staying, running=True)
    assert before < running.created < time.time()
    assert [each.state for each in containers_of(cluster, finished)] == [CONTAINER_EXITED]
    assert containers_of(cluster, finished, running=True) == []
