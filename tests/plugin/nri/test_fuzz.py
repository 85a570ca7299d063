"""A runtime's mutated bytes: each call is answered, or the connection ends cleanly.

For a longer run: FUZZ_ROUNDS=100000 pytest tests/plugin/nri/test_fuzz.py --timeout 0
"""

import asyncio
import contextlib
import os
import random
import socket

import pytest

from nodeplug._lib.wire import nri
from nodeplug._lib.wire.errors import Code
from nodeplug._lib.wire.messages import nri_pb2 as pb
from nodeplug._lib.wire.messages import ttrpc_pb2 as ttrpc
from nodeplug._lib.wire.ttrpc import (
    REQUEST,
    RESPONSE,
    Disconnected,
    FramingError,
    Packet,
    PacketReader,
    TtrpcPeer,
    encode,
)
from tests.fuzzing import mutate_bytes
from tests.plugin.nri.conftest import NAME

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 400))
SPLICES = [b"", b"\0", b"\xff", b"\x80" * 11, b"\0\0\0\1", b"\0\x40\0\0", b"\x0b" * 200, b"/", b"%"]
TEXTS = ["", "/", "..", "\0", "a\nb", "%s", "\u202e", "x" * 5000, "network", "/dev/null/x"]


def mutated(chance, data):
    start = chance.randrange(len(data) + 1)
    return mutate_bytes(chance, data, [*SPLICES, data[start : start + 30]], repeats=1)


def some_call(chance, uid="uid", path="/"):
    """The body of a request, whose fields may be odd and whose payload may be damaged."""

    def odd(text):
        return chance.choice(TEXTS) if chance.random() < 0.15 else text

    pod = pb.PodSandbox(id=odd("id"), name=odd("pod"), uid=odd(uid), namespace=odd("default"))
    pod.linux.namespaces.add(type=odd(nri.NETWORK), path=odd(path))
    timeout = chance.choice([-1, 0, 1, 2000, 2**63 - 1])
    method, request = chance.choice(
        [
            (nri.CONFIGURE, pb.ConfigureRequest(runtime_name=odd("r"), request_timeout=timeout)),
            (nri.SYNCHRONIZE, pb.SynchronizeRequest(pods=[pod], more=chance.random() < 0.5)),
            (nri.STATE_CHANGE, pb.StateChangeEvent(event=chance.randint(-1, 5), pod=pod)),
            *((call, pb.PodSandboxRequest(pod=pod)) for call in nri.SANDBOX_CALLS.values()),
        ]
    )
    payload = request.SerializeToString()
    payload = mutated(chance, payload) if chance.random() < 0.4 else payload
    envelope = ttrpc.Request(service=method.service, method=method.name, payload=payload)
    return envelope.SerializeToString()


def some_session(chance):
    packets = (
        Packet(chance.choice([1, 1, 2, 3]), stream, chance.choice([1, 1, 2]), some_call(chance))
        for stream in range(1, chance.randint(2, 50), 2)
    )
    return mutated(chance, b"".join(map(encode, packets)))


def read(data, size):
    """The packets, and whether the reader then gave up."""
    reader, packets = PacketReader([1, 2]), []
    try:
        for at in range(0, len(data), size):
            packets.extend(reader.feed(data[at : at + size]))
    except FramingError:
        return packets, True
    return packets, False


def test_the_size_of_reads_makes_no_difference():
    chance = random.Random(0)
    for _ in range(ROUNDS):
        data = some_session(chance)
        assert read(data, chance.randint(1, 100)) == read(data, len(data) + 1)


async def test_a_connection_only_ever_ends_as_disconnected(caplog):
    async def accept(request):
        return pb.Empty()

    chance = random.Random(0)
    handlers = dict.fromkeys([nri.SYNCHRONIZE, nri.STATE_CHANGE], accept)
    for _ in range(ROUNDS):
        ours, theirs = socket.socketpair()
        peer = TtrpcPeer(*await asyncio.open_connection(sock=ours), handlers, serves=1, calls=2)
        reader, writer = await asyncio.open_connection(sock=theirs)
        writer.write(some_session(chance))
        writer.write_eof()
        answers = asyncio.gather(reader.read(), return_exceptions=True)
        with pytest.raises(Disconnected):
            await peer.run()
        await answers
        writer.close()
        with contextlib.suppress(ConnectionError):
            await writer.wait_closed()
    assert not caplog.records


async def test_a_driver_answers_every_call_and_then_serves_a_real_runtime(node, wires, plugin):
    claim = await node.create_claim(NAME, devices=["w0"])
    pod = await node.run_pod(claims=[claim])
    await node.nri.stop()
    chance, packets, connections = random.Random(0), PacketReader([1]), asyncio.Queue()
    codes = set()
    async with await asyncio.start_unix_server(
        lambda *streams: connections.put_nowait(streams), node.nri.socket
    ):
        reader, writer = await connections.get()
        writer.write(encode(Packet(2, 1, RESPONSE, b"")))  # to RegisterPlugin
        with contextlib.closing(writer):
            for stream in range(1, 2 * ROUNDS, 2):
                body = some_call(chance, pod.uid, pod.network_namespace)
                writer.write(encode(Packet(1, stream, REQUEST, body)))
                while data := await reader.read(65536):
                    if answers := list(packets.feed(data)):
                        break
                assert [answer.stream for answer in answers] == [stream]
                codes.add(ttrpc.Response.FromString(answers[0].body).status.code)
    assert codes == {code.value[0] for code in (Code.OK, Code.UNKNOWN, Code.INVALID_ARGUMENT)}
    await node.nri.start()
    await node.delete_pod(pod)
    assert not wires.owners()
    await node.run_pod(claims=[claim], name="next")
    await node.wait_until(lambda: wires.owners() == {"w0": "next"})
