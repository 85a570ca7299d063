"""The embedded API server beside real ones, and with kubectl."""

import asyncio
import json

import pytest
import pytest_asyncio

from nodeplug.kubelet.apiserver import EmbeddedApiServer, RealApiServer
from tests.e2e.needs import require
from tests.kubelet.apiserver import cases
from tests.kubelet.apiserver.behaviours import (
    BEHAVIOURS,
    a_restart_keeps_objects_and_expires_versions,
)
from tests.kubelet.apiserver.http import Http
from tests.kubelet.apiserver.objects import claim, device, resource_slice
from tools.cluster import programs_of

RESTART = a_restart_keeps_objects_and_expires_versions
pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def real(tmp_path_factory):
    require("kube-apiserver")
    async with RealApiServer(tmp_path_factory.mktemp("real")) as api:
        yield api


@pytest.mark.parametrize("behaviour", [each for each in BEHAVIOURS if each is not RESTART])
async def test_the_real_one_behaves_as_the_embedded_one(real, behaviour):
    await real.delete_collection("ResourceSlice")
    await real.delete_collection("ResourceClaim")
    async with Http(real) as http:
        await behaviour(real, http)


async def test_the_real_one_restarts_as_the_embedded_one(tmp_path):
    """On a server of its own, as new processes must end with the test that started them."""
    require("kube-apiserver")
    async with RealApiServer(tmp_path) as api, Http(api) as http:
        await RESTART(api, http)


@pytest.mark.parametrize(
    ("minor", "gates"),
    [(34, cases.ALL_GATES), (34, {}), (33, dict.fromkeys(cases.GATES_OF_1_33, True)), (32, {})],
    ids=["1.34 with all gates", "1.34", "1.33 with all gates", "1.32"],
)
async def test_both_give_the_same_verdicts(minor, gates, tmp_path, monkeypatch):
    require("etcd")
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(programs_of(f"1.{minor}")))
    verdicts = []
    for server in (EmbeddedApiServer, RealApiServer):
        async with server(tmp_path, minor=minor, gates=gates) as api, Http(api) as http:
            verdicts.append({name: await cases.verdict(http, name) for name in cases.CASES})
    embedded, real = verdicts
    differences = [f"{n}: {embedded[n]}, not {real[n]}" for n in real if embedded[n] != real[n]]
    assert not differences, "\n".join(differences)


async def test_a_real_one_can_have_dra_off(tmp_path):
    require("kube-apiserver")
    async with RealApiServer(tmp_path, dra=False) as api, Http(api) as http:
        assert (await http.get(http.slices)).status_code == 404


async def test_kubectl(tmp_path):
    command = [require("kubectl"), f"--kubeconfig={tmp_path}/config", f"--cache-dir={tmp_path}"]

    async def kubectl(*arguments, stdin=None, status=0):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *command, *arguments, stdin=pipe, stdout=pipe, stderr=pipe
        )
        output, errors = await process.communicate(json.dumps(stdin).encode())
        assert (process.returncode, bool(errors)) == (status, bool(status)), errors
        return (output + errors).decode().strip()

    async def apply(*devices, flags=(), **expected):
        body = resource_slice(*devices, metadata={"name": "a"})
        return await kubectl("apply", "-f-", *flags, stdin=body, **expected)

    async with EmbeddedApiServer(tmp_path) as api:
        api.write_kubeconfig(tmp_path / "config")
        await api.create("Node", {"metadata": {"name": "node-1"}})
        assert "Server Version: v1.34" in await kubectl("version")
        assert "resourceclaims" in await kubectl("api-resources")

        assert (await apply(device())).endswith("/a created")
        assert (await apply(device())).endswith("/a unchanged")
        assert (await apply(device("foo-1"))).endswith("/a configured")
        assert "spec.devices[0].name" in await apply(device("Foo"), status=1)
        assert 'unknown field "spec.devices[0].colour"' in await apply(device(colour=1), status=1)
        assert (await apply(device("foo-2"), flags=["--server-side"])).endswith("applied")
        assert await kubectl("get", "resourceslice/a", "-ojsonpath={..devices[*].name}") == "foo-2"

        await kubectl("label", "node/node-1", "rack=7")
        await kubectl("patch", "node/node-1", '-p{"spec": {"unschedulable": true}}')
        assert (await api.get("Node", "node-1"))["spec"] == {"unschedulable": True}
        assert await kubectl("get", "nodes", "-lrack=7", "-oname") == "node/node-1"

        await kubectl("create", "-nteam", "-f-", stdin=claim({"name": "b"}))
        assert (await kubectl("get", "resourceclaims", "-A")).split()[3:5] == ["team", "b"]
        assert "Device Class Name" in await kubectl("describe", "-nteam", "resourceclaim/b")
        assert '"c" not found' in await kubectl("get", "-nteam", "resourceclaim/c", status=1)

        waiting = asyncio.create_task(kubectl("wait", "--for=delete", "resourceslice/a"))
        assert "deleted" in await kubectl("delete", "resourceslices", "--all")
        await waiting
        assert await api.list("ResourceSlice") == []
