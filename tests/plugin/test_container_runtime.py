"""No pod runs without its device, whatever the container runtime does about CDI."""

import contextlib
import json
import logging
import sys

import pytest

import nodeplug
from nodeplug._lib.host import layout
from nodeplug._lib.host.files import under
from nodeplug._lib.wire import methods, server
from nodeplug._lib.wire.cri import RuntimeClient, locate
from nodeplug._lib.wire.messages import cri_pb2 as pb
from nodeplug.harness import Harness
from nodeplug.kubelet import PodError
from nodeplug.plugin.container_runtime import Knowledge, cdi_obstacle
from tests.plugin.dra.support import NAME, Lab, Static, device
from tests.plugin.rig import NAME as FOO
from tests.plugin.rig import Listed, devices

VENDOR = "vendor.com/card=0"
OLD, NEW = "containerd://1.7.24", "containerd://2.1.4"


@pytest.fixture
async def node(scratch):
    async with Harness(scratch / "k", timeout=30) as node:
        entry = {"name": "0", "containerEdits": {"env": ["CARD=0"]}}
        spec = {"cdiVersion": "0.5.0", "kind": "vendor.com/card", "devices": [entry]}
        (node.cdi_directory / "vendor.json").write_text(json.dumps(spec))
        yield node


async def published_are(node, names):
    await node.wait_for_slices(
        lambda slices: slices and [d["name"] for d in slices[0]["spec"].get("devices", ())] == names
    )


async def switch(node, *, cdi):
    node.runtime.cdi = cdi
    await node.runtime.restart()


@pytest.mark.parametrize(
    ("known", "cause", "assumable"),
    [
        (Knowledge(OLD, True), None, True),
        (Knowledge(NEW), None, True),
        (Knowledge("cri-o://1.34.0"), None, True),
        (Knowledge(NEW, silence="no socket"), None, True),
        (Knowledge(OLD, False), "CDI is off in containerd://1.7.24", False),
        (Knowledge(NEW, False), "CDI is off", False),
        (Knowledge("containerd://1.6.20~ds1"), "has no CDI", False),
        (Knowledge("containerd://1.7.1", True), "has no CDI", False),
        (Knowledge(NEW, True, "reads elsewhere"), "reads elsewhere", False),
        (Knowledge("containerd://1.7.23-k3s2", silence="no socket"), "off by default", True),
        (Knowledge("docker://28.0.1", silence="no socket"), "cannot be asked", True),
        (Knowledge("docker://28.0.1"), "does not say", True),
        (Knowledge(silence="no socket"), "cannot be asked", True),
    ],
)
def test_the_verdict(known, cause, assumable):
    obstacle = cdi_obstacle(known, assume=False, own_specs=True)
    assert cause in obstacle.cause and obstacle.fix if cause else obstacle is None
    assert (cdi_obstacle(known, assume=True, own_specs=True) is None) == assumable


async def test_with_cdi_on_nothing_is_said(node, caplog):
    caplog.set_level(logging.INFO, "nodeplug")
    node.runtime.version = OLD
    await node.serve(Static(), api="dra")
    assert (await node.run_pod(claims=[await node.create_claim(NAME)])).nodes
    assert "CDI" not in caplog.text and "withheld" not in caplog.text


async def test_with_cdi_off_only_devices_without_edits_are_published(node, caplog):
    node.runtime.cdi = False
    found = device("a"), device("b", nodes=[]), device("c", nodes=[], env={"C": "1"})
    plugin = await node.serve(Static(*found), api="dra", wait=False)
    await published_are(node, ["b"])
    assert "CDI is off" in plugin.status.reason
    await switch(node, cdi=True)
    await published_are(node, ["a", "b", "c"])
    await plugin.wait_ready()
    assert caplog.text.count("CDI is off") == 1


async def test_a_claim_from_before_a_restart_with_cdi_off_is_refused_before_any_hook(node):
    lab = Lab(device("a", nodes=[]))
    plugin = await node.serve(lab, api="dra")
    claim = await node.create_claim(NAME)
    await switch(node, cdi=False)
    await published_are(node, [])
    pod = await node.create_pod(claims=[claim])
    with pytest.raises(PodError, match="CDI is off"):
        await node.wait_for_pod(pod)
    assert (lab.calls, plugin.status.ready) == ([], False)
    await switch(node, cdi=True)
    await plugin.wait_ready()
    assert (await node.retry_pod(pod)).env == {"GOT": "a"}


@pytest.mark.parametrize("cdi", [True, False])
async def test_the_last_answer_stands_while_the_runtime_is_down(node, monkeypatch, cdi):
    node.runtime.cdi = cdi
    plugin = await node.serve(Static(), api="dra", wait=False)
    await published_are(node, ["a", "b"] * cdi)
    searches = []

    async def counted(*arguments):
        searches.append(found := await locate(*arguments))
        return found

    monkeypatch.setattr("nodeplug.plugin.container_runtime.locate", counted)
    await node.runtime.stop()
    await node.wait_until(lambda: len(searches) > 1)
    assert bool(plugin.snapshot.reasons()) != cdi
    await switch(node, cdi=not cdi)
    await published_are(node, ["a", "b"] * (not cdi))


@pytest.mark.parametrize(
    ("version", "assume", "served"), [(OLD, False, False), (OLD, True, True), (NEW, False, True)]
)
async def test_without_a_socket_the_node_decides(node, caplog, version, assume, served):
    status = {"status": {"nodeInfo": {"containerRuntimeVersion": version}}}
    await node.api.update_status("Node", await node.api.get("Node", node.node_name) | status)
    settings = {"runtime_socket": node.root / "none.sock", "assume_cdi": assume}
    plugin = await node.serve(Static(), api="dra", wait=served, **settings)
    await published_are(node, ["a", "b"] * served)
    assert ("none.sock" in plugin.status.reason, "CDI" in caplog.text) == (not served,) * 2


async def test_the_runtime_must_read_our_directory_by_any_name(node):
    node.runtime.cdi_directories = [str(node.root / "other")]
    plugin = await node.serve(Static(), api="dra", wait=False)
    await published_are(node, [])
    assert f"only in {node.root}/other" in plugin.status.reason
    (node.root / "other").symlink_to(node.cdi_directory)
    await node.runtime.restart()
    await published_are(node, ["a", "b"])


async def test_a_device_plugin_lists_only_what_needs_no_cdi(node):
    node.runtime.cdi = False
    node.runtime.cdi_directories = [str(node.root / "other")]  # it writes no spec of its own
    plugin = await node.serve(
        Listed(*devices("a", cdi_devices=[VENDOR]), *devices("b")), wait=False
    )
    assert (await node.wait_for_resource(FOO)).healthy == ["b"]
    assert "CDI is off" in plugin.status.reason
    await switch(node, cdi=True)
    assert (await node.run_pod({FOO: 2})).env == {"CARD": "0"}


async def test_a_device_plugins_hook_cannot_give_cdi_names_in_vain(node):
    class Giving(Listed):
        def prepare(self, allocation):
            return nodeplug.Edits(cdi_devices=[VENDOR])

    node.runtime.cdi = False
    plugin = await node.serve(Giving())
    with pytest.raises(PodError, match="CDI is off"):
        await node.run_pod({FOO: 1})
    assert "CDI is off" in plugin.status.reason
    await switch(node, cdi=True)
    await plugin.wait_ready()
    assert (await node.run_pod({FOO: 1})).env == {"CARD": "0"}


async def test_a_device_plugin_without_cdi_never_asks(node, monkeypatch):
    monkeypatch.delattr("nodeplug.plugin.container_runtime.locate")
    node.runtime.cdi = False
    await node.serve(Listed())
    await node.run_pod({FOO: 1})


@pytest.mark.parametrize(
    ("flag", "status"), [("--assume-cdi", '1 devices, 0 unhealthy"'), ("--listen=", "none.sock")]
)
async def test_the_flags(node, scratch, flag, status):
    (scratch / "d.py").write_text(
        "import nodeplug\nclass D(nodeplug.Driver):\n name = 'example.ai'\n def discover(self):\n"
        f"  yield nodeplug.Device('a', resource='foo', cdi_devices=['{VENDOR}'])"
    )
    flags = [*node.serve_arguments, f"--runtime-socket=unix://{scratch}/none.sock", flag]
    spawned = await node.spawn(
        [sys.executable, "-m", "nodeplug", "serve", scratch / "d.py", *flags]
    )
    await node.wait_until(lambda: status in spawned.output)


async def test_the_embedded_runtime_is_found_by_the_kubelets_root(node):
    node.runtime.cdi = False
    plugin = await node.serve(Static(), api="dra", wait=False, runtime_socket=None)
    await node.wait_until(lambda: "CDI is off" in plugin.status.reason)


async def test_the_embedded_runtime_drops_cdi_devices_as_containerd_does(scratch):
    async with Harness(cdi=False) as node:
        await node.serve(Static(), api="dra", assume_cdi=True, runtime_socket=scratch / "none")
        assert (await node.run_pod(claims=[await node.create_claim(NAME)])).nodes == []


async def test_the_embedded_runtime_lists_sandboxes_and_containers(node):
    pod = await node.run_pod()
    async with RuntimeClient(node.runtime.socket, 30) as client:

        async def states():
            sandboxes, containers = await client.sandboxes(), await client.containers()
            assert {each.pod_uid for each in (*sandboxes, *containers)} <= {pod.uid}
            return [each.ready for each in sandboxes], [(c.name, c.state) for c in containers]

        assert await states() == ([True], [("main", pb.CONTAINER_RUNNING)])
        pod.stop_containers()
        assert await states() == ([False], [("main", pb.CONTAINER_EXITED)])
        await node.delete_pod(pod)
        assert await states() == ([], [])


@contextlib.asynccontextmanager
async def runtime_at(path, *, cri=True, pods=0, cdi=True):
    async def version(request):
        return pb.VersionResponse(runtime_name="containerd", runtime_version="v1.7.24")

    async def status(request):
        return pb.StatusResponse(info={"config": json.dumps({"enableCDI": cdi})})

    async def sandboxes(request):
        return pb.ListPodSandboxResponse(items=[{"state": pb.SANDBOX_READY}] * pods)

    routes = [
        server.unary(methods.RUNTIME_VERSION, version),
        server.unary(methods.RUNTIME_STATUS, status),
        server.unary(methods.LIST_SANDBOXES, sandboxes),
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    running = await server.Server.start(path, routes if cri else [])
    try:
        yield
    finally:
        await running.stop()


@pytest.fixture
def host(node, scratch, monkeypatch):
    """A root with the usual places, for a kubelet that does not seem embedded."""
    monkeypatch.setattr(layout, "EMBEDDED_RUNTIME_SOCKET", "none/cri.sock")
    monkeypatch.setattr(layout, "HOST_MOUNT", scratch / "h")
    # Below a name that the real root lacks, so that the host's own runtime is left alone.
    places = [f"/{scratch.name}{place}" for place in layout.RUNTIME_SOCKETS]
    monkeypatch.setattr(layout, "RUNTIME_SOCKETS", places)
    return scratch / "h" / scratch.name


async def serve_searching(node, host):
    return await node.serve(
        Static(), api="dra", wait=False, runtime_socket=None, host_root=host / "x"
    )


@pytest.mark.parametrize("place", layout.RUNTIME_SOCKETS)
async def test_each_usual_place_is_searched(node, host, place):
    async with runtime_at(under(host, place), cdi=False):
        plugin = await serve_searching(node, host)
        await node.wait_until(lambda: "CDI is off in containerd://1.7.24" in plugin.status.reason)


@pytest.mark.parametrize("other", [{"cri": False}, {"pods": 0}])
@pytest.mark.parametrize("order", [1, -1])
async def test_of_two_runtimes_the_one_with_pods_counts_even_while_it_is_down(
    node, host, other, order
):
    own, dockers = [under(host, p) for p in (layout.K3S_SOCKET, layout.CONTAINERD_SOCKET)][::order]
    async with runtime_at(dockers, cdi=False, **other):
        async with runtime_at(own, pods=1):
            await serve_searching(node, host)
            await published_are(node, ["a", "b"])
        pod = await node.run_pod(claims=[await node.create_claim(NAME)])
        assert "update" not in [r.verb for r in node.api.requests if r.kind == "ResourceSlice"]
        await node.delete_pod(pod)  # a held device would stay listed
        async with runtime_at(own, pods=1, cdi=False):
            await published_are(node, [])
