import asyncio
import os
from urllib.parse import quote

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from nodeplug import ConfigError
from nodeplug._lib.wire import sockets
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import deviceplugin_pb2 as dp
from nodeplug._lib.wire.messages import registration_pb2 as pb
from nodeplug._lib.wire.methods import ALLOCATE, GET_INFO, LIST_AND_WATCH
from nodeplug._lib.wire.server import Server, stream, unary


def answering(reply):
    async def get_info(request):
        if isinstance(reply, Exception):
            raise reply
        return reply

    return [unary(GET_INFO, get_info)]


async def get_info(path, **options):
    async with RpcClient(path, **options) as client:
        return await client.call(GET_INFO, timeout=30)


async def test_every_authority_of_a_kubelet_is_accepted(scratch):
    (scratch / "odd %41 #?é").mkdir()
    path = scratch / "odd %41 #?é/a.sock"
    server = await Server.start(path, answering(pb.PluginInfo(name="a")))
    raw = "/var/lib/kubelet/plugins_registry/a.sock"
    for authority in ("localhost", raw, quote(raw, safe="")):
        assert (await get_info(path, authority=authority)).name == "a"
    await server.stop()
    assert os.listdir(path.parent) == []


async def test_stopping_spares_a_successor(scratch):
    path = scratch / "a.sock"
    old = await Server.start(path, answering(pb.PluginInfo(name="old")))
    new = await Server.start(path, answering(pb.PluginInfo(name="new")))
    await old.stop()
    assert (await get_info(path)).name == "new"
    assert sockets.listener_pid(path) == os.getpid()
    await new.stop(unlink=False)
    assert sockets.probe(path) is sockets.State.DEAD
    path.unlink()
    assert sockets.probe(path) is sockets.State.MISSING


@pytest.mark.parametrize(
    ("reply", "code", "text"),
    [
        (RpcError(Code.NOT_FOUND, "é\udcff"), Code.NOT_FOUND, "code = NotFound desc = é\\xff"),
        (RpcError(Code.UNKNOWN, "語" * 99_999), Code.UNKNOWN, "語語語"),
        (ValueError("oops"), Code.INTERNAL, "ValueError: oops"),
        (b"\xff\xff", Code.INTERNAL, "failed to unmarshal"),
    ],
    ids=["foreign text", "long text", "crash", "garbage"],
)
async def test_failures_arrive_as_errors(scratch, reply, code, text):
    server = await Server.start(scratch / "a.sock", answering(reply))
    with pytest.raises(RpcError) as caught:
        await get_info(server.path)
    await server.stop()
    assert caught.value.code is code
    assert text in str(caught.value)


async def test_an_unknown_method_and_a_missing_socket(scratch):
    server = await Server.start(scratch / "a.sock", answering(b""))
    async with RpcClient(server.path) as client:
        with pytest.raises(RpcError, match="Unimplemented"):
            await client.call(ALLOCATE)
    await server.stop()
    with pytest.raises(RpcError, match="Unavailable"):
        await get_info(server.path)


async def test_hanging_up_closes_the_handler(scratch):
    closed = asyncio.Event()

    async def watch(request):
        try:
            yield dp.ListAndWatchResponse()
            await asyncio.Event().wait()
        finally:
            closed.set()

    server = await Server.start(scratch / "a.sock", [stream(LIST_AND_WATCH, watch)])
    async with RpcClient(server.path) as client:
        responses = client.stream(LIST_AND_WATCH)
        await anext(responses)
        assert not closed.is_set()
        await responses.aclose()
        await closed.wait()
        await server.stop()
        await client.disconnected()


async def test_the_longest_path_works_and_a_longer_one_is_refused(scratch):
    longest = scratch / ("s" * (sockets.MAX_PATH_BYTES - len(str(scratch)) - 1))
    server = await Server.start(longest, answering(pb.PluginInfo(name="a")))
    assert (await get_info(longest)).name == "a"
    await server.stop()
    with pytest.raises(ConfigError, match="shorter directory"):
        await Server.start(longest.with_name(longest.name + "s"), [])


def test_another_library_can_define_the_upstream_names():
    theirs = descriptor_pb2.FileDescriptorProto(name="api.proto", package="v1beta1")
    theirs.message_type.add(name="Device")
    descriptor_pool.Default().Add(theirs)
    assert descriptor_pool.Default().FindMessageTypeByName("v1beta1.Device").fields == []
