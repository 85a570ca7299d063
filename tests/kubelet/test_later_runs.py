"""A second kubelet in the directory of an earlier one."""

import asyncio
import socket

import pytest

import nodeplug
from examples.foo import Foo
from nodeplug.kubelet import Kubelet


async def test_a_running_driver_carries_on(scratch):
    async with Kubelet(scratch, timeout=60) as first:
        serving = asyncio.create_task(
            nodeplug.serve(
                Foo(),
                api="dra",
                kubelet_root=scratch,
                cdi_directory=first.cdi_directory,
                kubeconfig=first.kubeconfig,
                node_name=first.node_name,
            )
        )
        await first.wait_for_driver(devices=8)
    async with Kubelet(scratch, timeout=60) as second:
        await second.wait_for_driver(devices=8)
        pod = await second.run_pod(claims=[await second.create_claim("example.ai")])
        serving.cancel()
        await asyncio.wait([serving])
    assert pod.env == {"FOO": "foo-0"}


@pytest.mark.parametrize("fault", ["cut", "readable", "port taken"])
async def test_an_unusable_identity_is_replaced(scratch, fault):
    async with Kubelet(scratch) as first:
        saved = scratch / "api-server-identity.json"
        assert saved.stat().st_mode & 0o777 == 0o600
    with socket.create_server(("127.0.0.1", first.api.port if fault == "port taken" else 0)):
        if fault == "cut":
            saved.write_bytes(saved.read_bytes()[:50])
        if fault == "readable":
            saved.chmod(0o644)
        async with Kubelet(scratch) as second:
            assert second.api.token != first.api.token
