"""The client behind a proxy that goes silent."""

import asyncio
import contextlib
import dataclasses
from urllib.parse import urlsplit

import pytest

from nodeplug._lib.kube import client as client_module
from nodeplug._lib.kube.client import ApiClient
from nodeplug._lib.kube.credentials import load_connection
from nodeplug._lib.kube.errors import ApiError
from nodeplug.kubelet.apiserver import EmbeddedApiServer
from tools.proxy import Proxy


@pytest.fixture
async def proxy(tmp_path):
    async with EmbeddedApiServer(tmp_path / "api") as api:
        api.write_kubeconfig(tmp_path / "config")
        connection = load_connection(tmp_path / "config")
        proxy = Proxy(urlsplit(connection.server).port)
        async with await asyncio.start_server(proxy.accept, "127.0.0.1", 0) as server:
            url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with ApiClient(dataclasses.replace(connection, server=url), timeout=60) as client:
                proxy.api, proxy.client = api, client
                await asyncio.gather(*(client.json("/version") for _ in range(4)))
                yield proxy
            proxy.hang_up()


async def test_a_silent_watch_goes_on_from_its_last_event(proxy, monkeypatch):
    assert client_module._SILENT_SECONDS <= 150  # with the new request, within 3 minutes
    monkeypatch.setattr(client_module, "_SILENT_SECONDS", 0.2)
    nodes = proxy.client.collection("v1", "nodes")
    watch = nodes.watch((await nodes.list()).version, seconds=1800)
    async with contextlib.aclosing(watch), asyncio.timeout(20):
        for name in "abc":
            await proxy.api.create("Node", {"metadata": {"name": name}})
            assert (await anext(watch))[1]["metadata"]["name"] == name
            proxy.freeze()


async def test_one_timeout_clears_out_every_dead_connection(proxy):
    proxy.freeze()
    with pytest.raises(ApiError, match="did not answer in time"):
        await proxy.client.json("/version", timeout=0.1)
    assert await proxy.client.json("/version", timeout=20)
