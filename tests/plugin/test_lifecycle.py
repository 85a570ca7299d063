import asyncio
import shutil
import socket
import types

import pytest

import nodeplug
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from nodeplug._lib.wire.server import Server, unary
from nodeplug._lib.wire.sockets import State, probe
from nodeplug.plugin import sockets
from tests.plugin.rig import NAME, Listed, devices
from tests.versions import DEVICE_PLUGIN_VERSIONS
from tools.waiting import eventually

pytestmark = pytest.mark.parametrize("rig", DEVICE_PLUGIN_VERSIONS, indirect=True)


async def assert_serving(rig):
    await rig.wait_for_resource(NAME, healthy=2)
    await rig.delete_pod(await rig.run_pod({NAME: 2}))
    assert len(rig.sockets()) == 1


async def test_a_missing_kubelet_is_waited_for(rig):
    await rig.stop()
    shutil.rmtree(rig.plugin_directory)
    plugin = await rig.serve(Listed(), wait=False)
    await eventually(lambda: "waiting for the kubelet" in plugin.status.reason)
    await rig.start()
    await plugin.wait_ready()
    await assert_serving(rig)


async def test_restarts_and_dropped_connections_lose_nothing(rig):
    await rig.serve(Listed())
    for disturb in [rig.restart, rig.drop_connections] * 3:
        mark = rig.mark()
        await disturb()
        await rig.wait_for_event("list", after=mark)
        await assert_serving(rig)


async def test_a_stream_of_another_client_does_not_pass_for_the_kubelets(rig):
    await rig.serve(Listed())
    async with RpcClient(rig.sockets()[0]) as debugger:
        responses = debugger.stream(methods.LIST_AND_WATCH)
        await anext(responses)
        mark = rig.mark()
        await rig.drop_connections()
        await rig.wait_for_event("list", after=mark)
        await responses.aclose()
    await assert_serving(rig)


async def test_a_refusal_is_logged_once_and_a_silent_acceptance_is_retried(rig, caplog):
    requests = asyncio.Queue()

    async def register(request):
        requests.put_nowait(request)
        if refusing:
            raise RpcError(
                Code.UNKNOWN, f'the ResourceName "{NAME}" is invalid: {request.endpoint}'
            )
        return pb.Empty()

    refusing = True
    server = await Server.start(rig.root / "kubelet.sock", [unary(methods.REGISTER, register)])
    plugin = await rig.serve(Listed(), plugin_directory=rig.root, wait=False)
    for _ in range(3):
        await requests.get()
    assert "is invalid" in plugin.status.reason
    assert "Fix: " in plugin.status.reason
    assert caplog.text.count("the kubelet refused") == 1
    refusing = False
    await eventually(lambda: "has not asked for its devices" in plugin.status.reason)
    while not requests.empty():
        requests.get_nowait()
    assert (await requests.get()).resource_name == NAME
    await server.stop()


@pytest.mark.parametrize("stopped", [0, 1])
async def test_one_of_two_instances_registers_and_either_may_stop(rig, stopped):
    plugins = [await rig.serve(Listed()), await rig.serve(Listed(), wait=False)]
    await eventually(lambda: "another instance" in plugins[1].status.reason)
    assert len(rig.sockets()) == 1
    await plugins.pop(stopped).stop()
    await plugins[0].wait_ready()
    await assert_serving(rig)


def leave_dead_socket(path):
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    return path


async def test_only_our_own_dead_sockets_are_removed(rig):
    ours, theirs = (
        leave_dead_socket(sockets.fresh_socket_path(rig.plugin_directory, name))
        for name in (NAME, "other.io/foo")
    )
    await rig.serve(Listed())
    assert (ours.exists(), theirs.exists()) == (False, True)


async def test_dead_sockets_go_even_if_their_api_or_resource_is_no_longer_served(rig):
    await (await rig.serve(Listed(*devices("a", resource="old")))).stop()
    registry = rig.plugin_directory.with_name("plugins_registry")
    registry.mkdir(exist_ok=True)
    owners = {"example.ai": registry, "example.ai/old": rig.plugin_directory}
    owners |= {"other.io": registry, "example.ai/anothers": rig.plugin_directory}
    paths = {
        owner: leave_dead_socket(sockets.fresh_socket_path(directory, owner))
        for owner, directory in owners.items()
    }
    await rig.serve(Listed())
    left = {owner for owner, path in paths.items() if path.exists()}
    assert left == {"other.io", "example.ai/anothers"}


@pytest.fixture
def servers(rig, monkeypatch):
    """Each server that a plugin starts, once it listens."""
    started, start = [], Server.start

    async def noting(path, routes):
        started.append(await start(path, routes))
        return started[-1]

    monkeypatch.setattr(sockets, "Server", types.SimpleNamespace(start=noting))
    return started


async def test_a_deleted_socket_and_a_dead_listener_are_repaired(rig, servers):
    await rig.serve(Listed())
    [path] = rig.sockets()
    path.unlink()
    await eventually(path.exists)
    await assert_serving(rig)

    await servers[-1].stop(unlink=False)  # silently, as far as the plugin can tell
    rig.clock.advance(10)
    await eventually(lambda: probe(path) is State.LISTENING)
    mark = rig.mark()
    await rig.drop_connections()
    await rig.wait_for_event("list", after=mark)
    await assert_serving(rig)


async def test_the_dialled_server_stays_until_its_stream_ends(rig, servers, monkeypatch):
    await rig.serve(Listed())
    [path], [dialled], stopped = rig.sockets(), servers, []
    stop = Server.stop
    monkeypatch.setattr(
        Server, "stop", lambda server, *a, **k: stopped.append(server) or stop(server, *a, **k)
    )
    for count in (2, 3):
        path.unlink()
        await eventually(lambda count=count: len(servers) == count)
    await assert_serving(rig)
    assert stopped == [servers[1]]
    await rig.drop_connections()
    await eventually(lambda: dialled in stopped)


async def test_a_socket_beyond_repair_is_a_serve_error(rig):
    plugin = await rig.serve(Listed())
    [path] = rig.sockets()
    path.unlink()
    path.mkdir()
    error = await rig.failure(step=1)
    assert isinstance(error, nodeplug.ServeError)
    assert f"cannot listen on {path}" in error.cause
    assert not plugin.status.ready


async def test_a_new_name_that_cannot_be_had_is_a_serve_error(rig):
    await rig.serve(Listed())
    (blocked := sockets._next_socket_path(rig.sockets()[0])).mkdir()
    await rig.drop_connections()
    error = await rig.failure(step=1)
    assert isinstance(error, nodeplug.ServeError)
    assert f"cannot listen on {blocked}" in error.cause
    assert rig.sockets() == [blocked]


async def test_an_api_that_cannot_be_added_leaves_the_other_serving(rig):
    driver = Listed()
    plugin = await rig.serve(driver, node_name="")
    driver.change([*devices("a", "b"), nodeplug.Resource("bar", api="dra")])
    await eventually(lambda: "cannot serve through dra" in plugin.status.reason)
    assert "--node-name" in plugin.status.reason
    await assert_serving(rig)
    driver.change(devices("a", "b"))
    await plugin.wait_ready()


async def test_stopping_lets_a_call_finish(rig):
    gate, driver = rig.gate(), Listed()
    driver.prepare = lambda allocation: gate.block()
    driver.timeouts = nodeplug.Timeouts(stop=60, allocate=60)
    plugin = await rig.serve(driver)
    pod = await rig.create_pod({NAME: 1})
    await gate.reached.wait()
    stopping = asyncio.create_task(plugin.stop())
    await eventually(lambda: "stopping" in plugin.status.reason)
    gate.open()
    await stopping
    assert (await rig.wait_for_pod(pod)).phase == "Running"
    assert rig.sockets() == []


async def test_serve_leaves_no_task_behind(rig):
    await rig.stop()
    before = asyncio.all_tasks()
    directory = str(rig.plugin_directory)
    task = asyncio.create_task(nodeplug.serve(Listed(), plugin_directory=directory))
    await eventually(rig.sockets)
    task.cancel()
    await asyncio.wait([task])
    await eventually(lambda: asyncio.all_tasks() <= before)
    assert (task.cancelled(), rig.sockets()) == (True, [])


@pytest.mark.parametrize(
    ("directory", "message"), [("d" * 90, "the limit is 10"), ("file/below", "cannot write to")]
)
async def test_an_unusable_directory(rig, directory, message):
    (rig.root / "file").touch()
    with pytest.raises(nodeplug.ConfigError, match=message):
        await nodeplug.serve(Listed(), plugin_directory=rig.root / directory)
