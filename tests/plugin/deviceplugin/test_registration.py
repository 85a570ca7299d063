"""Registering with a kubelet that is slow, silent or unwilling."""

import asyncio

import pytest

import nodeplug
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from nodeplug._lib.wire.server import Server
from nodeplug.kubelet.managers.device_plugins import DevicePlugins
from tests.plugin.rig import NAME, Listed, devices
from tests.versions import DEVICE_PLUGIN_VERSIONS
from tools.waiting import eventually

pytestmark = pytest.mark.parametrize(
    "rig", sorted({*DEVICE_PLUGIN_VERSIONS, "1.37"}), indirect=True
)


@pytest.fixture
def held(monkeypatch):
    """An event for each connection. The kubelet opens its stream only once that is set."""
    events, list_and_watch = [], DevicePlugins._list_and_watch

    async def late(self, plugin):
        events.append(event := asyncio.Event())
        await event.wait()
        await list_and_watch(self, plugin)

    monkeypatch.setattr(DevicePlugins, "_list_and_watch", late)
    return events


@pytest.fixture
def servers(monkeypatch):
    """The plugin's servers that have not stopped."""
    running, start, stop = set(), Server.start, Server.stop

    async def started(path, routes):
        server = await start(path, routes)
        if path.name.startswith("foo-"):
            running.add(server)
        return server

    async def stopped(server, *arguments, **options):
        await stop(server, *arguments, **options)
        running.discard(server)

    monkeypatch.setattr(Server, "start", started)
    monkeypatch.setattr(Server, "stop", stopped)
    return running


def endpoints(rig):
    return [event.request.endpoint for event in rig.events if event.kind == "register"]


async def pass_time_until(rig, check):
    await eventually(lambda: check() or rig.clock.advance(0.1))


async def open_stream(rig, event):
    mark = rig.mark()
    event.set()
    await rig.wait_for_event("list", after=mark)


async def assert_followed(rig, driver):
    driver.change(devices("c"))
    await rig.healthy_are(["c"])
    await rig.run_pod({NAME: 1})
    assert len(rig.sockets()) == 1
    assert len(set(endpoints(rig))) == len(endpoints(rig))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
async def test_a_stream_that_comes_after_the_next_attempt_harms_nothing(rig, held, order):
    plugin = await rig.serve(driver := Listed(), wait=False)
    await pass_time_until(rig, lambda: len(held) == 2)
    for index in order:
        await open_stream(rig, held[index])
    await plugin.wait_ready()
    rig.clock.advance(100)
    await assert_followed(rig, driver)
    assert rig.registrations() == 2
    assert not [e for e in rig.events if e.kind in ("refused", "disconnected")]


async def test_a_kubelet_that_is_always_slow_is_given_more_time(rig, held):
    plugin = await rig.serve(driver := Listed(), wait=False)
    await pass_time_until(rig, lambda: len(held) == 4)
    late = rig.clock.now() + 4
    await pass_time_until(rig, lambda: rig.clock.now() > late)
    for event in held:
        await open_stream(rig, event)
    await plugin.wait_ready()
    await assert_followed(rig, driver)
    assert rig.registrations() == 4


async def test_a_late_stream_counts_while_later_attempts_are_refused(rig, held, monkeypatch):
    plugin = await rig.serve(driver := Listed(), wait=False)
    await eventually(lambda: held)
    monkeypatch.setattr(
        "nodeplug.kubelet.managers.device_plugins._register_problem", lambda _: "busy"
    )
    await pass_time_until(rig, lambda: "busy" in plugin.status.reason)
    await open_stream(rig, held[0])
    await plugin.wait_ready()
    before = rig.registrations()
    rig.clock.advance(100)
    await assert_followed(rig, driver)
    assert (plugin.status.ready, rig.registrations()) == (True, before)


async def test_an_older_stream_does_not_hide_the_loss_of_the_newest(rig, held):
    plugin = await rig.serve(driver := Listed(), wait=False)
    await pass_time_until(rig, lambda: len(held) == 2)
    for event in held:
        await open_stream(rig, event)
    await plugin.wait_ready()
    await rig.run.devices.plugins.connection(NAME).close()
    await eventually(lambda: len(held) == 3)
    assert not plugin.status.ready
    await open_stream(rig, held[2])
    await plugin.wait_ready()
    await assert_followed(rig, driver)
    assert rig.registrations() == 3


async def test_a_new_kubelet_does_not_wait_for_the_old_ones_stream(rig, held):
    await rig.serve(Listed(), wait=False)
    await pass_time_until(rig, lambda: len(held) == 6)
    began = rig.clock.now()
    await rig.restart()
    await eventually(lambda: len(held) == 7)
    assert rig.clock.now() - began < 10  # of the 16 s that the old one had


@pytest.mark.parametrize("problem", ["", "busy"], ids=["silent", "refusing"])
async def test_attempts_leave_no_socket_or_server(rig, held, servers, monkeypatch, problem):
    with monkeypatch.context() as patch:
        patch.setattr(
            "nodeplug.kubelet.managers.device_plugins._register_problem", lambda _: problem
        )
        plugin = await rig.serve(driver := Listed(), wait=False)
        await pass_time_until(rig, lambda: rig.registrations() >= 12)
        assert (len(rig.sockets()), len(servers) < 8) == (1, True)
    before = len(held)
    await pass_time_until(rig, lambda: len(held) > before)
    await open_stream(rig, held[-1])
    await plugin.wait_ready()
    await pass_time_until(rig, lambda: len(servers) == 1)
    await assert_followed(rig, driver)
    await plugin.stop()
    assert (servers, rig.sockets()) == (set(), [])


async def test_a_call_on_the_old_endpoint_is_not_cut(rig, servers):
    gate, driver = rig.gate(), Listed()
    driver.prepare = lambda allocation: gate.block()
    driver.timeouts = nodeplug.Timeouts(stop=0.001, allocate=60)
    await rig.serve(driver)
    [old] = rig.sockets()
    request = pb.AllocateRequest(container_requests=[{"devices_ids": ["a"]}])
    call = asyncio.create_task(rig.call(methods.ALLOCATE, request))
    await gate.reached.wait()
    for _ in range(2):
        mark = rig.mark()
        await rig.drop_connections()
        await rig.wait_for_event("list", after=mark)
    async with RpcClient(old) as client:
        with pytest.raises(RpcError) as caught:
            await client.call(methods.GET_OPTIONS, timeout=30)
    assert caught.value.code is Code.UNAVAILABLE
    gate.open()
    assert len((await call).container_responses) == 1
    await eventually(lambda: len(servers) == 1)
