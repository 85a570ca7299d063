"""Device plugins: registering on kubelet.sock, and their lists."""

import asyncio

import pytest

from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.methods import MAX_MESSAGE_BYTES
from tests.fidelity.scenario import RUNNING, scenario
from tests.fidelity.scripted import END, device_list, healthy


async def refusal(plugin, **changes):
    with pytest.raises(RpcError) as caught:
        await plugin.register(**changes)
    assert caught.value.code is Code.UNKNOWN
    return caught.value.message


@scenario("1.24", "1.34")
async def register_checks_the_version_and_the_name(node):
    plugin = node.device_plugin()
    assert await refusal(plugin, version="v1") == (
        'requested API version "v1" is not supported by kubelet. Supported version is ["v1beta1"]'
    )
    for name in ("plain", "kubernetes.io/x", "requests.a.b/x", "A.example/x", "a.example/-"):
        assert await refusal(plugin, resource_name=name) == f'the ResourceName "{name}" is invalid'


@scenario("1.24", "1.25", "1.34")
async def registering_before_serving(node):
    plugin = node.device_plugin()
    if node.minor < 25:  # it answers first, and dials until the plugin is there
        await plugin.register()
        await plugin.listen()
        await node.until_capacity(3, 3)
        return
    registering = asyncio.ensure_future(refusal(plugin))
    await node.noticing(asyncio.sleep(0), "register")
    await node.pass_time(10)
    assert await registering == "failed to dial device plugin: context deadline exceeded"


@scenario("1.24", "1.25", "1.34")
async def options_are_mandatory_once_the_kubelet_asks_for_them(node):
    plugin = node.device_plugin(options=RpcError(Code.UNIMPLEMENTED, "no"))
    await plugin.listen()
    if node.minor < 25:
        await plugin.register()
        await node.until_capacity(3, 3)
        assert [name for name, _ in plugin.calls] == ["ListAndWatch"]
    else:
        assert await refusal(plugin) == (
            "failed to get device plugin options: rpc error: code = Unimplemented desc = no"
        )


@scenario("1.25", "1.34")
async def each_list_replaces_the_last_and_only_one_word_means_healthy(node):
    plugin = await node.serving_plugin()
    plugin.send(
        device_list([*healthy("a", "a", "x" * 100), ("b", "healthy"), ("c", ""), ("d", "?")])
    )
    await node.until_capacity(5, 2)
    plugin.send(device_list([("a", "Healthy"), ("a", "Unhealthy")]))
    await node.until_capacity(2, 1)
    plugin.send(device_list([]))
    await node.until_capacity(0, 0)


@scenario("1.24", "1.34")
async def a_stream_that_ends_is_never_reopened(node):
    plugin = await node.serving_plugin()
    plugin.send(END)
    await node.until_capacity(3, 0)
    await node.pass_time(3)
    assert len(plugin.called("ListAndWatch")) == 1
    await plugin.register()
    await node.until_capacity(3, 3)


@scenario("1.34")
async def a_list_over_the_size_limit_ends_the_stream(node):
    def list_of_size(size):
        message = device_list(healthy("a", "x" * (size - 100)))
        message.devices[1].ID += "x" * (size - message.ByteSize())
        assert message.ByteSize() == size
        return message

    plugin = await node.serving_plugin()
    plugin.send(list_of_size(MAX_MESSAGE_BYTES))
    await node.until_capacity(2, 2)
    plugin.send(device_list(healthy("a")))
    plugin.send(list_of_size(MAX_MESSAGE_BYTES + 1))
    await node.until_capacity(1, 0)
    await node.until(lambda: not plugin.streams)


@scenario("1.34")
async def a_list_that_is_no_protobuf_ends_the_stream(node):
    plugin = await node.serving_plugin()
    plugin.send(b"\xff\xff\xff")
    await node.until_capacity(3, 0)
    await node.until(lambda: not plugin.streams)


@scenario("1.24", "1.25", "1.34")
async def the_old_instance_leaves_after_the_new_one_registered(node):
    old = await node.serving_plugin("a")
    new = await node.serving_plugin("b", devices=healthy("x", "y"))
    assert old.streams
    await node.noticing(old.exit(), "disconnected")
    if node.minor >= 25:  # it takes the new one with it
        await node.until(lambda: not new.streams)
        await node.until_capacity(2, 0)
        return
    await node.pass_time(2)
    pod, outcome = await node.run(count=2)
    assert outcome == RUNNING
    assert (await node.inspect(pod))["env"] == {"NP_IDS": "x,y"}


@scenario("1.24", "1.34")
async def the_new_instance_leaves_and_the_old_one_is_not_used_again(node):
    old = await node.serving_plugin("a")
    new = await node.serving_plugin("b", devices=healthy("x", "y"))
    await new.exit()
    await node.until_capacity(2, 0)
    assert old.streams
    _, (reason, _) = await node.run(count=1)
    assert reason == "UnexpectedAdmissionError"
    assert not old.called("Allocate")


@scenario("1.25", "1.34", alone=True)
async def a_restart_deletes_sockets_and_keeps_allocations(node):
    plugin = await node.serving_plugin(devices=healthy("a", "b"))
    first, _ = await node.run(count=1)
    held = (await node.inspect(first))["env"]["NP_IDS"]
    note = node.plugin_directory / f"{node.name}.txt"
    note.touch()
    node.cleanup.callback(note.unlink, missing_ok=True)
    await node.restart()
    assert not plugin.socket.exists()
    assert note.exists() == (node.minor >= 33)
    await node.until_capacity(0, 0)
    again = await node.serving_plugin("b", devices=healthy("a", "b"))
    second, _ = await node.run(count=1)
    assert {held, (await node.inspect(second))["env"]["NP_IDS"]} == {"a", "b"}
    assert len(again.called("Allocate")) == 1
    assert await node.outcome(first) == RUNNING
